"""Rewrites Q/DQ nodes so that TensorRT accepts them, where the result is exactly the same."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import HALVES, Array, array_of, derive, tensor_of
from surgery.graph.nodes import QUANTIZERS, attribute, input_at, is_op, operand
from surgery.graph.rewrite import Builder, known, need, rule
from surgery.graph.shapes import static_shape
from surgery.passes.legalizing.attributes import without
from surgery.passes.legalizing.helpers import cast, known_rank, type_of, widened
from surgery.passes.legalizing.norms import fp32_constant

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8


@rule(*QUANTIZERS)
def stated_an_axis(b: Builder, node: ir.Node) -> ir.Value | None:
    """Sets the axis explicitly, because a missing axis means 0 to TensorRT and 1 to ONNX."""
    if "axis" in node.attributes or static_shape(operand(node, 1)) in ((), (1,)):
        return None
    return b.node(node.op_type, *node.inputs, axis=1, **node.attributes)


@rule(*QUANTIZERS)
def stated_a_zero_point(b: Builder, node: ir.Node) -> ir.Value | None:
    """Adds an explicit zero point, which TensorRT 8.5 needs even if it is 0."""
    integers = node.outputs[0] if is_op(node, "QuantizeLinear") else operand(node)
    if input_at(node, 2) is not None or integers.dtype != _INT8:
        return None
    zero = np.zeros(known(static_shape(operand(node, 1)), "the shape of its scale is not static"), np.int8)
    return b.node(node.op_type, *node.inputs[:2], zero, **without(node, "output_dtype"))


@rule(*QUANTIZERS)
def given_an_fp32_scale(b: Builder, node: ir.Node) -> ir.Value | None:
    """Q/DQ with an FP16 scale -> Q/DQ in FP32, with a Cast on its float side."""
    x, scale = operand(node), operand(node, 1)
    if scale.dtype not in HALVES:
        return None
    y = b.node(node.op_type, widened(b, x), fp32_constant(b, scale), *node.inputs[2:], **node.attributes)
    return y if is_op(node, "QuantizeLinear") else cast(b, y, type_of(scale))


def _along_its_axis(node: ir.Node, parameter: Array) -> Array:
    need(not attribute(node, "block_size"), "it is quantized in blocks")
    if parameter.size == 1:
        return parameter.reshape(())
    rank = known_rank(operand(node))
    return parameter.reshape(-1, *[1] * (rank - 1 - attribute(node, "axis", 1) % rank))


@rule("DequantizeLinear")
def folded_an_int32_bias(b: Builder, node: ir.Node) -> ir.Value | None:
    """DequantizeLinear(INT32 constant) -> a float constant. TensorRT quantizes a bias itself."""
    integers, scale, zero = (array_of(input_at(node, index)) for index in range(3))
    if operand(node).dtype != ir.DataType.INT32 or integers is None or scale is None:
        return None
    need(input_at(node, 2) is None or (zero is not None and not zero.any()), "its zero point is not 0")
    floats = integers.astype(np.float32) * _along_its_axis(node, scale.astype(np.float32))
    return b.constant(floats, f"{operand(node).name}.float", type_of(node.outputs[0]), of=node.inputs[:2])


@rule("DequantizeLinear")
def replaced_a_zero_scale(b: Builder, node: ir.Node) -> ir.Value | None:
    """A channel of weights whose scale is 0 -> zeros with a scale of 1."""
    weights, scale, zero = tensor_of(operand(node)), array_of(node.inputs[1]), array_of(input_at(node, 2))
    if weights is None or scale is None or scale.all() or weights.dtype != _INT8 or (zero is not None and zero.any()):
        return None
    alive = _along_its_axis(node, scale != 0)
    cleared = derive(weights, lambda array: array * alive)
    integers = b.constant(cleared, f"{operand(node).name}.cleared", of=node.inputs[:1])
    ones = b.constant(np.where(scale == 0, 1, scale), dtype=type_of(operand(node, 1)), of=node.inputs[1:2])
    return b.DequantizeLinear(integers, ones, *node.inputs[2:], **node.attributes)


def _centred_zero_point(node: ir.Node) -> Array | None:
    """Returns the INT8 zero point that replaces a UINT8 zero point of 128, or None if the node has another."""
    zero = array_of(input_at(node, 2))
    return np.zeros_like(zero, np.int8) if zero is not None and zero.dtype == np.uint8 and (zero == 128).all() else None


@rule("DequantizeLinear")
def centred_uint8_as_int8(b: Builder, node: ir.Node) -> ir.Value | None:
    """UINT8 with a zero point of 128 -> INT8 with a zero point of 0, which has the same levels."""
    if (zero := _centred_zero_point(node)) is None:
        return None
    x, source = operand(node), operand(node).producer()
    if (weights := tensor_of(x)) is not None:
        shifted = derive(weights, lambda array: array.astype(np.int16) - 128, dtype=_INT8, elementwise=True)
        integers = b.constant(shifted, f"{x.name}.int8", of=[x])
    elif source is not None and is_op(source, "QuantizeLinear") and (own := _centred_zero_point(source)) is not None:
        integers = b.QuantizeLinear(*source.inputs[:2], own, **without(source, "output_dtype"))
    else:
        return None
    return b.DequantizeLinear(integers, node.inputs[1], zero, **node.attributes)


@rule("DequantizeLinear")
def shifted_uint8_into_int8(b: Builder, node: ir.Node) -> ir.Value | None:
    """A UINT8 pair with a zero point of 0 -> an INT8 pair on x - 128 * scale, with that added again afterwards."""
    source = operand(node).producer()
    if source is None or not is_op(source, "QuantizeLinear") or operand(node).dtype != _UINT8:
        return None
    before, after = (_middle(b, each) for each in (source, node))
    shifted = b.Sub(operand(source), before[0])
    integers = b.QuantizeLinear(shifted, source.inputs[1], before[1], **without(source, "output_dtype"))
    return b.Add(b.DequantizeLinear(integers, node.inputs[1], after[1], **node.attributes), after[0])


def _middle(b: Builder, node: ir.Node) -> tuple[ir.Value, Array]:
    """Returns the float value of UINT8 level 128, and an INT8 zero point."""
    scale, zero = known(array_of(node.inputs[1]), "its scale is computed"), array_of(input_at(node, 2))
    need(input_at(node, 2) is None or (zero is not None and not zero.any()), "its zero point is not 0")
    middle = b.constant(_along_its_axis(node, scale * 128), dtype=type_of(operand(node, 1)))
    return middle, np.zeros(scale.shape, np.int8)


EXPLICIT_DEFAULTS = [stated_an_axis, stated_a_zero_point]
REPAIRS = [folded_an_int32_bias, replaced_a_zero_scale, centred_uint8_as_int8]
