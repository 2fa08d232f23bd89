"""Reads a tensor a block at a time, so that a large weight is never in memory twice, and often not even once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

BLOCK = 2**20  # elements
_Array: TypeAlias = NDArray[Any]


class Streamed(ir.LazyTensor):
    """A lazy tensor that can also be read as a view with any strides, or in flat blocks.

    The argument of `blocks` says whether any order will do. `depth` counts the lazy tensors that it is derived from.
    """

    def __init__(
        self, view: Callable[[], _Array], blocks: Callable[[bool], Iterator[_Array]], dtype: ir.DataType,
        shape: Sequence[int], *, depth: int = 0, **about: Any,
    ) -> None:  # fmt: skip
        super().__init__(lambda: ir.Tensor(np.asarray(view(), order="C"), dtype), dtype, ir.Shape(shape), **about)
        self.view, self.blocks, self.depth = view, blocks, depth


def is_plain(tensor: ir.TensorProtocol) -> bool:
    """Whether the array's memory equals the tensor's bytes in a file. It does not for strings and sub-byte types."""
    return tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth % 8 == 0


def view_of(tensor: ir.TensorProtocol) -> _Array:
    array = (tensor.view() if isinstance(tensor, Streamed) else np.asarray(tensor.numpy())).view()
    array.flags.writeable = False
    return array


def blocks_of(tensor: ir.TensorProtocol, *, any_order: bool = False) -> Iterator[_Array]:
    return tensor.blocks(any_order) if isinstance(tensor, Streamed) else cut(view_of(tensor), any_order=any_order)


def cut(array: _Array, *, any_order: bool = False) -> Iterator[_Array]:
    """Yields an array's elements in flat blocks. A transposed view is copied only a block at a time."""
    if any_order:
        array = array.transpose(np.argsort([-abs(stride) for stride in array.strides], kind="stable"))
    if array.size <= BLOCK:
        # Copying a block in its own memory order first lets the transpose run within the CPU's cache.
        yield (array if array.flags.forc else array.copy("K")).ravel()
    elif len(array) == 1:
        yield from cut(array[0])
    else:
        rows = max(BLOCK * len(array) // array.size, 1)
        for start in range(0, len(array), rows):
            yield from cut(array[start : start + rows])
