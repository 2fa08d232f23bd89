"""The `estimate` command: a model's estimated latency, its slowest layers, and what would help each of them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import onnx_ir as ir

from surgery.commands.hints import hints_for
from surgery.commands.opening import OpenedModel, open_model
from surgery.dla.comparison import Latency
from surgery.dla.devices import is_quantized
from surgery.dla.partition import Partition, Policy
from surgery.dla.targets.loading import TargetLike
from surgery.errors import SurgeryError, count, listing
from surgery.graph.constraints import KEEP_FP16
from surgery.graph.interface import inline_functions
from surgery.graph.nodes import label
from surgery.graph.shapes import dynamic_inputs, infer_shapes
from surgery.passes.estimating import latency_of
from surgery.passes.prediction import predict
from surgery.passes.selection import keep_off_dla, kept_by, select
from surgery.report import PassReport


@dataclass(frozen=True)
class Estimated:
    latency: Latency
    is_converted: bool  # a manifest says how the model is built
    hints: Sequence[str]  # for each layer of the estimate, what would make it faster, or ""
    notices: Sequence[str]
    obstacle: str | None = None  # why it cannot be built for the DLA, as a clause
    is_part: bool = False  # of a split model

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
    make_estimable(model)
    own = precision_of(opened)
    _check_precision(opened, own, precision, keep_fp16)
    if build.converted and precision not in (None, own):
        report.note(f"The model was converted for {own}. The estimate is for the same placement in {precision}.")
        opened = replace(opened, recorded=None)
        build = replace(build, fp16_nodes=frozenset())
    keep_off_dla(select(model.graph, gpu, report))
    for node, pattern in select(model.graph, keep_fp16, report).items():
        KEEP_FP16.set(node, kept_by(pattern))
    build = replace(build, precision=precision or own, gpu_fallback=build.gpu_fallback and gpu_fallback)
    _tell_names_apart(model.graph)
    target = target if build.gpu_fallback else target.without_gpu_fallback()
    found = predict(model, target, Policy(objective=opened.objective)).partition
    latency = opened.completed(latency_of(model, found, build))
    assert latency is not None
    obstacle = None
    if _loses_fallback(opened, gpu_fallback) and (why := _why_it_needs_the_gpu(found, latency.result.loadables)):
        obstacle = "its build without GPU fallback is predicted to fail"
        report.note(f"A build without GPU fallback is predicted to fail: {why}. The estimate counts the GPU's time.")
    for sentence in _caveats(opened):
        report.note(sentence)
    is_part = opened.needs is not None and opened.needs.part is not None
    hints = hints_for(latency.result, found, converted=build.converted)
    return Estimated(latency, build.converted, hints, [*opened.notices, *report.notes], obstacle, is_part)


def make_estimable(model: ir.Model) -> None:
    """Rejects dynamic inputs, and inlines the local functions."""
    if dynamic := dynamic_inputs(model):
        declared = enumerate(dynamic[0].shape or (1,))
        example = "x".join(str(size if isinstance(size, int) else 224 if axis else 1) for axis, size in declared)
        raise SurgeryError(
            f"The time depends on the shape of {listing(repr(value.name) for value in dynamic)}, which is dynamic. "
            f"Pin it to the sizes that you will run, as in --shape {dynamic[0].name}={example}."
        )
    if model.functions:
        inline_functions(model)
        infer_shapes(model)


def precision_of(opened: OpenedModel) -> Literal["fp16", "int8"]:
    return "int8" if is_quantized(opened.model) else opened.build.precision


def _tell_names_apart(graph: ir.Graph) -> None:
    """An estimate refers to nodes by their names, which an export need not keep distinct."""
    seen = Counter[str]()
    for node in graph:
        seen[name := label(node)] += 1
        if seen[name] > 1:
            node.name = f"{name} #{seen[name]}"


def _caveats(opened: OpenedModel) -> Iterator[str]:
    needs, target = opened.needs, opened.target.name
    if needs is not None and needs.target.name != target:
        yield (
            f"The model was converted for target {needs.target.name}, and is estimated for {target}. "
            f"Convert the raw export with --target {target} before you build it."
        )
    if needs is not None and needs.whole is not None:
        yield f"This is one part of {needs.whole.name}. Estimate that file for the time of all the parts."


def _check_precision(opened: OpenedModel, own: str, asked: str | None, keep_fp16: Sequence[str]) -> None:
    if keep_fp16 and (asked or own) != "int8":
        raise SurgeryError("--keep-fp16 keeps layers out of INT8. Add --precision int8.")
    if asked == "int8" and opened.target.dla is not None and not opened.target.dla.int8:
        raise SurgeryError(f"The DLA of target {opened.target.name} computes in FP16 only. Use --precision fp16.")
    if asked == "fp16" and is_quantized(opened.model):
        raise SurgeryError("The model's Q/DQ nodes make it INT8. Leave out --precision, or estimate the float model.")


def _loses_fallback(opened: OpenedModel, gpu_fallback: bool) -> bool:
    """Whether the build has no GPU fallback, and no conversion has prepared the model for that."""
    dla, build = opened.target.dla, opened.build
    if dla is None or not build.gpu_fallback:
        return False
    return not gpu_fallback or not (dla.gpu_fallback or build.converted)


def _why_it_needs_the_gpu(found: Partition, loadables: int) -> str | None:
    if off := [place for place in found.places.values() if place.device == "gpu"]:
        return f"the GPU has {count(len(off), 'node')}, such as {off[0].name} ({off[0].reason})"
    return f"it has {loadables} DLA subgraphs" if loadables > 1 else None
