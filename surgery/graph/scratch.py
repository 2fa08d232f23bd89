"""Temporary files: a copy of a model for tools that need a path, and results that would fill the memory."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Generic, TypeVar

from surgery.errors import SurgeryError, brief
from surgery.graph import wire
from surgery.graph.snapshot import Snapshot

T = TypeVar("T")


class DiskList(Generic[T]):
    """An append-only list that is stored in a temporary file. Several threads may read it while none appends."""

    def __init__(self) -> None:
        with scratch_errors():
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  (closed by close)
        self._starts, self._reading = [0], threading.Lock()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def append(self, item: T) -> None:
        with scratch_errors():
            self._file.seek(self._starts[-1])
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        self._starts.append(self._file.tell())

    def clear(self) -> None:
        del self._starts[1:]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> T:
        with self._reading:
            self._file.seek(self._starts[index])
            item: T = pickle.load(self._file)  # noqa: S301  (our own file)
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with scratch_errors():
        folder = tempfile.TemporaryDirectory(prefix="surgery-", ignore_cleanup_errors=True)
    with folder:
        yield Path(folder.name)


@contextlib.contextmanager
def scratch_copy(snapshot: Snapshot) -> Iterator[Path]:
    with scratch_folder() as folder:
        with scratch_errors():
            for name, pieces in zip(("model.onnx", "weights"), wire.external(snapshot, "weights"), strict=True):
                with (folder / name).open("wb") as file:
                    file.writelines(wire.chunks(pieces))
        yield folder / "model.onnx"


@contextlib.contextmanager
def scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise SurgeryError(
            f"Cannot write a temporary file: {brief(problem)}. Set TMPDIR to a folder with room for the model."
        ) from None
