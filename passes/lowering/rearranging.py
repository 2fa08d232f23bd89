"""Folds a rearrangement (Flatten, Focus, SpaceToDepth, a channel shuffle, a Gather) into a convolution's weights.

Whichever nodes it is made of, a rearrangement is recognized by running it on the indices of its input's elements.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, is_constant, live_inputs
from surgery.graph.indexing import has_constant_parameters, slice_ranges
from surgery.graph.nodes import attribute, connected, is_op, operand
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of, static_shape
from surgery.graph.windows import Window
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH, selected
from surgery.passes.lowering.builder import LoweringBuilder, NodeTest, lowering
from surgery.passes.lowering.channelwise import channelwise_before, on_channels
from surgery.passes.lowering.convolution import Convolution, convolved
from surgery.passes.lowering.shuffles import SHUFFLES, chain_to, steps_of
from surgery.passes.lowering.strides import Shape, Step

_MOVES = (*SHUFFLES, "Slice", "Split", "Gather", "Concat")
_MAX_DEPTH = 8  # nodes
_MAX_ELEMENTS = 2**25
_Geometry = tuple[Array, tuple[Array, Array], tuple[int, int]]  # the fields of Patches, after its source


@dataclass(frozen=True)
class Patches:
    """result[c, i, j] = source[channels[c], offsets[0][c] + i * strides[0], offsets[1][c] + j * strides[1]]."""

    source: ir.Value
    channels: Array
    offsets: tuple[Array, Array]
    strides: tuple[int, int]


def _only_moves(node: ir.Node) -> bool:
    if not is_op(node, *_MOVES) or is_constant(operand(node)):
        return False
    shapes = [static_shape(value) for value in connected(node)]
    if any(shape is None or not 0 < math.prod(shape) <= _MAX_ELEMENTS for shape in shapes):
        return False
    return not any(map(is_constant, node.inputs)) if is_op(node, "Concat") else has_constant_parameters(node)


def _sources(b: LoweringBuilder, value: ir.Value, depth: int = _MAX_DEPTH) -> dict[ir.Value, bool]:
    """Maps the tensors that are only moved to make this one, nearest first, to False if just sliced and joined."""
    node = value.producer()
    if node is None or not depth or not _only_moves(node) or b.excluded(node):
        return {}
    steps = is_op(node, "Slice") and any(each.step != 1 for each in (slice_ranges(node) or {}).values())
    own = steps or not is_op(node, "Slice", "Split", "Concat")
    inputs = list(dict.fromkeys(live_inputs(node)))
    routes = [
        {each: False} | _sources(b, each, (depth - 1) // len(inputs) if len(inputs) > 4 else depth - 1)
        for each in inputs
    ]
    common = (source for source in routes[0] if all(source in route for route in routes))
    return {source: own or any(route[source] for route in routes) for source in common}


def _positions(value: ir.Value, known_positions: dict[ir.Value, Array]) -> Array:
    if value in known_positions:
        return known_positions[value]
    node = value.producer()
    assert node is not None
    inputs, axis = [_positions(each, known_positions) for each in live_inputs(node)], attribute(node, "axis", 0)
    result = inputs[0]
    if is_op(node, "Concat"):
        result = np.concatenate(inputs, axis)
    elif is_op(node, "Split"):
        ends = np.cumsum([sizes_of(each)[axis] for each in node.outputs])
        result = np.split(result, ends, axis)[value.index() or 0]
    elif is_op(node, "Gather", "Slice"):
        result = selected(node, result)
    else:
        result = _stepped(result, steps_of(node))
    known_positions[value] = np.reshape(result, sizes_of(value))
    return known_positions[value]


def _patches(
    b: LoweringBuilder, value: ir.Value, wanted: Callable[[ir.Value], object] = lambda _: True
) -> Iterator[Patches]:
    """Yields each way to read a rank-4 tensor as patches of an earlier one, the earliest source first."""
    for source, rearranges in reversed(_sources(b, value).items()):
        shape = sizes_of(source)
        if not rearranges or len(shape) != 4 or shape[0] != sizes_of(value)[0] or not wanted(source):
            continue
        if (patches := _patches_of(source, value)) is not None:
            yield patches


def _patches_of(source: ir.Value, value: ir.Value) -> Patches | None:
    shape = sizes_of(source)
    start, chain = chain_to(value, functools.partial(operator.is_, source.producer()))
    if start is source:
        found = _after_shuffles(shape, tuple(step for each in chain for step in steps_of(each)), sizes_of(value))
    else:
        found = _geometry(shape, _positions(value, {source: _indices(shape)}))
    return None if found is None else Patches(source, *found)


def picked_channels(value: ir.Value, is_free: NodeTest) -> tuple[list[ir.Node], Array] | None:
    """Returns the shortest chain of nodes that makes a rank-4 tensor from channels of another, and those channels."""
    chain: list[ir.Node] = []
    source, (batch, _, *sides) = value, sizes_of(value)
    while len(chain) < _MAX_DEPTH and (node := source.producer()) is not None:
        if is_op(node, "Concat") or not _only_moves(node) or not is_free(node):
            break
        chain.insert(0, node)
        source = operand(node)
        if [*sizes_of(source)[:1], *sizes_of(source)[HEIGHT:]] == [batch, *sides]:
            patches = _patches_of(source, value)
            if patches is not None and _only_channels(patches, value):
                return chain, patches.channels
    return None


def _indices(shape: Shape) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


@functools.lru_cache(maxsize=256)
def _after_shuffles(shape: Shape, steps: tuple[Step, ...], result: Shape) -> _Geometry | None:
    """Returns the geometry of a chain of shuffles. It is cached, as each block of a network has the same chain."""
    return _geometry(shape, _stepped(_indices(shape), steps).reshape(result))


def _stepped(positions: Array, steps: Iterable[Step]) -> Array:
    return functools.reduce(lambda array, step: array.reshape(step.shape).transpose(step.order), steps, positions)


def _geometry(shape: Shape, positions: Array) -> _Geometry | None:
    _, channels, rows, columns = np.unravel_index(positions[0, :, 0, 0], shape)
    _, _, height, width = positions.shape
    down = int(positions[0, 0, 1, 0] - positions[0, 0, 0, 0]) // shape[WIDTH] if height > 1 else shape[HEIGHT]
    across = int(positions[0, 0, 0, 1] - positions[0, 0, 0, 0]) if width > 1 else shape[WIDTH]
    inside = rows.max() + (height - 1) * down < shape[HEIGHT] and columns.max() + (width - 1) * across < shape[WIDTH]
    if min(down, across) < 1 or not inside:
        return None
    corners = np.add.outer(np.arange(shape[0]) * math.prod(shape[1:]), positions[0, :, 0, 0])
    grid = np.add.outer(np.arange(height) * down * shape[WIDTH], np.arange(width) * across)
    regular = positions[0].max() < math.prod(shape[1:]) and np.array_equal(positions, np.add.outer(corners, grid))
    return (channels, (rows, columns), (down, across)) if regular else None


def _only_channels(patches: Patches, value: ir.Value) -> bool:
    same_map = sizes_of(patches.source)[HEIGHT:] == sizes_of(value)[HEIGHT:]
    return same_map and not any(offsets.any() for offsets in patches.offsets)


@lowering("Conv", when="cheaper")
def folded_a_rearrangement_forward(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Flatten, Focus, SpaceToDepth, a strided Slice or a Gather before a Conv is folded into its kernel. A permutation
    of channels also passes through activations, pools and depthwise layers to reach the Conv.
    """
    if attribute(node, "group", 1) != 1:
        return None
    conv = Convolution.of(node)
    start, layers = channelwise_before(b, conv.x)
    for patches in _patches(b, start):
        if layers:
            order = np.argsort(patches.channels)
            whole = np.array_equal(patches.channels[order], np.arange(sizes_of(patches.source)[CHANNELS]))
            if not whole or not _only_channels(patches, start):
                continue
            x = patches.source
            for layer in layers:
                x = on_channels(b, layer, x, order)
            patches = replace(patches, source=x, strides=(1, 1))
        if (folded := _over_patches(b, conv, patches)) is not None:
            result = convolved(b, folded)
            rearranges = any(is_op(each, *SHUFFLES, "Concat") for each in b.ancestry(result))
            need(not rearranges, "it would be rearranged again")
            return result
    return None


def _over_patches(b: LoweringBuilder, conv: Convolution, patches: Patches) -> Convolution | None:
    windows, places = [], []
    for axis, offsets, stride in zip((HEIGHT, WIDTH), patches.offsets, patches.strides, strict=True):
        old, size, first = conv.window(axis), sizes_of(patches.source)[axis], int(offsets.min())
        if (old.before > 0 and offsets.max() >= stride) or (
            old.after > 0 and sizes_of(conv.x)[axis] * stride + first < size
        ):
            return None  # its padding would fall on real input values
        taps = np.add.outer(offsets - first, np.arange(old.kernel) * old.dilation * stride)
        gap = int(np.gcd.reduce(taps, axis=None)) or 1
        new = Window(int(taps.max()) // gap + 1, old.stride * stride, old.before * stride - first, 0, gap)
        windows.append(replace(new, after=new.overhang(size, conv.outputs(axis))))
        places.append(taps // gap)
    low, high = int(patches.channels.min()), int(patches.channels.max()) + 1
    shape = (sizes_of(conv.weight)[0], high - low, *(each.kernel for each in windows))
    if math.prod(shape) > 4 * math.prod(sizes_of(conv.weight)):
        return None
    targets = np.ravel_multi_index(
        ((patches.channels - low)[:, None, None], places[0][:, :, None], places[1][:, None, :]), shape[1:]
    ).ravel()
    filled = len(np.unique(targets))
    if filled < math.prod(shape[1:]) and not b.zeros_are_safe(dropped=True):
        return None  # the rest of its kernel would be zeros
    unique, in_place = filled == len(targets), np.array_equal(targets, np.arange(math.prod(shape[1:])))

    def spread(array: Array) -> Array:
        if in_place:
            return array
        result = np.zeros((shape[0], math.prod(shape[1:])), array.dtype)
        if unique:
            result[:, targets] = array.reshape(shape[0], -1)
        else:
            np.add.at(result.T, targets, array.reshape(shape[0], -1).T)
        return result

    x = b.cropped(patches.source, {CHANNELS: (low, high)})
    return Convolution(x, b.derived(conv.weight, spread, shape, ".conv"), conv.bias, tuple(windows))


@lowering(*(op for op in _MOVES if op != "Split"), when="cheaper", any_rank=True)
def folded_a_rearrangement_backward(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A permutation or subset of channels after a Conv is applied to its filters, through channelwise layers too."""
    result = node.outputs[0]
    if len(sizes_of(result)) != 4:
        return None

    def layers_before(source: ir.Value) -> list[ir.Node]:
        start, layers = channelwise_before(b, source)
        conv = b.sole_producer(start)
        plain = conv is not None and is_op(conv, "Conv") and attribute(conv, "group", 1) == 1
        return [conv, *layers] if conv is not None and plain and has_constant_parameters(conv) else []

    for patches in _patches(b, result, layers_before):
        if _only_channels(patches, result):
            layers = layers_before(patches.source)
            x = operand(layers[0])
            for layer in layers:
                x = on_channels(b, layer, x, patches.channels)
            return x
    return None


RULES = [folded_a_rearrangement_forward, folded_a_rearrangement_backward]
