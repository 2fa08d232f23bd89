"""Grouping the nodes on the DLA into loadables, and choosing the loadables that are worth having."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.dla import cost
from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.target import Dla
from surgery.graph.constants import is_weight, live_reads
from surgery.graph.nodes import VIEWS, is_op

_NOTABLE_SHARE = 0.01  # of the model's multiply-adds. Such an island stays, or no small model would use the DLA
_MAJOR_SHARE = 0.1  # the same, where attention cuts the model up
_FEW_ISLANDS = 2  # one before a single attention layer and one after it


@dataclass(frozen=True)
class DlaSubgraph:
    """Connected nodes that the DLA can run with no wait for the GPU: one predicted loadable."""

    nodes: tuple[ir.Node, ...]
    stage: int  # from 1. It reads only from islands of earlier stages

    @property
    def multiply_adds(self) -> int:
        return sum(map(cost.multiply_adds, self.nodes))


def group_nodes(graph: ir.Graph, on_dla: Collection[ir.Node]) -> list[DlaSubgraph]:
    """The islands, in an order in which they can run."""
    stages: dict[ir.Node | None, int] = {}  # the DLA stretches on the longest path to a node, itself included
    for node in graph:
        sources = [value.producer() for value in live_reads(node)]
        entered = (stages.get(each, 0) + (node in on_dla and not _joined(each, node, on_dla)) for each in sources)
        stages[node] = max(entered, default=int(node in on_dla))
    # A branch that is ready early, but that only a later stretch reads, can wait and be part of it.
    for island in reversed(_connected(graph, on_dla, stages)):
        exits = [(node, reader) for node in island.nodes for value in node.outputs for reader in value.consumers()]
        exits = [(node, reader) for node, reader in exits if stages.get(reader) != island.stage or reader not in on_dla]
        if exits and all(reader in stages and _joined(node, reader, on_dla) for node, reader in exits):
            stages |= dict.fromkeys(island.nodes, min(stages[reader] for _, reader in exits))
    return _connected(graph, on_dla, stages)


def _joined(source: ir.Node | None, reader: ir.Node, on_dla: Collection[ir.Node]) -> bool:
    if source not in on_dla or reader not in on_dla or is_wrapped_in_shuffles(source):
        return False
    return not is_wrapped_in_shuffles(reader) or is_op(source, *VIEWS)  # that view cancels TensorRT's own


def _connected(graph: ir.Graph, on_dla: Collection[ir.Node], stages: dict[ir.Node | None, int]) -> list[DlaSubgraph]:
    order = {node: index for index, node in enumerate(graph) if node in on_dla}
    unseen, islands = set(order), []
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
            islands.append(DlaSubgraph(tuple(sorted(group, key=order.__getitem__)), stages[start]))
    return sorted(islands, key=lambda island: island.stage)


def unwanted(
    graph: ir.Graph,
    islands: list[DlaSubgraph],
    adapters: Collection[ir.Node],
    dla: Dla,
    wanted: Callable[[ir.Node], bool],
) -> Iterator[tuple[DlaSubgraph, str]]:
    """The islands that are better on the GPU, each with the reason. One with a `wanted` node is the last to go."""
    if not dla.gpu_fallback:
        return
    total, worthy = sum(map(cost.multiply_adds, graph)), []
    shredded = any(map(is_attention, graph)) and sum(island.multiply_adds > 0 for island in islands) > _FEW_ISLANDS
    for island in islands:
        crossing = _crossing(island, adapters)
        # With no multiply-adds to go by, only an island that has the GPU on both sides is small.
        small = (bool(crossing) and island.multiply_adds < _NOTABLE_SHARE * total) if total else len(crossing) == 2
        trip, free = _round_trip(crossing), not any(map(wanted, island.nodes))
        if free and small and island.multiply_adds / cost.MULTIPLY_ADDS_PER_SECOND < trip:
            yield island, "its island of DLA layers has too little work to be worth a round trip"
        elif free and shredded and island.multiply_adds < _MAJOR_SHARE * total and _gpu_seconds([island]) < trip:
            yield island, "attention cuts the model up, and its island would save the GPU less than a round trip"
        else:
            worthy.append(island)
    worthy.sort(key=lambda island: (not any(map(wanted, island.nodes)), -island.multiply_adds))
    for island in worthy[dla.max_loadables :]:
        yield island, f"a DLA core holds {dla.max_loadables} loadables, and others have more work than its own"


def is_attention(node: ir.Node) -> bool:
    """Whether it multiplies one computed matrix by another."""
    return is_op(node, "Attention") or (is_op(node, "MatMul", "Einsum") and not any(map(is_weight, node.inputs)))


def _gpu_seconds(islands: Iterable[DlaSubgraph]) -> float:
    return sum(island.multiply_adds for island in islands) / cost.GPU_MULTIPLY_ADDS_PER_SECOND


def _round_trip(crossing: Mapping[str, set[ir.Value]]) -> float:
    return cost.round_trip(value for side in crossing.values() for value in side)


def why_not_worth_it(graph: ir.Graph, islands: Sequence[DlaSubgraph], adapters: Collection[ir.Node]) -> str | None:
    """Why the whole model would be better on the GPU, if it would. Any use of the DLA takes one round trip."""
    total = sum(map(cost.multiply_adds, graph))
    share = sum(island.multiply_adds for island in islands) / total if total else 1
    if share < _MAJOR_SHARE:
        return f"{f'under {_MAJOR_SHARE:.0%}' if share else 'none'} of its multiply-adds would run there"
    trips = sorted(_round_trip(_crossing(island, adapters)) for island in islands)
    if total and sum(trips[:-1]) > _gpu_seconds(islands):
        return f"the round trips of its {len(islands)} loadables would take longer than the GPU needs for their work"
    return None


def _crossing(island: DlaSubgraph, adapters: Collection[ir.Node]) -> dict[str, set[ir.Value]]:
    """The tensors that the island exchanges with other nodes, by direction."""
    inside, crossing = {*island.nodes}, defaultdict(set)
    for node in island.nodes:
        for value in live_reads(node):
            if (source := value.producer()) is not None and source not in inside and source not in adapters:
                crossing["in"].add(value)
        for value in node.outputs:
            if any(reader not in inside and reader not in adapters for reader in value.consumers()):
                crossing["out"].add(value)
    return crossing


def past_the_limit(islands: list[DlaSubgraph], dla: Dla) -> list[DlaSubgraph]:
    """Those that TensorRT itself would give up. In the one full log of this, it kept those with the most layers."""
    return sorted(islands, key=lambda island: -len(island.nodes))[dla.max_loadables :]
