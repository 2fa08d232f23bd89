"""The pipeline file's schema."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from surgery.deploy.options import EngineOptions
from surgery.dla.targets import DEFAULT_TARGET, target_named
from surgery.errors import SurgeryError
from surgery.options import Count, Number, Options, PathText, Shape, Texts, Word, key_of, sizes_from
from surgery.storage.declaration import Samples

FORMAT_VERSION = 1
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")


def default_passes(
    precision: str = "fp16", target: str = DEFAULT_TARGET, *, approximate: bool = False, **calibrate: Any
) -> list[Any]:
    """What `convert` runs. `calibrate` are that pass's options, for INT8."""
    rewrites = ["simplify", "fold-batchnorm", *["approximate"] * approximate, "lower-for-dla"]
    if precision != "int8":
        return [*rewrites, {"convert-dtype": {"to": precision}}, "place-layers"]
    # With a calibration cache, TensorRT takes an FP32 model and chooses the types itself.
    rest = "fp16" if target_named(target).strongly_typed else "keep"
    return ["strip-qdq", *rewrites, {"calibrate": calibrate}, {"convert-dtype": {"to": rest}}, "place-layers"]


def _switch(given: Any) -> bool | None:
    """True or false, if that is all that a section says."""
    word = str(given).lower() if isinstance(given, (bool, str)) else ""
    return True if word in _YES else False if word in _NO else None


class Require(Options):
    max_segments: Count | None = None
    max_gpu_nodes: Count | None = None


class Verify(Options):
    enabled: bool = True
    each_pass: bool = False
    tolerance: Annotated[Number, Field(ge=0)] | None = None
    test_data: Samples | None = None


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


class Build(EngineOptions):
    engine: PathText | None = None
    device: Annotated[Literal["dla", "gpu"], Word] | None = None
    host: PathText | None = None
    script_only: bool = False

    @model_validator(mode="after")
    def _one_place(self) -> Build:
        if self.script_only and (key := next((k for k in ("engine", "device", "host") if getattr(self, k)), None)):
            raise ValueError(f"script_only builds nothing, so '{key}' would do nothing. Remove one")
        return self


class Work(Options):
    """What the pass manager needs: everything that does not concern output files."""

    target: str = DEFAULT_TARGET
    shapes: dict[str, Shape] = Field(default_factory=dict)
    data: Samples | None = None
    frozen: Texts = ()
    passes: list[Any] = Field(default_factory=default_passes)
    verify: Verify = Field(default_factory=Verify)
    split: bool = False
    io: Annotated[Literal["keep", "dla"], Word] | None = None  # by default, what the build needs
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
    golden: bool = False
    report: bool = False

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


def parse_preprocessing(flags: Iterable[str]) -> dict[str, str]:
    """Keys of the `data` section from `--preprocess` flags: a preset's name, or `KEY=VALUE`."""
    pairs = (flag.partition("=") for flag in flags)
    return {key_of(key) if equals else "preset": value if equals else key for key, equals, value in pairs}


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
