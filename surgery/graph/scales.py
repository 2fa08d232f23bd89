"""A tensor's INT8 scale, as a mark that follows its numbers through rewrites. It is never saved with the model."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.annotations import Annotation
from surgery.graph.constants import FLOATS
from surgery.graph.nodes import VIEWS, is_op, operand

LEVELS = 127  # on each side of 0


@dataclass(frozen=True)
class Scale:
    step: float | None  # the tensor's range over 127. None if it must stay wider than 8 bits
    given: bool = False  # by the model's own Q/DQ


SCALE = Annotation[ir.Value, Scale]("surgery.scale")


def keeps_numbers(node: ir.Node | None) -> bool:
    """Whether its result holds the same floats as its input, in another order or type at most."""
    if node is None or not is_op(node, "Transpose", "Cast", *VIEWS):
        return False
    return operand(node).dtype in FLOATS and node.outputs[0].dtype in FLOATS


def propagate_scale(old: ir.Value, new: ir.Value) -> None:
    """Also back through reshapes: the next rewrite may cancel them, and keep only what they read."""
    while (scale := SCALE.get(old)) is not None and SCALE.get(new) is None:
        SCALE.set(new, scale)
        if (source := new.producer()) is not None and keeps_numbers(source):
            new = operand(source)


def reaches_an_output(value: ir.Value) -> bool:
    """Whether a graph output holds these very numbers."""
    readers = (node for node in value.consumers() if keeps_numbers(node))
    return value.is_graph_output() or any(reaches_an_output(node.outputs[0]) for node in readers)
