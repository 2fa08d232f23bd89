"""A double of TensorRT's Python module, which replays recordings. A test checks its names against the real module."""

import ctypes
import enum
import io
from collections import Counter
from types import SimpleNamespace

import numpy as np

__version__ = "10.3.0"
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
POSITIVES = b"dynamic"  # an engine that takes up to 16 floats as x, and gives the positive ones as y
runs = Counter()  # by DLA core
_board = ctypes.CDLL("libcuda.so.1")
_TYPES = {"float32": "FLOAT", "float16": "HALF"}


class Logger:
    WARNING = 2

    def __init__(self, severity):
        pass


class IOutputAllocator:
    pass


class Runtime:
    num_DLA_cores = 2  # noqa: N815
    DLA_core = -1

    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, content):
        return ICudaEngine(content, self.DLA_core) if content[:1].isdigit() or content == POSITIVES else None


def _parse(content):
    file = io.BytesIO(content)
    count, frames = map(int, file.readline().split())
    tensors = {}
    for _ in range(count):
        name = file.read(int(file.readline())).decode()
        dtype, word, is_input, _, axis, vector, rank, *sizes = file.readline().decode().split()
        shape, strides = tuple(map(int, sizes[: int(rank)])), tuple(map(int, sizes[int(rank) :]))
        tensors[name] = SimpleNamespace(
            dtype=dtype, word=word, is_input=is_input == "1", axis=int(axis), vector=int(vector), shape=shape,
            strides=strides,
        )  # fmt: skip
    return tensors, [{name: file.read(int(file.readline())) for name in tensors} for _ in range(frames)]


class ICudaEngine:
    def __init__(self, content, core):
        dynamic = {
            name: SimpleNamespace(dtype="float32", word="linear", is_input=name == "x", shape=(-1,)) for name in "xy"
        }
        self._tensors, self._frames = (dynamic, None) if content == POSITIVES else _parse(content)
        self._core = core

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def create_execution_context(self):
        return IExecutionContext(self)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if self._tensors[name].is_input else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=_TYPES.get(dtype := self._tensors[name].dtype, dtype.upper()))

    def get_tensor_format(self, name):
        return SimpleNamespace(name=self._tensors[name].word.upper())

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def get_tensor_vectorized_dim(self, name):
        return self._tensors[name].axis

    def get_tensor_components_per_element(self, name):
        return self._tensors[name].vector

    def get_tensor_profile_shape(self, name, profile):
        return (1,), (8,), (16,)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses = engine, {}

    def get_tensor_strides(self, name):
        return self._engine._tensors[name].strides

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_input_shape(self, name, shape):
        (self._length,) = shape
        return self._length <= 16

    def set_output_allocator(self, name, allocator):
        self._allocator = allocator

    def execute_async_v3(self, stream):
        _board.double_flush(ctypes.c_void_p(stream))
        runs[self._engine._core] += 1
        return self._positives(stream) if self._engine._frames is None else self._replay()

    def _replay(self):
        at, inputs = self._addresses, [name for name, each in self._engine._tensors.items() if each.is_input]
        for frame in self._engine._frames:
            if all(ctypes.string_at(at[name], len(frame[name])) == frame[name] for name in inputs):
                for name in frame.keys() - inputs:
                    ctypes.memmove(at[name], frame[name], len(frame[name]))
                return True
        return False

    def _positives(self, stream):
        x = np.frombuffer(ctypes.string_at(self._addresses["x"], 4 * self._length), np.float32)
        address = self._allocator.reallocate_output_async("y", 0, x.nbytes, 256, stream)
        _board.double_flush(ctypes.c_void_p(stream))
        ctypes.memmove(address, x[x > 0].tobytes(), x[x > 0].nbytes)
        self._allocator.notify_shape("y", x[x > 0].shape)
        return True
