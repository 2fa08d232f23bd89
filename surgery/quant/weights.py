"""Quantizes weights as TensorRT does: symmetrically, with a scale of max |w| / 127 for each output channel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import (
    FLOATS,
    Array,
    as_tensor,
    constant_value,
    derive,
    is_constant,
    read,
    tensor_of,
)
from surgery.graph.names import Names
from surgery.graph.nodes import PRODUCTS, attribute, input_at, is_op, operand
from surgery.graph.provenance import record_derived
from surgery.graph.scales import LEVELS
from surgery.graph.weights import set_weight

_ON_THE_GRID = 0.15  # of a step, which leaves room for weights that are stored in FP16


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


def is_on_its_grid(node: ir.Node) -> bool:
    levels, scales = quantized(node)
    return bool(np.abs(weights_of(node) / scales - levels).max() < _ON_THE_GRID)


class Fitted(NamedTuple):
    """The weights and the bias that reconstruction chose for an INT8 layer."""

    levels: Array | None  # None if each weight keeps its nearest level
    scales: Array
    bias: Array | None  # None if it stays as it is

    def constants(self, node: ir.Node) -> dict[int, ir.TensorProtocol]:
        """Returns the rounded weights and any new bias, by the index of the node's input."""
        dtype = operand(node, 1).dtype
        levels, scales = quantized(node) if self.levels is None else (self.levels, self.scales)
        weights = derive(as_tensor(levels), lambda array: array * scales, dtype=dtype)
        return {1: weights} | ({} if self.bias is None else {2: as_tensor(self.bias, dtype)})

    def apply(self, node: ir.Node, names: Names) -> None:
        """Gives the layer new constants, as others may share its old ones."""
        new, weights, bias = self.constants(node), operand(node, 1), input_at(node, 2)
        if self.bias is not None:
            name = names.fresh(f"{weights.name}.bias.corrected" if bias is None else f"{bias.name}.corrected")
            set_weight(node, 2, record_derived(constant_value(name, new[2]), (bias, weights)))
        if self.levels is not None:
            set_weight(
                node, 1, record_derived(constant_value(names.fresh(f"{weights.name}.rounded"), new[1]), [weights])
            )


NEAREST = Fitted(None, np.zeros(0), None)
