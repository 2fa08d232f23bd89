"""Runs a TensorRT engine through the API by tensor name, which every release from 8.5 on has."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from ..errors import SurgeryError
from .buffers import Buffer, Stream
from .cuda import NoHardwareError, first_module
from .deployment import Stage, Tensor
from .engine_files import REBUILD, check_tensor_names, mismatch

_DTYPES = {"FLOAT": "float32", "HALF": "float16"}


@functools.lru_cache(maxsize=None)
def _logger(trt: Any) -> Any:
    """TensorRT takes one logger for the whole process."""
    logger = trt.Logger(trt.Logger.WARNING)
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    return logger


class TensorRt:
    def __init__(self) -> None:
        self.trt = first_module("tensorrt", "tensorrt_rtx")
        if self.trt is None:
            raise NoHardwareError(
                "TensorRT is not installed. On a Jetson, let the virtual environment see JetPack's "
                "(--system-site-packages)."
            )
        if not hasattr(self.trt.IExecutionContext, "execute_async_v3"):
            raise NoHardwareError(f"This is TensorRT {self.trt.__version__}. Upgrade it to 8.5 or later.")
        self.name = f"TensorRT {self.trt.__version__}"

    def runtime(self) -> Any:
        return self.trt.Runtime(_logger(self.trt))

    def dla_cores(self) -> int:
        return int(self.runtime().num_DLA_cores)


class TensorRtEngine:
    def __init__(
        self, library: TensorRt, stage: Stage, path: Path, content: bytes, core: int,
        buffers: Mapping[str, Buffer], stream: Stream,
    ) -> None:  # fmt: skip
        self._trt, self._path, self._stream = library.trt, path, stream
        self._runtime = library.runtime()  # it must outlive the engine
        if stage.device == "dla":
            self._runtime.DLA_core = core  # loading the engine decides its core
        self._engine = self._runtime.deserialize_cuda_engine(content)
        self._context: Any = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise SurgeryError(
                f"{library.name} cannot load {path}, and has printed why. An engine runs only on the kind of board, "
                f"and with the TensorRT, that built it. {REBUILD}"
            )
        engine, is_input = self._engine, self._trt.TensorIOMode.INPUT
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == is_input]
        check_tensor_names(path, "takes", inputs, [each.name for each in stage.inputs])
        check_tensor_names(path, "gives", set(names) - set(inputs), [each.name for each in stage.outputs])
        self._dynamic = [buffers[each.name] for each in stage.inputs if each.static_shape is None]
        self._allocators: list[Any] = []
        for tensor in (*stage.inputs, *stage.outputs):
            self._bind(buffers[tensor.name], is_input=tensor.name in inputs)

    def _bind(self, buffer: Buffer, *, is_input: bool) -> None:
        engine, tensor, name = self._engine, buffer.tensor, buffer.tensor.name
        kind, word = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name).name.lower()
        found = Tensor(name, tuple(engine.get_tensor_shape(name)), _DTYPES.get(kind, kind.lower()), word)
        assert found.shape is not None
        if (found.dtype, found.format) != (tensor.dtype, tensor.format) or not tensor.fits(found.shape):
            raise mismatch(self._path, tensor, str(found))
        if engine.get_tensor_location(name) != self._trt.TensorLocation.DEVICE:
            raise SurgeryError(f"'{name}' gives {self._path.name} a shape. Convert with --constant {name}=VALUE.")
        if tensor.static_shape is not None:
            if tensor.format != "linear" and (size := self._size_by_strides(tensor)) != len(buffer.packed.memory):
                raise mismatch(self._path, tensor, f"{size} bytes, not {len(buffer.packed.memory)}")
            self._set_address(buffer)
        elif not is_input:
            self._allocators.append(_allocator(self._trt, buffer))
            self._context.set_output_allocator(name, self._allocators[-1])

    def _size_by_strides(self, tensor: Tensor) -> int:
        """Returns the bytes that TensorRT expects. Its strides count whole vectors."""
        sizes, axis = list(tensor.shape or ()), self._engine.get_tensor_vectorized_dim(tensor.name)
        vector = 1 if axis < 0 else self._engine.get_tensor_components_per_element(tensor.name)
        sizes[axis] = -(-sizes[axis] // vector)
        vectors = max(size * stride for size, stride in zip(sizes, self._context.get_tensor_strides(tensor.name)))
        return int(vectors * vector * np.dtype(tensor.dtype).itemsize)

    def _set_address(self, buffer: Buffer) -> None:
        if not self._context.set_tensor_address(buffer.tensor.name, buffer.address):
            raise SurgeryError(f"TensorRT rejects the buffer of '{buffer.tensor.name}' in {self._path}. {REBUILD}")

    def launch(self) -> None:
        for buffer in self._dynamic:
            name, shape = buffer.tensor.name, buffer.packed.shape
            if not self._context.set_input_shape(name, shape):
                least, _, most = self._engine.get_tensor_profile_shape(name, 0)
                raise SurgeryError(
                    f"{self._path.name} takes '{name}' from {tuple(least)} to {tuple(most)}, and not {shape}. Build it "
                    "with a wider --profile."
                )
            self._set_address(buffer)
        if not self._context.execute_async_v3(self._stream.handle):
            raise SurgeryError(f"TensorRT cannot run {self._path.name}, and has printed why. Check the inputs.")

    def check(self) -> None:
        """TensorRT reports a later failure through the stream."""

    def close(self) -> None:
        self._context = None
        self._engine = None
        self._runtime = None


def _allocator(trt: Any, buffer: Buffer) -> Any:
    """Returns the callbacks through which TensorRT asks for a dynamic output's memory, and tells its shape."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, _name: str, _memory: int, size: int, _alignment: int, *_stream: int) -> int:
            buffer.reserve(size)
            return buffer.address

        reallocate_output_async = reallocate_output

        def notify_shape(self, _name: str, shape: Any) -> None:
            buffer.resize(tuple(shape))

    return Allocator()
