"""Folds a per-channel `x * gain + shift` into the weights of a neighbouring layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import (
    FLOATS,
    HALVES,
    Array,
    array_of,
    as_tensor,
    derive,
    dims,
    is_constant,
    read,
    tensor_of,
)
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.rewrite import Builder, known, need
from surgery.graph.shapes import rank_of
from surgery.graph.weights import Filters

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SUFFIX = ".folded"


@dataclass(frozen=True)
class Affine:
    """`x * gain + shift`. Each is a float64 vector that holds a single number, or one for each channel."""

    gain: Array
    shift: Array
    source: str  # the constant after which a new bias is named
    gain_of: tuple[ir.Value | None, ...] = ()  # the constants from which the gain is computed
    shift_of: tuple[ir.Value | None, ...] = ()

    def spread(self, channels: int) -> tuple[Array, Array]:
        need(self.gain.size in (1, channels) and self.shift.size in (1, channels), "its channels are not the layer's")
        need(np.isfinite(self.gain).all() and np.isfinite(self.shift).all(), "its scale or shift is not finite")
        return np.broadcast_to(self.gain, channels), np.broadcast_to(self.shift, channels)


def batchnorm_affine(bn: ir.Node) -> Affine:
    training = attribute(bn, "training_mode") or any(value.name for value in bn.outputs[1:])
    need(not training, "it uses batch statistics")
    need(attribute(bn, "spatial", 1), "it has statistics for each position")
    scale, bias, mean, variance = (
        known(array_of(value), "its parameters are not constant").astype(np.float64).ravel() for value in bn.inputs[1:5]
    )
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + attribute(bn, "epsilon", 1e-5))
        shift = bias - mean * gain
    return Affine(gain, shift, operand(bn, 2).name or "bias", (bn.inputs[1], bn.inputs[4]), tuple(bn.inputs[1:5]))


def variable_operand(node: ir.Node | None) -> ir.Value | None:
    """Returns x if the node is float arithmetic between x and a constant, and is affine in x."""
    if node is None or not is_op(node, *ARITHMETIC) or node.outputs[0].dtype not in FLOATS:
        return None
    left, right = map(is_constant, node.inputs)
    if left == right or (left and node.op_type == "Div"):
        return None
    return operand(node, 1 if left else 0)


def channel_axis(layer: ir.Node) -> int:
    """Returns the output axis along which the layer's weights vary."""
    if not is_op(layer, "MatMul"):
        return 1
    return known(rank_of(layer.outputs[0]), "the rank of the MatMul before it is not known") - 1


def absorb_after(b: Builder, layer: ir.Node, affine: Affine) -> ir.Value:
    """Builds layer(x) * gain + shift as one layer."""
    x, attributes = operand(layer), dict(layer.attributes)
    if is_op(layer, "BatchNormalization"):
        batchnorm_affine(layer)
        gain, shift = affine.spread(_weight(layer).size)
        scale = _scaled(b, layer, lambda w: w * gain, affine)
        return b.BatchNormalization(x, scale, _bias(b, layer, gain, shift, affine), *layer.inputs[3:], **attributes)

    shape = dims(_weight(layer))
    if is_op(layer, "Conv"):
        gain, shift = affine.spread(shape[0])
        factor = gain.reshape(-1, *[1] * (len(shape) - 1))
    elif is_op(layer, "ConvTranspose"):  # its weights are [in, out / groups, ...]
        groups = attribute(layer, "group", 1)
        gain, shift = affine.spread(shape[1] * groups)
        factor = Filters(shape, 1, groups).spread(gain)
    else:
        need(len(shape) >= 2, "the MatMul before it multiplies by a vector")
        transposed = attribute(layer, "transB", 0)
        gain, shift = affine.spread(shape[0 if transposed else -1])
        factor = gain[:, np.newaxis] if transposed else gain
    weight = operand(layer, 1) if (gain == 1).all() else _scaled(b, layer, _times(factor), affine)
    if is_op(layer, "MatMul"):
        if not shift.any():
            return b.MatMul(x, weight)
        need(rank_of(x) == 2 == len(shape), "the MatMul before it has no bias to take the shift")
        return b.Gemm(x, weight, _bias(b, layer, gain, shift, affine))
    attributes.pop("beta", None)
    needs_bias = shift.any() or input_at(layer, 2) is not None
    return b.node(layer.op_type, x, weight, _bias(b, layer, gain, shift, affine) if needs_bias else None, **attributes)


def absorb_before(b: Builder, conv: ir.Node, x: ir.Value, affine: Affine) -> ir.Value:
    """Builds Conv(x * gain + shift) as one Conv."""
    shape, groups = dims(_weight(conv)), attribute(conv, "group", 1)
    gain, shift = affine.spread(shape[1] * groups)
    padded = any(attribute(conv, "pads", [])) or attribute(conv, "auto_pad", "NOTSET").startswith("SAME")
    need(not (padded and shift.any()), "the Conv after it pads with zeros, which the shift must not reach")
    need(np.abs(gain).max() >= 1e-3, "its scale is so small that the weights would vanish in FP16")

    factor, offset = map(Filters(shape, 1, groups).spread, (gain, shift))
    weight = operand(conv, 1) if (gain == 1).all() else _scaled(b, conv, _times(factor), affine)
    bias = input_at(conv, 2)
    if shift.any():
        moved = (read(_weight(conv)).astype(np.float64) * offset).reshape(shape[0], -1).sum(axis=1)
        bias = _bias(b, conv, np.ones(shape[0]), moved, replace(affine, gain_of=(conv.inputs[1],)))
    return b.Conv(x, weight, bias, **conv.attributes)


def _weight(layer: ir.Node) -> ir.TensorProtocol:
    weight = known(tensor_of(layer.inputs[1]), f"the weights of the {layer.op_type} are not constant")
    need(weight.dtype in FLOATS, f"the {layer.op_type} works on integers")
    return weight


def _times(factor: Array) -> Callable[[Array], Array]:
    def times(weight: Array) -> Array:
        with np.errstate(all="ignore"):  # the fold checks its result
            product: Array = weight * factor.astype(np.float64 if weight.dtype == np.float64 else np.float32)
        return product

    return times


def _scaled(b: Builder, layer: ir.Node, how: Callable[[Array], Array], affine: Affine) -> ir.Value:
    weight = derive(_weight(layer), how)
    if weight.dtype in HALVES:
        _need_finite(weight)
    return b.constant(weight, _folded(operand(layer, 1).name), of=(layer.inputs[1], *affine.gain_of))


def _bias(b: Builder, layer: ir.Node, gain: Array, shift: Array, affine: Affine) -> ir.Value:
    old = input_at(layer, 2)
    bias = np.zeros(()) if old is None else known(array_of(old), f"the bias of the {layer.op_type} is not constant")
    new = as_tensor(bias.astype(np.float64) * attribute(layer, "beta", 1.0) * gain + shift, _weight(layer).dtype)
    _need_finite(new)
    name = _folded(affine.source if old is None else old.name)
    return b.constant(new, name, of=(old, *affine.shift_of, *affine.gain_of))


def _need_finite(tensor: ir.TensorProtocol) -> None:
    need(np.isfinite(read(tensor)).all(), f"the folded weights would overflow {tensor.dtype}")


def _folded(name: str | None) -> str:
    """Returns a new name for a folded weight, so that a checkpoint's raw tensor is never loaded over it."""
    return (name or "weight").partition(_SUFFIX)[0] + _SUFFIX
