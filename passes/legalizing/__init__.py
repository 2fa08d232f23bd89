"""The legalize pass, which rewrites nodes that the target's TensorRT would misread or reject.

`simplify` applies the same rules early, so that later passes measure and lower the nodes that the rules create. The
pass manager runs this pass last if anything is left to do, because FP16 types and constraints exist only by then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import onnx_ir as ir

from surgery.dla.buildable import find_problems, problem_of
from surgery.dla.devices import full_precision_nodes
from surgery.dla.target import Target
from surgery.graph.constants import FLOATS
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA
from surgery.graph.interface import inline_functions
from surgery.graph.nodes import attribute, is_op, label, remove_if_dead, schema_of, walk
from surgery.graph.opsets import first_opset
from surgery.graph.origins import EXPANDED_FROM, is_part_of_fp32_op
from surgery.graph.recurrence import put_time_first
from surgery.graph.rewrite import Builder, Replacement, Rule, rewrite
from surgery.passes.base import Context
from surgery.passes.legalizing import attributes, definitions, layers, norms, quantizers, runtime, sequences, uint8
from surgery.passes.legalizing.bodies import written_as_its_function
from surgery.passes.opset import convert_opset
from surgery.passes.placement import profitable_policy
from surgery.passes.prediction import predict
from surgery.passes.simplifying import folding
from surgery.passes.simplifying.fusion import settled_a_ceil_mode
from surgery.passes.simplifying.identities import resolved_a_cast_like
from surgery.passes.simplifying.naming import name_nodes
from surgery.quant.explicit import HALF_OPSET
from surgery.reasons import Code, Reason
from surgery.report import PassReport

_BF16_OPSET = 22  # the first in which Conv takes BF16
_OLD_GRID_OPSET = 19  # the last that calls GridSample's cubic mode 'bicubic'
_DEFINITIONS = [*norms.RULES, *definitions.RULES, *sequences.RULES, resolved_a_cast_like, written_as_its_function]
_APPROXIMABLE = ("Gelu", "GroupNormalization", "LayerNormalization", "Mish", "RMSNormalization")
_LATE = [norms.given_fp32_parameters, put_time_first, settled_a_ceil_mode, *quantizers.EXPLICIT_DEFAULTS]
_SPLIT = frozenset(op_type for each in layers.RULES for op_type in each.op_types)


def last_opset(model: ir.Model, target: Target) -> int:
    """Returns the newest opset in which the target parses this model correctly."""
    last, opset = target.max_opset, model.opset_imports[""]
    for node in walk(model.graph) if opset > _OLD_GRID_OPSET else ():
        if opset >= _BF16_OPSET and any(value.dtype == ir.DataType.BFLOAT16 for value in node.outputs):
            return max(last, _BF16_OPSET)
        if is_op(node, "GridSample") and attribute(node, "mode") == "cubic" and not target.parser.reads_linear_grid:
            last = min(last, _OLD_GRID_OPSET)
    return last


def rules(model: ir.Model, target: Target, *, keep_fused: bool = False) -> list[Rule]:
    """Returns the rules that are valid whatever passes follow. They skip nodes that the target accepts as they are."""
    last, opsets = last_opset(model, target), model.opset_imports

    def has_a_problem(node: ir.Node) -> bool:
        return problem_of(node, target, opsets) is not None

    def changed_after_the_last_opset(node: ir.Node) -> bool:
        return opsets[""] > last and (schema := schema_of(node, opsets)) is not None and schema.since_version > last

    def needs_a_definition(node: ir.Node) -> bool:
        if schema_of(node, opsets) is None or (keep_fused and node.op_type in _APPROXIMABLE):
            return False  # with no schema, it is a plugin op that only has the name of a later standard one
        return (first_opset(node.op_type) or 0) > last or has_a_problem(node)

    by_attribute = [*attributes.RULES, replace(layers.split_a_norm, op_types=("MeanVarianceNormalization",))]
    every = [
        *_only(by_attribute, lambda node: changed_after_the_last_opset(node) or has_a_problem(node)),
        *_only(_DEFINITIONS, needs_a_definition),
        *runtime.RULES,
        *uint8.RULES,
        *_only([uint8.cast_bytes_through_floats], has_a_problem),
    ]
    return list(map(_remembering_names, every))


def lower_opset(model: ir.Model, target: Target, report: PassReport) -> None:
    """Lowers the opset for the target. Call it after `rules` have removed what the older opset lacks."""
    convert_opset(model, min(model.opset_imports[""], last_opset(model, target)), report)
    if not any(node.domain == runtime.DOMAIN for node in walk(model.graph)):
        model.opset_imports.pop(runtime.DOMAIN, None)


def has_work(model: ir.Model, context: Context, *, keep_qdq: bool) -> bool:
    """Returns whether `legalize` would change the model. Most models are ruled out without a trial rewrite."""
    target, needs_splitting = context.target, _splitting_test(model, context.target)
    if model.functions or model.opset_imports[""] > last_opset(model, target) or _unconstrained_parts(model, context):
        return True
    if any(node.op_type in _SPLIT and needs_splitting(node) for node in walk(model.graph)):
        return True
    if not find_problems(model, target):
        return False
    return bool(_rewrite(model.clone(), replace(context, report=PassReport("")), keep_qdq=keep_qdq))


def legalize(model: ir.Model, context: Context, *, keep_qdq: bool) -> None:
    report = context.report
    report.changed("inlined a function", inline_functions(model))
    report.changed("named a node", name_nodes(model))
    _rewrite(model, context, keep_qdq=keep_qdq)
    for node in _unconstrained_parts(model, context):
        KEEP_FP32.set(node, Reason(Code.NEEDS_FP32, "TensorRT computes the op that it is a part of in FP32"))
        report.changed("pinned a node to FP32")
    lower_opset(model, context.target, report)


def split_ahead_of_placement(model: ir.Model, context: Context) -> None:
    """Splits each Gemm that place-layers will keep on the GPU, such as the classifier of a transformer.

    `legalize` would do the same at the end, but verifying it there costs three more runs of the model.
    """
    gemms = {node for node in model.graph if is_op(node, "Gemm") and layers.is_several_layers(node, context.target)}
    if not gemms or not context.placement_follows:
        return
    found = predict(model, context.target, profitable_policy(context, context.on_dla))
    on_gpu = found.moved().keys()
    rewrite(model, _only([_remembering_names(layers.split_a_gemm)], (gemms & on_gpu).__contains__), context.report)


def _rewrite(model: ir.Model, context: Context, *, keep_qdq: bool) -> int:
    """Returns the number of changes."""
    target, opsets = context.target, model.opset_imports
    # The parser reads a node even if nothing needs it.
    dead = sum(len(remove_if_dead(node)) for node in reversed(find_problems(model, target)))
    context.report.changed("removed a dead node", dead)
    late = [*_LATE, *(() if keep_qdq else quantizers.REPAIRS)]
    late += [quantizers.given_an_fp32_scale] * (min(opsets[""], target.max_opset) < HALF_OPSET)
    every = [
        *_only(folding.rules(model, 0), _may_be_a_parameter),
        *rules(model, target),
        *_only(late, lambda node: problem_of(node, target, opsets) is not None),
        *_only(layers.RULES, _splitting_test(model, target)),
    ]
    made = rewrite(model, every, context.report, progress=context.progress)
    # This rewrite is exact but slow, so it is used only if the model would otherwise build and give wrong results.
    if all(problem.kind != "rejected" for problem in find_problems(model, target).values()):
        made += rewrite(model, [quantizers.shifted_uint8_into_int8], context.report)
    return dead + made


def _splitting_test(model: ir.Model, target: Target) -> Callable[[ir.Node], bool]:
    """Returns a test for the nodes that must be split into single layers, because a constraint reaches only one."""
    mixes_types = bool(full_precision_nodes(model, strongly_typed=False))  # the build then constrains each FP32 node

    def needs_splitting(node: ir.Node) -> bool:
        by_type = mixes_types and node.graph is model.graph and node.outputs[0].dtype == ir.DataType.FLOAT
        constrained = KEEP_OFF_DLA.get(node) or (not target.strongly_typed and (by_type or KEEP_FP32.get(node)))
        return bool(constrained and layers.is_several_layers(node, target)) or layers.may_overflow_unseen(node, target)

    return needs_splitting


def _may_be_a_parameter(node: ir.Node) -> bool:
    """Selects integer nodes to fold: many rules need constant axes, sizes and indices. Float weights stay unfolded."""
    return node.op_type != "Constant" and all(value.dtype not in FLOATS for value in node.outputs)


def _remembering_names(each: Rule) -> Rule:
    """Wraps a rule so that the user's name patterns for a node also match the nodes that replace it."""

    def apply(b: Builder, node: ir.Node) -> Replacement:
        replacement = each.apply(b, node)
        for new in b.nodes:
            EXPANDED_FROM.set(new, EXPANDED_FROM.get(node) or label(node))
        return replacement

    return replace(each, apply=apply)


def _only(some: Iterable[Rule], condition: Callable[[ir.Node], bool]) -> list[Rule]:
    def guarded(each: Rule) -> Rule:
        return replace(each, apply=lambda b, node: each.apply(b, node) if condition(node) else None)

    return list(map(guarded, some))


def _unconstrained_parts(model: ir.Model, context: Context) -> list[ir.Node]:
    """Returns the FP32 parts of decomposed normalizations that a weakly typed build would still run in FP16."""
    parts = () if context.target.strongly_typed else filter(is_part_of_fp32_op, model.graph)
    return [node for node in parts if node.outputs[0].dtype == ir.DataType.FLOAT and not KEEP_FP32.get(node)]
