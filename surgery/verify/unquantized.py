"""Removes the rounding from a Q/DQ model: its activations are scaled and saturated as before, but stay floats.

The last bit of a float can move a quantized value by a whole level, so two equivalent Q/DQ models may differ by a few
percent. Without the rounding they agree as closely as float models do.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import fed_values
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.graph.nodes import VIEWS, input_at, is_op, operand, uses_of, walk
from surgery.graph.shapes import static_shape
from surgery.graph.snapshot import Snapshot

_LEVELS = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_ROUNDING = ("QuantizeLinear", "DynamicQuantizeLinear")


def can_be_unquantized(model: ir.Model) -> bool:
    return _quantized_activations(model) is not None


def unquantized(snapshot: Snapshot) -> Snapshot:
    """Returns an FP32 model without its activations' rounding, or unchanged if the rounding cannot be removed."""
    model = snapshot.model()
    if not (activations := _quantized_activations(model)):
        return snapshot
    graph, names = model.graph, Names.of(model.graph)
    for node in list(graph):
        if is_op(node, "QuantizeLinear") and node.outputs[0] in activations:
            b, levels = Inserter(graph, names, node.outputs[0]), np.iinfo(activations[node.outputs[0]].numpy())
            scaled = b.add("Add", b.add("Div", operand(node), _scalar(b, node, 1)), _scalar(b, node, 2))
            result = b.add("Min", b.add("Max", scaled, np.float32(levels.min)), np.float32(levels.max))
        elif is_op(node, "DequantizeLinear") and operand(node) in activations:
            b = Inserter(graph, names, node.outputs[0])
            result = b.add("Mul", b.add("Sub", operand(node), _scalar(b, node, 2)), _scalar(b, node, 1))
        else:
            continue
        old = node.outputs[0]
        if old in activations:
            activations[result] = activations[old]
        result.shape = old.shape
        for use in old.uses():
            use.node.replace_input_with(use.idx, result)
        replace_output(graph, old, result, names.fresh(f"{old.name}.rounded"))
        graph.remove(node, safe=True)
    for value in activations:
        value.dtype = ir.DataType.FLOAT
    return Snapshot.of(model)


def _scalar(b: Inserter, node: ir.Node, index: int) -> ir.Value:
    """Returns a quantizer's scale or zero point, as a float of rank 0."""
    if (given := input_at(node, index)) is None:
        return b.constant(np.float32(0))
    return b.add("Reshape", b.cast(given), np.zeros(0, np.int64))


def _quantized_activations(model: ir.Model) -> dict[ir.Value, ir.DataType] | None:
    """Returns the tensors between each activation's QuantizeLinear and its DequantizeLinear nodes, with their types.

    Returns None if anything else computes with such a tensor, or if an activation has more than one scale.
    """
    graph = model.graph
    nested = (node for each in (graph, *(f.graph for f in model.functions.values())) for node in walk(each))
    if any(is_op(node, *_ROUNDING) and node.graph is not graph for node in nested):
        return None
    if not (rounding := [node for node in graph if is_op(node, *_ROUNDING)]):
        return {}
    fed = fed_values(graph)
    starts = [node for node in rounding if operand(node) in fed]
    if not all(is_op(node, "QuantizeLinear") and _has_one_scale(node) for node in starts):
        return None
    found: dict[ir.Value, ir.DataType] = {}
    pending = [node.outputs[0] for node in starts]
    while pending:
        value = pending.pop()
        if value.dtype is None or value.dtype not in _LEVELS or value.is_graph_output():
            return None
        found[value] = value.dtype
        for consumer, index in uses_of(value):
            if index or consumer.graph is not graph:
                return None
            if is_op(consumer, "Transpose", *VIEWS):
                pending.append(consumer.outputs[0])
            elif not (is_op(consumer, "DequantizeLinear") and _has_one_scale(consumer)):
                return None
    return found


def _has_one_scale(node: ir.Node) -> bool:
    return static_shape(operand(node, 1)) in ((), (1,))
