"""Works out what one build of a converted model teaches about the board, with further small builds where needed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.commands.learn.bisecting import causes_in
from surgery.commands.learn.generalizing import Culprit, entries_for, entry_for_several
from surgery.deploy.board.asking import NO_REASON, Answer, Asker, Depth
from surgery.deploy.board.bench import Trial
from surgery.deploy.board.checking import Deviation
from surgery.deploy.board.jobs import Tensors
from surgery.deploy.board.pieces import Host, Piece
from surgery.dla.entries import Fault, Rejection
from surgery.dla.traits import rejection_of, traits_of
from surgery.graph.nodes import QUANTIZERS, is_op, label

_STILL = "Leaving it out of INT8 did not help."


@dataclass
class Lesson:
    asker: Asker
    trial: Trial
    planned: Collection[str]  # the nodes that the conversion has meant for the DLA
    entries: list[Rejection] = field(default_factory=list)

    def _nodes(self, names: Collection[str]) -> list[ir.Node]:
        chosen = set(names)
        return [
            node
            for node in self.trial.unit.model.graph
            if label(node) in chosen and not is_op(node, "Cast", *QUANTIZERS)
        ]

    @property
    def lost(self) -> list[ir.Node]:
        """The nodes that were planned for the DLA and are not known to be there."""
        audit, named = self.trial.audit, self.trial.blame.layers
        off = {*audit.gpu_layers, *([] if audit.complete else named)} if self.trial.is_built else self.planned
        return self._nodes([name for name in self.planned if name in off])

    def from_the_placement(self) -> None:
        trial, blame, lost = self.trial, self.trial.blame, self.lost
        refused = {node: blame.layers[label(node)] for node in lost if label(node) in blame.layers}
        others, on_dla = [node for node in lost if node not in refused], self._nodes(trial.audit.dla_layers)
        # A layer of a subgraph that failed has passed the checks that TensorRT makes on single layers.
        self._generalize("unsupported", refused, [*on_dla, *(others if trial.is_built and blame.subgraphs else ())])
        is_unexplained = trial.is_built and not refused and trial.record.cap is None
        if others and (blame.subgraphs or is_unexplained):
            suspect = Piece(Host(trial.unit.model, trial.unit.plan.int8), tuple(others))
            said = next((line for _, line in blame.subgraphs), NO_REASON)
            self._bisect(
                suspect if trial.is_built else self._named_part(suspect), "compiled", said, on_dla, thorough=True
            )

    def _named_part(self, suspect: Piece) -> Piece:
        """A failed build names only the first subgraph that fails, and the others may be fine."""
        ends = {name for own, _ in self.trial.blame.subgraphs for name in own}
        parts = (each for each in suspect.components() if not ends.isdisjoint(map(label, each.nodes)))
        nodes = self._nodes([label(node) for each in parts for node in each.nodes])
        return Piece(suspect.host, tuple(nodes)) if nodes else suspect

    def from_the_outputs(self, deviation: Deviation, sample: Tensors) -> None:
        audit, unit = self.trial.audit, self.trial.unit
        unplaced = (name for name in self.planned if name not in audit.gpu_layers)
        if nodes := self._nodes({*audit.dla_layers, *unplaced}):
            suspect = Piece(Host(unit.model, unit.plan.int8, sample), tuple(nodes))
            said = f"The output '{deviation.output}' {deviation.describe()}" if deviation.is_certain else ""
            self._bisect(suspect, "run", said, [], thorough=deviation.is_wrong)

    def _bisect(self, suspect: Piece, depth: Depth, said: str, accepted: list[ir.Node], *, thorough: bool) -> None:
        faults = ("wrong",) if depth == "run" else ("unsupported", "uncompilable")
        purpose = "which layer computes wrongly" if depth == "run" else "which layer the DLA compiler fails on"

        fence_is_suspect = any(is_op(node, self.asker.fence) for node in suspect.nodes)

        def ask(pieces: Sequence[Piece], *, every: bool = False) -> dict[Piece, Answer]:
            def is_enough(piece: Piece, answer: Answer) -> bool:
                """Any other cause shows in the next build of the whole model."""
                return answer.verdict in faults and not every and not (piece.may_be_fenced and fence_is_suspect)

            strict = self._is_strict and depth != "run"
            answers = self.asker.ask(pieces, depth, purpose, strict=strict, is_enough=is_enough)
            if depth == "compiled":  # a group whose result is right may still hide a wrong layer
                accepted.extend(
                    node for piece in pieces if answers[piece].verdict == "accepted" for node in piece.nodes
                )
            return {piece: answer for piece, answer in answers.items() if answer.verdict in faults}

        for cause in causes_in(suspect, ask, self.asker.room, self._is_explained, thorough=thorough):
            fault = cause.answer.verdict
            assert fault not in ("accepted", "unknown")
            alone = f"{said.rstrip('.')}. " * bool(said) + "Bisecting the model"
            if len(cause.nodes) == 1:
                evidence = f"{alone} leaves {label(cause.nodes[0])}: {cause.answer.evidence}"
                self._generalize(fault, {cause.nodes[0]: evidence}, accepted)
            else:
                self.entries.append(
                    entry_for_several(cause, fault, f"{alone} finds no single layer: {cause.answer.evidence}")
                )
            if any(each.op == self.asker.fence for each in self.entries):
                return  # the other groups may have failed only because of the layers that were put around them

    @property
    def _is_strict(self) -> bool:
        return self.trial.unit.plan.no_fallback

    def _is_explained(self, node: ir.Node) -> bool:
        return any(each.op == node.op_type and each.where.holds(traits_of(node)) for each in self.entries)

    def _generalize(self, fault: Fault, evidence: dict[ir.Node, str], accepted: Sequence[ir.Node]) -> None:
        int8, dla = self.trial.unit.plan.int8, self.trial.unit.plan.target.dla
        assert dla is not None

        def in_int8(node: ir.Node) -> bool:
            if int8 is not None:
                return label(node) in int8.int8_nodes
            return any(is_op(each, "DequantizeLinear") for each in node.predecessors())

        culprits = []
        for node, line in evidence.items():
            if (known := rejection_of(node, dla, "int8")) and in_int8(node):  # its neighbours' Q/DQ keep it in INT8
                self.entries.append(
                    known.model_copy(update={"only": None, "evidence": f"{line.rstrip('.')}. {_STILL}"})
                )
            else:
                culprits.append(Culprit(node.op_type, traits_of(node), line, in_int8(node)))
        ops = {each.op for each in culprits}
        layers = [(node.op_type, traits_of(node)) for node in accepted if node.op_type in ops]
        self.entries += entries_for(self.asker, fault, culprits, layers, strict=self._is_strict and fault != "wrong")
