"""Decomposes normalizations into simpler ops. Statistics are computed in FP32, as in TensorRT's own layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import derive, tensor_of
from surgery.graph.nodes import attribute, input_at, is_op, is_used, operand, uses_of
from surgery.graph.rewrite import Builder, known, need, rule
from surgery.passes.legalizing.helpers import (
    cast,
    in_fp32,
    ints,
    known_rank,
    number,
    reduced,
    shape_of,
    size_of,
    type_of,
    widened,
)

_FLOAT = ir.DataType.FLOAT


def standardized(
    b: Builder, x: ir.Value, axes: Sequence[int], epsilon: float, *, centred: bool = True
) -> tuple[ir.Value, ir.Value | None, ir.Value]:
    """Returns (x - mean) / deviation in the type of x, then the mean and the deviation in FP32."""
    wide = widened(b, x)
    mean = reduced(b, "ReduceMean", wide, axes) if centred else None
    spread = wide if mean is None else b.Sub(wide, mean)
    start = len(b.nodes)
    variance = reduced(b, "ReduceMean", b.Mul(spread, spread), axes)
    deviation = b.Sqrt(b.Add(variance, number(b, epsilon, variance)))
    result = b.Div(spread, deviation)
    in_fp32(b, start)
    return cast(b, result, type_of(x)), mean, deviation


def scaled_and_shifted(b: Builder, y: ir.Value, scale: ir.Value, bias: ir.Value | None) -> ir.Value:
    y = b.Mul(cast(b, y, type_of(scale)), scale)
    return y if bias is None else b.Add(y, bias)


def _by_channel(b: Builder, parameter: ir.Value, rank: int) -> ir.Value:
    """Reshapes a per-channel parameter so that it broadcasts along axis 1."""
    ones = [1] * (rank - 2)
    if (tensor := tensor_of(parameter)) is None:
        return b.Reshape(parameter, ints(1, -1, *ones))
    return b.constant(derive(tensor, shape=(1, tensor.size, *ones)), f"{parameter.name}.reshaped", of=[parameter])


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def spelled_out_a_layer_normalization(b: Builder, node: ir.Node) -> list[ir.Value | None]:
    """LayerNormalization(x, s, b) -> (x - mean) / Sqrt(variance + epsilon) * s + b. The other two take no mean."""
    x, axis, centred = operand(node), attribute(node, "axis", -1), is_op(node, "LayerNormalization")
    axes = range(axis if axis < 0 else axis - known_rank(x), 0)
    y, mean, deviation = standardized(b, x, axes, attribute(node, "epsilon", 1e-5), centred=centred)
    statistics = [*[mean] * centred, b.Reciprocal(deviation)]
    results = [each and cast(b, each, _FLOAT) for each in statistics]
    return [scaled_and_shifted(b, y, operand(node, 1), input_at(node, 2)), *results]


@rule("GroupNormalization")
def wrote_groups_as_instances(b: Builder, node: ir.Node) -> ir.Value:
    """GroupNormalization(x) -> InstanceNormalization(x as N x groups x rest), as PyTorch exports it."""
    x, scale, bias, groups = operand(node), operand(node, 1), operand(node, 2), attribute(node, "num_groups")
    by_group = b.opsets[""] < 21  # from then on, the scale and the bias have a number for each channel
    neutral = (b.constant(np.full(groups, fill), dtype=type_of(x)) for fill in (1, 0))
    grouped = b.Reshape(x, ints(0, groups, -1))
    parameters = (scale, bias) if by_group else neutral
    y = b.InstanceNormalization(grouped, *parameters, epsilon=attribute(node, "epsilon", 1e-5))
    y = b.Reshape(y, shape_of(b, x))
    return y if by_group else scaled_and_shifted(b, y, *(_by_channel(b, v, known_rank(x)) for v in (scale, bias)))


@rule("BatchNormalization")
def spelled_out_batch_statistics(b: Builder, node: ir.Node) -> ir.Value | None:
    """BatchNormalization(x, training_mode=1) -> a normalization over every axis but the channels."""
    if not attribute(node, "training_mode"):
        return None
    need(not any(map(is_used, node.outputs[1:])), "its running statistics are used")
    need(
        all(len(uses_of(operand(node, index))) == 1 for index in (3, 4)),
        "its running statistics are also read as other constants, which ONNX Runtime overwrites on every run",
    )
    x = operand(node)
    rank = known_rank(x)
    y = standardized(b, x, [0, *range(2, rank)], attribute(node, "epsilon", 1e-5))[0]
    scale, bias = (cast(b, _by_channel(b, operand(node, index), rank), type_of(x)) for index in (1, 2))
    return scaled_and_shifted(b, y, scale, bias)


@rule("InstanceNormalization")
def spelled_out_an_instance_normalization(b: Builder, node: ir.Node) -> ir.Value | None:
    """Decomposes an InstanceNormalization that has computed parameters, over 5 dimensions, or one spatial element."""
    x = operand(node)
    rank = known_rank(x)
    single = all(size_of(x, axis) == 1 for axis in range(2, rank))
    if rank <= 5 and not single and None not in map(tensor_of, node.inputs[1:]):
        return None
    y = standardized(b, x, range(2, rank), attribute(node, "epsilon", 1e-5))[0]
    return scaled_and_shifted(b, y, *(_by_channel(b, operand(node, index), rank) for index in (1, 2)))


def fp32_constant(b: Builder, value: ir.Value) -> ir.Value:
    tensor = known(tensor_of(value), f"'{value.name}' is not a constant")
    return b.constant(derive(tensor, dtype=_FLOAT), f"{value.name}.fp32", of=[value])


@rule("InstanceNormalization")
def given_fp32_parameters(b: Builder, node: ir.Node) -> ir.Value | None:
    """InstanceNormalization in FP16 -> the same in FP32, between casts."""
    x = operand(node)
    if (wide := widened(b, x)) is x:
        return None
    parameters = (fp32_constant(b, operand(node, index)) for index in (1, 2))
    return cast(b, b.InstanceNormalization(wide, *parameters, **node.attributes), type_of(x))


RULES = [
    spelled_out_a_layer_normalization,
    wrote_groups_as_instances,
    spelled_out_batch_statistics,
    spelled_out_an_instance_normalization,
]
