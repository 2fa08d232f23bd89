"""The calibrate pass, which measures an INT8 scale for every float tensor on the user's samples."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, count
from surgery.graph.constants import HALVES
from surgery.graph.constraints import KEEP_FP16, KEEP_FP32
from surgery.graph.interface import inline_functions
from surgery.graph.nodes import is_op, label, operand
from surgery.graph.scales import LEVELS, SCALE, Scale, reaches_an_output
from surgery.passes.base import Context
from surgery.passes.precision.hazards import divisors, fp16_hazards
from surgery.passes.quantizing.averages import averages_to_convs
from surgery.passes.quantizing.equalization import equalize
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.quantizing.qdq import is_quantized_in_any_way, prepare_for_int8
from surgery.passes.selection import kept_by, select
from surgery.quant.layers import inner_tensors
from surgery.quant.measuring import Feeds, activations, measure_tensors
from surgery.quant.spreading import spread_scales
from surgery.quant.weights import INPUT_MEANS, InputMeans, channel_axis
from surgery.reasons import Code, Reason
from surgery.runtime.ranges import Ranges

_FEW_SAMPLES = 16


def calibrate(model: ir.Model, context: Context, options: Int8Options) -> None:
    report, ranges = context.report, Ranges()
    if is_quantized_in_any_way(model):
        raise SurgeryError("The model is quantized already, and calibrate needs floats. Put strip-qdq before it.")
    inline_functions(model)
    prepare_for_int8(model, context)
    for node, pattern in select(model.graph, options.keep_fp16, report).items():
        KEEP_FP16.set(node, kept_by(pattern))
    if options.average_by_conv and context.target.dla is not None:
        averages_to_convs(model, context.target.dla, report)
    if context.real_data:
        if options.equalize and not any(map(SCALE.get, activations(model.graph))):  # it would invalidate scales
            equalize(model, lambda: _calibrating(context, options), report)
        ranges = measure_scales(model, context, options)
    # A weakly typed build runs every layer of an FP32 model in FP16 or INT8, unless it is told otherwise.
    if not context.target.strongly_typed and not any(value.dtype in HALVES for value in activations(model.graph)):
        for node, why in fp16_hazards(model.graph, ranges, trusted=context.real_data).items():
            KEEP_FP32.set(node, Reason(Code.NEEDS_FP32, why))
            report.declined(label(node), "stays FP32", Reason(Code.NEEDS_FP32, why))


def measure_scales(model: ir.Model, context: Context, options: Int8Options) -> Ranges:
    """Gives a scale to each tensor that has none. Returns the ranges of all tensors."""
    graph = model.graph
    spread_scales(graph)
    wanted = {value.name or "": value for value in activations(graph) if SCALE.get(value) is None}
    # A tensor inside a fused layer is never rounded, and an output must never be clipped: both get their whole range.
    inner = inner_tensors(graph)
    clipped = {name for name, value in wanted.items() if value not in inner and not reaches_an_output(value)}
    convs = _corrected_convs(graph, options)
    found = measure_tensors(
        model,
        _calibrating(context, options, checked=True),
        histograms_of=() if options.method == "minmax" else clipped,
        means_of={operand(conv).name or "" for conv in convs},
        smallest_of=divisors(graph),
    )
    for name, value in wanted.items():
        size = found.histograms[name].range(options.method, options.percentile) if name in found.histograms else 0
        factor = float(np.float32(size / LEVELS))
        SCALE.set(value, Scale(factor if np.finfo(np.float32).tiny < factor < math.inf else None))
    for conv in convs:
        if (means := found.means.get(operand(conv).name or "")) is not None and np.isfinite(means).all():
            INPUT_MEANS.set(conv, InputMeans(means, operand(conv).name))
    if wanted:
        context.report.changed("measured a tensor", len(wanted))
        few = " They may miss part of a range: a few hundred is usual." if found.samples < _FEW_SAMPLES else ""
        context.report.note(f"Calibrated by {options.method} on {count(found.samples, 'sample')}.{few}")
    return Ranges({name: each.peak for name, each in found.histograms.items()}, found.smallest)


def is_measured(graph: ir.Graph, options: Int8Options) -> bool:
    """Returns whether every tensor has its scale, and every Conv has the input means for its bias correction."""
    return all(map(SCALE.get, activations(graph))) and all(map(INPUT_MEANS.get, _corrected_convs(graph, options)))


def _corrected_convs(graph: ir.Graph, options: Int8Options) -> list[ir.Node]:
    return [node for node in graph if options.correct_bias and is_op(node, "Conv") and channel_axis(node) is not None]


def _calibrating(context: Context, options: Int8Options, *, checked: bool = False) -> Iterator[Feeds]:
    assert context.samples is not None
    for index, feeds in enumerate(context.samples()):
        context.progress(index, None)
        for name, array in feeds.items() if checked else ():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise SurgeryError(f"Sample {index} has NaN in '{name}', which hides every range. Remove it.")
        if not (context.holds_out and options.holds_out(index)):
            yield feeds
