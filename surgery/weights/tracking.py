"""Following every weight through a run, whatever a pass does to the graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.graph.constants import same_numbers
from surgery.graph.provenance import PROVENANCE, Provenance, descendant, provenance_of, provenance_or_own
from surgery.graph.weights import stored, weights
from surgery.weights.record import read_record, write_record


@dataclass(frozen=True)
class _Entry:
    provenance: Provenance
    tensor: ir.TensorProtocol
    readers: frozenset[tuple[str, int]]

    @classmethod
    def of(cls, value: ir.Value) -> _Entry:
        return cls(provenance_or_own(value), stored(value), _readers(value))


class ProvenanceTracker:
    """The rewrite driver marks what its rules derive. This adds the passes' names, and works out the rest."""

    def __init__(self, model: ir.Model) -> None:
        self.passes = list(read_record(model))  # those of earlier runs too
        self._before: dict[str | None, _Entry] = {}

    def remember(self, model: ir.Model) -> None:
        """Before a pass that is not trusted."""
        self._before = {value.name: _Entry.of(value) for value in weights(model.graph)}

    def close(self, model: ir.Model, name: str, *, trusted: bool = True) -> None:
        """A pass has run. A `trusted` one marks the weights whose numbers it changes; any other's are compared."""
        self.passes += [] if name in self.passes else [name]
        present = {value.name: value for value in weights(model.graph)}
        gone = [entry for old, entry in self._before.items() if old not in present]
        for value in present.values():
            provenance = provenance_of(value)
            if not trusted:
                provenance = self._traced(value, gone)
            if provenance is None or provenance.fresh:
                PROVENANCE.set(value, self._stamped(provenance or Provenance(), name))
            elif not trusted:
                PROVENANCE.set(value, provenance)
        self._before = {}

    def write(self, models: Iterable[ir.Model]) -> None:
        for model in models:
            write_record(model, self.passes)

    def _stamped(self, provenance: Provenance, name: str) -> Provenance:
        passes = {*provenance.passes, name}
        return replace(provenance, passes=tuple(each for each in self.passes if each in passes), fresh=False)

    def _traced(self, value: ir.Value, gone: Sequence[_Entry]) -> Provenance:
        """By its name, its numbers, or the layer that reads it."""
        tensor, readers = stored(value), _readers(value)
        if (old := self._before.get(value.name)) is not None:
            return old.provenance if same_numbers(old.tensor, tensor) else replace(old.provenance, fresh=True)
        alike = [old for old in gone if same_numbers(old.tensor, tensor)]
        if alike:
            return replace(max(alike, key=lambda old: len(old.readers & readers)).provenance, fresh=True)
        return descendant(old.provenance for old in self._before.values() if old.readers & readers)


def _readers(value: ir.Value) -> frozenset[tuple[str, int]]:
    return frozenset((node.name or node.outputs[0].name or "", index) for node, index in value.uses() if node.outputs)
