"""Runs a stage in ONNX Runtime: a CPU part, or an engine's model in place of that engine."""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

from ..errors import SurgeryError, brief
from .buffers import Buffer
from .deployment import Stage, Tensor
from .packing import converted

if TYPE_CHECKING:
    from .packing import Array

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxModel:
    """A stage's model, which several threads may run at once."""

    def __init__(self, stage: Stage, path: Path, *, as_written: bool) -> None:
        """A model that simulates rounding runs `as_written`, since the optimizer would remove its casts."""
        try:
            ort: Any = importlib.import_module("onnxruntime")
        except ImportError:
            raise SurgeryError(f"Running {stage.model} needs ONNX Runtime. Run: pip install onnxruntime") from None
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other stages need the cores
        if as_written:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._stage = stage
        try:
            self._session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as problem:  # ONNX Runtime's exceptions share no base of their own
            raise SurgeryError(
                f"ONNX Runtime {ort.__version__} cannot load {stage.model}: {brief(problem)}. Check that the file is "
                "complete, and that ONNX Runtime is recent enough for it."
            ) from None
        kinds = {each.name: re.sub(r"tensor\((.*)\)", r"\1", each.type) for each in self._session.get_inputs()}
        self._inputs = [
            Tensor(each.name, each.shape, _DTYPES.get(kinds[each.name], kinds[each.name])) for each in stage.inputs
        ]

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {each.name: in_its_form(values[each.name], each) for each in self._inputs}
        try:
            results = self._session.run(None, feeds)
        except Exception as problem:
            raise SurgeryError(
                f"ONNX Runtime cannot run {self._stage.model}: {brief(problem)}. Check the inputs."
            ) from None
        return {each.name: result for each, result in zip(self._stage.outputs, results)}


def needs_tensorrt(stage: Stage) -> SurgeryError:
    return SurgeryError(
        f"{stage.model} has a plugin op, which only TensorRT can run. Run it on the hardware. For the usual NMS "
        "plugins, you can also convert with the replace-nms-plugins pass."
    )


def in_its_form(array: Array, tensor: Tensor) -> Array:
    """Returns the array in a linear tensor's type and shape. The conversion never changes the order of the values."""
    shape = tensor.static_shape
    return converted(array if shape is None else array.reshape(shape), tensor)


class SimulatedEngine:
    """Reads and writes the same packed buffers as the engine that it stands for."""

    def __init__(self, stage: Stage, buffers: Mapping[str, Buffer], model: OnnxModel) -> None:
        self._stage, self._buffers, self._model = stage, buffers, model

    def launch(self) -> None:
        feeds = {each.name: self._buffers[each.name].packed.read() for each in self._stage.inputs}
        for name, result in self._model.run(feeds).items():
            buffer = self._buffers[name]
            if buffer.tensor.static_shape is None:
                buffer.resize(result.shape)
            buffer.packed.write(result)

    def check(self) -> None:
        """A failure was raised by `launch` already."""

    def close(self) -> None:
        del self._model
