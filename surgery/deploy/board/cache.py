"""Keeps what a board returned for each job under the hash of that job, so that no job is built twice."""

from __future__ import annotations

import contextlib
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from surgery.storage.transaction import file_sha256, write_files

_FORMAT_VERSION = 1  # it is part of each hash, so that another version's results are simply not found
_ENTRY = re.compile(r"[0-9a-f]{64}\.zip")


class BuildCache:
    def __init__(self, output: Path, board: str) -> None:
        """The results are kept in a hidden folder beside `output`. `board` is all that is known of the machine."""
        self.folder, self._board, self._used = output.with_name(f".{output.name}.builds"), board, set[Path]()

    def key(self, files: Iterable[Path], *, measure: bool) -> str:
        facts = _FORMAT_VERSION, self._board, measure, sorted((path.name, file_sha256(path)) for path in files)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def get(self, key: str) -> dict[str, bytes] | None:
        """Returns None if there is no such result, or if it is damaged."""
        damage = OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError
        with contextlib.suppress(*damage), zipfile.ZipFile(self._path(key)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
        return None

    def put(self, key: str, files: Mapping[str, bytes]) -> None:
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, each in files.items():
                archive.writestr(name, each)
        write_files({self._path(key): content.getvalue()})

    def forget(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def prune(self, *, keep_used: bool) -> None:
        """Removes the results that this run has not asked for, or all of them."""
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if _ENTRY.fullmatch(path.name) and not (keep_used and path in self._used):
                    path.unlink()
            self.folder.rmdir()

    def _path(self, key: str) -> Path:
        self._used.add(path := self.folder / f"{key}.zip")
        return path
