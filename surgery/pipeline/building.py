"""Building an engine, for a pipeline's `build` section or for a model that is already converted."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from surgery.deploy.engine import TensorRT, build_engine, check_can_build, find_tensorrt
from surgery.deploy.plan import BuildPlan, plan_build
from surgery.dla.targets import DEFAULT_TARGET, target_named
from surgery.errors import SurgeryError
from surgery.graph.outline import Outline
from surgery.pipeline.manager import prepare
from surgery.pipeline.manifest import BuildNeeds, cache_path, manifest_path, read_build_needs, read_quantization
from surgery.report import Observer
from surgery.storage.load import load_source
from surgery.storage.paths import as_path, check_distinct
from surgery.storage.transaction import check_destination, transaction


def ready_tensorrt(*, use_dla: bool, dla_core: int, observer: Observer) -> TensorRT:
    """The installed TensorRT, if it can make this kind of engine here."""
    observer.working("Starting TensorRT")
    tensorrt = find_tensorrt()
    check_can_build(tensorrt, use_dla=use_dla, dla_core=dla_core)
    return tensorrt


def engine_bytes(model: ir.Model, plan: BuildPlan, tensorrt: TensorRT, observer: Observer) -> bytes:
    observer.working(f"Building the engine with {tensorrt.name}")
    engine = build_engine(Outline.of(model), plan, tensorrt)
    cards = ", for RTX cards: it does not run on a Jetson" if tensorrt.is_rtx else ""
    observer.notice(f"{tensorrt.name} built a {'DLA' if plan.use_dla else 'GPU'} engine{cards}.")
    if plan.int8 is not None and tensorrt.builds_typed(use_dla=plan.use_dla):
        observer.notice("It reads no calibration cache, so it was given the same scales and INT8 layers as Q/DQ.")
    return engine


def build_model(
    model: str | os.PathLike[str],
    engine: str | os.PathLike[str],
    *,
    target: str | None,
    device: str | None,
    dla_core: int,
    shapes: Mapping[str, Sequence[int]],
    observer: Observer,
) -> Path:
    """Build a model as it is. The manifest beside it gives the target and the pinned layers."""
    engine = as_path(engine)
    check_destination(engine)
    observer.working("Loading the model")
    source = load_source(model)
    read = {file.path: "the model's weights" for file in source.sidecars.values()}
    read[cache_path(source.path)] = "the calibration cache"
    check_distinct(
        {"the engine": engine}, read | {source.path: "the model", manifest_path(source.path): "the manifest"}
    )
    needs = read_build_needs(source) or BuildNeeds(DEFAULT_TARGET, (), ())
    platform = target_named(target or needs.target)
    if device == "dla" and platform.dla is None:
        raise SurgeryError(f"Target {platform.name} has no DLA. Change --device or --target.")
    use_dla = platform.dla is not None and device != "gpu"
    tensorrt = ready_tensorrt(use_dla=use_dla, dla_core=dla_core, observer=observer)

    prepare(source.model, shapes, observer).declare_outputs(source.model)
    plan = plan_build(
        source.model,
        platform,
        use_dla=use_dla,
        dla_core=dla_core,
        gpu_nodes=needs.gpu_nodes,
        fp32_nodes=needs.fp32_nodes,
        int8=read_quantization(source, needs),
    )
    content = engine_bytes(source.model, plan, tensorrt, observer)
    with transaction(engine) as work:
        work.commit(work.stage(engine, [content]), {})
    return engine
