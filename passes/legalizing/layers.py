"""Splits a constrained node into single-layer nodes, since a constraint reaches only the layer with the node's name."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from surgery.dla.buildable import has_unnamed_layers
from surgery.dla.target import Target
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.rewrite import Builder, need, rule
from surgery.passes.legalizing.attributes import without
from surgery.passes.legalizing.definitions import constant_axes, shifted_log_sum_exp, wrote_a_mean_as_a_sum
from surgery.passes.legalizing.helpers import cast, in_fp32, known_rank, number, reduced, times, type_of, widened
from surgery.passes.legalizing.norms import spelled_out_a_layer_normalization

# The parser names the extra layers of these ops with the node's name and a counter that differs between models.
_NUMBERED = ("HardSwish", "MeanVarianceNormalization", "Mish", "ReduceL1", "ReduceLogSum")
_SQUARING = ("GlobalLpPool", "LpNormalization", "MeanVarianceNormalization", "ReduceL2")
_VARIADIC = {"Sum": "Add", "Max": "Max", "Min": "Min"}


def may_overflow_unseen(node: ir.Node, target: Target) -> bool:
    """Returns whether TensorRT may square the input in FP16. The measured tensor ranges do not show those squares."""
    if not is_op(node, *_SQUARING) or attribute(node, "p", 2) == 1:
        return False
    dtype = operand(node).dtype
    return dtype == ir.DataType.FLOAT16 or (dtype == ir.DataType.FLOAT and not target.strongly_typed)


def is_several_layers(node: ir.Node, target: Target) -> bool:
    if is_op(node, *_VARIADIC):
        return len(node.inputs) > 2
    return is_op(node, *_NUMBERED) or has_unnamed_layers(node, target)


@rule("Gemm")
def split_a_gemm(b: Builder, node: ir.Node) -> ir.Value:
    """Gemm(a, b, c) -> Gemm(a, b) * alpha + c * beta."""
    y = times(b, b.Gemm(*node.inputs[:2], **without(node, "alpha", "beta")), attribute(node, "alpha", 1.0))
    bias = input_at(node, 2)
    return y if bias is None else b.Add(y, times(b, bias, attribute(node, "beta", 1.0)))


def _power_sum(b: Builder, x: ir.Value, p: int, axes: list[int], keepdims: int = 1) -> ir.Value:
    powers = b.Abs(x) if p == 1 else b.Mul(x, x) if p == 2 else b.Pow(b.Abs(x), number(b, p, x))
    return reduced(b, "ReduceSum", powers, axes, keepdims)


def _norm(b: Builder, x: ir.Value, p: int, axes: list[int], keepdims: int = 1) -> ir.Value:
    total = _power_sum(b, x, p, axes, keepdims)
    return total if p == 1 else b.Sqrt(total) if p == 2 else b.Pow(total, number(b, 1 / p, x))


@rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
def split_a_reduction(b: Builder, node: ir.Node) -> ir.Value:
    """ReduceL2(x) -> Sqrt(ReduceSum(x * x)), and likewise for the others."""
    x, axes, keepdims = widened(b, operand(node)), constant_axes(node), attribute(node, "keepdims", 1)
    if is_op(node, "ReduceLogSum"):
        y = b.Log(reduced(b, "ReduceSum", x, axes, keepdims))
    elif is_op(node, "ReduceSumSquare"):
        y = _power_sum(b, x, 2, axes, keepdims)
    else:
        y = _norm(b, x, 1 if is_op(node, "ReduceL1") else 2, axes, keepdims)
    in_fp32(b)
    return cast(b, y, type_of(operand(node)))


@rule("GlobalLpPool", "LpNormalization", "MeanVarianceNormalization")
def split_a_norm(b: Builder, node: ir.Node) -> ir.Value:
    """Decomposes a norm over the spatial axes, or a division by the norm along one axis or by the deviation."""
    x, p = widened(b, operand(node)), attribute(node, "p", 2)
    if is_op(node, "GlobalLpPool"):
        y = _norm(b, x, p, list(range(2, known_rank(x))))
    elif is_op(node, "LpNormalization"):  # a zero vector stays zero
        norm = _norm(b, x, p, [attribute(node, "axis", -1)])
        y = b.Div(x, b.Add(norm, cast(b, b.Equal(norm, number(b, 0, x)), type_of(x))))
    else:
        axes = attribute(node, "axes", [0, 2, 3])
        spread = b.Sub(x, reduced(b, "ReduceMean", x, axes))
        deviation = b.Sqrt(reduced(b, "ReduceMean", b.Mul(spread, spread), axes))
        y = b.Div(spread, b.Add(deviation, number(b, attribute(node, "epsilon", 1e-9), x)))
    in_fp32(b)
    return cast(b, y, type_of(operand(node)))


@rule("LogSoftmax")
def split_a_log_softmax(b: Builder, node: ir.Node) -> ir.Value:
    """LogSoftmax(x) -> d - Log(ReduceSum(Exp(d))), where d is x less its largest element."""
    need(b.opsets[""] >= 13, "before opset 13, it works on several axes at once")
    _, shifted, logarithm = shifted_log_sum_exp(b, operand(node), [attribute(node, "axis", -1)])
    return b.Sub(shifted, logarithm)


@rule("HardSwish", "Mish", "Celu", "Shrink")
def split_an_activation(b: Builder, node: ir.Node) -> ir.Value:
    """HardSwish(x) -> x * HardSigmoid(x), and likewise by the definitions of the others."""
    x = operand(node)
    if is_op(node, "HardSwish"):
        return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    if is_op(node, "Mish"):
        return b.Mul(x, b.Tanh(b.Softplus(x)))
    if is_op(node, "Celu"):
        alpha = attribute(node, "alpha", 1.0)
        need(alpha > 0, "its alpha is not positive")
        return times(b, b.Elu(times(b, x, 1 / alpha), alpha=1.0), alpha)
    shrunk = b.Sub(x, times(b, b.Sign(x), attribute(node, "bias", 0.0)))
    need((bound := attribute(node, "lambd", 0.5)) >= 0 and math.isfinite(bound), "its bound is negative")
    return b.Where(b.Greater(b.Abs(x), number(b, bound, x)), shrunk, number(b, 0, x))


@rule("Clip")
def split_a_clip(b: Builder, node: ir.Node) -> ir.Value:
    """Clip(x, low, high) with computed bounds -> Min(Max(x, low), high)."""
    y = operand(node)
    for op_type, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
        y = y if bound is None else b.node(op_type, y, bound)
    return y


@rule(*_VARIADIC)
def split_into_pairs(b: Builder, node: ir.Node) -> ir.Value:
    """Sum(a, b, c) -> Add(Add(a, b), c), and likewise for Max and Min."""
    inputs = [operand(node, index) for index in range(len(node.inputs))]
    return functools.reduce(functools.partial(b.node, _VARIADIC[node.op_type]), inputs)


RULES = [
    split_a_gemm,
    split_a_reduction,
    split_a_norm,
    split_a_log_softmax,
    split_an_activation,
    split_a_clip,
    split_into_pairs,
    wrote_a_mean_as_a_sum,
    spelled_out_a_layer_normalization,
]
