"""Lowers logic, comparisons and Where to arithmetic, where that is proven to give the same result for every input.

A NaN survives any arithmetic, and 0 times an infinity is NaN. So these rules check their operands' bounds first.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from surgery.dla.support import DLA_TYPES
from surgery.graph.bounds import BIT, limits_of
from surgery.graph.constants import FLOATS, array_of, is_constant, scalar_of
from surgery.graph.nodes import is_op, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.masks import SMALL, as_float, float_type
from surgery.passes.precision.hazards import FP16_MAX

# Each comparison in terms of a > b, as (whether its inputs are swapped, whether the result is negated).
_COMPARISONS = {"Greater": (0, 0), "Less": (1, 0), "GreaterOrEqual": (1, 1), "LessOrEqual": (0, 1)}
_GAIN_BITS = 14  # log2 of each gain in a step function: the largest power of 2 that leaves FP16 its headroom
_MAX_RUNS = 32
_HINT = "If it never does, set assume_finite in lower-for-dla"


def _negated(b: LoweringBuilder, mask: ir.Value) -> ir.Value:
    if is_constant(mask):
        return b.derived(mask, lambda array: 1 - array, sizes_of(mask), ".negated")
    return b.Sub(b.numbers(1, mask), mask)


def _as_boolean(b: LoweringBuilder, mask: ir.Value) -> ir.Value:
    """Casts a mask to BOOL. The next rule reads past the Cast, so it remains only at an output or before the GPU."""
    return b.Cast(b.bounds.declare(mask, BIT), to=int(ir.DataType.BOOL))


@lowering("Not", "And", "Or", "Xor", any_rank=True, any_type=True)
def logic_as_arithmetic(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """On masks of 0 and 1, Not becomes 1 - a, And a * b, Or Max(a, b), and Xor Abs(a - b)."""
    masks = [as_float(b, operand(node, index), float_type(node)) for index in range(len(node.inputs))]
    if is_op(node, "Not", "Xor"):
        return _as_boolean(b, _negated(b, masks[0]) if is_op(node, "Not") else b.Abs(b.Sub(*masks)))
    return _as_boolean(b, b.node("Mul" if is_op(node, "And") else "Max", *masks))


def _least_gap(b: LoweringBuilder, first: ir.Value, second: ir.Value) -> float:
    """Returns a lower bound on any nonzero difference. Fails to match if subtracting may misorder the tensors."""
    bounds = [b.bounds.of(value) for value in (first, second)]
    if first.dtype not in FLOATS:  # a Cast keeps the order, so a large integer stays beyond every small one
        is_small = any(each.within(SMALL) for each in bounds)
        need(is_small, f"it compares integers that may exceed {SMALL.high:.0f}, where FP16 is inexact")
        return 1
    need(first.dtype in DLA_TYPES, f"it works on {first.dtype}")
    for value, each in zip((first, second), bounds, strict=True):
        need(not each.nan, f"'{value.name}' may hold a NaN, which arithmetic cannot turn into 0 or 1. {_HINT}")
    need(all(each.finite for each in bounds), "it compares with an infinity")
    if all(each.whole for each in bounds):
        return 1
    assert first.dtype is not None
    constants = (array_of(value) for value in (first, second))
    nearest = max((np.abs(array).min() for array in constants if array is not None), default=0)
    return float(np.spacing(first.dtype.numpy().type(nearest / 2)))


def _step(b: LoweringBuilder, x: ir.Value, gap: float) -> ir.Value:
    """Builds a step function: 0 up to 0, and 1 from `gap` on. A Clip before each gain prevents overflow."""
    zero, one, gain = (b.numbers(each, x) for each in (0, 1, 2**_GAIN_BITS))
    x = b.Clip(x, zero, one)
    for _ in range(math.ceil(-math.log2(gap) / _GAIN_BITS)):
        x = b.Clip(b.Mul(x, gain), zero, one)
    return x


@lowering("Equal", *_COMPARISONS, any_rank=True, any_type=True)
def comparison_as_a_step(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """For integers with one small side, a > b becomes Clip(a - b, 0, 1). Floats with no NaN add gains and Clips."""
    if not limits_of(operand(node).dtype).finite:
        return None
    swapped, negated = _COMPARISONS.get(node.op_type, (0, 1))
    operands = operand(node, swapped), operand(node, 1 - swapped)
    gap = _least_gap(b, *operands)
    first, second = (as_float(b, each, float_type(node)) for each in operands)
    against_zero = scalar_of(second) == 0 and sizes_of(first) == sizes_of(node.outputs[0])
    difference = first if against_zero else b.Sub(first, second)
    mask = _step(b, b.Abs(difference) if is_op(node, "Equal") else difference, gap)
    return _as_boolean(b, _negated(b, mask) if negated else mask)


@lowering("Cast", when="always", any_rank=True)
def integers_as_a_mask(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A Cast of integers to BOOL becomes Clip(Abs(x), 0, 1)."""
    x = operand(node)
    if node.outputs[0].dtype != ir.DataType.BOOL or not limits_of(x.dtype).whole or b.bounds.of(x).within(BIT):
        return None
    return _as_boolean(b, _step(b, b.Abs(as_float(b, x, float_type(node))), 1))


def _is_same(first: ir.Value, second: ir.Value) -> bool:
    return first is second or (scalar_of(first) is not None and scalar_of(first) == scalar_of(second))


@lowering("Where", any_rank=True, any_type=True)
def choice_as_an_activation(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Where(x < c, c, x) and the like become Max or Min, and Where(x > 0, x, a * x) a PRelu. A NaN stays a NaN."""
    test, chosen, other = operand(node).producer(), operand(node, 1), operand(node, 2)
    if test is None or not is_op(test, *_COMPARISONS) or b.excluded(test) or chosen.dtype not in DLA_TYPES:
        return None
    greater, lesser = (operand(test, index) for index in ((0, 1) if "Greater" in test.op_type else (1, 0)))
    result = None
    for x, bound, above, below in ((greater, lesser, chosen, other), (lesser, greater, other, chosen)):
        if _is_same(above, x) and _is_same(below, bound) and not b.bounds.of(chosen).nan:
            result = b.node("Max", x, bound)
        elif _is_same(above, bound) and _is_same(below, x) and not b.bounds.of(chosen).nan:
            result = b.node("Min", x, bound)
        elif above is x and scalar_of(bound) == 0 and (slope := _factor(b, below, x)) is not None:
            result = b.PRelu(x, slope) if sizes_of(below) == sizes_of(x) else None
    return result if result is not None and sizes_of(result) == sizes_of(node.outputs[0]) else None


def _factor(b: LoweringBuilder, product: ir.Value, x: ir.Value) -> ir.Value | None:
    """Returns c if the product is x * c for a finite constant c."""
    node = product.producer()
    if node is None or not is_op(node, "Mul") or b.excluded(node) or x not in node.inputs:
        return None
    factor = operand(node, int(node.inputs[0] is x))
    return factor if is_constant(factor) and b.bounds.of(factor).finite else None


@lowering("Where", any_rank=True, any_type=True)
def constant_choice_as_slices(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A constant mask that varies along one axis becomes slices of both inputs and a Concat, safe for any values."""
    mask, full, branches = array_of(node.inputs[0]), sizes_of(node.outputs[0]), (operand(node, 2), operand(node, 1))
    sliceable = all(not is_constant(each) and sizes_of(each) == full and each.dtype in DLA_TYPES for each in branches)
    if mask is None or not sliceable:
        return None
    mask = mask.reshape(aligned(mask.shape, len(full)))
    axes = [axis for axis in range(mask.ndim) if (mask != mask.take([0], axis)).any()]
    if not axes:
        return branches[int(mask.all())]
    line = np.moveaxis(mask, axes[0], 0).reshape(full[axes[0]], -1)[:, 0]
    runs = np.split(np.arange(len(line)), np.flatnonzero(line[1:] != line[:-1]) + 1)
    if len(axes) > 1 or len(runs) > _MAX_RUNS:
        return None
    parts = [b.cropped(branches[int(line[run[0]])], {axes[0]: (int(run[0]), int(run[-1]) + 1)}) for run in runs]
    return b.Concat(*parts, axis=axes[0])


@lowering("Where", any_rank=True, any_type=True)
def choice_as_products(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Where becomes x * mask + y * (1 - mask), if x and y are proven finite."""
    result, dtype, branches = node.outputs[0], float_type(node), (operand(node, 1), operand(node, 2))
    if result.dtype not in DLA_TYPES and not limits_of(result.dtype).whole:
        return None
    need(not is_op(operand(node).producer(), "IsNaN", "IsInf"), "it replaces NaN or infinity, which a Mul would keep")
    for value in branches:
        bounds = b.bounds.of(value)
        if is_constant(value):
            need(bounds.size <= FP16_MAX, f"its constant '{value.name}' does not fit FP16")
        need(bounds.finite, f"'{value.name}' may hold a NaN or an infinity, which a Mul would keep. {_HINT}")
        is_exact = value.dtype in FLOATS or bounds.within(SMALL)
        need(is_exact, f"its integers may exceed {SMALL.high:.0f}, where FP16 is inexact")
    mask, terms = as_float(b, operand(node), dtype), []
    for value, share in zip(branches, (mask, _negated(b, mask)), strict=True):
        if b.bounds.of(value).size:
            terms.append(_product(b, as_float(b, value, dtype), share))
    need(not all(map(is_constant, terms)), "its result is a constant")
    total = b.summed(terms)
    total = total if sizes_of(total) == sizes_of(result) else b.Expand(total, np.array(sizes_of(result), np.int64))
    b.bounds.declare(total, b.bounds.of(result) if result.dtype != ir.DataType.BOOL else BIT)
    return total if total.dtype == result.dtype else b.Cast(total, to=int(known(result.dtype, "")))


def _product(b: LoweringBuilder, x: ir.Value, share: ir.Value) -> ir.Value:
    if is_constant(x) and is_constant(share):
        return b.numbers(known(array_of(x), "") * known(array_of(share), ""), x, of=[x, share])
    return b.Mul(x, share)


RULES = [
    logic_as_arithmetic,
    comparison_as_a_step,
    integers_as_a_mask,
    choice_as_an_activation,
    constant_choice_as_slices,
    choice_as_products,
]
