"""Changes a model's opset: upwards with ONNX's converter, whose mistakes it corrects, and downwards node by node."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx.version_converter import ConvertError, convert_version

from surgery.errors import SurgeryError, brief
from surgery.graph.constants import FLOATS, array_of, ints_of, is_constant, scalar_of
from surgery.graph.interface import checker_error, normalize
from surgery.graph.nodes import (
    attribute,
    connected,
    drop_if_unused,
    input_at,
    is_op,
    label,
    remove_if_dead,
    schema_of,
    values,
    walk,
)
from surgery.graph.provenance import copy_provenance, is_frozen
from surgery.graph.restoring import NamedNodes
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import disputed_axes, infer_shapes, outgrown_axes, rank_of, static_shape
from surgery.graph.snapshot import Snapshot
from surgery.graph.windows import windows_of

REDUCTIONS = (
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
_NEWEST = 29  # the last opset whose changes `_lower_node` knows
# ONNX's converter stops at an unknown op in the standard domain but skips other domains, so such ops move here.
_PLUGIN_DOMAIN = "surgery.plugin"
HARMLESS = ("saturate", "round_mode")  # attributes that matter only to 8-bit floats, which older opsets lack
_FIRST_OPSET_OF_VALUE = {"wrap": 19, "half_pixel_symmetric": 19, "max": 18, "min": 18, "mean": 29}  # of attributes
_ENUM_ATTRIBUTES = {
    "Pad": "mode",
    "Resize": "coordinate_transformation_mode",
    "ScatterElements": "reduction",
    "ScatterND": "reduction",
}


@functools.cache
def first_opset(op_type: str) -> int | None:
    """Returns the opset that introduced a standard op, or None if there is no such op."""
    versions = range(1, onnx.defs.onnx_opset_version() + 1)
    return next((version for version in versions if onnx.defs.has(op_type, version)), None)


def has_default(node: ir.Node, name: str, opsets: Mapping[str, int]) -> bool:
    """Whether the node would mean the same without this attribute."""
    schema, value = schema_of(node, opsets), attribute(node, name)
    if name == "dilations":
        return all(step == 1 for step in value)
    if schema is None or name not in schema.attributes or not (default := schema.attributes[name].default_value).type:
        return False
    return bool(value == ir.serde.deserialize_attribute(default).value)


def change_opset(model: ir.Model, opset: int) -> None:
    """Converts the model in place. If it has no exact equivalent there, raises `MatchFailure` and changes nothing."""
    old = model.opset_imports[""]
    need(not model.functions, "the model has local functions, which simplify would inline")
    for node in walk(model.graph) if (old < 19) != (opset < 19) else ():
        if is_op(node, "AveragePool"):
            need(not _varies_at_19(node), f"runtimes compute '{label(node)}' differently from opset 19 on")
    try:
        converted = _raised(model, old, opset) if opset > old else _lowered(model, opset)
    except (SurgeryError, RuntimeError, ConvertError, onnx.shape_inference.InferenceError) as why:
        raise MatchFailure(brief(why).rpartition("failed: ")[2]) from None
    NamedNodes(model.graph).restore(converted.graph)
    model.graph, model.ir_version = converted.graph, converted.ir_version


def _lowered(model: ir.Model, opset: int) -> ir.Model:
    """Returns a copy in an older opset. Only inputs and attributes change, so newer ops must be gone already."""
    copy, opsets = model.clone(), dict(model.opset_imports)
    for node in list(walk(copy.graph)):
        if node.domain == "" and (schema := schema_of(node, opsets)) is not None and schema.since_version > opset:
            need(schema.since_version <= _NEWEST, f"opset {schema.since_version} has changed {node.op_type}")
            _lower_node(node, opsets, opset)
    copy.opset_imports[""] = opset
    _need_valid(copy, Snapshot.of(model))
    return copy


def _lower_node(node: ir.Node, opsets: Mapping[str, int], opset: int) -> None:
    what = f"the {node.op_type} node '{label(node)}'"
    older = known(schema_of(node, {"": opset}), f"that opset has no op for {what}")
    if is_op(node, *REDUCTIONS) and older.max_input == 1:
        axes = input_at(node, 1)
        need(axes is None or (is_constant(axes) and not is_frozen(axes)), f"the axes of {what} are computed or frozen")
        if listed := ints_of(axes):
            node.attributes.add(ir.AttrInt64s("axes", listed))
            node.attributes.pop("noop_with_empty_axes", None)
        _keep_inputs(node, 1)
    elif is_op(node, "GridSample") and opset < 20:
        need(rank_of(node.inputs[0]) in (4, None), f"{what} does not work on images")
        mode = attribute(node, "mode", "linear")
        node.attributes.add(ir.AttrString("mode", mode if mode == "nearest" else f"bi{mode}"))
    elif is_op(node, "DFT") and opset < 20:
        axis = -2 if input_at(node, 2) is None else known(scalar_of(node.inputs[2]), f"the axis of {what} is computed")
        node.attributes.add(ir.AttrInt64("axis", int(axis)))
        _keep_inputs(node, 2)
    elif is_op(node, "Mod") and opset < 28:
        need(attribute(node, "fmod") or node.outputs[0].dtype not in FLOATS, f"{what} floors a quotient of floats")
    elif is_op(node, "GroupNormalization"):
        raise MatchFailure(f"the scale of {what} had another meaning before opset 21")
    elif is_op(node, "MaxPool", "AveragePool", "LpPool") and opset < 22 <= opsets[""] and attribute(node, "ceil_mode"):
        need(not disputed_axes(node), f"{what} would get one more window")
    elif setting := attribute(node, _ENUM_ATTRIBUTES.get(node.op_type, "")):
        need(_FIRST_OPSET_OF_VALUE.get(setting, 0) <= opset, f"{what} uses '{setting}'")
    need(not any(node.inputs[older.max_input :]), f"{what} has an input that the opset lacks")
    _keep_inputs(node, older.max_input)
    for name in [name for name in node.attributes if name not in older.attributes]:
        need(name in HARMLESS or has_default(node, name, opsets), f"{what} has {name}={attribute(node, name)}")
        del node.attributes[name]


def _keep_inputs(node: ir.Node, count: int) -> None:
    dropped = [value for value in node.inputs[count:] if value is not None]
    node.resize_inputs(min(count, len(node.inputs)))
    for value in dropped:
        if (producer := value.producer()) is None:
            drop_if_unused(value)
        else:
            remove_if_dead(producer)


def _need_valid(result: ir.Model, before: Snapshot) -> None:
    if (complaint := checker_error(Snapshot.of(result))) and not checker_error(before):
        raise MatchFailure(f"the converted model is not valid: {complaint}")


def _raised(model: ir.Model, old: int, opset: int) -> ir.Model:
    copy = Snapshot.of(model).model()
    plugins = [node for node in walk(copy.graph) if node.domain == "" and schema_of(node, copy.opset_imports) is None]
    for node in walk(copy.graph):
        if node in plugins:
            node.domain, copy.opset_imports[_PLUGIN_DOMAIN] = _PLUGIN_DOMAIN, 1
        elif is_op(node, "Hardmax") and old < 13 <= opset:
            last = known(rank_of(node.inputs[0]), f"the rank of '{label(node)}' is not known") - 1
            need(attribute(node, "axis", 1) in (-1, last), f"'{label(node)}' would change its meaning")
        elif is_op(node, "Pad") and attribute(node, "mode", "constant") != "constant":
            node.attributes.pop("value", None)  # it means nothing in this mode, and the converter would leave it
    before = Snapshot.of(copy)
    result = Snapshot(convert_version(before.proto, opset), before.tensors).into_model()
    minimum = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    result.ir_version = max(model.ir_version, minimum)
    if old < 11 <= opset:
        for node in walk(result.graph):
            if is_op(node, "Resize"):
                _restore_old_resize(node)
    normalize(result)
    _restore_annotations(model, result)
    infer_shapes(result)
    _need_valid(result, before)
    for node in walk(result.graph):
        node.domain = "" if node.domain == _PLUGIN_DOMAIN else node.domain
    result.opset_imports.pop(_PLUGIN_DOMAIN, None)
    return result


def _varies_at_19(pool: ir.Node) -> bool:
    """Whether the pool averages a window that extends past its padded input, or its auto_pad would be negative."""
    if attribute(pool, "auto_pad", "NOTSET").startswith("SAME"):
        static = None not in map(static_shape, connected(pool))
        return static and any(each.after < 0 for each in windows_of(pool))
    counts_padding = attribute(pool, "count_include_pad") and not attribute(pool, "ceil_mode")
    return bool(counts_padding and outgrown_axes(pool))


def _restore_old_resize(node: ir.Node) -> None:
    """Sets the sampling grid that Resize and Upsample had before opset 11, which is not the default after it."""
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    if attribute(node, "mode", "nearest") == "nearest":
        scales = array_of(input_at(node, 2))
        shrinks = scales is not None and bool((scales < 1).any())
        need(not (shrinks and scales is not None and (scales > 1).any()), f"'{label(node)}' both shrinks and enlarges")
        node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _restore_annotations(model: ir.Model, result: ir.Model) -> None:
    """Restores the metadata that ONNX's converter drops, and the types and shapes that it overwrites."""
    result.graph.doc_string = model.graph.doc_string
    result.graph.metadata_props.update(model.graph.metadata_props)
    originals = {value.name: value for value in values(model.graph)}
    for value in values(result.graph):
        if (old := originals.get(value.name)) is None:
            continue
        copy_provenance(old, value)
        value.doc_string = old.doc_string
        value.metadata_props.update(old.metadata_props)
        producer, old_producer = value.producer(), old.producer()
        if producer is None or schema_of(producer, result.opset_imports) is None:
            value.type, value.shape = old.type, old.shape
        if producer is not None and old_producer is not None:
            producer.metadata_props.update(old_producer.metadata_props)
