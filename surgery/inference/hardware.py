"""Finds NVIDIA's libraries and devices, and loads engines on them."""

from __future__ import annotations

import contextlib
import platform
from pathlib import Path
from typing import Mapping, Sequence

from ..errors import SurgeryError
from .buffers import Buffer, Engine, Stream
from .cuda import Cuda, CudaStream, NoHardwareError
from .cudla import Cudla
from .deployment import Stage
from .engine_files import read_engine
from .loadable import Loadable
from .tensorrt_engine import TensorRt, TensorRtEngine


def is_a_jetson() -> bool:
    return "tegra" in platform.release() or Path("/etc/nv_tegra_release").exists()


class Hardware:
    def __init__(self, files: Mapping[Stage, Path], cores: Sequence[int], *, named: bool) -> None:
        """`files` has the engine of each stage. They are `named` if the user chose them."""
        self._files, self._named = files, named
        with contextlib.ExitStack() as undo:
            self._cuda = undo.enter_context(contextlib.closing(Cuda()))
            self._cuda.call("cuCtxSetCurrent", self._cuda.context)
            kinds = {stage.standalone for stage in files}
            self._libraries: dict[bool, Cudla | TensorRt] = {kind: Cudla() if kind else TensorRt() for kind in kinds}
            for library in {self._libraries[stage.standalone] for stage in files if stage.device == "dla"}:
                if not (count := library.dla_cores()):  # TensorRT would ignore the core
                    raise NoHardwareError(f"{library.name} finds no DLA. Run the model on the board that it is for.")
                if max(cores) >= count:
                    raise SurgeryError(f"There is no DLA core {max(cores)}: this board has {count}, numbered from 0.")
            undo.pop_all()

    def library_of(self, stage: Stage) -> str:
        return self._libraries[stage.standalone].name

    def stream(self) -> Stream:
        return CudaStream(self._cuda)

    def load(self, core: int, stage: Stage, buffers: Mapping[str, Buffer], stream: Stream) -> Engine:
        path, library = self._files[stage], self._libraries[stage.standalone]
        content = read_engine(path, stage, named=self._named)
        if isinstance(library, Cudla):
            return Loadable(library, stage, path, content, core, buffers, stream)
        return TensorRtEngine(library, stage, path, content, core, buffers, stream)

    def close(self) -> None:
        self._cuda.close()
