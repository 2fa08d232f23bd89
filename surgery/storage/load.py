"""Loads an ONNX model, and explains what is wrong with a file that does not load."""

from __future__ import annotations

import hashlib
import io
import math
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from surgery.errors import SurgeryError, brief, suggest
from surgery.graph.limits import TOO_DEEP
from surgery.graph.snapshot import Snapshot, bytes_of, has_data, own_data, proto_tensors, refer
from surgery.graph.sparse import densify
from surgery.graph.wire import PROTOBUF_LIMIT
from surgery.storage.paths import as_path, sidecar_path
from surgery.storage.scanning import Scan
from surgery.storage.sidecar import LFS_POINTER, Sidecar, Sidecars

_OTHER_FORMATS = {
    LFS_POINTER: "is a Git LFS pointer, not the model. Run 'git lfs pull'",
    b"PK\x03\x04": "is not an ONNX model but a zip archive, perhaps a PyTorch checkpoint. Export or unpack it first",
    b"\x1f\x8b": "is not an ONNX model but a gzip archive. Unpack it first",
    b"\x80": "is not an ONNX model but a Python pickle, perhaps a PyTorch checkpoint. Export it to ONNX first",
    b"<!": "is not an ONNX model but a web page. Download the raw file",
}


@dataclass(frozen=True)
class Source:
    """A loaded model, and the files that it came from."""

    model: ir.Model
    path: Path
    sha256: str
    sidecars: dict[str, Sidecar]  # by the location that the model gives

    @cached_property
    def hashes(self) -> Mapping[str, str]:
        """The SHA-256 of each of the model's files, the model first."""
        hashes = {self.path.name: self.sha256}
        for location, file in sorted(self.sidecars.items()):
            digest = hashlib.sha256()
            for offset in range(0, file.size, 2**22):
                digest.update(file.read(offset, min(2**22, file.size - offset)))
            hashes[location] = digest.hexdigest()
        return hashes

    def sidecar_hashes(self) -> dict[str, str]:
        return {location: self.hashes[location] for location in sorted(self.sidecars)}


def load_onnx_model(path: str | os.PathLike[str]) -> ir.Model:
    """Loads a model. External weights are checked at once, but read only when they are needed."""
    return load_source(path).model


def load_source(path: str | os.PathLike[str]) -> Source:
    path = as_path(path)
    scan, before = _parse(path)
    files = Sidecars()
    sidecars: dict[str, Sidecar] = {}
    weights: list[ir.TensorProtocol] = []
    try:
        _check_text(scan.proto)
        for tensor in proto_tensors(scan.proto):
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"tensor '{tensor.name}' has a negative dimension")
            if (weight := scan.take_tensor(tensor)) is not None:
                weights.append(weight)
                refer(tensor, len(weights) - 1)
                continue
            if tensor.data_location != onnx.TensorProto.EXTERNAL or has_data(tensor):
                _check_inline(tensor)
                continue
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = entries.get("location", "")
            if location not in sidecars:
                sidecars[location] = files[sidecar_path(path, location, loading=True)]
            length = int(entries["length"]) if "length" in entries else None
            like = ir.serde.TensorProtoTensor(tensor)
            weights.append(sidecars[location].tensor(like, int(entries.get("offset", 0)), length))
            refer(tensor, len(weights) - 1)
        model = densify(Snapshot(scan.proto, tuple(weights))).into_model()
        if sidecars and not os.path.samestat(before, path.stat()):
            raise SurgeryError(f"{path} was replaced while it was being read. Try again.")
    except (ValueError, TypeError, KeyError, IndexError, OSError, RuntimeError) as problem:
        cause = brief(problem.__cause__ or problem)
        raise SurgeryError(f"{path} is not a valid ONNX model: {cause}. Export it again.") from None
    return Source(model, path, scan.sha256, sidecars)


def _parse(path: Path) -> tuple[Scan, os.stat_result]:
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise SurgeryError(f"{path} is not a regular file. Name an .onnx file.")
        if found.st_size > PROTOBUF_LIMIT:
            raise SurgeryError(f"{path} is over 2 GiB, so not an ONNX model. Name the .onnx file, not its data.")
        with path.open("rb") as file:
            found = os.fstat(file.fileno())
            return _scan(path, file, found.st_size), found
    except FileNotFoundError:
        others = [other.name for other in path.parent.glob("*.onnx") if other != path]
        fix = suggest(path.name, others) if others else "Check the path."
        fix = "Write it with / between its folders." if "\\" in path.name else fix
        raise SurgeryError(f"The model {path} does not exist. {fix}") from None
    except OSError as problem:
        raise SurgeryError(f"Cannot read the model {path}: {brief(problem)}. Check its path and permissions.") from None


def _scan(path: Path, file: io.BufferedReader, size: int) -> Scan:
    if not (first := file.peek()):
        raise SurgeryError(f"{path} is empty, so it is not an ONNX model. Export or download it again.")
    for start, explanation in _OTHER_FORMATS.items():
        if first.startswith(start):
            raise SurgeryError(f"{path} {explanation}.")
    try:
        scan = Scan(file, size)
        if scan.proto.HasField("graph") and scan.proto.opset_import:
            return scan
    except DecodeError as problem:
        if "depth" in str(problem).lower():
            raise SurgeryError(f"{path} {TOO_DEEP}.") from None
    if first[0] == 0x08:  # every writer starts with the IR version
        raise SurgeryError(f"{path} is a truncated or damaged ONNX model. Export or download it again.")
    raise SurgeryError(f"{path} is not an ONNX model. Export one, for example with torch.onnx.export.")


def _check_text(model: onnx.ModelProto) -> None:
    """Rejects text that is not UTF-8. Protobuf returns such text as bytes, which could not be saved again."""
    pending: list[Message] = [model]
    texts: list[str | bytes]
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorShapeProto):
            texts = [each for dim in message.dim for each in (dim.dim_param, dim.denotation)]
        elif isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
            texts = [message.name, message.doc_string]
            pending += [*message.external_data, *message.metadata_props]
        else:
            texts = []
            for field, value in message.ListFields():
                if field.type == field.TYPE_STRING:
                    texts += [value] if isinstance(value, (str, bytes)) else value
                elif field.type == field.TYPE_MESSAGE:
                    pending += [value] if isinstance(value, Message) else value
        if bytes in map(type, texts):
            raise ValueError(f"the text {next(each for each in texts if isinstance(each, bytes))[:60]!r} is not UTF-8")


def _check_inline(tensor: onnx.TensorProto) -> None:
    if tensor.data_type != onnx.TensorProto.STRING:
        bytes_of(own_data(tensor))
    elif len(tensor.string_data) != math.prod(tensor.dims):
        raise ValueError(f"tensor '{tensor.name}' is truncated")
