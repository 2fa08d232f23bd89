"""Limits on a model's size, far above real use. A tiny file can declare more than any machine could process."""

from __future__ import annotations

import graphlib
import math
from typing import Any

import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError, listing
from surgery.graph.constants import is_constant
from surgery.graph.nodes import subgraphs, values, walk
from surgery.graph.shapes import show, static_shape

MOST_ELEMENTS = 2**31  # in one tensor that is not a constant
MOST_NESTING = 31  # subgraphs within subgraphs. Protobuf cannot parse more
MOST_INLINED = 1_000_000  # nodes, once every local function is inlined
TOO_DEEP = f"nests subgraphs more than {MOST_NESTING} deep, which is the limit. Export it with flatter control flow"


def check_nesting(model: ir.Model | onnx.ModelProto) -> None:
    """Rejects subgraphs that are nested too deep, because all other code that walks a model recurses into them."""
    level: list[Any]
    if isinstance(model, ir.Model):
        level = [model.graph, *(function.graph for function in model.functions.values())]
    else:
        level = [model.graph, *model.functions]
    for _ in range(MOST_NESTING + 1):
        level = [inner for graph in level for inner in _inside(graph)]
    if level:
        raise SurgeryError(f"The model {TOO_DEEP}.")


def _inside(graph: ir.Graph | onnx.GraphProto | onnx.FunctionProto) -> list[Any]:
    if isinstance(graph, ir.Graph):
        return [inner for node in graph for inner in subgraphs(node)]
    attributes = (attr for node in graph.node for attr in node.attribute)
    return [inner for attr in attributes for inner in ([attr.g] if attr.HasField("g") else attr.graphs)]


def check_functions(model: ir.Model) -> None:
    bodies = {key: [node.op_identifier() for node in walk(each.graph)] for key, each in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            if key in bodies:
                sizes[key] = min(sum(sizes.get(call, 1) for call in bodies[key]), MOST_INLINED + 1)
    except graphlib.CycleError as problem:
        names = listing(dict.fromkeys(name for _, name, _ in problem.args[1]))
        raise SurgeryError(f"The model's functions call themselves ({names}). Export it without functions.") from None
    if sizes and sum(sizes.get(node.op_identifier(), 1) for node in walk(model.graph)) > MOST_INLINED:
        raise SurgeryError(
            f"With its functions inlined, the model would have more than {MOST_INLINED:,} nodes, which is the limit. "
            "Export a smaller part of it."
        )


def check_sizes(model: ir.Model) -> None:
    """Rejects a tensor whose inferred shape is too large. Weights are exempt, because their data really exists."""
    for value in values(model.graph):
        if (shape := static_shape(value)) and math.prod(shape) > MOST_ELEMENTS and not is_constant(value):
            raise SurgeryError(
                f"Tensor '{value.name}' would be {show(shape)}, and the limit is {MOST_ELEMENTS:,} elements. "
                "Pin smaller shapes, or export the model again with smaller ones."
            )
