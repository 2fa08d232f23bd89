"""Recognizes a Concat that joins flattened feature maps along an axis of anchors, and builds such a Concat."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, is_constant
from surgery.graph.nodes import VIEWS, attribute, is_op, operand
from surgery.graph.rewrite import MatchFailure, need
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.builder import LoweringBuilder, NodeTest
from surgery.passes.lowering.heads.features import FeatureMap, as_a_map
from surgery.passes.lowering.shuffles import chain_to, steps_of


@dataclass(frozen=True)
class Grid:
    """The anchors of one scale."""

    positions: int  # its height times its width
    anchors: int  # at each position
    interleaved: bool  # the anchors of one position are next to each other. Otherwise each anchor has a whole map

    def unfolded(self, array: Array, axis: int) -> Array:
        """Divides an array's axis of anchors in two. The anchors of a position stay, and the positions go last."""
        pair = (self.positions, self.anchors) if self.interleaved else (self.anchors, self.positions)
        both = array.reshape(*array.shape[:axis], *pair, *array.shape[axis + 1 :])
        return np.moveaxis(both, axis + (not self.interleaved), -1)


@dataclass(frozen=True)
class Joined:
    """A tensor that holds the anchors of several scales along one axis."""

    axis: int
    grids: tuple[Grid, ...]
    # For each scale, an array of features in the tensor's shape, but with a batch of 1 and the anchors of one position.
    scales: Sequence[Array]

    def has_the_anchors_of(self, other: Joined) -> bool:
        return (self.axis, self.grids, self.scales[0].ndim) == (other.axis, other.grids, other.scales[0].ndim)

    def constant_by_scale(self, array: Array) -> Iterator[Array]:
        """Yields a constant operand's part for each scale. Its new last axis has one number, or one a position."""
        array = array.reshape(aligned(array.shape, self.scales[0].ndim)).astype(np.float64)
        need((array == array[:1]).all() and np.isfinite(array).all(), "its constant varies along the batch")
        ends = np.cumsum([grid.positions * grid.anchors for grid in self.grids])
        for grid, part in zip(self.grids, np.split(array[:1], ends[:-1], self.axis), strict=True):
            numbers = grid.unfolded(part, self.axis) if array.shape[self.axis] > 1 else array[:1, ..., np.newaxis]
            yield numbers[..., :1] if (numbers == numbers[..., :1]).all() else numbers


def joined_maps(concat: ir.Node, is_fixed: NodeTest, taken: Container[ir.Value]) -> Joined:
    """Returns the Concat's result by scale. The maps that it joins must not be among `taken`."""
    axis, grids, scales = attribute(concat, "axis") % len(sizes_of(concat.outputs[0])), [], []
    need(axis > 0 and len(concat.inputs) > 1, "it joins no scales")
    for piece in (operand(concat, index) for index in range(len(concat.inputs))):
        source, chain = chain_to(piece, is_fixed)
        is_a_map = len(sizes_of(source)) == 4 and not is_constant(source) and source not in taken
        is_flattened = any(is_op(node, *VIEWS) for node in chain) and sizes_of(source)[:1] == sizes_of(piece)[:1]
        need(is_a_map and is_flattened, "it joins no flattened feature maps")
        grid, channels = _traced(source, chain, axis)
        grids.append(grid)
        scales.append(FeatureMap(lambda _, source=source: source).features(channels))  # type: ignore[misc]
    return Joined(axis, tuple(grids), scales)


def _traced(source: ir.Value, chain: Sequence[ir.Node], axis: int) -> tuple[Grid, Array]:
    """Follows each element of a map through the shuffles. Returns its grid, and the channel behind each feature."""
    (batch, channels, height, width), shape = sizes_of(source), sizes_of(chain[-1].outputs[0])
    positions = height * width
    need(shape[axis] % positions == 0, "its axis does not hold whole feature maps")
    places: Array = np.arange(math.prod(shape), dtype=np.min_scalar_type(math.prod(shape)))
    starts = places[:: channels * positions].reshape(batch, *[1] * len(shape))
    for step in (step for node in chain for step in steps_of(node)):
        places = places.reshape(step.shape).transpose(step.order)
    for interleaved in (False, True):
        grid = Grid(positions, shape[axis] // positions, interleaved)
        unfolded = grid.unfolded(places.reshape(shape), axis)
        first = unfolded[:1, ..., :1]
        if (
            not (first % positions).any()
            and (unfolded == starts + first + np.arange(positions, dtype=first.dtype)).all()
        ):
            return grid, first[..., 0] // positions
    raise MatchFailure("its axis does not hold whole feature maps")


def join(b: LoweringBuilder, tensor: Joined, shape: Sequence[int]) -> ir.Value:
    """Builds a feature map for each scale, flattens those, and joins them into a tensor of this shape."""
    axis, pieces = tensor.axis, []
    for grid, features in zip(tensor.grids, tensor.scales, strict=True):
        x, order = as_a_map(b, features), list(range(len(shape)))
        order.insert(axis + (not grid.interleaved), len(shape))
        unfolded = shape[0], *features.shape[1:], grid.positions
        if (moved := [each for each in order if unfolded[each] > 1]) != sorted(moved):
            x = b.transposed(b.reshaped(x, unfolded), order)
        pieces.append(b.reshaped(x, (*shape[:axis], grid.positions * grid.anchors, *shape[axis + 1 :])))
    return b.Concat(*pieces, axis=axis)
