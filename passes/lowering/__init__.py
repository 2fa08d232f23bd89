"""The lower-for-dla pass: exact rewrites, where the support checks refuse a node and accept its replacement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from surgery.dla.placement import is_quantized
from surgery.dla.support import refusal
from surgery.dla.targets import Dla, Target
from surgery.errors import listing
from surgery.graph.nodes import VIEWS, is_op
from surgery.graph.rewrite import Builder, Declined, Replacement, Rule, rewrite
from surgery.graph.shapes import dynamic_inputs
from surgery.passes.base import Context
from surgery.passes.lowering import dense, pooling


def obstacle(model: ir.Model, target: Target) -> str | None:
    """Why no rewrite could put any of this model on the DLA."""
    if target.dla is None:
        return f"target {target.name} has no DLA"
    dynamic = dynamic_inputs(model)
    if dynamic and len(dynamic) == len(model.graph.inputs):
        return f"the DLA needs static shapes. Pin {listing(repr(v.name) for v in dynamic)} with --shape or 'shapes'"
    if is_quantized(model) and not target.strongly_typed:
        return f"TensorRT {target.tensorrt} puts none of a Q/DQ model on the DLA"
    return None


def lower_for_dla(model: ir.Model, context: Context) -> None:
    assert context.target.dla is not None
    dla = replace(context.target.dla, ops_known=True)  # a DLA whose ops are not known is given Orin's
    rules = [_where_it_helps(each, dla, model) for each in (*pooling.rules(dla), *dense.rules(dla))]
    rewrite(model, rules, context.report, declined="stays on the GPU", progress=context.progress)


def _where_it_helps(lowering: Rule, dla: Dla, model: ir.Model) -> Rule:
    opsets: Mapping[str, int] = model.opset_imports

    def apply(b: Builder, node: ir.Node) -> Replacement:
        if node.graph is not model.graph or refusal(node, dla, opsets) is None:  # the DLA runs no subgraph
            return None
        replacement = lowering.apply(b, node)
        for new in b.nodes:
            if not is_op(new, *VIEWS) and (found := refusal(new, dla, opsets)) is not None:
                raise Declined(f"as a {new.op_type}, {found.reason}")
        return replacement

    return replace(lowering, apply=apply)
