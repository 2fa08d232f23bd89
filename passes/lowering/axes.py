"""Moves and mixes values along one axis of a rank-4 tensor, with layers that the DLA supports.

Multiplying by 0 turns an infinity into NaN, so each candidate that does so asks the builder whether it is safe.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from surgery.dla.support import fits_the_buffer
from surgery.dla.traits import largest_allowed
from surgery.graph.constants import Array, array_of
from surgery.graph.indexing import slice_ranges
from surgery.graph.nodes import attribute, is_op
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window, window_attributes
from surgery.passes.lowering.builder import LoweringBuilder, even_parts, factors

CHANNELS, HEIGHT, WIDTH = 1, 2, 3
SPATIAL = (HEIGHT, WIDTH)
_MAX_RUNS = 32  # slices in one selection
_MAX_RUNS_IF_NO_MATRIX = 256  # the same, where a matrix of zeros and ones is not safe
_MAX_PADDING_STEPS = 4  # Convs that add one border together
MAX_WEIGHTS = 2**24  # in a matrix that only moves or mixes values


def along(b: LoweringBuilder, x: ir.Value, axis: int, home: int, work: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Applies `work`, which acts on the `home` axis, to `axis` instead, by swapping the two before and after."""
    return b.swapped(work(b.swapped(x, axis, home)), axis, home)


def on_axis(axis: int, window: Window) -> dict[str, list[int]]:
    return window_attributes([window if axis == each else Window() for each in (HEIGHT, WIDTH)])


def joined(b: LoweringBuilder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    swapped_parts = {part: b.swapped(part, axis, CHANNELS) for part in dict.fromkeys(parts)}
    return b.swapped(b.Concat(*(swapped_parts[part] for part in parts), axis=CHANNELS), axis, CHANNELS)


def gathered(b: LoweringBuilder, x: ir.Value, axis: int, index: Array) -> ir.Value:
    """Returns x[..., index, ...] for constant indices."""
    size = sizes_of(x)[axis]
    need(axis != 0 or np.array_equal(index, np.arange(size)), "it works along the batch")
    if (np.diff(index) == 1).all():
        return b.cropped(x, {axis: (int(index[0]), int(index[-1]) + 1)})

    def regular() -> ir.Value:
        home = HEIGHT if axis == CHANNELS else axis
        return along(b, x, axis, home, lambda y: _regular(b, y, home, index))

    def by_channels(work: Callable[[LoweringBuilder, ir.Value, Array], ir.Value]) -> ir.Value:
        return along(b, x, axis, CHANNELS, lambda y: work(b, y, index))

    def scattered(b: LoweringBuilder, y: ir.Value, index: Array) -> ir.Value:
        if not b.zeros_are_safe(dropped=len(np.unique(index)) < size):
            with contextlib.suppress(MatchFailure):  # the matrix below then fails, with the more useful reason
                return _runs(b, y, index, _MAX_RUNS_IF_NO_MATRIX)
        need_small_matrix(len(index), size)
        return mixed_channels(b, y, np.equal.outer(index, np.arange(size)).astype(np.float32))

    return b.first(
        lambda: b.cheapest(regular, lambda: by_channels(_repeated_channels), lambda: by_channels(_runs)),
        lambda: by_channels(scattered),
    )


def in_range(index: Array, size: int) -> Array:
    """Returns the indices with none negative. Fails to match if one lies outside an axis of this size."""
    need(((-size <= index) & (index < size)).all(), "its indices are out of range")
    return index.astype(np.int64, copy=False) % size


def selected(node: ir.Node, array: Array) -> Array:
    """Returns what a Gather or Slice with constant parameters takes from an array of its input's shape."""
    if is_op(node, "Gather"):
        axis = attribute(node, "axis", 0)
        return array.take(in_range(known(array_of(node.inputs[1]), ""), array.shape[axis]), axis)
    for axis, kept in known(slice_ranges(node), "").items():
        array = array.take(kept, axis)
    return array


def need_small_matrix(rows: int, columns: int) -> None:
    need(rows * columns <= MAX_WEIGHTS, f"its lowering would need too large a matrix ({rows} by {columns})")


def _regular(b: LoweringBuilder, x: ir.Value, axis: int, index: Array) -> ir.Value:
    """Takes every n-th row with MaxPools of window 1, or repeats each row n times with nearest Resizes."""
    steps, first, last = np.diff(index), int(index[0]), int(index[-1])
    if steps[0] > 0 and (steps == steps[0]).all():
        strides = factors(int(steps[0]), b.dla.max_pool_stride)
        need(strides, "its step has a large prime factor")
        stop = sizes_of(x)[axis] if sizes_of(x)[axis] <= last + steps[0] else last + 1
        x = b.cropped(x, {axis: (first, stop)})
        for stride in strides or ():
            x = b.MaxPool(x, **on_axis(axis, Window(stride=stride)))
        return x
    need(set(steps.tolist()) <= {0, 1}, "its indices are not regular")
    counts = np.bincount(index - first)
    times = int(counts.max())
    need((counts[1:-1] == times).all(), "its indices are not regular")
    most = largest_allowed(b.dla, "Resize", "scale", b.dla.max_nearest_scale, 2)
    while first == last and factors(times, most) is None:
        times += 1
    scales = factors(times, most)
    need(scales, "its scale has a large prime factor")
    x = b.cropped(x, {axis: (first, last + 1)})
    for scale in reversed(scales or ()):
        x = enlarged(b, x, {axis: scale}, "nearest")
    start = 0 if first == last else times - int(counts[0])
    return b.cropped(x, {axis: (start, start + len(index))})


def enlarged(b: LoweringBuilder, x: ir.Value, scales: dict[int, int], mode: str) -> ir.Value:
    grid = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"} if mode == "nearest" else {}
    return b.Resize(x, None, np.array([scales.get(axis, 1) for axis in range(4)], np.float32), mode=mode, **grid)


def _repeated_channels(b: LoweringBuilder, x: ir.Value, index: Array) -> ir.Value:
    size = sizes_of(x)[CHANNELS]
    need(np.array_equal(index, np.arange(size).repeat(len(index) // size)), "its indices are not regular")
    return b.Conv(x, b.numbers(np.ones((len(index), 1, 1, 1)), x), kernel_shape=[1, 1], group=size)


def _runs(b: LoweringBuilder, x: ir.Value, index: Array, most: int = _MAX_RUNS) -> ir.Value:
    starts = np.flatnonzero(np.diff(index) != 1) + 1
    runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(index, starts[: most * 4])]
    need(len(set(runs)) <= most and len(runs) <= most * 4, "its lowering would need too many slices")
    pieces = {run: b.cropped(x, {CHANNELS: run}) for run in dict.fromkeys(runs)}
    return joined(b, [pieces[run] for run in runs], CHANNELS)


def mixed_channels(b: LoweringBuilder, x: ir.Value, matrix: Array) -> ir.Value:
    """Applies the matrix as a 1x1 Conv, in as many groups as its zeros allow, and split to fit the Conv buffer."""
    _, channels, _, width = sizes_of(x)
    count = next((n for n in range(1, channels) if fits_the_buffer(-(-channels // n), width, (channels,), 1, b.dla)), 1)
    sizes = even_parts(channels, count)
    terms = []
    for part, block in zip(b.split(x, CHANNELS, sizes), np.split(matrix, np.cumsum(sizes)[:-1], axis=1), strict=True):
        weight, groups = regrouped(block[:, :, np.newaxis, np.newaxis])
        if not weight.all():
            b.need_safe_zeros(dropped=not matrix.any(axis=0).all())
        terms.append(b.Conv(part, b.numbers(weight, x), kernel_shape=[1, 1], group=groups))
    return b.summed(terms)


def regrouped(weight: Array) -> tuple[Array, int]:
    """Returns a Conv's weights in the most groups that hold all nonzero ones, and the number of groups."""
    filters, channels = weight.shape[:2]
    rows, columns = np.nonzero(weight.any(axis=(2, 3)))
    most = math.gcd(filters, channels)
    groups = next(
        each
        for each in range(most, 0, -1)
        if most % each == 0 and (rows // (filters // each) == columns // (channels // each)).all()
    )
    blocks = weight.reshape(groups, filters // groups, groups, channels // groups, *weight.shape[2:])
    return np.concatenate([blocks[each, :, each] for each in range(groups)]), groups


def mapped(b: LoweringBuilder, x: ir.Value, axis: int, matrix: Array) -> ir.Value:
    """Multiplies x by the matrix along an axis: each output is one row of the matrix times the inputs."""
    if (np.count_nonzero(matrix, axis=1) == 1).all() and np.allclose(matrix.sum(axis=1), 1, rtol=0, atol=1e-6):
        return gathered(b, x, axis, matrix.argmax(axis=1))
    need(axis != 0, "it works along the batch")
    return b.cheapest(
        lambda: along(b, x, axis, CHANNELS, lambda y: mixed_channels(b, y, matrix)),
        lambda: _banded(b, x, axis, matrix) if axis != CHANNELS else None,
    )


def _banded(b: LoweringBuilder, x: ir.Value, axis: int, matrix: Array) -> ir.Value:
    """Applies the matrix as one sliding filter, if each row is the previous row shifted by a fixed stride."""
    starts = (matrix != 0).argmax(axis=1)
    taps = np.trim_zeros(matrix[0])
    stride = int(starts[1] - starts[0]) if len(starts) > 1 else 1
    span = (int(starts[0]), int(starts[0]) + stride * (len(matrix) - 1) + len(taps))
    need(stride > 0 and span[1] <= matrix.shape[1], "its weights differ between positions")
    expected = np.zeros_like(matrix)
    for row in range(len(matrix)):
        expected[row, span[0] + row * stride :][: len(taps)] = taps
    need(np.allclose(matrix, expected, rtol=0, atol=1e-6), "its weights differ between positions")
    stop = matrix.shape[1] if matrix.shape[1] < span[1] + stride else span[1]
    x, window = b.cropped(x, {axis: (span[0], stop)}), Window(len(taps), stride)
    if np.allclose(taps, 1 / len(taps), rtol=0, atol=1e-7) and len(taps) <= b.dla.max_pool_window:
        return b.AveragePool(x, **on_axis(axis, window))
    return filtered(b, x, axis, taps, window)


def filtered(b: LoweringBuilder, x: ir.Value, axis: int, taps: Array, window: Window) -> ir.Value:
    """Applies a depthwise Conv with the same filter for every channel."""
    if not taps.all():
        b.need_safe_zeros()
    attributes, channels = on_axis(axis, window), sizes_of(x)[CHANNELS]
    weight = np.broadcast_to(taps.reshape(attributes["kernel_shape"]), (channels, 1, *attributes["kernel_shape"]))
    return b.Conv(x, b.numbers(weight, x), group=channels, **attributes)


def padded(b: LoweringBuilder, x: ir.Value, axis: int, before: int, after: int, fill: float = 0.0) -> ir.Value:
    """Pads an axis with a constant. A negative amount crops."""
    size = sizes_of(x)[axis]
    need(size + min(before, 0) + min(after, 0) > 0, "it keeps nothing of its input")
    need(axis != 0 or before == after == 0, "it works along the batch")
    x = b.cropped(x, {axis: (max(-before, 0), size - max(-after, 0))})
    before, after = max(before, 0), max(after, 0)
    if not before + after:
        return x

    def by_convolution() -> ir.Value | None:
        if fill or axis == CHANNELS:
            return None
        most = b.dla.max_kernel - 1
        if most < before + after <= _MAX_PADDING_STEPS * most:  # as for the larger shifts of a cost volume
            first = min(before, most)
            second = min(after, most - first)
            return padded(b, padded(b, x, axis, first, second), axis, before - first, after - second)
        gap = math.gcd(before, after)  # a dilated filter passes over the taps that would be 0
        taps = np.arange((before + after) // gap + 1) == after // gap
        return filtered(b, x, axis, taps, Window(len(taps), 1, before + after, before + after, gap))

    def by_concatenation(y: ir.Value) -> ir.Value:
        edges = 0, sizes_of(y)[CHANNELS] - 1
        borders = [
            [_filler(b, y, edge, count, fill)] if count else []
            for edge, count in zip(edges, (before, after), strict=True)
        ]
        return joined(b, [*borders[0], y, *borders[1]], CHANNELS)

    return b.cheapest(lambda: along(b, x, axis, CHANNELS, by_concatenation), by_convolution)


def _filler(b: LoweringBuilder, x: ir.Value, edge: int, channels: int, fill: float) -> ir.Value:
    """Returns constant channels. The DLA cannot concatenate a constant, so they are computed from channel `edge`."""
    if not math.isfinite(fill):
        raise MatchFailure("its fill is not finite")
    b.need_no_test_for_nan()
    finite = b.Tanh(b.cropped(x, {CHANNELS: (edge, edge + 1)}))  # 0 times an infinity would be NaN
    weight, bias = np.zeros((channels, 1, 1, 1)), np.full(channels, fill)
    return b.Conv(finite, b.numbers(weight, x), b.numbers(bias, x), kernel_shape=[1, 1])


def expanded(b: LoweringBuilder, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Broadcasts x to a shape."""
    need(sizes_of(x)[0] == shape[0], "it works along the batch")
    axes = [axis for axis in (CHANNELS, HEIGHT, WIDTH) if sizes_of(x)[axis] != shape[axis]]

    def in_order(order: Sequence[int]) -> ir.Value:
        y = x
        for axis in order:
            y = gathered(b, y, axis, np.zeros(shape[axis], int))
        return y

    def at_once() -> ir.Value | None:
        return enlarged(b, x, {axis: shape[axis] for axis in axes}, "nearest") if axes == [HEIGHT, WIDTH] else None

    return b.cheapest(*(functools.partial(in_order, order) for order in itertools.permutations(axes)), at_once)
