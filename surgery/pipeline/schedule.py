"""Completes a pipeline's list of passes with the final passes that its settings imply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import onnx_ir as ir

from surgery.data.profile import Range
from surgery.passes import legalizing
from surgery.passes.base import Context, Pass, builtin, is_builtin
from surgery.passes.camera.options import TakeFrames
from surgery.passes.camera.packing import PackFrames, TakePixelsAsInt8
from surgery.passes.catalog import Calibrate, Extract, Legalize, LoadCalibrationCache, Simplify, StripQdq
from surgery.passes.final import AdaptIO, ApplyInt8, CompleteScales, FinalPass, SelectInt8, Split
from surgery.passes.interface import FixInputs, NarrowOutputs
from surgery.passes.nms.options import ReplaceNmsPlugins
from surgery.passes.sequence import INT8_PASSES, sets_a_precision
from surgery.passes.weight_passes import DedupeInitializers, RenameInitializers
from surgery.pipeline.cpu_parts import CheckCpuParts, CheckNoPlugins
from surgery.pipeline.latency import EstimateLatency, PlaceAgain
from surgery.pipeline.requirements import CheckBuildable, CheckPlacement, CheckProfile
from surgery.pipeline.settings import Work

_OF_WEIGHTS = (RenameInitializers, DedupeInitializers)


@builtin
class _LegalizeIfNeeded(Legalize):
    def is_needed_in_run(self, model: ir.Model, context: Context) -> bool:
        return legalizing.has_work(model, context, keep_qdq=self.keep_qdq)


@builtin
class _ReplaceNmsPluginsIfAny(ReplaceNmsPlugins):
    def is_needed_in_run(self, model: ir.Model, context: Context) -> bool:
        return self.unmet_precondition(model, context) is None


@dataclass(frozen=True)
class Schedule:
    passes: list[Pass]  # the pipeline's own with those that its keys imply, and then legalize
    final_passes: list[FinalPass]
    check_build_after: Pass | None  # the first pass after which a node that cannot be built is there to stay


def calibration_in(passes: Sequence[Pass]) -> Calibrate | None:
    return next((step for step in passes if isinstance(step, Calibrate)), None)


def simulates_int8(passes: Sequence[Pass], work: Work) -> bool:
    """An accuracy goal is checked even where verification is off."""
    return work.verify.enabled or bool(
        (calibration := calibration_in(passes)) and (calibration.bounds or calibration.fp16_layers is not None)
    )


def schedule(
    passes: Sequence[Pass], work: Work, profile: dict[str, Range], gpu_fallback: bool, for_tensorrt: bool
) -> Schedule:
    """The INT8 layers are chosen before the model is adapted and split, and are written into the parts afterwards."""
    strict = for_tensorrt and sets_a_precision(passes) and not work.splits  # parts may build where the whole cannot
    calibration, kinds = calibration_in(passes), {base for step in passes for base in type(step).__mro__}
    function_may_change = any(map(_changes_the_function, passes)) or bool(work.constants)
    without_gpu, may_remove_nodes = work.goal == "no-gpu", any(map(_may_remove_nodes, passes))
    final = [
        CheckNoPlugins(nodes_may_go=may_remove_nodes) if without_gpu else None,
        CheckBuildable(strict=strict, in_parts=work.splits) if for_tensorrt else None,
        CheckProfile(profile=profile) if profile else None,
        CompleteScales(calibration, strips_qdq=StripQdq in kinds, loads_cache=LoadCalibrationCache in kinds),
        CheckPlacement(require=work.require, gpu_fallback=gpu_fallback, in_parts=work.splits),
        selection := SelectInt8(calibration=calibration),
        PlaceAgain(selection=selection) if work.max_latency is not None else None,
        AdaptIO(inputs_may_change=function_may_change) if work.io == "dla" else None,
        Split() if work.has_parts(gpu_fallback=gpu_fallback) else None,
        CheckCpuParts() if without_gpu else None,
        PackFrames() if work.camera else None,
        EstimateLatency(function_may_change=function_may_change) if for_tensorrt else None,
        ApplyInt8(calibration, next((kind for kind in INT8_PASSES if kind in kinds), Calibrate).pass_name),
        TakePixelsAsInt8() if work.camera else None,
    ]
    closing = [_LegalizeIfNeeded(keep_qdq=not sets_a_precision(passes))] if for_tensorrt else []
    settled = max((index + 1 for index, step in enumerate(passes) if _may_remove_nodes(step)), default=0)
    simplify = next((step for step in passes[settled:] if strict and isinstance(step, Simplify)), None)
    return Schedule([*_with_implied(passes, work), *closing], [step for step in final if step is not None], simplify)


def _with_implied(passes: Sequence[Pass], work: Work) -> list[Pass]:
    """Adds the passes that keys imply. They follow the leading ones that load or name weights, or cut the model."""
    leading = len(list(takewhile(lambda step: _changes_the_function(step) or isinstance(step, _OF_WEIGHTS), passes)))
    camera = work.camera_with_preprocessing
    implied = [
        FixInputs(values=work.constants) if work.constants else None,
        _ReplaceNmsPluginsIfAny() if work.goal == "no-gpu" else None,
        TakeFrames(camera=camera) if camera else None,
        NarrowOutputs(names=work.uint8_outputs) if work.uint8_outputs else None,
    ]
    return [*passes[:leading], *(step for step in implied if step is not None), *passes[leading:]]


def _changes_the_function(step: Pass) -> bool:
    return step.effect == "changes" and not step.is_simulated


def _may_remove_nodes(step: Pass) -> bool:
    return isinstance(step, Extract) or not is_builtin(step)
