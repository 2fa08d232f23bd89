"""A tensor's INT8 scale, as a mark that follows its numbers through rewrites. It is never saved with the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.constants import FLOATS
from surgery.graph.nodes import VIEWS, is_op, operand, values

LEVELS = 127  # on each side of 0
_KEY = "surgery.scale"


@dataclass(frozen=True)
class Scale:
    step: float | None  # the tensor's range over 127. None if it must stay wider than 8 bits
    given: bool = False  # by the model's own Q/DQ


def scale_of(value: ir.Value) -> Scale | None:
    scale: Scale | None = value.meta.get(_KEY)
    return scale


def set_scale(value: ir.Value, scale: Scale) -> None:
    value.meta[_KEY] = scale


def keeps_numbers(node: ir.Node | None) -> bool:
    """Whether its result holds the same floats as its input, in another order or type at most."""
    if node is None or not is_op(node, "Transpose", "Cast", *VIEWS):
        return False
    return operand(node).dtype in FLOATS and node.outputs[0].dtype in FLOATS


def hand_on_scale(old: ir.Value, new: ir.Value) -> None:
    """Also back through reshapes: the next rewrite may cancel them, and keep only what they read."""
    while (scale := scale_of(old)) is not None and scale_of(new) is None:
        set_scale(new, scale)
        if (source := new.producer()) is not None and keeps_numbers(source):
            new = operand(source)


def scales_by_name(graph: ir.Graph) -> dict[str, Scale]:
    return {value.name: scale for value in values(graph) if value.name and (scale := scale_of(value)) is not None}


def restore_scales(graph: ir.Graph, scales: Mapping[str, Scale]) -> None:
    """For a graph that was made anew: a tensor of the same name is the same tensor."""
    for value in values(graph) if scales else ():
        if value.name and value.name in scales and scale_of(value) is None:
            set_scale(value, scales[value.name])


def reaches_an_output(value: ir.Value) -> bool:
    """Whether a graph output holds these very numbers."""
    readers = (node for node in value.consumers() if keeps_numbers(node))
    return value.is_graph_output() or any(reaches_an_output(node.outputs[0]) for node in readers)
