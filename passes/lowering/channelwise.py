"""Layers that treat each channel independently, so that they can run on a subset or a permutation of channels."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import Array, live_io
from surgery.graph.indexing import has_constant_parameters, reduced_axes
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.builder import LoweringBuilder

POINTWISE = ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Abs", "Neg", "Clip", "HardSigmoid", "HardSwish")
CHANNELWISE = (*POINTWISE, "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization")
ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu")
REDUCTIONS = ("ReduceMean", "ReduceMax")


def is_channelwise(node: ir.Node) -> bool:
    if not is_op(node, "Conv", *CHANNELWISE) or len(node.outputs) > 1 or not has_constant_parameters(node):
        return False
    shapes = [static_shape(value) or () for value in (operand(node), node.outputs[0])]
    if any(len(shape) != 4 for shape in shapes):
        return False
    return not is_op(node, "Conv") or 1 < attribute(node, "group", 1) == shapes[0][1] == shapes[1][1]


def keeps_channels_apart(node: ir.Node) -> bool:
    """Returns whether each channel of a rank-4 result needs only the same channel of each input, or its only one."""
    if is_op(node, *REDUCTIONS) and len(sizes_of(node.outputs[0])) == len(sizes_of(operand(node))) == 4:
        return min(reduced_axes(node) or [0]) > 1
    if is_op(node, *ELEMENTWISE):
        return all(len(sizes_of(value)) == 4 for value in live_io(node))
    return is_channelwise(node)


def on_channels(b: LoweringBuilder, node: ir.Node, x: ir.Value, index: Array) -> ir.Value:
    """Rebuilds the node for a tensor x that holds the channels `index` of its original input."""
    if not is_op(node, "Conv", "BatchNormalization"):
        return b.node(node.op_type, x, *node.inputs[1:], **node.attributes)
    parameters = [
        b.derived(value, lambda array: array[index], (len(index), *sizes_of(value)[1:]), ".picked")
        for value in node.inputs[1:]
        if value is not None
    ]
    groups = {"group": len(index)} if attribute(node, "group", 1) > 1 else {}
    return b.node(node.op_type, x, *parameters, **{**node.attributes, **groups})


def channelwise_before(b: LoweringBuilder, value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Returns the input and the layers, in order, of the channelwise chain that produces only this value."""
    layers: list[ir.Node] = []
    while (node := b.sole_producer(value)) is not None and is_channelwise(node):
        layers.append(node)
        value = operand(node)
    return value, layers[::-1]
