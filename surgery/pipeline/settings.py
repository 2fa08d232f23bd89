"""The pipeline file's schema."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from surgery.data.declaration import Camera, Data, Samples
from surgery.deploy.options import EngineOptions
from surgery.dla.objective import GoalName
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import load_target
from surgery.errors import SurgeryError
from surgery.options import Count, Number, Options, PathText, Shape, Texts, Word, key_of, sizes_from

FORMAT_VERSION = 1
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")


def default_passes(
    precision: str = "fp16", target: str = DEFAULT_TARGET, *, approximate: bool = False, **calibrate: Any
) -> list[Any]:
    """Returns the passes that `convert` runs. `calibrate` holds that pass's options, for INT8."""
    rewrites = ["simplify", "fold-batchnorm", *["approximate"] * approximate, "lower-for-dla"]
    if precision != "int8":
        return [*rewrites, {"convert-dtype": {"to": precision}}, "place-layers"]
    # With a calibration cache, TensorRT takes an FP32 model and chooses the types itself.
    rest = "fp16" if load_target(target).strongly_typed else "keep"
    return ["strip-qdq", *rewrites, {"calibrate": calibrate}, {"convert-dtype": {"to": rest}}, "place-layers"]


def _switch(given: Any) -> bool | None:
    """Returns the boolean that was given in place of a section, or None for anything else."""
    word = str(given).lower() if isinstance(given, (bool, str)) else ""
    return True if word in _YES else False if word in _NO else None


def _in(unit: str) -> BeforeValidator:
    """Lets a number be followed by its unit."""
    return BeforeValidator(lambda given: given.strip().lower().removesuffix(unit) if isinstance(given, str) else given)


def _numbers(given: Any) -> Any:
    """Returns a number or nested lists of numbers. Text may hold several, as `480,640` or `[[480, 640]]`."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str):
        text = re.sub(r"(?<=[\d\]])(\s*[x\u00d7]\s*|\s+)(?=[-+.\d\[])", ",", given.strip().lower())
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            given = ast.literal_eval(text.replace("true", "True").replace("false", "False"))
    if isinstance(given, (list, tuple)) and given:
        items = [_numbers(each) for each in given]
        if len({re.sub(r"[^\[\],]", "", str(each)) for each in items}) > 1:
            raise ValueError("its rows differ in length. Give each the same number of values")
        return items
    if not isinstance(given, (int, float)):
        raise ValueError(f"{given!r} is not a number or a list of numbers. Write it like 0.25 or [480, 640]")
    return given


Constant = Annotated[Any, BeforeValidator(_numbers), WithJsonSchema({"type": ["number", "boolean", "string", "array"]})]


class Require(Options):
    max_segments: Count | None = None
    """The run fails if more DLA subgraphs than this are predicted on the longest path, or none at all."""
    max_gpu_nodes: Count | None = None
    """The run fails if more nodes than this are predicted not to run on the DLA."""


class Verify(Options):
    enabled: bool = True
    """Compare the result with the original. `verify: false` is short for turning this off."""
    each_pass: bool = False
    """Compare after every pass, so that a mismatch stops the run sooner."""
    tolerance: Annotated[Number, Field(ge=0)] | None = None
    """Overrides the tolerance that is derived from the model's data types."""
    test_data: Samples | None = None
    """Samples on which to evaluate INT8, written like `data`. By default, a share of `data`."""


class Save(Options):
    external_data: bool | None = None
    """Whether the weights go to an external data file. By default, or with `auto`, only above 2 GiB."""
    external_data_name: PathText | None = None
    """The external data file's path from the output's folder. By default it is named after its content's hash."""

    @field_validator("external_data", mode="before")
    @classmethod
    def _auto(cls, given: Any) -> bool | None:
        if _switch(given) is None and str(given).lower() != "auto":
            raise ValueError(f"it cannot be {given!r}. Choose from: auto, true, false")
        return _switch(given)

    @model_validator(mode="after")
    def _name_is_used(self) -> Save:
        if self.external_data is False and self.external_data_name is not None:
            raise ValueError("external_data is false, so external_data_name has no effect. Remove one")
        return self


class Build(EngineOptions):
    engine: PathText | None = None
    """Where the engine goes. By default, beside the output."""
    device: Annotated[Literal["dla", "gpu"], Word] | None = None
    """The device to build for. By default the DLA, if the target has one."""
    host: PathText | None = None
    """A board to build on, through ssh. By default, this machine."""
    script_only: bool = False
    """Build no engine, and only record this section's options in the build script and the manifest."""

    @model_validator(mode="after")
    def _one_place(self) -> Build:
        if self.script_only and (key := next((k for k in ("engine", "device", "host") if getattr(self, k)), None)):
            raise ValueError(f"script_only builds nothing, so '{key}' has no effect. Remove one")
        return self


class On(Options):
    host: PathText
    """The board: what `ssh` takes, or `local` for this machine."""
    max_builds: Annotated[Count, Field(ge=1)] = 30
    """The run stops before it would need more builds than this. Another run goes on from there."""
    max_minutes: Annotated[Number, Field(gt=0)] = 240
    """The same for its time."""

    @model_validator(mode="before")
    @classmethod
    def _only_the_host(cls, given: Any) -> Any:
        return {"host": given} if isinstance(given, str) else given


class Work(Options):
    """What the pass manager needs: everything that does not concern output files."""

    target: PathText = DEFAULT_TARGET
    """The platform: the name of a packaged target, or a target file."""
    module: Annotated[str, Word] | None = None
    """The Jetson module whose speed is estimated: agx-orin or orin-nx. By default, the target's."""
    dla_clock: Annotated[Number, _in("mhz")] | None = None
    """The DLA's clock in MHz, which depends on the power mode. By default, the module's."""
    goal: Annotated[GoalName, Word] = "auto"
    """`auto` seeks the least latency plus a price on GPU time. `fastest` ignores GPU time. `no-gpu` uses the CPU."""
    max_latency: Annotated[Number, Field(gt=0), _in("ms")] | None = None
    """In milliseconds. `auto` seeks the least GPU time within this estimate, and the run fails if it is exceeded."""
    shapes: dict[str, Shape] = Field(default_factory=dict)
    """Shapes by input name. The DLA needs a static shape for every input."""
    data: Samples | None = None
    """Samples for verification, FP16 ranges and INT8 scales: a path, or a section. By default, seeded noise."""
    camera: Camera | None = None
    """`rgb` or `bgr`, or a section. Each image input then takes UINT8 NHWC frames, with the preprocessing folded in."""
    constants: dict[str, Constant] = Field(default_factory=dict)
    """Values by input name, each a number or a list. These inputs become constants, and what depends on them folds."""
    uint8_outputs: Texts = ()
    """The outputs to give as UINT8, such as a class map or a mask. Each must be proven to hold only bytes."""
    frozen: Texts = ()
    """Patterns for the weights that no pass may change."""
    passes: list[Any] = Field(default_factory=default_passes)
    """Each entry is a name or `name: {options}`; your own pass is `FILE.py:NAME`. By default, what `convert` runs."""
    verify: Verify = Field(default_factory=Verify)
    """How the result is verified: a section, or `false`."""
    split: bool = False
    """Also write each DLA subgraph, and the parts between them, as separate models. `no-gpu` always does."""
    io: Annotated[Literal["keep", "dla"], Word] | None = None
    """`dla` makes the inputs and outputs FP16 and rank 4. It is the default only for a build without GPU fallback."""
    require: Require = Field(default_factory=Require)
    """Limits on the predicted placement. On a target with no DLA, they are skipped with a notice."""
    dump_passes: PathText | None = None
    """A folder in which to save the model after each pass, for debugging. No earlier file there is replaced."""

    @model_validator(mode="after")
    def _one_preprocessing(self) -> Work:
        sections = (each for each in (self.camera, self.data) if isinstance(each, (Camera, Data)) and each.image_keys)
        if len({each.preprocessing.model_dump_json() for each in sections}) > 1:
            raise ValueError("'camera' and 'data' declare different preprocessing. Keep it in one of them")
        return self

    @property
    def splits(self) -> bool:
        """Whether the model is split between devices, on request or for the goal."""
        return self.split or self.goal == "no-gpu"

    def has_parts(self, *, gpu_fallback: bool) -> bool:
        """Without GPU fallback, a camera's model has a part too, which leaves the packing to the application."""
        return self.splits or (self.camera is not None and not gpu_fallback)

    @property
    def camera_with_preprocessing(self) -> Camera | None:
        if self.camera is not None and not self.camera.image_keys and isinstance(self.data, Data):
            return self.camera.preprocessed_as(self.data)
        return self.camera

    @field_validator("verify", mode="before")
    @classmethod
    def _verify_switch(cls, given: Any) -> Any:
        return given if _switch(given) is None else {"enabled": _switch(given)}


class Settings(Work):
    version: Count = FORMAT_VERSION
    """The version of this file's format."""
    input: PathText
    """The model to read. Paths are relative to this file."""
    output: PathText
    """The model to write. It may be the input only if the result is exact and verified."""
    save: Save = Field(default_factory=Save)
    """How the weights are stored."""
    build: Build | None = None
    """How the engine is built: a section, or `true` for the defaults. Without it, no engine is built."""
    on: On | None = None
    """A board to build on, or a section. The model is converted again until the board builds it as planned."""
    golden: bool = False
    """Also write reference inputs and outputs, for checking the engine on the board."""
    report: bool = False
    """Also write an HTML report of the conversion."""

    @property
    def in_parts(self) -> bool:
        """Whether the parts are built, and not the whole model."""
        return self.build_options.is_strict and self.has_parts(gpu_fallback=False)

    @property
    def build_options(self) -> Build:
        """The `build` section with what the goal implies. Without that section, only the script is written."""
        build = self.build or Build(script_only=True)
        if self.on is not None:
            build = build.model_copy(update={"host": self.on.host, "script_only": False})
        if self.goal != "no-gpu":
            return build
        is_chosen = "standalone" in build.model_fields_set and not build.standalone
        return build.model_copy(update={"gpu_fallback": False} if is_chosen else {"standalone": True})

    @model_validator(mode="after")
    def _one_board(self) -> Settings:
        if self.on is not None and self.build is not None:
            if self.build.host not in (None, self.on.host):
                raise ValueError("'on' and 'build.host' name two boards. Keep only 'on'")
            if self.build.device == "gpu":
                raise ValueError("'on' builds for the target's own device. Remove 'build.device', or use 'target: gpu'")
        return self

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
    """Returns keys of the `data` section from `--preprocess` flags, each a preset's name, or `KEY=VALUE`."""
    pairs = (flag.partition("=") for flag in flags)
    return {key_of(key) if equals else "preset": value if equals else key for key, equals, value in pairs}


def parse_shapes(flags: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes in `--shape` flags: `NAME=1x3x8x8`, or trtexec's `NAME:1x3x8x8,OTHER:1x4`."""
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
