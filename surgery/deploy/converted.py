"""Opens a converted model with its manifest and its parts, and describes how they run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from surgery.deploy.bindings import Binding
from surgery.deploy.companions import manifest_path, stem_of
from surgery.deploy.engine_record import EngineRecord
from surgery.deploy.manifest import Manifest, unreadable
from surgery.deploy.needs import BuildNeeds, read_build_needs, read_quantization
from surgery.deploy.options import FORMATS
from surgery.deploy.planning import BuildUnit, plan_parts, plan_units
from surgery.dla.parts import Part
from surgery.dla.target import Target
from surgery.errors import SurgeryError
from surgery.graph.shapes import infer_shapes
from surgery.inference.deployment import DYNAMIC, Deployment, Stage, Tensor
from surgery.quant.outcome import Quantization
from surgery.storage.load import Source, load_source

_ROW_BYTES = 64  # of dla_linear
_NARROWED = {"float64": "float32"}  # by TensorRT's parser
_NARROWED_WITHOUT_INT64 = _NARROWED | {"int64": "int32"}


@dataclass(frozen=True)
class Converted:
    """A conversion whose files belong together, as their hashes show."""

    whole: Source
    manifest: Manifest
    needs: BuildNeeds
    int8: Quantization | None  # if a build needs the calibration cache

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Converted:
        whole = load_source(path)
        needs = read_build_needs(whole)
        if needs is None or (manifest := Manifest.beside(needs.whole or whole.path)) is None:
            raise SurgeryError(
                f"{whole.path.name} has no {manifest_path(whole.path).name} beside it. Convert the model with 'surgery "
                "convert', and keep the files of the result together."
            )
        if needs.whole is not None:
            raise SurgeryError(f"{whole.path.name} is only a part. Name the whole model, {needs.whole.name}.")
        infer_shapes(whole.model)
        return cls(whole, manifest, needs, read_quantization(whole, needs))

    @property
    def path(self) -> Path:
        return self.whole.path

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def parts(self) -> dict[str, Source]:
        """The parts in running order, by the names of their files."""
        found = {each.path: load_source(self.path.parent / each.path) for each in self.manifest.parts}
        for name, part in found.items():
            if (needs := read_build_needs(part)) is None or needs.whole != self.path:
                raise SurgeryError(f"{name} is not a part of {self.path.name}. Give the files the names that they had.")
            infer_shapes(part.model)
        return found

    def source_of(self, stage: Stage) -> Source:
        return self.whole if stage.model == self.path.name else self.parts[stage.model]

    def record_of(self, stage: Stage) -> EngineRecord:
        """Returns the record for an engine that is built beside its stage's model."""
        return EngineRecord(stage.model, self.source_of(stage).sha256, stage.conversion)

    def units(self, *, in_parts: bool) -> list[BuildUnit]:
        """Plans the build of the whole model, or of each part that is not for the CPU."""
        needs = self.needs
        if not in_parts:
            return plan_units(self.whole.model, (), needs.target, needs, self.int8)
        parts = [Part(each.device, self.parts[each.path].model) for each in self.manifest.parts]
        return plan_parts(parts, needs.target, needs, self.int8)

    @cached_property
    def deployment(self) -> Deployment:
        """How the engines of the build script run."""
        try:
            bound = {
                engine["path"]: [Binding(**each) for side in ("inputs", "outputs") for each in engine[side]]
                for engine in self.manifest.build.engines
            }
            return self.deployed(bound, in_parts=self.needs.in_parts)
        except (KeyError, TypeError, ValueError) as problem:
            raise unreadable(manifest_path(self.path), problem) from None

    def deployed(self, bound: Mapping[str, Iterable[Binding]], *, in_parts: bool) -> Deployment:
        """`bound` has the bindings of each engine by its name. Any other tensor is as its model has it."""
        sources = [(self.parts[each.path], each.device) for each in self.manifest.parts if in_parts]
        sources = sources or [(self.whole, "gpu" if self.needs.target.dla is None else "dla")]
        stages = tuple(self._stage(source, device, bound) for source, device in sources)
        graph = self.whole.model.graph
        pixels = {each.input: each.packed["tensor"] for each in self.manifest.camera if each.packed and in_parts}
        inputs, outputs = self._originals(graph.inputs, "inputs"), self._originals(graph.outputs, "outputs")
        return Deployment(self.path.name, inputs, outputs, stages, self.needs.options.dla_core, pixels)

    def _originals(self, values: Iterable[ir.Value], side: str) -> tuple[Tensor, ...]:
        adapted = {each["name"]: each["original"] for each in (self.manifest.io or {}).get(side, ())}
        return tuple(replace(each, **adapted.get(each.name, {})) for each in _tensors(values))

    def _stage(self, source: Source, device: str, bound: Mapping[str, Iterable[Binding]]) -> Stage:
        graph = source.model.graph
        if device == "cpu":
            return Stage(device, source.path.name, _tensors(graph.inputs), _tensors(graph.outputs))
        standalone = device == "dla" and self.needs.options.standalone
        engine = stem_of(source.path) + (".loadable" if standalone else ".engine")
        bindings = list(bound.get(engine, ()))
        inputs, outputs = (bound_tensors(side, bindings, self.needs.target) for side in (graph.inputs, graph.outputs))
        conversion = self.needs.conversion(source.hashes.values())
        return Stage(device, source.path.name, inputs, outputs, engine, standalone, conversion)

    def engine_path(self, stage: Stage) -> Path:
        """Returns where the build script puts a stage's engine, or else where the pipeline's own build has put it."""
        usual = self.path.with_name(str(stage.engine))
        own = self.manifest.given_engine(self.path) if stage.model == self.path.name else None
        return own if own is not None and own.is_file() and not usual.exists() else usual


def bound_tensors(values: Iterable[ir.Value], bindings: Iterable[Binding], target: Target) -> tuple[Tensor, ...]:
    """Returns a model's inputs or outputs as its engine has them."""
    by_name = {each.name: each for each in bindings}
    return tuple(_as_bound(each, by_name.get(each.name), target) for each in _tensors(values))


def _as_bound(tensor: Tensor, binding: Binding | None, target: Target) -> Tensor:
    if binding is not None:
        if binding.format not in FORMATS:
            raise ValueError(f"'{binding.name}' has the unknown format {binding.format}")
        rows = {"dla_linear": _ROW_BYTES, "dla_hwc4": target.dla.hwc4_row_bytes if target.dla else 1}
        alignment = rows.get(binding.format, 1)
        tensor = Tensor(tensor.name, tensor.shape, binding.numpy_type, binding.format, binding.scale, alignment)
    narrowed = _NARROWED if target.int64 else _NARROWED_WITHOUT_INT64
    return replace(tensor, dtype=narrowed.get(tensor.dtype, tensor.dtype))


def _tensors(values: Iterable[ir.Value]) -> tuple[Tensor, ...]:
    found = []
    for value in dict.fromkeys(values):
        dtype = value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None
        if dtype is None or dtype.isbuiltin != 1 or dtype.kind not in "fiub":
            raise SurgeryError(
                f"'{value.name}' is {value.type or 'of no declared type'}, which cannot be passed as a NumPy array of "
                "numbers. Export the model with ordinary tensors as its inputs and outputs."
            )
        shape = None if value.shape is None else tuple(dim if isinstance(dim, int) else DYNAMIC for dim in value.shape)
        found.append(Tensor(value.name or "", shape, dtype.name))
    return tuple(found)
