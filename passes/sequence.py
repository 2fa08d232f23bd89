"""Answers questions about a whole sequence of passes: its order, its precision and its device patterns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from surgery.dla.target import Target
from surgery.passes.base import Pass
from surgery.passes.catalog import (
    Approximate,
    Calibrate,
    ConvertDtype,
    Legalize,
    LoadCalibrationCache,
    PlaceLayers,
    Simplify,
    StripQdq,
)
from surgery.passes.weight_passes import LoadWeights, RenameInitializers

INT8_PASSES = (Calibrate, LoadCalibrationCache, StripQdq)  # each of these gives tensors their scales
_AFTER_PLACEMENT = (RenameInitializers, LoadWeights, Legalize)  # load-weights has its own order check


def with_fused_ops_kept(passes: Sequence[Pass]) -> list[Pass]:
    """Returns the passes with `keep_fused` set on each `simplify` before an `approximate`, which prefers fused ops."""
    last = max((index for index, each in enumerate(passes) if isinstance(each, Approximate)), default=0)
    return [
        each.model_copy(update={"keep_fused": True}) if isinstance(each, Simplify) and index < last else each
        for index, each in enumerate(passes)
    ]


def sets_a_precision(passes: Sequence[Pass]) -> bool:
    """Returns whether these passes choose types or scales for TensorRT. Those of `--precision keep` do not."""
    return any(
        isinstance(each, INT8_PASSES) or (isinstance(each, ConvertDtype) and each.to != "keep") for each in passes
    )


def places_layers(passes: Sequence[Pass]) -> bool:
    return any(isinstance(each, PlaceLayers) for each in passes)


def device_patterns(passes: Sequence[Pass]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the patterns for the nodes that these passes keep off the DLA, and for those that they keep on it."""
    placements = [each for each in passes if isinstance(each, PlaceLayers)]
    conversions = [each for each in passes if isinstance(each, ConvertDtype) and each.to != "fp32"]
    conversions = [each for each in conversions if each.to != "keep" or each.keep_fp32][-1:]
    off = [each.gpu for each in placements] + [("*",) if each.to == "bf16" else each.keep_fp32 for each in conversions]
    return sum(off, ()), sum((each.dla for each in placements), ())


def order_error_of(step: Pass, earlier: Sequence[Pass], target: Target) -> str | None:
    """Returns an error message if the pass cannot follow the earlier ones, and None if it can."""
    if places_layers(earlier) and not isinstance(step, _AFTER_PLACEMENT):
        return f"{step.title()} comes after place-layers and would invalidate it. Move place-layers to the end."
    order_error = step.order_error(earlier, target)
    return order_error and f"{step.title()} cannot run here. {order_error}"


def dla_precision(passes: Sequence[Pass], target: Target, *, has_qdq: bool) -> Literal["fp16", "int8"]:
    """Returns what the DLA will compute in after these passes. A model's own Q/DQ is INT8, stripped or kept."""
    is_wanted = has_qdq or any(isinstance(each, (Calibrate, LoadCalibrationCache)) for each in passes)
    return "int8" if is_wanted and (target.dla is None or target.dla.int8) else "fp16"
