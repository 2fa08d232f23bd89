"""The `estimate` command: a model's estimated latency, its slowest layers, and what would help each of them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from surgery.commands.hints import hints_for
from surgery.commands.opening import OpenedModel, open_model
from surgery.dla.comparison import Latency
from surgery.dla.devices import is_quantized
from surgery.dla.partition import Partition
from surgery.dla.targets.loading import TargetLike
from surgery.errors import SurgeryError, count, listing
from surgery.graph.constraints import KEEP_FP16, KEEP_ON_GPU
from surgery.graph.interface import inline_functions
from surgery.graph.shapes import dynamic_inputs, infer_shapes
from surgery.passes.estimating import latency_of
from surgery.passes.prediction import predict
from surgery.passes.selection import kept_by, select
from surgery.reasons import Code, Reason
from surgery.report import PassReport


@dataclass(frozen=True)
class Estimated:
    latency: Latency
    is_converted: bool  # a manifest says how the model is built
    hints: Sequence[str]  # for each layer of the estimate, what would make it faster, or ""
    notices: Sequence[str]

    def summary(self) -> dict[str, Any]:
        pairs = zip(self.latency.result.layers, self.hints, strict=True)
        layers = [layer.summary() | ({"help": hint} if hint else {}) for layer, hint in pairs]
        return self.latency.summary() | {"target": self.latency.target.name, "notices": self.notices, "layers": layers}


def estimate_model(
    path: str | os.PathLike[str], *, target: TargetLike | None = None, module: str | None = None,
    dla_clock: float | None = None, shapes: Mapping[str, Sequence[int]] | None = None, data: str | None = None,
    precision: Literal["fp16", "int8"] | None = None, gpu: Sequence[str] = (), keep_fp16: Sequence[str] = (),
    gpu_fallback: bool = True,
) -> Estimated:  # fmt: skip
    """Estimates a raw export as trtexec would build it, or a converted model as its manifest says. Nothing is run."""
    opened = open_model(path, target, shapes, data, module=module, dla_clock=dla_clock)
    return estimate_opened(opened, precision=precision, gpu=gpu, keep_fp16=keep_fp16, gpu_fallback=gpu_fallback)


def estimate_opened(
    opened: OpenedModel, *, precision: Literal["fp16", "int8"] | None = None, gpu: Sequence[str] = (),
    keep_fp16: Sequence[str] = (), gpu_fallback: bool = True,
) -> Estimated:  # fmt: skip
    model, target, build, report = opened.model, opened.target, opened.build, PassReport("")
    if dynamic := dynamic_inputs(model):
        example = f"{dynamic[0].name}={'x'.join(str(n if isinstance(n, int) else 1) for n in dynamic[0].shape or (1,))}"
        raise SurgeryError(
            f"The time depends on the shape of {listing(repr(value.name) for value in dynamic)}, which is dynamic. "
            f"Pin it, as in --shape {example}."
        )
    if model.functions:
        inline_functions(model)
        infer_shapes(model)
    own = "int8" if is_quantized(model) else build.precision
    _check_precision(opened, own, precision, keep_fp16)
    if build.converted and precision not in (None, own):
        report.note(f"The model was converted for {own}. The estimate is for the same placement in {precision}.")
        opened = replace(opened, gpu_only_ms=None)
        build = replace(build, fp16_nodes=())
    for node, pattern in select(model.graph, gpu, report).items():
        KEEP_ON_GPU.set(node, Reason(Code.USER_PATTERN, f"the pattern '{pattern}' puts it there"))
    for node, pattern in select(model.graph, keep_fp16, report).items():
        KEEP_FP16.set(node, kept_by(pattern))
    build = replace(build, precision=precision or own, gpu_fallback=build.gpu_fallback and gpu_fallback)
    found = predict(model, target).partition
    latency = opened.completed(latency_of(model, found, build))
    assert latency is not None
    if not gpu_fallback and opened.build.gpu_fallback and (why := _why_it_needs_the_gpu(found)):
        report.note(f"A build without GPU fallback is predicted to fail: {why}. The estimate counts the GPU's time.")
    hints = hints_for(latency.result, found, converted=build.converted)
    return Estimated(latency, build.converted, hints, [*opened.notices, *report.notes])


def _check_precision(opened: OpenedModel, own: str, asked: str | None, keep_fp16: Sequence[str]) -> None:
    if keep_fp16 and (asked or own) != "int8":
        raise SurgeryError("--keep-fp16 keeps layers out of INT8. Add --precision int8.")
    if asked == "int8" and opened.target.dla is not None and not opened.target.dla.int8:
        raise SurgeryError(f"The DLA of target {opened.target.name} computes in FP16 only. Use --precision fp16.")
    if asked == "fp16" and is_quantized(opened.model):
        raise SurgeryError("The model's Q/DQ nodes make it INT8. Leave out --precision, or estimate the float model.")


def _why_it_needs_the_gpu(found: Partition) -> str | None:
    if off := [place for place in found.places.values() if place.device == "gpu"]:
        return f"the GPU has {count(len(off), 'node')}, such as {off[0].name} ({off[0].reason})"
    return f"it has {len(found.subgraphs)} DLA subgraphs" if len(found.subgraphs) > 1 else None
