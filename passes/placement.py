"""The place-layers pass."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from surgery.dla.placement import predict
from surgery.graph.nodes import label
from surgery.passes.base import Context
from surgery.passes.selection import select
from surgery.passes.simplifying.naming import name_nodes


def place_layers(model: ir.Model, context: Context, gpu: Sequence[str]) -> None:
    report, dla = context.report, context.target.dla
    chosen = select(model.graph, gpu, report)
    report.changed("named a node", name_nodes(model))  # the build addresses layers by name
    if dla is None:
        return
    context.gpu_nodes.update(
        {label(node): f"the pattern '{pattern}' puts it there" for node, pattern in chosen.items()}
    )
    report.changed("pinned to the GPU", len(chosen))
    placement = predict(model, context.target, context.gpu_nodes, context.fp32_nodes)
    for place in placement.on("gpu"):
        report.declined(
            place.name, f"stays {'on the GPU' if dla.gpu_fallback else 'off the DLA'} because {place.reason}"
        )
    if placement.segments > dla.max_loadables:
        report.note(
            f"A DLA core holds {dla.max_loadables} loadables, so TensorRT will move some of these "
            f"{placement.segments} segments to the GPU. Choose which with the 'gpu' option."
        )
