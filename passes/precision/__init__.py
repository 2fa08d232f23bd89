"""The convert-dtype pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.errors import count, listing
from surgery.graph.constants import FLOATS, HALVES
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.nodes import QUANTIZERS, connected, is_op, is_random, label, schema_of, subgraphs, walk
from surgery.graph.provenance import frozen_among
from surgery.graph.rewrite import rewrite
from surgery.passes.base import Context
from surgery.passes.opset import convert_opset
from surgery.passes.precision.casts import avoid_casts
from surgery.passes.precision.digits import is_convolution, precision_hazards
from surgery.passes.precision.hazards import bf16_hazards, exceeds_fp32, fp16_hazards, misread_parameters
from surgery.passes.precision.integers import narrow_integers
from surgery.passes.precision.measuring import measure_ranges, runs_in_fp16
from surgery.passes.precision.peaks import keep_peaks
from surgery.passes.precision.plan import Plan, convertible_io
from surgery.passes.precision.search import Group, find_fp32_nodes
from surgery.passes.selection import kept_by, select
from surgery.passes.simplifying.folding import hoisted_a_constant
from surgery.passes.simplifying.naming import name_nodes
from surgery.reasons import Code, Reason
from surgery.report import PassReport
from surgery.runtime.ranges import Ranges

_FLOAT = ir.DataType.FLOAT
_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": _FLOAT}
_SAVES_CASTS = Reason(Code.SAVES_CASTS, "that saves casts between FP32 nodes")
_BF16_OPSET = 22  # the first in which Conv and pooling accept BF16


def convert_dtype(model: ir.Model, context: Context, to: str, keep_fp32: Sequence[str], *, keep_io: bool) -> None:
    report = context.report
    patterns = {node.outputs[0].name: each for node, each in select(walk(model.graph), keep_fp32, report).items()}
    if to == "bf16" and model.opset_imports[""] < _BF16_OPSET:
        if convert_opset(model, _BF16_OPSET, report) and context.target.max_opset < _BF16_OPSET:
            report.note(
                f"A BF16 Conv needs opset {_BF16_OPSET}. TensorRT {context.target.tensorrt} lists opsets up to "
                f"{context.target.max_opset}; the later ones mostly add types."
            )
    report.changed("named a node", name_nodes(model))  # the build addresses FP32 layers by name
    rewrite(model, [hoisted_a_constant], report)
    ranges = measure_ranges(model, context, to)
    narrow_integers(model, context, ranges)
    reasons = {label(n): Reason(Code.NEEDS_FP32, why) for n, why in _hazards(model.graph, context, to, ranges).items()}
    reasons |= {label(n): kept_by(p) for n in model.graph if (p := patterns.get(n.outputs[0].name))}
    reasons |= {label(n): why for n in model.graph if (why := KEEP_FP32.get(n)) and why.code is Code.ON_THE_CPU}
    if to != "keep":
        conversion = _Conversion(to, ranges, keep_io, context.objective.fallback == "gpu")
        if to == "fp32" or context.trial is None:
            made = conversion.apply(model, reasons)
        else:
            made = _within_tolerance(model, conversion, reasons, context)
        report.changes.update(made.changes)
        report.left_alone.update(made.left_alone)
    if to in ("keep", "fp32"):
        _constrain_to_fp32(model, context, reasons)


def _hazards(graph: ir.Graph, context: Context, to: str, ranges: Ranges) -> dict[ir.Node, str]:
    if to != "bf16" and not runs_in_fp16(context, to):
        return {}
    found = bf16_hazards(graph, ranges) if to == "bf16" else fp16_hazards(graph, ranges, trusted=context.real_data)
    found = precision_hazards(graph, ranges, trusted=context.real_data) | found
    if to in ("fp16", "bf16"):
        return found | misread_parameters(graph, context.target)
    return {node: why for node, why in found.items() if _float_types(node).isdisjoint(HALVES)}


@dataclass(frozen=True)
class _Conversion:
    to: str
    ranges: Ranges
    keep_io: bool
    saves_casts: bool  # it may keep a DLA layer between FP32 nodes in FP32 too

    def apply(self, model: ir.Model, reasons: Mapping[str, Reason]) -> PassReport:
        """Converts the model in place, except for the nodes named in `reasons`, which stay FP32."""
        dtype, report = _TYPES[self.to], PassReport("")
        plan = Plan(model, io_type=None if self.keep_io else dtype)
        nodes = [n for n in (walk(model.graph) if dtype == _FLOAT else model.graph) if _float_types(n) - {dtype}]
        kept: dict[ir.Node, Reason] = {}
        for node in nodes:
            if why := _why_types_are_fixed(node, model, self.to) or exceeds_fp32(node, self.ranges):
                report.declined(label(node), "keeps its types", why)
                continue
            io = convertible_io(node, model.opset_imports, FLOATS, dtype)
            if dtype != _FLOAT and io is not None and (frozen := frozen_among(_floats(node, {_FLOAT}))):
                kept[node] = frozen
            elif io is None and not is_op(node, "Cast", "Shape", "Size"):
                lacking = f"{node.op_type} takes no {self.to.upper()} in opset {model.opset_imports['']}"
                kept[node] = Reason(Code.NEEDS_FP32, lacking)
            elif dtype != _FLOAT and io is not None and label(node) in reasons:
                kept[node] = reasons[label(node)]
            elif io is not None:
                plan.choose(node, io, dtype)
            if node in kept and (io := convertible_io(node, model.opset_imports, FLOATS, _FLOAT)) is not None:
                plan.choose(node, io, _FLOAT)
        if dtype != _FLOAT and self.saves_casts:
            fixed = {node for node in nodes if node not in plan.choices and not is_op(node, "Cast", "Shape", "Size")}
            kept |= dict.fromkeys(avoid_casts(plan, dtype, {*kept, *fixed}), _SAVES_CASTS)
        kept |= keep_peaks(plan, dtype) if dtype != _FLOAT else {}
        plan.apply(report)
        for node, why in kept.items():
            if node.graph is not None and not is_op(node, "Cast") and why.code is not Code.ON_THE_CPU:
                report.declined(label(node), "stays FP32", why)
        # A model that only moves data stays FP32 to avoid casts, but none of its nodes needs a precision constraint.
        is_needed = len(kept) < len(plan.choices) or any(why is not _SAVES_CASTS for why in kept.values())
        for node in model.graph:
            if dtype != _FLOAT and is_needed and node in kept:
                KEEP_FP32.set(node, kept[node])
            else:
                KEEP_FP32.clear(node)
        return report


def _within_tolerance(
    model: ir.Model, conversion: _Conversion, reasons: Mapping[str, Reason], context: Context
) -> PassReport:
    """Converts the model. If the result misses the tolerance, searches for more nodes to keep in FP32."""
    assert context.trial is not None
    source, verify, kind = model.clone(), context.trial, conversion.to.upper()
    first = conversion.apply(model, reasons)
    best = model, first
    if (first_error := verify(model)) <= 1:
        return first

    def trial(group: Group) -> float:
        nonlocal best
        details = {node: f": it has too few digits for {what}" if what else " there" for node, what in group.items()}
        further = {label(n): Reason(Code.NEEDS_FP32, f"{kind} misses the tolerance{end}") for n, end in details.items()}
        report = conversion.apply(converted := source.clone(), {**further, **reasons})
        excess = verify(converted)
        best = (converted, report) if excess <= 1 else best
        return excess

    free = [
        node for node in source.graph if _float_types(node) and not _why_types_are_fixed(node, source, conversion.to)
    ]
    if (found := find_fp32_nodes([node for node in free if label(node) not in reasons], trial, first_error)) is None:
        return first
    model.graph, names = best[0].graph, [label(node) for node in source.graph if node in found]
    context.report.note(
        f"In {kind} throughout, the error is {first_error:.3g} times the tolerance. A search on the samples found "
        f"{count(len(names), 'node')} to keep in FP32: {listing(names)}."
    )
    if convolutions := sum(map(is_convolution, found)):
        context.report.note(
            f"No set without convolutions was enough, so {convolutions} of the {sum(map(is_convolution, free))} stay "
            "FP32, which the DLA cannot run. To accept the larger error instead, set verify.tolerance."
        )
    return best[1]


def _constrain_to_fp32(model: ir.Model, context: Context, reasons: Mapping[str, Reason]) -> None:
    """Keeps these nodes in FP32 in a build that chooses the types itself, as one for a DLA or with a cache does."""
    plan = Plan(model)
    for node in (node for node in model.graph if label(node) in reasons and _float_types(node)):
        if why := _why_types_are_fixed(node, model, "fp32"):
            context.report.declined(label(node), "keeps its types", why)
        elif (io := convertible_io(node, model.opset_imports, FLOATS - {ir.DataType.DOUBLE}, _FLOAT)) is not None:
            plan.choose(node, io, _FLOAT)
            context.report.declined(label(node), "stays FP32", reasons[label(node)])
            KEEP_FP32.set(node, reasons[label(node)])
    if any(not HALVES.isdisjoint(_float_types(node)) for node in plan.choices):
        plan.apply(context.report)


def _float_types(node: ir.Node) -> set[ir.DataType | None]:
    return {value.dtype for value in (*node.inputs, *node.outputs) if value is not None and value.dtype in FLOATS}


def _floats(node: ir.Node, types: Collection[ir.DataType]) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and value.dtype in types]


def _why_types_are_fixed(node: ir.Node, model: ir.Model, to: str) -> Reason | str | None:
    """Returns the reason why a node's types cannot change, or None if they can."""
    tensors = connected(node)
    neighbours = [value.producer() for value in node.inputs if value is not None]
    if schema_of(node, model.opset_imports) is None:
        return "it is a plugin op or a local function"
    if node.domain != "":
        return f"the ops of {node.domain} hold their numbers in attributes"
    if subgraphs(node):
        return "it holds a subgraph, whose ranges cannot be measured"
    if not is_op(node, "Cast", "Shape", "Size") and (frozen := frozen_among(_floats(node, FLOATS - {_FLOAT}))):
        return frozen
    if is_random(node):
        return "it draws random numbers"
    if any(value.type is None for value in tensors):
        return "it follows a plugin op that declares no type"
    if not all(isinstance(value.type, ir.TensorType) for value in tensors):
        return "it works on a sequence or an optional"
    quantized = any(is_op(other, "DequantizeLinear") for other in neighbours) and to != "fp32"
    if is_op(node, "DynamicQuantizeLinear", "BitCast", *QUANTIZERS) or quantized:
        return "it is part of the model's quantization"
    return None
