"""The `build` command, which builds an engine from a model without running any passes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surgery.commands.builders import BoardBuilder, LocalBuilder, on_board, ready_tensorrt
from surgery.data.preparing import prepare
from surgery.deploy.audit.agreement import Audited
from surgery.deploy.companions import cache_path, manifest_path, script_path
from surgery.deploy.manifest import originals_of
from surgery.deploy.needs import BuildNeeds, read_build_needs, read_quantization
from surgery.deploy.options import EngineOptions
from surgery.deploy.planning import BuildUnit, check_formats, check_replace_no_model, files_of, on_the_gpu, plan_for
from surgery.deploy.staleness import record_for
from surgery.deploy.trtexec import check_script_formats, script_limits
from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import load_target, on_module, target_for
from surgery.errors import SurgeryError, listing
from surgery.passes.catalog import ConvertDtype, LowerForDla, PlaceLayers
from surgery.passes.prediction import predict
from surgery.passes.sequence import INT8_PASSES
from surgery.report import Observer
from surgery.storage.load import Source, load_source
from surgery.storage.paths import as_path, check_distinct
from surgery.storage.transaction import check_destination, write_files
from surgery.weights.record import passes_on_record

# After one of these passes, the model alone does not say how it must be built.
_NEED_THE_MANIFEST = frozenset(each.pass_name for each in (*INT8_PASSES, ConvertDtype, LowerForDla, PlaceLayers))
_OF_THE_INTERFACE = ("standalone", "gpu_fallback", "input_format", "output_format")


@dataclass(frozen=True)
class Outcome:
    files: list[Path]  # the engine first
    audits: list[Audited]  # of a build on a board


def build_from(
    model: str | os.PathLike[str], engine: str | os.PathLike[str], *, target: str | None = None,
    device: str | None = None, shapes: Mapping[str, Sequence[int]] | None = None, host: str | None = None,
    measure: bool = True, options: Mapping[str, Any] | None = None, observer: Observer | None = None,
    data: str | None = None, module: str | None = None, dla_clock: float | None = None,
) -> Outcome:  # fmt: skip
    """Builds a model as it is, here or on a `host`. Its manifest supplies the target, constraints and options.

    `options` are keys of a pipeline's `build` section, which override the manifest's.
    """
    observer, engine = observer or Observer(), as_path(engine)
    given = EngineOptions.parse(options or {}, "the build's options")
    platform = None if target is None else load_target(target)
    check_destination(engine)
    observer.working("Loading the model")
    source = load_source(model)
    if (stored := read_build_needs(source)) is None:
        _check_not_converted(source)
    elif stored.part == "cpu":
        raise SurgeryError(f"{source.path.name} is a CPU part, which ONNX Runtime runs as it is. Build the DLA parts.")
    with contextlib.ExitStack() as stack:
        choices: dict[str, Any] = {"measure": measure, "module": module, "dla_clock": dla_clock}
        board = None if host is None else stack.enter_context(on_board(host, observer, **choices))
        platform = platform or (stored.target if stored else _target_of(board))
        stored, platform = stored or BuildNeeds(platform), on_module(platform, module, dla_clock)
        needs, use_dla = _merge_options(stored, given, source, platform, device)
        _check_files(source, needs, engine, remote=board is not None)
        if board is not None:
            board.check(platform)
        core = needs.options.dla_core
        builder = board or LocalBuilder(ready_tensorrt(use_dla=use_dla, dla_core=core, observer=observer), observer)

        prepare(source.model, shapes or {}, observer, data).declare_outputs(source.model)
        check_formats(given, [source.model])
        plan = plan_for(source.model, platform, needs, read_quantization(source, needs), use_dla=use_dla)
        if plan.no_fallback and (off := predict(source.model, platform).placement().on("gpu")):
            observer.notice(f"This build has no GPU fallback, but {listing(p.name for p in off)} is likely to need it.")
        if board is not None and not plan.dynamic_inputs:
            check_script_formats(plan)
            for sentence in script_limits(plan):
                observer.notice(sentence)
        made = builder.build([BuildUnit("", source.model, plan)], [engine])
    overrides = _overrides(stored, given, use_dla=use_dla)
    files = [*made.files, record_for(made.files[0], source.path, source.hashes, stored, overrides)]
    write_files({each.path: each.content for each in files})
    return Outcome([each.path for each in files], made.audits)


def _overrides(stored: BuildNeeds, given: EngineOptions, *, use_dla: bool) -> list[str]:
    """Returns the settings with which the engine takes other tensors, or another device, than its manifest says."""
    keys = [key for key in _OF_THE_INTERFACE if key in given.model_fields_set]
    changed = [key for key in keys if getattr(given, key) != getattr(stored.options, key)]
    return changed + ["device"] * (use_dla != (stored.target.dla is not None and stored.part != "gpu"))


def _check_not_converted(source: Source) -> None:
    """Raises if a model without a manifest was converted, as its metadata or the build script beside it shows."""
    script = script_path(source.path)
    has_script = script.is_file() and source.sha256.encode() in script.read_bytes()
    if has_script or _NEED_THE_MANIFEST.intersection(passes_on_record(source.model)):
        raise SurgeryError(
            f"{source.path.name} was converted, but its manifest is not beside it, so its target, layer constraints, "
            "build options and INT8 scales are unknown. Copy the manifest along with the model, under the same stem, "
            "or convert the original again. In Python, a Pipeline writes the manifest, but save_onnx_model does not."
        )


def _target_of(board: BoardBuilder | None) -> Target:
    found = board and board.connection.board
    return (found and found.tensorrt and target_for(found.tensorrt, found.model)) or load_target(DEFAULT_TARGET)


def _merge_options(
    needs: BuildNeeds, given: EngineOptions, source: Source, target: Target, device: str | None
) -> tuple[BuildNeeds, bool]:
    """Returns the manifest's build needs with the caller's options applied, and whether the build is for the DLA."""
    if device == "dla" and target.dla is None:
        raise SurgeryError(f"Target {target.name} has no DLA. Change --device or --target.")
    use_dla = target.dla is not None and (device or needs.part) != "gpu"
    if not use_dla and needs.target.dla is not None:
        needs = on_the_gpu(needs, as_a_part=needs.part == "gpu" and device is None)
    changes = {key: getattr(given, key) for key in given.model_fields_set}
    if "memory" in changes:
        changes["memory"] = needs.options.memory.model_copy(update=given.memory.sizes)
    if given.timing_cache is not None:
        changes["timing_cache"] = str(as_path(given.timing_cache))
    options = needs.options.model_copy(update=changes)
    if conflict := (given if use_dla else options).conflict(target, use_dla=use_dla):
        raise SurgeryError(conflict[1])
    if needs.in_parts and options.is_strict:
        raise SurgeryError(
            f"{source.path.name} was converted to be built in parts. Build each part, as its .build.sh does, "
            f"or build the whole model with {'--no-standalone' if options.standalone else '--gpu-fallback'}."
        )
    graph, shared = source.model.graph, dict(needs.shared if options.is_strict or not use_dla else {})
    for formats, values in ((given.input_format, graph.inputs), (given.output_format, graph.outputs)):
        for value in values:
            if isinstance(formats, str) or value.name in (formats or ()):
                shared.pop(value.name or "", None)
    return replace(needs, options=options, shared=shared), use_dla


def _check_files(source: Source, needs: BuildNeeds, engine: Path, *, remote: bool) -> None:
    whole = needs.whole or source.path
    read = {file.path: "the model's weights" for file in source.sidecars.values()}
    read |= {cache_path(whole): "the calibration cache", manifest_path(whole): "the manifest"}
    read |= {script_path(whole): "the build script"}
    read |= dict.fromkeys(originals_of(whole), "the original model")
    written = files_of(engine, "the engine", remote=remote)
    if needs.options.timing_cache is not None:
        written["the timing cache"] = Path(needs.options.timing_cache)
    check_distinct(written, read | {whole: "the model", source.path: "the model"})
    check_replace_no_model(written)
    for path in written.values():
        check_destination(path)
