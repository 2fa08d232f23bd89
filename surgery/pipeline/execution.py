"""A pipeline from start to end. Whatever can be refused is refused before the long work."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surgery.deploy.cache import encode_cache
from surgery.deploy.plan import BuildPlan, plan_build
from surgery.deploy.script import build_script, script_limits
from surgery.dla.int8 import QDQ_PLACEMENT
from surgery.passes.catalog import Calibrate, StripQdq
from surgery.passes.weight_passes import LoadWeights
from surgery.pipeline.building import engine_bytes, ready_tensorrt
from surgery.pipeline.manager import PassManager, Result
from surgery.pipeline.manifest import (
    beside,
    cache_path,
    checkpoints_of,
    describe_run,
    earlier_parts,
    encode,
    manifest_path,
    part_path,
    stem_of,
)
from surgery.pipeline.retraining import refuse_if_transformed
from surgery.pipeline.settings import Build
from surgery.report import Observer
from surgery.storage.declaration import moved
from surgery.storage.load import load_source
from surgery.storage.paths import as_path, check_distinct, same_file
from surgery.storage.save import Companion, Hashes, check_output, save_with_companions
from surgery.storage.transaction import check_destination

if TYPE_CHECKING:
    from surgery.pipeline.definition import Pipeline


def execute(pipeline: Pipeline, observer: Observer, *, to_build: bool = True) -> Result:
    """A model that is not meant `to_build` from, but to convert, gets no script."""
    settings, target = pipeline.settings, pipeline.target
    data, test = (each and moved(each, pipeline.path) for each in (settings.data, settings.verify.test_data))
    work = {key: getattr(settings, key) for key in ("shapes", "split", "require", "frozen")}
    verify = settings.verify.model_copy(update={"test_data": test})
    manager = PassManager(pipeline.passes, target=target.name, data=data, verify=verify, **work)
    model, output = as_path(pipeline.path(settings.input)), as_path(pipeline.path(settings.output))
    written = _destinations(pipeline, output)
    read = dict.fromkeys(manager.data_files, "the data") | (
        {pipeline.file: "the pipeline file"} if pipeline.file else {}
    )
    read |= dict.fromkeys(checkpoints_of(pipeline), "a checkpoint")
    in_place = same_file(model, output)
    check_distinct(written, read | ({} if in_place else {model: "the input model"}))
    build = settings.build or Build()
    use_dla = target.dla is not None and build.device != "gpu"
    tensorrt = (
        None if settings.build is None else ready_tensorrt(use_dla=use_dla, dla_core=build.dla_core, observer=observer)
    )

    observer.working(f"Loading {model.name}")
    source = load_source(model)
    sidecars = {file.path: "the input model's weights" for file in source.sidecars.values()}
    check_distinct({role: path for role, path in written.items() if not (in_place and role == _SIDECAR)}, sidecars)
    if any(isinstance(step, LoadWeights) for step in pipeline.passes):
        refuse_if_transformed(source)
    result = manager.run(source.model, observer)
    parts = {part_path(output, index, part.device): part.model for index, part in enumerate(result.parts)}
    taken = read | sidecars | {model: "the input model"} | {path: role for role, path in written.items()}
    for path in parts:
        check_destination(path)
        check_distinct({"a part of the output": path}, taken)

    # The script is for the board, whichever device an engine is built for here.
    needs: dict[str, Any] = {"gpu_nodes": result.gpu_nodes, "fp32_nodes": result.fp32_nodes, "int8": result.int8}
    board = plan_build(result.model, target, use_dla=target.dla is not None, dla_core=build.dla_core, **needs)
    for sentence in (*script_limits(board), *_cautions(board, result)) if to_build else ():
        observer.notice(sentence)
    manifest = describe_run(pipeline, output, source, result)
    cache = [] if board.int8 is None else [Companion(written[_CACHE], encode_cache(board.int8.scales, target))]
    engine = []
    if tensorrt is not None:
        plan = plan_build(result.model, target, use_dla=use_dla, dla_core=build.dla_core, **needs)
        engine = [Companion(written[_ENGINE], engine_bytes(result.model, plan, tensorrt, observer))]
        manifest["engine"] = {"builder": tensorrt.name, "device": "dla" if use_dla else "gpu"}

    def companions(hashes: Hashes, *of_parts: Hashes) -> list[Companion]:
        script = build_script(board, hashes, stem_of(output)).encode(errors="surrogateescape")
        return [
            Companion(written[_MANIFEST], encode(manifest, hashes, zip(result.parts, of_parts, strict=True))),
            *([Companion(written[_SCRIPT], script, True)] if to_build else []),
            *cache,
            *engine,
        ]

    def stale() -> list[Path]:
        """An earlier run's parts and cache would pass for this one's."""
        kept = [path for path, role in taken.items() if cache or role != _CACHE]
        return [path for path in earlier_parts(output) if not any(same_file(path, other) for other in kept)]

    observer.working(f"Saving {output.name}")
    files = save_with_companions(
        result.model, output, settings.save.external_data, settings.save.external_data_name, companions, parts, stale
    )
    if in_place:
        observer.notice(f"The result has replaced the input, {output.name}.")
    return replace(result, files=files, engine=written.get(_ENGINE))


_MANIFEST, _SCRIPT, _ENGINE, _SIDECAR = "the manifest", "the build script", "the engine", "the external data"
_CACHE = "the calibration cache"


def _destinations(pipeline: Pipeline, output: Path) -> dict[str, Path]:
    """Every file that the run will write, by its role."""
    build = pipeline.settings.build
    written = {"the output": output}
    sidecar = check_output(output, pipeline.settings.save.external_data_name)
    written |= {_MANIFEST: manifest_path(output), _SCRIPT: beside(output, ".build.sh")}
    if pipeline.target.cache_version and any(isinstance(step, (Calibrate, StripQdq)) for step in pipeline.passes):
        written[_CACHE] = cache_path(output)
    if sidecar is not None:
        written[_SIDECAR] = sidecar
    if build is not None:
        written[_ENGINE] = beside(output, ".engine") if build.engine is None else as_path(pipeline.path(build.engine))
    for path in written.values():
        check_destination(path)
    return written


def _cautions(plan: BuildPlan, result: Result) -> list[str]:
    if result.int8 is not None:
        return [QDQ_PLACEMENT] if result.int8.explicit and result.int8.int8_nodes and plan.use_dla else []
    on_dla = {place.name for place in result.placement.on("dla")}
    nodes = (node for node in result.model.graph if node.name in on_dla)
    if plan.use_dla and any(
        value.dtype is not None and value.dtype.name == "FLOAT" for node in nodes for value in node.outputs
    ):
        return [
            "The model is FP32 and the DLA will compute it in FP16, which was not verified. "
            "convert-dtype to fp16 checks that."
        ]
    return []
