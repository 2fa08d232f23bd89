"""The approximate pass: forms that are close, for the functions of which the DLA has no exact one.

An approximation that ends on the GPU loses accuracy and gains nothing. So the pass lowers and places
a copy, and keeps only those that are then on the DLA.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from surgery.graph.bounds import Prover
from surgery.graph.constraints import KEEP_ON_GPU
from surgery.graph.cutting import tensors_by_name
from surgery.graph.nodes import VIEWS, is_op, label
from surgery.graph.origins import APPROXIMATES
from surgery.graph.rewrite import Builder, MatchFailure, Rule, need, rewrite
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.approximating.finding import find_sites
from surgery.passes.approximating.measuring import measure_sites
from surgery.passes.approximating.probing import builder_for
from surgery.passes.approximating.sites import Demands, Form, Site, Span
from surgery.passes.base import Context
from surgery.passes.lowering import lower_for_dla, with_known_ops
from surgery.passes.opset import convert_opset
from surgery.passes.placement import profitable_policy
from surgery.passes.prediction import predict
from surgery.passes.selection import is_named, kept_by, select
from surgery.reasons import Code, Reason
from surgery.report import Approximation, Decline, PassReport

_MARGIN = 4
_EXACT = "stays exact"
_TOO_COSTLY = Reason(Code.NOT_PROFITABLE, "its form would cost more than the round trip that it saves")


def approximate(
    model: ir.Model,
    context: Context,
    *,
    margin: float | None,
    tolerance: float,
    keep_exact: Sequence[str],
    lowered: bool,
) -> None:
    """`lowered` says that the model has been through lower-for-dla."""
    source, report, preparation = model.clone(), context.report, PassReport("")
    if not convert_opset(source, max(model.opset_imports[""], context.target.min_opset), preparation):
        report.notes += preparation.notes
        return
    sites = _allowed(find_sites(source.graph), select(source.graph, keep_exact, report), context)
    spans, forms = _chosen(source, sites, context, margin or _MARGIN, tolerance)
    result, kept, declines, off = _tried(source, forms, context)
    if context.max_gpu_nodes is not None and off > context.max_gpu_nodes:
        result, kept, declines, _ = _tried(source, forms, replace(context, on_dla=("*",)))
    report.left_alone.update(declines)
    if not kept:
        return
    model.graph, model.ir_version = result.graph, result.ir_version
    report.changes.update(preparation.changes)
    for site in kept:
        form, of = forms[site], "input" if site.deviation is None else "deviation"
        report.changed(f"approximated {site.function}")
        name, (low, high) = label(site.nodes[0]), map(float, form.range)
        report.approximations.append(
            Approximation(name, site.function, form.made_of, of, (low, high), spans.get(site), form.error, form.floor)
        )
    if lowered:  # the new layers would stay in a rank that the DLA refuses
        lower_for_dla(model, context)


def _allowed(sites: Iterable[Site], named: Mapping[ir.Node, str], context: Context) -> list[Site]:
    allowed = []
    for site in sites:
        if pattern := next((named[node] for node in site.nodes if node in named), None):
            context.report.declined(label(site.nodes[0]), _EXACT, kept_by(pattern))
        elif any(is_named(node, context.off_dla) for node in site.nodes):
            context.report.declined(label(site.nodes[0]), _EXACT, "a later pass keeps it off the DLA")
        else:
            allowed.append(site)
    return allowed


def _chosen(
    model: ir.Model, sites: Sequence[Site], context: Context, margin: float, tolerance: float
) -> tuple[dict[Site, Span], dict[Site, Form]]:
    spans, unmeasured = dict[Site, Span](), "no sample reached it, so its range is not known"
    try:
        spans = measure_sites(model, sites, context) if sites else {}
    except MatchFailure as why:
        unmeasured = str(why)
    prover, tensors, forms = Prover(assume_finite=True), tensors_by_name(model.graph), {}

    def proven(site: Site) -> Span:
        bounds = prover.of(tensors[site.source])
        return bounds.low, bounds.high

    for site in sites:
        span = spans.get(site)
        try:
            forms[site] = site.choose(Demands(tolerance, margin, span, unmeasured, partial(proven, site)))
        except MatchFailure as why:
            context.report.declined(label(site.nodes[0]), _EXACT, why.reason)
    return spans, forms


def _tried(
    source: ir.Model, forms: Mapping[Site, Form], context: Context
) -> tuple[ir.Model, list[Site], dict[str, Decline], int]:
    """A copy with the forms that end on the DLA; their sites; why the others do not; and the nodes that are off it."""
    report = PassReport("")
    while True:
        result = source.clone()
        built = _apply(result, forms, context, report)
        if not built:
            return result, [], report.left_alone, len(forms) + len(report.left_alone)
        off = _off_the_dla(result, context)
        lost = {APPROXIMATES.get(node): why for node, why in off.items() if not is_op(node, "Transpose", *VIEWS)}
        forms = {site: forms[site] for site in built if site.result not in lost}
        if len(forms) == len(built):
            return result, built, report.left_alone, len(off)
        for site in (site for site in built if site not in forms):
            report.declined(
                label(site.nodes[0]), _EXACT, lost[site.result].after("its form would not be on the DLA either:")
            )


def _apply(model: ir.Model, forms: Mapping[Site, Form], context: Context, report: PassReport) -> list[Site]:
    """Put the forms in. Returns the sites that took theirs."""
    dla, tensors = context.target.dla, tensors_by_name(model.graph)
    assert dla is not None
    roots = {tensors[site.result].producer(): site for site in forms}

    def replaced(builder: Builder, node: ir.Node) -> ir.Value | None:
        if (site := roots.get(node)) is None:
            return None
        b, form = builder_for(builder, context.target), forms[site]
        y = form.build(b, tensors[site.source])
        for each in b.nodes:
            APPROXIMATES.set(each, site.result)
        if form.is_ranged and dla.gpu_fallback and not is_named(node, context.on_dla):
            need(b.costs.dla_seconds(b.nodes) <= b.costs.budget_seconds(node, *site.nodes[1:]), _TOO_COSTLY)
        y = site.finish(b, y)
        need(static_shape(y) == sizes_of(node.outputs[0]), "it broadcasts in a way that its form does not")
        b.absorbed(y)
        tensors[site.result] = y
        return y

    rewrite(model, [Rule((), replaced, "")], report, declined=_EXACT)
    return [site for node, site in roots.items() if node is not None and node.graph is None]


def _off_the_dla(model: ir.Model, context: Context) -> dict[ir.Node, Reason]:
    """Returns the nodes that lowering and placement would leave off the DLA, if all could be FP16."""
    trial, context = model.clone(), replace(context, target=with_known_ops(context.target), report=PassReport(""))
    lower_for_dla(trial, context)
    for node, pattern in select(trial.graph, context.off_dla, context.report).items():
        KEEP_ON_GPU.set(node, kept_by(pattern))
    policy = replace(profitable_policy(context, context.on_dla), fp16_follows=True)
    places = predict(trial, context.target, policy).partition.places
    return {node: place.reason for node, place in places.items() if place.device == "gpu" and place.reason}
