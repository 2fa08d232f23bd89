"""Reads weights lazily from a sidecar, which is an ONNX model's external data file."""

from __future__ import annotations

import contextlib
import io
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError, brief
from surgery.graph.blocks import BLOCK, Streamed, is_plain
from surgery.graph.constants import Array

LFS_POINTER = b"version https://git-lfs"


class Sidecar:
    """An external data file, as it was when it was opened.

    If the file is held open, it still reads its old bytes after a save has replaced it. If it is not (a model may have
    more files than a process can keep open), the read fails instead. It never reads new bytes at old offsets.
    """

    def __init__(self, path: Path, *, hold: bool = True) -> None:
        self.path = path
        self._lock = threading.Lock()
        file = self._open()
        self._identity = _identity(file)
        self.size = os.fstat(file.fileno()).st_size
        self._file = file if hold and os.name == "posix" else None  # Windows cannot replace an open file
        if self._file is None:
            file.close()
        else:
            weakref.finalize(self, file.close)

    def _open(self) -> io.BufferedReader:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise SurgeryError(
                f"The external data file {self.path} is missing. Copy it along with the model, under the same name."
            ) from None
        except OSError as problem:
            raise SurgeryError(f"Cannot read {self.path}: {brief(problem)}. Check its permissions.") from None

    def read(self, offset: int, length: int) -> bytes:
        with self._lock, contextlib.ExitStack() as stack:
            file = self._file or stack.enter_context(self._open())
            try:
                file.seek(offset)
                data = file.read(length)
            except OSError as problem:
                raise SurgeryError(f"Cannot read {self.path}: {brief(problem)}. Check the disk.") from None
            if len(data) != length or os.fstat(file.fileno()).st_size < self.size:
                raise SurgeryError(f"Short read from {self.path}: it was truncated. Restore it from an intact copy.")
            if _identity(file) != self._identity:
                raise SurgeryError(f"{self.path} changed after the model was loaded. Load the model again.")
        return data

    def tensor(self, like: ir.TensorProtocol, offset: int, length: int | None) -> ir.TensorProtocol:
        """Returns a lazy tensor for the data at `offset`, with the name, type and shape of `like`."""
        dtype, shape, nbytes = like.dtype, like.shape.numpy(), like.nbytes
        if self.size < 1024 and self.read(0, self.size).startswith(LFS_POINTER):
            raise SurgeryError(f"{self.path} is a Git LFS pointer, not the weights. Run 'git lfs pull'.")
        if offset < 0 or length not in (None, nbytes):
            raise SurgeryError(
                f"Tensor '{like.name}' needs {nbytes} bytes, but the model gives it {length} at offset {offset} of "
                f"{self.path}. The model is damaged; export it again."
            )
        if offset + nbytes > self.size:
            raise SurgeryError(
                f"{self.path} is truncated: tensor '{like.name}' ends at byte {offset + nbytes}, "
                f"but the file has {self.size}. Copy or download it again."
            )

        def whole() -> Array:
            return np.frombuffer(self.read(offset, nbytes), dtype.numpy()).reshape(shape)

        def blocks(_: bool) -> Iterator[Array]:
            for start in range(0, nbytes, step := BLOCK * dtype.bitwidth // 8):
                yield np.frombuffer(self.read(offset + start, min(step, nbytes - start)), dtype.numpy())

        def packed() -> ir.TensorProtocol:
            data = self.read(offset, nbytes)
            return ir.serde.TensorProtoTensor(onnx.TensorProto(data_type=dtype, dims=shape, raw_data=data))

        about: dict[str, Any] = {"name": like.name, "doc_string": like.doc_string}
        about["metadata_props"] = dict(like.metadata_props)
        if is_plain(like):
            return Streamed(whole, blocks, dtype, shape, **about)
        return ir.LazyTensor(packed, dtype, ir.Shape(shape), **about)


class Sidecars(dict[Path, Sidecar]):
    """One model's sidecars by path. Each is opened on first use."""

    def __missing__(self, path: Path) -> Sidecar:
        self[path] = Sidecar(path, hold=len(self) < 32)
        return self[path]


def _identity(file: io.BufferedReader) -> tuple[int, ...]:
    found = os.fstat(file.fileno())
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns
