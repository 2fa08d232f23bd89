"""Tries the passes of `convert` on a copy of a model, to learn which of them moves each node to the DLA."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from surgery.commands.check.findings import Finding
from surgery.dla.comparison import Latency
from surgery.dla.devices import full_precision_nodes, is_quantized
from surgery.dla.partition import Policy
from surgery.dla.placement import Placement
from surgery.dla.target import Target
from surgery.graph.constants import is_weight
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA
from surgery.graph.nodes import VIEWS, connected, is_op, label
from surgery.graph.origins import SOURCE_NODE
from surgery.graph.shapes import dynamic_inputs
from surgery.passes.approximating.finding import find_sites
from surgery.passes.base import Context
from surgery.passes.catalog import Approximate, ConvertDtype, FoldBatchnorm, LowerForDla, Simplify, StripQdq
from surgery.passes.estimating import BuildFlags, latency_of
from surgery.passes.placement import profitable_policy
from surgery.passes.prediction import predict
from surgery.reasons import Code, Reason
from surgery.report import PassReport

PIN_SHAPES = "--shape"
_OTHER_FLOATS = {ir.DataType.DOUBLE, ir.DataType.BFLOAT16}


class Converted(NamedTuple):
    placement: Placement
    latency: Latency | None


def try_the_passes(
    model: ir.Model, target: Target, found: dict[ir.Node, Finding], before: Latency | None, *, predicts: bool
) -> Converted | None:
    """Records in `found` the pass that helps each node. With `predicts`, returns the state after them, if it can."""
    fallbacks = {label(node): node for node, each in found.items() if _could_be_better(each)}

    def fixed(names: Iterable[str], by: str) -> None:
        for name in list(names):
            node = fallbacks.pop(name)
            found[node] = replace(found[node], help=by)

    if dynamic_inputs(model):
        fixed(fallbacks, PIN_SHAPES)
        return None
    kept = set(map(label, full_precision_nodes(model, strongly_typed=False)))  # FP32 on purpose, among other types
    fallbacks = {name: node for name, node in fallbacks.items() if name not in kept}
    fixed((name for name, node in fallbacks.items() if _needs_fp16(node, found[node])), ConvertDtype.pass_name)

    trial, approximable = model.clone(), set[str]()
    precision = "fp16" if before is None else before.result.costs.precision
    off_dla = (*map(label, filter(KEEP_OFF_DLA.get, model.graph)), *kept)
    context = Context(target, PassReport(""), precision, off_dla=off_dla)
    for node in trial.graph:
        if label(node) in kept:
            KEEP_FP32.set(node, Reason(Code.NEEDS_FP32, "the model has it in FP32"))
        else:
            KEEP_FP32.clear(node)  # convert-dtype decides that anew
    strips = [StripQdq()] if is_quantized(model) and not target.strongly_typed else []
    for step in (*strips, Simplify(keep_fused=True), FoldBatchnorm(), lowering := LowerForDla()):
        context = replace(context, report=PassReport(step.pass_name))
        if step.unmet_precondition(trial, context) is None:
            if step is lowering:
                approximable = {label(node) for site in find_sites(trial.graph) for node in site.nodes}
            step.run(trial, context)
        on_gpu, with_caveats = _still_falling_back(trial, target)
        if step is lowering:  # it is the last pass, and a caveat is better than the GPU
            with_caveats -= {name for name, node in fallbacks.items() if found[node].place.device == "gpu"}
        fixed(fallbacks.keys() - on_gpu - with_caveats, step.pass_name)
    for name, node in fallbacks.items():
        found[node] = replace(found[node], declined=context.report.left_alone.get(name))
    if any(value.dtype in _OTHER_FLOATS for node in model.graph for value in node.outputs):
        return None
    if not predicts and not (approximable & fallbacks.keys() and any(map(_is_attention, trial.graph))):
        fixed(approximable & fallbacks.keys(), Approximate.pass_name)
        return None
    converted = predict(trial, target, replace(profitable_policy(context, ()), fp16_follows=True))
    build = BuildFlags(precision, converted=True, fp16_follows=True)
    latency = latency_of(trial, converted.partition, build, original=before)
    if not (latency and latency.dla_is_a_poor_choice and any(map(_is_attention, trial.graph))):  # it would stay cut up
        fixed(approximable & fallbacks.keys(), Approximate.pass_name)
    return Converted(converted.placement(), latency)


def _is_attention(node: ir.Node) -> bool:
    """Whether the node is an Attention op, or multiplies one computed matrix by another."""
    return is_op(node, "Attention") or (is_op(node, "MatMul", "Einsum") and not any(map(is_weight, node.inputs)))


def _could_be_better(finding: Finding) -> bool:
    place = finding.place
    falls_back = place.device == "gpu" and not place.is_off_by_choice and not place.folded
    return falls_back or place.caveat is not None or place.is_due_to(Code.NEEDS_FP32)


def _needs_fp16(node: ir.Node, finding: Finding) -> bool:
    return finding.place.is_due_to(Code.NEEDS_FP32) or any(value.dtype in _OTHER_FLOATS for value in connected(node))


def _still_falling_back(model: ir.Model, target: Target) -> tuple[set[str], set[str]]:
    """Returns the names of the nodes on the GPU and of those with a caveat. A rewritten node has its source's name."""
    on_gpu, with_caveats = set[str](), set[str]()
    for node, place in predict(model, target, Policy(fp16_follows=True, caveats=True)).partition.places.items():
        origin = SOURCE_NODE.get(node)
        leads_to_an_op = origin is not None and is_op(node, *VIEWS) and origin.op_type not in (*VIEWS, "Transpose")
        if (place.device == "gpu" and not leads_to_an_op) or place.caveat:
            (with_caveats if place.caveat else on_gpu).add(label(node) if origin is None else origin.name)
    return on_gpu, with_caveats
