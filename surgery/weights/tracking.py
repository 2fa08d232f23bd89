"""Tracks each weight's provenance through a run, whatever a pass does to the graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.graph.constants import same_numbers
from surgery.graph.provenance import PROVENANCE, Provenance, derived_provenance, provenance_of, provenance_or_own
from surgery.graph.weights import stored, weights
from surgery.weights.record import read_record, write_record


@dataclass(frozen=True)
class _Entry:
    provenance: Provenance
    tensor: ir.TensorProtocol
    consumers: frozenset[tuple[str, int]]

    @classmethod
    def of(cls, value: ir.Value) -> _Entry:
        return cls(provenance_or_own(value), stored(value), _consumers(value))


class ProvenanceTracker:
    """Completes the provenance that the rewrite driver annotates: adds the pass names, and infers what is missing."""

    def __init__(self, model: ir.Model) -> None:
        self.passes = list(read_record(model))  # including the passes of earlier runs
        self._before: dict[str | None, _Entry] = {}

    def before_pass(self, model: ir.Model) -> None:
        """Records the weights before an untrusted pass runs, for `after_pass` to compare with."""
        self._before = {value.name: _Entry.of(value) for value in weights(model.graph)}

    def after_pass(self, model: ir.Model, name: str, *, trusted: bool = True) -> None:
        """Updates provenance after a pass. A `trusted` pass annotates its changes; for others, values are compared."""
        self.passes += [] if name in self.passes else [name]
        present = {value.name: value for value in weights(model.graph)}
        removed = [entry for old, entry in self._before.items() if old not in present]
        for value in present.values():
            provenance = provenance_of(value)
            if not trusted:
                provenance = self._infer(value, removed)
            if provenance is None or provenance.fresh:
                PROVENANCE.set(value, self._with_pass(provenance or Provenance(), name))
            elif not trusted:
                PROVENANCE.set(value, provenance)
        self._before = {}

    def write(self, models: Iterable[ir.Model]) -> None:
        for model in models:
            write_record(model, self.passes)

    def _with_pass(self, provenance: Provenance, name: str) -> Provenance:
        passes = {*provenance.passes, name}
        return replace(provenance, passes=tuple(each for each in self.passes if each in passes), fresh=False)

    def _infer(self, value: ir.Value, removed: Sequence[_Entry]) -> Provenance:
        """Infers a weight's provenance from its name, or else its values, or else its consumers."""
        tensor, consumers = stored(value), _consumers(value)
        if (old := self._before.get(value.name)) is not None:
            return old.provenance if same_numbers(old.tensor, tensor) else replace(old.provenance, fresh=True)
        alike = [old for old in removed if same_numbers(old.tensor, tensor)]
        if alike:
            return replace(max(alike, key=lambda old: len(old.consumers & consumers)).provenance, fresh=True)
        return derived_provenance(old.provenance for old in self._before.values() if old.consumers & consumers)


def _consumers(value: ir.Value) -> frozenset[tuple[str, int]]:
    return frozenset((node.name or node.outputs[0].name or "", index) for node, index in value.uses() if node.outputs)
