"""Reads a model file so that each weight is in memory only once.

Protobuf would copy the file's bytes into a message, and copy each tensor again whenever it is read. This module parses
the few messages that enclose tensors, reads the raw data directly into arrays, and leaves the rest to protobuf.
"""

from __future__ import annotations

import hashlib
import io
import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from surgery.graph.blocks import is_plain
from surgery.graph.constants import Array
from surgery.graph.wire import varint

_LARGE_FIELD = 2**14  # bytes
_DELIMITED, _FIXED = 2, {1: 8, 5: 4}  # wire types
_FIELD_KINDS = {
    ("model", 7): "graph",
    ("graph", 1): "node",
    ("graph", 5): "tensor",
    ("node", 5): "attribute",
    ("attribute", 5): "tensor",
    ("tensor", 9): "data",
}


class Scan:
    """A parsed model file in which a random placeholder replaces each large tensor's data. Raises DecodeError."""

    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self._file, self._left = file, size
        self._data: dict[bytes, Array] = {}
        self._unhashed, self._digest = bytearray(), hashlib.sha256()
        with ThreadPoolExecutor(1) as self._hasher:  # hashing takes as long as reading
            self.proto = onnx.ModelProto.FromString(self._message("model", 0))
        self._digest.update(self._unhashed)
        self.sha256 = self._digest.hexdigest()

    def take_tensor(self, tensor: onnx.TensorProto) -> ir.TensorProtocol | None:
        """Returns the tensor for a placeholder, or None. Data that cannot be an array is put back into the message."""
        data = self._data.pop(tensor.raw_data, None)
        if data is None:
            return None
        like = ir.serde.TensorProtoTensor(tensor)
        if not is_plain(like) or like.nbytes != len(data):
            tensor.raw_data = data.tobytes()
            return None
        tensor.ClearField("raw_data")
        data.flags.writeable = False
        array, props = data.view(like.dtype.numpy()).reshape(tensor.dims), dict(like.metadata_props)
        return ir.Tensor(array, like.dtype, name=like.name, doc_string=like.doc_string, metadata_props=props)

    def _message(self, kind: str, end: int) -> bytes:
        """Reads and returns a message's fields, until only `end` bytes of the file are left."""
        fields = []
        while self._left > end:
            tag = self._read_varint()
            if tag & 7 == _DELIMITED:
                length = self._read_varint()
                if length > self._left - end:
                    raise DecodeError("a field passes the end of its message")
                body = self._body(_FIELD_KINDS.get((kind, tag >> 3)), length)
                fields += [varint(tag), varint(len(body)), body]
            elif tag & 7 in _FIXED:
                fields += [varint(tag), self._read(_FIXED[tag & 7])]
            elif tag & 7 == 0:
                fields += [varint(tag), varint(self._read_varint())]
            else:
                raise DecodeError("ONNX has no such field")
        if self._left != end:
            raise DecodeError("a field passes the end of its message")
        return b"".join(fields)

    def _body(self, kind: str | None, length: int) -> bytes:
        if kind is None or length < _LARGE_FIELD:
            return self._read(length)
        if kind != "data":
            return self._message(kind, self._left - length)
        placeholder = secrets.token_bytes(16)
        self._data[placeholder] = data = np.empty(length, np.uint8)
        if self._file.readinto(data.data) != length:
            raise DecodeError("the file ends early")
        self._left -= length
        self._hasher.submit(self._digest.update, self._unhashed)
        self._hasher.submit(self._digest.update, data.data)
        self._unhashed = bytearray()
        return placeholder

    def _read(self, length: int) -> bytes:
        if len(content := self._file.read(length)) != length:
            raise DecodeError("the file ends early")
        self._left -= length
        self._unhashed += content
        return content

    def _read_varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            (byte,) = self._read(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise DecodeError("a varint is too long")
