"""Provides a run's samples: the user's data or noise. After `extract`, it computes the data for the new inputs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.data.dataset import Dataset
from surgery.data.labels import Classes, Label, NoLabelsError
from surgery.data.noise import noise, tiled
from surgery.data.preparing import profile_shapes
from surgery.data.profile import Range
from surgery.data.samples import Samples, inputs_of
from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.graph.cutting import tensors_by_name
from surgery.graph.snapshot import Snapshot
from surgery.report import Observer
from surgery.runtime.runner import open_runner
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs

_FIX = "Give samples of the new inputs instead, under their names."


class Sampler:
    def __init__(self, dataset: Dataset | None, profile: Mapping[str, Range], *, singly: bool) -> None:
        self._dataset, self._profile, self._singly = dataset, profile, singly
        self._after_extract: Samples | None = None

    @property
    def is_real(self) -> bool:
        return self._dataset is not None

    def close(self) -> None:
        if self._dataset is not None:
            self._dataset.close()

    def of(self, model: ir.Model) -> Samples:
        dataset, inputs = self._dataset, inputs_of(model)
        if dataset is None:
            opt = profile_shapes(model, self._profile).get("opt", {})
            sized = [replace(spec, shape=ir.Shape(opt[spec.name])) if spec.name in opt else spec for spec in inputs]
            drawn = functools.cache(lambda: list(noise(sized)))
            return lambda: ({name: array.copy() for name, array in feeds.items()} for feeds in drawn())
        return self._after_extract or (lambda: dataset.read(inputs, singly=self._singly))

    def labels(self, model: ir.Model, classes: Classes | None, observer: Observer) -> list[list[Label | None]]:
        """Returns the labels of each sample's items, or an empty list."""
        try:
            return (
                [] if self._dataset is None or self._after_extract else self._dataset.labels(inputs_of(model), classes)
            )
        except NoLabelsError as why:
            observer.notice(str(why))
            return []

    def file_name(self, model: ir.Model, sample: int, item: int) -> str | None:
        """Returns the name of the image that is this item of a sample, if it is one."""
        batches = [] if self._dataset is None or self._after_extract else self._dataset.batches(inputs_of(model))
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
