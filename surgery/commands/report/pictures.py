"""Draws what FP32 and INT8 make of one image, to be shown side by side."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from surgery.commands.overlays import Overlay, input_picture, overlay_of
from surgery.graph.constants import Array
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.scoring import Example

_LONGEST = 480  # pixels of a stored picture's side


@dataclass(frozen=True)
class Pair:
    title: str
    picture: str | None  # as a data URL, or None if the input is no image
    size: tuple[int, int]
    sides: dict[str, Overlay]

    def mask(self, side: Overlay) -> str | None:
        """Returns a side's mask as a data URL."""
        return None if side.mask is None else _url(side.mask, "PNG")


def pair_of(task: AnyTask, example: Example, *, bgr: bool) -> Pair:
    title = example.file or f"sample {example.sample}"
    sides = {"FP32": overlay_of(task, example.fp32), "INT8": overlay_of(task, example.int8)}
    if (pixels := input_picture(example.inputs, example.item, bgr=bgr)) is None:
        return Pair(title, None, (0, 0), sides)
    return Pair(title, _url(pixels, "JPEG"), (pixels.shape[0], pixels.shape[1]), sides)


def _url(pixels: Array, kind: str) -> str:
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    image.thumbnail((_LONGEST, _LONGEST))
    image.save(file, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
