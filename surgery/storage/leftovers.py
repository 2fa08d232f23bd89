"""Tracks the files of earlier saves that a new save does not replace, and that could be mistaken for its output.

The manifest lists those files, but a killed save may already have replaced the manifest. So a save first writes a
hidden journal that lists the earlier files and its own, and removes the journal after it has cleaned up.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from surgery.storage.paths import same_file
from surgery.storage.transaction import file_sha256, hidden_files, hidden_path

WrittenFile: TypeAlias = tuple[Path, str]  # a file beside the model, and the SHA-256 with which it was written
_JOURNAL, _FORMAT_VERSION = "journal", 1


@dataclass(frozen=True)
class ExistingFiles:
    """What the caller knows about the files that already exist at the destination."""

    written: Collection[WrittenFile] = ()  # to be removed, unless the user has changed them
    spared: Collection[Path] = ()  # never to be removed
    aside: Mapping[Path, Path] = field(default_factory=dict)  # to be renamed, each to a name that is free

    def spares(self, path: Path) -> bool:
        return any(same_file(path, other) for other in self.spared)


def written_before(model: Path, earlier: ExistingFiles) -> set[WrittenFile]:
    """Returns the files of earlier saves: those that the caller knows of, and those in interrupted saves' journals."""
    found = set(earlier.written)
    for path in hidden_files(model, _JOURNAL):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            if (journal := json.loads(path.read_bytes()))["format_version"] == _FORMAT_VERSION:
                found |= {(model.with_name(name), str(sha256)) for name, sha256 in journal["files"]}
    return found


def unchanged(files: Iterable[WrittenFile]) -> list[Path]:
    """Returns the files that still have the hash they were written with. A changed file belongs to the user."""
    found = []
    for path, sha256 in sorted(files):
        with contextlib.suppress(OSError):
            found += [path] if path.is_file() and file_sha256(path) == sha256 else []
    return found


def new_journal(model: Path, files: Iterable[WrittenFile]) -> tuple[Path, bytes]:
    journal = {"format_version": _FORMAT_VERSION, "files": sorted((path.name, sha256) for path, sha256 in files)}
    return hidden_path(model, _JOURNAL), json.dumps(journal).encode()


def clear_journals(model: Path) -> None:
    for path in hidden_files(model, _JOURNAL):
        path.unlink(missing_ok=True)
