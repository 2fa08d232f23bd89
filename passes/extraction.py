"""The extract pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from surgery.errors import SurgeryError, listing, suggest
from surgery.graph.constants import is_constant
from surgery.graph.cutting import cut, tensors_by_name
from surgery.graph.shapes import infer_shapes, pin_shapes
from surgery.report import PassReport


def extract(
    model: ir.Model, report: PassReport, inputs: Sequence[str], outputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
) -> None:  # fmt: skip
    graph = model.graph
    tensors = tensors_by_name(graph)
    new_inputs, new_outputs = ([_named(name, tensors, graph) for name in names] for names in (inputs, outputs))
    if weights := [value.name for value in new_inputs if is_constant(value)]:
        raise SurgeryError(
            f"extract cannot make the constant {listing(map(repr, weights))} an input. Name an activation."
        )
    before = len(graph)
    cut(graph, new_inputs, new_outputs or list(graph.outputs))
    names = [value.name for value in graph.inputs]
    if unused := [name for name in inputs if name not in names]:
        raise SurgeryError(
            f"No output of extract depends on its input {listing(map(repr, unused))}. Remove it, or name later outputs."
        )
    if inputs and (others := [name for name in names if name not in inputs]):
        report.note(f"The outputs also depend on {listing(map(repr, others))}, which stays an input.")
    pin_shapes(model, shapes)
    if unknown := [value.name for value in graph.inputs if value.name in inputs and value.shape is None]:
        raise SurgeryError(f"The shape of {listing(map(repr, unknown))} is not known. Give it in extract's 'shapes'.")
    infer_shapes(model)
    report.changed("cut off a node", before - len(graph))


def _named(name: str, tensors: Mapping[str, ir.Value], graph: ir.Graph) -> ir.Value:
    if name not in tensors:
        node = next((node for node in graph if node.name == name), None)
        computed = (each for each, value in tensors.items() if not is_constant(value))
        fix = (
            f"{suggest(name, computed)} Earlier passes may rename or remove tensors, so extract is best put first."
            if node is None
            else f"That is a node: name its output, {listing(repr(value.name) for value in node.outputs)}."
        )
        raise SurgeryError(f"extract finds no tensor '{name}'. {fix}")
    if tensors[name].type is None:
        raise SurgeryError(f"The type of '{name}' is not known, as it follows a plugin op. Cut at another tensor.")
    return tensors[name]
