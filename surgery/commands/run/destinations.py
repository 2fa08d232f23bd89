"""Checks that the files a run writes collide neither with each other nor with any file that it reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from surgery.commands.run.originals import check_original_survives
from surgery.commands.run.recording import checkpoints_of
from surgery.deploy.companions import (
    INPUTS,
    LEARNED_TARGET,
    OUTPUTS,
    REPORT,
    beside,
    cache_path,
    manifest_path,
    part_path,
    script_path,
    stem_of,
)
from surgery.deploy.manifest import earlier_parts
from surgery.deploy.planning import BuildUnit, check_replace_no_model, files_of
from surgery.deploy.staleness import moves_aside, stale_engines
from surgery.dla.parts import Part
from surgery.dla.targets.loading import is_file_name
from surgery.errors import SurgeryError
from surgery.passes.catalog import LoadCalibrationCache
from surgery.passes.sequence import INT8_PASSES
from surgery.pipeline.definition import Definition
from surgery.storage.leftovers import ExistingFiles
from surgery.storage.load import Source
from surgery.storage.paths import as_path, check_distinct, same_file
from surgery.storage.save import check_output
from surgery.storage.transaction import check_destination

MANIFEST, SCRIPT, CACHE = "the manifest", "the build script", "the calibration cache"
LEARNED = "the learned target"
_ENGINE, _SIDECAR, _TIMING = "the engine", "the external data", "the timing cache"


class Destinations:
    """The paths that a run writes, by role. The constructor checks those that are known before the model is read."""

    def __init__(self, pipeline: Definition, data_files: Iterable[Path]) -> None:
        settings, self._build = pipeline.settings, pipeline.settings.build_options
        self.model, self.output = (as_path(pipeline.path(path)) for path in (settings.input, settings.output))
        self.in_place = same_file(self.model, self.output)
        check_original_survives(pipeline, self.model, self.output)
        self._engine, self.timing_cache = (
            None if path is None else as_path(pipeline.path(path))
            for path in (self._build.engine, self._build.timing_cache)
        )
        self._read = dict.fromkeys(data_files, "the data") | dict.fromkeys(checkpoints_of(pipeline), "a checkpoint")
        caches = (step.cache for step in pipeline.passes if isinstance(step, LoadCalibrationCache))
        self._read |= dict.fromkeys(map(Path, caches), "the calibration cache that is imported")
        self._read |= {pipeline.file: "the pipeline file"} if pipeline.file else {}
        learned = settings.on and beside(self.output, LEARNED_TARGET)
        if is_file_name(settings.target):
            given = Path(pipeline.path(settings.target))
            # The learned file keeps every key of the target, so it may take the place of that one's file.
            self._read |= {} if learned and same_file(given, learned) else {given: "the target file"}
        self._read |= {} if self.in_place else {self.model: "the input model"}
        self._protected = list(self._read)
        self._written: dict[str, Path] = {}
        self._build_roles = {_TIMING}  # the roles of the files that an engine build writes
        in_int8 = any(isinstance(step, INT8_PASSES) for step in pipeline.passes)
        wanted = {
            "the output": self.output,
            MANIFEST: manifest_path(self.output),
            SCRIPT: script_path(self.output),
            CACHE: pipeline.target.cache_version and in_int8 and cache_path(self.output),
            _SIDECAR: check_output(self.output, settings.save.external_data_name),
            "the golden inputs": settings.golden and beside(self.output, INPUTS),
            "the golden outputs": settings.golden and beside(self.output, OUTPUTS),
            "the report": settings.report and beside(self.output, REPORT),
            _TIMING: self.timing_cache,
            LEARNED: learned,
        }
        self._claim({role: path for role, path in wanted.items() if isinstance(path, Path)})
        in_parts = settings.in_parts and self._build.device != "gpu"
        if in_parts and self._engine is not None:
            raise SurgeryError("Each part gets an engine of its own, beside the output. Remove 'build.engine'.")
        if not (self._build.script_only or in_parts):
            is_loadable = self._build.standalone and self._build.device != "gpu"
            self._claim_engine(_ENGINE, ".loadable" if is_loadable else ".engine")

    def __getitem__(self, role: str) -> Path:
        return self._written[role]

    def _claim(self, paths: Mapping[str, Path]) -> None:
        for path in paths.values():
            check_destination(path)
        check_distinct(paths, self._read | {path: role for role, path in self._written.items() if role not in paths})
        self._written |= paths

    def _claim_engine(self, role: str, suffix: str) -> Path:
        files = files_of(self._engine or beside(self.output, suffix), role, remote=self._build.host is not None)
        self._claim(files)
        self._build_roles.update(files)
        check_replace_no_model({key: self[key] for key in (role, _TIMING) if key in self._written})
        return self[role]

    def protect(self, source: Source) -> None:
        """Protects the input's external data, known once it is loaded. A run in place may replace that model's own."""
        sidecars = {file.path: "the input model's weights" for file in source.sidecars.values()}
        written = {role: path for role, path in self._written.items() if not (self.in_place and role == _SIDECAR)}
        check_distinct(written, sidecars)
        self._read |= sidecars
        self._protected += [] if self.in_place else sidecars

    def claim_parts(self, parts: Sequence[Part]) -> dict[Path, ir.Model]:
        paths = {part_path(self.output, index, part.device): part.model for index, part in enumerate(parts)}
        for index, path in enumerate(paths):
            self._claim({f"part {index} of the output": path})
        return paths

    def claim_engines(self, units: Sequence[BuildUnit]) -> list[Path]:
        return [self._claim_engine(_ENGINE + unit.tag, unit.tag + unit.plan.suffix) for unit in units]

    def check_products(self, units: Sequence[BuildUnit]) -> None:
        """Checks that the files the build script will write replace neither the model's weights nor an input."""
        kept = self._read | {path: role for role, path in self._written.items() if role not in self._build_roles}
        products = {} if self.timing_cache is None else {_TIMING: self.output.with_name(self.timing_cache.name)}
        for unit in units:
            engine = beside(self.output, unit.tag + unit.plan.suffix)
            products |= files_of(engine, f"the script's engine{unit.tag}", remote=True)
        check_distinct(products, kept)

    def inputs_beside(self) -> list[str]:
        """Returns the names of the run's input files that are in the output's folder and start with its stem."""
        alike = (path for path in self._protected if path.name.startswith(stem_of(self.output)))
        return [path.name for path in alike if same_file(path.parent, self.output.parent)]

    def earlier(self, conversions: Collection[str], engines: Collection[Path]) -> ExistingFiles:
        """Returns an earlier run's files that could be mistaken for this run's. `engines` are those this run built."""
        kept = ExistingFiles(spared=self._protected)
        stale = [path for path in stale_engines(self.output, conversions, engines) if not kept.spares(path)]
        aside = {path: new for path, new in moves_aside(stale).items() if not kept.spares(path)}
        return ExistingFiles(earlier_parts(self.output), self._protected, aside)
