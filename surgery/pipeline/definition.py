"""A validated pipeline. Making one reads no model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surgery.dla.targets import DEFAULT_TARGET, Target, target_named
from surgery.documents.document import Document
from surgery.errors import SurgeryError
from surgery.options import OptionError, key_of
from surgery.passes.base import Pass
from surgery.pipeline.settings import Settings, default_passes
from surgery.pipeline.steps import resolve


@dataclass(frozen=True)
class Definition:
    settings: Settings
    passes: tuple[Pass, ...]
    folder: Path  # what the paths in the settings are relative to
    file: Path | None = None

    @property
    def target(self) -> Target:
        return target_named(self.settings.target)

    def path(self, text: str) -> str:
        return os.path.join(self.folder, os.path.expanduser(text))


def read_document(path: Path, overrides: Iterable[str]) -> Document:
    document = Document.read(path)
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        document.assign(assignment, default_passes())
    return document


def validate(given: Any, folder: Path) -> tuple[Settings, tuple[Pass, ...]]:
    try:
        settings = Settings.parse(given, "the pipeline")
    except OptionError as problem:
        raise OptionError(problem.mistakes + _mistakes_in_passes(given, folder).mistakes) from None
    target = target_named(settings.target)
    if settings.build is not None and settings.build.device == "dla" and target.dla is None:
        raise OptionError([(("build", "device"), f"Target {target.name} has no DLA. Change the device or the target.")])
    if settings.build is not None:
        # A DLA target's options are for its board too, whichever device an engine is built for here.
        use_dla = target.dla is not None and not (settings.build.profile and settings.build.device == "gpu")
        if conflict := settings.build.conflict(target, use_dla=use_dla):
            raise OptionError([(("build", conflict[0]), conflict[1])])
    return settings, tuple(resolve(settings.passes, target, folder))


def _mistakes_in_passes(given: Any, folder: Path) -> OptionError:
    """So that a file with mistakes elsewhere too is corrected in one go."""
    keys = {key_of(key): value for key, value in given.items()} if isinstance(given, Mapping) else {}
    try:
        if isinstance(keys.get("passes"), list):
            resolve(keys["passes"], target_named(str(keys.get("target") or DEFAULT_TARGET)), folder)
    except OptionError as problem:
        return problem
    except SurgeryError:  # the target is one of the other mistakes
        pass
    return OptionError([])
