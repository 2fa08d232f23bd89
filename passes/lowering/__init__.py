"""The lower-for-dla pass: exact rewrites of nodes that the DLA does not support, where the estimate accepts them.

Whether a rewrite connects DLA layers depends on all the other rewrites. So the pass lowers a copy of the model (a
trial), finds the rewrites that were unprofitable, and lowers again without them.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import replace

import onnx_ir as ir

from surgery.dla.caveats import caveat
from surgery.dla.cost import CostModel
from surgery.dla.devices import io_adapters, is_quantized
from surgery.dla.partition import Mode, Partition, Policy, partition
from surgery.dla.support import unsupported_reason
from surgery.dla.target import Dla, Target
from surgery.dla.traits import rejection_of
from surgery.dla.units import Replaced
from surgery.errors import listing
from surgery.graph.bounds import Prover
from surgery.graph.constants import live_io
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA, KEEP_ON_DLA
from surgery.graph.nodes import attribute, is_op, label, operand, schema_of, values
from surgery.graph.origins import APPROXIMATES, SOURCE_NODE, Origin, reset_source_nodes
from surgery.graph.shapes import dynamic_inputs, static_shape
from surgery.passes.base import MAX_STEPS, Context
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.heads import Heads
from surgery.passes.lowering.infinities import Infinities
from surgery.passes.lowering.profitability import reached_by_masks, unprofitable_rewrites
from surgery.passes.lowering.rules import Lowerer
from surgery.passes.lowering.shuffles import SHUFFLES
from surgery.passes.opset import convert_opset
from surgery.passes.placement import coming_policy
from surgery.passes.selection import is_named
from surgery.reasons import Reason, as_reason
from surgery.report import PassReport

_MAX_TRIALS = 6
_MAX_AXIS = 2**20  # rules enumerate an axis's positions, and cut it into pieces of a few thousand
# The rules were checked against this opset. A later one may give an op an attribute that they would ignore.
_NEWEST_OPSET = 29


def skip_reason(model: ir.Model, target: Target) -> str | None:
    """Returns why no rewrite could put any of this model on the DLA, or None."""
    if target.dla is None:
        return f"target {target.name} has no DLA"
    dynamic = dynamic_inputs(model)
    if dynamic and len(dynamic) == len(model.graph.inputs):
        return f"the DLA needs static shapes. Pin {listing(repr(v.name) for v in dynamic)} with --shape or 'shapes'"
    if is_quantized(model) and not target.strongly_typed:
        fix = "Use --precision int8 or strip-qdq"
        return f"TensorRT {target.tensorrt} puts none of a Q/DQ model on the DLA. {fix}"
    return None


def with_known_ops(target: Target) -> Target:
    """Returns the target with `ops_known` set, so that a DLA with unknown ops gets the same rewrites as others."""
    return target.with_dla(ops_known=True)


def lower_for_dla(
    model: ir.Model,
    context: Context,
    *,
    max_steps: int = MAX_STEPS,
    assume_finite: bool = False,
    replaced: Replaced = lambda _: (),
) -> None:
    """`replaced` tells of the rewrites of an earlier pass that would be undone if they ended on the GPU."""
    context = replace(context, target=with_known_ops(context.target))
    assert context.target.dla is not None
    # A new node has no name or consumers yet, so it would seem to escape an entry that is about those.
    rejects = tuple(each for each in context.target.dla.rejects if not (each.where.name or each.where.before))
    dla, costs = context.target.dla.model_copy(update={"rejects": rejects}), context.costs
    if len(model.graph) and all(is_named(node, context.off_dla) for node in model.graph):
        context.report.note("Skipped: later passes keep every node off the DLA.")
        return
    source, preparation = model.clone(), PassReport("")
    convert_opset(source, max(model.opset_imports[""], context.target.min_opset), preparation)
    reset_source_nodes(source.graph)

    def lowered(start: ir.Model) -> Lowerer:
        if dla.rejects and context.objective.goal != "fastest" and context.objective.max_latency is None:
            plain = replace(context, target=context.target.with_dla(rejects=()))
            trial = _run_trials(
                start, dla.model_copy(update={"rejects": ()}), plain, max_steps, assume_finite, replaced
            )
            _keep_rejected_layers(start.graph, _partition(trial.model, plain), dla)
        found = _run_trials(start, dla, context, max_steps, assume_finite, replaced)
        if context.objective.has_bounds and not _is_within_bounds(_partition(found.model, context), context):
            forced = _run_trials(start, dla, replace(context, on_dla=("*",)), max_steps, assume_finite, replaced)
            if _is_within_bounds(_partition(forced.model, context), context) or not context.gpu_fallback:
                return forced
        return found

    result = lowered(source)
    if by_scale := _decoded_by_scale(source, dla, context, assume_finite, decoding := PassReport("")):
        other = lowered(by_scale)
        other.report.changes.update(decoding.changes)
        result = min(result, other, key=lambda each: _rank(each.model, context))
    for node in _unsupported(result.model, dla, among=result.declines):
        outcome = context.stays_off_the_dla if dla.gpu_fallback else "has no lowering that Orin's DLA supports,"
        context.report.declined(label(node), outcome, result.declines[node])
    had_unsupported = next(_unsupported(source, dla), None) is not None
    if result.report.changes and (had_unsupported or _price(result.model, dla, costs) < _price(source, dla, costs)):
        _shorten_names(result.model.graph, source.graph)
        model.graph, model.ir_version = result.model.graph, result.model.ir_version
        context.report.changes.update(preparation.changes + result.report.changes)


def _keep_rejected_layers(source: ir.Graph, plan: Partition, dla: Dla) -> None:
    """Marks the nodes that the plan for a board with no entries puts on the DLA, in a form that this one rejects."""
    originals = _by_origin(source)
    for node in (node for each in plan.subgraphs for node in each.nodes if rejection_of(node, dla)):
        if (origin := SOURCE_NODE.get(node)) is not None and origin in originals:
            KEEP_ON_DLA.set(originals[origin], True)


def _decoded_by_scale(
    source: ir.Model, dla: Dla, context: Context, assume_finite: bool, report: PassReport
) -> ir.Model | None:
    """Returns a copy in which the detection heads decode each scale on its own, or None if there are none."""

    def is_fixed(node: ir.Node) -> bool:
        return is_named(node, context.off_dla) or any(
            mark.get(node) for mark in (KEEP_OFF_DLA, KEEP_FP32, APPROXIMATES)
        )

    if not any(is_op(node, "Concat") and is_op(operand(node).producer(), *SHUFFLES) for node in source.graph):
        return None
    model = source.clone()
    if not (heads := Heads(model.graph, dla, is_fixed)).nodes:
        return None
    infinities = None if assume_finite else Infinities(source.graph, _by_origin(source.graph))
    heads.rewrite(model, lambda b: LoweringBuilder(b, dla, context.costs, is_fixed, is_fixed, None, infinities), report)
    context.report.left_alone.update(report.left_alone)
    reset_source_nodes(model.graph)
    return model if report.changes else None


def _by_origin(graph: ir.Graph) -> dict[Origin, ir.Node]:
    return {origin: node for node in graph if (origin := SOURCE_NODE.get(node)) is not None}


def _partition(model: ir.Model, context: Context) -> Partition:
    return partition(model, context.target, coming_policy(context, fp16_follows=True))


def _is_within_bounds(found: Partition, context: Context) -> bool:
    off_dla = sum(place.falls_back for place in found.places.values())
    return context.objective.allows(off_dla, found.segments)


def _rank(model: ir.Model, context: Context) -> tuple[bool, int, float]:
    """Returns a key that is least for the lowered model that suits the user's bounds, patterns and goal best."""
    found, objective, costs = _partition(model, context), context.objective, context.costs
    estimate = found.estimate(costs)
    stranded = (node for node, place in found.places.items() if place.falls_back)
    missed = sum(is_named(node, context.on_dla) and not is_op(node, "Concat", *SHUFFLES) for node in stranded)
    is_late = objective.max_latency is not None and estimate.latency_ms > objective.max_latency
    # A head on the DLA seldom frees the GPU altogether, so it must pay at the worst ends of the estimate's ranges.
    rates = context.target.rates
    price = 0 if objective.goal == "fastest" or is_late else costs.gpu_price / (rates.dla_error * rates.gpu_error)
    cost = estimate.latency_ms + price * estimate.gpu_ms + rates.least_gpu_price * estimate.cpu_ms
    return is_late or not _is_within_bounds(found, context), missed, cost


def _shorten_names(graph: ir.Graph, source: ir.Graph) -> None:
    """Drops the number from the name of a weight that was derived twice, if the plain name is free again."""
    taken = {value.name for each in (graph, source) for value in values(each)}
    for name, value in list(graph.initializers.items()):
        if name not in source.initializers and (stem := re.sub(r"_\d+$", "", name)) not in taken:
            value.name = stem
            taken.add(stem)


def _unsupported(model: ir.Model, dla: Dla, among: Container[ir.Node] | None = None) -> Iterator[ir.Node]:
    adapters, asked = io_adapters(model.graph), (node for node in model.graph if among is None or node in among)
    nodes = (node for node in asked if node not in adapters and not is_op(node, "Constant"))
    return (node for node in nodes if unsupported_reason(node, dla, model.opset_imports) is not None)


def _price(model: ir.Model, dla: Dla, costs: CostModel) -> tuple[float, ...]:
    caveats = [found for node in model.graph if (found := caveat(node, dla))]
    observed = sum(each.evidence == "observed" for each in caveats)
    return len([*_unsupported(model, dla)]), observed, len(caveats), round(costs.dla_seconds(model.graph), 13)


def _longest_axis(node: ir.Node) -> int:
    window = (size for name in ("kernel_shape", "pads") for size in attribute(node, name, ()) if not node.domain)
    return max((*window, *(size for value in live_io(node) for size in static_shape(value) or ())), default=0)


def _run_trials(
    source: ir.Model, dla: Dla, context: Context, max_steps: int, assume_finite: bool, replaced: Replaced
) -> Lowerer:
    """Runs trials until no new rewrite is unprofitable. Returns the last, with a reason for each node it left."""
    originals = _by_origin(source.graph)
    off_dla, on_dla = (
        {origin for origin, node in originals.items() if is_named(node, patterns)}
        for patterns in (context.off_dla, context.on_dla)
    )
    on_dla |= {origin for origin, node in originals.items() if KEEP_ON_DLA.get(node)}
    masked, reasons = set(reached_by_masks(source.graph)), dict[Origin, Reason]()
    for origin, node in originals.items():
        schema = None if node.domain else schema_of(node, source.opset_imports)
        if schema is not None and schema.since_version > _NEWEST_OPSET:
            off_dla.add(origin)
            reasons[origin] = as_reason(f"opset {schema.since_version} has changed its op since the rules were written")
        elif _longest_axis(node) > _MAX_AXIS and not is_op(node, *SHUFFLES, "Gemm", "MatMul"):
            reasons[origin] = as_reason(f"an axis of {_longest_axis(node)} is too long to be lowered for the DLA")
        elif node in masked and unsupported_reason(node, dla, source.opset_imports) is not None:
            reasons[origin] = as_reason("a mask's infinities reach it, and its DLA lowering might multiply them by 0")

    def excluded(node: ir.Node) -> bool:
        return bool(off_dla) and SOURCE_NODE.get(node) in off_dla

    def skipped(node: ir.Node) -> bool:
        return excluded(node) or (bool(reasons) and SOURCE_NODE.get(node) in reasons)

    costs = context.costs
    policy = Policy(
        Mode.PROFITABLE, costs=costs, objective=context.objective, replaced=replaced,
        wanted=lambda node: SOURCE_NODE.get(node) in on_dla,
    )  # fmt: skip
    infinities = None if assume_finite else Infinities(source.graph, originals)
    for _ in range(_MAX_TRIALS):
        bounds = Prover(assume_finite=assume_finite)
        trial = Lowerer(source.clone(), dla, costs, excluded, skipped, context.progress, bounds, infinities, max_steps)
        untouched = set(trial.model.graph)
        trial.run()
        found = unprofitable_rewrites(originals, trial, untouched, policy)
        if found.keys() <= reasons.keys():
            break
        reasons.update(found | reasons)
    for node in untouched:
        if (own := SOURCE_NODE.get(node)) is not None and own in reasons:
            trial.declines.setdefault(node, reasons[own])
    trial.speed_up()
    return trial
