"""Runs a pipeline from start to end. Errors that can be detected early are raised before the slow steps."""

from __future__ import annotations

import contextlib
import hashlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from surgery.commands.run.destinations import CACHE, LEARNED, MANIFEST, SCRIPT, Destinations
from surgery.commands.run.originals import check_is_equivalent, io_signature
from surgery.commands.run.recording import describe_run, record_files
from surgery.commands.run.retraining import check_not_transformed
from surgery.data.declaration import declared, with_path
from surgery.deploy.companions import COMPANIONS, INPUTS, OUTPUTS, REPORT, beside, cache_path, stem_of
from surgery.deploy.manifest import BoardRecord, GoldenRecord
from surgery.deploy.needs import BuildNeeds, needs_in
from surgery.deploy.options import EngineOptions
from surgery.deploy.planning import (
    BuildUnit,
    doubts_of,
    formats_between,
    formats_of_pixels,
    limits_of,
    on_the_gpu,
    plan_for,
    plan_units,
)
from surgery.deploy.script import Job, Siblings, script_for
from surgery.deploy.staleness import engine_record_of, moves_aside, record_for
from surgery.deploy.trtexec import check_script_formats
from surgery.dla.int8 import QDQ_PLACEMENT
from surgery.dla.objective import Objective
from surgery.dla.targets.loading import is_file_name, is_packaged
from surgery.errors import listing, shown
from surgery.passes.weight_passes import LoadWeights
from surgery.pipeline.definition import Definition
from surgery.pipeline.manager import PassManager
from surgery.pipeline.result import Result
from surgery.pipeline.settings import Settings
from surgery.quant.cache import CACHE_SUFFIX, cache_sha256, encode_cache
from surgery.report import Observer
from surgery.storage.leftovers import ExistingFiles
from surgery.storage.load import Source, load_source
from surgery.storage.save import Companion, Hashes, save_with_companions

if TYPE_CHECKING:
    from surgery.commands.builders import EngineBuilder

_KEPT_SAMPLES = 3  # for the golden files, the report and the check on a board
_KEYS = ("shapes", "split", "require", "frozen", "io", "goal", "max_latency", "camera", "constants", "uint8_outputs")


def execute(pipeline: Definition, observer: Observer, *, to_build: bool = True) -> Result:
    """Runs a pipeline. Without `to_build`, the result is an input for a later conversion and gets no build script."""
    manager = manager_of(pipeline, for_tensorrt=to_build)
    places = Destinations(pipeline, manager.data_files)
    with contextlib.ExitStack() as stack:
        builder = _builder_of(pipeline, observer, stack)
        run = convert(pipeline, manager, places, observer)
        run.complete(warn=to_build)
        if builder is not None:
            run.build(builder)
    return run.save(script=to_build)


def convert(pipeline: Definition, manager: PassManager, places: Destinations, observer: Observer) -> RunOutputs:
    """Loads the model, and runs the passes."""
    observer.working(f"Loading {places.model.name}")
    source = load_source(places.model)
    places.protect(source)
    if any(isinstance(step, LoadWeights) for step in pipeline.passes):
        check_not_transformed(source)
    signature = io_signature(source.model)
    result = manager.run_in_place(source.model, observer)
    if places.in_place:
        check_is_equivalent(result, signature, places.model)
    return RunOutputs(pipeline, places, source, result, observer)


def manager_of(pipeline: Definition, *, for_tensorrt: bool = True) -> PassManager:
    settings = pipeline.settings
    data, test = (each and with_path(each, pipeline.path) for each in (settings.data, settings.verify.test_data))
    needs_samples = settings.golden or (settings.verify.enabled and (settings.report or settings.on))
    return PassManager(
        pipeline.passes,
        target=pipeline.target,
        data=data,
        for_tensorrt=for_tensorrt,
        dump_passes=settings.dump_passes and pipeline.path(settings.dump_passes),
        verify=settings.verify.model_copy(update={"test_data": test}),
        gpu_fallback=not settings.build_options.is_strict,
        profile=settings.build.profile if settings.build else None,
        explore=settings.report,
        keep_samples=_KEPT_SAMPLES if needs_samples else 0,
        **{key: getattr(settings, key) for key in _KEYS},
    )


def _builder_of(pipeline: Definition, observer: Observer, stack: contextlib.ExitStack) -> EngineBuilder | None:
    build, target = pipeline.settings.build, pipeline.target
    if build is None or build.script_only:
        return None
    from surgery.commands.builders import LocalBuilder, on_board, ready_tensorrt

    if build.host is None:
        use_dla = target.dla is not None and build.device != "gpu"
        return LocalBuilder(ready_tensorrt(use_dla=use_dla, dla_core=build.dla_core, observer=observer), observer)
    module, dla_clock = pipeline.settings.module, pipeline.settings.dla_clock
    board = stack.enter_context(on_board(build.host, observer, module=module, dla_clock=dla_clock))
    board.check(target)
    return board


class RunOutputs:
    """A result, and the files that go with it. Nothing is written before `save`."""

    def __init__(
        self, pipeline: Definition, places: Destinations, source: Source, result: Result, observer: Observer
    ) -> None:
        self._pipeline, self._places, self.result, self._observer = pipeline, places, result, observer
        self._build, self._stem = pipeline.settings.build_options, stem_of(places.output)
        options = EngineOptions.model_validate(self._build.stored())
        if places.timing_cache is not None:
            options = options.model_copy(update={"timing_cache": str(places.timing_cache)})
        pixels = [each.tensor for each in result.cameras]
        shared = formats_between(result.parts, options)
        shared |= formats_of_pixels(result.parts, pixels, pipeline.target, options, result.int8)
        needs = BuildNeeds(
            pipeline.target, tuple(result.gpu_nodes), tuple(result.fp32_nodes), options=options,
            halves=result.ports.halves if result.ports else (), shared=shared,
            objective=Objective(pipeline.settings.goal), cpu_nodes=tuple(result.cpu_nodes),
        )  # fmt: skip
        if (int8 := result.int8) is not None and not int8.explicit:
            sha256 = cache_sha256(int8.scales, pipeline.target)
            needs = replace(needs, int8_nodes=int8.int8_nodes, fp16_nodes=int8.fp16_nodes, cache_sha256=sha256)
        self._needs = needs
        # The script is for the board, whichever device an engine is built for here.
        self.units = plan_units(result.model, result.parts, pipeline.target, self._needs, result.int8)
        if self._build.host is not None or (pipeline.settings.build and self._build.script_only):
            for unit in self.units:
                check_script_formats(unit.plan)
        self.result = result = _as_bound(result, self.units, in_parts=pipeline.settings.in_parts)
        self._parts = places.claim_parts(result.parts)
        places.check_products(self.units)
        self._manifest = describe_run(pipeline, places.output, source, result, self._needs.record(places.output.parent))
        if any(unit.plan.inputs or unit.plan.outputs for unit in self.units):
            self._manifest.build.engines = [unit.summary(self._stem) for unit in self.units]
        self._companions: dict[str, bytes] = {}  # by suffix
        self._built: list[Companion] = []  # the engines first
        self._learned: list[Companion] = []
        self._built_tags: list[str] = []  # of each engine's unit
        self._overrides: list[str] = []  # as in an engine's record

    def complete(self, *, warn: bool = True) -> None:
        """Says what may go wrong in the build, and adds the files that the settings ask for."""
        settings = self._pipeline.settings
        cautions = _precision_warnings(self.result) if self._pipeline.target.dla is not None else []
        doubts = doubts_of(self.units) if settings.on is None else []  # a board has settled those
        for sentence in (*limits_of(self.units), *cautions, *doubts) if warn else ():
            self._observer.notice(sentence)
        if settings.golden:
            self._add_golden()
        if settings.report:
            self._add_report()

    def add_lessons(self, record: BoardRecord, target_file: bytes, *, has_learned: bool) -> None:
        """Records what a board has shown. The manifest's pipeline then names the target that the result is for."""
        path, target = self._places[LEARNED], self._pipeline.target
        self._manifest.board, self._learned = record, [Companion(path, target_file)]
        if path.is_file() and (earlier := path.read_bytes()) != target_file:  # it has cost builds, or was typed
            self._learned.append(Companion(copy := moves_aside([path])[path], earlier))
            self._observer.notice(f"The earlier {path.name} differs from the new one, and is kept as {copy.name}.")
        if has_learned or not is_file_name(self._pipeline.settings.target):
            self._manifest.pipeline["target"] = target.name if is_packaged(target) else path.name
        self.result = replace(self.result, board=record, learned_target=path)

    def claim_engines(self, units: Sequence[BuildUnit]) -> list[Path]:
        return self._places.claim_engines(units)

    def _add_golden(self) -> None:
        from surgery.commands.golden import golden_of

        self._observer.working("Computing the golden outputs")
        golden, stem = golden_of(self.result, self._pipeline.target), self._stem
        command, notices = golden.check(stem, self._pipeline.target)
        self._companions |= {INPUTS: golden.inputs, OUTPUTS: golden.outputs}
        chosen = {"chosen_outputs": golden.chosen} if golden.chosen else {}
        self._manifest.golden = GoldenRecord.model_validate({"command": command} | chosen)
        self.result = replace(self.result, check_command=command)
        if advice := _golden_check_advice(self.units, self._pipeline.settings, self._places.output.name, stem):
            self._observer.notice(advice)
        for sentence in notices:
            self._observer.notice(sentence)

    def _add_report(self) -> None:
        from surgery.commands.report import render_report

        self._observer.working("Writing the report")
        paths = {"source": self._places.model, "output": self._places.output}
        shown = (each for each in (self._pipeline.settings.verify.test_data, self._pipeline.settings.data) if each)
        bgr = next((data.channels for data in map(declared, shown) if data.image_keys), None) == "bgr"
        bgr = self.result.cameras[0].order == "bgr" if self.result.cameras else bgr
        self._companions[REPORT] = render_report(self.result, self.units, self._needs, self._observer, **paths, bgr=bgr)

    def build(self, builder: EngineBuilder) -> None:
        units, target, result = self.units, self._pipeline.target, self.result
        if target.dla is not None and self._build.device == "gpu":
            needs, self._overrides = on_the_gpu(self._needs, as_a_part=False), ["device"]
            units = [BuildUnit("", result.model, plan_for(result.model, target, needs, result.int8, use_dla=False))]
        made = builder.build(units, engines := self._places.claim_engines(units))
        device = "dla" if any(unit.plan.use_dla for unit in units) else "gpu"
        self._manifest.engine = {"builder": builder.name, "device": device}
        self._built_tags = [unit.tag for unit in units]
        self._built, self.result = made.files, replace(result, engine=engines[0], audits=made.audits)

    def save(self, *, script: bool) -> Result:
        places, result, options = self._places, self.result, self._pipeline.settings.save
        output, int8 = places.output, result.int8
        files = [Companion(beside(output, key), own, disposable=True) for key, own in self._companions.items()]
        if int8 is not None and not int8.explicit:
            files.insert(0, Companion(places[CACHE], encode_cache(int8.scales, self._pipeline.target), disposable=True))
        if self._companions:
            self._manifest.companions = {key: _sha256(own) for key, own in self._companions.items()}
        needs = needs_in(self._manifest, output)  # as a later build will read them
        tags = ["", *(f".{index}.{part.device}" for index, part in enumerate(result.parts))]
        paths = dict(zip(tags, (output, *self._parts), strict=True))
        engines, aside = self._built[: len(self._built_tags)], dict[Path, Path]()

        def companions(*every: Hashes) -> list[Companion]:
            hashes = dict(zip(tags, every, strict=True))
            record_files(self._manifest, result.parts, every)
            written = [Companion(places[MANIFEST], self._manifest.encode()), *files]
            if script:
                written.insert(1, Companion(places[SCRIPT], self._script(paths, hashes, needs, written), True))
            built = zip(engines, self._built_tags, strict=True)
            records = (record_for(each, paths[tag], hashes[tag], needs, self._overrides) for each, tag in built)
            return [*written, *self._learned, *self._built, *records]

        def earlier(*every: Hashes) -> ExistingFiles:
            found = places.earlier([needs.conversion(own.values()) for own in every], [each.path for each in engines])
            aside.update(found.aside)
            return found

        self._observer.working(f"Saving {output.name}")
        written = save_with_companions(
            result.model, output, options.external_data, options.external_data_name, companions, self._parts, earlier
        )
        if places.in_place:
            self._observer.notice(f"The result has replaced the input, {output.name}.")
        if aside:
            moves = (f"{shown(path)} is now {new.name}" for path, new in aside.items())
            self._observer.notice(f"Files built from an earlier model have been moved aside: {listing(moves)}.")
        return replace(result, files=written)

    def _script(
        self, paths: Mapping[str, Path], hashes: Mapping[str, Hashes], needs: BuildNeeds, files: Sequence[Companion]
    ) -> bytes:
        """Returns the build script. `paths` and `hashes` are by tag, and `files` are the others that the run writes."""
        output = self._places.output
        sources = {tag: engine_record_of(path, hashes[tag], needs, output.parent) for tag, path in paths.items()}
        jobs = [Job(self._stem + each.tag, each.plan, hashes[each.tag], sources[each.tag]) for each in self.units]
        written = {name: sha256 for own in hashes.values() for name, sha256 in own.items()}
        written |= {each.path.name: _sha256(each.content) for each in files}
        siblings = Siblings(
            self._stem, output.name, written, (CACHE_SUFFIX, *COMPANIONS), self._places.inputs_beside(),
            [each.conversion for each in sources.values()],
        )  # fmt: skip
        return script_for(jobs, cache_path(output).name, siblings).encode(errors="surrogateescape")


def _as_bound(result: Result, units: Sequence[BuildUnit], *, in_parts: bool) -> Result:
    """Returns the result with the types and formats that the builds give its inputs and outputs."""
    bindings = {each.name: each for unit in units for each in (*unit.plan.inputs, *unit.plan.outputs)}
    ports = result.ports and result.ports.bound_as({name: each.numpy_type for name, each in bindings.items()})
    formats = {name: f"{each.dtype}:{each.format}" for name, each in bindings.items()}
    cameras = [replace(each, binding=formats.get(each.tensor, "fp32:linear")) for each in result.cameras]
    return replace(result, ports=ports, cameras=cameras if in_parts else result.cameras)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _golden_check_advice(units: Sequence[BuildUnit], settings: Settings, model: str, stem: str) -> str | None:
    plan, bindings = units[0].plan, [each for unit in units for each in (*unit.plan.inputs, *unit.plan.outputs)]
    odd = any(each.format not in ("linear", "chw16") or each.scale for each in bindings)
    if not (odd or plan.standalone or units[0].tag):
        return None
    options = settings.build_options
    flags = ["--no-standalone" if plan.standalone else "--gpu-fallback"] * plan.no_fallback
    for side, given in (("input", options.input_format), ("output", options.output_format)):
        flags += [f"--{side}-format", "linear"] * bool(odd and given)  # trtexec 8 takes no format for a UINT8 frame
    command = shlex.join(["surgery", "build", model, "-o", f"{stem}.engine", *flags])
    infer = shlex.join(["surgery", "infer", f"./{model}", "--golden"])
    as_it_is = f"To check this build as it is, run this on the board: {infer}. " * plan.target.runs_surgery
    return (
        f"{as_it_is}Polygraphy runs only a whole engine, with linear or chw16 float inputs and outputs. For its golden "
        f"check, build one on the board, or with --on: {command}"
    )


def _precision_warnings(result: Result) -> list[str]:
    if result.int8 is not None:
        return [QDQ_PLACEMENT] if result.int8.explicit and result.int8.int8_nodes else []
    on_dla = {place.name for place in result.placement.on("dla")}
    nodes = (node for node in result.model.graph if node.name in on_dla)
    if any(value.dtype is not None and value.dtype.name == "FLOAT" for node in nodes for value in node.outputs):
        return ["The model is FP32, but the DLA computes in FP16, which was not verified. Add convert-dtype to fp16."]
    return []
