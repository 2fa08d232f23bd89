"""The names of the files that go with a model."""

from __future__ import annotations

import json
import os
from pathlib import Path

from surgery.deploy.cache import CACHE_SUFFIX
from surgery.storage.leftovers import Written

FORMAT_VERSION = 1  # of the manifest
COMPANIONS = INPUTS, OUTPUTS, REPORT = ".inputs.json", ".outputs.json", ".report.html"
PART_TAG = r"\.[0-9]+\.(dla|gpu)"  # as a regular expression, what follows the stem in the name of a part


def stem_of(model: Path) -> str:
    """What the names of a model's companions begin with."""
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


def earlier_parts(model: Path) -> list[Written]:
    """The parts and companions that the manifest beside a model lists."""
    try:
        manifest = json.loads(manifest_path(model).read_bytes())
        hashes = {cache_path(model): manifest["build"].get("cache_sha256")} | {
            part_path(model, index, part["device"]): part["sha256"]
            for index, part in enumerate(manifest.get("parts", ()))
            if part["device"] in ("dla", "gpu")
        }
        hashes |= {beside(model, suffix): manifest.get("companions", {}).get(suffix) for suffix in COMPANIONS}
        return [(path, sha256) for path, sha256 in hashes.items() if isinstance(sha256, str)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def originals_of(model: Path) -> dict[Path, str]:
    """The files that the manifest beside a model says it was converted from, each with the SHA-256 that it had."""
    try:
        source = json.loads(manifest_path(model).read_bytes())["source"]
        path = Path(os.path.normpath(model.parent / source["path"]))
        return {path: source["sha256"]} | {path.parent / name: own for name, own in source["external_data"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def relative(path: str, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # on another drive
        return path
