"""Collects the problems that prevent loading a checkpoint, so that one error reports them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from surgery.errors import SurgeryError
from surgery.weights.naming import in_numeric_order

_MAX_LISTED = 30

# The fixes that an error can suggest.
BASE = "If the exporter folded or transposed weights, set 'base' (--base) to the checkpoint that was exported."
SAME_BASE = "Check that 'base' is exactly the checkpoint that the model was exported from, or last loaded with."
RULES = "Pair names with 'map' (--map TENSOR=WEIGHT), or leave some out on purpose with 'ignore' (--ignore PATTERN)."
EPSILON = "State the model's epsilon with 'epsilon' (--epsilon)."
FROZEN = "Freeze all of a folded layer's tensors, those of its BatchNorm too, or none."
REPAIR = "Use a checkpoint whose values are finite and fit the data types of the model's weights."
TRAINED = "Untrained weights look alike: export the model once from the new checkpoint, and load into that."
EXPORT = "Or export the model again from the new checkpoint."
_ORDER = (BASE, SAME_BASE, RULES, EPSILON, FROZEN, REPAIR, TRAINED, EXPORT)


@dataclass
class Problems:
    notes: list[str] = field(default_factory=list)  # shown in the error, or else in the pass report
    _lines: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    _fixes: set[str] = field(default_factory=set)

    def add(self, heading: str, name: str | None, detail: str, *fixes: str) -> None:
        self._lines[heading][name or ""] = detail
        self._fixes.update(fixes)

    def raise_if_any(self, opening: str) -> None:
        if self._lines:
            fixes = self._fixes - ({EXPORT} if TRAINED in self._fixes else set())
            raise SurgeryError("\n".join([opening, *self._listed(), *self.notes, *sorted(fixes, key=_ORDER.index)]))

    def _listed(self) -> Iterator[str]:
        for heading, details in self._lines.items():
            yield f"{heading} ({len(details)}):"
            names = sorted(details, key=in_numeric_order)
            yield from (f"    {name} {details[name]}".rstrip() for name in names[:_MAX_LISTED])
            if len(names) > _MAX_LISTED:
                yield f"    and {len(names) - _MAX_LISTED} more"


def show_shapes(*given: Sequence[int]) -> str:
    return " against ".join(dict.fromkeys(str(list(shape)) for shape in given))
