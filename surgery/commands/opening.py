"""Opens a model for a command that only inspects it, with what its manifest says about its build."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.data.preparing import prepare
from surgery.deploy.manifest import LatencyRecord
from surgery.deploy.needs import BuildNeeds, read_build_needs
from surgery.dla.comparison import Latency
from surgery.dla.objective import Objective
from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import TargetLike, load_target, on_module
from surgery.errors import SurgeryError
from surgery.graph.constraints import KEEP_FP32, KEEP_OFF_DLA
from surgery.graph.nodes import label
from surgery.graph.pixels import PACKS
from surgery.passes.estimating import BuildFlags
from surgery.reasons import Code, Reason
from surgery.report import Observer
from surgery.storage.load import Source, load_source

_IN_MANIFEST = Reason(Code.IN_MANIFEST, "the manifest keeps it on the GPU")
_CPU_IN_MANIFEST = Reason(Code.IN_MANIFEST, "the manifest puts it in a CPU part")
_FP32_IN_MANIFEST = Reason(Code.IN_MANIFEST, "the manifest says so")


class _Notices(Observer):
    def __init__(self) -> None:
        self.sentences: list[str] = []

    def notice(self, sentence: str) -> None:
        self.sentences.append(sentence)


@dataclass(frozen=True)
class OpenedModel:
    model: ir.Model  # with its shapes inferred, and its nodes constrained
    target: Target
    build: BuildFlags
    notices: list[str]
    recorded: LatencyRecord | None = None  # the manifest's estimates, if they are for this GPU
    needs: BuildNeeds | None = None  # of a converted model

    @property
    def objective(self) -> Objective:
        return Objective() if self.needs is None else self.needs.objective

    def completed(self, latency: Latency | None) -> Latency | None:
        """The GPU alone would run the original, and not the forms that a conversion has made for the DLA."""
        if latency is None or (recorded := self.recorded) is None:
            return latency
        alone, raw = latency.gpu_only.scaled_to(recorded.gpu_only_ms), recorded.raw
        return replace(latency, gpu_only=alone, export_gpu_ms=None if raw is None else raw.gpu_ms)


def open_model(
    path: str | os.PathLike[str] | Source, target: TargetLike | None, shapes: Mapping[str, Sequence[int]] | None,
    data: str | None, *, module: str | None, dla_clock: float | None, default_target: str = DEFAULT_TARGET,
) -> OpenedModel:  # fmt: skip
    """The target is `target`, else the manifest's, else `default_target`."""
    notices, platform, needs = _Notices(), None if target is None else load_target(target), None
    source = path if isinstance(path, Source) else load_source(path)
    try:
        needs = read_build_needs(source)
    except SurgeryError as problem:
        notices.notice(f"The manifest is ignored. {problem}")
    platform = on_module(platform or (needs.target if needs else load_target(default_target)), module, dla_clock)
    prepare(source.model, shapes or {}, notices, data)
    if needs is None:
        return OpenedModel(source.model, platform, BuildFlags(), notices.sentences)
    constrain(source.model, needs.gpu_nodes, needs.fp32_nodes)
    on_cpu = set(needs.cpu_nodes)
    for node in source.model.graph:
        if label(node) in on_cpu:
            KEEP_OFF_DLA.set(node, _CPU_IN_MANIFEST)
        elif label(node) in needs.packing_nodes:
            PACKS.set(node, True)
    same_gpu = (platform.rates, platform.module.gpu_factor) == (needs.target.rates, needs.target.module.gpu_factor)
    recorded = needs.latency if same_gpu and needs.part is None else None
    return OpenedModel(source.model, platform, build_flags(source.model, needs), notices.sentences, recorded, needs)


def build_flags(model: ir.Model, needs: BuildNeeds) -> BuildFlags:
    build = BuildFlags.of_a_conversion(model, needs.int8_nodes, gpu_fallback=not needs.options.is_strict)
    return build if needs.int8_nodes else replace(build, fp16_nodes=frozenset(needs.outside_qdq))


def constrain(model: ir.Model, gpu_nodes: Collection[str], fp32_nodes: Collection[str]) -> None:
    """Gives the nodes of a loaded model the constraints that a manifest or a build plan lists by name."""
    on_gpu, in_fp32 = set(gpu_nodes), set(fp32_nodes)
    for node in model.graph:
        if label(node) in in_fp32:
            KEEP_FP32.set(node, _FP32_IN_MANIFEST)
        elif label(node) in on_gpu:
            KEEP_OFF_DLA.set(node, _IN_MANIFEST)
