"""Predicting each node's device, and the DLA segments that follow."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.grouping import group_nodes, why_not_worth_it
from surgery.dla.macs import macs_of
from surgery.dla.support import Evidence, Refusal, unsupported_reason
from surgery.dla.target import Target
from surgery.graph.constants import HALVES
from surgery.graph.nodes import QUANTIZERS, VIEWS, is_op, label, operand, walk
from surgery.graph.shapes import sizes_of, static_shape

Device = Literal["dla", "gpu", "io", "unknown"]
_MOST_IF_UNCOUNTED = 0.99  # of the multiply-adds, where those of some nodes are not known
IN_FP32 = "it computes in FP32"
MAYBE_IN_FP32 = f"{IN_FP32}, and NVIDIA's pages disagree on whether this DLA does"


@dataclass(frozen=True)
class Place:
    name: str
    op: str
    device: Device
    reason: str = ""
    evidence: Evidence | None = None  # None where the reason is a choice, not a limit of the DLA
    pinned: bool = False  # the build must be told: left to itself, TensorRT might choose the DLA
    limit: str = ""  # the bound that was passed


@dataclass(frozen=True)
class Placement:
    """A prediction. No DLA has confirmed it."""

    target: str
    nodes: tuple[Place, ...]
    segments: int  # the most DLA stretches on any path from an input to an output
    dla_mac_share: float  # of those that can be counted
    loadables: tuple[tuple[str, ...], ...] = ()  # the names of the nodes in each
    advice: str = ""  # a sentence that recommends the `gpu` target, where the cost model does
    uncounted: tuple[str, ...] = ()  # the names of the nodes whose multiply-adds are not known

    def on(self, device: Device) -> list[Place]:
        return [place for place in self.nodes if place.device == device]

    def summary(self) -> dict[str, Any]:
        nodes = [
            {"name": place.name, "op": place.op, "device": place.device}
            | ({"reason": place.reason, "evidence": place.evidence} if place.reason else {})
            for place in self.nodes
        ]
        share = min(round(self.dla_mac_share, 4), 0.9999) if self.dla_mac_share < 1 else 1.0
        figures: dict[str, Any] = {"segments": self.segments, "dla_mac_share": share}
        figures |= {"uncounted_nodes": list(self.uncounted)} if self.uncounted else {}
        return {"predicted": True, "target": self.target, **figures, "nodes": nodes}


def predict(
    model: ir.Model, target: Target, to_gpu: Mapping[str, str] | None = None, fp32: Collection[str] = ()
) -> Placement:
    """Place every node. `to_gpu` maps node names to the reason why they are wanted on the GPU."""
    return placement_of(model.graph, target, place_nodes(model, target, to_gpu, fp32))


def placement_of(graph: ir.Graph, target: Target, places: Mapping[ir.Node, Place]) -> Placement:
    on_dla = {node for node, place in places.items() if place.device == "dla"}
    share, uncounted = share_of_macs(graph, on_dla)
    islands = group_nodes(graph, on_dla)
    segments = max((island.stage for island in islands), default=0)
    loadables = tuple(tuple(map(label, island.nodes)) for island in islands)
    shared = target.dla is not None and target.dla.gpu_fallback and any(p.device == "gpu" for p in places.values())
    why = why_not_worth_it(graph, islands, io_adapters(graph)) if shared else None
    advice = f"By the cost model's estimate the DLA is not worth it here, as {why}: use --target gpu." if why else ""
    return Placement(target.name, tuple(places.values()), segments, share, loadables, advice, uncounted)


def share_of_macs(graph: ir.Graph, chosen: Collection[ir.Node]) -> tuple[float, tuple[str, ...]]:
    """The share of the multiply-adds that these nodes have, and the names of the nodes that cannot be counted.

    Those count with the least work that they can have, and keep the share below 1.
    """
    work = {node: macs_of(node) for node in graph}
    uncounted = tuple(label(node) for node, macs in work.items() if not macs.known)
    if not (total := sum(macs.least for macs in work.values())):
        return float(bool(chosen) and not uncounted), uncounted
    share = sum(work[node].least for node in chosen) / total
    return min(share, _MOST_IF_UNCOUNTED) if uncounted else share, uncounted


def place_nodes(
    model: ir.Model, target: Target, to_gpu: Mapping[str, str] | None = None, fp32: Collection[str] = ()
) -> dict[ir.Node, Place]:
    adapters, to_gpu = io_adapters(model.graph), to_gpu or {}
    fp32 = {*fp32, *map(label, full_precision_nodes(model, target))}
    quantized = not target.strongly_typed and is_quantized(model)
    places: dict[ir.Node, Place] = {}
    for node in model.graph:
        name = label(node)
        if is_op(node, "Constant"):
            continue
        if node in adapters:
            places[node] = Place(name, node.op_type, "io")
        elif target.dla is None:
            places[node] = Place(name, node.op_type, "gpu", "the target has no DLA")
        elif name in to_gpu:
            places[node] = Place(name, node.op_type, "gpu", to_gpu[name], pinned=True)
        else:
            found = unsupported_reason(node, target.dla, model.opset_imports)
            if quantized:
                found = Refusal("this TensorRT release puts none of a Q/DQ model on the DLA", "observed")
            if name in fp32 and found is not None and found.evidence == "unknown":
                found = Refusal(MAYBE_IN_FP32, "unknown")
            if name in fp32 and found is None:
                places[node] = Place(name, node.op_type, "gpu", IN_FP32, "documented", pinned=True)
            elif found is None:
                places[node] = Place(name, node.op_type, "dla")
            else:
                device: Device = "unknown" if found.evidence == "unknown" else "gpu"
                places[node] = Place(name, node.op_type, device, found.reason, found.evidence, limit=found.limit)
    for node, place in places.items():
        if place.device == "gpu" and not place.pinned and _cancels_a_fence(node, places):
            places[node] = Place(place.name, place.op, "dla")
    return places


def _cancels_a_fence(view: ir.Node, places: Mapping[ir.Node, Place]) -> bool:
    """A flatten from NC11 undoes the reshape that TensorRT puts before a Gemm, and both vanish."""
    if not is_op(view, *VIEWS) or not all(map(is_wrapped_in_shuffles, view.outputs[0].consumers())):
        return False
    neighbours = (operand(view).producer(), *view.outputs[0].consumers())
    if not all(other is not None and other in places and places[other].device == "dla" for other in neighbours):
        return False
    return static_shape(operand(view)) == (*sizes_of(view.outputs[0]), 1, 1)


def is_quantized(model: ir.Model) -> bool:
    return any(is_op(node, *QUANTIZERS) for node in walk(model.graph))


def full_precision_nodes(model: ir.Model, target: Target) -> list[ir.Node]:
    """The nodes that must compute in FP32.

    In a model that is all FP32, a weakly typed DLA build lowers everything to FP16. In one that mixes
    types, each FP32 node is there on purpose.
    """
    nodes = [node for node in model.graph if not is_op(node, "Cast", "Constant")]
    if not target.strongly_typed and not any(value.dtype in HALVES for node in nodes for value in node.outputs):
        return []
    adapters = io_adapters(model.graph)
    return [node for node in nodes if node not in adapters and any(v.dtype == ir.DataType.FLOAT for v in node.outputs)]


def io_adapters(graph: ir.Graph) -> set[ir.Node]:
    """The casts and reshapes that only adapt a graph input or output."""
    candidates = [node for node in graph if is_op(node, "Cast", *VIEWS)]
    entering: set[ir.Node | None] = set()
    for node in candidates:
        if operand(node).is_graph_input() or operand(node).producer() in entering:
            entering.add(node)
    leaving: set[ir.Node] = set()
    for node in reversed(candidates):
        if all(reader in leaving for reader in node.outputs[0].consumers()):
            leaving.add(node)
    return {node for node in candidates if node in entering or node in leaving}
