"""Everything that stands against a load, gathered so that the user hears of it all at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from surgery.errors import SurgeryError
from surgery.weights.naming import in_numeric_order

_MOST_LISTED = 30

BASE = "If the exporter folded or transposed weights, give the checkpoint that it exported as 'base' (--base)."
SAME_BASE = "Check that 'base' is the very checkpoint that the model was exported from, or last loaded with."
RULES = "Pair names with 'map' (--map TENSOR=WEIGHT), or leave some out on purpose with 'ignore' (--ignore PATTERN)."
EPSILON = "State the model's epsilon with 'epsilon' (--epsilon)."
FROZEN = "Freeze all of a folded layer's tensors, those of its BatchNorm too, or none."
REPAIR = "Use a checkpoint whose numbers are finite and of the model's kind."
TRAINED = "Trained weights tell each other apart: export the model once from the new checkpoint, and load into that."
EXPORT = "Or export the model again from the new checkpoint."
_ORDER = (BASE, SAME_BASE, RULES, EPSILON, FROZEN, REPAIR, TRAINED, EXPORT)


@dataclass
class Problems:
    notes: list[str] = field(default_factory=list)  # said with a refusal, or else in the report
    _lines: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    _fixes: set[str] = field(default_factory=set)

    def add(self, heading: str, name: str | None, detail: str, *fixes: str) -> None:
        self._lines[heading][name or ""] = detail
        self._fixes.update(fixes)

    def refuse(self, opening: str) -> None:
        if self._lines:
            fixes = self._fixes - ({EXPORT} if TRAINED in self._fixes else set())
            raise SurgeryError("\n".join([opening, *self._listed(), *self.notes, *sorted(fixes, key=_ORDER.index)]))

    def _listed(self) -> Iterator[str]:
        for heading, details in self._lines.items():
            yield f"{heading} ({len(details)}):"
            names = sorted(details, key=in_numeric_order)
            yield from (f"    {name} {details[name]}".rstrip() for name in names[:_MOST_LISTED])
            if len(names) > _MOST_LISTED:
                yield f"    and {len(names) - _MOST_LISTED} more"


def shapes(*given: Sequence[int]) -> str:
    return " against ".join(dict.fromkeys(str(list(shape)) for shape in given))
