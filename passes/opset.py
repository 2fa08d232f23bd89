"""Changing a model's opset with ONNX's converter, and putting right what the converter gets wrong."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError, brief
from surgery.graph.constants import array_of
from surgery.graph.interface import checker_complaint, normalize
from surgery.graph.lineage import hand_on_lineage
from surgery.graph.nodes import attribute, connected, input_at, is_op, label, schema_of, values, walk
from surgery.graph.origins import hand_on_origin
from surgery.graph.outline import Outline
from surgery.graph.rewrite import Declined, known, need
from surgery.graph.scales import restore_scales, scales_by_name
from surgery.graph.shapes import infer_shapes, outgrown_axes, rank_of, static_shape
from surgery.graph.windows import windows_of
from surgery.report import PassReport

_SHELTER = "surgery.plugin"  # the converter stops at an unknown op in the standard domain, and skips other domains


def convert_opset(model: ir.Model, opset: int, report: PassReport) -> bool:
    """Bring the model to an opset. If that fails it stays as it was, and the report says why."""
    old = model.opset_imports[""]
    if old == opset:
        return True
    try:
        converted = _converted(model, old, opset)
    except (
        Declined,
        SurgeryError,
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as why:
        report.note(f"The opset stays {old}, not {opset}, because {brief(why).rpartition('failed: ')[2]}.")
        return False
    restore_scales(converted.graph, scales_by_name(model.graph))
    sources = {node.outputs[0].name: node for node in model.graph}
    for node in converted.graph:
        hand_on_origin(sources.get(node.outputs[0].name, node), node)
    model.graph = converted.graph
    model.ir_version = converted.ir_version
    report.changed(f"converted opset {old} to {opset}")
    return True


def _converted(model: ir.Model, old: int, opset: int) -> ir.Model:
    need(not model.functions, "the model has local functions, which simplify would inline")
    copy = Outline.of(model).model()
    sheltered = [node for node in walk(copy.graph) if node.domain == "" and schema_of(node, copy.opset_imports) is None]
    for node in walk(copy.graph):
        if node in sheltered:
            node.domain, copy.opset_imports[_SHELTER] = _SHELTER, 1
        elif is_op(node, "Hardmax") and old < 13 <= opset:
            last = known(rank_of(node.inputs[0]), f"the rank of '{label(node)}' is not known") - 1
            need(attribute(node, "axis", 1) in (-1, last), f"'{label(node)}' would change its meaning")
        elif is_op(node, "AveragePool") and (old < 19) != (opset < 19):
            need(not _varies_at_19(node), f"runtimes treat the windows of '{label(node)}' otherwise from opset 19 on")
    before = Outline.of(copy)
    result = Outline(onnx.version_converter.convert_version(before.proto, opset), before.tensors).into_model()
    minimum = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    result.ir_version = max(model.ir_version, minimum)
    if old < 11 <= opset:
        for node in walk(result.graph):
            if is_op(node, "Resize"):
                _restore_old_resize(node)
    normalize(result)
    _restore_annotations(model, result)
    infer_shapes(result)
    if (complaint := checker_complaint(Outline.of(result))) and not checker_complaint(before):
        raise Declined(f"the converted model is not valid: {complaint}")
    for node in walk(result.graph):
        node.domain = "" if node.domain == _SHELTER else node.domain
    result.opset_imports.pop(_SHELTER, None)
    return result


def _varies_at_19(pool: ir.Node) -> bool:
    """Whether it counts a window that passes its padded input, or its auto_pad would be negative."""
    if attribute(pool, "auto_pad", "NOTSET").startswith("SAME"):
        static = None not in map(static_shape, connected(pool))
        return static and any(each.after < 0 for each in windows_of(pool))
    counts_padding = attribute(pool, "count_include_pad") and not attribute(pool, "ceil_mode")
    return bool(counts_padding and outgrown_axes(pool))


def _restore_old_resize(node: ir.Node) -> None:
    """Before opset 11, Resize and Upsample had one grid, which is not the new default."""
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    if attribute(node, "mode", "nearest") == "nearest":
        scales = array_of(input_at(node, 2))
        shrinks = scales is not None and bool((scales < 1).any())
        need(not (shrinks and scales is not None and (scales > 1).any()), f"'{label(node)}' both shrinks and enlarges")
        node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _restore_annotations(model: ir.Model, result: ir.Model) -> None:
    """The converter drops metadata, and writes types and shapes of its own."""
    result.graph.doc_string = model.graph.doc_string
    result.graph.metadata_props.update(model.graph.metadata_props)
    originals = {value.name: value for value in values(model.graph)}
    for value in values(result.graph):
        if (old := originals.get(value.name)) is None:
            continue
        hand_on_lineage(old, value)
        value.doc_string = old.doc_string
        value.metadata_props.update(old.metadata_props)
        producer, old_producer = value.producer(), old.producer()
        if producer is None or schema_of(producer, result.opset_imports) is None:
            value.type, value.shape = old.type, old.shape
        if producer is not None and old_producer is not None:
            producer.metadata_props.update(old_producer.metadata_props)
