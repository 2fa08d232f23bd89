"""Says what bounds a layer's estimated time, and what would make it faster."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from surgery.dla.cost import Bound, CostModel
from surgery.dla.int8 import not_in_int8
from surgery.dla.latency import Estimate, LayerTime
from surgery.dla.macs import macs_of
from surgery.dla.partition import Partition
from surgery.dla.placement import Place
from surgery.dla.work import dla_work
from surgery.graph.nodes import attribute, is_op, label
from surgery.reasons import Code

BOUNDS: dict[Bound, str] = {
    "macs": "MACs",
    "elements": "elements",
    "shuffle": "Softmax and Transpose unit",
    "memory": "memory",
    "overhead": "fixed overhead",
    "steps": "time steps",
}
_WORTH_SAYING = 2  # the factor that a change must gain, or that padding must waste


def hints_for(estimate: Estimate, found: Partition, *, converted: bool) -> list[str]:
    """Returns a hint for each of the estimate's layers. It is empty where nothing is known to help."""
    nodes = {label(node): node for node in found.places}
    hints = []
    for layer in estimate.layers:
        if layer.kind != "layer":
            hints.append(_at_an_edge(layer, estimate, converted))
        elif layer.device == "cpu":
            hints.append("")
        elif layer.device == "gpu":
            hints.append(_on_the_gpu(found.places[nodes[layer.name]]))
        else:
            hints.append(
                "; ".join(_on_the_dla(layer, [nodes[name] for name in (layer.name, *layer.fused)], estimate.costs))
            )
    return hints


def _at_an_edge(layer: LayerTime, estimate: Estimate, converted: bool) -> str:
    if layer.kind == "conversion":
        return "fewer layers in FP16"
    if layer.device == "cpu":
        return "smaller tensors between the DLA and the CPU"
    if estimate.loadables > 1:
        return "fewer loadables" + ("" if converted else ", which 'surgery convert' seeks")
    if layer.kind == "reformat":
        return f"'surgery convert {'--split ' * estimate.has_gpu_layers}--standalone', for the DLA's own formats"
    return "a larger batch"


def _on_the_gpu(place: Place) -> str:
    if place.is_due_to(Code.NO_DLA, Code.USER_PATTERN):
        return ""
    if place.is_due_to(Code.IN_MANIFEST):
        return "--goal no-gpu may move it to the DLA"
    why = place.reason.text if place.reason else "it is past the limit on loadables"
    return f"{why}; 'surgery check' says whether a pass can move it"


def _on_the_dla(layer: LayerTime, nodes: list[ir.Node], costs: CostModel) -> list[str]:
    first, hints, dla = nodes[0], [], costs.target.dla
    if layer.bound == "overhead":
        return ["fewer, larger layers"]
    if layer.precision == "fp16" and dla is not None and dla.int8:
        in_int8 = CostModel(costs.target, "int8").dla_time_of(dla_work(nodes, "int8"), "int8").seconds * 1e3
        if layer.ms >= _WORTH_SAYING * in_int8:
            why = not_in_int8(first, costs.target) if not is_op(first, "Sigmoid", "Tanh") else None
            hints.append(f"a form that can be INT8: {why}" if why else f"INT8, {layer.ms / in_int8:.0f} times as fast")
    if layer.bound == "macs":
        useful = macs_of(first).least / layer.work.macs
        if useful * _WORTH_SAYING <= 1:
            is_grouped = is_op(first, "Conv") and attribute(first, "group", 1) > 1
            change = "fewer groups" if is_grouped else "more channels or positions in place of more layers"
            hints.append(f"{change}, as padding leaves {1 - useful:.0%} of the MACs idle")
    if layer.bound == "shuffle":
        on_gpu = replace(costs, gpu_precision="fp16").gpu_time(nodes).seconds * 1e3
        hints.append(f"the GPU, {layer.ms / on_gpu:.0f} times as fast")
    return hints or ["a smaller input, or fewer channels"]
