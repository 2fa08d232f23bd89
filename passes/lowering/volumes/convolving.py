"""Lowers a 3-D Conv or ConvTranspose to 2-D ones, whose input channels are the planes under the kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.nodes import is_op
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.axes import CHANNELS, joined
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.convolution import Convolution, convolved, need_unambiguous_auto_pad, tap_positions
from surgery.passes.lowering.deconvolution import deconvolved, need_unambiguous_padding
from surgery.passes.lowering.volumes.planes import (
    DEPTH,
    Planes,
    blocks_of,
    most_planes,
    need_few_layers,
    planes_of,
    runs_of,
)

# Layers that compute several depths at once hold copies of the kernel. They may hold this many, or this many weights.
_MAX_COPIES, _FEW_WEIGHTS = 4, 2**20
_Band = tuple[tuple[int, ...], ...]  # the kernel tap between each output plane (rows) and input plane, or -1


@dataclass(frozen=True)
class _Layer:
    whole: Convolution  # with three windows
    planes: Planes
    taps: Array  # like a _Band, for all the planes
    filters: int
    is_transposed: bool

    def flat(self, b: LoweringBuilder, x: ir.Value, weight: ir.Value, bias: ir.Value | None, groups: int) -> ir.Value:
        conv = Convolution(x, weight, bias, self.whole.windows[1:], groups)
        return deconvolved(b, conv) if self.is_transposed else convolved(b, conv)

    def bias(self, b: LoweringBuilder, planes: int) -> ir.Value | None:
        bias = self.whole.bias
        if bias is None or planes == 1:
            return bias
        return b.derived(bias, lambda array: np.tile(array, planes), [planes * self.filters], ".planes")

    def need_few_copies(self, taps: int) -> None:
        """Fails to match if this many of the kernel's depth taps are too many to store."""
        shape = sizes_of(self.whole.weight)
        weights = taps * math.prod(shape) // shape[DEPTH]
        few = weights <= max(_MAX_COPIES * math.prod(shape), _FEW_WEIGHTS)
        need(few, f"in two dimensions it would need {weights} weights in place of {math.prod(shape)}")


def convolution(b: LoweringBuilder, node: ir.Node) -> list[Planes]:
    whole, is_transposed = Convolution.of(node), is_op(node, "ConvTranspose")
    if is_transposed:
        need_unambiguous_padding(node)
    else:
        need_unambiguous_auto_pad(node, whole)
    planes, (_, filters, depth, _, _) = planes_of(b, whole.x), sizes_of(node.outputs[0])
    need(max(depth, planes.depth) <= b.dla.max_dim, f"its depth is over the limit of {b.dla.max_dim}")
    window = whole.windows[0]
    near, far = (planes.depth, depth) if is_transposed else (depth, planes.depth)
    need(window.outputs(far) == near, "runtimes disagree on its shape")
    places, taps = tap_positions(window, far), np.full((near, far), -1, np.int16)
    rows, columns = np.nonzero((places >= 0) & (places < far))
    taps[rows, places[rows, columns]] = columns
    layer = _Layer(whole, planes, taps.T if is_transposed else taps, filters, is_transposed)

    most = min(depth, most_planes(b, filters))
    sizes = dict.fromkeys((*(2**power for power in range(most.bit_length())), most)) if whole.groups == 1 else ()
    pieces: dict[ir.Value, list[ir.Value]] = {}

    def priced(size: int | None) -> ir.Value:
        made = _by_taps(b, layer) if size is None else _by_blocks(b, layer, size)
        result = joined(b, made, CHANNELS)
        pieces[result] = made
        return result

    return [Planes(pieces[b.cheapest(*(functools.partial(priced, size) for size in (*sizes, None)))], filters)]


def _by_blocks(b: LoweringBuilder, layer: _Layer, size: int) -> list[ir.Value]:
    """Builds one layer for each block of output planes. With more than one plane, its weights are a band in zeros."""
    blocks = [np.array(block) for block in blocks_of(range(len(layer.taps)), size)]
    need_few_layers(len(blocks))
    read = [np.flatnonzero((layer.taps[block] >= 0).any(axis=0)) for block in blocks]
    need(all(map(len, read)), "one of its windows sees only padding")
    bands = [
        tuple(map(tuple, layer.taps[np.ix_(block, depths)].tolist()))
        for block, depths in zip(blocks, read, strict=True)
    ]
    if size > 1:
        layer.need_few_copies(sum(np.size(band) for band in set(bands)))
        need(max(map(len, read)) <= most_planes(b, layer.planes.channels), "its planes do not fit one tensor")
    weights = {band: _banded(b, layer, band) for band in dict.fromkeys(bands)}
    biases = {count: layer.bias(b, count) for count in dict.fromkeys(map(len, blocks))}
    return [
        layer.flat(b, layer.planes.at(b, depths), weights[band], biases[len(band)], 1)
        for depths, band in zip(read, bands, strict=True)
    ]


def _banded(b: LoweringBuilder, layer: _Layer, band: _Band) -> ir.Value:
    taps = np.array(band).T if layer.is_transposed else np.array(band)
    if (taps < 0).any():
        b.need_safe_zeros()
    first, second, _, height, width = sizes_of(layer.whole.weight)

    def arranged(array: Array) -> Array:
        result = np.zeros((len(taps), first, taps.shape[1], second, height, width), array.dtype)
        for row, column in np.argwhere(taps >= 0):
            result[row, :, column] = array[:, :, taps[row, column]]
        return result

    shape = (len(taps) * first, taps.shape[1] * second, height, width)
    return b.derived(layer.whole.weight, arranged, shape, ".planes")


def _by_taps(b: LoweringBuilder, layer: _Layer) -> list[ir.Value]:
    """Builds one layer for each depth tap, with a set of groups for each plane, and adds them. It has no zeros.

    Near the border some taps see only padding, so the output is cut into runs of planes that have the same taps.
    """
    sources = [{int(row[depth]): int(depth) for depth in np.flatnonzero(row >= 0)} for row in layer.taps]
    need(all(sources), "one of its windows sees only padding")
    first, second, _, height, width = shape = sizes_of(layer.whole.weight)
    most = most_planes(b, max(layer.filters, layer.planes.channels))
    # A run has a copy of the kernel for each plane. Shorter runs share theirs, and the two ends may need their own.
    most = min(most, max(_FEW_WEIGHTS // (2 * math.prod(shape)), 1))
    runs = runs_of([set(each) for each in sources], most)
    need_few_layers(sum(len(sources[run[0]]) for run in runs))

    @functools.cache
    def weight(tap: int, count: int) -> ir.Value:
        return b.derived(
            layer.whole.weight, lambda array: np.tile(array[:, :, tap], (count, 1, 1, 1)),
            (count * first, second, height, width), ".planes",
        )  # fmt: skip

    bias = functools.cache(functools.partial(layer.bias, b))

    def summed(run: Sequence[int]) -> ir.Value:
        terms: list[ir.Value] = []
        for tap in sources[run[0]]:
            x, groups = layer.planes.at(b, (sources[depth][tap] for depth in run)), len(run) * layer.whole.groups
            terms.append(layer.flat(b, x, weight(tap, len(run)), None if terms else bias(len(run)), groups))
        return b.summed(terms)

    return [summed(run) for run in runs]
