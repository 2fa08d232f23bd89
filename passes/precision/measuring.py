"""Runs a model before its conversion to measure the ranges of its tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.graph.nodes import is_op, is_random
from surgery.passes.base import Context
from surgery.passes.precision.hazards import divisors
from surgery.passes.precision.plausible import plausible_inputs, plausible_peaks
from surgery.runtime.ranges import RangeCollector, Ranges
from surgery.runtime.session import RunError
from surgery.runtime.stubs import plugin_nodes


def collector_for(model: ir.Model, context: Context, to: str) -> RangeCollector | None:
    """Returns a range collector for the verification before this pass to fill, which saves the pass its own runs."""
    # Verification stubs plugin ops with noise, and this pass turns Constant nodes into initializers before measuring.
    plain = not plugin_nodes(model) and not any(is_op(node, "Constant") or is_random(node) for node in model.graph)
    return _collector(model, context, to) if plain and _can_overflow(model, context, to) else None


def runs_in_fp16(context: Context, to: str) -> bool:
    """Returns whether the engine will compute in FP16. A weakly typed DLA build does, whatever the model's types."""
    target = context.target
    by_the_builder = to in ("keep", "fp32") and target.dla is not None and not target.strongly_typed
    return to == "fp16" or (by_the_builder and context.samples is not None and "calibrate" not in context.history)


def measure_ranges(model: ir.Model, context: Context, to: str) -> Ranges:
    if not _can_overflow(model, context, to):
        return Ranges()
    if context.samples is None:
        context.report.note(
            "The model was not run: ranges are judged from the weights and from known fragile patterns. "
            "Give --data to measure them."
        )
        return Ranges()

    def counted() -> Iterator[Mapping[str, Array]]:
        for index, feeds in enumerate(_samples(context)):
            context.progress(index, None)
            yield feeds

    if (collector := context.collector) is None or not collector.runs:
        try:
            (collector := _collector(model, context, to)).measure(model, counted())
        except RunError as problem:
            raise SurgeryError(
                f"convert-dtype cannot run the model to measure its ranges: {problem}. "
                "Give samples that it accepts with --data, or use --no-verify with no --data."
            ) from None
    if not context.real_data:
        also = "".join(f", on {phrase}" for phrase in collector.on_variants)
        context.report.note(f"Ranges were measured on noise{also}. Real samples are more reliable: give --data.")
        ranges = collector.ranges
        ranges.plausible = plausible_peaks(model.graph, ranges, collector.on_variants, context.report)
    return collector.ranges


def _samples(context: Context) -> Iterator[Mapping[str, Array]]:
    return itertools.chain.from_iterable(draw() for draw in (context.samples, context.profile_bounds) if draw)


def _collector(model: ir.Model, context: Context, to: str) -> RangeCollector:
    variants = {}
    if not context.real_data and runs_in_fp16(context, to):
        ends = list(context.profile_bounds()) if context.profile_bounds else []
        variants = plausible_inputs(model.graph, ends[-1] if ends else next(_samples(context)), sizes_known=bool(ends))
    return RangeCollector(divisors(model.graph), variants)


def _can_overflow(model: ir.Model, context: Context, to: str) -> bool:
    types = {value.dtype for node in model.graph for value in (*node.inputs, *node.outputs) if value is not None}
    narrows_integers = context.real_data and not context.target.int64 and ir.DataType.INT64 in types
    narrows_floats = runs_in_fp16(context, to) or (to == "bf16" and context.real_data)  # noise is far from BF16's limit
    return narrows_floats or narrows_integers or (to != "keep" and ir.DataType.DOUBLE in types)
