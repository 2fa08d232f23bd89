"""TensorRT's calibration cache: a header, and for each tensor the bits of its scale."""

from __future__ import annotations

import hashlib
import math
import re
import struct
from collections.abc import Mapping

from surgery.dla.target import Target
from surgery.errors import SurgeryError

CACHE_SUFFIX = ".calib.cache"


def encode_cache(scales: Mapping[str, float], target: Target) -> bytes:
    """Returns the cache file. The DLA accepts only the EntropyCalibration2 header, whatever chose the scales."""
    lines = [f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items()]
    return "".join([f"TRT-{target.cache_version}-EntropyCalibration2\n", *lines]).encode()


def cache_sha256(scales: Mapping[str, float], target: Target) -> str:
    return hashlib.sha256(encode_cache(scales, target)).hexdigest()


def decode_cache(content: bytes, name: str = "The calibration cache", *, foreign: bool = False) -> dict[str, float]:
    """Returns the scales by tensor name. Rejects a file from which a scale could be misread or lost.

    A `foreign` cache is TensorRT's own, which also lists tensors that were 0 or not finite. Those are left out.
    """

    def error(why: str) -> SurgeryError:
        fix = (
            "Give the file as TensorRT wrote it"
            if foreign
            else "Copy it along with the model, or convert the model again"
        )
        return SurgeryError(f"{name} {why}. {fix}.")

    try:
        header, *lines = (line.rstrip() for line in re.split(r"\r?\n", content.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise error("is not UTF-8 text") from None
    if not re.fullmatch(r"TRT-[0-9]+-\w+", header):
        raise error("does not start with a calibration cache header")
    scales: dict[str, float] = {}
    for number, line in enumerate(lines, start=2):
        if found := re.fullmatch(r"(.+): ([0-9a-fA-F]{8}|0)", line):
            (scale,) = struct.unpack(">f", bytes.fromhex(found[2].zfill(8)))
            if not 0 < scale < math.inf:
                if not foreign:
                    raise error(f"has the scale {scale} on line {number}")
            elif scales.setdefault(found[1], scale) != scale:
                raise error(f"gives '{found[1]}' a second scale on line {number}")
        elif line:
            raise error(f"is damaged or cut short on line {number}")
    return scales
