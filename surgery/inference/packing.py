"""Packs arrays into TensorRT's memory formats, and unpacks them. INT8 levels are scaled on the way."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import SurgeryError
from .deployment import Tensor

if TYPE_CHECKING:
    Array = np.ndarray[Any, np.dtype[Any]]

_BLOCKS = {"chw2": 2, "chw4": 4, "chw16": 16, "chw32": 32}  # the channels in each block
_LAST = {"hwc": 1, "hwc8": 8, "hwc16": 16}  # the multiple to which the channels are padded
_STRIP = 2**19  # bytes that are packed at a time, so that they stay in the CPU's cache from channel to channel
_FEW = 4  # up to this many channels are copied one by one, as NumPy is slow along so short an axis


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def memory_shape(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the dense array that a format stores. Unless it is linear, its axes are N, block, H, W and channel."""
    if tensor.format == "linear":
        return shape
    batch, channels, height, width = shape
    if tensor.format in _BLOCKS:
        block = _BLOCKS[tensor.format]
    elif tensor.format in _LAST:
        block = padded(channels, _LAST[tensor.format])
    else:
        block = 4 if tensor.format == "dla_hwc4" and channels > 1 else 1
    pixel = block * np.dtype(tensor.dtype).itemsize
    return batch, -(-channels // block), height, padded(width, max(tensor.row_alignment // pixel, 1)), block


def packed_size(tensor: Tensor, shape: tuple[int, ...]) -> int:
    """Returns the bytes that the tensor takes in this shape, with its padding."""
    return math.prod(memory_shape(tensor, shape)) * np.dtype(tensor.dtype).itemsize


def converted(array: Array, tensor: Tensor) -> Array:
    """Returns the array in the tensor's type. A float that is too large becomes infinite."""
    dtype = np.dtype(tensor.dtype)
    if tensor.scale is not None:
        levels = np.asarray(np.divide(array, np.float32(tensor.scale), dtype=np.float32))
        np.rint(levels, out=levels).clip(-128, 127, out=levels)
        np.copyto(levels, 0, where=np.isnan(levels))
        return np.asarray(levels, dtype)
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if array.dtype.kind in "iu" and dtype.kind in "iu" and not np.array_equal(result, array):
        raise SurgeryError(f"The engine takes '{tensor.name}' as {dtype}, which cannot hold its values. Make them fit.")
    return result


class Packed:
    """A tensor of one shape in a buffer of bytes. Its padding is never written, so the buffer must start as zeros."""

    def __init__(self, tensor: Tensor, shape: tuple[int, ...], memory: Array) -> None:
        self.tensor, self.shape = tensor, shape
        self.memory = memory[: packed_size(tensor, shape)]
        self.stored = self.memory.view(tensor.dtype).reshape(memory_shape(tensor, shape))

    def write(self, array: Array) -> None:
        array = array.reshape(self.shape)
        if self.tensor.format == "linear":
            self.stored[...] = converted(array, self.tensor)
            return
        height = self.shape[2]
        rows = max(_STRIP * height // max(len(self.memory), 1), 1)
        for strip in (slice(start, start + rows) for start in range(0, height, rows)):
            for stored, dense in _pairs(self.stored[:, :, strip], converted(array[:, :, strip], self.tensor)):
                stored[...] = dense

    def read(self) -> Array:
        """Returns a new array, in the tensor's own type. Levels that have a scale are returned as FP32."""
        array = np.empty(self.shape, self.tensor.dtype)
        for stored, dense in [(self.stored, array)] if self.tensor.format == "linear" else _pairs(self.stored, array):
            dense[...] = stored
        if self.tensor.scale is None:
            return array
        return np.asarray(np.multiply(array, np.float32(self.tensor.scale), dtype=np.float32))


def _pairs(stored: Array, array: Array) -> list[tuple[Array, Array]]:
    """Returns views of a format's memory, each with the view of the NCHW array that has the same values."""
    batch, channels, height, width = array.shape
    planes = stored[:, :, :, :width].transpose(0, 1, 4, 2, 3)
    block = planes.shape[2]
    full, rest = divmod(channels, block)
    pairs = [(planes[:, :full], array[:, : full * block].reshape(batch, full, block, height, width))] if full else []
    if rest:
        pairs.append((planes[:, full:, :rest], array[:, np.newaxis, full * block :]))
    pieces = []
    for one, other in pairs:
        each = range(one.shape[2])
        pieces += [(one[:, :, at], other[:, :, at]) for at in each] if len(each) <= _FEW else [(one, other)]
    return pieces
