"""Chooses the layouts with the fewest unsupported ops, then the least estimated time, then the fewest reshapes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.target import Dla
from surgery.graph.constants import is_weight, live_inputs
from surgery.graph.nodes import PRODUCTS, is_op, operand
from surgery.graph.rewrite import MatchFailure
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.channelwise import POINTWISE
from surgery.passes.lowering.layout.costs import (
    IMPOSSIBLE,
    UNSUPPORTED,
    EdgeCost,
    OpCost,
    Prices,
    edge_cost,
    op_cost,
    prices_for,
)
from surgery.passes.lowering.layout.layouts import NCHW, Layout, candidates
from surgery.passes.lowering.layout.ops import Op
from surgery.passes.lowering.layout.unsupported_ops import describe_for, has_a_layout
from surgery.passes.lowering.shuffles import chain_to, is_shuffle, steps_of
from surgery.passes.lowering.strides import Shape

_MAX_SWEEPS = 8
Layouts = dict[ir.Node, Layout]
_Endpoint: TypeAlias = Layout | Literal["own"] | None  # "own" is the layout that is being chosen


@dataclass(frozen=True)
class _Edge:
    """A tensor's path from one op to another. None stands for an op with no layout, or a graph input or output."""

    source: ir.Node | None
    path: EdgeCost
    consumer: ir.Node | None


@dataclass(frozen=True)
class _Group:
    """The costs of ops that share a layout and of their edges, with counts. It is a cache key, so has no nodes."""

    op_costs: frozenset[tuple[OpCost, int]]
    paths: frozenset[tuple[tuple[_Endpoint, EdgeCost, _Endpoint], int]]

    def cost(self, own: Layout, bound: float = math.inf) -> int:
        """Returns the group's cost in a layout. It stops adding once the total reaches the bound."""
        total = sum(each.cost(own) * times for each, times in self.op_costs)
        for (before, path, after), times in self.paths if total < IMPOSSIBLE else ():
            if total >= bound:
                break
            total += path.cost(own if before == "own" else before, own if after == "own" else after) * times
        return total


@functools.lru_cache(maxsize=2**12)
def _best(group: _Group, rank: int, axes: frozenset[int], batches: tuple[int, ...]) -> tuple[float, Layout | None]:
    least, best = math.inf, None
    for layout in candidates(rank, axes, batches):
        if set(layout.slots[0]) <= set(batches) and (cost := group.cost(layout, least)) < least:
            least, best = cost, layout
        if least == 0:
            break
    return least, best


@dataclass
class _Problem:
    ops: Mapping[ir.Node, Op]
    op_costs: Mapping[ir.Node, OpCost]
    batch: int
    edges: dict[ir.Node | None, list[_Edge]] = field(default_factory=lambda: defaultdict(list))

    def cost(self, nodes: Sequence[ir.Node], edges: Sequence[_Edge], layouts: Layouts) -> int:
        total = sum(self.op_costs[node].cost(layouts[node]) for node in nodes)
        for edge in edges if total < IMPOSSIBLE else ():
            total += edge.path.cost(*(None if end is None else layouts[end] for end in (edge.source, edge.consumer)))
        return total

    def edges_of(self, nodes: Sequence[ir.Node]) -> list[_Edge]:
        return list(dict.fromkeys(edge for node in nodes for edge in self.edges[node]))

    def total(self, layouts: Layouts) -> int:
        return self.cost(nodes := list(self.ops), self.edges_of(nodes), layouts)

    def solve(self, *, any_batch: bool, in_order: bool = False) -> Layouts:
        """Returns a layout for each op. With `any_batch`, N may hold a first axis that is not the model's batch."""
        layouts = {node: NCHW for node, op in self.ops.items() if len(op.anchors) == op.rank == 4}
        regions = _regions([node for node in self.ops if node not in layouts], self)
        if in_order:  # each region then starts from the layout of those before it
            position = {node: index for index, node in enumerate(self.ops)}
            regions.sort(key=lambda region: position[region[0]])
        singles = [[node] for region in regions if len(region) > 1 for node in region]
        for groups in (regions, singles):  # an op may still leave its region where that costs only reshapes
            for _ in range(_MAX_SWEEPS):
                if not sum(self.improve(group, layouts, any_batch) for group in groups):
                    break
        return layouts

    def improve(self, nodes: Sequence[ir.Node], layouts: Layouts, any_batch: bool) -> bool:
        """Gives these ops the best common layout, given their neighbours' layouts. Returns whether any changed."""
        inside, ops = set(nodes), [self.ops[node] for node in nodes]
        edges = [
            edge
            for edge in self.edges_of(nodes)
            if all(end is None or end in inside or end in layouts for end in (edge.source, edge.consumer))
        ]
        present = self.cost(nodes, edges, layouts) if all(node in layouts for node in nodes) else math.inf
        if present == 0:
            return False

        def layout_at(node: ir.Node | None) -> _Endpoint:
            return None if node is None else "own" if node in inside else layouts[node]

        paths = Counter((layout_at(edge.source), edge.path, layout_at(edge.consumer)) for edge in edges)
        group = _Group(frozenset(Counter(self.op_costs[node] for node in nodes).items()), frozenset(paths.items()))
        axes, shape = frozenset(axis for op in ops for axis in op.live_axes), ops[0].outputs[0]
        first = any_batch or shape[:1] == (1,) or any(0 in op.anchors for op in ops)
        batches = tuple(axis for axis in sorted(axes) if (first and axis == 0) or 1 < shape[axis] == self.batch)
        least, best = _best(group, ops[0].rank, axes, batches)
        if best is None or least >= present:
            return False
        layouts.update(dict.fromkeys(nodes, best))
        return True


def choose_layouts(
    graph: ir.Graph, dla: Dla, costs: CostModel, is_free: Callable[[ir.Node], bool], excluded: Callable[[ir.Node], bool]
) -> Layouts:
    """Returns a layout for each free node that can be rebuilt in rank 4."""
    ops: dict[ir.Node, Op] = {}
    for node in graph:
        if has_a_layout(node, dla) and is_free(node):
            with contextlib.suppress(MatchFailure):
                ops[node] = describe_for(node, dla)
    leading = (shape[0] for shape in map(static_shape, graph.inputs) if shape)
    prices = prices_for(dla, costs)
    problem = _Problem(ops, {node: op_cost(op, prices) for node, op in ops.items()}, next(leading, 1))
    for edge in _edges(graph, ops, excluded, prices):
        for end in {edge.source, edge.consumer}:
            problem.edges[end].append(edge)

    layouts = problem.solve(any_batch=True)
    if 0 < problem.total(layouts) < UNSUPPORTED:  # the ops of an MLP cannot drop the reshapes around it one at a time
        layouts = min(layouts, problem.solve(any_batch=True, in_order=True), key=problem.total)
    rebatched = any(layout.physical(ops[node].outputs[0])[0] != problem.batch for node, layout in layouts.items())
    if rebatched and problem.total(layouts) >= UNSUPPORTED:  # ops with time in N cannot change that one at a time
        layouts = min(layouts, problem.solve(any_batch=False), key=problem.total)
    if all(op.is_in(NCHW) for op in ops.values()):
        # A real batch leaves N only for the sake of support, and not of time, because that may take a GPU Reshape.
        unit = UNSUPPORTED if rebatched and problem.batch > 1 else 1
        if problem.total(dict.fromkeys(ops, NCHW)) // unit <= problem.total(layouts) // unit:
            return {}
    return {node: layout for node, layout in layouts.items() if problem.op_costs[node].cost(layout) < IMPOSSIBLE}


def _edges(
    graph: ir.Graph, ops: Mapping[ir.Node, Op], excluded: Callable[[ir.Node], bool], prices: Prices
) -> Iterator[_Edge]:
    uses: list[tuple[ir.Value, ir.Node | None, Shape | None]] = [(value, None, None) for value in graph.outputs]
    for node in graph:
        if node in ops:
            uses += [(operand(node, index), node, shape) for index, shape in ops[node].inputs.items()]
        elif not is_shuffle(node) or excluded(node):
            uses += [(value, None, None) for value in live_inputs(node)]
    for value, consumer, shape in uses:
        start, chain = chain_to(value, excluded)
        source = start.producer() if start.producer() in ops else None
        if (source or consumer) is not None and not is_weight(start):
            produced = sizes_of(start) if source is None else ops[source].outputs[start.index() or 0]
            steps = tuple(step for each in chain for step in steps_of(each))
            fuses = is_op(source, *PRODUCTS) and is_op(consumer, *POINTWISE)
            read = sizes_of(value) if shape is None else shape
            yield _Edge(source, edge_cost(produced, steps, read, fuses, prices), consumer)


def _regions(nodes: Sequence[ir.Node], problem: _Problem) -> list[list[ir.Node]]:
    """Groups the ops: each anchored op alone, then the others, joined wherever no shuffle lies between them."""
    unanchored = {node for node in nodes if not problem.ops[node].anchors}
    regions = [[node] for node in nodes if node not in unanchored]
    for start in nodes:
        if start in unanchored:
            unanchored.remove(start)
            regions.append(region := [start])
            for node in region:
                for edge in problem.edges[node]:
                    for other in (edge.source, edge.consumer) if edge.path.is_direct else ():
                        if other is not None and other in unanchored:
                            unanchored.remove(other)
                            region.append(other)
    return regions
