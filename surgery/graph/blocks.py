"""A tensor's numbers a block at a time, so that a large weight is never held twice, and often not even once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

BLOCK = 2**20  # elements
_Array: TypeAlias = NDArray[Any]


class Streamed(ir.LazyTensor):
    """A lazy tensor that can also give its numbers as a view with any strides, or in flat blocks.

    `blocks` is told whether their order is free. `depth` is how many lazy tensors stand behind this one.
    """

    def __init__(
        self, view: Callable[[], _Array], blocks: Callable[[bool], Iterator[_Array]], dtype: ir.DataType,
        shape: Sequence[int], *, depth: int = 0, **about: Any,
    ) -> None:  # fmt: skip
        super().__init__(lambda: ir.Tensor(np.asarray(view(), order="C"), dtype), dtype, ir.Shape(shape), **about)
        self.view, self.blocks, self.depth = view, blocks, depth


def is_plain(tensor: ir.TensorProtocol) -> bool:
    """Whether its array's memory is its bytes in a file: not so for strings, and for types that share a byte."""
    return tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth % 8 == 0


def view_of(tensor: ir.TensorProtocol) -> _Array:
    array = (tensor.view() if isinstance(tensor, Streamed) else np.asarray(tensor.numpy())).view()
    array.flags.writeable = False
    return array


def blocks_of(tensor: ir.TensorProtocol, *, any_order: bool = False) -> Iterator[_Array]:
    return tensor.blocks(any_order) if isinstance(tensor, Streamed) else cut(view_of(tensor), any_order=any_order)


def cut(array: _Array, *, any_order: bool = False) -> Iterator[_Array]:
    """An array that is a transposed view is copied only a block at a time."""
    if any_order:
        array = array.transpose(np.argsort([-abs(stride) for stride in array.strides], kind="stable"))
    if array.size <= BLOCK:
        # Gathered first in its own order, a block is transposed within the processor's cache.
        yield (array if array.flags.forc else array.copy("K")).ravel()
    elif len(array) == 1:
        yield from cut(array[0])
    else:
        rows = max(BLOCK * len(array) // array.size, 1)
        for start in range(0, len(array), rows):
            yield from cut(array[start : start + rows])
