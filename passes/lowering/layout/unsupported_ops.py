"""Describes, for layout assignment, the ops that cannot be lowered for Orin's DLA. They only get rank 4."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.support import DLA_TYPES
from surgery.dla.target import Dla
from surgery.graph.constants import is_weight, scalar_of
from surgery.graph.indexing import reduced_axes
from surgery.graph.nodes import PRODUCTS, QUANTIZERS, attribute, input_at, is_op, operand
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.layout.layouts import Layout, to_physical
from surgery.passes.lowering.layout.ops import DESCRIBED, Op, axis_of, copy_of, on_first_input, registrar
from surgery.passes.lowering.strides import Shape

# Between DLA layers, these ops are better in rank 4 on any target, because the reshapes around them then cancel.
LIFTED_EVERYWHERE = ("InstanceNormalization", *sorted(QUANTIZERS))
FOREIGN: dict[str, Callable[[ir.Node], Op]] = {}
_describes = registrar(FOREIGN)


def has_a_layout(node: ir.Node, dla: Dla) -> bool:
    """Returns whether the node gets a layout. With no GPU fallback, all of this module's ops do."""
    return is_op(node, *DESCRIBED, *(LIFTED_EVERYWHERE if dla.gpu_fallback else FOREIGN))


def describe_for(node: ir.Node, dla: Dla) -> Op:
    """Describes the node's lowering for Orin's DLA, or else the same op in rank 4, or raises MatchFailure."""
    if is_op(node, *DESCRIBED):
        try:
            need(node.outputs[0].dtype in DLA_TYPES or not is_op(node, *PRODUCTS), "it does not work on floats")
            return DESCRIBED[node.op_type](node)
        except MatchFailure:
            if dla.gpu_fallback or not is_op(node, *FOREIGN):
                raise
    return FOREIGN[node.op_type](node)


@_describes(
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Cast", "Ceil", "Celu", "Cos", "Cosh", "Elu",
    "Erf", "Exp", "Floor", "Gelu", "IsInf", "IsNaN", "Log", "Mish", "Not", "Reciprocal", "Round", "Selu", "Shrink",
    "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "ThresholdedRelu",
)  # fmt: skip
def _unary(node: ir.Node) -> Op:
    return on_first_input(node, copy_of(node))


def _on_inputs(
    node: ir.Node, shapes: Sequence[Shape], result: Shape, attributes: Callable[[Layout], dict[str, int]],
    own_axes: int = 0,
) -> Op:  # fmt: skip
    """Describes an op whose inputs all have a layout. They broadcast along all but their last `own_axes` axes."""
    shared = len(result) - own_axes

    def emit(b: LoweringBuilder, layout: Layout) -> list[ir.Value]:
        inputs = [
            to_physical(b, operand(node, index), shape, layout, (*result[:shared], *shape[shared:]))
            for index, shape in enumerate(shapes)
        ]
        return [b.node(node.op_type, *inputs, **{**node.attributes, **attributes(layout)})]

    return Op(node, dict(enumerate(shapes)), [result], emit, broadcasts=shared)


@_describes(
    "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual", "Less",
    "LessOrEqual", "Mod", "Or", "Pow", "Where", "Xor",
)  # fmt: skip
def _broadcasting(node: ir.Node) -> Op:
    full = sizes_of(node.outputs[0])
    return _on_inputs(node, [aligned(sizes_of(value), len(full)) for value in node.inputs], full, lambda _: {})


@_describes("MatMul")
def _matrix_product(node: ir.Node) -> Op:
    left, right = map(sizes_of, node.inputs)
    rank = max(len(left), len(right), 2)
    left, right = aligned(left, rank), aligned(right if len(right) > 1 else (*right, 1), rank)
    result = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    op = _on_inputs(node, [left, right], result, lambda _: {}, own_axes=2)
    return replace(op, anchors={rank - 2: [HEIGHT], rank - 1: [WIDTH]})


@_describes("GatherElements", "ScatterElements")
def _by_elements(node: ir.Node) -> Op:
    axis, shapes = axis_of(node), [sizes_of(value) for value in node.inputs]
    axes = [each for each, sizes in enumerate(zip(*shapes, strict=True)) if each == axis or len(set(sizes)) > 1]
    op = _on_inputs(node, shapes, sizes_of(node.outputs[0]), lambda at: {"axis": at.slot_of(axis)}, len(shapes[0]))
    return replace(op, axes=axes)


@_describes("Gather")
def _gather(node: ir.Node) -> Op:
    """Describes a Gather. Its indices are flattened to a vector, as their rank adds to that of the result."""
    axis, shape, count = axis_of(node), sizes_of(operand(node)), math.prod(sizes_of(node.inputs[1]))

    def emit(b: LoweringBuilder, layout: Layout) -> list[ir.Value]:
        data, index = to_physical(b, operand(node), shape, layout), b.reshaped(operand(node, 1), [count])
        return [b.Gather(data, index, axis=layout.slot_of(axis))]

    return Op(node, {0: shape}, [(*shape[:axis], count, *shape[axis + 1 :])], emit, [axis])


@_describes("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "LpNormalization", "TopK")
def _along_an_axis(node: ir.Node) -> Op:
    need(node.graph is not None and node.graph.opset_imports[""] >= 13, "before opset 13, its axis has another meaning")
    picks, shape = is_op(node, "ArgMax", "ArgMin"), sizes_of(operand(node))
    axis = axis_of(node, 0 if picks else -1)

    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> list[ir.Value]:
        attributes = {**node.attributes, "axis": layout.slot_of(axis), **({"keepdims": 1} if picks else {})}
        return b.several(node.op_type, len(node.outputs), x, *node.inputs[1:], **attributes)

    return on_first_input(node, make, result=(*shape[:axis], 1, *shape[axis + 1 :]) if picks else None, axes=[axis])


@_describes("CumSum")
def _running_sum(node: ir.Node) -> Op:
    axis = int(known(scalar_of(node.inputs[1]), "its axis is not constant")) % len(sizes_of(operand(node)))
    return on_first_input(
        node, lambda b, x, at: b.CumSum(x, np.array(at.slot_of(axis), np.int64), **node.attributes), axes=[axis]
    )


@_describes("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare")
def _reduction(node: ir.Node) -> Op:
    shape, axes = sizes_of(operand(node)), known(reduced_axes(node), "its axes are not constant")
    need(axes, "runtimes disagree on what it does with no axis")
    return on_first_input(
        node,
        lambda b, x, layout: b.reduced(node.op_type, x, sorted(set(map(layout.slot_of, axes)))),
        result=tuple(1 if axis in axes else size for axis, size in enumerate(shape)),
        axes=axes,
        together=True,
    )


@_describes("LayerNormalization", "RMSNormalization")
def _layer_norm(node: ir.Node) -> Op:
    """Describes a normalization whose normalized axes are merged into the width."""
    shape, axis = sizes_of(operand(node)), axis_of(node, -1)
    lead, inner = shape[:axis], shape[axis:]
    merged, parameters = (*lead, math.prod(inner)), [value for value in node.inputs[1:] if value is not None]
    need(all(map(is_weight, parameters)), "its scale or bias is not constant")
    need(all(set(aligned(sizes_of(each), len(shape))[:axis]) <= {1} for each in parameters), "its scale varies by row")

    def as_a_vector(b: LoweringBuilder, value: ir.Value) -> ir.Value:
        if sizes_of(value) == merged[-1:]:
            return value
        own = aligned(sizes_of(value), len(shape))[axis:]
        return b.derived(value, lambda array: np.broadcast_to(array.reshape(own), inner), merged[-1:], ".rank4")

    def emit(b: LoweringBuilder, layout: Layout) -> list[ir.Value]:
        inputs = [to_physical(b, operand(node), merged, layout), *(as_a_vector(b, each) for each in parameters)]
        return b.several(node.op_type, len(node.outputs), *inputs, **{**node.attributes, "axis": -1})

    return Op(node, {0: merged}, [merged, *[(*lead, 1)] * (len(node.outputs) - 1)], emit, anchors={axis: [WIDTH]})


@_describes("InstanceNormalization", "GroupNormalization", "GlobalLpPool")
def _by_channel(node: ir.Node) -> Op:
    need(len(sizes_of(operand(node))) > 1, "it has no channels")
    return on_first_input(node, copy_of(node), anchors={0: [0], 1: [CHANNELS]})


@_describes("Trilu")
def _triangle(node: ir.Node) -> Op:
    rank = len(sizes_of(operand(node)))
    return on_first_input(node, copy_of(node), anchors={rank - 2: [HEIGHT], rank - 1: [WIDTH]})


@_describes(*QUANTIZERS)
def _quantizer(node: ir.Node) -> Op:
    need(not attribute(node, "block_size"), "it uses block quantization")
    if math.prod(sizes_of(input_at(node, 1))) == 1:
        return on_first_input(node, copy_of(node))
    axis = axis_of(node, 1)

    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> ir.Value:
        return b.node(node.op_type, x, *node.inputs[1:], **{**node.attributes, "axis": layout.slot_of(axis)})

    return on_first_input(node, make, axes=[axis])
