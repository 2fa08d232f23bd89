"""The pipeline file's schema."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from surgery.dla.targets import DEFAULT_TARGET, target_named
from surgery.errors import SurgeryError
from surgery.options import Options, Shape, Word, sizes_from

FORMAT_VERSION = 1
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")


def default_passes(precision: str = "fp16") -> list[Any]:
    """What `convert` runs."""
    return ["simplify", "fold-batchnorm", "lower-for-dla", {"convert-dtype": {"to": precision}}, "place-layers"]


def _path(given: Any) -> Any:
    text = os.fsdecode(given) if isinstance(given, os.PathLike) else given
    if isinstance(text, str) and (not text.strip() or "\0" in text):
        raise ValueError(f"{text!r} is not a path. Name a file")
    return text


def _not_a_switch(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"{str(given).lower()} is not a number. Give one")
    return given


def _switch(given: Any) -> bool | None:
    """True or false, if that is all that a section says."""
    word = str(given).lower() if isinstance(given, (bool, str)) else ""
    return True if word in _YES else False if word in _NO else None


PathText = Annotated[str, BeforeValidator(_path)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]


class Require(Options):
    max_segments: Count | None = None
    max_gpu_nodes: Count | None = None


class Verify(Options):
    enabled: bool = True
    each_pass: bool = False
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)] | None = None


class Save(Options):
    external_data: bool | None = None
    external_data_name: PathText | None = None

    @field_validator("external_data", mode="before")
    @classmethod
    def _auto(cls, given: Any) -> bool | None:
        if _switch(given) is None and str(given).lower() != "auto":
            raise ValueError(f"it cannot be {given!r}. Choose from: auto, true, false")
        return _switch(given)

    @model_validator(mode="after")
    def _name_is_used(self) -> Save:
        if self.external_data is False and self.external_data_name is not None:
            raise ValueError("external_data is false, so external_data_name would name nothing. Remove one")
        return self


class Build(Options):
    engine: PathText | None = None
    device: Annotated[Literal["dla", "gpu"], Word] | None = None
    dla_core: Count = 0


class Work(Options):
    """What the pass manager needs: everything that does not concern output files."""

    target: str = DEFAULT_TARGET
    shapes: dict[str, Shape] = Field(default_factory=dict)
    data: PathText | None = None
    passes: list[Any] = Field(default_factory=default_passes)
    verify: Verify = Field(default_factory=Verify)
    split: bool = False
    require: Require = Field(default_factory=Require)

    @field_validator("target")
    @classmethod
    def _known_target(cls, name: str) -> str:
        try:
            return target_named(name).name
        except SurgeryError as problem:
            raise ValueError(str(problem).replace("Unknown target", "there is no target")) from None

    @field_validator("verify", mode="before")
    @classmethod
    def _verify_switch(cls, given: Any) -> Any:
        return given if _switch(given) is None else {"enabled": _switch(given)}


class Settings(Work):
    version: Count = FORMAT_VERSION
    input: PathText
    output: PathText
    save: Save = Field(default_factory=Save)
    build: Build | None = None

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this release reads version {FORMAT_VERSION}, not {version}. Correct it, or upgrade")
        return version

    @field_validator("build", mode="before")
    @classmethod
    def _build_switch(cls, given: Any) -> Any:
        return given if _switch(given) is None else {} if _switch(given) else None


def parse_shapes(flags: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Shapes from `--shape` flags: `NAME=1x3x8x8`, or trtexec's `NAME:1x3x8x8,OTHER:1x4`."""
    shapes: dict[str, tuple[int, ...]] = {}
    for item in (item for flag in flags for item in re.split(r"(?<=[0-9\]]),(?=[^,]*[=:])", flag)):
        found = re.fullmatch(r"\s*'?(.+?)'?\s*[=:]([^=:]+)", item)
        if found is None:
            raise SurgeryError(f"--shape {item} is not NAME=SIZES. Write it like --shape images=1x3x640x640.")
        try:
            sizes = sizes_from(found[2])
        except ValueError as problem:
            raise SurgeryError(f"--shape {item}: {problem}.") from None
        if shapes.setdefault(found[1], sizes) != sizes:
            raise SurgeryError(f"--shape gives '{found[1]}' two shapes. Keep one.")
    return shapes
