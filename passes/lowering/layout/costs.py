"""The estimated time that a layout adds: to an op that runs in it, and to a tensor that moves to another layout.

A network repeats a few blocks many times. So costs are keyed by plain values, not by nodes, and each is computed once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from surgery.dla.cost import CostModel
from surgery.dla.support import broadcasts, fits_the_buffer
from surgery.dla.target import Dla
from surgery.dla.work import padded_elements
from surgery.graph.constants import is_constant
from surgery.graph.nodes import QUANTIZERS, is_op
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import windows_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH
from surgery.passes.lowering.layout.layouts import Layout
from surgery.passes.lowering.layout.ops import BROADCASTING, Op
from surgery.passes.lowering.strides import Shape, Step, shuffles_of

# Costs are whole picoseconds, so that equal times tie exactly. Each of these outweighs any number of lesser costs.
UNSUPPORTED, IMPOSSIBLE = 2**64, 2**96
_PER_SECOND = 10**12


class Prices:
    """The cost model's times in picoseconds. There is one instance for each cost model, so it is a cheap cache key."""

    def __init__(self, dla: Dla, costs: CostModel) -> None:
        self.dla, self._costs = dla, costs
        self.layer = round(_PER_SECOND * costs.target.rates.dla_layer_seconds)  # to start one
        self.elementwise = functools.lru_cache(maxsize=2**12)(self._elementwise)

    def _elementwise(self, shape: Shape) -> int:
        """Returns the time of one pass over a tensor. Only a shape of rank 4 has channels, which are padded."""
        return round(_PER_SECOND * self._costs.elementwise_seconds(shape))

    def shuffle(self, shape: Shape) -> int:
        """Returns the time of a Transpose or Softmax that writes this shape, without the time to start it."""
        return round(_PER_SECOND * self._costs.shuffle_seconds(padded_elements(shape, "fp16")))


prices_for = functools.lru_cache(maxsize=16)(Prices)


class _Facts(NamedTuple):
    live_axes: frozenset[int]
    axes: Shape
    anchors: tuple[tuple[int, Shape], ...]
    native_slots: Shape
    together: bool
    broadcasts: int
    live: tuple[Shape, ...]  # of the inputs that are computed
    spread: tuple[Shape, ...]  # of all the inputs, if the op broadcasts
    outputs: tuple[Shape, ...]
    weighted: bool  # it multiplies one input by constant weights, so it must fit the convolution buffer
    kernel: Shape | None  # for a Conv: one filter's shape
    reach: int  # for a Conv: its window's extent along the first spatial axis
    work: Literal["elementwise", "shuffle"] | None  # the rate at which it works on padding, if that counts


class OpCost:
    """The extra cost of running an op in each layout. Ops that are alike share one instance."""

    def __init__(self, facts: _Facts, prices: Prices) -> None:
        self._facts, self._prices, self._dla = facts, prices, prices.dla
        self._costs: dict[Layout, int] = {}

    def cost(self, layout: Layout) -> int:
        if (found := self._costs.get(layout)) is None:
            found = self._costs[layout] = self._compute(layout)
        return found

    def _compute(self, layout: Layout) -> int:
        op, dla, anchors = self._facts, self._dla, dict(self._facts.anchors)
        slots = [[axis for axis in axes if axis in op.live_axes] for axes in layout.slots]
        for axis in (*op.axes, *anchors):
            slot = layout.slot_of(axis)
            alone = slots[slot] == [axis] or (op.together and set(slots[slot]) <= set(op.axes))
            if not alone or slot not in anchors.get(axis, (CHANNELS, HEIGHT, WIDTH)):
                return IMPOSSIBLE
        full = layout.physical(op.outputs[0])
        transposes, passes = 2 * sum(layout.slot_of(axis) not in op.native_slots for axis in op.axes), 0
        shared = [slot for slot, axes in enumerate(slots) if all(axis < op.broadcasts for axis in axes)]
        if any(layout.physical(shape)[slot] not in (1, full[slot]) for shape in op.live for slot in shared):
            return IMPOSSIBLE
        for shape in op.spread:
            spread = [1 if size == 1 else full[slot] for slot, size in enumerate(layout.physical(shape))]
            passes += not broadcasts(spread, full)
        if op.weighted and not self._fits_the_buffer(layout):
            passes += 2
        shapes = [layout.physical(shape) for shape in (*op.live, *op.outputs)]
        unsupported = any(
            shape[0] != full[0] or shape[0] > dla.max_batch or max(shape[HEIGHT:]) > dla.max_dim for shape in shapes
        )
        transposes += 4 * any(shape[CHANNELS] > dla.max_dim for shape in shapes)  # its pieces must be stacked
        prices = self._prices
        added = transposes and transposes * (prices.layer + max(map(prices.shuffle, shapes)))
        added += passes and passes * (prices.layer + max(map(prices.elementwise, shapes)))
        return UNSUPPORTED * unsupported + added + self._padding(shapes)

    def _padding(self, shapes: Sequence[Shape]) -> int:
        """Returns the time that the op spends on the padding of its channels.

        An op that has rank 4 already counts only the padding that a layout adds. To take padding away it would need a
        Reshape on each side, whose time was never measured, and which would keep rules from folding its neighbours.
        """
        op = self._facts
        if op.work is None:
            return 0
        time, own = self._prices.shuffle if op.work == "shuffle" else self._prices.elementwise, (*op.live, *op.outputs)
        return max(max(map(time, shapes)) - max(map(time, own)), 0)

    def _fits_the_buffer(self, layout: Layout) -> bool:
        op = self._facts
        _, channels, _, width = layout.physical(op.live[0])
        if op.kernel is None:
            return fits_the_buffer(channels, width, (channels,), 1, self._dla)
        rows = op.reach if layout.slot_of(2) == HEIGHT else 1
        return len(op.outputs[0]) == 4 or fits_the_buffer(channels, width, op.kernel, rows, self._dla)


_shared_op_cost = functools.lru_cache(maxsize=2**12)(OpCost)


def op_cost(op: Op, prices: Prices) -> OpCost:
    node = op.node
    live = tuple(shape for index, shape in op.inputs.items() if not is_constant(node.inputs[index]))
    weighted = is_op(node, "Conv", "Gemm", "MatMul") and len(op.inputs) == len(live) == 1
    is_conv = weighted and is_op(node, "Conv")
    is_a_scale = is_op(node, "Add", "Sub", "Mul", "Div") and len(live) == 1  # which folds into the layer beside it
    same_padding = is_op(node, *QUANTIZERS) or any(tuple(slots) == (CHANNELS,) for slots in op.anchors.values())
    facts = _Facts(
        op.live_axes, tuple(op.axes), tuple((axis, tuple(slots)) for axis, slots in op.anchors.items()),
        tuple(op.native_slots), op.together, op.broadcasts, live,
        spread=tuple(op.inputs.values()) if is_op(node, *BROADCASTING) else (),
        outputs=tuple(op.outputs),
        weighted=weighted,
        kernel=sizes_of(node.inputs[1])[1:] if is_conv else None,
        reach=windows_of(node)[0].reach if is_conv and op.rank != 4 else 1,
        work=None if is_a_scale or same_padding else "shuffle" if is_op(node, "Softmax") else "elementwise",
    )  # fmt: skip
    return _shared_op_cost(facts, prices)


class EdgeCost:
    """The cost of passing a tensor through shuffles between two layouts. None stands for an op with no layout."""

    def __init__(self, made: Shape, steps: tuple[Step, ...], read: Shape, fuses: bool, prices: Prices) -> None:
        self._made, self._steps, self._read, self._prices = made, steps, read, prices
        self._fuses = fuses  # a weighted layer and its activation, which a shuffle between them would stop fusing
        self._costs: dict[tuple[Layout | None, Layout | None], int] = {}
        self.is_direct = not steps and made == read

    def cost(self, before: Layout | None, after: Layout | None) -> int:
        if (found := self._costs.get((before, after))) is None:
            found = self._costs[before, after] = self._compute(before, after)
        return found

    def _compute(self, before: Layout | None, after: Layout | None) -> int:
        made, read = self._made, self._read
        start, end = (made if before is None else before.physical(made)), (after.physical(read) if after else read)
        batches = {shape[0] for shape, layout in ((start, before), (end, after)) if layout is not None}
        whole = (*([before.leaving(made)] if before else []), *self._steps, *([after.entering(read)] if after else []))
        transposes, crosses_batch = _transposes(whole, max(batches))
        prices, reshapes = self._prices, sorted(start) != sorted(end) if transposes else start != end
        cost = int(reshapes)  # of two layouts that are equally fast, the one with fewer nodes wins
        unpadded = prices.shuffle((math.prod(made),))
        padding = prices.shuffle(end) - unpadded  # only the last Transpose's channels are known
        cost += transposes * (prices.layer + unpadded)
        regroups = reshapes and len(start) == len(end) == 4 and start[:HEIGHT] != end[:HEIGHT]
        if regroups:
            cost += max(prices.elementwise(start), prices.elementwise(end))
        # An op of rank 4 must not merge its axes only so that a Reshape, and not a Transpose, writes the padding.
        if transposes or (regroups and len(made) == 4 and sorted(start) != sorted(made)):
            cost += padding
        if self._fuses and cost:  # the activation becomes a layer, and the fused one had not paid for its padding
            cost += prices.layer + prices.elementwise(start)
        return UNSUPPORTED * (len(batches) > 1 or crosses_batch) + cost


edge_cost = functools.lru_cache(maxsize=2**12)(EdgeCost)


@functools.lru_cache(maxsize=2**14)
def _transposes(steps: tuple[Step, ...], batch: int) -> tuple[int, bool]:
    inner = [shuffle.within(batch) for shuffle in shuffles_of(steps)]
    return sum(1 if each is not None and len(each.merged().factors) <= 3 else 2 for each in inner), None in inner
