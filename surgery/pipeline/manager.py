"""Running passes over a model, under verification."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir as ir

from surgery.data.dataset import Dataset, Loader, is_loader
from surgery.data.declaration import Data
from surgery.data.profile import Range
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import TargetLike, load_target
from surgery.graph.limits import check_nesting
from surgery.graph.snapshot import Snapshot
from surgery.graph.sparse import densify
from surgery.passes.base import Pass
from surgery.passes.catalog import Extract, Legalize, Simplify, is_builtin
from surgery.passes.sequence import coordinated, places_layers, sets_a_precision
from surgery.pipeline.requirements import check_buildable, check_lasting_problems
from surgery.pipeline.result import Result
from surgery.pipeline.run import Run
from surgery.pipeline.settings import Require, Verify, Work
from surgery.pipeline.steps import resolve
from surgery.report import Observer
from surgery.storage.load import load_onnx_model


class PassManager:
    """Passes in a checked order. The arguments are the pipeline file's keys of the same names.

    `keep_samples` is how many samples the result's trace holds. `profile` is the build's, whose ends are verified.
    With `for_tensorrt`, the run ends by making the model one that the target's TensorRT reads rightly, or refuses it.
    """

    def __init__(
        self,
        passes: Sequence[Any] | None = None,
        *,
        target: TargetLike = DEFAULT_TARGET,
        shapes: Mapping[str, Sequence[int] | str] | None = None,
        data: str | os.PathLike[str] | Mapping[str, Any] | Data | Loader | None = None,
        verify: bool | Mapping[str, Any] | Verify = True,
        split: bool = False,
        require: Mapping[str, int | None] | Require | None = None,
        frozen: str | Sequence[str] = (),
        io: str | None = None,
        gpu_fallback: bool = True,
        keep_samples: int = 0,
        profile: Mapping[str, Range] | None = None,
        for_tensorrt: bool = True,
    ) -> None:
        given = {
            "passes": passes,
            "shapes": shapes,
            "data": None if is_loader(data) else data,
            "verify": verify,
            "split": split,
            "require": require,
            "frozen": frozen,
            "io": io or ("keep" if gpu_fallback else "dla"),
        }
        self.gpu_fallback, self.keep_samples = gpu_fallback, keep_samples
        self.profile = dict(profile or {})
        self._work = Work.parse(given, "PassManager")
        self.target = load_target(target)
        self.passes = coordinated(resolve(self._work.passes, self.target, Path.cwd()))
        self._sets_a_precision = sets_a_precision(self.passes)
        self.pins_follow = for_tensorrt and places_layers(self.passes)
        self._closing = Legalize(keep_qdq=not self._sets_a_precision) if for_tensorrt else None
        self.passes += [self._closing] if self._closing else []
        source = cast("Loader", data) if is_loader(data) else self._work.data
        self._data = None if source is None else Dataset(source)
        test = self._work.verify.test_data
        self._test = None if test is None else Dataset(test, like=self._work.data)
        self.data_files = [file for each in (self._data, self._test) if each is not None for file in each.files]

    def run(
        self, model: ir.Model | onnx.ModelProto | str | os.PathLike[str], observer: Observer | None = None
    ) -> Result:
        """Run the passes on a copy of the model, which shares its weights."""
        own = load_onnx_model(model) if isinstance(model, (str, os.PathLike)) else _copy(model)
        return self.run_in_place(own, observer or Observer())

    def run_in_place(self, model: ir.Model, observer: Observer) -> Result:
        """For a model that was just loaded, and that nothing else needs."""
        observer.working("Inferring shapes")
        with contextlib.closing(Run(self, self._work, (self._data, self._test), model, observer)) as run:
            context, split = run.context, self._work.split
            strict = self._closing is not None and self._sets_a_precision and not split  # parts may still be built
            for index, step in enumerate(self.passes):
                if step is not self._closing or self._closing.has_work(model, context):
                    run.apply(step)
                if strict and isinstance(step, Simplify) and not any(map(_may_remove_nodes, self.passes[index:])):
                    check_lasting_problems(model, self.target)
            if self._closing is not None:
                check_buildable(model, self.target, observer, strict=strict, in_parts=split)
            return run.finish()


def _may_remove_nodes(step: Pass) -> bool:
    return isinstance(step, Extract) or not is_builtin(step)


def _copy(model: ir.Model | onnx.ModelProto) -> ir.Model:
    if isinstance(model, (ir.Model, onnx.ModelProto)):
        check_nesting(model)
    snapshot = Snapshot.of(model)
    if snapshot.proto is model:
        snapshot = Snapshot(onnx.ModelProto())
        snapshot.proto.CopyFrom(model)
    return densify(snapshot).into_model()
