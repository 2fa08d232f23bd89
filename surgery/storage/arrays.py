"""Reads the arrays in NumPy's and Polygraphy's files piece by piece, so that a large file needs little memory."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from surgery.errors import SurgeryError, brief
from surgery.graph.constants import Array

_CHUNK = 2**20  # bytes
_SEPARATOR = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class StoredArray:
    """An array in an open file, whose header has been read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _stream: IO[bytes]
    _fortran: bool

    def pieces(self, shape: tuple[int, ...]) -> Iterator[Array]:
        """Yields the values in order, as arrays of this shape."""
        if self._fortran:  # in Fortran order the pieces are not contiguous, so the whole array is read
            yield from self._read(self.shape[::-1]).T.reshape(-1, *shape)
            return
        for _ in range(math.prod(self.shape) // math.prod(shape) if math.prod(shape) else 1):
            yield self._read(shape)

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if len(content := self._stream.read(size)) < size:
            raise EOFError("it is truncated")
        return np.frombuffer(content, self.dtype).reshape(shape)


@contextlib.contextmanager
def open_arrays(file: Path, role: str = "data") -> Iterator[Mapping[str, StoredArray]]:
    """Yields the arrays of an .npz by name, or the one array of an .npy under the name ""."""
    try:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(file.open("rb"))
            if not stream.peek(2).startswith(b"PK"):
                array = _stored(stream)
                if file.stat().st_size > stream.tell() + math.prod(array.shape) * array.dtype.itemsize:
                    raise ValueError("data follows its first array, as if several were saved one after another")
                yield {"": array}
                return
            archive = stack.enter_context(zipfile.ZipFile(stream))
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            yield {name[:-4]: _stored(stack.enter_context(archive.open(name))) for name in members}
    except (OSError, ValueError, EOFError, MemoryError, OverflowError, zipfile.BadZipFile, zlib.error) as problem:
        why = "it is not a file of plain arrays" if "magic string" in str(problem) else brief(problem)
        raise SurgeryError(f"Cannot read the {role} {file}: {why}. Save numeric arrays with numpy.savez.") from None


def _stored(stream: IO[bytes]) -> StoredArray:
    formats = np.lib.format
    header = formats.read_array_header_1_0 if formats.read_magic(stream) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = header(stream)
    if dtype.hasobject:
        raise ValueError("it is not a file of plain arrays")
    return StoredArray(shape, dtype, stream, fortran)


def json_samples(file: Path) -> Iterator[Any]:
    """Yields the entries of the list that Polygraphy's --save-inputs writes."""
    from polygraphy.json import from_json

    try:
        with file.open("rb") as stream:
            for text in _list_entries(stream):
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    entry = from_json(text)
                yield entry
    except Exception as problem:  # Polygraphy's own, or whatever its decoders raise
        raise SurgeryError(
            f"Cannot read the data {file}: {brief(problem)}. Write it with 'polygraphy run --save-inputs'."
        ) from None


def _list_entries(stream: IO[bytes]) -> Iterator[str]:
    head = stream.read(_CHUNK)
    decode = codecs.getincrementaldecoder(json.detect_encoding(head))().decode
    text = decode(head).lstrip()
    if text.startswith("{"):  # Polygraphy writes a file per sample if its output path has no suffix
        text += decode(stream.read(), True)
        if '"polygraphy_class"' in text and '"RunResults"' not in text:
            yield text
            return
    if not text.startswith("["):
        raise ValueError("it is not a list of inputs")
    text = text[1:]
    while not (text := _SEPARATOR.sub("", text, count=1)).startswith("]"):
        try:
            _, end = json.JSONDecoder().raw_decode(text)
        except json.JSONDecodeError as problem:
            if not (more := stream.read(max(_CHUNK, len(text)))):
                raise ValueError(f"it is truncated, or not valid JSON ({problem.msg})") from None
            text += decode(more)
        else:
            yield text[:end]
            text = text[end:]
