"""Encodes a snapshot as the pieces of an ONNX file, so that saving never copies more than one weight at a time.

Protobuf can only serialize a whole message at once, which copies every weight. This module writes the framing of the
few messages that enclose tensors, and leaves all the others to protobuf.

Saving 1 GiB of in-memory weights as one file adds under 1 MiB to peak memory with `save_onnx_model` (10 s), and 3.0 GiB
with `onnx_ir.save` (21 s). With external data, neither adds any, and `onnx_ir.save` is faster (0.9 s against 2.5 s,
which includes hashing and fsync). Each was measured once, with onnx-ir 1.2 on two shared x86 cores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from surgery.graph.blocks import Streamed, blocks_of, is_plain
from surgery.graph.snapshot import LARGE, Snapshot, bytes_of, own_data

PROTOBUF_LIMIT = 2**31 - 1
_RAW_DATA = 9
_HEADER = ("dims", "data_type", "segment", "name", "doc_string", "metadata_props")
_ENCLOSING = (
    onnx.ModelProto, onnx.GraphProto, onnx.FunctionProto, onnx.TrainingInfoProto, onnx.NodeProto, onnx.AttributeProto,
)  # fmt: skip
_PLAIN_ATTRIBUTES = frozenset(
    getattr(onnx.AttributeProto, kind) for kind in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")
)

Piece: TypeAlias = bytes | ir.TensorProtocol
Chunk: TypeAlias = bytes | memoryview


def size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def chunks(pieces: Iterable[Piece]) -> Iterator[Chunk]:
    """Yields the file's bytes. Each weight is read only when its turn comes."""
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        elif isinstance(piece, (Streamed, ir.Tensor)) and is_plain(piece):  # their arrays always fit their shapes
            yield from (block.view(np.uint8).data for block in blocks_of(piece))
        else:
            yield bytes_of(piece)


def inline(snapshot: Snapshot) -> list[Piece]:
    """Encodes the model as one file."""
    return _encode(snapshot.proto, lambda tensor: _embedded(tensor, _weight(snapshot, tensor)))


def external(snapshot: Snapshot, location: str) -> tuple[list[Piece], list[Piece]]:
    """Encodes the model, and the external data file that it refers to as `location`."""
    data: list[Piece] = []
    end = 0

    def move(tensor: onnx.TensorProto) -> list[Piece]:
        nonlocal end
        weight = _weight(snapshot, tensor)
        if weight is None or weight.nbytes < LARGE:
            return _embedded(tensor, weight)
        gap = -end % (4096 if weight.nbytes >= 2**20 else 64)  # aligned, so that runtimes can map it
        data.extend((bytes(gap), weight))
        header = _header(tensor)
        header.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", end + gap), ("length", weight.nbytes)):
            header.external_data.add(key=key, value=str(value))
        end += gap + weight.nbytes
        return [header.SerializeToString()]

    return _encode(snapshot.proto, move), data


def _weight(snapshot: Snapshot, tensor: onnx.TensorProto) -> ir.TensorProtocol | None:
    """Returns the tensor's data without reading it, or None for strings, which have no raw form."""
    if tensor.data_type in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
        return None
    held = snapshot.held(tensor)
    return own_data(tensor) if held is None else held


def _embedded(tensor: onnx.TensorProto, weight: ir.TensorProtocol | None) -> list[Piece]:
    if weight is None or not (tensor.HasField("raw_data") or tensor.data_location == onnx.TensorProto.EXTERNAL):
        if weight is not None:
            bytes_of(weight)  # raises if a typed field has too few values
        return [tensor.SerializeToString()]
    return [_header(tensor).SerializeToString(), *_field(_RAW_DATA, [weight])]


def _header(tensor: onnx.TensorProto) -> onnx.TensorProto:
    present = (name for name in _HEADER if name in ("dims", "metadata_props") or tensor.HasField(name))
    return onnx.TensorProto(**{name: getattr(tensor, name) for name in present})


def _encode(message: Any, tensor: Callable[[onnx.TensorProto], list[Piece]]) -> list[Piece]:
    if isinstance(message, onnx.TensorProto):
        return tensor(message)
    if isinstance(message, onnx.SparseTensorProto):
        whole = onnx.SparseTensorProto()
        whole.CopyFrom(message)
        for half in (whole.values, whole.indices):  # always inline
            half.ClearField("data_location")
            half.ClearField("external_data")
        return [whole.SerializeToString()]
    plain_node = isinstance(message, onnx.NodeProto) and all(a.type in _PLAIN_ATTRIBUTES for a in message.attribute)
    if plain_node or not isinstance(message, _ENCLOSING):
        return [message.SerializeToString()]
    pieces: list[Piece] = []
    for field, value in message.ListFields():
        if field.message_type is None:
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
        else:
            for item in [value] if hasattr(value, "ListFields") else value:
                pieces += _field(field.number, _encode(item, tensor))
    return pieces


def _field(number: int, body: list[Piece]) -> list[Piece]:
    """Encodes a length-delimited protobuf field."""
    return [varint(number << 3 | 2) + varint(size(body)), *body]


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
