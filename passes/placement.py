"""The place-layers pass."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from surgery.dla.partition import Mode, Policy
from surgery.errors import listing
from surgery.graph.constraints import KEEP_ON_GPU
from surgery.graph.nodes import label
from surgery.graph.origins import EXPANDED_FROM
from surgery.passes.base import Context
from surgery.passes.prediction import predict
from surgery.passes.selection import is_named, keep_on_gpu, select
from surgery.passes.simplifying.naming import name_nodes


def profitable_policy(context: Context, on_dla: Sequence[str]) -> Policy:
    """Returns the policy of place-layers. `on_dla` are the patterns of its `dla` option."""
    return Policy(
        Mode.PROFITABLE, costs=context.costs, objective=context.objective, wanted=lambda node: is_named(node, on_dla)
    )


def place_layers(model: ir.Model, context: Context, gpu: Sequence[str], on_dla: Sequence[str] = ()) -> None:
    report, dla = context.report, context.target.dla
    chosen, wanted = (select(model.graph, patterns, report) for patterns in (gpu, on_dla))
    report.changed("named a node", name_nodes(model))  # the build addresses layers by name
    if dla is None:
        return
    keep_on_gpu(chosen)
    report.changed("pinned to the GPU", len(chosen))

    found = predict(model, context.target, profitable_policy(context, on_dla))
    if found.partition.overruled:
        report.note("Some nodes stay on the DLA against the estimate, because moving them would break 'require'.")
    moved = found.moved()
    report.changed("moved a node to the GPU", len(moved))
    # The other nodes of a decomposed op are only predicted to run on the GPU, so they get the constraint too.
    moved_ops = {op_name: why for node, why in moved.items() if (op_name := EXPANDED_FROM.get(node))}
    off = {n: each for n, each in found.places.items() if each.device == "gpu" and not each.folded}
    for node, place in off.items():
        why = KEEP_ON_GPU.get(node) or moved.get(node) or moved_ops.get(EXPANDED_FROM.get(node) or "")
        if why is not None:
            KEEP_ON_GPU.set(node, why)
        outcome = "stays on the GPU" if dla.gpu_fallback else "stays off the DLA"
        report.declined(place.name, outcome, why or place.reason or "")
    if missed := [label(node) for node in off if node in wanted and node not in chosen]:
        report.note(f"'dla' names {listing(missed, 3)}, which the DLA does not support.")
