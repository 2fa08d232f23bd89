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

from surgery.deploy.companions import PART_TAG, cache_path, manifest_path, relative
from surgery.deploy.manifest import COPY_BOTH, BuildRecord, LatencyRecord, Manifest, unreadable
from surgery.deploy.options import EngineOptions
from surgery.dla.objective import Objective
from surgery.dla.target import Target
from surgery.dla.targets.loading import is_file_name, is_packaged, load_target, target_document, target_from
from surgery.errors import SurgeryError, brief
from surgery.options import key_of
from surgery.quant.cache import decode_cache
from surgery.quant.outcome import Quantization
from surgery.storage.load import Source


@dataclass(frozen=True)
class BuildNeeds:
    """What a later build takes from the manifest."""

    target: Target
    gpu_nodes: tuple[str, ...] = ()
    fp32_nodes: tuple[str, ...] = ()
    int8_nodes: tuple[str, ...] = ()
    fp16_nodes: tuple[str, ...] = ()
    cache_sha256: str | None = None
    options: EngineOptions = field(default_factory=EngineOptions)
    halves: tuple[str, ...] = ()  # the inputs and outputs that the build makes FP16
    shared: Mapping[str, str] = field(default_factory=dict)  # the formats of the tensors between parts
    in_parts: bool = False  # the parts are to be built, and not this whole
    part: str | None = None  # its device, if the model is a part
    whole: Path | None = None  # the model that it is a part of, beside which are the manifest and the cache
    # These only inform an estimate.
    objective: Objective = field(default_factory=Objective, compare=False)  # it names the fallback device
    cpu_nodes: tuple[str, ...] = field(default=(), compare=False)
    packing_nodes: tuple[str, ...] = field(default=(), compare=False)  # whose work the application does
    outside_qdq: tuple[str, ...] = field(default=(), compare=False)  # the layers of a Q/DQ model that stay in FP16
    latency: LatencyRecord | None = field(default=None, compare=False)

    def record(self, folder: Path) -> BuildRecord:
        """Returns the `build` section of a manifest in this folder."""
        options = self.options.stored()
        if self.options.timing_cache is not None:
            options["timing_cache"] = relative(self.options.timing_cache, folder)
        keys: dict[str, Any] = {"gpu_nodes": sorted(self.gpu_nodes), "fp32_nodes": sorted(self.fp32_nodes)}
        if self.cache_sha256 is not None:
            keys |= {"int8_nodes": self.int8_nodes, "fp16_nodes": self.fp16_nodes, "cache_sha256": self.cache_sha256}
        optional = {
            "cpu_nodes": sorted(self.cpu_nodes),
            "options": options,
            "halves": self.halves,
            "shared": self.shared,
        }
        return BuildRecord.model_validate(keys | {key: value for key, value in optional.items() if value})

    def conversion(self, hashes: Iterable[str]) -> str:
        """A hash of all that decides what an engine computes. `hashes` are those of the model's files."""
        options = {key: value for key, value in self.options.stored().items() if key != "timing_cache"}
        sets = hashes, self.gpu_nodes, self.fp32_nodes, self.int8_nodes, self.fp16_nodes, self.halves
        target = self.target.name if is_packaged(self.target) else target_document(self.target)
        facts = [target, *map(sorted, sets), self.cache_sha256, options, self.shared]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def read_build_needs(source: Source) -> BuildNeeds | None:
    """Reads the manifest beside a model, or the one that lists it as a part. It must be that very model's."""
    name = source.path.name
    part = None if manifest_path(source.path).exists() else re.fullmatch(rf"(.+){PART_TAG}\.onnx", name, re.DOTALL)
    whole = source.path.with_name(f"{part[1]}.onnx") if part else source.path
    if (manifest := Manifest.beside(whole)) is None:
        return None
    written = next((each for each in manifest.parts if each.path == name), None) if part else manifest.output
    if written is None:
        return None
    if written.sha256 != source.sha256:
        raise SurgeryError(f"{manifest_path(whole)} was written for another version of {name}. {COPY_BOTH}")
    if other := [file for file, own in source.sidecar_hashes().items() if written.external_data.get(file) != own]:
        raise SurgeryError(
            f"{other[0]} does not hold the weights that {name} was saved with, as {manifest_path(whole)} records them. "
            "Copy it along with the model, or convert the model again."
        )
    needs = needs_in(manifest, whole)
    if part:
        return replace(needs, part=part[2], whole=whole)
    return replace(needs, in_parts=bool(manifest.parts) and needs.options.is_strict)


def needs_in(manifest: Manifest, model: Path) -> BuildNeeds:
    """`model` is the file that the manifest stands beside."""
    build, name, options = manifest.build, manifest.placement.target, dict(manifest.build.options)
    try:
        if "timing_cache" in options:
            options["timing_cache"] = os.path.normpath(model.parent / options["timing_cache"])
        if is_file_name(name) or "base" in map(key_of, manifest.target or ()):
            raise SurgeryError("its target refers to another one")
        target = load_target(name) if manifest.target is None else target_from(manifest.target, name)
        lists = build.gpu_nodes, build.fp32_nodes, build.int8_nodes, build.fp16_nodes
        gpu, fp32, int8, fp16 = map(tuple, lists)
        shared, engine = EngineOptions(input_format=build.shared).input_format, EngineOptions.model_validate(options)
    except (SurgeryError, ValueError, TypeError) as problem:
        raise unreadable(manifest_path(model), problem) from None
    needs = BuildNeeds(target, gpu, fp32, int8, fp16, build.cache_sha256, engine, tuple(build.halves), shared)
    outside = tuple(manifest.int8.fp16) if manifest.int8 and manifest.int8.explicit else ()
    needs = replace(needs, objective=Objective("no-gpu")) if _uses_the_cpu(manifest, engine) else needs
    packing = tuple(name for each in manifest.camera if each.packed for name in each.packing_nodes)
    return replace(
        needs, cpu_nodes=tuple(build.cpu_nodes), packing_nodes=packing, outside_qdq=outside, latency=manifest.latency
    )


def _uses_the_cpu(manifest: Manifest, engine: EngineOptions) -> bool:
    return manifest.pipeline.get("goal") == "no-gpu" and engine.is_strict


def read_quantization(source: Source, needs: BuildNeeds) -> Quantization | None:
    """From the calibration cache beside a model, if its build needs one."""
    if needs.cache_sha256 is None:
        return None
    path, fix = cache_path(needs.whole or source.path), "Copy it along with the model, or convert the model again."
    try:
        content = path.read_bytes()
    except OSError as problem:
        raise SurgeryError(f"Cannot read the calibration cache {path}: {brief(problem)}. {fix}") from None
    if hashlib.sha256(content).hexdigest() != needs.cache_sha256:
        raise SurgeryError(f"{path} is not the calibration cache that was written for {source.path.name}. {fix}")
    return Quantization(False, decode_cache(content, str(path)), needs.int8_nodes, needs.fp16_nodes)
