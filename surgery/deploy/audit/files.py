"""Opens a log or layer JSON however it was saved: gzipped, in UTF-16, with colour codes or Windows line endings."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import Any

from surgery.deploy.audit.log import read_log
from surgery.deploy.audit.record import EngineLayer, Record
from surgery.errors import SurgeryError, brief

MOST_BYTES = 2**30  # once unpacked. DETR's verbose log has 6 MB
GET_A_LOG = (
    "Build with the .build.sh script, which keeps a full log, or with: trtexec ... --verbose "
    "--profilingVerbosity=detailed --exportLayerInfo=layers.json > build.log 2>&1"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_NODE = re.compile(r"\[ONNX Layer: (.*?)(?: \| [^\x1e\x1f]*?)?\](?=$|[\x1e\x1f\[])")


def read_record(path: Path) -> Record:
    return record_of(_content_of(path), str(path))


def record_of(content: bytes, name: str) -> Record:
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if re.match(r'\s*(\{\s*"|\[\s*[{"])', text):
        return _exported(name, text)
    record = read_log(_COLOUR.sub("", text))
    if record is None:
        raise SurgeryError(f"{name} {'is not a TensorRT log' if text.strip() else 'is empty'}. {GET_A_LOG}")
    return record


def _content_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            content = stream.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as problem:
        raise SurgeryError(f"Cannot read the log {path}: {brief(problem)}. Check the path, or copy it again.") from None
    if len(content) > MOST_BYTES:
        raise SurgeryError(f"{path} holds more than {MOST_BYTES >> 30} GiB, so it is not a build log. Check the path.")
    return content


def _exported(name: str, text: str) -> Record:
    try:
        return Record(exported=True, engine=[_layer(entry) for entry in list(json.loads(text)["Layers"])])
    except (ValueError, RecursionError) as problem:
        why = f"is cut short, or not valid JSON ({brief(problem)})"
    except (KeyError, TypeError, AttributeError):
        why = "is JSON, but not the layers that --exportLayerInfo writes"
    raise SurgeryError(f"{name} {why}. {GET_A_LOG}")


def _layer(entry: Any) -> EngineLayer:
    if isinstance(entry, str):
        return EngineLayer(entry, "")
    nodes = tuple(_NODE.findall(entry.get("Metadata") or ""))
    return EngineLayer(str(entry["Name"]), str(entry.get("LayerType") or ""), nodes)
