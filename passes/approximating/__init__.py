"""The approximate pass: replaces functions that have no exact lowering for the DLA by close approximations.

An approximation that ends up on the GPU loses accuracy and gains nothing. So the pass lowers and places a copy of the
model, and keeps only the approximations that then run on the DLA.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from surgery.graph.bounds import Prover
from surgery.graph.constraints import KEEP_OFF_DLA
from surgery.graph.cutting import tensors_by_name
from surgery.graph.nodes import VIEWS, is_op, label
from surgery.graph.origins import APPROXIMATES
from surgery.graph.rewrite import Builder, MatchFailure, Rule, need, rewrite
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.approximating.finding import find_sites
from surgery.passes.approximating.measuring import measure_sites
from surgery.passes.approximating.probing import builder_for
from surgery.passes.approximating.sites import Approximation, Requirements, Site, Span
from surgery.passes.base import Context
from surgery.passes.lowering import lower_for_dla, with_known_ops
from surgery.passes.opset import convert_opset
from surgery.passes.placement import profitable_policy
from surgery.passes.prediction import predict
from surgery.passes.selection import is_named, kept_by, select
from surgery.reasons import Reason
from surgery.report import Approximation as Record
from surgery.report import Decline, PassReport

_DEFAULT_MARGIN = 4
_EXACT = "stays exact"


def approximate(
    model: ir.Model,
    context: Context,
    *,
    margin: float | None,
    tolerance: float,
    keep_exact: Sequence[str],
    lowered: bool,
) -> None:
    """Runs the pass. If `lowered` says that lower-for-dla has run already, the new layers are lowered too."""
    source, report, preparation = model.clone(), context.report, PassReport("")
    if not convert_opset(source, max(model.opset_imports[""], context.target.min_opset), preparation):
        report.notes += preparation.notes
        return
    sites = _allowed_sites(find_sites(source.graph), select(source.graph, keep_exact, report), context)
    spans, chosen = _choose_approximations(source, sites, context, margin or _DEFAULT_MARGIN, tolerance)
    result, kept, declines = _try_on_a_copy(source, chosen, context)
    report.left_alone.update(declines)
    if not kept:
        return
    model.graph, model.ir_version = result.graph, result.ir_version
    report.changes.update(preparation.changes)
    for site in kept:
        new, of = chosen[site], "input" if site.deviation is None else "deviation"
        report.changed(f"approximated {site.function}")
        name, (low, high) = label(site.nodes[0]), map(float, new.range)
        record = Record(name, site.function, new.made_of, of, (low, high), spans.get(site), new.error, new.floor)
        report.approximations.append(record)
    if lowered:  # the new layers may have a rank that the DLA does not support
        lower_for_dla(model, context)


def _allowed_sites(sites: Iterable[Site], named: Mapping[ir.Node, str], context: Context) -> list[Site]:
    allowed = []
    for site in sites:
        if pattern := next((named[node] for node in site.nodes if node in named), None):
            context.report.declined(label(site.nodes[0]), _EXACT, kept_by(pattern))
        elif any(is_named(node, context.off_dla) for node in site.nodes):
            context.report.declined(label(site.nodes[0]), _EXACT, "a later pass keeps it off the DLA")
        else:
            allowed.append(site)
    return allowed


def _choose_approximations(
    model: ir.Model, sites: Sequence[Site], context: Context, margin: float, tolerance: float
) -> tuple[dict[Site, Span], dict[Site, Approximation]]:
    spans, unmeasured = dict[Site, Span](), "no sample reached it, so its range is not known"
    peaks: dict[Site, float] = {}
    try:
        spans, peaks = measure_sites(model, sites, context) if sites else ({}, {})
    except MatchFailure as why:
        unmeasured = str(why)
    prover, tensors, chosen = Prover(assume_finite=True), tensors_by_name(model.graph), {}

    def proven(site: Site) -> Span:
        bounds = prover.of(tensors[site.source])
        return bounds.low, bounds.high

    for site in sites:
        span, peak = spans.get(site), peaks.get(site, 0)
        required = Requirements(tolerance, margin, span, unmeasured, partial(proven, site), context.precision, peak)
        try:
            chosen[site] = site.choose(required)
        except MatchFailure as why:
            context.report.declined(label(site.nodes[0]), _EXACT, why.reason)
    return spans, chosen


def _try_on_a_copy(
    source: ir.Model, chosen: Mapping[Site, Approximation], context: Context
) -> tuple[ir.Model, list[Site], dict[str, Decline]]:
    """Approximates a copy of the model, keeping only what then runs on the DLA.

    Returns the copy, the sites kept, and the reason for each one dropped.
    """
    report = PassReport("")
    while True:
        result = source.clone()
        built = _apply(result, chosen, context, report)
        if not built:
            return result, [], report.left_alone
        on_gpu = _gpu_nodes(result, built, context)
        dropped = {APPROXIMATES.get(node): why for node, why in on_gpu.items() if not is_op(node, "Transpose", *VIEWS)}
        chosen = {site: chosen[site] for site in built if site.result not in dropped}
        if len(chosen) == len(built):
            return result, built, report.left_alone
        for site in (site for site in built if site not in chosen):
            why = dropped[site.result].after("its approximation would not be on the DLA either:")
            report.declined(label(site.nodes[0]), _EXACT, why)


def _apply(model: ir.Model, chosen: Mapping[Site, Approximation], context: Context, report: PassReport) -> list[Site]:
    """Replaces each site by its approximation. Returns the sites where that succeeded."""
    tensors = tensors_by_name(model.graph)
    roots = {tensors[site.result].producer(): site for site in chosen}

    def replace_site(builder: Builder, node: ir.Node) -> ir.Value | None:
        if (site := roots.get(node)) is None:
            return None
        b, approximation = builder_for(builder, context.costs), chosen[site]
        y = approximation.build(b, tensors[site.source])
        for each in b.nodes:
            APPROXIMATES.set(each, site.result)
        y = site.finish(b, y)
        need(static_shape(y) == sizes_of(node.outputs[0]), "its approximation would broadcast differently")
        b.absorbed(y)
        tensors[site.result] = y
        return y

    rewrite(model, [Rule((), replace_site, "")], report, declined=_EXACT)
    return [site for node, site in roots.items() if node is not None and node.graph is None]


def _gpu_nodes(model: ir.Model, sites: Iterable[Site], context: Context) -> dict[ir.Node, Reason]:
    """Returns the nodes that lowering and placement would leave on the GPU, if every node could be FP16."""
    trial, context = model.clone(), replace(context, target=with_known_ops(context.target), report=PassReport(""))
    exact = {site.result: tuple(site.nodes) for site in sites}

    def replaced(node: ir.Node) -> tuple[ir.Node, ...]:
        return exact.get(APPROXIMATES.get(node) or "", ())

    lower_for_dla(trial, context, replaced=replaced)
    for node, pattern in select(trial.graph, context.off_dla, context.report).items():
        KEEP_OFF_DLA.set(node, kept_by(pattern))
    policy = replace(profitable_policy(context, context.on_dla), fp16_follows=True, replaced=replaced)
    places = predict(trial, context.target, policy).partition.places
    return {node: place.reason for node, place in places.items() if place.falls_back and place.reason}
