"""Lowers activations and elementwise arithmetic on tensors of rank 4."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.dla.support import broadcasts
from surgery.graph.constants import array_of, is_constant, scalar_of
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.affine import variable_operand
from surgery.passes.lowering.axes import expanded
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.precision.hazards import FP16_MAX, FP16_TINY

_LARGEST_POWER = 8
_UNBOUNDED = 3e38  # exporters write FP32's extremes for "no bound"


def _scalar(b: LoweringBuilder, number: float, like: ir.Value) -> ir.Value:
    return b.numbers(np.full((1, 1, 1, 1), number), like)


def _unit_ramp(b: LoweringBuilder, x: ir.Value, slope: float, middle: float) -> ir.Value:
    return b.Clip(b.scaled(x, slope, middle), b.numbers(0, x), b.numbers(1, x))


@lowering("HardSigmoid")
def hard_sigmoid_as_clip(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """HardSigmoid becomes Clip(alpha * x + beta, 0, 1)."""
    return _unit_ramp(b, operand(node), attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5))


@lowering("HardSwish")
def hard_swish_as_clip(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """HardSwish becomes x * Clip(x / 6 + 1 / 2, 0, 1)."""
    return b.Mul(operand(node), _unit_ramp(b, operand(node), 1 / 6, 0.5))


@lowering("Clip")
def clip_as_max_and_min(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Clip becomes Min(Max(x, low), high), with Relu for a 0. Scaling into the DLA's own Clip would lose digits."""
    need(has_constant_parameters(node), "its bounds are not constant")
    x = operand(node)
    low, high = (attribute(node, name, scalar_of(input_at(node, index))) for index, name in ((1, "min"), (2, "max")))
    need(not any(bound is not None and math.isnan(bound) for bound in (low, high)), "one of its bounds is NaN")
    if low is not None and low > -_UNBOUNDED:
        x = b.Max(x, _scalar(b, low, x)) if low else b.Relu(x)
    return b.Min(x, _scalar(b, high, x)) if high is not None and high < _UNBOUNDED else x


@lowering("Neg")
def negation_as_scale(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Neg becomes a Scale layer with a gain of -1."""
    return b.scaled(operand(node), -1)


@lowering("Div")
def division_as_product(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """x / c becomes x * (1 / c), for a constant c."""
    x, divisor = operand(node), operand(node, 1)
    sizes = np.abs(known(array_of(divisor), "the DLA has no FP16 division, and its divisor is not constant"))
    assert x.dtype is not None
    least = float(np.finfo(x.dtype.numpy()).tiny)
    need(least <= sizes.min() and sizes.max() <= 1 / least, f"the reciprocal of its divisor does not fit {x.dtype}")
    return b.Mul(x, b.derived(divisor, lambda array: 1 / array.astype(np.float64), sizes.shape, ".reciprocal"))


@lowering("Pow")
def power_as_products(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """A Pow with an integer exponent from 1 to 8 becomes repeated squaring."""
    x, exponent = operand(node), scalar_of(node.inputs[1])
    whole = exponent is not None and exponent in range(1, _LARGEST_POWER + 1)
    need(whole, f"the DLA has no FP16 power, and its exponent is not one whole number from 1 to {_LARGEST_POWER}")
    result = x
    for bit in bin(int(exponent or 0))[3:]:
        result = b.Mul(result, result)
        result = b.Mul(result, x) if bit == "1" else result
    return result


@lowering("Sum", "Mean", "Max", "Min")
def many_inputs_in_pairs(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """The inputs are combined two at a time. A Mean is then scaled by 1 / n."""
    if is_op(node, "Max", "Min") and len(node.inputs) == 2:
        return None
    terms = [operand(node, index) for index in range(len(node.inputs))]
    # The largest input goes first, so that each smaller one meets an operand of the full shape.
    terms.sort(key=lambda value: (is_constant(value), -math.prod(sizes_of(value))))
    total = terms[0]
    for term in terms[1:]:
        total = b.node(node.op_type if is_op(node, "Max", "Min") else "Add", *_broadcastable(b, total, term))
    return b.scaled(total, 1 / len(terms)) if is_op(node, "Mean") and len(terms) > 1 else total


@lowering("Add", "Sub", "Mul")
def affine_as_scale(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Arithmetic with one constant for each channel becomes a BatchNormalization, which TensorRT makes one Scale."""
    x, full = variable_operand(node), sizes_of(node.outputs[0])
    if x is None or sizes_of(x) != full:
        return None
    first = x is node.inputs[0]
    constant = operand(node, int(first))
    shape = aligned(sizes_of(constant))
    if math.prod(shape) != shape[1]:
        return None
    numbers: Any = known(array_of(constant), "").astype(np.float64).ravel()
    # convert-dtype must still be able to recognize an epsilon such as 1e-12, or a mask such as -1e9.
    if not FP16_TINY <= np.abs(numbers).max() <= FP16_MAX / 64:
        return None
    if is_op(node, "Mul"):
        return b.scaled(x, numbers, 0, constant.name, gain_of=[constant])
    gain, shift = (1, numbers) if is_op(node, "Add") else (1, -numbers) if first else (-1, numbers)
    return b.scaled(x, gain, shift, constant.name, shift_of=[constant])


@lowering("Add", "Sub", "Mul", "Max", "Min")
def broadcast_spelled_out(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """An operand that the DLA cannot broadcast, such as N1HW, is expanded first. Constants get rank 4."""
    if len(node.inputs) != 2:
        return None
    operands = _broadcastable(b, operand(node, 0), operand(node, 1))
    return None if operands == list(node.inputs) else b.node(node.op_type, *operands)


def _broadcastable(b: LoweringBuilder, *given: ir.Value) -> list[ir.Value]:
    operands, full = list(given), np.broadcast_shapes(*map(sizes_of, given))
    need(all(is_constant(value) or sizes_of(value)[0] == full[0] for value in given), "it broadcasts along the batch")
    shapes = [aligned(sizes_of(value)) for value in operands]
    wanted = [shape[1:] if broadcasts(shape, full) else full[1:] for shape in shapes]
    if full[1:] not in wanted:
        wanted[is_constant(operands[1])] = full[1:]
    for index, (value, shape) in enumerate(zip(operands, shapes, strict=True)):
        new = (shape[0], *wanted[index])
        if not is_constant(value):
            operands[index] = expanded(b, value, new)
        elif sizes_of(value) != new:
            operands[index] = b.derived(value, lambda array, new=new: np.broadcast_to(array, new), new, ".rank4")  # type: ignore[misc]
    return operands


@lowering("PRelu")
def slope_of_rank_4(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """A constant per-channel slope gets rank 4. Any other PRelu becomes Relu(x) + slope * Min(x, 0)."""
    x, slope = operand(node), operand(node, 1)
    shape = aligned(sizes_of(slope))
    if is_constant(slope) and math.prod(shape) == shape[1]:
        return b.PRelu(x, b.derived(slope, lambda array: array, shape, ".rank4"))
    return b.Add(b.Relu(x), b.Mul(b.Min(x, _scalar(b, 0, x)), slope))


RULES = [
    hard_sigmoid_as_clip,
    hard_swish_as_clip,
    clip_as_max_and_min,
    negation_as_scale,
    division_as_product,
    power_as_products,
    many_inputs_in_pairs,
    affine_as_scale,
    broadcast_spelled_out,
    slope_of_rank_4,
]
