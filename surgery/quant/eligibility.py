"""Decides which layers can run in INT8 at all, and why the others cannot."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from surgery.dla.int8 import not_in_int8
from surgery.dla.placement import Place
from surgery.dla.target import Target
from surgery.graph.constants import FLOATS
from surgery.graph.constraints import KEEP_FP16
from surgery.graph.nodes import PRODUCTS, is_op, label
from surgery.graph.provenance import frozen_among
from surgery.graph.scales import SCALE, reaches_an_output
from surgery.quant.decoding import decoding_nodes
from surgery.quant.layers import Layer, find_layers
from surgery.quant.peaks import peak_nodes
from surgery.quant.weights import channel_axis
from surgery.reasons import Code, Reason
from surgery.verify.tasks.base import AnyTask

_DECODES = Reason(Code.NO_INT8_FORM, "it decodes coordinates, which INT8 would round to a coarse grid")
_FINDS_PEAKS = Reason(Code.NO_INT8_FORM, "it is part of a peak search, in which INT8 would lose or double peaks")


def eligible_layers(
    graph: ir.Graph, target: Target, places: Mapping[ir.Node, Place], task: AnyTask | None
) -> tuple[list[Layer], dict[str, Reason]]:
    """Returns the layers that can run in INT8 and, by name, the reason why each other layer stays in FP16.

    On a target with a DLA, a node that falls back to the GPU stays in FP16, which is about as fast there.
    """
    if target.dla is not None and not target.dla.int8:
        return [], {}
    device = "gpu" if target.dla is None else "dla"
    candidates = {node for node, place in places.items() if place.device == device}
    obstacles = {node: not_in_int8(node, target) for node in candidates if target.dla}
    reasons = {node: Reason(Code.NO_INT8_FORM, why) for node, why in obstacles.items() if why}
    reasons |= dict.fromkeys(candidates.intersection(_decoding(graph, task)).difference(reasons), _DECODES)
    reasons |= dict.fromkeys(candidates.intersection(peak_nodes(graph)).difference(reasons), _FINDS_PEAKS)
    layers = []
    for layer in find_layers(graph, target, candidates.difference(reasons).__contains__):
        floats = (value for node in layer.nodes for value in node.inputs if value and value.dtype in FLOATS)
        if reason := next(filter(None, map(KEEP_FP16.get, layer.nodes)), None) or frozen_among(floats):
            reasons[layer.nodes[0]] = reason
        elif why := _obstacle(layer):
            reasons[layer.nodes[0]] = Reason(Code.NO_INT8_FORM, why)
        else:
            layers.append(layer)
    return layers, {label(node): reasons[node] for node in graph if node in reasons}


def likely_layers(graph: ir.Graph, target: Target, task: AnyTask | None) -> list[Layer]:
    """Returns the layers that INT8 may get, as far as that is known before any scale or device is."""
    wide = _decoding(graph, task) | peak_nodes(graph)

    def is_likely(node: ir.Node) -> bool:
        return node not in wide and not KEEP_FP16.get(node) and not (target.dla and not_in_int8(node, target))

    return [layer for layer in find_layers(graph, target, is_likely) if not _ties_an_output(layer)]


def _decoding(graph: ir.Graph, task: AnyTask | None) -> set[ir.Node]:
    return decoding_nodes(graph, gives_coordinates=task is not None and task.gives_coordinates)


def _ties_an_output(layer: Layer) -> bool:
    return len(layer.tied) > 1 and any(map(reaches_an_output, layer.tied))


def fits_a_cache(name: str | None) -> bool:
    """Returns whether a calibration cache can hold the name. The cache has one name on each line, and no escapes."""
    return bool(name) and not any(char in "\n\r\0" for char in name or "")


def _obstacle(layer: Layer) -> str | None:
    if is_op(layer.nodes[0], *PRODUCTS) and channel_axis(layer.nodes[0]) is None:
        return "its weights cannot have a scale for each output channel"
    if _ties_an_output(layer):
        return "in INT8 it would tie a graph output to the scale of another tensor"
    for value in (*layer.reads, *layer.writes, *layer.inner):
        if (scale := SCALE.get(value)) is None:
            return "no scale was given for one of its tensors. With --data, calibrate measures one"
        if scale.factor is None:
            wide = "the Q/DQ model did not have one of its tensors in 8 bits with one scale"
            return wide if scale.given else "one of its tensors was 0, not finite or not computable on the samples"
        if not fits_a_cache(value.name):
            return "the name of one of its tensors does not fit on a line of a calibration cache"
    return None
