"""Reads the tensors in a PyTorch file without PyTorch, and without running any of the file's code.

A pickle names functions and classes for the unpickler to call. This unpickler imports none of them. It has its
own versions of the few that describe tensors, and every other name becomes an object that does nothing.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before PyTorch 1.6
_STORAGES = {
    "FloatStorage": "FLOAT", "DoubleStorage": "DOUBLE", "HalfStorage": "FLOAT16", "BFloat16Storage": "BFLOAT16",
    "LongStorage": "INT64", "IntStorage": "INT32", "ShortStorage": "INT16", "CharStorage": "INT8",
    "ByteStorage": "UINT8", "BoolStorage": "BOOL",
}  # fmt: skip
# Callables that checkpoints commonly use besides tensors. Calling one returns an object that does nothing.
_HARMLESS = {
    "_codecs": "encode",
    "argparse": "Namespace",
    "builtins": "set frozenset bytes bytearray complex slice range getattr list tuple str int float bool object",
    "collections": "Counter deque",
    "datetime": "datetime date time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "numpy": "dtype scalar _reconstruct _frombuffer",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "re": "_compile",
    "torch": "Size device",
    "types": "SimpleNamespace",
}

# Protocol 2, which torch.save uses, writes these under the names that they had in Python 2.
_PYTHON_2_NAMES = {"xrange": "range", "unicode": "str", "long": "int"}


class CodeError(Exception):
    """The file asks for a call that is not known to be harmless. The message is the callable's name."""


@dataclass(frozen=True)
class Stored:
    """A checkpoint tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Callable[[], Array]


class Inert:
    """A stub for any pickled object. It keeps the pickled state, because that is where a module has its tensors."""

    state: Any = None

    def __new__(cls, *_: Any, **__: Any) -> Inert:  # noqa: PYI034  (typing.Self needs Python 3.11)
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, item: Any) -> None:
        self.__dict__.setdefault("items", {})[key] = item

    def extend(self, _: Any) -> None:
        """Discards a list's items, which hold no named weights."""


class _Dict(dict[Any, Any]):
    """A dict that accepts attributes, which a pickled state dict has."""


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype[Any]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], storages: dict[str, _Storage], fetch: Callable[[str, int, int], bytes]):
        super().__init__(stream, encoding="latin1")
        self._storages, self._fetch = storages, fetch

    def find_class(self, module: str, name: str) -> Any:
        """Returns a new object on every call, so that a file which sets attributes on it affects nothing else."""
        package = module.partition(".")[0].replace("__builtin__", "builtins").replace("copy_reg", "copyreg")
        if package == "torch" and name in _STORAGES:
            return ir.DataType[_STORAGES[name]].numpy().type(0)
        own: dict[tuple[str, str], Callable[..., Any]] = {
            ("torch", "_rebuild_tensor"): lambda *given: self._tensor(*given[:4]),
            ("torch", "_rebuild_tensor_v2"): lambda *given: self._tensor(*given[:4]),
            ("torch", "_rebuild_parameter"): lambda tensor, *_: tensor,
            ("torch", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
            ("torch", "_rebuild_from_type_v2"): lambda rebuild, _kind, given, _state: rebuild(*given),
            ("collections", "OrderedDict"): lambda items=(): _Dict(items),
            ("collections", "defaultdict"): lambda *_: _Dict(),
            ("builtins", "dict"): lambda items=(): _Dict(items),
            ("builtins", "set"): lambda items=(): frozenset(items),
            ("copyreg", "_reconstructor"): lambda *_: Inert(),
        }
        if (package, name) in own:
            return own[package, name]
        harmless = _PYTHON_2_NAMES.get(name, name) in _HARMLESS.get(package, "").split()

        def called(*_: Any, **__: Any) -> None:  # not reached if the pickle only sets an instance's state
            if not harmless:
                raise CodeError(f"{module}.{name}")

        return type("Inert", (Inert,), {"__init__": called})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # an old file keeps each class's source beside it
            return pid[1]
        _, kind, key, *rest = pid
        if not isinstance(kind, np.generic) or any(rest[2:]):
            raise ValueError("it has a quantized or complex tensor, or one of another unsupported type")
        return self._storages.setdefault(str(key), _Storage(str(key), kind.dtype))

    def _tensor(self, storage: _Storage, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Stored:
        shape, strides = tuple(shape), tuple(strides)
        if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
            raise ValueError("a tensor has a negative size")
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        fetch, key, dtype = self._fetch, storage.key, storage.dtype

        def read() -> Array:
            if not math.prod(shape):
                return np.zeros(shape, dtype)
            content = fetch(key, offset * dtype.itemsize, span * dtype.itemsize)
            if len(content) != span * dtype.itemsize:
                raise EOFError("a tensor is truncated")
            return np.ndarray(shape, dtype, content, strides=[stride * dtype.itemsize for stride in strides])

        return Stored(shape, read)


def read_zipped(archive: zipfile.ZipFile, index: str) -> Any:
    """Reads the zip format that torch.save writes since PyTorch 1.6. `index` is the archive's data.pkl."""
    folder = index.removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.namelist() and archive.read(f"{folder}byteorder") != b"little":
        raise ValueError("a big-endian machine wrote it")

    def fetch(key: str, start: int, length: int) -> bytes:
        with archive.open(f"{folder}data/{key}") as member:
            member.seek(start)
            return member.read(length)

    return _Unpickler(io.BytesIO(archive.read(index)), {}, fetch).load()


def read_legacy(file: IO[bytes]) -> Any:
    """Reads the older format of five pickles. The fourth is the content, and the fifth orders the storages after it."""
    storages: dict[str, _Storage] = {}
    spans: dict[str, tuple[int, int]] = {}

    def fetch(key: str, start: int, length: int) -> bytes:
        file.seek(spans[key][0] + start)
        return file.read(max(min(length, spans[key][1] - start), 0))

    def load() -> Any:
        return _Unpickler(file, storages, fetch).load()

    if load() != LEGACY_MAGIC:
        raise ValueError("it is a pickle that torch.save did not write")
    _version, _system, content, keys = load(), load(), load(), load()
    for key in map(str, keys):
        (numbers,) = struct.unpack("<q", file.read(8))
        spans[key] = file.tell(), numbers * storages[key].dtype.itemsize
        file.seek(spans[key][1], io.SEEK_CUR)
    return content
