"""Lowers GatherElements, ScatterElements and CumSum of any rank to ops that layout assignment handles."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, is_constant, scalar_of
from surgery.graph.nodes import attribute, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.axes import MAX_WEIGHTS, in_range
from surgery.passes.lowering.builder import LoweringBuilder, lowering

_MAX_HITS = 8  # updates of one element
_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_NEUTRAL = {"add": 0, "mul": 1}


def _indices(node: ir.Node) -> tuple[int, Array]:
    shape = sizes_of(operand(node))
    axis, index = attribute(node, "axis", 0) % len(shape), array_of(node.inputs[1])
    index = known(index, "its indices are not constant")
    fits = index.ndim == len(shape) and all(a == axis or size <= shape[a] for a, size in enumerate(index.shape))
    need(fits, "its indices are out of range")
    return axis, in_range(index, shape[axis])


def _joined(b: LoweringBuilder, parts: list[ir.Value], axis: int) -> ir.Value:
    if not all(map(is_constant, parts)):
        return b.Concat(*parts, axis=axis)
    return b.numbers(np.concatenate([known(array_of(each), "") for each in parts], axis), parts[0], of=parts)


def _taken(b: LoweringBuilder, x: ir.Value, index: Array, axis: int) -> ir.Value:
    """Builds a GatherElements whose constant indices have x's size on every other axis."""
    shape = sizes_of(x)
    if is_constant(x):
        return b.derived(x, lambda array: np.take_along_axis(array, index, axis), index.shape, ".picked")
    varying = [a for a in range(len(shape)) if a != axis and (index != index.take([0], a)).any()]
    same = [a for a in range(len(shape)) if a != axis and a not in varying]
    own = index[tuple(slice(1 if a in same else None) for a in range(len(shape)))]
    if not varying:
        return b.Gather(x, own.ravel(), axis=axis)
    order, rows = (*same, *varying, axis), math.prod(shape[a] for a in varying)
    sizes = rows * shape[axis], own.size
    if 0 not in varying and max(sizes) <= b.dla.max_dim and math.prod(sizes) <= MAX_WEIGHTS:
        positions = own.transpose(order).reshape(rows, -1) + shape[axis] * np.arange(rows)[:, np.newaxis]
        flat = b.reshaped(b.transposed(x, order), (*(shape[a] for a in same), sizes[0]))
        taken = b.reshaped(b.Gather(flat, positions.ravel(), axis=-1), [index.shape[a] for a in order])
        return b.transposed(taken, [order.index(a) for a in range(len(order))])
    need(index.size * shape[axis] <= MAX_WEIGHTS, f"it would need too large a mask ({index.size} by {shape[axis]})")
    b.need_safe_zeros(dropped=True)
    choices = np.moveaxis(np.equal.outer(own, np.arange(shape[axis])), -1, axis + 1)
    chosen = b.Mul(b.reshaped(x, (*shape[:axis], 1, *shape[axis:])), b.numbers(choices, x))
    return b.reshaped(b.reduced("ReduceSum", chosen, [axis + 1]), index.shape)


@lowering("GatherElements", any_rank=True)
def constant_gather_of_elements(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Constant indices become a Gather over the axes along which they vary, or else a mask and a sum."""
    axis, index = _indices(node)
    x = b.cropped(operand(node), {a: (0, size) for a, size in enumerate(index.shape) if a != axis})
    return _taken(b, x, index, axis)


def _hits(index: Array, axis: int, shape: tuple[int, ...]) -> list[Array]:
    """Returns for each data element the update that reaches it first, second and so on, or -1 if none does."""
    counts, rounds = np.zeros(shape, int), list[Array]()
    for place in range(index.shape[axis]):
        target = index.take([place], axis)
        earlier = np.take_along_axis(counts, target, axis)
        need(earlier.max() < _MAX_HITS, f"more than {_MAX_HITS} of its updates reach one element")
        if earlier.max() == len(rounds):
            rounds.append(np.full(shape, -1))
        for number, hits in enumerate(rounds):
            updates = np.where(earlier == number, place, np.take_along_axis(hits, target, axis))
            np.put_along_axis(hits, target, updates, axis)
        np.put_along_axis(counts, target, earlier + 1, axis)
    return rounds


def _scattered(b: LoweringBuilder, x: ir.Value, updates: ir.Value, index: Array, axis: int, reduction: str) -> ir.Value:
    shape = sizes_of(x)
    for other, size in enumerate(index.shape):
        if other != axis and size < shape[other]:
            touched = _scattered(b, b.cropped(x, {other: (0, size)}), updates, index, axis, reduction)
            return _joined(b, [touched, b.cropped(x, {other: (size, shape[other])})], other)
    rounds, count = _hits(index, axis, shape), index.shape[axis]
    need(reduction != "none" or len(rounds) == 1, "two of its updates overwrite one element, in an undefined order")
    if reduction in _NEUTRAL:
        spare, misses = b.numbers(np.full((*shape[:axis], 1, *shape[axis + 1 :]), _NEUTRAL[reduction]), x), count
    else:
        spare, misses = x, count + np.indices(shape, sparse=True)[axis]
    pool = _joined(b, [updates, spare], axis)
    for hits in rounds:
        taken = _taken(b, pool, np.where(hits < 0, misses, hits), axis)
        x = taken if reduction == "none" else b.node(_REDUCTIONS[reduction], x, taken)
    return x


@lowering("ScatterElements", any_rank=True)
def constant_scatter_of_elements(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Constant indices become a Gather from the updates and the data together. A reduction then combines the two."""
    (axis, index), reduction = _indices(node), attribute(node, "reduction", "none")
    need(reduction in ("none", *_REDUCTIONS), f"its reduction '{reduction}' is not known")
    need(index.shape == sizes_of(node.inputs[2]), "its indices and its updates differ in shape")
    return _scattered(b, operand(node), operand(node, 2), index, axis, reduction)


@lowering("CumSum", any_rank=True)
def running_sum_by_doubling(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Copies shifted by 1, 2, 4 and so on are added in turn. A tensor that is proven finite takes one Conv."""
    x, shape = operand(node), sizes_of(operand(node))
    axis = int(known(scalar_of(node.inputs[1]), "its axis is not constant")) % len(shape)
    size, exclusive, reverse = shape[axis], attribute(node, "exclusive", 0), attribute(node, "reverse", 0)
    if b.bounds.of(x).finite and size**2 <= MAX_WEIGHTS // 16:
        order, ones = list(range(len(shape))), np.triu(np.ones((size, size)), exclusive)
        order[axis], order[-1] = order[-1], axis
        return b.transposed(b.MatMul(b.transposed(x, order), b.numbers(ones.T if reverse else ones, x)), order)

    def part(y: ir.Value, start: int, stop: int) -> ir.Value:
        """Slices y, counting positions in the direction of the sum."""
        return b.cropped(y, {axis: (size - stop, size - start) if reverse else (start, stop)})

    need(size > exclusive, "it sums nothing")
    for reach in (2**power for power in range((size - 1).bit_length())):
        parts = [part(x, 0, reach), b.Add(part(x, reach, size), part(x, 0, size - reach))]
        x = b.Concat(*parts[:: -1 if reverse else 1], axis=axis)
    if not exclusive:
        return x
    pads = np.zeros((2, len(shape)), np.int64)
    pads[reverse, axis] = 1
    return b.Pad(part(x, 0, size - 1), pads.ravel())


RULES = [constant_gather_of_elements, constant_scatter_of_elements, running_sum_by_doubling]
