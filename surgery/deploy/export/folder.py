"""Writes an export, all of it or nothing. It replaces only what an earlier export wrote and nobody has changed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path

from surgery.deploy.export.contents import MODEL, README, Export
from surgery.deploy.staleness import moves_aside
from surgery.errors import SurgeryError, listing, shown
from surgery.inference.deployment import Stage
from surgery.inference.engine_files import read_engine, record_path
from surgery.storage.transaction import file_sha256, transaction

FORMAT_VERSION = 1
RECORD = "export.json"


def write_export(export: Export, kind: str, folder: Path) -> list[Path]:
    """Returns the files that the export has, the README first."""
    with transaction(folder / RECORD) as work:
        earlier = _unchanged_files(folder)
        staged = {
            folder / name: work.stage(folder / name, content, executable=name.endswith(".sh"))
            for name, content in export.files.items()
        }
        theirs = {path for path in staged if os.path.lexists(path) and path not in earlier}
        if changed := sorted(p for p in theirs if not p.is_file() or file_sha256(p) != staged[p].sha256):
            raise SurgeryError(
                f"The export would replace {listing(map(shown, changed))}, which it did not write or you have changed. "
                "Move that away, or export to another folder."
            )
        hashes = {path.relative_to(folder).as_posix(): own.sha256 for path, own in staged.items() if path not in theirs}
        record = {"format_version": FORMAT_VERSION, "kind": kind, "files": hashes}
        built, records = _built_files(export, folder)
        stale = [path for path, content in built.items() if path.is_file() and path.read_bytes() != content]
        aside = moves_aside(stale)
        staged |= {path: work.stage(path, [content]) for path, content in (built | records).items() if content}
        main = work.stage(folder / RECORD, [json.dumps(record, indent=1).encode(), b"\n"])
        work.commit(main, staged, aside=aside, remove=earlier - staged.keys())
    if stale:
        moves = (f"{shown(path)} is now {aside[path].name}" for path in stale)
        export.notices.append(f"Engines of an earlier export have been moved aside: {listing(moves)}.")
    return sorted(staged, key=lambda path: path != folder / README)


def _unchanged_files(folder: Path) -> set[Path]:
    """Returns the files that an earlier export wrote into the folder, and that are still as it wrote them."""
    path = folder / RECORD
    if not path.exists():
        return set()
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise ValueError
        hashes = {folder / name: sha256 for name, sha256 in record["files"].items()}
        inside = [file for file in hashes if file.resolve().is_relative_to(folder.resolve()) and file.is_file()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SurgeryError(
            f"{path} is not the record of an export that this release can read. Move it, or export to another folder."
        ) from None
    return {file for file in inside if file_sha256(file) == hashes[file]}


def _built_files(export: Export, folder: Path) -> tuple[dict[Path, bytes | None], dict[Path, bytes]]:
    """Returns each file that the board would build, with its content if its engine exists, and the engines' records."""
    engines = {stage: _engine_of(export, stage, folder) for stage in export.deployment.built_stages}
    built: dict[Path, bytes | None] = {folder / MODEL / str(stage.engine): own for stage, own in engines.items()}
    for name, product in export.products.items():
        built[folder / name] = (engine := engines[product.stage]) and product.header + engine
    records = {}
    for stage, engine in engines.items():
        if engine is not None:
            content = export.converted.record_of(stage).encode(hashlib.sha256(engine).hexdigest()).encode()
            records[record_path(folder / MODEL / str(stage.engine))] = content
    return built, records


def _engine_of(export: Export, stage: Stage, folder: Path) -> bytes | None:
    """Returns this very conversion's engine, from beside the model or from the export's own folder."""
    for path in (export.converted.engine_path(stage), folder / MODEL / str(stage.engine)):
        with contextlib.suppress(SurgeryError):
            return read_engine(path, stage)
    return None
