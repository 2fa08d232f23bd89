"""Finds the nodes of a peak search that must stay out of INT8."""

from __future__ import annotations

import onnx_ir as ir

from surgery.dla.fusion import POINTWISE
from surgery.graph.nodes import is_op
from surgery.graph.peaks import peak_searches

# A lowered Clip is a Max and a Min.
_ACTIVATIONS = ("Sigmoid", "Tanh", "Softmax", "Relu", "Clip", "Max", "Min", "BatchNormalization")


def peak_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes from the layer that computes the scores to the arithmetic that masks them.

    A pool in INT8 would round one side of the comparison, so that no peak is found. Scores in INT8 would often tie with
    their neighbours, so that a peak is found twice.
    """
    found: set[ir.Node] = set()
    for search in peak_searches(graph):
        found.update(search.between)
        before, after = [value.producer() for value in search.sources], [search.comparison]
        while before:
            if (node := before.pop()) is not None and node not in found:
                found.add(node)
                before += node.predecessors() if is_op(node, *_ACTIVATIONS) else ()
        while after:
            found.add(node := after.pop())
            after += (each for each in node.successors() if each not in found and is_op(each, *POINTWISE))
    return found
