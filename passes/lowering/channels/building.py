"""Builds a tensor from channels of others, and rebuilds a layer for channels in another order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, ints_of, is_constant
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.rewrite import need
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.axes import CHANNELS, joined, mixed_channels, need_small_matrix
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.channels.moves import Pick, channels_of
from surgery.passes.lowering.channelwise import ELEMENTWISE, on_channels

_FEW_SLICES, _MAX_SLICES = 4, 32  # for one tensor


def is_identity(order: Array) -> bool:
    return np.array_equal(order, np.arange(len(order)))


def assembled(b: LoweringBuilder, picks: Sequence[Pick]) -> ir.Value:
    """Builds these channels as a Concat of slices, or with a 1x1 Conv of zeros and ones if that is faster."""
    starts = [index for index, (x, channel) in enumerate(picks) if not index or picks[index - 1] != (x, channel - 1)]
    spans: dict[ir.Value, tuple[int, int]] = {}
    for x, channel in picks:
        low, high = spans.get(x, (channel, channel))
        spans[x] = min(low, channel), max(high, channel + 1)

    def by_slices() -> ir.Value:
        need(len(starts) <= _MAX_SLICES, "its lowering would need too many slices")
        runs = [(*picks[start], stop - start) for start, stop in itertools.pairwise([*starts, len(picks)])]
        return joined(b, [b.cropped(x, {CHANNELS: (first, first + size)}) for x, first, size in runs], CHANNELS)

    def by_matrix() -> ir.Value | None:
        if len(starts) == len(spans):
            return None  # it would need the same slices first
        offered = [(x, channel) for x, span in spans.items() for channel in range(*span)]
        need_small_matrix(len(picks), len(offered))
        column = {pick: index for index, pick in enumerate(offered)}
        matrix = np.equal.outer([column[pick] for pick in picks], np.arange(len(offered))).astype(np.float32)
        return mixed_channels(b, joined(b, [b.cropped(x, {CHANNELS: s}) for x, s in spans.items()], CHANNELS), matrix)

    # Nobody has measured a Slice, so its estimate is too little to go by if most slices are single channels.
    interleaved = len(starts) > max(len(picks) / 2, _FEW_SLICES)
    return b.first(by_matrix, by_slices) if interleaved else b.cheapest(by_slices, by_matrix)


def reordered(b: LoweringBuilder, x: ir.Value, order: Array | None) -> ir.Value:
    """Returns x[:, order]. If x is a Gather that this undoes, that is the Gather's input."""
    if order is None or is_identity(order):
        return x
    node = x.producer()
    if node is not None and is_op(node, "Gather") and attribute(node, "axis") == CHANNELS:
        index = ints_of(node.inputs[1])
        if index is not None and sizes_of(operand(node)) == sizes_of(x) and is_identity(np.array(index)[order]):
            return operand(node)
    return b.Gather(x, order.astype(np.int64), axis=CHANNELS)


def layer_in_order(b: LoweringBuilder, node: ir.Node, order: Array) -> ir.Value:
    """Builds node(...)[:, order] for a node that keeps its channels apart."""
    if not is_op(node, *ELEMENTWISE):
        return on_channels(b, node, reordered(b, operand(node), order), order)

    def in_order(value: ir.Value) -> ir.Value:
        shape = aligned(sizes_of(value))
        if shape[CHANNELS] == 1:
            return value
        if is_constant(value):
            return b.derived(value, lambda array: array.reshape(shape)[:, order], shape, ".picked")
        return reordered(b, value, order)

    return b.node(node.op_type, *(in_order(operand(node, index)) for index in range(len(node.inputs))))


def keeps_groups(conv: ir.Node, order: Array) -> bool:
    size = len(order) // attribute(conv, "group", 1)
    return np.array_equal(order // size, np.arange(len(order)) // size)


def convolution_in_order(
    b: LoweringBuilder, conv: ir.Node, x: ir.Value, inputs: Array | None, filters: Array | None
) -> ir.Value:
    """Builds conv(...)[:, filters] from an x that holds the channels `inputs`. If they mix groups, it is dense."""
    weight, bias, groups = operand(conv, 1), input_at(conv, 2), attribute(conv, "group", 1)
    count, depth, *kernel = sizes_of(weight)
    rows = np.arange(count) if filters is None else filters
    columns = np.arange(channels_of(x)) if inputs is None else inputs
    own_group = rows // (count // groups)
    dense = not (keeps_groups(conv, rows) and keeps_groups(conv, columns))
    if dense:
        b.need_safe_zeros()

    def picked(array: Array) -> Array:
        if not dense:
            return np.asarray(array[rows[:, np.newaxis], (columns % depth).reshape(groups, depth)[own_group]])
        connected = np.equal.outer(own_group, columns // depth)[:, :, np.newaxis, np.newaxis]
        return np.where(connected, array[rows[:, np.newaxis], columns % depth], 0)

    weight = b.derived(weight, picked, (count, len(columns) if dense else depth, *kernel), ".picked")
    if bias is not None and filters is not None:
        bias = b.derived(bias, lambda array: array[rows], (count,), ".picked")
    attributes: dict[str, Any] = {**conv.attributes, **({"group": 1} if dense else {})}
    return b.Conv(x, weight, bias, **attributes)
