"""The place-layers pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.dla.partition import Mode, Policy
from surgery.dla.placement import Place
from surgery.errors import listing
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA, KEEP_ON_DLA, computes_in_fp32
from surgery.graph.nodes import label
from surgery.graph.origins import EXPANDED_FROM
from surgery.graph.peaks import peak_searches
from surgery.passes.base import Context
from surgery.passes.prediction import predict
from surgery.passes.selection import is_named, keep_off_dla, select
from surgery.passes.simplifying.naming import name_nodes
from surgery.reasons import Code, Reason

_ON_THE_CPU = Reason(Code.ON_THE_CPU, "the CPU runs it")
_ROUNDS_ONE_SIDE = Reason(Code.NEEDS_FP32, "the DLA would round one side of a peak search, which would find no peaks")


def profitable_policy(context: Context, on_dla: Sequence[str]) -> Policy:
    """Returns the policy of place-layers. `on_dla` are the patterns of its `dla` option."""

    def is_wanted(node: ir.Node) -> bool:
        return KEEP_ON_DLA.get(node) or is_named(node, on_dla)

    return Policy(Mode.PROFITABLE, costs=context.costs, objective=context.objective, wanted=is_wanted)


def coming_policy(context: Context, *, fp16_follows: bool) -> Policy:
    """Returns that policy with all the pipeline's patterns, which may not have become constraints yet."""
    policy = profitable_policy(context, context.on_dla)
    return replace(policy, fp16_follows=fp16_follows, excluded=lambda node: is_named(node, context.off_dla))


def keep_on_the_cpu(model: ir.Model, context: Context, *, fp16_follows: bool) -> None:
    """Under the goal no-gpu, constrains the CPU's nodes to stay there and in FP32, in which ONNX Runtime computes."""
    if context.objective.fallback != "cpu":
        return
    places = predict(model, context.target, coming_policy(context, fp16_follows=fp16_follows)).places
    found = {node: place.reason for node, place in places.items() if place.device == "cpu" and not place.folded}
    for node, why in found.items():
        if not is_named(node, context.off_dla):  # the pass that holds the pattern gives that as the reason
            KEEP_OFF_DLA.set(node, why or _ON_THE_CPU)
        if (fp16_follows or computes_in_fp32(node)) and not KEEP_FP32.get(node):
            KEEP_FP32.set(node, _ON_THE_CPU)


def place_layers(model: ir.Model, context: Context, gpu: Sequence[str], on_dla: Sequence[str] = ()) -> None:
    report, dla, fallback = context.report, context.target.dla, context.objective.fallback
    chosen, wanted = (select(model.graph, patterns, report) for patterns in (gpu, on_dla))
    report.changed("named a node", name_nodes(model))  # the build addresses layers by name
    if dla is None:
        return
    keep_off_dla(chosen)
    report.changed(f"pinned to the {fallback.upper()}", len(chosen))

    found = predict(model, context.target, profitable_policy(context, on_dla))
    if _keep_peak_searches_whole(model.graph, found.places):
        found = predict(model, context.target, profitable_policy(context, on_dla))
    if found.partition.overruled:
        report.note("Some nodes stay on the DLA against the estimate, because moving them would break 'require'.")
    moved = found.moved()
    report.changed(f"moved a node to the {fallback.upper()}", len(moved))
    # The other nodes of a decomposed op are only predicted to run on the GPU, so they get the constraint too.
    moved_ops = {op_name: why for node, why in moved.items() if (op_name := EXPANDED_FROM.get(node))}
    off = {n: each for n, each in found.places.items() if each.falls_back and not each.folded}
    for node, place in off.items():
        why = KEEP_OFF_DLA.get(node) or moved.get(node) or moved_ops.get(EXPANDED_FROM.get(node) or "")
        if why is not None:
            KEEP_OFF_DLA.set(node, why)
        report.declined(place.name, context.stays_off_the_dla, why or place.reason or "")
    keep_on_the_cpu(model, context, fp16_follows=False)
    if missed := [label(node) for node in off if node in wanted and node not in chosen]:
        report.note(f"'dla' names {listing(missed, 3)}, which the DLA does not support.")


def _keep_peak_searches_whole(graph: ir.Graph, places: Mapping[ir.Node, Place]) -> bool:
    """Keeps a peak search off the DLA if its scores come from elsewhere in FP32. Returns whether there is one."""

    def is_on_dla(node: ir.Node | None) -> bool:
        return node is not None and node in places and places[node].device == "dla"

    found = False
    for search in peak_searches(graph):
        is_unrounded = any(
            each.dtype == ir.DataType.FLOAT and not is_on_dla(each.producer()) for each in search.sources
        )
        if is_unrounded and not is_on_dla(search.comparison) and any(map(is_on_dla, search.between)):
            found = True
            for node in filter(computes_in_fp32, search.between):
                KEEP_OFF_DLA.set(node, _ROUNDS_ONE_SIDE)
                KEEP_FP32.set(node, _ROUNDS_ONE_SIDE)
    return found
