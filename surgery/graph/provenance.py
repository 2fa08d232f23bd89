"""Where a weight's numbers came from and whether they may change, as a mark on its value."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from surgery.graph.annotations import Annotation, dropped
from surgery.reasons import Code, Reason

Reader = tuple[str, int]  # the name of a node's first output, and which of its inputs is meant
Form = Literal["folded", "pieced"] | tuple[int, ...]


@dataclass(frozen=True)
class Provenance:
    sources: tuple[str, ...] = ()  # tensors of the exported model, or of a checkpoint. Empty if a pass made it up
    passes: tuple[str, ...] = ()
    exported_as: str | None = None  # None if a pass made this weight
    form: Form | None = None  # as a checkpoint proved it. A tuple is the order of the source's axes
    aliases: Mapping[str, Provenance] = field(default_factory=dict)  # the weights merged into it
    readers: tuple[Reader, ...] = ()  # for one of those: where it was read
    frozen: int = 0  # if it is, a number that tells it from the others under any name
    fresh: bool = False  # the running pass made it, and is not in `passes` yet

    @classmethod
    def exported(cls, name: str) -> Provenance:
        return cls((name,), exported_as=name)


@dataclass(frozen=True, eq=False)
class _Heir:
    """A lineage that is worked out when asked for. In a long run of folds, each would copy all the names before it."""

    parents: tuple[Provenance | _Heir, ...]

    def provenance(self) -> Provenance:
        found, seen, pending = list[Provenance](), set[_Heir](), list[Provenance | _Heir]([self])
        while pending:
            if isinstance(each := pending.pop(), Provenance):
                found.append(each)
            elif each not in seen:
                seen.add(each)
                pending += reversed(each.parents)
        return descendant(found)


# A value that replaces a weight has other numbers, so the driver and the tracker work its provenance out anew.
PROVENANCE = Annotation[ir.Value, Provenance | _Heir]("surgery.provenance", dropped)


def _mark(value: ir.Value | None) -> Provenance | _Heir | None:
    return None if value is None else PROVENANCE.get(value)


def has_provenance(value: ir.Value | None) -> bool:
    return _mark(value) is not None


def provenance_of(value: ir.Value | None) -> Provenance | None:
    if value is None:
        return None
    if isinstance(mark := _mark(value), _Heir):
        PROVENANCE.set(value, mark := mark.provenance())
    return mark


def provenance_or_own(value: ir.Value) -> Provenance:
    """A weight that nothing has marked is its own source."""
    return provenance_of(value) or Provenance.exported(value.name or "")


def copy_provenance(old: ir.Value, new: ir.Value) -> None:
    """For the same weight in another value."""
    if (provenance := provenance_of(old)) is not None:
        PROVENANCE.set(new, provenance)


def descendant(parents: Iterable[Provenance | None]) -> Provenance:
    known = [parent for parent in parents if parent is not None]
    sources = dict.fromkeys(itertools.chain.from_iterable(parent.sources for parent in known))
    return Provenance(tuple(sources), tuple(dict.fromkeys(name for each in known for name in each.passes)), fresh=True)


def descend(new: ir.Value, parents: Iterable[ir.Value | None]) -> ir.Value:
    """Mark a constant as computed from these."""
    PROVENANCE.set(new, _Heir(tuple(filter(None, map(_mark, parents)))))
    return new


def touch(value: ir.Value) -> None:
    """Mark a weight as changed by the running pass."""
    PROVENANCE.set(value, replace(provenance_or_own(value), fresh=True))


def is_frozen(value: ir.Value | None) -> bool:
    return isinstance(mark := _mark(value), Provenance) and mark.frozen > 0


def frozen_among(values: Iterable[ir.Value | None], verb: str = "it reads") -> Reason | None:
    """Returns a reason that names the first frozen weight among these, if there is one. `verb` begins its text."""
    frozen = next((value for value in values if value is not None and is_frozen(value)), None)
    return None if frozen is None else Reason(Code.FROZEN_WEIGHT, f"{verb} the frozen weight '{frozen.name}'")
