"""Splits a model into a chain of parts: one for each DLA subgraph, and one for the GPU or CPU between them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from surgery.dla.objective import Objective
from surgery.dla.partition import Mode, Policy, partition
from surgery.dla.parts import Part
from surgery.dla.placement import Subgraph
from surgery.dla.target import Target
from surgery.errors import SurgeryError
from surgery.graph.constants import is_constant, live_reads
from surgery.graph.cutting import cut, tensors_by_name
from surgery.passes.prediction import fold_constants, has_foldable_nodes


def split_model(model: ir.Model, target: Target, objective: Objective) -> list[Part]:
    """Returns the parts in execution order. Each reads, by name, the model's inputs and earlier parts' outputs."""
    whole, policy = model, Policy(Mode.STANDALONE, objective=objective)
    if target.dla is not None and has_foldable_nodes(model):  # a standalone loadable has no GPU to compute them on
        fold_constants(model := model.clone())
    graph, subgraphs = model.graph, partition(model, target, policy).in_running_order()
    inputs = [_inputs_of(each, graph) for each in subgraphs]
    needed, parts = {*graph.outputs, *(value for own in inputs for value in own)}, []
    for subgraph, own in zip(subgraphs, inputs, strict=True):
        outputs = [value for node in subgraph.nodes for value in node.outputs if value in needed]
        outputs += filter(is_constant, graph.outputs if subgraph is subgraphs[-1] else ())
        if outputs:
            parts.append(Part(subgraph.device, _between(model, own, outputs)))
    return parts or [Part(objective.fallback, whole)]


def _inputs_of(subgraph: Subgraph, graph: ir.Graph) -> list[ir.Value]:
    """Returns a subgraph's inputs. Tensors inside the body of an If or a Loop do not count."""
    inside, read = set(subgraph.nodes), (value for node in subgraph.nodes for value in live_reads(node))
    return [value for value in read if value.graph is graph and value.producer() not in inside]


def _between(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    if untyped := next((value for value in inputs if value.type is None), None):
        raise SurgeryError(
            f"The model cannot be split at '{untyped.name}', which follows a plugin op that declares no type. "
            "Export it with that type, or do not split it."
        )
    part = model.clone()
    tensors = tensors_by_name(part.graph)
    cut(part.graph, *([tensors[value.name or ""] for value in dict.fromkeys(side)] for side in (inputs, outputs)))
    return part
