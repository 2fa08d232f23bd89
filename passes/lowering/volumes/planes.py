"""Holds a volume of N x C x D x H x W in rank 4: as its planes, one for each depth, stacked along the channels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.annotations import is_constrained
from surgery.graph.constants import is_constant, live_inputs
from surgery.graph.nodes import attribute, is_op
from surgery.graph.rewrite import need
from surgery.graph.scales import propagate_scale
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, gathered, joined
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.convolution import spans
from surgery.passes.lowering.shuffles import chain_to, shuffled, steps_of
from surgery.passes.lowering.strides import Shape, Step, shuffles_of

RANK, DEPTH = 5, 2
DEPTH_FIRST = (0, 2, 1, 3, 4)  # which is its own inverse
_MAX_LAYERS = 512  # for one node


@dataclass(frozen=True)
class Planes:
    """Each piece holds some consecutive planes. Channel c of its plane d is its channel d * channels + c."""

    pieces: Sequence[ir.Value]
    channels: int

    @property
    def depths(self) -> list[range]:
        """The depths that each piece holds."""
        return spans([sizes_of(piece)[CHANNELS] // self.channels for piece in self.pieces])

    @property
    def depth(self) -> int:
        return self.depths[-1].stop

    def parts(self, b: LoweringBuilder, depths: Iterable[int]) -> list[ir.Value]:
        """Returns the planes at these depths, as the fewest slices of the pieces."""
        homes = [
            (piece, depth - held.start) for piece, held in zip(self.pieces, self.depths, strict=True) for depth in held
        ]
        runs: list[tuple[ir.Value, int, int]] = []
        for piece, place in (homes[depth] for depth in depths):
            start = runs.pop()[1] if runs and runs[-1][0] is piece and runs[-1][2] == place else place
            runs.append((piece, start, place + 1))
        return [b.cropped(x, {CHANNELS: (start * self.channels, stop * self.channels)}) for x, start, stop in runs]

    def at(self, b: LoweringBuilder, depths: Iterable[int]) -> ir.Value:
        """Returns the planes at these depths as one tensor."""
        return joined(b, self.parts(b, depths), CHANNELS)

    def each(self, work: Callable[[ir.Value], ir.Value]) -> Planes:
        """Applies work that keeps the channels apart to each piece."""
        results = {piece: work(piece) for piece in dict.fromkeys(self.pieces)}
        return Planes([results[piece] for piece in self.pieces], self.channels)

    def merged(self, b: LoweringBuilder) -> Planes:
        """Returns the same planes in the fewest pieces."""
        blocks = blocks_of(range(self.depth), most_planes(b, self.channels))
        return Planes([self.at(b, block) for block in blocks], self.channels)


def blocks_of(depths: Sequence[int], size: int) -> list[Sequence[int]]:
    return [depths[start : start + size] for start in range(0, len(depths), size)]


def runs_of(kinds: Sequence[object], most: int) -> list[Sequence[int]]:
    """Cuts the depths into runs of one kind, with at most so many in each."""
    runs = (list(run) for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__))
    return [block for run in runs for block in blocks_of(run, most)]


def most_planes(b: LoweringBuilder, channels: int) -> int:
    """Returns how many planes fit one tensor."""
    return max(b.dla.max_dim // channels, 1)


def need_few_layers(count: int) -> None:
    need(count <= _MAX_LAYERS, f"in two dimensions it would need {count} layers, and the limit is {_MAX_LAYERS}")


def planes_of(b: LoweringBuilder, x: ir.Value) -> Planes:
    """Returns a volume's planes. If the volume was put together from planes, those are used again."""
    shape = aligned(sizes_of(x), RANK)
    batch, channels, depth, height, width = shape
    source, chain = chain_to(x, functools.partial(_must_stay, b))
    steps = [*(step for node in chain for step in steps_of(node)), Step(shape, DEPTH_FIRST)]
    stacked, moves = (batch, depth * channels, height, width), shuffles_of(steps)
    if sizes_of(source) == stacked and not moves:
        return Planes(_pieces(b, source, channels), channels)
    blocks = blocks_of(range(depth), most_planes(b, channels))
    if moves and not chain and x.is_graph_input() and len(blocks) == 1:
        return Planes([_entered(b, x, shape)], channels)
    # Layout assignment cancels this Transpose, if it can give the op before it the depth first.
    parts = b.split(b.transposed(b.reshaped(x, shape), DEPTH_FIRST), 1, [len(block) for block in blocks])
    return Planes([b.reshaped(part, (batch, sizes_of(part)[1] * channels, height, width)) for part in parts], channels)


def _must_stay(b: LoweringBuilder, node: ir.Node) -> bool:
    """A node that dies passes its constraints to the replacement, and so they would spread to all later layers."""
    return b.excluded(node) or is_constrained(node)


def _pieces(b: LoweringBuilder, x: ir.Value, channels: int) -> list[ir.Value]:
    node = x.producer()
    if node is None or not is_op(node, "Concat") or attribute(node, "axis") % 4 != CHANNELS or _must_stay(b, node):
        return [x]
    parts = live_inputs(node)
    whole = not any(map(is_constant, node.inputs)) and not any(sizes_of(part)[CHANNELS] % channels for part in parts)
    return parts if whole else [x]


def _entered(b: LoweringBuilder, x: ir.Value, shape: Shape) -> ir.Value:
    """Puts a graph input's depth before its channels. Merged into one axis, those only need another order."""
    batch, channels, depth, height, width = shape
    stacked, order = (batch, depth * channels, height, width), np.arange(channels * depth).reshape(channels, depth).T
    return b.cheapest(
        lambda: gathered(b, b.reshaped(x, stacked), CHANNELS, order.ravel()),
        lambda: shuffled(b, b.reshaped(x, stacked), [Step(shape, DEPTH_FIRST)], stacked),
    )


def depth_first(b: LoweringBuilder, planes: Planes) -> ir.Value:
    """Returns the planes as one tensor of N x D x C x H x W."""
    batch, _, height, width = sizes_of(planes.pieces[0])
    return b.reshaped(joined(b, planes.pieces, CHANNELS), (batch, planes.depth, planes.channels, height, width))


def volume_of(b: LoweringBuilder, planes: Planes, old: ir.Value) -> ir.Value:
    """Puts planes together to replace a volume. These nodes die once all its consumers have taken the planes."""
    first = sizes_of(planes.pieces[0])
    need((first[0], planes.channels, planes.depth, *first[HEIGHT:]) == sizes_of(old), "runtimes disagree on its shape")
    for piece in (piece for piece in planes.pieces if piece.graph is None):
        propagate_scale(old, piece)
    return b.transposed(depth_first(b, planes), DEPTH_FIRST)
