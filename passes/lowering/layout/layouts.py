"""A layout says which of a tensor's own axes sit in each of the four slots N, C, H and W."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, is_constant, is_weight
from surgery.graph.nodes import attribute, operand
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.strides import Shape, Step

_MAX_AXES = 6  # not counting the batch. With more, their order is kept


@dataclass(frozen=True)
class Layout:
    """The axes in each of the four slots, outermost first. An axis of size 1 need be in none."""

    slots: tuple[Shape, ...]

    def slot_of(self, axis: int) -> int:
        return next(slot for slot, axes in enumerate(self.slots) if axis in axes)

    def physical(self, shape: Shape) -> Shape:
        return _physical(self.slots, shape)

    def order(self, rank: int) -> Shape:
        placed = [axis for axes in self.slots for axis in axes]
        return *(axis for axis in range(rank) if axis not in placed), *placed

    def entering(self, shape: Shape) -> Step:
        return Step(shape, self.order(len(shape)))

    def leaving(self, shape: Shape) -> Step:
        order = self.order(len(shape))
        return Step(tuple(shape[axis] for axis in order), tuple(map(order.index, range(len(shape)))))


@functools.lru_cache(maxsize=2**14)
def _physical(slots: tuple[Shape, ...], shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis] for axis in axes) for axes in slots)


NCHW = Layout(((0,), (1,), (2,), (3,)))


def candidates(rank: int, axes: Collection[int], batches: Sequence[int]) -> Iterator[Layout]:
    """Yields the layouts of these axes, the natural one first. N holds one of the `batches`, or nothing."""
    natural = {4: (0, 1, 2, 3), 3: (0, 1, 3), 2: (0, 1), 1: (1,)}.get(rank)
    if natural is not None:
        yield Layout(tuple(tuple(axis for axis in sorted(axes) if natural[axis] == slot) for slot in range(4)))
    for batch in (*((axis,) for axis in batches), ()):
        rest = [axis for axis in sorted(axes) if axis not in batch]
        for order in _orders(rest):
            for first, second in itertools.combinations_with_replacement(range(len(rest), -1, -1), 2):
                yield Layout((batch, order[:second], order[second:first], order[first:]))


def _orders(axes: list[int]) -> list[Shape]:
    """Returns every order of up to three axes. For more axes, it returns the orders that move only one."""
    if len(axes) <= 3:
        return list(itertools.permutations(axes))
    orders = [tuple(axes)]
    for axis, place in itertools.product(axes, range(len(axes))) if len(axes) <= _MAX_AXES else ():
        others = [each for each in axes if each != axis]
        orders.append((*others[:place], axis, *others[place:]))
    return list(dict.fromkeys(orders))


def to_physical(
    b: LoweringBuilder, value: ir.Value, shape: Shape, layout: Layout, full: Shape | None = None
) -> ir.Value:
    """Puts a value, viewed as `shape`, in the layout. A constant that broadcasts to `full` in a slot is repeated."""
    order = layout.order(len(shape))
    if not is_constant(value):
        if is_weight(value) and (weight := _quantized_in(b, value, shape, layout, full)) is not None:
            return weight
        return b.reshaped(b.transposed(b.reshaped(value, shape), order), layout.physical(shape))
    varying = {axis for axes in layout.slots if any(shape[axis] > 1 for axis in axes) for axis in axes}
    repeated = tuple((full or shape)[axis] if axis in varying else size for axis, size in enumerate(shape))

    def arranged(array: Array) -> Array:
        return np.broadcast_to(array.reshape(shape), repeated).transpose(order)

    if sizes_of(value) == layout.physical(repeated) and math.prod(shape) == 1:
        return value
    return b.derived(value, arranged, layout.physical(repeated), ".rank4")


def _quantized_in(
    b: LoweringBuilder, weight: ir.Value, shape: Shape, layout: Layout, full: Shape | None
) -> ir.Value | None:
    """Puts a quantized weight and its Q/DQ in the layout. Returns None if its scales would have no axis there."""
    node, rank = weight.producer(), len(sizes_of(weight))
    assert node is not None
    attributes, scales = dict[str, Any](node.attributes), math.prod(sizes_of(node.inputs[1]))
    if attribute(node, "block_size") or shape[len(shape) - rank :] != sizes_of(weight):
        return None
    stored = to_physical(b, operand(node), shape, layout, full)
    if scales > 1:
        attributes["axis"] = layout.slot_of(attribute(node, "axis", 1) % rank + len(shape) - rank)
        if sizes_of(stored)[attributes["axis"]] != scales:
            return None
    return b.node(node.op_type, stored, *node.inputs[1:], **attributes)


def from_physical(b: LoweringBuilder, value: ir.Value, shape: Shape, layout: Layout) -> ir.Value:
    step = layout.leaving(shape)
    return b.transposed(b.reshaped(value, step.shape), step.order)
