"""Creates the manifest of a run: where the model came from, what was done to it, and what its build needs."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from surgery.commands.camera import camera_record
from surgery.deploy.companions import relative
from surgery.deploy.manifest import FORMAT_VERSION, BuildRecord, FileRecord, Manifest, PartRecord
from surgery.dla.parts import Part
from surgery.dla.targets.loading import is_file_name, is_packaged, target_document
from surgery.passes.base import Pass, PassWithFiles, is_builtin
from surgery.passes.weight_passes import NamingPass
from surgery.pipeline.definition import Definition
from surgery.pipeline.result import Result
from surgery.report import PassReport
from surgery.storage.checkpoint import find_checkpoint
from surgery.storage.load import Source
from surgery.storage.transaction import file_sha256
from surgery.version import __version__
from surgery.weights.listing import list_weights

_LIBRARIES = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy")


def describe_run(pipeline: Definition, output: Path, source: Source, result: Result, build: BuildRecord) -> Manifest:
    """Returns the manifest, still without the hashes of the output. It holds no times, and its paths are relative."""
    settings = pipeline.settings.model_dump(mode="json", exclude={"passes", "dump_passes"}, exclude_none=True)
    settings = {key: value for key, value in settings.items() if value or key not in ("constants", "uint8_outputs")}
    sections: dict[str, Any] = {"input": settings, "output": settings, "data": settings}
    sections |= {
        "target": is_file_name(settings["target"]) and settings,
        "engine": settings.get("build"),
        "timing_cache": settings.get("build"),
        "test_data": settings["verify"],
    }
    for key, holder in sections.items():
        if holder and key in holder:
            holder, paths = (holder[key], ("path", "labels")) if isinstance(holder[key], dict) else (holder, (key,))
            holder |= {path: relative(pipeline.path(holder[path]), output.parent) for path in paths if path in holder}
    steps = zip(pipeline.settings.passes, pipeline.passes, strict=True)
    further = {
        "latency": result.latency and result.latency.summary(),
        "int8": result.int8 and result.int8.summary(),
        "io": result.ports and result.ports.summary(),
        "camera": [camera_record(each, pipeline.target) for each in result.cameras],
        "frozen": result.frozen and asdict(result.frozen),
        "checkpoints": {relative(str(path), output.parent): file_sha256(path) for path in checkpoints_of(pipeline)},
        "target": None if is_packaged(pipeline.target) else target_document(pipeline.target),
    }
    keys = {
        "format_version": FORMAT_VERSION,
        "source": {"path": settings["input"], "sha256": source.sha256, "external_data": source.sidecar_hashes()},
        "pipeline": settings | {"passes": [_entry(entry, step, output.parent) for entry, step in steps]},
        "tools": {"dla-surgery": __version__} | _library_versions(),
        "passes": [_pass_record(report) for report in result.reports],
        "verification": {"verified": False} if result.verification is None else result.verification.summary(),
        "placement": result.placement.summary(),
        "build": build,
        "output": {"path": output.name, "sha256": "", "external_data": {}},
        "weights": [weight.summary() for weight in list_weights(result.model)],
    }
    return Manifest.model_validate(keys | {key: section for key, section in further.items() if section})


def _pass_record(report: PassReport) -> dict[str, Any]:
    record = {"name": report.name, "changes": dict(report.changes), "declines": report.declines, "notes": report.notes}
    return record | ({"approximations": list(map(asdict, report.approximations))} if report.approximations else {})


def checkpoints_of(pipeline: Definition) -> list[Path]:
    steps = (step for step in pipeline.passes if isinstance(step, NamingPass))
    return [find_checkpoint(path) for step in steps for path in step.files.values()]


def record_files(manifest: Manifest, parts: Sequence[Part], hashes: Sequence[Mapping[str, str]]) -> None:
    """Records the files that were written. `hashes` are those of the model's files, and then those of each part's."""
    manifest.output = FileRecord(**_file(hashes[0]))
    if parts:
        chain = zip(parts, map(_file, hashes[1:]), strict=True)
        manifest.parts = [PartRecord(**own, device=p.device, inputs=p.inputs, outputs=p.outputs) for p, own in chain]


def _file(hashes: Mapping[str, str]) -> dict[str, Any]:
    (name, sha256), *sidecars = hashes.items()
    return {"path": name, "sha256": sha256, "external_data": dict(sidecars)}


def _entry(written: Any, step: Pass, folder: Path) -> dict[str, Any]:
    name = next(iter(written)) if isinstance(written, Mapping) else written
    options = dict(step) if is_builtin(step) else {**dict(step), "effect": step.effect}
    if isinstance(step, PassWithFiles):
        options |= {option: relative(path, folder) for option, path in step.files.items()}
    return {name if isinstance(name, str) and ":" in name else step.title(): options}


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
