"""Polygraphy runners for the three things that can be compared: a model, an engine, and saved outputs."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from polygraphy.backend.base import BaseRunner

from surgery.data.samples import Input, inputs_of
from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.cutting import tensors_by_name
from surgery.graph.shapes import fits, show
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import open_runner, runnable
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs


class ComparedRunner(BaseRunner):  # type: ignore[misc]
    """One runner of a comparison. Both declare the same inputs, or Polygraphy would guess names and transpose."""

    def __init__(self, name: str, inputs: Sequence[Input] | None, outputs: Sequence[str]) -> None:
        super().__init__(name=name)
        self.inputs, self.outputs = inputs, list(outputs)  # no inputs if nothing is run
        self.tensors: Collection[str] = self.outputs  # every tensor that it can return
        self.wanted: Collection[str] = self.outputs
        self.declared: Any = None
        self.reshapes = False  # its I/O tensors are known to be the other runner's, reshaped

    def get_input_metadata_impl(self) -> Any:
        return self.declared

    def infer_impl(self, feed_dict: Mapping[str, Array]) -> dict[str, Any]:
        started = time.perf_counter()
        results = self.compute({spec.name: self._fed(spec, feed_dict) for spec in self.inputs or ()})
        self.inference_time = time.perf_counter() - started
        return results

    def compute(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        raise NotImplementedError

    def _fed(self, spec: Input, feeds: Mapping[str, Array]) -> Array:
        alone = len(feeds) == 1 == len(self.inputs or ())
        if spec.name not in feeds and not alone:
            raise SurgeryError(
                f"{self.name} takes '{spec.name}', and the other one takes {listing(map(repr, feeds))}. "
                "Compare models that have the same inputs."
            )
        array = next(iter(feeds.values())) if alone else feeds[spec.name]
        if array.dtype.kind == "f" and spec.feed_type.kind in "iub":
            raise SurgeryError(
                f"{self.name} takes '{spec.name}' as {spec.dtype}, not floats. Give it a float input, or compare a "
                "result of --camera with the outputs that --golden writes."
            )
        if not fits(spec.shape, array.shape):
            assert spec.shape is not None
            if not (spec.shape.is_static() and is_reshape_of(array.shape, spec.shape.numpy(), known=self.reshapes)):
                raise SurgeryError(
                    f"{self.name} takes '{spec.name}' as {show(spec.shape)}, and the sample is {show(array.shape)}. "
                    "Pin both to the same shape with --shape."
                )
            array = array.reshape(spec.shape.numpy())
        return array if spec.dtype == ir.DataType.STRING else array.astype(spec.feed_type, copy=False)


def is_reshape_of(one: Sequence[int], other: Sequence[int], *, known: bool) -> bool:
    """Whether two shapes can be those of one tensor, before and after it was reshaped to rank 4 for the DLA."""
    return math.prod(one) == math.prod(other) and (known or (len(one) == 4) != (len(other) == 4))


class ModelRunner(ComparedRunner):
    """Runs a model with half-precision rounding. Polygraphy's own runner computes FP16 in FP32, hiding overflow."""

    def __init__(self, name: str, snapshot: Snapshot, stubs: Stubs) -> None:
        self.model, self.snapshot, self.stubs = runnable(snapshot), snapshot, stubs
        super().__init__(name, inputs_of(self.model), [value.name or "" for value in self.model.graph.outputs])
        self.tensors = tensors_by_name(self.model.graph)
        self.left_out: list[str] = []  # the tensors that a plugin op computes

    def activate_impl(self) -> None:
        def wanted(model: ir.Model, *_: object) -> dict[str, ir.Value]:
            tensors = tensors_by_name(model.graph)
            return {name: tensors[name] for name in self.wanted if name in tensors}

        self._stack = contextlib.ExitStack()
        with self._explained():
            self._runner = self._stack.enter_context(open_runner(self.snapshot, self.stubs, wanted))
        self.left_out = self._runner.left_out

    def compute(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        with self._explained():
            return self._runner.run(feeds)

    def deactivate_impl(self) -> None:
        self._stack.close()
        del self._runner

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RunError as problem:
            raise SurgeryError(
                f"ONNX Runtime cannot run {self.name}: {problem}. Pin its shapes with --shape, or give samples that "
                "it accepts with --data."
            ) from None


class EngineRunner(ComparedRunner):
    """Runs an engine through `runner`, which is Polygraphy's TensorRT runner."""

    def __init__(self, name: str, runner: Any, inputs: Sequence[Input], outputs: Sequence[str]) -> None:
        super().__init__(name, inputs, outputs)
        self._runner, self._dtypes = runner, {spec.name: spec.dtype.numpy() for spec in inputs}

    def activate_impl(self) -> None:
        self._runner.activate()

    def compute(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        typed = {name: np.array(array, self._dtypes[name], order="C") for name, array in feeds.items()}
        return {name: _widened(array) for name, array in self._runner.infer(typed).items()}

    def deactivate_impl(self) -> None:
        self._runner.deactivate()


class SavedRunner(ComparedRunner):
    """Replays the results of an earlier run. The caller must make sure that they are for the same samples."""

    def __init__(self, name: str, results: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(name, None, list(results[0]))
        self.results, self._given = results, 0

    def compute(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        self._given += 1
        self._check(self._given <= len(self.results), "more")
        return {name: _widened(array) for name, array in self.results[self._given - 1].items()}

    def check_used_up(self) -> None:
        self._check(self._given == len(self.results), f"only {self._given}")

    def _check(self, holds: bool, given: str) -> None:
        if not holds:
            raise SurgeryError(
                f"{self.name} holds the results of {len(self.results)} samples, and there are {given}. "
                "Give the inputs that it was made from with --data."
            )


def _widened(array: Any) -> Any:
    """Returns a copy, as an engine reuses its buffers. FP16 becomes FP32, where differences cannot overflow."""
    if isinstance(array, (list, dict)):
        return array
    array = np.asarray(array)
    return np.array(array, np.float32 if array.dtype == np.float16 else array.dtype)
