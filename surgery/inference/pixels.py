"""Turns a camera's frames into the packed pixels that a model without GPU fallback takes.

The DLA's INT8 is signed, so a colour byte p is stored as p - 128. A fourth byte is always 127. Zero padding makes that
channel 0 outside the image, so weights on it add an offset that stops at the border, as a subtracted mean does.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .deployment import Tensor
    from .packing import Array, Packed

CENTRE, FOURTH_BYTE = 128, 127
PIXEL_SCALE = 1 / 128  # of the packed tensor in INT8. A power of two, so that FP16 holds every value exactly too
_FLIPPED = np.uint32(FOURTH_BYTE << 24 | CENTRE * 0x010101)
_ROWS = 64  # FP16 pixels are made in strips of this height, which stay in the CPU's cache


def packed_pixels(frames: Array) -> Array:
    """Returns the packed pixels of a batch of frames, in NCHW and as the numbers that the INT8 bytes stand for."""
    numbers = np.empty((len(frames), 4, *frames.shape[1:3]), np.float32)
    colours = numbers[:, :3]
    colours[...] = frames.transpose(0, 3, 1, 2)
    colours -= CENTRE
    colours *= PIXEL_SCALE
    numbers[:, 3] = FOURTH_BYTE * PIXEL_SCALE
    return numbers


def pixels_for(tensor: Tensor, frames: Array) -> Array:
    """Returns the packed pixels as a stage takes them. A strongly typed INT8 model takes the levels themselves."""
    numbers = packed_pixels(frames)
    return numbers / np.float32(PIXEL_SCALE) if tensor.dtype == "int8" and tensor.scale is None else numbers


def write_frames(packed: Packed, frames: Array) -> None:
    """Writes the packed pixels of UINT8 NHWC frames. In dla_hwc4, that never goes through floats."""
    tensor = packed.tensor
    if tensor.format != "dla_hwc4" or tensor.scale not in (None, PIXEL_SCALE):
        packed.write(pixels_for(tensor, frames))
        return
    width = frames.shape[2]
    rows = np.ascontiguousarray(frames).reshape(-1, width, 3)
    stored = packed.stored.reshape(len(rows), -1).view(np.uint32)
    if tensor.dtype == "int8":
        _write_levels(stored[:, :width], rows)
        return
    for start in range(0, len(rows), _ROWS):
        strip = rows[start : start + _ROWS]
        levels = np.empty(strip.shape[:2], np.uint32)
        _write_levels(levels, strip)
        _halves().take(levels.view(np.uint16), out=stored[start : start + _ROWS, : 2 * width], mode="wrap")


def _write_levels(words: Array, rows: Array) -> None:
    """Writes each pixel as one little-endian word. It is read with a byte of the next pixel, which is then replaced."""
    height, width, _ = rows.shape
    words[:, :-1] = np.ndarray((height, width - 1), np.uint32, rows.data, strides=(3 * width, 3))
    words[:, -1] = rows[:, -1] @ np.array([1, 2**8, 2**16], np.uint32)
    words &= np.uint32(0xFFFFFF)
    words ^= _FLIPPED


@functools.lru_cache(maxsize=None)
def _halves() -> Array:
    """Returns the two FP16 numbers of every two INT8 levels."""
    return (np.arange(2**16, dtype=np.uint16).view(np.int8) * PIXEL_SCALE).astype(np.float16).view(np.uint32)
