"""Finds the nodes that make a discrete choice from floats, such as TopK, NonMaxSuppression, ArgMax or a comparison.

Where two candidates nearly tie, the smallest rounding error changes the choice, and with it all that follows.
"""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import FLOATS, is_constant, live_inputs
from surgery.graph.nodes import is_op, is_used, reads, subgraphs, walk

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOICES = (*COMPARISONS, "TopK", "NonMaxSuppression", "ArgMax", "ArgMin", "Hardmax", "NonZero", "Sign")


def is_choice(node: ir.Node) -> bool:
    """Whether the node makes a choice. An If or Loop that contains one counts, as its inner tensors cannot be read."""
    if inner := subgraphs(node):
        tensors_only = all(isinstance(value.type, ir.TensorType) for value in (*operands(node), *node.outputs))
        return tensors_only and any(is_choice(held) for graph in inner for held in graph)
    gives_indices = is_op(node, "MaxPool") and len(node.outputs) > 1 and is_used(node.outputs[1])
    return (gives_indices or is_op(node, *_CHOICES)) and any(value.dtype in FLOATS for value in live_inputs(node))


def operands(node: ir.Node) -> list[ir.Value]:
    """Returns a node's inputs, followed by the computed tensors that its subgraphs read from the outer graph."""
    own = [value for value in node.inputs if value is not None]
    held = (each for graph in subgraphs(node) for each in walk(graph))
    outer = (value for each in held for value in each.inputs if value is not None and value.graph is node.graph)
    return [*own, *dict.fromkeys(value for value in outer if not is_constant(value))]


def after_choices(graph: ir.Graph) -> set[ir.Value]:
    """Returns the tensors that depend on a choice."""
    after: set[ir.Value] = set()
    for node in graph:
        if is_choice(node) or (after and not after.isdisjoint(reads(node))):
            after.update(node.outputs)
    return after


def chosen_from(graph: ir.Graph) -> list[ir.Value]:
    """Returns the computed floats that depend on no choice but are read after one, such as boxes that TopK selects."""
    after = after_choices(graph)
    consumers = (node for node in graph if not after.isdisjoint(node.outputs) and not is_choice(node))
    read = dict.fromkeys(value for node in consumers for value in operands(node) if value not in after)
    return [value for value in read if value.dtype in FLOATS and value.producer() and not is_constant(value)]
