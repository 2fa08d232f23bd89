"""Finds a model's NMS plugins, and applies the rule for each."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.nodes import values, walk
from surgery.graph.provenance import PROVENANCE
from surgery.graph.rewrite import Builder, Replacement, Rule, need, rewrite
from surgery.graph.shapes import infer_shapes, static_shape
from surgery.passes.legalizing.helpers import cast
from surgery.passes.nms.batched import batched_nms, mmdeploy_nms
from surgery.passes.nms.efficient import efficient_nms, efficient_nms_indices
from surgery.passes.prediction import fold_constants
from surgery.report import PassReport

_FIRST_OPSET = 11
_PLUGINS = {
    "EfficientNMS_TRT": efficient_nms,
    "EfficientNMS_ONNX_TRT": efficient_nms_indices,
    "BatchedNMS_TRT": batched_nms,
    "BatchedNMSDynamic_TRT": batched_nms,
    "TRTBatchedNMS": mmdeploy_nms,
}


def has_nms_plugin(model: ir.Model) -> bool:
    return bool(_plugins(model))


def replace_nms_plugins(model: ir.Model, report: PassReport) -> None:
    domains = tuple({node.domain for node in _plugins(model)})
    shapes: dict[ir.Value, ir.Shape] = {}

    def replaced(b: Builder, node: ir.Node) -> Replacement:
        if node.op_identifier() in model.functions:
            return None
        for value in shapes.keys() & node.inputs:  # only now, as the driver has inferred the nodes before it again
            value.shape = shapes[value]
        return _replacement(b, node)

    rules = [Rule((op_type,), replaced, f"replaced a plugin ({op_type})", domains) for op_type in _PLUGINS]
    while has_nms_plugin(model):  # one plugin's replacement may give the next one its shapes
        report.left_alone.clear()
        shapes = _input_shapes(model)
        if not rewrite(model, rules, report, declined="stays a plugin"):
            break
        infer_shapes(model)
    used = {node.domain for node in walk(model.graph)} | {function.domain for function in model.functions.values()}
    for domain in set(domains) - used - {""}:
        model.opset_imports.pop(domain, None)
    if report.changes:
        report.note(
            "The replacement follows the plugin's source code, and was not compared with the plugin itself. "
            "'passes replace-nms-plugins' lists the known differences."
        )


def _plugins(model: ir.Model) -> list[ir.Node]:
    """TensorRT finds a plugin by its op type, in any domain. A local function of that name is not a plugin."""
    named = (node for node in walk(model.graph) if node.op_type in _PLUGINS)
    return [node for node in named if node.op_identifier() not in model.functions]


def _input_shapes(model: ir.Model) -> dict[ir.Value, ir.Shape]:
    """Returns the shapes of the plugins' inputs, if some show only once a copy's shape arithmetic is folded."""
    if all(value is None or static_shape(value) for node in _plugins(model) for value in node.inputs):
        return {}
    copy = model.clone()
    twins = list(zip(_plugins(model), _plugins(copy), strict=True))
    for value in values(copy.graph):
        PROVENANCE.clear(value)  # the copy's frozen weights may be folded
    fold_constants(copy)
    pairs = (pair for node, twin in twins for pair in zip(node.inputs, twin.inputs, strict=True))
    return {own: ir.Shape(shape) for own, folded in pairs if own is not None and (shape := static_shape(folded))}


def _replacement(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Returns the plugin's results, each in the type that the model declares for it, or else in the plugin's own."""
    need(b.opsets[""] >= _FIRST_OPSET, f"its replacement needs opset {_FIRST_OPSET}, and the model has {b.opsets['']}")
    results = _PLUGINS[node.op_type](b, node)
    need(len(node.outputs) == len(results), f"it has {len(node.outputs)} outputs, and the plugin gives {len(results)}")
    return [cast(b, new, old.dtype or dtype) for old, (new, dtype) in zip(node.outputs, results, strict=True)]
