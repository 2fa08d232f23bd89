"""Reads the parameters of QuantizeLinear and DequantizeLinear nodes, and evaluates these nodes on constants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, derive, dims
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.rewrite import known, need


@dataclass(frozen=True)
class QuantParams:
    """The parameters of a Q/DQ node. A quantized value q stands for (q - zero) * scale."""

    scale: Array
    zero: Array
    storage: ir.DataType
    axis: int
    block: int

    @classmethod
    def of(cls, node: ir.Node) -> QuantParams:
        scale, zero = known(array_of(node.inputs[1]), "its scale is computed"), input_at(node, 2)
        storage = operand(node).dtype
        if is_op(node, "QuantizeLinear"):
            storage = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
        offset = np.zeros_like(scale) if zero is None else known(array_of(zero), "its zero point is computed")
        need(np.isfinite(scale).all() and (scale > 0).all(), "its scale is not a positive number")
        return cls(
            scale.astype(np.float32), offset.astype(np.float32).reshape(scale.shape),
            known(storage if zero is None else zero.dtype, "its type is not known"),
            attribute(node, "axis", 1), attribute(node, "block_size", 0),
        )  # fmt: skip

    @property
    def is_8_bit(self) -> bool:
        return self.storage in (ir.DataType.INT8, ir.DataType.UINT8)

    @property
    def is_symmetric(self) -> bool:
        """Whether the range is centred on 0. UINT8 with a zero point of 128 counts, as it equals INT8 with 0."""
        unsigned = self.storage.is_integer() and self.storage.min == 0
        return bool((self.zero == (2 ** (self.storage.bitwidth - 1) if unsigned else 0)).all())

    @property
    def bounds(self) -> tuple[float, float]:
        """The smallest and the largest representable value, over all channels."""
        low, high = ((float(end) - self.zero) * self.scale for end in (self.storage.min, self.storage.max))
        return float(low.min()), float(high.max())

    def matches(self, other: QuantParams) -> bool:
        """Returns whether both map each quantized value to the same float."""
        alike = self.scale.size == 1 or (self.axis, self.block) == (other.axis, other.block)
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        return alike and all(np.array_equal(mine.ravel(), theirs.ravel()) for mine, theirs in pairs)

    def broadcast_to(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Returns the scale and the zero point, shaped to broadcast to a tensor of this shape."""
        if self.scale.size == 1:
            return self.scale.reshape(()), self.zero.reshape(())
        need(-len(shape) <= self.axis < len(shape), "its axis is not one of its tensor's")
        if self.block:
            blocks = np.arange(shape[self.axis]) // self.block
            return self.scale.take(blocks, self.axis), self.zero.take(blocks, self.axis)
        need(self.scale.size == shape[self.axis], "it does not have one scale for each channel")
        column = -1, *[1] * (len(shape) - 1 - self.axis % len(shape))
        return self.scale.reshape(column), self.zero.reshape(column)

    def quantized(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        (scale, zero), storage = self.broadcast_to(dims(tensor)), self.storage

        def compute(array: Array) -> Array:
            scaled = array.astype(np.float32) / scale
            levels = (np.rint(scaled) if storage.is_integer() else scaled) + zero
            return np.clip(levels, float(storage.min), float(storage.max))

        return derive(tensor, compute, dtype=storage)

    def dequantized(self, tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
        scale, zero = self.broadcast_to(dims(tensor))
        return derive(tensor, lambda array: (array.astype(np.float32) - zero) * scale, dtype=dtype)
