"""The calibrate pass, which measures an INT8 scale for every float tensor on the user's samples."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from surgery.data.samples import evenly
from surgery.errors import SurgeryError, count
from surgery.graph.constants import HALVES
from surgery.graph.constraints import KEEP_FP16, KEEP_FP32
from surgery.graph.interface import inline_functions
from surgery.graph.nodes import label
from surgery.graph.scales import LEVELS, SCALE, Scale, reaches_an_output
from surgery.passes.base import Context
from surgery.passes.precision.hazards import divisors, fp16_hazards
from surgery.passes.quantizing.averages import averages_to_convs
from surgery.passes.quantizing.equalization import equalize
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.quantizing.qdq import is_quantized_in_any_way, prepare_for_int8
from surgery.passes.selection import kept_by, select
from surgery.quant.eligibility import likely_layers
from surgery.quant.layers import inner_tensors
from surgery.quant.measuring import Feeds, activations, calibrating_errors, measure_tensors
from surgery.quant.saturation import emphases
from surgery.quant.scheme import HISTOGRAM
from surgery.quant.sensitivity import Profile, measure_profiles
from surgery.quant.spreading import spread_scales
from surgery.reasons import Code, Reason
from surgery.runtime.ranges import Ranges
from surgery.verify.accuracy import USUAL_SNR
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.recognition import task_of

_FEW_SAMPLES = 16
_RECOGNIZED_ON, _PROFILED = 8, 64  # the most samples that show the task, and that sensitivities are measured on
_NEGLIGIBLE = 0.15  # of the noise that the goal allows


def calibrate(model: ir.Model, context: Context, options: Int8Options) -> None:
    report, ranges = context.report, Ranges()
    if is_quantized_in_any_way(model):
        raise SurgeryError("The model is quantized already, and calibrate needs floats. Put strip-qdq before it.")
    inline_functions(model)
    prepare_for_int8(model, context)
    for node, pattern in select(model.graph, options.keep_fp16, report).items():
        KEEP_FP16.set(node, kept_by(pattern))
    has_scales = any(map(SCALE.get, activations(model.graph)))  # a rewrite that changes values would invalidate them
    if options.average_by_conv and context.target.dla is not None:
        averages_to_convs(model, context.target.dla, report)
    if context.real_data:
        task = recognized_task(model, context, options)
        if options.equalize and not has_scales:
            profiles = measure_profiles(model, calibrating(context, options, _PROFILED), task)
            layers = likely_layers(model.graph, context.target, task)
            equalize(
                model, context, layers, profiles, _negligible_noise(options, task) if context.judges_int8 else None
            )
        ranges = measure_scales(model, context, options, task)
    # A weakly typed build runs every layer of an FP32 model in FP16 or INT8, unless it is told otherwise.
    if not context.target.strongly_typed and not any(value.dtype in HALVES for value in activations(model.graph)):
        for node, why in fp16_hazards(model.graph, ranges, trusted=context.real_data).items():
            KEEP_FP32.set(node, Reason(Code.NEEDS_FP32, why))
            report.declined(label(node), "stays FP32", Reason(Code.NEEDS_FP32, why))


def recognized_task(model: ir.Model, context: Context, options: Int8Options) -> AnyTask | None:
    with calibrating_errors():
        return task_of(model, calibrating(context, options, _RECOGNIZED_ON), options.task)


def _negligible_noise(options: Int8Options, task: AnyTask | None) -> float:
    """Returns the noise that is far below what the goal allows, or 0 if the two cannot be compared."""
    if options.bounds.keys() - {"min_snr" if task is None else "max_loss"}:
        return 0
    if task is None:
        return _NEGLIGIBLE * 10 ** ((USUAL_SNR - options.bounds.get("min_snr", USUAL_SNR)) / 10)
    return _NEGLIGIBLE * (options.bounds.get("max_loss", task.usual_losses[0]) / task.usual_losses[0]) ** 2


def measure_scales(model: ir.Model, context: Context, options: Int8Options, task: AnyTask | None) -> Ranges:
    """Gives a scale to each tensor that has none. Returns the ranges of all tensors."""
    graph = model.graph
    spread_scales(graph)
    wanted = {value.name or "": value for value in activations(graph) if SCALE.get(value) is None}
    # A tensor inside a fused layer is never rounded, and an output must never be clipped: both get their whole range.
    inner, profile = inner_tensors(graph), Profile()
    clipped = [name for name, value in wanted.items() if value not in inner and not reaches_an_output(value)]
    if clipped and options.method == "mse":
        profile = measure_profiles(model, calibrating(context, options, _PROFILED), task)[0]
    emphasis = emphases(graph, profile)
    histograms_of = {name: emphasis.get(name) for name in clipped if options.method != "minmax"}
    found = measure_tensors(model, calibrating(context, options), histograms_of, divisors(graph))
    for name, value in wanted.items():
        histogram, size = found.histograms.get(name), found.peaks.get(name, 0)
        if histogram is not None and math.isfinite(size):
            size = histogram.range(options.method, options.percentile) or size
        factor = float(np.float32(size / LEVELS))
        SCALE.set(value, Scale(factor if np.finfo(np.float32).tiny < factor < math.inf else None))
        if histogram is not None and name in profile and histogram.peak > 0:
            HISTOGRAM.set(value, histogram)
    if wanted:
        context.report.changed("measured a tensor", len(wanted))
        few = " They may miss part of a range: a few hundred is usual." if found.samples < _FEW_SAMPLES else ""
        context.report.note(f"Calibrated by {options.method} on {count(found.samples, 'sample')}.{few}")
    return Ranges(found.peaks, found.smallest)


def calibrating(context: Context, options: Int8Options, most: int | None = None) -> Iterator[Feeds]:
    """Yields the samples that are not held out, or at most so many of them, and shows the progress."""

    def numbered() -> Iterator[tuple[int, Feeds]]:
        assert context.samples is not None
        return (each for each in enumerate(context.samples()) if not (context.holds_out and options.holds_out(each[0])))

    for index, feeds in evenly(numbered, most, context.progress):
        for name, array in feeds.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise SurgeryError(f"Sample {index} has NaN in '{name}', which hides every range. Remove it.")
        yield feeds
