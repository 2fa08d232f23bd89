"""Lowers pools and reductions of any size to the fastest chain of the windows that the DLA supports."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.caveats import caveat
from surgery.dla.support import fits_the_buffer, unsupported_reason
from surgery.dla.target import Dla
from surgery.graph.constants import Array
from surgery.graph.indexing import reduced_axes
from surgery.graph.nodes import attribute, is_op, is_used, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window, window_attributes, windows_of
from surgery.passes.lowering.axes import (
    CHANNELS,
    HEIGHT,
    SPATIAL,
    WIDTH,
    along,
    gathered,
    mapped,
    mixed_channels,
    need_small_matrix,
)
from surgery.passes.lowering.builder import LoweringBuilder, factors, largest_divisor, lowering
from surgery.passes.lowering.convolution import Convolution, convolved, tap_positions


def explicit_windows(node: ir.Node) -> list[Window]:
    """Returns a pool's windows, padded at the end exactly as far as the last window reaches."""
    need(not any(map(is_used, node.outputs[1:])), "its indices are used")
    windows = windows_of(node)
    same = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    ambiguous = same and any(each.after < 0 or each.dilation > 1 for each in windows)
    need(not ambiguous, "runtimes disagree on its auto_pad")
    sizes = zip(windows, sizes_of(operand(node))[2:], sizes_of(node.outputs[0])[2:], strict=True)
    return [replace(each, after=max(each.overhang(size, outputs), 0)) for each, size, outputs in sizes]


def _pooled(b: LoweringBuilder, op_type: str, x: ir.Value, chains: Sequence[Sequence[Window]]) -> ir.Value:
    """Builds a chain of pools from two chains of windows, one for the height and one for the width."""
    for pair in itertools.zip_longest(*chains, fillvalue=Window()):
        if set(pair) != {Window()}:
            counted = op_type == "AveragePool" and any(each.before or each.after for each in pair)
            x = b.node(op_type, x, **window_attributes(pair), **({"count_include_pad": 1} if counted else {}))
    return x


def _covers(window: Window, size: int) -> bool:
    return window.outputs(size) == 1 and window.dilation == 1 and window.reach - window.before >= size


def _whole_axis(size: int, dla: Dla, *, widest: bool = False) -> list[Window]:
    """Returns non-overlapping windows that reduce an axis to 1.

    They divide the size, unless it has a large prime factor. The `widest` are padded instead, and may be fewer.
    """
    chain, limit = [], dla.max_pool_window
    while size > 1:
        tile = largest_divisor(size, limit) if factors(size, limit) and not widest else min(size, limit)
        spare, size = -size % tile, -(-size // tile)
        chain.append(Window(tile, tile if size > 1 else 1, spare // 2, spare - spare // 2))
    return chain


def _tiled(window: Window, size: int, dla: Dla, most: int | None = None) -> tuple[list[Window], Window]:
    """Splits a window into at `most` so many pools over non-overlapping tiles, and a window over their results."""
    if _covers(window, size):
        tiles = _whole_axis(size, dla)[:most]
        return tiles, Window(functools.reduce(lambda left, each: each.outputs(left), tiles, size))
    tiles = []
    while len(tiles) != most and window.dilation == 1 and not _is_small(window, dla):
        tile = largest_divisor(math.gcd(window.kernel, window.stride, window.before), dla.max_pool_window)
        if tile == 1:
            break
        outputs = window.outputs(size)
        tiles.append(Window(tile, tile, 0, -size % tile if window.after else 0))
        size = tiles[-1].outputs(size)
        window = Window(window.kernel // tile, window.stride // tile, window.before // tile)
        window = replace(window, after=max(window.overhang(size, outputs), 0))
    return tiles, window


def _overlapping(window: Window, dla: Dla) -> list[Window]:
    """Splits a MaxPool's window into a chain: a window of a + b - 1 equals one of b followed by one of a."""
    chain = []
    for left in range(-(-(window.kernel - 1) // (dla.max_pool_window - 1)), 1, -1):
        extra = -(-(window.kernel - 1) // left)
        before, after = min(window.before, extra), min(window.after, extra)
        chain.append(Window(extra + 1, 1, before, after))
        window = Window(window.kernel - extra, window.stride, window.before - before, window.after - after)
    return [*chain, window]


def maximum(b: LoweringBuilder, x: ir.Value, windows: Sequence[Window]) -> ir.Value:
    sizes = [sizes_of(x)[axis] for axis in SPATIAL]

    def widest() -> ir.Value | None:
        if not all(each == Window() or _covers(each, size) for each, size in zip(windows, sizes, strict=True)):
            return None
        reduced = (1 if each == Window() else size for each, size in zip(windows, sizes, strict=True))
        return _pooled(b, "MaxPool", x, [_whole_axis(size, b.dla, widest=True) for size in reduced])

    with b.limited_as("MaxPool"):
        return b.cheapest(functools.partial(_chained_maximum, b, x, windows), widest)


def _chained_maximum(b: LoweringBuilder, x: ir.Value, windows: Sequence[Window]) -> ir.Value:
    chains, steps = [], {}
    for axis, window in zip(SPATIAL, windows, strict=True):
        size = sizes_of(x)[axis]
        taps = tap_positions(window, size)
        real = (taps >= 0) & (taps < size)
        need(real.any(axis=1).all(), "one of its windows sees only padding")
        if window.dilation > 1:  # a tap on the padding reads one of its window's other taps again
            taps = np.where(real, taps, taps[np.arange(len(taps)), real.argmax(axis=1)][:, np.newaxis])
            x, window = b.summed([gathered(b, x, axis, column) for column in taps.T], "Max"), Window()
        tiles, window = _tiled(window, sizes_of(x)[axis], b.dla)
        stride = largest_divisor(window.stride, b.dla.max_pool_stride)
        chains.append([*tiles, *_overlapping(replace(window, stride=stride), b.dla)])
        steps[axis] = np.arange(len(taps)) * (window.stride // stride)
    x = _pooled(b, "MaxPool", x, chains)
    for axis, index in steps.items():
        x = gathered(b, x, axis, index)
    return x


def average(b: LoweringBuilder, x: ir.Value, windows: Sequence[Window], counts: Sequence[Array]) -> ir.Value:
    """Divides each window's sum by its count. `counts` has those for each position along height and width."""

    def exclusive() -> ir.Value | None:
        for axis, window, count in zip(SPATIAL, windows, counts, strict=True):
            if (window_counts(window, sizes_of(x)[axis], 0, 0) != count).any():
                return None
        return b.AveragePool(x, **window_attributes(windows))

    def planned(most: int | None = None) -> list[tuple[list[Window], Window]]:
        return [_tiled(window, sizes_of(x)[axis], b.dla, most) for axis, window in zip(SPATIAL, windows, strict=True)]

    def gain_after(plans: Sequence[tuple[list[Window], Window]]) -> Array:
        """Returns what is left to multiply by, at each position, if every window divides by its whole size."""
        gain: Array = math.prod(each.kernel for tiles, rest in plans for each in (*tiles, rest)) / np.outer(*counts)
        return gain

    def corrected(y: ir.Value, gain: Array) -> ir.Value:
        if np.ptp(gain):
            return b.Mul(y, b.numbers(np.broadcast_to(gain, (1, *sizes_of(y)[1:])), y))
        return y if gain[0, 0] == 1 else b.scaled(y, gain[0, 0])

    def chained() -> ir.Value:
        plans = planned()
        slides = [rest for _, rest in plans]
        pools = [each if _fits_a_pool(each, b.dla) else Window() for each in slides]
        chains = [
            [*tiles, *([pool] if pool != Window() else [])] for (tiles, _), pool in zip(plans, pools, strict=True)
        ]
        y = _pooled(b, "AveragePool", x, chains)
        for index, rest in enumerate(slides):
            if rest != pools[index]:
                y = convolved(b, _box_filter(b, y, [rest if each == index else Window() for each in (0, 1)]))
        return corrected(y, gain_after(plans))

    def ending_in_a_conv(pools: int) -> ir.Value | None:
        """One depthwise Conv does the work of all the later layers. It rounds once, and has its own INT8 scale."""
        plans = planned(pools)
        y, rest = _pooled(b, "AveragePool", x, [tiles for tiles, _ in plans]), [each for _, each in plans]
        if set(rest) == {Window()} or not _fits_a_conv(sizes_of(y), rest, b.dla):
            return None
        gain = gain_after(plans)
        uniform = 1.0 if np.ptp(gain) else gain[0, 0]
        return corrected(convolved(b, _box_filter(b, y, rest, uniform)), gain / uniform)

    def by_matrices() -> ir.Value:
        y = x
        for axis, window, count in zip(SPATIAL, windows, counts, strict=True):
            size = sizes_of(x)[axis]
            need_small_matrix(len(count) * window.kernel, size)
            y = mapped(
                b, y, axis, np.equal.outer(tap_positions(window, size), np.arange(size)).sum(axis=1) / count[:, None]
            )
        return y

    def by_convs() -> ir.Value | None:
        """Each pool of the chain becomes a depthwise Conv, for a board that rejects those pools."""
        if not b.dla.rejects:
            return None
        y, plans = x, planned()
        for pair in itertools.zip_longest(*([*tiles, rest] for tiles, rest in plans), fillvalue=Window()):
            y = y if set(pair) == {Window()} else convolved(b, _box_filter(b, y, pair))
        return corrected(y, gain_after(plans))

    with b.limited_as("AveragePool"):
        # Between explicit Q/DQ nodes, a Conv with float weights would leave INT8.
        depths = () if is_op(x.producer(), "DequantizeLinear") else range(max(len(tiles) for tiles, _ in planned()) + 1)
        convs = (functools.partial(ending_in_a_conv, pools) for pools in depths)
        # The matrices come last whatever their time: they may hold zeros, and a sum along one axis may overflow.
        return b.first(lambda: b.cheapest(exclusive, chained, *convs), by_convs, by_matrices)


def _is_small(window: Window, dla: Dla) -> bool:
    return window.kernel <= dla.max_pool_window and window.stride <= dla.max_pool_stride


def _fits_a_pool(window: Window, dla: Dla) -> bool:
    return _is_small(window, dla) and window.dilation == 1 and max(window.before, window.after) < window.kernel


def _fits_a_conv(shape: Sequence[int], windows: Sequence[Window], dla: Dla) -> bool:
    """Returns whether one depthwise Conv can apply these windows to a tensor of this shape."""
    kernel = tuple(each.kernel for each in windows)
    small = max(kernel) <= dla.max_kernel and max(each.stride for each in windows) <= dla.max_conv_stride
    return small and fits_the_buffer(shape[CHANNELS], shape[WIDTH], kernel, windows[0].reach, dla)


def _box_filter(b: LoweringBuilder, x: ir.Value, windows: Sequence[Window], gain: float = 1.0) -> Convolution:
    kernel, channels = [each.kernel for each in windows], sizes_of(x)[CHANNELS]
    weight = b.numbers(np.full((channels, 1, *kernel), gain / math.prod(kernel)), x)
    return Convolution(x, weight, None, tuple(windows), channels)


def window_counts(window: Window, size: int, before: int, after: int) -> Array:
    """Returns how many taps of each window fall on the input, or on this much of its padding."""
    taps = tap_positions(window, size)
    count: Array = ((taps >= -before) & (taps < size + after)).sum(axis=1)
    return count


@lowering("MaxPool")
def large_maximum_as_a_chain(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """A chain of pools with windows of up to 8. `ceil_mode` and `auto_pad` become padding, and dilation a Max."""
    x, windows = operand(node), explicit_windows(node)
    large = max(each.kernel for each in windows) > b.dla.max_pool_window
    route = _through_siblings(b, x, windows, node) if large else None
    siblings, windows = route or ([], windows)
    for sibling in siblings:  # each copy merges with its original afterwards
        x = b.MaxPool(x, **sibling.attributes)
    return maximum(b, x, windows)


def _through_siblings(
    b: LoweringBuilder, x: ir.Value, windows: list[Window], own: ir.Node
) -> tuple[list[ir.Node], list[Window]] | None:
    """Returns other MaxPools of x that do part of the work, and the window left: SPP's 13 is its 9, then a 5."""
    for other in x.consumers():
        if not is_op(other, "MaxPool") or other is own or other.graph is not own.graph or b.excluded(other):
            continue
        if unsupported_reason(other, b.dla, b.opsets) or caveat(other, b.dla) or len(other.outputs) > 1:
            continue
        inner = windows_of(other)
        rest = [
            Window(mine.kernel - its.kernel + 1, 1, mine.before - its.before, mine.after - its.after)
            for mine, its in zip(windows, inner, strict=True)
        ]
        dense = all(each.stride == 1 == each.dilation for each in (*inner, *windows))
        if not dense or not all(0 <= side < each.kernel for each in rest for side in (each.before, each.after)):
            continue
        if all(_fits_a_pool(each, b.dla) for each in rest):
            return [other], rest
        if further := _through_siblings(b, other.outputs[0], rest, own):
            return [other, *further[0]], further[1]
    return None


@lowering("AveragePool")
def large_average_as_a_chain(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """The fastest chain of pools with windows of up to 8, which may end in a depthwise Conv. A Mul corrects partly
    counted windows.
    """
    x, windows, counted = operand(node), explicit_windows(node), attribute(node, "count_include_pad", 0)
    counts = [
        window_counts(window, size, counted * declared.before, counted * declared.after)
        for window, declared, size in zip(windows, windows_of(node), sizes_of(x)[2:], strict=True)
    ]
    need(all(count.all() for count in counts), "one of its windows sees only padding")
    if counted and attribute(node, "ceil_mode"):  # older releases also count what the last window has past the padding
        sizes = sizes_of(x)[2:]
        real = np.multiply.outer(*(window_counts(each, size, 0, 0) for each, size in zip(windows, sizes, strict=True)))
        means = b.probed("AveragePool", np.ones((1, 1, *sizes), np.float32), **node.attributes)[0, 0]
        agrees = means.shape == real.shape and np.allclose(means, real / np.multiply.outer(*counts), rtol=1e-5)
        need(agrees, "this ONNX Runtime averages its last window unlike ONNX. Upgrade it to verify the rewrite")
    return average(b, x, windows, counts)


@lowering("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
def reduction_as_pools(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Height and width are reduced like a large pool, and channels by a 1x1 Conv. Min is a negated Max."""
    x, shape = operand(node), sizes_of(operand(node))
    axes = [axis for axis in known(reduced_axes(node), "its axes are not constant") if shape[axis] > 1]
    need(0 not in axes, "it works along the batch")
    if not axes:
        return x
    windows = [Window(shape[axis] if axis in axes else 1) for axis in SPATIAL]
    if is_op(node, "ReduceMin"):
        return b.scaled(_largest(b, b.scaled(x, -1), axes, windows), -1)
    if is_op(node, "ReduceMax", "GlobalMaxPool"):
        return _largest(b, x, axes, windows)
    mean = not is_op(node, "ReduceSum")
    if axes != [CHANNELS]:
        counts = [
            np.full(each.outputs(shape[axis]), each.kernel if mean else 1)
            for axis, each in zip(SPATIAL, windows, strict=True)
        ]
        x = average(b, x, windows, counts)
    if CHANNELS in axes:
        x = mixed_channels(b, x, np.full((1, shape[CHANNELS]), 1 / shape[CHANNELS] if mean else 1.0))
    return x


def _largest(b: LoweringBuilder, x: ir.Value, axes: Sequence[int], windows: Sequence[Window]) -> ir.Value:
    if b.dla.reduce_max:
        return b.reduced("ReduceMax", x, axes)
    x = maximum(b, x, windows)
    if CHANNELS in axes:
        x = along(b, x, CHANNELS, HEIGHT, lambda y: maximum(b, y, [Window(sizes_of(y)[HEIGHT]), Window()]))
    return x


RULES = [large_maximum_as_a_chain, large_average_as_a_chain, reduction_as_pools]
