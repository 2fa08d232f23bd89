"""The annotation that holds a tensor's INT8 scale and follows it through rewrites. It is never saved with the model."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.annotations import Annotation
from surgery.graph.constants import FLOATS
from surgery.graph.nodes import VIEWS, is_op, operand

LEVELS = 127  # on each side of 0


@dataclass(frozen=True)
class Scale:
    factor: float | None  # the tensor's range divided by 127, or None if the tensor must stay wider than 8 bits
    given: bool = False  # whether it comes from the model's own Q/DQ


SCALE = Annotation[ir.Value, Scale]("surgery.scale")


def scale_factor(value: ir.Value) -> float:
    """Returns the tensor's INT8 scale, or 0 if it has none."""
    scale = SCALE.get(value)
    return (scale and scale.factor) or 0.0


def keeps_numbers(node: ir.Node | None) -> bool:
    """Returns whether the node's output holds the same floats as its input, at most in another order or type."""
    if node is None or not is_op(node, "Transpose", "Cast", *VIEWS):
        return False
    return operand(node).dtype in FLOATS and node.outputs[0].dtype in FLOATS


def propagate_scale(old: ir.Value, new: ir.Value) -> None:
    """Copies the scale to `new` and back through the reshapes before it, which the next rewrite may cancel."""
    while (scale := SCALE.get(old)) is not None and SCALE.get(new) is None:
        SCALE.set(new, scale)
        if (source := new.producer()) is not None and keeps_numbers(source):
            new = operand(source)


def reaches_an_output(value: ir.Value) -> bool:
    """Returns whether a graph output holds the same values as this tensor."""
    consumers = (node for node in value.consumers() if keeps_numbers(node))
    return value.is_graph_output() or any(reaches_an_output(node.outputs[0]) for node in consumers)
