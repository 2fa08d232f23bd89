"""Trims or splits a convolution of any size into convolutions that the DLA supports."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.dla.support import fits_the_buffer, most_conv_padding
from surgery.dla.target import Dla
from surgery.graph.constants import Array, derive, read, tensor_of
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import attribute, input_at, operand
from surgery.graph.rewrite import known, need
from surgery.graph.scales import scale_factor
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window, window_attributes, windows_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH, gathered, joined, padded
from surgery.passes.lowering.builder import LoweringBuilder, even_parts, largest_divisor, lowering

_MAX_PIECES = 64
_LEAST_PADDING = 0.1  # the share of a dilated Conv's products with padding from which its taps are priced apart
_MAX_PHASES = 8  # up to this many are gathered one by one. With more, the input is reshaped into frames


@dataclass(frozen=True)
class Convolution:
    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    windows: tuple[Window, ...]
    groups: int = 1

    @classmethod
    def of(cls, node: ir.Node) -> Convolution:
        need(has_constant_parameters(node), "its weights are not constant")
        windows = tuple(windows_of(node))
        return cls(operand(node), operand(node, 1), input_at(node, 2), windows, attribute(node, "group", 1))

    def window(self, axis: int) -> Window:
        return self.windows[axis - HEIGHT]

    def outputs(self, axis: int) -> int:
        return self.window(axis).outputs(sizes_of(self.x)[axis])

    def with_window(self, axis: int, window: Window) -> Convolution:
        return replace(self, windows=(window, self.windows[1]) if axis == HEIGHT else (self.windows[0], window))


def part_of(b: LoweringBuilder, weight: ir.Value, axis: int, kept: range) -> ir.Value:
    shape = list(sizes_of(weight))
    if len(kept) == shape[axis]:
        return weight
    shape[axis] = len(kept)
    index = (*[slice(None)] * axis, slice(kept.start, kept.stop, kept.step))
    return b.derived(weight, lambda array: array[index], shape, ".part")


def spans(sizes: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def convolved(b: LoweringBuilder, conv: Convolution) -> ir.Value:
    """Builds the convolution from nodes within the DLA's limits on windows and on the convolution buffer."""
    dla = b.dla
    for axis in (HEIGHT, WIDTH):
        conv = _trimmed(b, conv, axis)
    for axis in (HEIGHT, WIDTH):
        window = conv.window(axis)
        taps = range(window.kernel)
        if window.stride > dla.max_conv_stride:
            return _by_phases(b, conv, axis)
        if window.dilation > dla.max_kernel:
            return _by_taps(b, conv, axis, [taps[each : each + 1] for each in taps])
        if window.kernel > dla.max_kernel:
            return _by_taps(b, conv, axis, spans(even_parts(window.kernel, -(-window.kernel // dla.max_kernel))))
        if max(window.before, window.after) > most_conv_padding(window, dla):
            before, after = (max(side - most_conv_padding(window, dla), 0) for side in (window.before, window.after))
            rest = replace(window, before=window.before - before, after=window.after - after)
            return convolved(b, replace(conv.with_window(axis, rest), x=padded(b, conv.x, axis, before, after)))
    if _fits(conv, sizes_of(conv.x)[CHANNELS], sizes_of(conv.x)[WIDTH], dla):
        attributes = window_attributes(conv.windows) | ({"group": conv.groups} if conv.groups > 1 else {})
        return b.Conv(conv.x, conv.weight, conv.bias, **attributes)
    rows = range(conv.window(HEIGHT).kernel)
    return b.first(
        lambda: b.cheapest(
            *(functools.partial(candidate, b, conv) for candidate in (_by_channels, _transposed, _by_columns))
        ),
        lambda: _by_taps(b, conv, HEIGHT, [rows[each : each + 1] for each in rows]) if len(rows) > 1 else None,
    )


def _fits(conv: Convolution, channels: int, width: int, dla: Dla) -> bool:
    _, per_group, *kernel = sizes_of(conv.weight)
    return fits_the_buffer(channels, width, (min(channels, per_group), *kernel), conv.window(HEIGHT).reach, dla)


def tap_positions(window: Window, size: int) -> Array:
    """Returns the input position under each kernel tap (columns) of each window (rows)."""
    starts = np.arange(window.outputs(size)) * window.stride - window.before
    return np.add.outer(starts, np.arange(window.kernel) * window.dilation)


def _live_taps(window: Window, size: int) -> list[int]:
    places = tap_positions(window, size)
    return [int(tap) for tap in np.flatnonzero(((places >= 0) & (places < size)).any(axis=0))]


def _with_taps(b: LoweringBuilder, conv: Convolution, axis: int, taps: range) -> Convolution:
    """Returns the convolution restricted to some evenly spaced taps. Its padding may be negative."""
    old, size = conv.window(axis), sizes_of(conv.x)[axis]
    dilation = old.dilation * taps.step if len(taps) > 1 else 1
    new = Window(len(taps), old.stride, old.before - taps[0] * old.dilation, 0, dilation)
    new = replace(new, after=new.overhang(size, old.outputs(size)))
    return replace(conv.with_window(axis, new), weight=part_of(b, conv.weight, axis, taps))


def _trimmed(b: LoweringBuilder, conv: Convolution, axis: int) -> Convolution:
    """Returns the convolution without the taps that see only padding, and without the input that no tap sees."""
    size = sizes_of(conv.x)[axis]
    live = _live_taps(conv.window(axis), size)
    need(live, "it sees only padding")
    if len(live) < conv.window(axis).kernel or conv.window(axis).kernel == 1:
        conv = _with_taps(b, conv, axis, range(live[0], live[-1] + 1))
    window, outputs = conv.window(axis), conv.outputs(axis)
    stride = window.stride if outputs > 1 else 1
    unread = -window.overhang(size, outputs)
    start, stop = max(-window.before, 0), size - (unread if unread >= stride else 0)
    after = max(-unread if stride != window.stride else window.after, 0)
    window = replace(window, stride=stride, before=max(window.before, 0), after=after)
    return replace(conv.with_window(axis, window), x=b.cropped(conv.x, {axis: (start, stop)}))


def _summed(b: LoweringBuilder, parts: Sequence[Convolution]) -> ir.Value:
    need(len(parts) <= _MAX_PIECES, f"its lowering would need {len(parts)} convolutions")
    return b.summed([convolved(b, replace(part, bias=None) if index else part) for index, part in enumerate(parts)])


def _stacked(b: LoweringBuilder, parts: Sequence[Convolution]) -> ir.Value | None:
    """Builds a sum of convolutions that differ only in inputs and weights as one Conv over all their channels."""
    parts = [_trimmed(b, _trimmed(b, part, HEIGHT), WIDTH) for part in parts]
    first, channels = parts[0], len(parts) * sizes_of(parts[0].x)[CHANNELS]
    if first.groups > 1 or channels > b.dla.max_dim or len({(each.windows, sizes_of(each.x)) for each in parts}) > 1:
        return None
    weights = [each.weight for each in parts]
    tensors, (filters, _, *kernel) = [known(tensor_of(each), "") for each in weights], sizes_of(first.weight)
    together = derive(
        tensors[0], lambda own: np.concatenate([own, *map(read, tensors[1:])], 1), shape=(filters, channels, *kernel)
    )
    weight = b.constant(together, weights[0].name, of=weights)
    return convolved(b, replace(first, x=joined(b, [each.x for each in parts], CHANNELS), weight=weight))


def _combined(b: LoweringBuilder, parts: Sequence[Convolution]) -> ir.Value:
    return b.cheapest(lambda: _summed(b, parts), lambda: _stacked(b, parts) if len(parts) > 1 else None)


def _by_taps(b: LoweringBuilder, conv: Convolution, axis: int, groups: Sequence[range]) -> ir.Value:
    live = set(_live_taps(conv.window(axis), sizes_of(conv.x)[axis]))
    return _combined(b, [_with_taps(b, conv, axis, taps) for taps in groups if live.intersection(taps)])


def _by_phases(b: LoweringBuilder, conv: Convolution, axis: int) -> ir.Value:
    """Splits a stride of s * t: each tap sees every t-th input, and taps that see the same ones stride by s."""
    window, size = conv.window(axis), sizes_of(conv.x)[axis]
    stride = largest_divisor(window.stride, b.dla.max_conv_stride)
    step = window.stride // stride
    period, live, parts = step // math.gcd(step, window.dilation), set(_live_taps(window, size)), []
    if window.dilation == 1 and (min(period, window.kernel) > _MAX_PHASES or size > b.dla.max_dim):
        if sizes_of(conv.x)[CHANNELS] * min(window.stride, window.kernel) <= b.dla.max_dim:
            return _by_frames(b, conv, axis)
    for taps in (range(first, window.kernel, period) for first in range(period)):
        if live.intersection(taps):
            part = _with_taps(b, conv, axis, taps)
            old = part.window(axis)
            index = np.arange(-old.before % step, size, step)
            new = Window(old.kernel, stride, (old.before + int(index[0])) // step, 0, max(old.dilation // step, 1))
            new = replace(new, after=new.overhang(len(index), conv.outputs(axis)))
            parts.append(replace(part.with_window(axis, new), x=gathered(b, conv.x, axis, index)))
    return _combined(b, parts)


def _by_frames(b: LoweringBuilder, conv: Convolution, axis: int) -> ir.Value:
    """Lowers a long stride, as in a spectrogram, by cutting the axis into frames of one stride, used as channels.

    The kernel then covers some whole frames and the start of one more. Each of the two is a Conv with a stride of 1.
    """
    window, outputs, (batch, channels, *_) = conv.window(axis), conv.outputs(axis), sizes_of(conv.x)
    hop, other = window.stride, sizes_of(conv.x)[HEIGHT + WIDTH - axis]
    whole, rest = divmod(window.kernel, hop)
    count = outputs - 1 + whole + bool(rest)
    x = padded(b, conv.x, axis, window.before, count * hop - window.before - sizes_of(conv.x)[axis])
    x = b.swapped(b.swapped(x, axis, WIDTH), CHANNELS, HEIGHT)
    frames = b.reshaped(x, (batch, other * channels, count, hop))

    def part(first: int, taps: int, phases: int) -> Convolution:
        length = outputs - 1 + taps
        y = b.swapped(b.cropped(frames, {HEIGHT: (first, first + length), WIDTH: (0, phases)}), HEIGHT, WIDTH)
        y = b.swapped(b.reshaped(y, (batch, other, channels * phases, length)), CHANNELS, HEIGHT)
        filters, per_group, across, _ = (sizes_of(conv.weight)[each] for each in (0, 1, HEIGHT + WIDTH - axis, axis))

        def by_phase(array: Array) -> Array:
            kept = array.swapaxes(axis, WIDTH)[..., first * hop :][..., : taps * phases]
            framed = kept.reshape(filters, per_group, across, taps, phases).transpose(0, 1, 4, 2, 3)
            return framed.reshape(filters, per_group * phases, across, taps).swapaxes(axis, WIDTH)

        kernel = (across, taps) if axis == WIDTH else (taps, across)
        weight = b.derived(conv.weight, by_phase, (filters, per_group * phases, *kernel), ".part")
        return replace(conv.with_window(axis, Window(taps)), x=b.swapped(y, axis, WIDTH), weight=weight)

    return _summed(b, [part(*each) for each in ((0, whole, hop), (whole, 1, rest)) if each[1] and each[2]])


def _by_channels(b: LoweringBuilder, conv: Convolution) -> ir.Value:
    _, channels, _, width = sizes_of(conv.x)
    unit = channels // conv.groups if conv.groups > 1 else 1
    counts = range(2, min(channels // unit, _MAX_PIECES) + 1)
    count = next((n for n in counts if _fits(conv, -(-channels // unit // n) * unit, width, b.dla)), None)
    count = count or (conv.groups if 1 < conv.groups <= _MAX_PIECES else None)  # each group is then split again
    count = known(count, "no split of its channels fits the Conv buffer")
    sizes = [each * unit for each in even_parts(channels // unit, count)]
    return joined(b, over_channels(b, conv, b.split(conv.x, CHANNELS, sizes)), CHANNELS)


def over_channels(b: LoweringBuilder, conv: Convolution, pieces: Sequence[ir.Value]) -> list[ir.Value]:
    """Convolves an input given as pieces of channels, and returns the result's pieces. No group may span two."""
    (filters, per_group, *_), ranges = sizes_of(conv.weight), spans([sizes_of(each)[CHANNELS] for each in pieces])
    if conv.groups == 1:
        weights = [part_of(b, conv.weight, 1, kept) for kept in ranges]
        return [_summed(b, [replace(conv, x=x, weight=weight) for x, weight in zip(pieces, weights, strict=True)])]
    need(all(len(kept) % per_group == 0 for kept in ranges), "its groups do not divide into pieces that fit")
    results = []
    for x, kept in zip(pieces, ranges, strict=True):
        own = range(*(end // per_group * (filters // conv.groups) for end in (kept.start, kept.stop)))
        results.append(convolved(b, replace(some_filters(b, conv, own), x=x, groups=len(kept) // per_group)))
    return results


def some_filters(b: LoweringBuilder, conv: Convolution, kept: range) -> Convolution:
    bias = None if conv.bias is None else part_of(b, conv.bias, 0, kept)
    return replace(conv, weight=part_of(b, conv.weight, 0, kept), bias=bias)


def _transposed(b: LoweringBuilder, conv: Convolution) -> ir.Value | None:
    """Swaps height and width. The buffer holds whole rows, so a tall feature map fits where a wide one does not."""
    filters, channels, rows, columns = sizes_of(conv.weight)
    weight = b.derived(conv.weight, lambda array: array.swapaxes(2, 3), (filters, channels, columns, rows), ".turned")
    transposed = replace(conv, x=b.swapped(conv.x, HEIGHT, WIDTH), weight=weight, windows=conv.windows[::-1])
    if not _fits(transposed, sizes_of(conv.x)[CHANNELS], sizes_of(conv.x)[HEIGHT], b.dla):
        return None
    return b.swapped(convolved(b, transposed), HEIGHT, WIDTH)


def _by_columns(b: LoweringBuilder, conv: Convolution) -> ir.Value:
    (_, channels, _, width), window, outputs = sizes_of(conv.x), conv.window(WIDTH), conv.outputs(WIDTH)
    counts = range(2, min(outputs, _MAX_PIECES) + 1)
    count = next(
        (n for n in counts if _fits(conv, channels, -(-outputs // n) * window.stride + window.reach, b.dla)), None
    )
    strips = []
    for kept in spans(even_parts(outputs, known(count, "no split of its width fits the Conv buffer"))):
        strip = replace(window, before=window.before - kept.start * window.stride)
        strips.append(convolved(b, conv.with_window(WIDTH, replace(strip, after=strip.overhang(width, len(kept))))))
    return joined(b, strips, WIDTH)


def need_no_int8_scale(conv: Convolution) -> None:
    """Fails to match if the model brought its INT8 scales. It has none for partial sums, which would stay in FP16."""
    need(not scale_factor(conv.x), "its partial sums would have no INT8 scale")


def without_padding(b: LoweringBuilder, conv: Convolution, axes: Sequence[int]) -> ir.Value:
    """Builds each tap along these axes on the input that it sees, pads its result, and adds the results."""
    if not axes:
        return convolved(b, conv)
    axis, total = axes[0], None
    taps = _live_taps(conv.window(axis), sizes_of(conv.x)[axis])
    parts = [_with_taps(b, conv, axis, range(tap, tap + 1)) for tap in taps]
    for part in sorted(parts, key=lambda part: max(part.window(axis).before, part.window(axis).after)):
        window = part.window(axis)
        before, after = max(window.before, 0), max(window.after, 0)
        part = replace(part, bias=conv.bias if total is None else None)
        need(part.bias is None or not before + after, "no tap covers its whole result, so none can take its bias")
        inner = part.with_window(axis, replace(window, before=window.before - before, after=window.after - after))
        term = padded(b, without_padding(b, inner, axes[1:]), axis, before, after)
        total = term if total is None else b.Add(term, total)
    return known(total, "it sees only padding")


def _often_pads(conv: Convolution, axis: int) -> bool:
    window, size = conv.window(axis), sizes_of(conv.x)[axis]
    if window.dilation == 1 or window.stride > 1 or window.kernel > _MAX_PHASES:
        return False
    places = tap_positions(window, size)[:, _live_taps(window, size)]
    return places.shape[1] > 1 and float(np.mean((places < 0) | (places >= size))) >= _LEAST_PADDING


@lowering("Conv", when="faster")
def dilated_taps_apart(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A dilated Conv whose outer taps often see padding, as in atrous pyramid pooling, becomes a sum over its taps.
    Each runs only on the input that it sees.
    """
    if attribute(node, "group", 1) != 1 or max(attribute(node, "dilations", [1])) == 1:
        return None
    conv = Convolution.of(node)
    axes = [axis for axis in (HEIGHT, WIDTH) if _often_pads(conv, axis)]
    if not axes or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    need_no_int8_scale(conv)
    whole, choices = convolved(b, conv), dict.fromkeys((tuple(axes), *zip(axes)))
    best = b.cheapest(*(functools.partial(without_padding, b, conv, each) for each in choices))
    return best if b.price(b.ancestry(best)[::-1]) < b.price(b.ancestry(whole)[::-1]) else None


@lowering("Conv")
def convolution_within_limits(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Taps that see only padding are trimmed. A large kernel, stride or dilation becomes a sum of smaller ones, and
    excess padding is added first. A long stride cuts the input into frames, which become channels. A Conv that
    overflows the convolution buffer is split by channels, columns or rows, or has its height and width swapped.
    """
    conv = Convolution.of(node)
    need_unambiguous_auto_pad(node, conv)
    return convolved(b, conv)


def need_unambiguous_auto_pad(node: ir.Node, conv: Convolution) -> None:
    same = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    need(not same or all(each.after >= -1 for each in conv.windows), "runtimes disagree on its auto_pad")
