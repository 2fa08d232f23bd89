"""Replaces a file and its companions so that a failure leaves the old ones intact.

Every file is staged under a hidden name and synced. The companions then move into place, and one
rename of the main file commits the transaction. Any failure before that rename undoes everything.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from surgery.errors import SurgeryError, brief

Chunk: TypeAlias = bytes | memoryview
_BATCH = 2**21  # bytes


@dataclass(frozen=True)
class Staged:
    path: Path
    sha256: str
    executable: bool


@dataclass
class Transaction:
    """A save in progress, created by `transaction`. Call `stage` for each file, then `commit`."""

    main: Path
    durable: bool = False  # set once the commit is known to be on disk
    _staged: list[Path] = field(default_factory=list)
    _folders: list[Path] = field(default_factory=list)  # the folders that it created, outermost first

    def stage(self, destination: Path, content: Iterable[Chunk], *, executable: bool = False) -> Staged:
        """Writes and syncs a hidden file that will become `destination`."""
        check_destination(destination)
        owner = self._owner(destination)
        self._make_folder(owner.parent)
        if owner != self.main:
            _remove_hidden(owner, "tmp")
        path, digest = hidden_path(owner, "tmp"), hashlib.sha256()
        self._staged.append(path)
        mode = 0o777 if executable else 0o666
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if destination.is_file():  # a private model stays private
                with contextlib.suppress(OSError):  # some file systems have no modes
                    path.chmod(stat.S_IMODE(destination.stat().st_mode) | (0o100 if executable else 0))
            _write_in_background(content, digest.update, file.write)
            file.flush()
            os.fsync(file.fileno())
        return Staged(path, digest.hexdigest(), executable)

    def commit(
        self, main: Staged, companions: dict[Path, Staged], *, retire_main: bool = False,
        aside: Mapping[Path, Path] | None = None, remove: Iterable[Path] = (),
    ) -> None:  # fmt: skip
        """Moves the staged files into place.

        Set `retire_main` if the old main file would misread a new companion. It is then moved aside first, so that a
        killed process leaves no file at its path instead of a wrong one. The files in `aside` are renamed before any
        file is replaced. The files in `remove` are removed after the companions are in place.
        """
        moves: list[tuple[Path, Path]] = []

        def move(source: Path, target: Path) -> None:
            moves.append((source, target))
            os.replace(source, target)

        try:
            for source, target in (aside or {}).items():
                move(source, target)
            if retire_main and os.path.lexists(self.main):
                move(self.main, hidden_path(self.main, "old"))
                _sync_folder(self.main.parent)
            for destination, staged in companions.items():
                self._make_folder(destination.parent)
                if os.path.lexists(destination):
                    if _is_up_to_date(destination, staged):
                        continue
                    move(destination, hidden_path(self._owner(destination), "old"))
                move(staged.path, destination)
            for path in remove:
                move(path, hidden_path(self.main, "old"))
            for folder in {path.parent for path in (*companions, *self._folders)}:
                _sync_folder(folder)
            os.replace(main.path, self.main)
        except BaseException:
            if main.path.exists():  # else the interrupt came just after the commit
                _undo(moves)
            raise
        with contextlib.suppress(OSError):  # committed: only cleanup is left, which the next save repeats
            _sync_folder(self.main.parent)
            self.durable = True
            for owner in {self.main, *map(self._owner, companions)}:
                _remove_hidden(owner, "old")

    def _owner(self, destination: Path) -> Path:
        """Returns the file after which the destination's hidden files are named, so that the next save finds them."""
        return self.main if destination.is_relative_to(self.main.parent) else destination

    def _make_folder(self, folder: Path) -> None:
        self._folders += reversed([path for path in (folder, *folder.parents) if not path.exists()])
        folder.mkdir(parents=True, exist_ok=True)

    def _discard(self) -> None:
        for path in self._staged:
            with contextlib.suppress(OSError):
                path.unlink()
        for folder in reversed(self._folders):
            with contextlib.suppress(OSError):  # rmdir removes only an empty folder
                folder.rmdir()


@contextlib.contextmanager
def transaction(main: Path) -> Iterator[Transaction]:
    """Locks the folder against other saves, removes the files that a killed save staged, and yields a Transaction."""
    check_destination(main)
    work = Transaction(main)
    try:
        work._make_folder(main.parent)
        with _locked(main.parent):
            _remove_hidden(main, "tmp")
            yield work
    except OSError as problem:
        raise SurgeryError(
            f"Could not write {main}: {brief(problem)}. Earlier files are as they were. "
            "Check the folder's free space and permissions, then try again."
        ) from problem
    finally:
        work._discard()


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Replaces all of the files, or none. The first is the main file."""
    main = next(iter(contents))
    with transaction(main) as work:
        staged = {path: work.stage(path, [content]) for path, content in contents.items()}
        work.commit(staged.pop(main), staged)


def check_destination(path: Path) -> None:
    """Rejects a path at which no file can be written."""
    with contextlib.suppress(OSError, ValueError):
        mode = os.stat(path).st_mode  # only one stat, as another save may move the file aside at any moment
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
            raise SurgeryError(f"Cannot write {path}: it is {kind}. Name a file.")
    nearest = next(folder for folder in path.parents if os.path.lexists(folder))
    if not nearest.is_dir():
        raise SurgeryError(f"Cannot write {path}: {nearest} is not a folder. Choose another path.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SurgeryError(
            f"Cannot write {path}: the folder {nearest} is read-only. Change its permissions, or choose another."
        )


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _write_in_background(content: Iterable[Chunk], *sinks: Callable[[Chunk], object]) -> None:
    """Passes each chunk to the sinks in another thread, while this thread computes the next chunks."""

    def consume(batch: list[Chunk]) -> None:
        for chunk in batch:
            for sink in sinks:
                sink(chunk)

    batch, size, pending = list[Chunk](), 0, None
    with ThreadPoolExecutor(1) as pool:
        for chunk in content:
            batch.append(chunk)
            size += len(chunk)
            if size >= _BATCH:
                if pending is not None:
                    pending.result()
                batch, size, pending = [], 0, pool.submit(consume, batch)
        if pending is not None:
            pending.result()
    consume(batch)


def _is_up_to_date(path: Path, staged: Staged) -> bool:
    """Returns whether the file already has the staged content, so that it need not be replaced."""
    if path.is_symlink() or not path.is_file() or (staged.executable and not os.access(path, os.X_OK)):
        return False
    return path.stat().st_size == staged.path.stat().st_size and file_sha256(path) == staged.sha256


def _undo(moves: list[tuple[Path, Path]]) -> None:
    """Reverses the moves, last first. It stops at a failure, so that an old model is never paired with new data."""
    for index, (source, target) in reversed(list(enumerate(moves))):
        try:
            if not os.path.lexists(source):
                os.rename(target, source)
        except OSError as problem:
            kept = [f"{aside} is the old {path.name}" for path, aside in moves[: index + 1] if aside.suffix == ".old"]
            if kept:
                raise SurgeryError(
                    f"The save failed, and so did restoring the old files ({brief(problem)}). "
                    f"Rename them back: {'; '.join(kept)}."
                ) from problem


def _prefix(owner: Path) -> str:
    return f".surgery-{hashlib.sha256(os.fsencode(owner.name)).hexdigest()[:12]}-"


def hidden_path(owner: Path, suffix: str) -> Path:
    return owner.with_name(f"{_prefix(owner)}{secrets.token_hex(8)}.{suffix}")


def hidden_files(owner: Path, suffix: str) -> list[Path]:
    ours = re.compile(rf"{re.escape(_prefix(owner))}[0-9a-f]{{16}}\.{suffix}")
    return [owner.parent / name for name in filter(ours.fullmatch, os.listdir(owner.parent))]


def _remove_hidden(owner: Path, suffix: str) -> None:
    for path in hidden_files(owner, suffix):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, so that there is no lock file to leave behind."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as problem:
        if problem.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
