"""Takes a frame through a model's steps. Frames in several threads overlap, each in another step or on another core."""

from __future__ import annotations

import contextlib
import queue
from typing import TYPE_CHECKING, Mapping, Sequence

from ..errors import SurgeryError
from .chain import Chain
from .deployment import Tensor
from .onnx_runtime import OnnxModel
from .pixels import pixels_for

if TYPE_CHECKING:
    from .packing import Array

CLOSED = "The session is closed. Open a new one."


class CpuStep:
    def __init__(self, model: OnnxModel, pixels: Sequence[Tensor]) -> None:
        self._model: OnnxModel | None = model
        self._pixels = pixels

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        if (model := self._model) is None:
            raise SurgeryError(CLOSED)
        return model.run({**values, **{each.name: pixels_for(each, values[each.name]) for each in self._pixels}})

    def close(self) -> None:
        self._model = None


class ChainPool:
    """Copies of one chain, one on each DLA core. A frame takes the one that has been free for longest."""

    def __init__(self) -> None:
        self._free: queue.SimpleQueue[Chain | None] = queue.SimpleQueue()
        self._count = 0

    def add(self, chain: Chain) -> None:
        self._free.put(chain)
        self._count += 1

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        chain = self._free.get()
        try:
            if chain is None:
                raise SurgeryError(CLOSED)
            return chain.run(values)
        finally:
            self._free.put(chain)

    def close(self) -> None:
        """Waits for the frames that other threads are running, and frees every chain even if one fails."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._free.put, None)
            for _ in range(self._count):
                chain = self._free.get()
                assert chain is not None
                stack.callback(chain.close)
