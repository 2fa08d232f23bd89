"""Reads the --fps flags of `estimate`. Importing this does not import onnx."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from surgery.errors import SurgeryError, listing, suggest

_LOWEST, _HIGHEST = 1e-3, 1e6


def wanted_rates(flags: Iterable[str], paths: Sequence[str]) -> list[float | None]:
    """Returns each model's wanted rate. A file that is listed several times takes one rate, or one for each time."""
    for_all, given = set[float](), dict[str, list[float]]()
    for flag in flags:
        name, has_name, number = flag.rpartition("=")
        rate = _rate(number, flag)
        if has_name:
            given.setdefault(_file_named(name, flag, paths), []).append(rate)
        else:
            for_all.add(rate)
    if len(for_all) > 1:
        raise SurgeryError("--fps gives several rates for all models. Keep one, or name a model, as in --fps NAME=30.")
    wanted: list[float | None] = [next(iter(for_all), None)] * len(paths)
    for file, rates in given.items():
        copies = [index for index, path in enumerate(paths) if os.path.realpath(path) == file]
        if len(set(rates)) > 1 and len(rates) != len(copies):
            cure = "Give one rate, or one for each time that it is listed" if copies[1:] else "Keep one"
            raise SurgeryError(f"--fps gives {paths[copies[0]]} {len(rates)} rates. {cure}.")
        for turn, index in enumerate(copies):
            wanted[index] = rates[turn % len(rates)]
    return wanted


def _rate(text: str, flag: str) -> float:
    rate = math.nan
    with contextlib.suppress(ValueError):
        rate = float(text.strip().lower().removesuffix("fps").removesuffix("hz"))
    if not _LOWEST <= rate <= _HIGHEST:
        raise SurgeryError(
            f"--fps {flag} does not give a frame rate from {_LOWEST:g} to {_HIGHEST:,.0f}. "
            "Write it like --fps 30 for all models, or --fps NAME=30 for one."
        )
    return rate


def _file_named(name: str, flag: str, paths: Sequence[str]) -> str:
    """A path as it was typed comes before a file's name, and that before its stem."""
    for form in (os.path.normpath, os.path.basename, lambda path: PurePath(path).stem):
        found = {os.path.realpath(path): path for path in paths if name and form(path) == os.path.normpath(name)}
        if len(found) > 1:
            raise SurgeryError(f"--fps {flag} could mean any of {listing(found.values())}. Give the whole path.")
        if found:
            return next(iter(found))
    raise SurgeryError(f"--fps {flag} names none of the models. {suggest(name, (PurePath(p).stem for p in paths))}")
