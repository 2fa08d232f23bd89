"""Decides which DLA subgraphs are worth a loadable when the CPU, and not the GPU, runs the rest of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.latency import edges_of
from surgery.dla.placement import Subgraph
from surgery.dla.profitability import FOR_SEGMENTS, too_many_loadables
from surgery.reasons import Code, Reason

_TOO_SMALL = Reason(Code.NOT_PROFITABLE, "its DLA subgraph does too little to be worth another loadable")


def moved_to_the_cpu(
    subgraphs: Sequence[Subgraph], costs: CostModel, max_segments: int | None, wanted: Callable[[ir.Node], bool]
) -> dict[ir.Node, Reason]:
    """Returns the nodes of the subgraphs that get no loadable. The subgraph with the most work always gets one."""
    assert costs.target.dla is not None
    main = max(subgraphs, key=lambda each: _cpu_seconds(each, costs), default=None)
    keys = ((each is main or any(map(wanted, each.nodes)), _gain(each, costs), n) for n, each in enumerate(subgraphs))
    moved, stages, most = dict[ir.Node, Reason](), list[int](), costs.target.dla.max_loadables
    for is_wanted, gain, number in sorted(keys, reverse=True):
        subgraph = subgraphs[number]
        if not is_wanted and gain <= 0:
            moved |= dict.fromkeys(subgraph.nodes, _TOO_SMALL)
        elif len(stages) == most:
            moved |= dict.fromkeys(subgraph.nodes, too_many_loadables(most))
        elif max_segments is not None and len({*stages, subgraph.stage}) > max_segments:
            moved |= dict.fromkeys(subgraph.nodes, FOR_SEGMENTS)
        else:
            stages.append(subgraph.stage)
    return moved


def _cpu_seconds(subgraph: Subgraph, costs: CostModel) -> float:
    return sum(costs.cpu_time(node).seconds for node in subgraph.nodes)


def _gain(subgraph: Subgraph, costs: CostModel) -> float:
    """Returns the time that a loadable saves if the CPU is as fast as the range of its estimate allows."""
    packing = sum(costs.packing_time(value).seconds for side in edges_of(subgraph.nodes) for value in side)
    saved = (_cpu_seconds(subgraph, costs) - packing) / costs.target.rates.cpu_error
    return saved - costs.dla_seconds(subgraph.nodes) - costs.start_seconds
