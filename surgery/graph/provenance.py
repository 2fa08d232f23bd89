"""Weight provenance: an annotation that says where a weight's values came from and whether they may change."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from surgery.graph.annotations import Annotation, dropped
from surgery.reasons import Code, Reason

Consumer = tuple[str, int]  # a consumer: the name of its first output, and the index of its input
SourceRelation = Literal["folded", "pieced"] | tuple[int, ...]


@dataclass(frozen=True)
class Provenance:
    sources: tuple[str, ...] = ()  # tensors of the exported model or of a checkpoint. Empty if a pass invented it
    passes: tuple[str, ...] = ()
    exported_as: str | None = None  # None if a pass made this weight
    form: SourceRelation | None = None  # its relation to the source, as a checkpoint proved. A tuple is an axis order
    aliases: Mapping[str, Provenance] = field(default_factory=dict)  # the weights merged into it
    readers: tuple[Consumer, ...] = ()  # for an alias: the consumers that it had before the merge
    frozen: int = 0  # 0 if it is not frozen, or else an id that survives renaming
    fresh: bool = False  # the running pass made or changed it, and is not in `passes` yet

    @classmethod
    def exported(cls, name: str) -> Provenance:
        return cls((name,), exported_as=name)


@dataclass(frozen=True, eq=False)
class _LazyProvenance:
    """A provenance that is computed on demand. Otherwise each fold in a long chain would copy all earlier names."""

    parents: tuple[Provenance | _LazyProvenance, ...]

    def provenance(self) -> Provenance:
        found = list[Provenance]()
        seen, pending = set[_LazyProvenance](), list[Provenance | _LazyProvenance]([self])
        while pending:
            if isinstance(each := pending.pop(), Provenance):
                found.append(each)
            elif each not in seen:
                seen.add(each)
                pending += reversed(each.parents)
        return derived_provenance(found)


# It is not propagated: a replacement has other values, so the driver and the tracker compute its provenance again.
PROVENANCE = Annotation[ir.Value, Provenance | _LazyProvenance]("surgery.provenance", dropped)


def _annotation(value: ir.Value | None) -> Provenance | _LazyProvenance | None:
    return None if value is None else PROVENANCE.get(value)


def has_provenance(value: ir.Value | None) -> bool:
    return _annotation(value) is not None


def provenance_of(value: ir.Value | None) -> Provenance | None:
    if value is None:
        return None
    if isinstance(found := _annotation(value), _LazyProvenance):
        PROVENANCE.set(value, found := found.provenance())
    return found


def provenance_or_own(value: ir.Value) -> Provenance:
    """Returns the weight's provenance. A weight that has none is its own source."""
    return provenance_of(value) or Provenance.exported(value.name or "")


def copy_provenance(old: ir.Value, new: ir.Value) -> None:
    """Copies the provenance to another `ir.Value` that holds the same weight."""
    if (provenance := provenance_of(old)) is not None:
        PROVENANCE.set(new, provenance)


def derived_provenance(parents: Iterable[Provenance | None]) -> Provenance:
    known = [parent for parent in parents if parent is not None]
    sources = dict.fromkeys(itertools.chain.from_iterable(parent.sources for parent in known))
    return Provenance(tuple(sources), tuple(dict.fromkeys(name for each in known for name in each.passes)), fresh=True)


def record_derived(new: ir.Value, parents: Iterable[ir.Value | None]) -> ir.Value:
    """Records that the constant `new` is computed from `parents`, and returns it."""
    PROVENANCE.set(new, _LazyProvenance(tuple(filter(None, map(_annotation, parents)))))
    return new


def record_changed(value: ir.Value) -> None:
    """Records that the running pass has changed a weight."""
    PROVENANCE.set(value, replace(provenance_or_own(value), fresh=True))


def is_frozen(value: ir.Value | None) -> bool:
    return isinstance(found := _annotation(value), Provenance) and found.frozen > 0


def frozen_among(values: Iterable[ir.Value | None], verb: str = "it reads") -> Reason | None:
    """Returns a reason that names the first frozen weight among these, if there is one. `verb` begins its text."""
    frozen = next((value for value in values if value is not None and is_frozen(value)), None)
    return None if frozen is None else Reason(Code.FROZEN_WEIGHT, f"{verb} the frozen weight '{frozen.name}'")
