"""Cuts a graph at given tensors."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from surgery.graph.nodes import is_used, remove_dead


def tensors_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """Returns the graph's own tensors by name, without those of its subgraphs."""
    found = (*graph.initializers.values(), *graph.inputs, *(value for node in graph for value in node.outputs))
    return {value.name: value for value in found if value.name}


def cut(graph: ir.Graph, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
    """Keeps only what computes `outputs`. The graph's inputs become `inputs`, then any old ones still needed."""
    old_inputs = [value for value in graph.inputs if value not in inputs]
    graph.outputs.clear()
    graph.inputs.clear()
    fed = {}
    for value in inputs:
        fed[value] = ir.Value(name=value.name, type=value.type, shape=value.shape, doc_string=value.doc_string)
        fed[value].metadata_props.update(value.metadata_props)
        value.replace_all_uses_with(fed[value])
        if value.is_initializer():
            del graph.initializers[value.name or ""]
        elif (producer := value.producer()) is not None and len(producer.outputs) > 1:
            value.name = f"{value.name}.cut"  # its node may stay for another output
    graph.inputs.extend([*fed.values(), *old_inputs])
    graph.outputs.extend(fed.get(value, value) for value in outputs)
    remove_dead(graph)
    needed = [value for value in graph.inputs if is_used(value)]
    graph.inputs.clear()
    graph.inputs.extend(needed)
