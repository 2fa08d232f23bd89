"""Recognizes a model that is already quantized, and prepares a float one for INT8."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.nodes import QUANTIZERS, walk
from surgery.passes.base import Context
from surgery.passes.opset import convert_opset
from surgery.passes.simplifying.naming import name_nodes
from surgery.quant.explicit import HALF_OPSET, PER_CHANNEL_OPSET

RUNTIME_DOMAIN = "com.microsoft"  # where ONNX Runtime puts 16-bit pairs before opset 21


def is_quantizer(node: ir.Node) -> bool:
    return node.op_type in QUANTIZERS and node.domain in ("", RUNTIME_DOMAIN)


def computes_on_integers(node: ir.Node) -> bool:
    words = ("QLinear", "Integer", "DynamicQuantize", "QGemm")
    return node.domain in ("", RUNTIME_DOMAIN) and any(word in node.op_type for word in words)


def is_quantized_in_any_way(model: ir.Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(is_quantizer(node) or computes_on_integers(node) for graph in graphs for node in walk(graph))


def prepare_for_int8(model: ir.Model, context: Context) -> None:
    """Raises the opset so that Q/DQ can be written, and names the nodes so that a build can constrain their layers."""
    least = HALF_OPSET if context.target.strongly_typed else PER_CHANNEL_OPSET
    convert_opset(model, max(model.opset_imports[""], least), context.report)
    context.report.changed("named a node", name_nodes(model))
