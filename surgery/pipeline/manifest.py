"""The record that goes beside a model: where it came from, what was done, and what its build needs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import surgery
from surgery.errors import SurgeryError, brief
from surgery.passes.base import Pass
from surgery.passes.catalog import is_builtin
from surgery.pipeline.manager import Result
from surgery.pipeline.splitting import Part
from surgery.storage.load import Source
from surgery.storage.transaction import file_sha256

if TYPE_CHECKING:
    from surgery.pipeline.definition import Pipeline

FORMAT_VERSION = 1
_LIBRARIES = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy")


def stem_of(model: Path) -> str:
    """What the names of a model's companions begin with."""
    return model.stem if model.suffix.lower() == ".onnx" else model.name


def beside(model: Path, suffix: str) -> Path:
    return model.with_name(stem_of(model) + suffix)


def manifest_path(model: Path) -> Path:
    return beside(model, ".manifest.json")


def describe_run(pipeline: Pipeline, output: Path, source: Source, result: Result) -> dict[str, Any]:
    """The manifest, but for the hashes of the files. It holds no times, and its paths start at its own folder."""
    settings = pipeline.settings.model_dump(mode="json", exclude={"passes"}, exclude_none=True)
    for holder, key in (
        (settings, "input"),
        (settings, "output"),
        (settings, "data"),
        (settings.get("build"), "engine"),
    ):
        if holder and key in holder:
            holder[key] = _relative(pipeline.path(holder[key]), output.parent)
    steps = zip(pipeline.settings.passes, pipeline.passes, strict=True)
    return {
        "format_version": FORMAT_VERSION,
        "source": {"path": settings["input"], "sha256": source.sha256, "external_data": source.sidecar_hashes()},
        "pipeline": settings | {"passes": [_entry(entry, step) for entry, step in steps]},
        "tools": {"dla-surgery": surgery.__version__} | _library_versions(),
        "passes": [
            {"name": report.name, "changes": dict(report.changes), "declines": report.declines, "notes": report.notes}
            for report in result.reports
        ],
        "verification": {"verified": False} if result.verification is None else result.verification.summary(),
        "placement": result.placement.summary() | {"loadables": len(result.placement.loadables)},
        "build": {"gpu_nodes": sorted(result.gpu_nodes), "fp32_nodes": sorted(result.fp32_nodes)},
    }


def encode(
    manifest: Mapping[str, Any], hashes: Mapping[str, str], parts: Iterable[tuple[Part, Mapping[str, str]]] = ()
) -> bytes:
    chain = [
        _file(own) | {"device": part.device, "inputs": part.inputs, "outputs": part.outputs} for part, own in parts
    ]
    files = {"output": _file(hashes)} | ({"parts": chain} if chain else {})
    return json.dumps({**manifest, **files}, indent=1, default=repr).encode() + b"\n"


def _file(hashes: Mapping[str, str]) -> dict[str, Any]:
    (name, sha256), *sidecars = hashes.items()
    return {"path": name, "sha256": sha256, "external_data": dict(sidecars)}


def part_path(model: Path, index: int, device: str) -> Path:
    return beside(model, f".{index}.{device}.onnx")


def earlier_parts(model: Path) -> list[Path]:
    """The parts that the manifest beside a model lists, if they are still as they were written."""
    try:
        listed = json.loads(manifest_path(model).read_bytes())["parts"]
        hashes = {
            part_path(model, index, part["device"]): part["sha256"]
            for index, part in enumerate(listed)
            if part["device"] in ("dla", "gpu")
        }
        return [path for path, sha256 in hashes.items() if path.is_file() and file_sha256(path) == sha256]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def _entry(written: Any, step: Pass) -> dict[str, Any]:
    name = next(iter(written)) if isinstance(written, Mapping) else written
    options = dict(step) if is_builtin(step) else {**dict(step), "effect": step.effect}
    return {name if isinstance(name, str) and ":" in name else step.title(): options}


def _relative(path: str, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # on another drive
        return path


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@dataclass(frozen=True)
class BuildNeeds:
    """What a later build takes from the manifest."""

    target: str
    gpu_nodes: tuple[str, ...]
    fp32_nodes: tuple[str, ...]


def read_build_needs(source: Source) -> BuildNeeds | None:
    """From the manifest beside a model, if there is one. Refuses one that was written for another model."""
    path, cure = manifest_path(source.path), "Convert the model again, or delete the manifest to build without it."
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise SurgeryError(
                f"{path} has format version {version}, which this release cannot read. Upgrade dla-surgery."
            )
        if manifest["output"]["sha256"] != source.sha256:
            raise SurgeryError(f"{path} was written for another version of {source.path.name}. {cure}")
        names = (tuple(map(str, manifest["build"][key])) for key in ("gpu_nodes", "fp32_nodes"))
        return BuildNeeds(str(manifest["placement"]["target"]), *names)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as problem:
        why = f"it has no {problem}" if isinstance(problem, KeyError) else brief(problem)
        raise SurgeryError(f"Cannot read the manifest {path}: {why}. {cure}") from None
