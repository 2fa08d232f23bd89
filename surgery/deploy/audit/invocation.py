"""What trtexec was told to build, and the module that it ran on, as far as these change an engine's time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from surgery.deploy.audit.record import Record
from surgery.dla.target import chip_of

_MOST_MIB_OF_AN_NX = 16 * 1024  # the smallest AGX Orin has twice as much


@dataclass(frozen=True)
class Invocation:
    use_dla: bool
    gpu_fallback: bool
    int8: bool
    halves: bool  # the GPU may compute in 16 bits
    strongly_typed: bool
    devices: Mapping[str, str] = field(default_factory=dict)  # by a layer's name, which may have a wildcard
    precisions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, words: Iterable[str], tensorrt: str | None = None) -> Invocation:
        flags = {key: value for key, _, value in (word.partition("=") for word in words)}
        return cls(
            use_dla="--useDLACore" in flags,
            gpu_fallback="--allowGPUFallback" in flags,
            int8=not flags.keys().isdisjoint(("--int8", "--best")),
            halves=not flags.keys().isdisjoint(("--fp16", "--bf16", "--best")),
            strongly_typed="--stronglyTyped" in flags or int((tensorrt or "0").partition(".")[0]) >= 11,
            devices=_by_layer(flags.get("--layerDeviceTypes", "")),
            precisions=_by_layer(flags.get("--layerPrecisions", "")),
        )


def invocation_in(record: Record) -> Invocation | None:
    """Returns None unless the log has the command line of the build. That of a later run does not tell."""
    words = (record.command or "").split()
    builds = any(word.startswith("--onnx") for word in words)
    return Invocation.of(words, record.tensorrt) if builds else None


def _by_layer(listed: str) -> dict[str, str]:
    return {name.strip("'\""): word.lower() for name, _, word in (each.rpartition(":") for each in listed.split(","))}


def layers_told(constraints: Mapping[str, str], word: str, names: Iterable[str]) -> list[str]:
    """Returns the names that `devices` or `precisions` give this word. A layer's own entry outranks a wildcard."""
    wild = [(pattern, its) for pattern, its in constraints.items() if "*" in pattern]

    def word_of(name: str) -> str | None:
        return constraints.get(name) or next((its for pattern, its in wild if fnmatchcase(name, pattern)), None)

    return [name for name in names if word_of(name) == word]


def module_of(device: str | None, memory_mib: int | None = None) -> str | None:
    """Returns the module that a device's name shows. trtexec calls each of them "Orin", and then the memory tells."""
    if chip_of(device or "") != "Orin" or "Nano" in (device or ""):
        return None
    if named := re.search(r"\bAGX\b|\bNX\b", device or ""):
        return "orin-nx" if named[0] == "NX" else "agx-orin"
    return None if memory_mib is None else "orin-nx" if memory_mib <= _MOST_MIB_OF_AN_NX else "agx-orin"
