"""Rewrites a chain of shuffles (reshapes and transposes) of any rank as the fewest shuffles of rank 4."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import onnx_ir as ir

from surgery.dla.support import DLA_TYPES, unsupported_reason
from surgery.dla.traits import rejection_of
from surgery.graph.constants import is_constant
from surgery.graph.nodes import VIEWS, attribute, is_op, operand
from surgery.graph.origins import SOURCE_NODE
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.strides import Shape, Shuffle, Step, in_rank_4, shuffles_of

SHUFFLES = (*sorted(VIEWS), "Transpose", "SpaceToDepth", "DepthToSpace")


def is_shuffle(node: ir.Node | None) -> bool:
    if node is None or not is_op(node, *SHUFFLES) or is_constant(operand(node)):
        return False
    shapes = [static_shape(value) for value in (operand(node), node.outputs[0])]
    return all(shape is not None and 0 not in shape for shape in shapes)


def steps_of(node: ir.Node) -> list[Step]:
    shape = sizes_of(operand(node))
    if is_op(node, "Transpose"):
        return [Step(shape, tuple(attribute(node, "perm", range(len(shape))[::-1])))]
    if is_op(node, *VIEWS):
        return []
    (batch, channels, height, width), block = shape, attribute(node, "blocksize")
    depth_first = attribute(node, "mode", "DCR") == "DCR"
    if is_op(node, "SpaceToDepth"):
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
        return [Step((batch, channels, height // block, block, width // block, block), order)]
    if depth_first:
        return [Step((batch, block, block, channels // block**2, height, width), (0, 3, 4, 1, 5, 2))]
    return [_channels_to_space(shape, (block, block))]


def _channels_to_space(shape: Shape, blocks: Sequence[int]) -> Step:
    return Step((shape[0], shape[1] // blocks[0] // blocks[1], *blocks, *shape[2:]), (0, 1, 4, 2, 5, 3))


def depth_to_space(b: LoweringBuilder, x: ir.Value, blocks: Sequence[int]) -> ir.Value:
    step = _channels_to_space(sizes_of(x), blocks)
    batch, channels, rows, columns, height, width = step.shape
    return shuffled(b, x, [step], (batch, channels, height * rows, width * columns))


def chain_to(value: ir.Value, excluded: Callable[[ir.Node], bool]) -> tuple[ir.Value, list[ir.Node]]:
    """Returns the tensor from which shuffles alone produce this one, and those shuffles in order."""
    chain: list[ir.Node] = []
    while (node := value.producer()) is not None and is_shuffle(node) and not excluded(node):
        chain.append(node)
        value = operand(node)
    return value, chain[::-1]


def shuffled(b: LoweringBuilder, x: ir.Value, steps: Sequence[Step], shape: Shape) -> ir.Value:
    """Builds the steps and a final reshape, in rank 4 wherever they do not move the batch."""
    ends = (sizes_of(x), shape) if x.producer() else (shape, sizes_of(x))
    batches = [end[0] for end in sorted(ends, key=lambda end: len(end) != 4) if end and end[0] <= b.dla.max_batch]
    limits = [b.dla.max_dim, *[math.prod(shape)] * (not b.dla.gpu_fallback)]  # with no GPU, rank 4 outranks sizes

    def plan(shuffle: Shuffle) -> Sequence[Step] | None:
        plans = (in_rank_4(shuffle, batch, limit, (sizes_of(x), shape)) for limit in limits for batch in (*batches, 1))
        return next(filter(None, plans), None)

    shuffles = shuffles_of(steps)
    if not all(map(plan, shuffles)):  # together they have too many factors for the search
        shuffles = [shuffle for step in steps for shuffle in shuffles_of([step])]
    for shuffle in shuffles:
        for step in plan(shuffle) or [shuffle.merged().step()]:
            x = b.transposed(b.reshaped(x, step.shape), step.order)
    return b.reshaped(x, shape)


@lowering(*SHUFFLES, when="always", any_rank=True)
def shuffles_in_rank_4(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A chain of any rank, such as a channel or pixel shuffle, becomes the fewest transposes in rank 4."""
    result = node.outputs[0]
    if not result.is_graph_output() and all(is_shuffle(each) and not b.excluded(each) for each in result.consumers()):
        return None  # the chain goes on
    source, chain = chain_to(result, b.excluded)

    def price(nodes: Sequence[ir.Node]) -> tuple[int, int, float]:
        unsupported, seconds = b.price(nodes)
        if not b.dla.gpu_fallback:  # even a transpose that Orin's DLA does not support gets rank 4
            unsupported += sum(len(shape) != 4 or shape[0] > b.dla.max_batch for shape in _inner_shapes(nodes))
        return unsupported, sum(unsupported_reason(each, b.dla, b.opsets) is not None for each in nodes), seconds

    serves_an_op = any(
        not b.skipped(each) and (origin := SOURCE_NODE.get(each)) and origin.op_type not in SHUFFLES for each in chain
    )
    if any(map(b.skipped, chain)) and not serves_an_op:
        return None
    before = price(chain)
    if len(chain) == 1 and not before[0]:
        return None
    steps, shape = tuple(step for each in chain for step in steps_of(each)), sizes_of(result)
    # Most chains cannot be improved, and recur in each round and each block of a network, so prices are cached.
    cached = _prices(
        b.dla, b.costs, b.opsets[""], source.dtype, sizes_of(source), source.producer() is None, steps, shape
    )
    if cached and not cached[0] < before:
        return None
    new = shuffled(b, source, steps, shape)
    unsupported, counting_views, seconds = price(b.nodes)
    after = unsupported, counting_views, seconds * (1 + 1e-12)
    if b.dla.shuffle_beside_slice and not is_constant(source):  # else the price depends on more than the chain
        cached[:] = [after]
    return new if after < before else None


@functools.lru_cache(maxsize=2**12)
def _prices(*_: Hashable) -> list[tuple[int, int, float]]:
    """Returns the cache entry for a chain: a list that holds the price of its best rewrite, once that is known."""
    return []


def _inner_shapes(nodes: Sequence[ir.Node]) -> Iterator[Shape]:
    """Returns the shapes of a chain's tensors, except an input or output that only a reshape touches."""
    reads, makes = {operand(node) for node in nodes}, {node.outputs[0] for node in nodes}
    moved = {value for node in nodes if not is_op(node, *VIEWS) for value in (operand(node), node.outputs[0])}
    return map(sizes_of, (reads & makes) | moved)


@lowering("Reshape")
def reshape_apart_from_slices(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """For TensorRT 8, a Reshape beside a Slice or Concat becomes a Transpose, or gets a unit Scale between them."""
    x, before, after = operand(node), sizes_of(operand(node)), sizes_of(node.outputs[0])
    if before[0] != after[0] or max(*before, *after) > b.dla.max_dim or rejection_of(node, b.dla):
        return None
    for order in ((0, *rest) for rest in itertools.permutations((1, 2, 3))):
        if tuple(before[axis] for axis in order) == after and not shuffles_of([Step(before, order)]):
            return b.transposed(x, order)
    slices = ("Slice", "Split", "Concat")
    y = b.reshaped(b.scaled(x) if is_op(x.producer(), *slices) else x, after)
    return b.scaled(y) if any(is_op(consumer, *slices) for consumer in node.outputs[0].consumers()) else y


@lowering("Cast", when="always", any_rank=True)
def cast_before_a_transpose(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """An integer image is cast to float before it is transposed, so that the DLA can transpose it."""
    before = operand(node).producer()
    if before is None or not is_op(before, "Transpose") or b.excluded(before) or not operand(before).is_graph_input():
        return None
    if node.outputs[0].dtype not in DLA_TYPES or operand(before).dtype in DLA_TYPES:
        return None
    return b.Transpose(b.Cast(operand(before), **node.attributes), **before.attributes)
