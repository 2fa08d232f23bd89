"""Rebuilds the ops between 3-D layers on a volume's planes, so that the planes need not be put together for them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, is_constant, live_inputs
from surgery.graph.indexing import has_constant_parameters, pad_sizes, slice_ranges
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.axes import CHANNELS, gathered, in_range, joined, padded
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.convolution import spans
from surgery.passes.lowering.volumes.planes import DEPTH, RANK, Planes, need_few_layers, planes_of

_VARIABLE = "its parameters are not constant"


def pointwise(b: LoweringBuilder, node: ir.Node) -> list[Planes]:
    need(has_constant_parameters(node), _VARIABLE)
    return [planes_of(b, operand(node)).each(lambda x: b.node(node.op_type, x, *node.inputs[1:], **node.attributes))]


def batchnorm(b: LoweringBuilder, node: ir.Node) -> list[Planes]:
    need(not attribute(node, "training_mode") and len(node.outputs) == 1, "it uses batch statistics")
    need(has_constant_parameters(node), _VARIABLE)
    planes = planes_of(b, operand(node))

    @functools.cache
    def parameters(channels: int) -> list[ir.Value]:
        own = [operand(node, index) for index in range(1, len(node.inputs))]
        if channels == planes.channels:
            return own
        return [b.derived(each, lambda array: np.resize(array, channels), [channels], ".planes") for each in own]

    return [planes.each(lambda x: b.BatchNormalization(x, *parameters(sizes_of(x)[CHANNELS]), **node.attributes))]


def elementwise(b: LoweringBuilder, node: ir.Node) -> list[Planes] | None:
    if is_op(node, "Div", "Pow") and not is_constant(node.inputs[1]):
        return None
    _, channels, depth, _, _ = sizes_of(node.outputs[0])
    volumes = {value: planes_of(b, value) for value in live_inputs(node)}
    cuts = {0, depth, *(held.start for planes in volumes.values() for held in planes.depths)}
    if any(planes.channels < channels for planes in volumes.values()):  # one channel broadcasts only within its plane
        cuts = set(range(depth + 1))
    need_few_layers(len(cuts) - 1)

    @functools.cache
    def part(value: ir.Value, depths: tuple[int, ...]) -> ir.Value:
        return volumes[value].at(b, depths) if value in volumes else _constant_planes(b, value, depths, channels)

    def piece(start: int, stop: int) -> ir.Value:
        inputs = (operand(node, index) for index in range(len(node.inputs)))
        sizes = ((value, aligned(sizes_of(value), RANK)[DEPTH]) for value in inputs)
        parts = (part(value, tuple(each % size for each in range(start, stop))) for value, size in sizes)
        return b.node(node.op_type, *parts)

    return [Planes(list(itertools.starmap(piece, itertools.pairwise(sorted(cuts)))), channels)]


def _constant_planes(b: LoweringBuilder, value: ir.Value, depths: tuple[int, ...], channels: int) -> ir.Value:
    batch, own, depth, height, width = shape = aligned(sizes_of(value), RANK)
    if math.prod(shape) == 1 and len(sizes_of(value)) < RANK:
        return value
    if own == depth == 1:
        return b.reshaped(value, (batch, 1, height, width))

    def arranged(array: Array) -> Array:
        planes = array.reshape(shape).take(depths, DEPTH).swapaxes(CHANNELS, DEPTH)
        return np.broadcast_to(planes, (batch, len(depths), channels, height, width))

    return b.derived(value, arranged, (batch, len(depths) * channels, height, width), ".planes")


def concat(b: LoweringBuilder, node: ir.Node) -> list[Planes] | None:
    axis, (_, channels, depth, _, _) = attribute(node, "axis") % RANK, sizes_of(node.outputs[0])
    if axis not in (CHANNELS, DEPTH) or any(map(is_constant, node.inputs)):
        return None
    volumes = [planes_of(b, value) for value in live_inputs(node)]
    if axis == DEPTH:
        return [Planes([piece for planes in volumes for piece in planes.pieces], channels)]
    need_few_layers(depth)
    return [Planes([joined(b, [each.at(b, [d]) for each in volumes], CHANNELS) for d in range(depth)], channels)]


def _picked(b: LoweringBuilder, planes: Planes, indices: Mapping[int, Array]) -> Planes:
    """Returns the volume with only these indices along some of its axes, other than the batch."""
    if DEPTH in indices:
        planes = Planes(planes.parts(b, indices[DEPTH]), planes.channels)
    if CHANNELS in indices:
        need_few_layers(planes.depth)
        pieces = [gathered(b, planes.at(b, [depth]), CHANNELS, indices[CHANNELS]) for depth in range(planes.depth)]
        planes = Planes(pieces, len(indices[CHANNELS]))
    for axis in sorted(axis for axis in indices if axis > DEPTH):
        planes = planes.each(functools.partial(gathered, b, axis=axis - 1, index=indices[axis]))
    return planes


def selection(b: LoweringBuilder, node: ir.Node) -> list[Planes] | None:
    """Rebuilds a Slice, Split or Gather."""
    shape, axis = sizes_of(operand(node)), attribute(node, "axis", 0) % RANK
    if is_op(node, "Slice"):
        ranges = known(slice_ranges(node), _VARIABLE)
        results = [{each: np.array(kept) for each, kept in ranges.items() if kept != range(shape[each])}]
    elif is_op(node, "Split"):
        sizes = [sizes_of(value)[axis] for value in node.outputs]
        if not all(sizes):
            return None
        results = [{axis: np.array(kept)} for kept in spans(sizes)]
    else:
        results = [{axis: in_range(known(array_of(node.inputs[1]), "its indices are not constant"), shape[axis])}]
    if 0 in results[0]:
        return None
    planes = planes_of(b, operand(node))
    return [_picked(b, planes, indices) for indices in results]


def pad(b: LoweringBuilder, node: ir.Node) -> list[Planes] | None:
    (borders, fill), mode = known(pad_sizes(node), _VARIABLE), attribute(node, "mode", "constant")
    if any(map(any, borders[:DEPTH])) or min(borders[DEPTH]) < 0:
        return None
    planes, (before, after) = planes_of(b, operand(node)), borders[DEPTH]
    if any(map(any, sides := borders[DEPTH + 1 :])):
        pads = np.array([(0, 0), (0, 0), *sides], np.int64).T.ravel()
        planes = planes.each(lambda x: b.Pad(x, pads, b.numbers(fill, x), mode=mode))
    if mode != "constant":
        need(
            mode == "edge" or max(before, after) < planes.depth + (mode == "wrap"), "its border is wider than its input"
        )
        return [_picked(b, planes, {DEPTH: np.pad(np.arange(planes.depth), (before, after), mode)})]
    pieces = list(planes.pieces)
    pieces[0] = padded(b, pieces[0], CHANNELS, before * planes.channels, 0, fill)
    pieces[-1] = padded(b, pieces[-1], CHANNELS, 0, after * planes.channels, fill)
    return [Planes(pieces, planes.channels)]
