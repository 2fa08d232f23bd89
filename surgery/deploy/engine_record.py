"""The record beside an engine that says which model it was built from. The build script writes it too."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from surgery.storage.transaction import file_sha256

FORMAT_VERSION = 1
RECORD_SUFFIX = ".source.json"  # it follows the engine's whole name
STALE = ".stale-"  # and a number, after the name of an engine that was moved aside


@dataclass(frozen=True)
class EngineRecord:
    model: str  # its path from the engine's folder
    model_sha256: str
    conversion: str  # a hash of the model's files, and of all that a build takes from its manifest

    def encode(self, engine_sha256: str) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self), "engine_sha256": engine_sha256}) + "\n"


def record_path(engine: Path) -> Path:
    return engine.with_name(engine.name + RECORD_SUFFIX)


def read_engine_record(engine: Path) -> EngineRecord | None:
    """Returns the engine's record, or None if it is unreadable or was written for another engine."""
    try:
        record = json.loads(record_path(engine).read_bytes())
        if record["format_version"] != FORMAT_VERSION or record["engine_sha256"] != file_sha256(engine):
            return None
        return EngineRecord(*(str(record[key]) for key in ("model", "model_sha256", "conversion")))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
