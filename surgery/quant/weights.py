"""Quantizes weights as TensorRT does: symmetrically, with a scale of max |w| / 127 for each output channel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from surgery.graph.annotations import Annotation
from surgery.graph.constants import FLOATS, Array, array_of, as_tensor, constant_value, is_constant, read, tensor_of
from surgery.graph.names import Names
from surgery.graph.nodes import PRODUCTS, attribute, input_at, is_op, operand
from surgery.graph.provenance import record_derived
from surgery.graph.scales import LEVELS
from surgery.graph.weights import set_bias


class InputMeans(NamedTuple):
    """The mean of each channel of a Conv's input, from which its bias is corrected if it ends up in INT8."""

    means: Array
    tensor: str | None  # the name of that input


def _if_same_input(held: InputMeans, new: ir.Node) -> InputMeans | None:
    """Keeps the means only if a rewrite keeps the input. Otherwise they are measured again after the last pass."""
    return held if is_op(new, "Conv") and operand(new).name == held.tensor else None


INPUT_MEANS = Annotation[ir.Node, InputMeans]("surgery.input_means", _if_same_input)


def channel_axis(node: ir.Node) -> int | None:
    """Returns the output channel axis of a layer's weights, or None if it has no weights that INT8 can hold."""
    weights = tensor_of(input_at(node, 1)) if is_op(node, *PRODUCTS) else None
    if weights is None or weights.dtype not in FLOATS or not weights.size or is_constant(node.inputs[0]):
        return None
    if is_op(node, "Conv"):
        return 0
    if is_op(node, "ConvTranspose"):
        return 1 if attribute(node, "group", 1) == 1 else None
    return None if len(weights.shape) != 2 else 0 if attribute(node, "transB") else 1


def storable(scales: Array | float, dtype: ir.DataType) -> Array:
    """Rounds scales to this type. No scale is rounded to 0, or down by so much that values would clip."""
    wanted = np.maximum(np.asarray(scales, np.float32), 2.0**-24 if dtype == ir.DataType.FLOAT16 else 2.0**-100)
    held: Array = wanted.astype(dtype.numpy()).astype(np.float32)
    return np.where(held * (LEVELS + 0.5) < wanted * LEVELS, held + np.float32(2.0**-24), held).astype(np.float32)


def weights_of(node: ir.Node) -> Array:
    tensor = tensor_of(operand(node, 1))
    assert tensor is not None
    return read(tensor).astype(np.float32, copy=False)


def quantized(node: ir.Node) -> tuple[Array, Array]:
    """Returns a layer's weights as INT8 levels, and the scales, shaped to broadcast against them."""
    weights, axis = weights_of(node), channel_axis(node)
    others = tuple(other for other in range(weights.ndim) if other != axis)
    peaks = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)  # a channel of zeros is exact at any scale
    scales = storable(peaks / LEVELS, operand(node, 1).dtype or ir.DataType.FLOAT)
    levels = weights / scales
    return np.clip(np.rint(levels, out=levels), -LEVELS, LEVELS, out=levels), scales


def is_correctable(node: ir.Node) -> bool:
    return INPUT_MEANS.get(node) is not None and (input_at(node, 2) is None or is_constant(node.inputs[2]))


def bias_of(conv: ir.Node) -> Array:
    bias = array_of(input_at(conv, 2))
    return np.zeros(len(weights_of(conv)), np.float32) if bias is None else bias.astype(np.float32)


def corrected_bias(conv: ir.Node) -> Array:
    """Returns the bias minus the mean error that rounding the weights adds to each output channel."""
    (errors, scales), groups = quantized(conv), attribute(conv, "group", 1)
    held = INPUT_MEANS.get(conv)
    assert held is not None
    errors *= scales
    errors -= weights_of(conv)
    by_input = errors.reshape(groups, -1, errors.shape[1], errors[0, 0].size).sum(3)
    shift: Array = np.einsum("goc,gc->go", by_input, held.means.reshape(groups, -1)).ravel()
    return (bias_of(conv) - shift).astype(np.float32)


def correct_bias(conv: ir.Node, names: Names) -> None:
    """Gives the Conv its corrected bias, as a new constant."""
    old, weights = input_at(conv, 2), operand(conv, 1)
    name = names.fresh(f"{weights.name}.bias.corrected" if old is None else f"{old.name}.corrected")
    set_bias(conv, record_derived(constant_value(name, as_tensor(corrected_bias(conv), weights.dtype)), (old, weights)))
    INPUT_MEANS.clear(conv)
