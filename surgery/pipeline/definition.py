"""A validated pipeline. Making one reads no model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import is_file_name, load_target, on_module
from surgery.documents.document import Document
from surgery.errors import SurgeryError
from surgery.options import Location, OptionError, key_of
from surgery.passes.base import Pass
from surgery.pipeline.settings import Build, Settings, default_passes
from surgery.pipeline.steps import resolve


@dataclass(frozen=True)
class Definition:
    settings: Settings
    target: Target
    passes: tuple[Pass, ...]
    folder: Path  # what the paths in the settings are relative to
    file: Path | None = None

    def path(self, text: str) -> str:
        return os.path.join(self.folder, os.path.expanduser(text))


def read_document(path: Path, overrides: Iterable[str]) -> Document:
    document = Document.read(path, "pipeline file", "'surgery init MODEL' prints a pipeline file to start from.")
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        document.assign(assignment, default_passes())
    return document


def validate(given: Any, folder: Path) -> tuple[Settings, Target, tuple[Pass, ...]]:
    """Raises one OptionError with the mistakes in the keys, the target and the passes, to be corrected in one go."""
    if isinstance(given, Mapping):  # PyYAML reads the key `on` as true, and writes it back so
        given = {"on" if key_of(key) == "true" else key: value for key, value in given.items()}
    keys = {key_of(key): value for key, value in given.items()} if isinstance(given, Mapping) else {}
    mistakes: list[tuple[Location, str]] = []
    try:
        settings = Settings.parse(given, "the pipeline")
    except OptionError as problem:
        mistakes += problem.mistakes
    try:
        target = load_target(str(keys.get("target") or DEFAULT_TARGET), folder)
        listed = keys.get("passes") if mistakes else settings.passes
        passes = resolve(listed if isinstance(listed, list) else [], target, folder)
    except OptionError as problem:
        mistakes += problem.mistakes
    except SurgeryError as problem:
        mistakes.append((("target",), str(problem)))
    if mistakes:
        raise OptionError(mistakes)
    for key in ("module", "dla_clock"):
        try:
            target = on_module(target, **{key: getattr(settings, key)})
        except SurgeryError as problem:
            raise OptionError([((key,), str(problem))]) from None
    if settings.goal == "no-gpu" and target.dla is None:
        raise OptionError([(("goal",), f"Target {target.name} has no DLA. Change the goal or the target.")])
    if settings.goal == "no-gpu" and settings.build and (asks := _asks_for_the_gpu(settings.build)):
        raise OptionError([(("build", asks), f"The goal no-gpu builds nothing for the GPU. Remove it, or '{asks}'.")])
    if "target" in settings.model_fields_set and not is_file_name(settings.target):
        settings = settings.model_copy(update={"target": target.name})
    if settings.build is not None and settings.build.device == "dla" and target.dla is None:
        raise OptionError([(("build", "device"), f"Target {target.name} has no DLA. Change the device or the target.")])
    if settings.build is not None:
        # A DLA target's options are for its board too, whichever device an engine is built for here.
        use_dla = target.dla is not None and not (settings.build.profile and settings.build.device == "gpu")
        if conflict := settings.build.conflict(target, use_dla=use_dla):
            raise OptionError([(("build", conflict[0]), conflict[1])])
    return settings, target, tuple(passes)


def _asks_for_the_gpu(build: Build) -> str | None:
    """Returns the key of a `build` section that does."""
    if build.device == "gpu":
        return "device"
    return "gpu_fallback" if "gpu_fallback" in build.model_fields_set and not build.is_strict else None
