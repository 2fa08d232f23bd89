"""Scales for tensors that a Q/DQ model left without one, where a neighbour's gives the same numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from surgery.graph.constants import FLOATS, live_inputs
from surgery.graph.nodes import attribute, is_op
from surgery.graph.scales import SCALE, Scale, keeps_numbers, reaches_an_output
from surgery.quant.ties import MOST_WIDENING

_SELECTING = ("Relu", "MaxPool", "GlobalMaxPool", "ReduceMax", "Slice", "Split", "Concat")
_COMMUTING = ("Relu", "Clip", "MaxPool", "Concat")  # rounding before these is the same as rounding after


def spread_scales(graph: ir.Graph) -> None:
    """Backward first, because what comes after a Relu has the tighter range. No graph output inherits one."""
    for node in reversed(graph):
        if (_only_moves(node) or is_op(node, *_COMMUTING)) and (step := _step(node.outputs[0])):
            for value in live_inputs(node):
                if keeps_numbers(node) or len(value.consumers()) == 1:
                    _inherit(value, step)
    for node in graph:
        steps = [_step(value) for value in live_inputs(node)]
        if steps and all(steps) and _fits_the_widest_scale(node, steps):
            for value in node.outputs:
                _inherit(value, max(steps))


def _fits_the_widest_scale(node: ir.Node, steps: Sequence[float]) -> bool:
    """Whether the node's result keeps enough levels when it is rounded to the widest scale of its inputs."""
    if is_op(node, "AveragePool"):  # the average of n numbers may be the root of n times smaller than they are
        return math.prod(attribute(node, "kernel_shape")) <= MOST_WIDENING**2
    return (_only_moves(node) or is_op(node, *_SELECTING)) and max(steps) <= MOST_WIDENING * min(steps)


def _only_moves(node: ir.Node) -> bool:
    return keeps_numbers(node) or (is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest")


def _step(value: ir.Value) -> float:
    scale = SCALE.get(value)
    return (scale and scale.step) or 0.0


def _inherit(value: ir.Value, step: float) -> None:
    if value.dtype in FLOATS and SCALE.get(value) is None and not reaches_an_output(value):
        SCALE.set(value, Scale(step))
