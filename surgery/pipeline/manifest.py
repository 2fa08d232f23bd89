"""The record that goes beside a model: where it came from, what was done, and what its build needs."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import surgery
from surgery.deploy.cache import CACHE_SUFFIX, cache_sha256, decode_cache
from surgery.deploy.options import EngineOptions
from surgery.dla.targets import Target
from surgery.errors import SurgeryError, brief
from surgery.int8.outcome import Quantization
from surgery.passes.base import Pass
from surgery.passes.catalog import is_builtin
from surgery.passes.weight_passes import NamingPass
from surgery.pipeline.manager import Result
from surgery.pipeline.splitting import Part
from surgery.report import PassReport
from surgery.storage.checkpoint import find_checkpoint
from surgery.storage.load import Source
from surgery.storage.transaction import file_sha256
from surgery.weights.listing import list_weights

if TYPE_CHECKING:
    from surgery.pipeline.definition import Pipeline

FORMAT_VERSION = 1
COMPANIONS = INPUTS, OUTPUTS, REPORT = ".inputs.json", ".outputs.json", ".report.html"
_LIBRARIES = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy")


def stem_of(model: Path) -> str:
    """What the names of a model's companions begin with."""
    return model.stem if model.suffix.lower() == ".onnx" else model.name


def beside(model: Path, suffix: str) -> Path:
    return model.with_name(stem_of(model) + suffix)


def manifest_path(model: Path) -> Path:
    return beside(model, ".manifest.json")


def cache_path(model: Path) -> Path:
    return beside(model, CACHE_SUFFIX)


def describe_run(pipeline: Pipeline, output: Path, source: Source, result: Result) -> dict[str, Any]:
    """The manifest, but for the hashes of the files. It holds no times, and its paths start at its own folder."""
    settings = pipeline.settings.model_dump(mode="json", exclude={"passes"}, exclude_none=True)
    sections: dict[str, Any] = {"input": settings, "output": settings, "data": settings}
    sections |= {
        "engine": settings.get("build"),
        "timing_cache": settings.get("build"),
        "test_data": settings["verify"],
    }
    for key, holder in sections.items():
        if holder and key in holder:
            holder, key = (holder[key], "path") if isinstance(holder[key], dict) else (holder, key)
            holder[key] = _relative(pipeline.path(holder[key]), output.parent)
    steps = zip(pipeline.settings.passes, pipeline.passes, strict=True)
    further = {
        "int8": result.int8 and result.int8.summary(),
        "io": result.ports and result.ports.summary(),
        "frozen": result.frozen and asdict(result.frozen),
        "checkpoints": {_relative(str(path), output.parent): file_sha256(path) for path in checkpoints_of(pipeline)},
    }
    return {
        "format_version": FORMAT_VERSION,
        "source": {"path": settings["input"], "sha256": source.sha256, "external_data": source.sidecar_hashes()},
        "pipeline": settings | {"passes": [_entry(entry, step, output.parent) for entry, step in steps]},
        "tools": {"dla-surgery": surgery.__version__} | _library_versions(),
        "passes": [_pass_record(report) for report in result.reports],
        "verification": {"verified": False} if result.verification is None else result.verification.summary(),
        "placement": result.placement.summary() | {"loadables": len(result.placement.loadables)},
        "build": {"gpu_nodes": sorted(result.gpu_nodes), "fp32_nodes": sorted(result.fp32_nodes)}
        | _cache_needs(result.int8, pipeline.target),
        "weights": [weight.summary() for weight in list_weights(result.model)],
    } | {key: section for key, section in further.items() if section}


def _pass_record(report: PassReport) -> dict[str, Any]:
    record = {"name": report.name, "changes": dict(report.changes), "declines": report.declines, "notes": report.notes}
    return record | ({"approximations": list(map(asdict, report.approximations))} if report.approximations else {})


def checkpoints_of(pipeline: Pipeline) -> list[Path]:
    steps = (step for step in pipeline.passes if isinstance(step, NamingPass))
    return [find_checkpoint(path) for step in steps for path in step.files.values()]


def _cache_needs(int8: Quantization | None, target: Target) -> dict[str, Any]:
    if int8 is None or int8.explicit:
        return {}
    sha256 = cache_sha256(int8.scales, target)
    return {"int8_nodes": int8.int8_nodes, "fp16_nodes": int8.fp16_nodes, "cache_sha256": sha256}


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
    """The parts and companions that the manifest beside a model lists, if they are still as they were written."""
    try:
        manifest = json.loads(manifest_path(model).read_bytes())
        hashes = {cache_path(model): manifest["build"].get("cache_sha256")} | {
            part_path(model, index, part["device"]): part["sha256"]
            for index, part in enumerate(manifest.get("parts", ()))
            if part["device"] in ("dla", "gpu")
        }
        hashes |= {beside(model, suffix): manifest.get("companions", {}).get(suffix) for suffix in COMPANIONS}
        return [path for path, sha256 in hashes.items() if path.is_file() and file_sha256(path) == sha256]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _entry(written: Any, step: Pass, folder: Path) -> dict[str, Any]:
    name = next(iter(written)) if isinstance(written, Mapping) else written
    options = dict(step) if is_builtin(step) else {**dict(step), "effect": step.effect}
    if isinstance(step, NamingPass):
        options |= {option: _relative(path, folder) for option, path in step.files.items()}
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
    int8_nodes: tuple[str, ...] = ()
    fp16_nodes: tuple[str, ...] = ()
    cache_sha256: str | None = None
    options: EngineOptions = field(default_factory=EngineOptions)
    halves: tuple[str, ...] = ()  # the inputs and outputs that the build makes FP16
    shared: Mapping[str, str] = field(default_factory=dict)  # the formats of the tensors between parts
    in_parts: bool = False  # the parts are to be built, and not this whole
    part: str | None = None  # its device, if the model is a part
    whole: Path | None = None  # the model that it is a part of, beside which are the manifest and the cache

    def summary(self, folder: Path) -> dict[str, Any]:
        """What the `build` section of a manifest in this folder holds beyond the pins."""
        options = self.options.stored()
        if self.options.timing_cache is not None:
            options["timing_cache"] = _relative(self.options.timing_cache, folder)
        more = {"options": options, "halves": self.halves, "shared": self.shared}
        return {key: value for key, value in more.items() if value}


def read_build_needs(source: Source) -> BuildNeeds | None:
    """From the manifest beside a model, or that lists it as a part. Refuses one that was written for another model."""
    whole, cure = source.path, "Convert the model again, or delete the manifest to build without it."
    part = None if manifest_path(whole).exists() else re.fullmatch(r"(.+)\.\d+\.(dla|gpu)\.onnx", whole.name, re.DOTALL)
    whole = whole.with_name(f"{part[1]}.onnx") if part else whole
    path = manifest_path(whole)
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise SurgeryError(
                f"{path} has format version {version}, which this release cannot read. Upgrade dla-surgery."
            )
        parts = {each["path"]: each for each in manifest.get("parts", ())}
        if part and source.path.name not in parts:
            return None
        written = parts[source.path.name] if part else manifest["output"]
        if written["sha256"] != source.sha256:
            raise SurgeryError(f"{path} was written for another version of {source.path.name}. {cure}")
        if other := [
            name for name, own in source.sidecar_hashes().items() if written["external_data"].get(name) != own
        ]:
            raise SurgeryError(
                f"{other[0]} does not hold the weights that {source.path.name} was saved with, as {path} records them. "
                f"Copy it along with the model. Or: {cure[0].lower()}{cure[1:]}"
            )
        needs = _needs_in(manifest, path.parent)
        if part:
            return replace(needs, part=part[2], whole=whole)
        return replace(needs, in_parts=bool(parts) and needs.options.is_strict)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as problem:
        why = f"it has no {problem}" if isinstance(problem, KeyError) else brief(problem)
        raise SurgeryError(f"Cannot read the manifest {path}: {why}. {cure}") from None


def _needs_in(manifest: Mapping[str, Any], folder: Path) -> BuildNeeds:
    build = manifest["build"]
    gpu, fp32 = (tuple(map(str, build[key])) for key in ("gpu_nodes", "fp32_nodes"))
    options = dict(build.get("options", {}))
    if "timing_cache" in options:
        options["timing_cache"] = os.path.normpath(folder / options["timing_cache"])
    needs = BuildNeeds(
        str(manifest["placement"]["target"]), gpu, fp32,
        options=EngineOptions.model_validate(options),
        halves=tuple(map(str, build.get("halves", ()))),
        shared=EngineOptions(input_format=dict(build.get("shared", {}))).input_format,
    )  # fmt: skip
    if "cache_sha256" not in build:
        return needs
    int8, fp16 = (tuple(map(str, build[key])) for key in ("int8_nodes", "fp16_nodes"))
    return replace(needs, int8_nodes=int8, fp16_nodes=fp16, cache_sha256=str(build["cache_sha256"]))


def read_quantization(source: Source, needs: BuildNeeds) -> Quantization | None:
    """From the calibration cache beside a model, if its build needs one."""
    if needs.cache_sha256 is None:
        return None
    path, cure = cache_path(needs.whole or source.path), "Copy it along with the model, or convert the model again."
    try:
        content = path.read_bytes()
    except OSError as problem:
        raise SurgeryError(f"Cannot read the calibration cache {path}: {brief(problem)}. {cure}") from None
    if hashlib.sha256(content).hexdigest() != needs.cache_sha256:
        raise SurgeryError(f"{path} is not the calibration cache that was written for {source.path.name}. {cure}")
    return Quantization(False, decode_cache(content, str(path)), needs.int8_nodes, needs.fp16_nodes)
