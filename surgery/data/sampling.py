"""Provides a run's samples: the user's data or noise. It follows the passes that change the model's inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from surgery.data.dataset import Dataset
from surgery.data.labels import Classes, Label, NoLabelsError
from surgery.data.noise import noise, tiled
from surgery.data.preparing import profile_shapes
from surgery.data.profile import Range
from surgery.data.samples import Input, Samples, inputs_of
from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.graph.cutting import tensors_by_name
from surgery.graph.snapshot import Snapshot
from surgery.report import Observer
from surgery.runtime.runner import open_runner
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs

if TYPE_CHECKING:  # it loads Pillow, which most runs do not need
    from surgery.data.frames import CameraInput

_FIX = "Give samples of the new inputs instead, under their names."


class Sampler:
    def __init__(self, dataset: Dataset | None, profile: Mapping[str, Range], *, singly: bool) -> None:
        self._dataset, self._profile, self._singly = dataset, profile, singly
        self._after_extract: Samples | None = None
        self._cameras: dict[str, CameraInput] = {}  # by the names of the frames and of the packed pixels

    @property
    def is_real(self) -> bool:
        return self._dataset is not None

    def close(self) -> None:
        if self._dataset is not None:
            self._dataset.close()

    def of(self, model: ir.Model) -> Samples:
        inputs = inputs_of(model)
        if self._dataset is None:
            opt = profile_shapes(model, self._profile).get("opt", {})
            inputs = [replace(spec, shape=ir.Shape(opt[spec.name])) if spec.name in opt else spec for spec in inputs]
        if self._cameras.keys().isdisjoint(spec.name for spec in inputs):
            return self._read(inputs)
        from surgery.data.frames import CameraSample

        as_frames = [self._cameras[spec.name].frames if spec.name in self._cameras else spec for spec in inputs]
        are_frames = self._dataset is None or not self._fits(self._originals(inputs), or_else=as_frames)
        samples = self._read(as_frames if are_frames else self._originals(inputs))
        cameras = {spec.name: self._cameras.get(spec.name) for spec in inputs}
        return lambda: (CameraSample(feeds, cameras, are_frames=are_frames) for feeds in samples())

    def _read(self, inputs: Sequence[Input]) -> Samples:
        if (dataset := self._dataset) is None:
            drawn = functools.cache(lambda: list(noise(inputs)))
            return lambda: ({name: array.copy() for name, array in feeds.items()} for feeds in drawn())
        return self._after_extract or (lambda: dataset.read(inputs, singly=self._singly))

    def take_frames(self, cameras: Sequence[CameraInput]) -> None:
        """From now on, the samples of these inputs are given as frames or packed pixels, whichever a model takes."""
        self._cameras = {name: each for each in cameras for name in (each.name, each.tensor)}
        if cameras and self._dataset is not None:
            self._dataset.preprocess_as(cameras[0].preprocessing)

    def _originals(self, inputs: Sequence[Input]) -> list[Input]:
        return [self._cameras[spec.name].original if spec.name in self._cameras else spec for spec in inputs]

    def _fits(self, inputs: Sequence[Input], or_else: Sequence[Input]) -> bool:
        """Returns False only if the samples do not fit the `inputs`, and do fit the others."""
        for each in (inputs, or_else):
            with contextlib.suppress(SurgeryError):
                next(self._read(each)())
                return each is inputs
        return True

    def labels(self, model: ir.Model, classes: Classes | None, observer: Observer) -> list[list[Label | None]]:
        """Returns the labels of each sample's items, or an empty list."""
        if self._dataset is None or self._after_extract:
            return []
        try:
            return self._dataset.labels(self._originals(inputs_of(model)), classes)
        except NoLabelsError as why:
            observer.notice(str(why))
            return []

    def file_name(self, model: ir.Model, sample: int, item: int) -> str | None:
        """Returns the name of the image that is this item of a sample, if it is one."""
        inputs = self._originals(inputs_of(model))
        batches = [] if self._dataset is None or self._after_extract else self._dataset.batches(inputs)
        return batches[sample][item].name if batches and item < len(batches[sample]) else None

    def at_profile_bounds(self, model: ir.Model) -> Samples | None:
        """Returns the first sample tiled or cropped to the profile's min and max shapes, or None with no profile."""
        if not (shapes := profile_shapes(model, self._profile)):
            return None
        bounds = [shapes["min"], shapes["max"]] if shapes["min"] != shapes["max"] else [shapes["max"]]
        first = next(self.of(model)())
        return lambda: (
            {name: tiled(array, bound.get(name, array.shape)) for name, array in first.items()} for bound in bounds
        )

    def cut(self, model: ir.Model, names: Sequence[str]) -> None:
        """Prepares samples for these tensors, which `extract` is about to turn into the model's inputs."""
        if self.is_real and names:
            self._after_extract = _with_tensors(model, self.of(model), names)


def _with_tensors(model: ir.Model, samples: Samples, names: Sequence[str]) -> Samples | None:
    """Returns the samples extended by the named tensors' values, or None if they do not fit the model's inputs."""
    try:
        next(samples())
    except SurgeryError:
        return None
    snapshot = Snapshot.of(model)

    def extended() -> Iterator[Mapping[str, Array]]:
        try:
            with open_runner(snapshot, Stubs(), lambda whole, *_: _named(whole, names)) as runner:
                if runner.left_out:
                    raise SurgeryError(f"A plugin op prevents computing extract's inputs from the data. {_FIX}")
                for feeds in samples():
                    yield {**feeds, **runner.run(feeds)}
        except RunError as problem:
            raise SurgeryError(f"Cannot compute extract's inputs from the data: {problem}. {_FIX}") from None

    return extended


def _named(model: ir.Model, names: Sequence[str]) -> dict[str, ir.Value]:
    tensors = tensors_by_name(model.graph)
    return {name: tensors[name] for name in names}
