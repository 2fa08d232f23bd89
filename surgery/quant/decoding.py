"""Finds the nodes after the last trained layer that turn its results into boxes or keypoints.

In INT8, a coordinate would have 127 steps across the whole image, and would share that scale with any score beside it.
"""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import dims, is_weight, live_inputs, tensor_of
from surgery.graph.nodes import PRODUCTS, VIEWS, is_op, operand
from surgery.graph.origins import IS_UNTRAINED
from surgery.graph.shapes import aligned, rank_of
from surgery.quant.layers import fused_chains

_MOVING = ("Transpose", "Slice", "Split", *VIEWS)


def decoding_nodes(graph: ir.Graph, *, gives_coordinates: bool) -> set[ir.Node]:
    """Unless the model is known to give coordinates, only a tail that adds anchors or takes an expectation counts."""
    trained = {node for chain in fused_chains(graph, lambda _: True) if _is_trained(chain[0]) for node in chain}
    body = set(trained)
    for node in reversed(graph):
        if any(consumer in body for value in node.outputs for consumer in value.consumers()):
            body.add(node)
    logits = _logits(graph)
    for node in graph:  # moving a layer's INT8 result loses nothing, and logits are no coordinates yet
        if is_op(node, *_MOVING) or (is_op(node, "Concat") and node.outputs[0] in logits):
            body.update([node] * all(value.producer() in body for value in live_inputs(node)))
    tail = {node for node in graph if node not in body and live_inputs(node)}
    found = [node for node in tail if gives_coordinates or _has_anchors(node) or _is_expectation(node)]
    tail.difference_update(found)
    for node in found:
        neighbours = {each.producer() for each in live_inputs(node)}.union(*(v.consumers() for v in node.outputs))
        found += (new := tail.intersection(neighbours))
        tail -= new
    return set(found) if trained else set()


def _logits(graph: ir.Graph) -> set[ir.Value]:
    """Returns the tensors that are only moved and joined until a Softmax or a Sigmoid reads them."""
    found: set[ir.Value] = set()

    def squashes(node: ir.Node) -> bool:
        return is_op(node, "Softmax", "Sigmoid") or (is_op(node, "Concat", *_MOVING) and found.issuperset(node.outputs))

    for value in (value for node in reversed(graph) for value in node.outputs):
        found.update([value] * (not value.is_graph_output() and all(map(squashes, value.consumers()))))
    return found


def _is_trained(node: ir.Node) -> bool:
    has_weights = is_op(node, *PRODUCTS) and any(map(is_weight, node.inputs))
    return has_weights and not IS_UNTRAINED.get(node) and not _is_expectation(node)


def _is_expectation(node: ir.Node) -> bool:
    """Returns whether it weighs a Softmax's bins with one vector, as YOLOv8 does to get a distance."""
    weights, source = tensor_of(node.inputs[1]) if is_op(node, *PRODUCTS) else None, node
    if weights is None or weights.size != max(dims(weights), default=0):
        return False
    while (producer := operand(source).producer()) is not None and is_op(producer, *_MOVING):
        source = producer
    return is_op(producer, "Softmax")


def _has_anchors(node: ir.Node) -> bool:
    """Returns whether it adds a constant that differs from one position to the next."""
    constants = filter(None, map(tensor_of, node.inputs)) if is_op(node, "Add", "Sub") else ()
    rank = rank_of(node.outputs[0]) or 0
    return rank > 2 and any(sum(size > 1 for size in aligned(dims(each), rank)[1:]) > 1 for each in constants)
