"""The place-layers pass."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from surgery.dla.grouping import group_nodes, unwanted
from surgery.dla.placement import io_adapters, place_nodes
from surgery.errors import listing
from surgery.graph.nodes import label
from surgery.graph.origins import whole_of
from surgery.passes.base import Context
from surgery.passes.selection import select
from surgery.passes.simplifying.naming import name_nodes


def place_layers(model: ir.Model, context: Context, gpu: Sequence[str], on_dla: Sequence[str] = ()) -> None:
    report, dla = context.report, context.target.dla
    chosen, wanted = (select(model.graph, patterns, report) for patterns in (gpu, on_dla))
    report.changed("named a node", name_nodes(model))  # the build addresses layers by name
    if dla is None:
        return
    context.gpu_nodes.update(
        {label(node): f"the pattern '{pattern}' puts it there" for node, pattern in chosen.items()}
    )
    report.changed("pinned to the GPU", len(chosen))
    places = place_nodes(model, context.target, context.gpu_nodes, context.fp32_nodes)
    islands = group_nodes(model.graph, {node for node, place in places.items() if place.device == "dla"})
    adapters, count = io_adapters(model.graph), sum(place.device == "gpu" for place in places.values())
    dropped = list(unwanted(model.graph, islands, adapters, dla, wanted.__contains__))
    if (
        context.max_gpu_nodes is not None
        and count + sum(len(each.nodes) for each, _ in dropped) > context.max_gpu_nodes >= count
    ):
        dropped = list(unwanted(model.graph, islands, adapters, dla, lambda _: True))
        report.note("Islands with little work stay on the DLA, as max_gpu_nodes leaves no room for them on the GPU.")
    for island, why in dropped:
        context.gpu_nodes.update(dict.fromkeys(map(label, island.nodes), why))
        report.changed("sent an island to the GPU")
    # The rest of a spelled-out op is only predicted to be on the GPU, so it is pinned there too.
    sent = {whole: why for island, why in dropped for node in island.nodes if (whole := whole_of(node))}
    for node, place in places.items():
        if place.device == "gpu" and (whole := whole_of(node)) and whole in sent:
            context.gpu_nodes.setdefault(label(node), sent[whole])
    places = place_nodes(model, context.target, context.gpu_nodes, context.fp32_nodes)
    off = {node: place for node, place in places.items() if place.device == "gpu"}
    for place in off.values():
        where = "on the GPU" if dla.gpu_fallback else "off the DLA"
        report.declined(place.name, f"stays {where} because {place.reason}")
    if missed := [label(node) for node in off if node in wanted and node not in chosen]:
        report.note(f"'dla' names {listing(missed, 3)}, which the DLA cannot take.")
