"""CUDA's memory and streams, through NVIDIA's `cuda-python`."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import SurgeryError, brief
from .buffers import Buffer, Stream

if TYPE_CHECKING:
    from .packing import Array

_POLL_SECONDS = 1e-4


class NoHardwareError(SurgeryError):
    """This machine lacks a device or a library that the engines need."""


def first_module(*names: str) -> Any:
    """Imports the first of these modules that is installed, or returns None."""
    for name in names:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as problem:
            if not isinstance(problem, ModuleNotFoundError):
                raise NoHardwareError(f"Cannot load {name}: {brief(problem)}. Repair its installation.") from None
    return None


class Cuda:
    """The primary context of the first GPU, which TensorRT and cuDLA use too."""

    def __init__(self) -> None:
        self.driver = first_module("cuda.bindings.driver", "cuda.cuda")  # the second is its name before release 12.6
        if self.driver is None:
            raise NoHardwareError(
                "NVIDIA's cuda-python is not installed. Install the release for this machine's CUDA, such as "
                "'cuda-python<13' on JetPack 6, or 'cuda-python<12' on JetPack 5."
            )
        try:
            self.call("cuInit", 0)
            self._device = self.call("cuDeviceGet", 0)
            self.context = self.call("cuDevicePrimaryCtxRetain", self._device)
        except (SurgeryError, RuntimeError, OSError) as problem:
            raise NoHardwareError(f"CUDA finds no GPU ({brief(problem)}). Check NVIDIA's driver.") from None

    def call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self.driver, name)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise SurgeryError(f"{name} failed with {status.name}. Check the free memory and the kernel's log.")
        return results[0] if results else None

    def close(self) -> None:
        self.call("cuDevicePrimaryCtxRelease", self._device)


class CudaStream(Stream):
    """Each buffer is device memory, with a page-locked copy on the host."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self.enter()
        self._stream = cuda.call("cuStreamCreate", int(cuda.driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(self._stream)

    def enter(self) -> None:
        self._cuda.call("cuCtxSetCurrent", self._cuda.context)

    def allocate(self, size: int) -> tuple[Array, int]:
        with contextlib.ExitStack() as undo:
            start = int(self._cuda.call("cuMemAllocHost", size))
            undo.callback(self._cuda.call, "cuMemFreeHost", start)
            address = int(self._cuda.call("cuMemAlloc", size))
            undo.callback(self._cuda.call, "cuMemFree", address)
            self._cuda.call("cuMemsetD8Async", address, 0, size, self._stream)
            undo.pop_all()
        host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
        host[:] = 0
        return host, address

    def free(self, host: Array, address: int) -> None:
        self._cuda.call("cuMemFree", address)
        self._cuda.call("cuMemFreeHost", host.ctypes.data)

    def upload(self, buffer: Buffer) -> None:
        self._copy("cuMemcpyHtoDAsync", buffer.address, buffer.host.ctypes.data, buffer)

    def download(self, buffer: Buffer) -> None:
        self._copy("cuMemcpyDtoHAsync", buffer.host.ctypes.data, buffer.address, buffer)

    def copy(self, source: Buffer, destination: Buffer) -> None:
        self._copy("cuMemcpyDtoDAsync", destination.address, source.address, source)

    def _copy(self, function: str, destination: int, source: int, buffer: Buffer) -> None:
        self._cuda.call(function, destination, source, len(buffer.packed.memory), self._stream)

    def synchronize(self) -> None:
        """Polls, as cuStreamSynchronize holds Python's lock in older bindings, which would stop the other frames."""
        driver = self._cuda.driver
        while driver.cuStreamQuery(self._stream)[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
            time.sleep(_POLL_SECONDS)
        self._cuda.call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        self._cuda.call("cuStreamDestroy", self._stream)
