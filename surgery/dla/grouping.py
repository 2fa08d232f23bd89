"""Groups the nodes of each device into subgraphs. Only the partitioner imports this module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx_ir as ir

from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.objective import Fallback
from surgery.dla.placement import Subgraph
from surgery.graph.constants import live_reads
from surgery.graph.nodes import VIEWS, is_op


def group_nodes(graph: ir.Graph, on_dla: Collection[ir.Node]) -> list[Subgraph]:
    """Returns the DLA subgraphs, in an order in which they can run."""
    stages: dict[ir.Node | None, int] = {}  # the number of DLA subgraphs on the longest path to a node, itself included
    for node in graph:
        sources = [value.producer() for value in live_reads(node)]
        entered = (stages.get(each, 0) + (node in on_dla and not _joined(each, node, on_dla)) for each in sources)
        stages[node] = max(entered, default=int(node in on_dla))
    # A branch that is ready early, but that only a later subgraph consumes, can wait and be part of it.
    for subgraph in reversed(_connected(graph, on_dla, stages)):
        edges = [(node, other) for node in subgraph.nodes for value in node.outputs for other in value.consumers()]
        exits = [(node, other) for node, other in edges if stages.get(other) != subgraph.stage or other not in on_dla]
        if exits and all(consumer in stages and _joined(node, consumer, on_dla) for node, consumer in exits):
            stages |= dict.fromkeys(subgraph.nodes, min(stages[consumer] for _, consumer in exits))
    return _connected(graph, on_dla, stages)


def _joined(source: ir.Node | None, consumer: ir.Node, on_dla: Collection[ir.Node]) -> bool:
    if source not in on_dla or consumer not in on_dla or is_wrapped_in_shuffles(source):
        return False
    # A reshape before the consumer cancels the shuffle layer that TensorRT would add.
    return not is_wrapped_in_shuffles(consumer) or is_op(source, *VIEWS)


def _connected(graph: ir.Graph, on_dla: Collection[ir.Node], stages: dict[ir.Node | None, int]) -> list[Subgraph]:
    order = {node: index for index, node in enumerate(graph) if node in on_dla}
    unseen, subgraphs = set(order), []
    for start in order:
        if start in unseen:
            unseen.remove(start)
            group, visited = [start], set[ir.Value]()
            for node in group:
                for value in {*live_reads(node), *node.outputs} - visited:
                    visited.add(value)
                    for other in (value.producer(), *value.consumers()):
                        if other is not None and other in unseen and stages[other] == stages[start]:
                            unseen.remove(other)
                            group.append(other)
            subgraphs.append(Subgraph("dla", tuple(sorted(group, key=order.__getitem__)), stages[start]))
    return sorted(subgraphs, key=lambda subgraph: subgraph.stage)


def in_running_order(nodes: Sequence[ir.Node], on_dla: Sequence[Subgraph], fallback: Fallback) -> list[Subgraph]:
    """Returns the DLA subgraphs, and after each stage of them one of the other device, which may be empty.

    A node that is not on the DLA runs as late as it can, which gives the fewest subgraphs with work.
    """
    consumers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        for value in live_reads(node):
            consumers[value].append(node)
    last = max((each.stage for each in on_dla), default=0)
    latest = {node: each.stage - 1 for each in on_dla for node in each.nodes}
    waiting: list[list[ir.Node]] = [[] for _ in range(last + 1)]
    for node in reversed([node for node in nodes if node not in latest]):
        latest[node] = min((latest[each] for value in node.outputs for each in consumers[value]), default=last)
        waiting[latest[node]].append(node)
    others = [Subgraph(fallback, tuple(reversed(group)), stage) for stage, group in enumerate(waiting)]
    return sorted([*on_dla, *others], key=lambda each: each.stage)
