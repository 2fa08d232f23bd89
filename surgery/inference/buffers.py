"""The memory that engines read and write. This module has the kind for ONNX Runtime, and `cuda` has the real one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

from .deployment import Tensor
from .packing import Packed, packed_size

if TYPE_CHECKING:
    from .packing import Array


class Stream:
    """Allocates buffers, and orders the work on them. In ONNX Runtime, the host's memory is the device's."""

    handle = 0

    def enter(self) -> None:
        """Prepares the calling thread for the other methods."""

    def allocate(self, size: int) -> tuple[Array, int]:
        """Returns zeroed bytes on the host, and the address of as many on the device."""
        host = np.zeros(size, np.uint8)
        return host, host.ctypes.data

    def free(self, host: Array, address: int) -> None:
        pass

    def upload(self, buffer: Buffer) -> None:
        pass

    def download(self, buffer: Buffer) -> None:
        pass

    def copy(self, source: Buffer, destination: Buffer) -> None:
        destination.packed.memory[:] = source.packed.memory

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        pass


class Buffer:
    """The memory of one tensor. It is allocated once, unless the tensor is dynamic and outgrows it."""

    def __init__(self, tensor: Tensor, stream: Stream) -> None:
        self.tensor, self._stream = tensor, stream
        self.host: Array = np.zeros(0, np.uint8)
        self.address = 0
        self._packed: Packed | None = None
        if tensor.static_shape is not None:
            self.resize(tensor.static_shape)

    @property
    def packed(self) -> Packed:
        assert self._packed is not None
        return self._packed

    def reserve(self, size: int) -> None:
        if not self.address or size > len(self.host):
            self.close()
            self.host, self.address = self._stream.allocate(max(size, 1))  # TensorRT rejects a null address

    def resize(self, shape: tuple[int, ...]) -> None:
        if self._packed is None or self._packed.shape != shape:
            self.reserve(packed_size(self.tensor, shape))
            self._packed = Packed(self.tensor, shape, self.host)
            self._packed.memory[:] = 0  # the padding has moved

    def close(self) -> None:
        host, address = self.host, self.address
        self.host, self.address, self._packed = np.zeros(0, np.uint8), 0, None
        if address:
            self._stream.free(host, address)


class Engine(Protocol):
    """A stage that is loaded, and bound to the buffers of its tensors."""

    def launch(self) -> None:
        """Queues one run on the stream."""

    def check(self) -> None:
        """Raises if the run failed. It is called after the stream has finished."""

    def close(self) -> None: ...
