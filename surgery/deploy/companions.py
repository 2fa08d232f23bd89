"""The names of the files that go with a model."""

from __future__ import annotations

import os
from pathlib import Path

from surgery.quant.cache import CACHE_SUFFIX

COMPANIONS = INPUTS, OUTPUTS, REPORT = ".inputs.json", ".outputs.json", ".report.html"
LEARNED_TARGET = ".target.yaml"
PART_TAG = r"\.[0-9]+\.(dla|gpu|cpu)"  # as a regular expression, what follows the stem in the name of a part


def stem_of(model: Path) -> str:
    """Returns the prefix of the names of a model's companion files."""
    return model.stem if model.suffix.lower() == ".onnx" else model.name


def beside(model: Path, suffix: str) -> Path:
    return model.with_name(stem_of(model) + suffix)


def manifest_path(model: Path) -> Path:
    return beside(model, ".manifest.json")


def script_path(model: Path) -> Path:
    return beside(model, ".build.sh")


def cache_path(model: Path) -> Path:
    return beside(model, CACHE_SUFFIX)


def part_path(model: Path, index: int, device: str) -> Path:
    return beside(model, f".{index}.{device}.onnx")


def relative(path: str, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # on another drive
        return path
