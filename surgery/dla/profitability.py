"""Asks the cost model which DLA subgraphs are better on the GPU, and whether a model is worth the DLA at all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain

import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.macs import total_macs
from surgery.dla.placement import Subgraph
from surgery.graph.constants import is_weight, live_reads
from surgery.graph.nodes import is_op
from surgery.graph.shapes import static_shape
from surgery.reasons import Code, Reason

_NOTABLE_SHARE = 0.01  # of the model's MACs. A subgraph this large stays, or no small model would use the DLA
_MAJOR_SHARE = 0.1  # the same threshold, for a model that attention splits into many subgraphs
_FEW_SUBGRAPHS = 2  # one before a single attention layer and one after it
_SMALL = Reason(Code.NOT_PROFITABLE, "its DLA subgraph has too little work to be worth a round trip")
_CUT_UP = Reason(Code.NOT_PROFITABLE, "attention splits the model, and its DLA subgraph saves less than a round trip")


def unprofitable(
    graph: ir.Graph,
    subgraphs: Sequence[Subgraph],
    adapters: Collection[ir.Node],
    costs: CostModel,
    wanted: Callable[[ir.Node], bool],
) -> Iterator[tuple[Subgraph, Reason]]:
    """Yields the DLA subgraphs that are better on the GPU. One with a `wanted` node is the last to be moved."""
    if (dla := costs.target.dla) is None or not dla.gpu_fallback:
        return
    total, macs, worthy = total_macs(graph), {each: total_macs(each.nodes) for each in subgraphs}, []
    cut_up = any(map(is_attention, graph)) and sum(map(bool, macs.values())) > _FEW_SUBGRAPHS
    for each in subgraphs:
        crossing = _crossing(each, adapters)
        # With no MACs to go by, only a subgraph that has the GPU on both sides is small.
        small = (bool(crossing) and macs[each] < _NOTABLE_SHARE * total) if total else len(crossing) == 2
        trip, free = costs.round_trip_seconds(chain(*crossing)), not any(map(wanted, each.nodes))
        if free and small and costs.dla_seconds(each.nodes) < trip:
            yield each, _SMALL
        elif free and cut_up and macs[each] < _MAJOR_SHARE * total and costs.gpu_seconds(each.nodes) < trip:
            yield each, _CUT_UP
        else:
            worthy.append(each)
    worthy.sort(key=lambda each: (not any(map(wanted, each.nodes)), -macs[each]))
    full = f"a DLA core holds {dla.max_loadables} loadables, and other DLA subgraphs have more work than this node's"
    yield from ((each, Reason(Code.TOO_MANY_LOADABLES, full)) for each in worthy[dla.max_loadables :])


def is_attention(node: ir.Node) -> bool:
    """Whether the node is an Attention op, or multiplies one computed matrix by another."""
    return is_op(node, "Attention") or (is_op(node, "MatMul", "Einsum") and not any(map(is_weight, node.inputs)))


def why_not_worth_it(
    graph: ir.Graph, subgraphs: Sequence[Subgraph], adapters: Collection[ir.Node], costs: CostModel
) -> str | None:
    """Says why the whole model would be better on the GPU, if it would. Any use of the DLA takes one round trip."""
    if any(static_shape(value) is None for value in graph.inputs):
        return None  # the cost model can judge the model only once its shapes are pinned
    total, on_dla = total_macs(graph), [node for each in subgraphs for node in each.nodes]
    share = total_macs(on_dla) / total if total else 1
    if share < _MAJOR_SHARE:
        return f"{f'under {_MAJOR_SHARE:.0%}' if share else 'none'} of its MACs would run there"
    trips = sorted(costs.round_trip_seconds(chain(*_crossing(each, adapters))) for each in subgraphs)
    if total and sum(trips[:-1]) > costs.gpu_seconds(on_dla):
        return f"the round trips of its {len(subgraphs)} DLA subgraphs would take longer than their work on the GPU"
    return None


def _crossing(subgraph: Subgraph, adapters: Collection[ir.Node]) -> list[set[ir.Value]]:
    """Returns the tensors that a subgraph exchanges with other nodes: one set for each direction that has any."""
    inside, crossing = {*subgraph.nodes}, defaultdict(set)
    for node in subgraph.nodes:
        for value in live_reads(node):
            if (source := value.producer()) is not None and source not in inside and source not in adapters:
                crossing["in"].add(value)
        for value in node.outputs:
            if any(each not in inside and each not in adapters for each in value.consumers()):
                crossing["out"].add(value)
    return list(crossing.values())
