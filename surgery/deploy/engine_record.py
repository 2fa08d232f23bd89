"""The record beside an engine that says which model it was built from. The build script writes it too."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from surgery.inference.engine_files import record_path
from surgery.storage.transaction import file_sha256

FORMAT_VERSION = 1
STALE = ".stale-"  # and a number, after the name of an engine that was moved aside


@dataclass(frozen=True)
class EngineRecord:
    model: str  # its path from the engine's folder
    model_sha256: str
    conversion: str  # a hash of the model's files, and of all that a build takes from its manifest
    overrides: tuple[str, ...] = ()  # the build's settings that make it run otherwise than the manifest says

    def encode(self, engine_sha256: str) -> str:
        keys = {key: value for key, value in asdict(self).items() if value != ()}
        return json.dumps({"format_version": FORMAT_VERSION, **keys, "engine_sha256": engine_sha256}) + "\n"


def read_engine_record(engine: Path) -> EngineRecord | None:
    """Returns the engine's record, or None if it is unreadable or was written for another engine."""
    try:
        record = json.loads(record_path(engine).read_bytes())
        if record["format_version"] != FORMAT_VERSION or record["engine_sha256"] != file_sha256(engine):
            return None
        overrides = tuple(map(str, record.get("overrides", ())))
        return EngineRecord(str(record["model"]), str(record["model_sha256"]), str(record["conversion"]), overrides)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
