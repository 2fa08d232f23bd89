"""Converts a model to onnx-graphsurgeon and back, and restores the metadata that the conversion drops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph import wire
from surgery.graph.nodes import walk
from surgery.graph.snapshot import Snapshot, bytes_of, proto_tensors


def through_graphsurgeon(model: ir.Model, edit: Callable[[Any], Any]) -> None:
    try:
        import onnx_graphsurgeon as gs
    except ImportError:
        raise SurgeryError("This pass needs onnx-graphsurgeon. Run: pip install onnx-graphsurgeon") from None
    snapshot = Snapshot.of(model)
    if sum(tensor.nbytes for tensor in snapshot.tensors) > wire.PROTOBUF_LIMIT:
        raise SurgeryError(
            "The model is too large for onnx-graphsurgeon, which loads it whole. Write the pass on onnx-ir."
        )
    for tensor in proto_tensors(snapshot.proto):
        if (held := snapshot.held(tensor)) is not None:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = bytes_of(held)
    graph = gs.import_onnx(snapshot.proto)
    returned = edit(graph)
    graph = returned if isinstance(returned, gs.Graph) else graph
    edited = Snapshot(gs.export_onnx(graph.toposort(), do_type_check=False)).into_model()

    edited.graph.metadata_props.update(model.graph.metadata_props)
    for domain, version in model.opset_imports.items():
        edited.opset_imports.setdefault(domain, version)
    before = {node.name: node for node in walk(model.graph) if node.name}
    for node in walk(edited.graph):
        edited.opset_imports.setdefault(node.domain, 1)
        if (old := before.get(node.name or "")) is not None:
            node.doc_string = old.doc_string
            node.metadata_props.update(old.metadata_props)
    adopt(model, edited)


def adopt(model: ir.Model, result: object) -> None:
    """Gives `model` the graph of the model or graph that a pass returned, if it returned one. The metadata stays."""
    if isinstance(result, onnx.ModelProto):
        result = Snapshot.of(result).model()
    if isinstance(result, ir.Model) and result is not model:
        model.graph = result.graph
        model.functions.clear()
        model.functions.update(result.functions)
    elif isinstance(result, ir.Graph):
        model.graph = result
