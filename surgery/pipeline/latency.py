"""The final passes that estimate the result's latency, and hold it to `max_latency`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.dla.comparison import Latency
from surgery.errors import RequirementError, SurgeryError, count, listing
from surgery.graph.constraints import KEEP_FP16, KEEP_OFF_DLA
from surgery.graph.nodes import label
from surgery.graph.shapes import dynamic_inputs, infer_shapes
from surgery.passes.estimating import BuildFlags, latency_of
from surgery.passes.final import FinalPass, RunContext, SelectInt8
from surgery.passes.placement import profitable_policy
from surgery.passes.prediction import predict
from surgery.reasons import Code

_MOST_PLACEMENTS = 3


def _of_the_result(model: ir.Model, context: RunContext, original: Latency | None = None) -> Latency | None:
    assert context.partition is not None
    in_int8 = context.int8.int8_nodes if context.int8 else ()
    build = BuildFlags.of_a_conversion(model, in_int8, gpu_fallback=context.gpu_fallback)
    return latency_of(model, context.partition, build, original=original)


@dataclass
class PlaceAgain(FinalPass):
    """Moves more nodes to the GPU if the layers that had to stay out of INT8 have made the result too slow."""

    selection: SelectInt8

    def has_work(self, context: RunContext) -> bool:
        return context.int8 is not None and context.placement_follows and context.objective.fallback == "gpu"

    def run(self, model: ir.Model, context: RunContext) -> None:
        bound = context.objective.max_latency or math.inf
        for _ in range(_MOST_PLACEMENTS):
            assert context.int8 is not None
            if (latency := _of_the_result(model, context)) is None or latency.result.latency_ms <= bound:
                return
            in_int8, left_out = set(context.int8.int8_nodes), context.int8.left_out
            in_fp16 = frozenset(label(node) for node in model.graph if label(node) not in in_int8)
            policy = replace(
                profitable_policy(context, context.on_dla), costs=replace(context.costs, fp16_nodes=in_fp16)
            )
            if not (moved := predict(model, context.target, policy).moved()):
                return
            for node in model.graph:
                if node in moved:
                    KEEP_OFF_DLA.set(node, moved[node])
                elif (why := left_out.get(label(node))) and why.code is Code.ACCURACY_GOAL:
                    KEEP_FP16.set(node, why)
            context.observer.notice(
                f"With some layers in FP16, max_latency needs {count(len(moved), 'more node')} on the GPU."
            )
            context.record_placement(model)
            self.selection.run(model, context)


@dataclass
class EstimateLatency(FinalPass):
    """Estimates the result beside the raw export and the GPU alone. Until then, the context holds the export's."""

    function_may_change: bool  # the raw export is then taken to be the model after that change

    def check_input(self, model: ir.Model, context: RunContext) -> None:
        if not self.function_may_change:
            _need_static_shapes(model, context)
            context.latency = _of_the_export(model, context)

    def run(self, model: ir.Model, context: RunContext) -> None:
        _need_static_shapes(model, context)
        if self.function_may_change:
            infer_shapes(reference := context.reference.model())
            context.latency = _of_the_export(reference, context)
        context.latency = latency = _of_the_result(model, context, context.latency)
        bound = context.objective.max_latency
        if latency is not None and bound is not None and latency.result.latency_ms > bound:
            raise RequirementError(
                f"max_latency is {bound:g} ms, and the result is estimated at {latency.result.latency_ms:.3g} ms. "
                f"Nothing was written. {_how_to_be_faster(latency, context, bound)}"
            )


def _of_the_export(model: ir.Model, context: RunContext) -> Latency | None:
    if dynamic_inputs(model):
        return None
    found, is_bounded = predict(model, context.target).partition, context.objective.max_latency is not None
    return latency_of(model, found, BuildFlags(context.precision), in_int8=is_bounded)


def _need_static_shapes(model: ir.Model, context: RunContext) -> None:
    if context.objective.max_latency is not None and (dynamic := dynamic_inputs(model)):
        names = listing(repr(value.name) for value in dynamic)
        raise SurgeryError(f"max_latency needs an estimate, and that needs static shapes. Pin {names} with --shape.")


def _how_to_be_faster(latency: Latency, context: RunContext, bound: float) -> str:
    ways = []
    if latency.in_int8 is not None and latency.in_int8.latency_ms <= bound:
        ways.append(f"use --precision int8, which is estimated at {latency.in_int8.latency_ms:.3g} ms")
    if context.target.dla is not None and latency.gpu_only.latency_ms <= bound:
        ways.append(f"use --target gpu, which is estimated at {latency.gpu_only.latency_ms:.3g} ms")
        if context.objective.goal == "no-gpu" or context.objective.has_bounds or context.on_dla:
            ways.append("relax the goal, 'require' or the 'dla' patterns, which keep layers on the DLA")
        elif not context.placement_follows:
            ways.append("add the place-layers pass")
    return f"Raise the bound, or {', or '.join(ways) or 'make the model or its inputs smaller'}."
