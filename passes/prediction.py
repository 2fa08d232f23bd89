"""Partitions a model as TensorRT will see it, which is after it has folded constants and fused Q/DQ pairs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.dla.devices import is_quantized
from surgery.dla.partition import Partition, Policy, partition
from surgery.dla.placement import Place, Placement
from surgery.dla.target import Target
from surgery.graph.constants import is_constant
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA
from surgery.graph.nodes import QUANTIZERS, is_op, label, operand, values
from surgery.graph.provenance import PROVENANCE
from surgery.graph.rewrite import Builder, rewrite, rule
from surgery.graph.shapes import static_shape
from surgery.passes.quantizing.stripping import fuse_qdq
from surgery.passes.simplifying import folding
from surgery.reasons import Code, Reason
from surgery.report import PassReport

_MOST_FOLDED = 2**28  # bytes
_FOLDED = Reason(Code.FOLDED, "TensorRT folds it into a constant")


@dataclass(frozen=True)
class Prediction:
    partition: Partition  # of the folded model, which is a copy if anything was folded
    originals: Mapping[ir.Node, ir.Node]  # for each node of that copy, the model's own
    places: Mapping[ir.Node, Place]  # of all the model's own nodes, the folded ones too

    def own(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Returns the model's own nodes for these nodes of the partition."""
        return [self.originals[node] for node in nodes if node in self.originals]

    def moved(self) -> dict[ir.Node, Reason]:
        """Returns the model's own nodes that the policy has moved off the DLA, each with the reason."""
        return {self.originals[node]: why for node, why in self.partition.moved.items() if node in self.originals}

    def placement(self) -> Placement:
        return replace(self.partition.placement(), nodes=tuple(self.places.values()))


def predict(model: ir.Model, target: Target, policy: Policy | None = None) -> Prediction:
    """The model is not changed."""
    fuses = fuses_qdq(model, target)
    view = model.clone() if fuses or (target.dla is not None and has_foldable_nodes(model)) else model
    originals = dict(zip(view.graph, model.graph, strict=True))
    if view is not model:
        for value in values(view.graph):
            PROVENANCE.clear(value)  # TensorRT folds a frozen weight like any other
        if fuses:
            fuse_qdq(view)
        fold_constants(view)
        gone = {own.outputs[0].name: own for node, own in originals.items() if node.graph is None}
        originals |= {
            n: gone[n.outputs[0].name] for n in view.graph if n not in originals and n.outputs[0].name in gone
        }
    found = partition(view, target, policy or Policy())
    if view is model:
        return Prediction(found, originals, found.places)
    places = {originals[node]: place for node, place in found.places.items() if node in originals}
    nodes = [node for node in model.graph if not is_op(node, "Constant")]
    for node in reversed(nodes):
        if node not in places:
            consumer = next((each for value in node.outputs for each in value.consumers() if each in places), None)
            device = "io" if consumer is None else places[consumer].device
            pinned = (
                found.fallback == "gpu"
                and target.dla is not None
                and bool(KEEP_OFF_DLA.get(node) or KEEP_FP32.get(node))
            )
            places[node] = Place("", "", "gpu" if pinned else device, _FOLDED, pinned)  # the build is told all the same
    return Prediction(found, originals, {n: replace(places[n], name=label(n), op=n.op_type) for n in nodes})


def fuses_qdq(model: ir.Model, target: Target) -> bool:
    return target.strongly_typed and target.dla is not None and target.dla.int8 and is_quantized(model)


def has_foldable_nodes(model: ir.Model) -> bool:
    """Whether a node reads only constants, or a shape. Most converted models have none, and need no copy."""

    def is_foldable(node: ir.Node) -> bool:
        if is_op(node, "Shape", "Size"):
            return static_shape(node.outputs[0]) is not None
        inputs = [value for value in node.inputs if value is not None]
        return bool(inputs) and all(map(is_constant, inputs)) and not is_op(node, *QUANTIZERS)

    return any(map(is_foldable, model.graph))


def fold_constants(model: ir.Model) -> None:
    rewrite(model, [_passed_a_weight_on, *folding.rules(model, _MOST_FOLDED)], PassReport(""))


@rule("Identity")
def _passed_a_weight_on(_: Builder, node: ir.Node) -> ir.Value | None:
    return operand(node) if is_constant(operand(node)) else None
