"""Propagates scales to tensors that a Q/DQ model left without one, where a neighbour's scale gives the same values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from surgery.graph.constants import FLOATS, live_inputs
from surgery.graph.nodes import attribute, is_op
from surgery.graph.pixels import IS_PIXELS
from surgery.graph.scales import SCALE, Scale, keeps_numbers, reaches_an_output, scale_factor
from surgery.inference.pixels import PIXEL_SCALE
from surgery.quant.ties import MOST_WIDENING

_SELECTING = ("Relu", "MaxPool", "GlobalMaxPool", "ReduceMax", "Slice", "Split", "Concat")
_COMMUTING = ("Relu", "Clip", "MaxPool", "Concat")  # rounding before these is the same as rounding after


def spread_scales(graph: ir.Graph) -> None:
    """Propagates backward first, since a Relu's output has the tighter range. Graph outputs inherit no scale."""
    for pixels in filter(IS_PIXELS.get, graph.inputs):  # only this scale keeps every bit of a camera's bytes
        SCALE.set(pixels, Scale(PIXEL_SCALE))
    for node in reversed(graph):
        if (_only_moves(node) or is_op(node, *_COMMUTING)) and (factor := scale_factor(node.outputs[0])):
            for value in live_inputs(node):
                if keeps_numbers(node) or len(value.consumers()) == 1:
                    _inherit(value, factor)
    for node in graph:
        factors = [scale_factor(value) for value in live_inputs(node)]
        if factors and all(factors) and _fits_the_widest_scale(node, factors):
            for value in node.outputs:
                _inherit(value, max(factors))


def _fits_the_widest_scale(node: ir.Node, factors: Sequence[float]) -> bool:
    """Returns whether the node's result keeps enough levels when it is rounded with the largest scale of its inputs."""
    if is_op(node, "AveragePool"):  # the average of n numbers may be the root of n times smaller than they are
        return math.prod(attribute(node, "kernel_shape")) <= MOST_WIDENING**2
    return (_only_moves(node) or is_op(node, *_SELECTING)) and max(factors) <= MOST_WIDENING * min(factors)


def _only_moves(node: ir.Node) -> bool:
    return keeps_numbers(node) or (is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest")


def _inherit(value: ir.Value, factor: float) -> None:
    if value.dtype in FLOATS and SCALE.get(value) is None and not reaches_an_output(value):
        SCALE.set(value, Scale(factor))
