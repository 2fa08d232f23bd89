"""What a later build takes from the manifest, once the hashes show that the files belong together."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surgery.deploy.cache import decode_cache
from surgery.deploy.companions import (
    FORMAT_VERSION,
    PART_TAG,
    cache_path,
    manifest_path,
    relative,
)
from surgery.deploy.options import EngineOptions
from surgery.errors import SurgeryError, brief
from surgery.quant.outcome import Quantization
from surgery.storage.load import Source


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
            options["timing_cache"] = relative(self.options.timing_cache, folder)
        more = {"options": options, "halves": self.halves, "shared": self.shared}
        return {key: value for key, value in more.items() if value}

    def conversion(self, hashes: Iterable[str]) -> str:
        """A hash of all that decides what an engine computes. `hashes` are those of the model's files."""
        options = {key: value for key, value in self.options.stored().items() if key != "timing_cache"}
        sets = hashes, self.gpu_nodes, self.fp32_nodes, self.int8_nodes, self.fp16_nodes, self.halves
        facts = [self.target, *map(sorted, sets), self.cache_sha256, options, self.shared]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def read_build_needs(source: Source) -> BuildNeeds | None:
    """From the manifest beside a model, or that lists it as a part. Refuses one that was written for another model."""
    whole, cure = source.path, "Copy the two from the same run, or convert the model again."
    part = None if manifest_path(whole).exists() else re.fullmatch(rf"(.+){PART_TAG}\.onnx", whole.name, re.DOTALL)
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
                "Copy it along with the model, or convert the model again."
            )
        needs = needs_in(manifest, path.parent)
        if part:
            return replace(needs, part=part[2], whole=whole)
        return replace(needs, in_parts=bool(parts) and needs.options.is_strict)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as problem:
        why = f"it has no {problem}" if isinstance(problem, KeyError) else brief(problem)
        raise SurgeryError(f"Cannot read the manifest {path}: {why}. {cure}") from None


def needs_in(manifest: Mapping[str, Any], folder: Path) -> BuildNeeds:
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
