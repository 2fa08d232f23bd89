"""The one partitioner. Lowering, placement, splitting, `check` and the report all get their DLA subgraphs here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.cpu import moved_to_the_cpu
from surgery.dla.devices import io_adapters, place_nodes
from surgery.dla.grouping import group_nodes, in_running_order
from surgery.dla.latency import Estimate, estimate
from surgery.dla.macs import share_of_macs
from surgery.dla.objective import Fallback, Objective
from surgery.dla.placement import Place, Placement, Subgraph
from surgery.dla.profitability import Chooser
from surgery.dla.support import DLA_TYPES
from surgery.dla.target import Target
from surgery.dla.traits import is_accepted
from surgery.dla.units import Replaced
from surgery.graph.constants import fed_values, live_io
from surgery.graph.nodes import is_op, label
from surgery.graph.pixels import PACKS
from surgery.graph.shapes import static_shape
from surgery.reasons import Code, Reason

_NEEDS_SHUFFLES = Reason(Code.UNSUPPORTED, "TensorRT would reshape its tensors on the GPU", "observed")


class Mode(Enum):
    AS_IS = auto()  # what TensorRT would do with the model
    PROFITABLE = auto()  # the same, but the nodes that the objective prefers off the DLA leave it
    STANDALONE = auto()  # each DLA subgraph can be built by itself, with no GPU fallback


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.AS_IS
    fp16_follows: bool = False  # a node counts as FP32 only if it has that constraint, whatever its type is now
    caveats: bool = False  # also say what speaks against each node on the DLA
    excluded: Callable[[ir.Node], bool] = lambda _: False  # nodes to leave out of every DLA subgraph
    objective: Objective = field(default_factory=Objective)  # in every mode, its goal names the fallback device
    # These three are for PROFITABLE.
    costs: CostModel | None = None  # by default, those of an FP16 build for the target
    wanted: Callable[[ir.Node], bool] = lambda _: False  # nodes that stay on the DLA at any cost
    replaced: Replaced = lambda _: ()


@dataclass(frozen=True)
class Partition:
    graph: ir.Graph
    target: Target
    places: Mapping[ir.Node, Place]
    subgraphs: Sequence[Subgraph]  # those on the DLA, in an order in which they can run
    moved: Mapping[ir.Node, Reason] = field(default_factory=dict)  # the nodes that the policy has moved off the DLA
    overruled: bool = False  # a bound of the user's has kept unprofitable nodes on the DLA
    fallback: Fallback = "gpu"

    @property
    def segments(self) -> int:
        return max((each.stage for each in self.subgraphs), default=0)

    def in_running_order(self) -> list[Subgraph]:
        """Returns the subgraphs of both devices. The last is not the DLA's, and may have no nodes."""
        return in_running_order(list(self.places), self.subgraphs, self.fallback)

    def past_the_limit(self) -> list[Subgraph]:
        """Returns the subgraphs that TensorRT would give up. In the one full log of this, it kept the longest ones."""
        most = self.target.dla.max_loadables if self.target.dla else 0
        return sorted(self.subgraphs, key=lambda each: -len(each.nodes))[most:]

    def placement(self) -> Placement:
        counted = (node for node in self.graph if not PACKS.get(node))
        share, uncounted = share_of_macs(counted, {node for each in self.subgraphs for node in each.nodes})
        names = tuple(tuple(map(label, each.nodes)) for each in self.subgraphs)
        return Placement(self.target.name, tuple(self.places.values()), self.segments, share, names, uncounted)

    def estimate(self, costs: CostModel) -> Estimate:
        """Estimates the engine that TensorRT would build. A node whose device is unknown counts as the DLA's."""
        lost = {node for each in self.past_the_limit() for node in each.nodes} if costs.reformats else set()
        on_dla = {node for node in self._computing if self.places[node].device in ("dla", "unknown")} - lost
        is_as_predicted = len(on_dla) == sum(len(each.nodes) for each in self.subgraphs) and not lost
        subgraphs = self.subgraphs if is_as_predicted else group_nodes(self.graph, on_dla)
        return estimate(in_running_order(self._computing, subgraphs, self.fallback), costs)

    def estimate_on_the_gpu(self, costs: CostModel) -> Estimate:
        return estimate([Subgraph("gpu", tuple(self._computing), 0)], costs)

    @functools.cached_property
    def _computing(self) -> list[ir.Node]:
        """Returns the nodes that work in every inference. TensorRT computes the others while it builds."""
        fed, on_dla = fed_values(self.graph), {node for each in self.subgraphs for node in each.nodes}
        working = (node for node, place in self.places.items() if place.device != "io")
        return [node for node in working if node in on_dla or not fed.isdisjoint(node.outputs)]


def partition(
    model: ir.Model, target: Target, policy: Policy, places: Mapping[ir.Node, Place] | None = None
) -> Partition:
    """Predicts each node's device, and groups the DLA's nodes. It reads the nodes' constraints, and edits nothing.

    A caller that has needed `place_nodes` already may give its result as `places`.
    """
    graph = model.graph
    if places is None:
        adapters = io_adapters(graph)
        places = place_nodes(model, target, adapters, fp16_follows=policy.fp16_follows, caveats=policy.caveats)
    if policy.objective.fallback == "cpu" and target.dla is not None:
        return _without_the_gpu(graph, target, places, policy)
    if policy.mode is Mode.STANDALONE:
        return Partition(graph, target, places, _standalone(graph, places, target))
    on_dla = {node for node, place in places.items() if place.device == "dla" and not policy.excluded(node)}
    found = Partition(graph, target, places, group_nodes(graph, on_dla))
    can_move = on_dla and target.dla is not None and target.dla.gpu_fallback
    return _profitable(found, policy) if policy.mode is Mode.PROFITABLE and can_move else found


def _profitable(found: Partition, policy: Policy) -> Partition:
    costs, places = policy.costs or CostModel(found.target), dict(found.places)
    nodes = [node for node, place in places.items() if place.device != "io"]
    choice = Chooser(
        found.graph, nodes, found.subgraphs, costs, policy.objective, policy.wanted, policy.replaced
    ).choose()
    for node, why in choice.moved.items():
        places[node] = Place(places[node].name, node.op_type, "gpu", why, pinned=True)
    return replace(found, places=places, subgraphs=choice.subgraphs, moved=choice.moved, overruled=choice.overruled)


def _without_the_gpu(graph: ir.Graph, target: Target, places: Mapping[ir.Node, Place], policy: Policy) -> Partition:
    """Every DLA subgraph can be built by itself, and the CPU runs all the other nodes."""
    untold = {n for n, place in places.items() if place.device == "unknown" and not place.is_due_to(Code.NEEDS_FP32)}
    offered = {n for n, place in places.items() if place.device == "dla" or (n in untold and not is_op(n, "Cast"))}
    on_dla = {node for node in offered if _fits_a_loadable(node, target) and not policy.excluded(node)}
    subgraphs, moved = group_nodes(graph, on_dla), dict[ir.Node, Reason]()
    if policy.mode is Mode.PROFITABLE:
        costs = policy.costs or CostModel(target)
        if moved := moved_to_the_cpu(subgraphs, costs, policy.objective.max_segments, policy.wanted):
            subgraphs = group_nodes(graph, on_dla := on_dla - moved.keys())

    def place(node: ir.Node, found: Place) -> Place:
        if node in on_dla or found.device == "io":
            return found
        return Place(found.name, found.op, "cpu", moved.get(node) or found.reason or _NEEDS_SHUFFLES)

    places = {node: place(node, found) for node, found in places.items()}
    if policy.mode is Mode.STANDALONE:  # a cast at the model's edge is the CPU's, so that the DLA's tensors are FP16
        subgraphs = _standalone(graph, {n: each for n, each in places.items() if not is_op(n, "Cast")}, target)
    return Partition(graph, target, places, subgraphs, moved, fallback="cpu")


def _fits_a_loadable(node: ir.Node, target: Target) -> bool:
    """Whether a node needs no help from the GPU. A Gemm does, as its tensors have rank 2."""
    live, max_dim = live_io(node), target.dla.max_dim if target.dla else 0
    shapes = [static_shape(value) or () for value in live]
    in_rank_4 = all(len(shape) == 4 and shape[0] == shapes[0][0] and max(shape) <= max_dim for shape in shapes)
    needs_shuffles = is_op(node, "Gemm", "MatMul") and not (target.dla and is_accepted(node, target.dla))
    return in_rank_4 and all(value.dtype in DLA_TYPES for value in live) and not needs_shuffles


def _standalone(graph: ir.Graph, places: Mapping[ir.Node, Place], target: Target) -> list[Subgraph]:
    """A subgraph includes the rank-4 casts and reshapes at the model's edge."""
    fitting = {node: place.device for node, place in places.items() if _fits_a_loadable(node, target)}
    computing = {node for node, device in fitting.items() if device in ("dla", "unknown")}
    adapters = {node for node, device in fitting.items() if device == "io" and not is_op(node, "Identity")}
    idle = [each for each in group_nodes(graph, computing | adapters) if computing.isdisjoint(each.nodes)]
    return group_nodes(graph, (computing | adapters) - {node for each in idle for node in each.nodes})
