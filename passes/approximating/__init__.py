"""The approximate pass: forms that are close, for the functions of which the DLA has no exact one.

An approximation that ends on the GPU loses accuracy and gains nothing. So the pass lowers and places
a copy, and keeps only those that are then on the DLA.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from surgery.dla import cost
from surgery.dla.placement import Place, place_nodes
from surgery.graph.bounds import Prover
from surgery.graph.cutting import tensors_by_name
from surgery.graph.nodes import VIEWS, is_op, label
from surgery.graph.origins import approximation_of, mark_approximation
from surgery.graph.rewrite import Builder, MatchFailure, Rule, need, rewrite
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.approximating.finding import find_sites
from surgery.passes.approximating.measuring import measure_sites
from surgery.passes.approximating.probing import builder_for
from surgery.passes.approximating.sites import Demands, Form, Site, Span
from surgery.passes.base import Context
from surgery.passes.lowering import lower_for_dla
from surgery.passes.opset import convert_opset
from surgery.passes.placement import place_layers
from surgery.passes.selection import is_named, select
from surgery.report import Approximation, PassReport

_MARGIN = 4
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
    report.declines.update(declines)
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
            context.report.declined(label(site.nodes[0]), f"{_EXACT} because the pattern '{pattern}' keeps it")
        elif any(is_named(node, context.off_dla) for node in site.nodes):
            context.report.declined(label(site.nodes[0]), f"{_EXACT} because a later pass keeps it off the DLA")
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
            context.report.declined(label(site.nodes[0]), f"{_EXACT} because {why}")
    return spans, forms


def _tried(
    source: ir.Model, forms: Mapping[Site, Form], context: Context
) -> tuple[ir.Model, list[Site], dict[str, str], int]:
    """A copy with the forms that end on the DLA; their sites; why the others do not; and the nodes that are off it."""
    report = PassReport("")
    while True:
        result = source.clone()
        built = _apply(result, forms, context, report)
        if not built:
            return result, [], report.declines, len(forms) + len(report.declines)
        off = _off_the_dla(result, context)
        lost = {
            approximation_of(node): place.reason for node, place in off.items() if not is_op(node, "Transpose", *VIEWS)
        }
        forms = {site: forms[site] for site in built if site.result not in lost}
        if len(forms) == len(built):
            return result, built, report.declines, len(off)
        for site in (site for site in built if site not in forms):
            why = f"its form would not be on the DLA either: {lost[site.result]}"
            report.declined(label(site.nodes[0]), f"{_EXACT} because {why}")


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
            mark_approximation(each, site.result)
        if form.is_ranged and dla.gpu_fallback and not is_named(node, context.on_dla):
            allowed = cost.allowance(node) + cost.EFFICIENCY * cost.seconds(site.nodes[1:])
            need(cost.seconds(b.nodes) <= allowed, "its form would cost more than the round trip that it saves")
        y = site.finish(b, y)
        need(static_shape(y) == sizes_of(node.outputs[0]), "it broadcasts in a way that its form does not")
        b.absorbed(y)
        tensors[site.result] = y
        return y

    rewrite(model, [Rule((), replaced, "")], report, declined=_EXACT)
    return [site for node, site in roots.items() if node is not None and node.graph is None]


def _off_the_dla(model: ir.Model, context: Context) -> dict[ir.Node, Place]:
    """The nodes that lowering and placement would leave off the DLA, if all could be FP16."""
    assert context.target.dla is not None
    target = context.target.model_copy(
        update={"strongly_typed": False, "dla": context.target.dla.model_copy(update={"ops_known": True})}
    )
    trial, context = model.clone(), replace(context, target=target, report=PassReport(""), gpu_nodes={})
    lower_for_dla(trial, context)
    place_layers(trial, context, context.off_dla, context.on_dla)
    return {
        node: place for node, place in place_nodes(trial, target, context.gpu_nodes).items() if place.device == "gpu"
    }
