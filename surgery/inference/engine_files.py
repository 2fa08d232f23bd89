"""Checks that an engine was built from this conversion, and that its tensors are the expected ones."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Collection

from ..errors import SurgeryError, brief, listing
from .deployment import Stage, Tensor

RECORD_SUFFIX = ".source.json"  # it follows the engine's whole name
REBUILD = "Build it again on the board, with the model's .build.sh."


def record_path(engine: Path) -> Path:
    return engine.with_name(engine.name + RECORD_SUFFIX)


def read_engine(path: Path, stage: Stage, *, named: bool = False) -> bytes:
    """Returns the engine's bytes. Only one that the user has `named` may lack the record that its build writes."""
    try:
        content = path.read_bytes()
    except OSError as problem:
        raise SurgeryError(
            f"Cannot read {path}: {brief(problem)}. Build it on the board with the model's .build.sh, or name the file."
        ) from None
    record = record_path(path)
    if named and not record.exists():
        return content
    try:
        keys = json.loads(record.read_bytes())
        conversion, sha256, overrides = keys["conversion"], keys["engine_sha256"], keys.get("overrides")
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise SurgeryError(
            f"{path} has no readable {record.name} beside it, which says what it was built from. Copy that along "
            "with the engine, or build again with 'surgery build' or the model's .build.sh."
        ) from None
    if sha256 != hashlib.sha256(content).hexdigest():
        raise SurgeryError(f"{path} is damaged, or is not the engine that {record.name} was written for. {REBUILD}")
    if conversion != stage.conversion:
        raise SurgeryError(f"{path} was built from another conversion than this {stage.model}. {REBUILD}")
    if overrides:
        raise SurgeryError(
            f"{path} was built with another {listing(overrides)} than its conversion has. Convert with those "
            "settings, or build again with the model's .build.sh."
        )
    return content


def check_tensor_names(path: Path, verb: str, found: Collection[str], expected: Collection[str]) -> None:
    if sorted(found) != sorted(expected):
        own, wanted = (listing(map(repr, sorted(each))) for each in (found, expected))
        raise SurgeryError(f"{path} {verb} {own or 'nothing'}, but its model {verb} {wanted}. {REBUILD}")


def mismatch(path: Path, tensor: Tensor, found: str) -> SurgeryError:
    return SurgeryError(f"'{tensor.name}' should be {tensor}, but in {path} it is {found}. {REBUILD}")
