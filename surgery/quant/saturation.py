"""Finds the interval of each tensor beyond which its consumers saturate. INT8 need not cover the values out there."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import array_of, live_inputs, scalar_of
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.scales import keeps_numbers
from surgery.quant.measuring import Emphasis, activations
from surgery.quant.sensitivity import Channels, Profile

_SCORE, _GATE, _TANH = (
    8.0,
    6.0,
    4.0,
)  # inputs from which a Sigmoid that gives scores, one in a SiLU, and a Tanh are flat


class Interval(NamedTuple):
    """Each end is one number, or one for each channel."""

    low: Any = -math.inf
    high: Any = math.inf


def unsaturated(graph: ir.Graph, profile: Profile) -> Callable[[ir.Value], Interval]:
    found: dict[ir.Value, Interval] = {}

    def of_input(node: ir.Node, x: ir.Value) -> Interval:
        if is_op(node, "Mul") and (gate := own_gate(node)) is not None and x is not gate.outputs[0]:
            closing = Interval(_of_activation(gate, profile).low)
            return closing if operand(gate) is x else _before_batchnorm(operand(gate).producer(), closing)
        if is_op(node, "BatchNormalization"):
            return _before_batchnorm(node, found[node.outputs[0]])
        if keeps_numbers(node) or is_op(node, "Concat", "Split", "Slice", "MaxPool"):
            ends = [found[value] for value in node.outputs]
            return Interval(min(np.min(each.low) for each in ends), max(np.max(each.high) for each in ends))
        return _of_activation(node, profile)

    for value in (*(value for node in reversed(graph) for value in node.outputs), *graph.inputs):
        consumers = value.consumers()
        found[value] = Interval()
        if consumers and not value.is_graph_output() and all(node.graph is graph for node in consumers):
            found[value], *others = (of_input(node, value) for node in consumers)
            for other in others:
                found[value] = Interval(
                    np.minimum(found[value].low, other.low), np.maximum(found[value].high, other.high)
                )
    return lambda value: found.get(value, Interval())


def emphases(graph: ir.Graph, profile: Profile) -> dict[str, Emphasis]:
    """Returns how each profiled tensor's values count in its histogram."""
    interval, found = unsaturated(graph, profile), {}
    for value in activations(graph):
        if (seen := profile.get(value.name or "")) is not None:
            low, high, sensitivity = np.broadcast_arrays(*interval(value), seen.floored_sensitivity)
            found[value.name or ""] = Emphasis(low, high, sensitivity, headroom(value, seen))
    return found


def headroom(value: ir.Value, seen: Channels) -> float:
    return 1 if is_gate(value.producer()) or value.is_graph_input() else seen.headroom


def own_gate(product: ir.Node) -> ir.Node | None:
    """Returns the gate of x * gate(x), as in SiLU and HardSwish. A BatchNormalization may come before the gate."""
    operands = live_inputs(product)
    for x, other in (operands, operands[::-1]) if is_op(product, "Mul") and len(operands) == 2 else ():
        if (gate := other.producer()) is not None and is_gate(gate):
            scaling = operand(gate).producer()
            if operand(gate) is x or (scaling and is_op(scaling, "BatchNormalization") and operand(scaling) is x):
                return gate
    return None


def is_gate(node: ir.Node | None) -> bool:
    """Returns whether the node's result runs from 0 to a fixed bound."""
    if node is not None and is_op(node, "Clip"):
        return scalar_of(input_at(node, 1)) == 0 and scalar_of(input_at(node, 2)) is not None
    return is_op(node, "Sigmoid", "HardSigmoid")


def _of_activation(node: ir.Node, profile: Profile) -> Interval:
    if is_op(node, "Sigmoid"):
        result, seen = node.outputs[0], profile.get(operand(node).name or "")
        reach = _GATE if not result.is_graph_output() and all(map(own_gate, result.consumers())) else _SCORE
        # Where every score is tiny, their ratios are what the model says.
        return Interval(min(seen.high.max() if seen else 0, 0) - reach, reach)
    if is_op(node, "Clip"):
        low, high = (scalar_of(input_at(node, index)) for index in (1, 2))
        return Interval(-math.inf if low is None else low, math.inf if high is None else high)
    if is_op(node, "HardSigmoid") and (slope := attribute(node, "alpha", 0.2)) > 0:
        return Interval(-attribute(node, "beta", 0.5) / slope, (1 - attribute(node, "beta", 0.5)) / slope)
    fixed = {"Relu": Interval(0), "HardSwish": Interval(-3), "Tanh": Interval(-_TANH, _TANH)}
    return fixed.get(node.op_type, Interval()) if is_op(node, *fixed) else Interval()


def _before_batchnorm(node: ir.Node | None, after: Interval) -> Interval:
    assert node is not None
    arrays = [array_of(value) for value in node.inputs[1:]]
    if any(array is None or array.ndim != 1 for array in arrays) or len(node.outputs) > 1:
        return Interval()
    scale, shift, mean, variance = np.array(arrays, float)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        low, high = np.sort([(end - shift) / gain + mean for end in after], axis=0)
    is_sound = np.isfinite(gain) & (gain != 0)
    return Interval(np.where(is_sound, low, -math.inf), np.where(is_sound, high, math.inf))
