"""The options that a user can set for an engine. Importing this does not import onnx."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, field_validator

from surgery.data.profile import Range
from surgery.dla.target import Release, Target
from surgery.errors import suggest
from surgery.options import Count, Options, PathText, type_word

MIB = 2**20
_UNITS = {"b": 1, "k": 2**10, "m": MIB, "g": 2**30}
_LEAST_POOL = 4096


@dataclass(frozen=True)
class Format:
    types: tuple[str, ...]  # that it can hold, the usual one first
    on_dla: bool = False  # the DLA reads and writes it with no reformat
    on_gpu: bool = True
    in_trtexec: Release = (0, 0)  # the first release whose trtexec supports it


FORMATS = {
    "linear": Format(("fp32", "fp16", "int8")),
    "chw16": Format(("fp16",), on_dla=True),
    "chw32": Format(("int8",), on_dla=True),
    "dla_linear": Format(("fp16", "int8"), on_dla=True, on_gpu=False),
    "dla_hwc4": Format(("fp16", "int8"), on_dla=True, on_gpu=False),
    "chw2": Format(("fp16",)),
    "chw4": Format(("fp16", "int8")),
    "hwc": Format(("fp32",)),
    "hwc8": Format(("fp16",)),
    "hwc16": Format(("fp16",), in_trtexec=(10, 10)),
}


def _format_from(given: Any) -> str:
    """Returns the format as `TYPE:FORMAT`. A linear tensor keeps its own type unless one is given."""
    kind, _, word = str(given).strip().lower().replace("-", "_").rpartition(":")
    kind, word = type_word(kind), {"chw": "linear", "hwc4": "dla_hwc4"}.get(word, word)
    if word not in FORMATS:
        raise ValueError(f"{given!r} is not a format. {suggest(word, FORMATS)}")
    types = FORMATS[word].types
    if kind and kind not in types:
        raise ValueError(f"{word} holds {' or '.join(types)}, not {kind}. Write it like {types[0]}:{word}")
    return word if word == "linear" and not kind else f"{kind or types[0]}:{word}"


def _bytes_from(given: Any) -> int:
    """Returns a size in bytes. A bare number means MiB, as it does in trtexec."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,20})?)\s*(b|[kmg](?:i?b)?)?", str(given).strip().lower())
    if found is None:
        raise ValueError(f"{given!r} is not a size. Write it like 512KiB, 64MiB or 1GiB")
    return int(float(found[1]) * _UNITS[(found[2] or "m")[0]])


Size = Annotated[
    int,
    BeforeValidator(_bytes_from),
    PlainSerializer(lambda size: f"{size}B"),
    WithJsonSchema({"type": ["number", "string"]}),
]


class Memory(Options):
    dla_sram: Size | None = None
    """The managed SRAM per loadable: a power of two, at least 4KiB. A bare number is MiB. Default: TensorRT's."""
    dla_local_dram: Size | None = None
    """The local DRAM per loadable, written like `dla_sram`."""
    dla_global_dram: Size | None = None
    """The global DRAM per loadable, written like `dla_sram`."""
    workspace: Size | None = None
    """The GPU workspace, which may have any size."""

    @field_validator("dla_sram", "dla_local_dram", "dla_global_dram")
    @classmethod
    def _compiles(cls, size: int) -> int:
        if size < _LEAST_POOL or size & (size - 1):
            near = max(1 << max(size.bit_length() - 1, 0), _LEAST_POOL) >> 10
            raise ValueError(f"a DLA pool is a power of two, of 4KiB or more. Give one, such as {near}KiB")
        return size

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that are set, in bytes."""
        return {pool: size for pool, size in self if size is not None}


class EngineOptions(Options):
    """The keys of a `build` section that describe the engine, wherever and however it is built."""

    dla_core: Count = 0
    """The DLA core to build for."""
    gpu_fallback: bool = True
    """If false, nothing may run on the GPU, not even a reformat."""
    standalone: bool = False
    """Build a loadable for cuDLA, which also rules out GPU fallback."""
    input_format: Any = None
    """`TYPE:FORMAT` for all the inputs, or a mapping by name. By default, linear in the model's type."""
    output_format: Any = None
    """The format of the outputs, written like `input_format`."""
    memory: Memory = Field(default_factory=Memory)
    """Limits for TensorRT's memory pools."""
    sparsity: bool = False
    """Use sparse kernels for weights that are already 2:4 sparse. No weight is changed. Not available on Xavier."""
    timing_cache: PathText | None = None
    """A timing cache to reuse and update. The build script uses a file of that name beside the model."""
    profile: dict[str, Range] = Field(default_factory=dict)
    """For GPU builds, the shape range of each dynamic input: `{min: 1x3x64x64, opt: 4x3x64x64, max: 8x3x64x64}`."""

    @field_validator("input_format", "output_format")
    @classmethod
    def _formats(cls, given: Any) -> str | dict[str, str]:
        if isinstance(given, Mapping):
            return {str(name): _format_from(each) for name, each in given.items()}
        return _format_from(given)

    @property
    def is_strict(self) -> bool:
        """Whether the user has ruled the GPU out."""
        return self.standalone or not self.gpu_fallback

    def stored(self) -> dict[str, Any]:
        """Returns the engine options that differ from the defaults, in a form that can be parsed again."""
        return self.model_dump(mode="json", include=set(EngineOptions.model_fields), exclude_defaults=True)

    def for_the_gpu(self) -> EngineOptions:
        """Returns only the options that also apply to a GPU engine."""
        kept = {key: value for key, value in self if key in ("sparsity", "timing_cache", "profile")}
        return EngineOptions.model_construct(**kept, memory=Memory.model_construct(workspace=self.memory.workspace))

    def conflict(self, target: Target, *, use_dla: bool) -> tuple[str, str] | None:
        """Returns a key that this build cannot honour, and a message with the cause and the fix."""
        if use_dla and self.profile:
            return "profile", "The DLA needs static shapes. Pin them instead, or build for the GPU."
        if use_dla and self.sparsity and target.dla is not None and not target.dla.sparsity:
            return "sparsity", f"The DLA of target {target.name} has no sparsity. Leave it out."
        pools = self.memory.sizes.keys() - {"workspace"}
        for key, given in (("standalone", self.standalone), ("gpu_fallback", not self.gpu_fallback), ("memory", pools)):
            if given and not use_dla:
                return key, f"'{key}' applies only to the DLA, and this is a GPU build. Leave it out."
        return None
