"""Checks file paths, and where a model's sidecar (its external data file) may be, for both loading and saving."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from surgery.errors import SurgeryError, brief


def as_path(path: str | os.PathLike[str]) -> Path:
    """Returns a file's absolute path, with `~` expanded. Links are not resolved."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise SurgeryError(f"Expected a file's path, not {type(path).__name__}.") from None
    if not text or "\0" in text:
        raise SurgeryError(f"{text!r} is not a path. Name a file.")
    if text.endswith(("/", os.sep)):
        raise SurgeryError(f"{text} names a folder. Name a file.")
    return Path(os.path.expanduser(text)).absolute()


def same_file(first: Path, second: Path) -> bool:
    """Returns whether two paths name one file, here or on a file system that ignores case and trailing dots."""
    with contextlib.suppress(OSError, ValueError):  # either may be absent, or moved aside by another save
        if os.path.samefile(first, second):
            return True
    one, other = (os.path.realpath(path).casefold().rstrip(". ") for path in (first, second))
    return one == other


def check_distinct(written: Mapping[str, Path], read: Mapping[Path, str]) -> None:
    """Rejects outputs that would overwrite each other or an input. The text in each mapping is the file's role."""
    taken = dict(read)
    for role, path in written.items():
        for other, other_role in taken.items():
            if same_file(path, other):
                raise SurgeryError(f"{path} would be both {other_role} and {role}. Choose another path for {role}.")
        taken[path] = role


def sidecar_path(model: Path, location: str, *, loading: bool = False) -> Path:
    """Returns the path of the model's sidecar at `location`. Rejects one that is unsafe to read or replace."""

    def error(why: str, fix: str = "Use a plain file in the model's folder, or below it.") -> SurgeryError:
        return SurgeryError(f"The external data file {location!r} of {model} {why}. {fix}")

    name = PurePosixPath(location.replace("\\", "/"))
    if not name.parts or "\0" in location or location.endswith(("/", "\\")):
        raise error("is not a file name")
    if name.is_absolute() or PureWindowsPath(location).drive:
        raise error("is an absolute path")
    if ".." in name.parts:
        raise error("has '..' in its path, which leads outside the model's folder")
    if ":" in location:
        raise error("has a colon, which names an NTFS stream", "Use a name with no colon.")
    path = model.parent / name
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(model.parent)):
        raise error("lies outside the model's folder, through a linked folder")
    if any(same_file(part, model) for part in (path, *path.parents[: len(name.parts) - 1])):
        raise error("is the model itself", "Give the data a name of its own.")
    if loading and model.is_symlink() and Path(os.path.realpath(path)).parent == model.resolve().parent:
        path = path.resolve()  # a model hub's cache symlinks both files into one folder
    try:
        found = path.lstat()
    except FileNotFoundError:
        return path
    except OSError as problem:
        raise error(f"cannot be used: {brief(problem)}") from None
    if stat.S_ISLNK(found.st_mode):
        raise error("is a symlink", "Put a real file there (cp --dereference), or use another name.")
    if not stat.S_ISREG(found.st_mode):
        raise error("is not a regular file")
    if found.st_nlink > 1:
        raise error(f"has {found.st_nlink} hard links", "Put a separate copy there, or use another name.")
    return path
