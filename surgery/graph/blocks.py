"""A tensor's numbers a block at a time, so that a large weight is never held twice, and often not even once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

BLOCK = 2**20  # elements
Blocks = Callable[[], Iterator[NDArray[Any]]]


class Streamed(ir.LazyTensor):
    """A lazy tensor that can also give its numbers in flat blocks, in order."""

    def __init__(
        self, whole: Callable[[], ir.TensorProtocol], blocks: Blocks, dtype: ir.DataType, shape: ir.Shape, **more: Any
    ) -> None:
        super().__init__(whole, dtype, shape, **more)
        self.blocks = blocks
        self.depth = 0  # how many lazy tensors stand behind it


def is_plain(tensor: ir.TensorProtocol) -> bool:
    """Whether its array's memory is its bytes in a file: not so for strings, and for types that share a byte."""
    return tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth % 8 == 0


def blocks_of(tensor: ir.TensorProtocol) -> Iterator[NDArray[Any]]:
    return tensor.blocks() if isinstance(tensor, Streamed) else cut(np.asarray(tensor.numpy()))


def cut(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """An array that is a transposed view is copied only a block at a time."""
    if array.size <= BLOCK:
        yield array.ravel()
    elif len(array) == 1:
        yield from cut(array[0])
    else:
        rows = max(BLOCK * len(array) // array.size, 1)
        for start in range(0, len(array), rows):
            yield from cut(array[start : start + rows])
