"""The one partitioner. Lowering, placement, splitting, `check` and the report all get their DLA subgraphs here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx_ir as ir

from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.cost import CostModel
from surgery.dla.devices import io_adapters, place_nodes
from surgery.dla.grouping import group_nodes, in_running_order
from surgery.dla.macs import share_of_macs
from surgery.dla.placement import Place, Placement, Subgraph
from surgery.dla.profitability import unprofitable, why_not_worth_it
from surgery.dla.support import DLA_TYPES
from surgery.dla.target import Target
from surgery.graph.constants import live_io
from surgery.graph.nodes import is_op, label
from surgery.graph.shapes import static_shape
from surgery.reasons import Reason


class Mode(Enum):
    AS_IS = auto()  # what TensorRT would do with the model
    PROFITABLE = auto()  # the same, but the subgraphs that the cost model rejects go to the GPU
    STANDALONE = auto()  # each DLA subgraph can be built by itself, with no GPU fallback


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.AS_IS
    fp16_follows: bool = False  # a node counts as FP32 only if it has that constraint, whatever its type is now
    caveats: bool = False  # also say what speaks against each node on the DLA
    excluded: Callable[[ir.Node], bool] = lambda _: False  # nodes to leave out of every DLA subgraph
    wanted: Callable[[ir.Node], bool] = lambda _: False  # nodes whose subgraph stays on the DLA at any cost
    max_gpu_nodes: int | None = None  # the user's bound, which outranks the cost model


@dataclass(frozen=True)
class Partition:
    graph: ir.Graph
    target: Target
    adapters: Collection[ir.Node]  # the casts and reshapes that only adapt an input or output
    places: Mapping[ir.Node, Place]
    subgraphs: Sequence[Subgraph]  # those on the DLA, in an order in which they can run
    moved: Sequence[tuple[Subgraph, Reason]] = ()  # those that the policy has moved to the GPU
    overruled: bool = False  # max_gpu_nodes has kept unprofitable subgraphs on the DLA

    def in_running_order(self) -> list[Subgraph]:
        """Returns the subgraphs of both devices. The last is the GPU's, even if it has no nodes."""
        return in_running_order(list(self.places), self.subgraphs)

    def past_the_limit(self) -> list[Subgraph]:
        """Returns the subgraphs that TensorRT would give up. In the one full log of this, it kept the longest ones."""
        most = self.target.dla.max_loadables if self.target.dla else 0
        return sorted(self.subgraphs, key=lambda each: -len(each.nodes))[most:]

    def placement(self) -> Placement:
        dla, places = self.target.dla, tuple(self.places.values())
        on_dla = {node for each in self.subgraphs for node in each.nodes}
        subgraphs = group_nodes(self.graph, on_dla) if self.moved else self.subgraphs  # a move shortens some paths
        share, uncounted = share_of_macs(self.graph, on_dla)
        segments = max((each.stage for each in subgraphs), default=0)
        names = tuple(tuple(map(label, each.nodes)) for each in subgraphs)
        falls_back = dla is not None and dla.gpu_fallback and any(place.device == "gpu" for place in places)
        why = why_not_worth_it(self.graph, subgraphs, self.adapters, CostModel(self.target)) if falls_back else None
        advice = f"The cost model estimates that the DLA is not worth it, as {why}. Use --target gpu." if why else ""
        return Placement(self.target.name, places, segments, share, names, advice, uncounted)


def partition(
    model: ir.Model, target: Target, policy: Policy, places: Mapping[ir.Node, Place] | None = None
) -> Partition:
    """Predicts each node's device, and groups the DLA's nodes. It reads the nodes' constraints, and edits nothing.

    A caller that has needed `place_nodes` already may give its result as `places`.
    """
    graph, adapters = model.graph, io_adapters(model.graph)
    places = places or place_nodes(model, target, adapters, fp16_follows=policy.fp16_follows, caveats=policy.caveats)
    if policy.mode is Mode.STANDALONE:
        return Partition(graph, target, adapters, places, _standalone(graph, places, target))
    on_dla = {node for node, place in places.items() if place.device == "dla" and not policy.excluded(node)}
    found = Partition(graph, target, adapters, places, group_nodes(graph, on_dla))
    return _profitable(found, policy) if policy.mode is Mode.PROFITABLE else found


def _profitable(found: Partition, policy: Policy) -> Partition:
    graph, places, costs = found.graph, dict(found.places), CostModel(found.target)
    moved = list(unprofitable(graph, found.subgraphs, found.adapters, costs, policy.wanted))
    on_gpu, most = sum(place.device == "gpu" for place in places.values()), policy.max_gpu_nodes
    if overruled := most is not None and on_gpu <= most < on_gpu + sum(len(each.nodes) for each, _ in moved):
        moved = list(unprofitable(graph, found.subgraphs, found.adapters, costs, lambda _: True))
    for subgraph, why in moved:
        places |= {node: Place(places[node].name, node.op_type, "gpu", why, pinned=True) for node in subgraph.nodes}
    subgraphs = [each for each in found.subgraphs if places[each.nodes[0]].device == "dla"]
    return replace(found, places=places, subgraphs=subgraphs, moved=moved, overruled=overruled)


def _standalone(graph: ir.Graph, places: Mapping[ir.Node, Place], target: Target) -> list[Subgraph]:
    """A subgraph includes the rank-4 casts and reshapes at the model's edge, but no Gemm, whose inputs have rank 2."""
    max_dim = target.dla.max_dim if target.dla else 0

    def fits(node: ir.Node) -> bool:
        live = live_io(node)
        shapes = [static_shape(value) or () for value in live]
        in_rank_4 = all(len(shape) == 4 and shape[0] == shapes[0][0] and max(shape) <= max_dim for shape in shapes)
        return in_rank_4 and all(value.dtype in DLA_TYPES for value in live) and not is_wrapped_in_shuffles(node)

    computing = {node for node, place in places.items() if place.device in ("dla", "unknown") and fits(node)}
    adapters = {n for n, place in places.items() if place.device == "io" and fits(n) and not is_op(n, "Identity")}
    idle = [each for each in group_nodes(graph, computing | adapters) if computing.isdisjoint(each.nodes)]
    return group_nodes(graph, (computing | adapters) - {node for each in idle for node in each.nodes})
