"""Imports and calls a user's own code: a pass, a data loader or a metric."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from surgery.errors import SurgeryError, brief, suggest


def find_code(reference: str, folder: Path, role: str) -> tuple[Any, str]:
    """Returns the object that `file.py:Name` or `module:Name` refers to, and its name. Paths start at `folder`."""
    where, _, name = reference.rpartition(":")
    module = _import(where, folder, role)
    if not hasattr(module, name):
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
        raise SurgeryError(f"{where} has no '{name}'. {suggest(name, own)}")
    return getattr(module, name), name


@contextlib.contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """Turns any exception from the user's code into a SurgeryError that says where it was raised."""
    try:
        yield
    except (Exception, SystemExit) as problem:
        raise SurgeryError(f"{subject} failed: {describe(problem)}. Correct that code.") from problem


def _import(where: str, folder: Path, role: str) -> ModuleType:
    path = folder / os.path.expanduser(where)
    if where.endswith(".py") and not path.is_file():
        others = [other.name for other in path.parent.glob("*.py")]
        fix = suggest(path.name, others) if others else "Check the path."
        raise SurgeryError(f"The {role} file {path} does not exist. {fix}")
    try:
        _add_to_sys_path(path.parent if where.endswith(".py") else folder)
        return _run_file(path) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as problem:
        missing = isinstance(problem, ImportError)
        fix = "Install what is missing, or correct the name." if missing else "Correct that code."
        raise SurgeryError(f"Cannot import {where}: {describe(problem)}. {fix}") from problem


def _run_file(path: Path) -> ModuleType:
    """Imports a file under a unique module name, so that a user's `passes.py` or `onnx.py` shadows nothing."""
    source = path.read_bytes()
    name = f"_surgery_pass_{hashlib.sha256(os.fsencode(path.resolve()) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))  # noqa: S102
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_sys_path(folder: Path) -> None:
    """Appends the folder to sys.path permanently, because the user's code may import its neighbours lazily."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def describe(problem: BaseException) -> str:
    """Describes an exception from a user's code, with the last line of that code that ran."""
    package = Path(__file__).parent
    ours = [str(folder.resolve()) for folder in (package, package / "passes", Path(os.__file__).parent)]
    frames = [
        frame
        for frame in traceback.extract_tb(problem.__traceback__)
        if "site-packages" not in frame.filename
        and not frame.filename.startswith("<")
        and not os.path.realpath(frame.filename).startswith(tuple(folder + os.sep for folder in ours))
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(problem).__name__}: {brief(problem)}{place}"
