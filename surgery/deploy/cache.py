"""TensorRT's calibration cache: a header, and for each tensor the bits of its scale."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Mapping

from surgery.dla.targets import Target

CACHE_SUFFIX = ".calib.cache"


def encode_cache(scales: Mapping[str, float], target: Target) -> bytes:
    """The DLA takes only this calibrator's header, whichever method chose the scales."""
    lines = [f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items()]
    return "".join([f"TRT-{target.cache_version}-EntropyCalibration2\n", *lines]).encode()


def cache_sha256(scales: Mapping[str, float], target: Target) -> str:
    return hashlib.sha256(encode_cache(scales, target)).hexdigest()


def decode_cache(content: bytes) -> dict[str, float]:
    """Of a cache that `encode_cache` wrote."""
    entries = (line.rpartition(": ") for line in content.decode().split("\n")[1:-1])
    return {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, _, bits in entries}
