"""Choosing the layouts: the fewest refused ops first, then the fewest elements moved, then the fewest reshapes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.dla.support import broadcasts, fits_the_buffer
from surgery.dla.targets import Dla
from surgery.graph.constants import is_constant, is_weight, live_inputs
from surgery.graph.nodes import PRODUCTS, is_op, operand
from surgery.graph.rewrite import Declined
from surgery.graph.shapes import sizes_of, static_shape
from surgery.graph.windows import windows_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH
from surgery.passes.lowering.channelwise import POINTWISE
from surgery.passes.lowering.layout.foreign import describe_for, has_a_layout
from surgery.passes.lowering.layout.layouts import NCHW, Layout, candidates
from surgery.passes.lowering.layout.ops import BROADCASTING, Op
from surgery.passes.lowering.shuffles import chain_to, is_shuffle, steps_of
from surgery.passes.lowering.strides import Shape, Step, shuffles_of

# Costs are in reshapes. Each of these outweighs any number of the one before it.
_ELEMENT, _REFUSED, _IMPOSSIBLE = 2**16, 2**64, 2**96
_MOST_SWEEPS = 8
Layouts = dict[ir.Node, Layout]


@dataclass(frozen=True)
class _Edge:
    """A tensor's way from one op to another, through shuffles. An end with no op is opaque, or the graph's own."""

    source: ir.Node | None
    made: Shape
    steps: tuple[Step, ...]
    reader: ir.Node | None
    read: Shape
    fuses: bool  # an activation after a layer with weights, which a transpose between them would keep apart


@functools.lru_cache(maxsize=2**16)
def _moving(made: Shape, before: Layout | None, steps: tuple[Step, ...], read: Shape, after: Layout | None) -> int:
    start, end = (
        shape if layout is None else layout.physical(shape) for shape, layout in ((made, before), (read, after))
    )
    batches = {shape[0] for shape, layout in ((start, before), (end, after)) if layout is not None}
    whole = [*([before.leaving(made)] if before else []), *steps, *([after.entering(read)] if after else [])]
    inner = [shuffle.within(max(batches)) for shuffle in shuffles_of(whole)]
    passes = sum(1 if each is not None and len(each.merged().factors) <= 3 else 2 for each in inner)
    reshapes = sorted(start) != sorted(end) if inner else start != end
    return _REFUSED * (len(batches) > 1 or None in inner) + _ELEMENT * passes * math.prod(made) + reshapes


def _working(op: Op, layout: Layout, dla: Dla) -> int:
    """What the op itself costs in a layout, beyond what it costs in any."""
    slots = [[axis for axis in axes if axis in op.live_axes] for axes in layout.slots]
    for axis in (*op.axes, *op.anchors):
        slot = layout.slot_of(axis)
        alone = slots[slot] == [axis] or (op.together and set(slots[slot]) <= set(op.axes))
        if not alone or slot not in op.anchors.get(axis, (CHANNELS, HEIGHT, WIDTH)):
            return _IMPOSSIBLE
    full = layout.physical(op.outputs[0])
    live = [shape for index, shape in op.inputs.items() if not is_constant(op.node.inputs[index])]
    passes = 2 * sum(layout.slot_of(axis) not in op.homes for axis in op.axes)
    shared = [slot for slot, axes in enumerate(slots) if all(axis < op.broadcasts for axis in axes)]
    if any(layout.physical(shape)[slot] not in (1, full[slot]) for shape in live for slot in shared):
        return _IMPOSSIBLE
    if is_op(op.node, *BROADCASTING):
        spread = (
            [1 if size == 1 else full[slot] for slot, size in enumerate(layout.physical(shape))]
            for shape in op.inputs.values()
        )
        passes += sum(not broadcasts(shape, full) for shape in spread)
    if is_op(op.node, "Conv", "Gemm", "MatMul") and len(op.inputs) == 1 and not _buffered(op, layout, dla):
        passes += 2
    shapes = [layout.physical(shape) for shape in (*live, *op.outputs)]
    refused = any(
        shape[0] != full[0] or shape[0] > dla.max_batch or max(shape[HEIGHT:]) > dla.max_dim for shape in shapes
    )
    passes += 4 * any(shape[CHANNELS] > dla.max_dim for shape in shapes)  # it can still go in pieces
    return _REFUSED * refused + _ELEMENT * passes * max(map(math.prod, shapes))


def _buffered(op: Op, layout: Layout, dla: Dla) -> bool:
    _, channels, _, width = layout.physical(next(iter(op.inputs.values())))
    if not is_op(op.node, "Conv"):
        return fits_the_buffer(channels, width, (channels,), 1, dla)
    rows = windows_of(op.node)[0].reach if layout.slot_of(2) == HEIGHT else 1
    return op.rank == 4 or fits_the_buffer(channels, width, sizes_of(op.node.inputs[1])[1:], rows, dla)


@dataclass
class _Problem:
    ops: Mapping[ir.Node, Op]
    dla: Dla
    batch: int
    edges: dict[ir.Node | None, list[_Edge]] = field(default_factory=lambda: defaultdict(list))

    def cost(self, nodes: Collection[ir.Node], edges: Sequence[_Edge], layouts: Mapping[ir.Node, Layout]) -> int:
        total = sum(_working(self.ops[node], layouts[node], self.dla) for node in nodes)
        for edge in edges if total < _IMPOSSIBLE else ():
            before, after = (None if end is None else layouts[end] for end in (edge.source, edge.reader))
            total += _moving(edge.made, before, edge.steps, edge.read, after) * (5 if edge.fuses else 4) // 4
        return total

    def edges_of(self, nodes: Sequence[ir.Node]) -> list[_Edge]:
        return list(dict.fromkeys(edge for node in nodes for edge in self.edges[node]))

    def total(self, layouts: Layouts) -> int:
        return self.cost(self.ops, self.edges_of(list(self.ops)), layouts)

    def solve(self, *, any_batch: bool) -> Layouts:
        """With `any_batch`, N may hold an op's first axis though that is not the model's batch."""
        layouts = {node: NCHW for node, op in self.ops.items() if len(op.anchors) == 4}
        regions = _regions([node for node in self.ops if node not in layouts], self)
        singles = [[node] for region in regions if len(region) > 1 for node in region]
        for groups in (regions, singles):  # an op may still leave its region where that costs only reshapes
            for _ in range(_MOST_SWEEPS):
                if not sum(self.improve(group, layouts, any_batch) for group in groups):
                    break
        return layouts

    def improve(self, nodes: Sequence[ir.Node], layouts: Layouts, any_batch: bool) -> bool:
        """Give these ops the one layout that is best beside the others' present ones. Returns whether any changed."""
        inside, ops = set(nodes), [self.ops[node] for node in nodes]
        edges = [
            edge
            for edge in self.edges_of(nodes)
            if all(end is None or end in inside or end in layouts for end in (edge.source, edge.reader))
        ]
        least = self.cost(nodes, edges, layouts) if inside <= layouts.keys() else math.inf
        axes, shape, best = {axis for op in ops for axis in op.live_axes}, ops[0].outputs[0], None
        first = any_batch or shape[:1] == (1,) or any(0 in op.anchors for op in ops)
        batches = [axis for axis in sorted(axes) if (first and axis == 0) or 1 < shape[axis] == self.batch]
        for layout in candidates(ops[0].rank, axes, batches):
            if least == 0:
                break
            if not set(layout.slots[0]) <= set(batches):
                continue
            if (cost := self.cost(nodes, edges, ChainMap(dict.fromkeys(nodes, layout), layouts))) < least:
                least, best = cost, layout
        layouts.update({} if best is None else dict.fromkeys(nodes, best))
        return best is not None


def choose_layouts(
    graph: ir.Graph, dla: Dla, is_free: Callable[[ir.Node], bool], pinned: Callable[[ir.Node], bool]
) -> Layouts:
    """A layout for each free node that has a rank-4 form."""
    ops: dict[ir.Node, Op] = {}
    for node in graph:
        if has_a_layout(node, dla) and is_free(node):
            with contextlib.suppress(Declined):
                ops[node] = describe_for(node, dla)
    leading = (shape[0] for shape in map(static_shape, graph.inputs) if shape)
    problem = _Problem(ops, dla, next(leading, 1))
    for edge in _edges(graph, ops, pinned):
        for end in {edge.source, edge.reader}:
            problem.edges[end].append(edge)

    layouts = problem.solve(any_batch=True)
    rebatched = any(layout.physical(ops[node].outputs[0])[0] != problem.batch for node, layout in layouts.items())
    if rebatched and problem.total(layouts) >= _REFUSED:  # neighbours with time in N cannot leave it one by one
        layouts = min(layouts, problem.solve(any_batch=False), key=problem.total)
    if all(op.is_in(NCHW) for op in ops.values()) and problem.total(dict.fromkeys(ops, NCHW)) <= problem.total(layouts):
        return {}
    return {node: layout for node, layout in layouts.items() if _working(ops[node], layout, dla) < _IMPOSSIBLE}


def _edges(graph: ir.Graph, ops: Mapping[ir.Node, Op], pinned: Callable[[ir.Node], bool]) -> Iterator[_Edge]:
    reads: list[tuple[ir.Value, ir.Node | None, Shape | None]] = [(value, None, None) for value in graph.outputs]
    for node in graph:
        if node in ops:
            reads += [(operand(node, index), node, shape) for index, shape in ops[node].inputs.items()]
        elif not is_shuffle(node) or pinned(node):
            reads += [(value, None, None) for value in live_inputs(node)]
    for value, reader, shape in reads:
        start, chain = chain_to(value, pinned)
        source = start.producer() if start.producer() in ops else None
        if (source or reader) is not None and not is_weight(start):
            made = sizes_of(start) if source is None else ops[source].outputs[start.index() or 0]
            steps = tuple(step for each in chain for step in steps_of(each))
            fuses = is_op(source, *PRODUCTS) and is_op(reader, *POINTWISE)
            yield _Edge(source, made, steps, reader, sizes_of(value) if shape is None else shape, fuses)


def _regions(nodes: Sequence[ir.Node], problem: _Problem) -> list[list[ir.Node]]:
    """The anchored ops, each alone, and then the others, joined wherever one reads another as it was made."""
    loose = {node for node in nodes if not problem.ops[node].anchors}
    regions = [[node] for node in nodes if node not in loose]
    for start in nodes:
        if start in loose:
            loose.remove(start)
            regions.append(region := [start])
            for node in region:
                for edge in problem.edges[node]:
                    for other in (edge.source, edge.reader) if not edge.steps and edge.made == edge.read else ():
                        if other is not None and other in loose:
                            loose.remove(other)
                            region.append(other)
    return regions
