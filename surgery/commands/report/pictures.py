"""Draws what FP32 and INT8 make of one image, to be shown side by side."""

from __future__ import annotations

import base64
import colorsys
import functools
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from surgery.graph.constants import Array
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.classification import Choice, Classification
from surgery.verify.tasks.detection import Detection, Objects
from surgery.verify.tasks.keypoints import Keypoints, visible
from surgery.verify.tasks.recognition import image_size
from surgery.verify.tasks.scoring import Example
from surgery.verify.tasks.segmentation import Segmentation
from surgery.verify.tasks.text import Line, TextRecognition

_LONGEST = 480  # pixels of a stored picture's side
_MOST_BOXES, _TOP_CLASSES = 30, 3


@dataclass(frozen=True)
class Box:
    corners: list[float]
    colour: str
    title: str


@dataclass(frozen=True)
class Overlay:
    """Its coordinates are the input's pixels."""

    caption: str = ""
    boxes: list[Box] = field(default_factory=list)
    points: list[list[float]] = field(default_factory=list)
    mask: str | None = None  # as a data URL


@dataclass(frozen=True)
class Pair:
    title: str
    picture: str | None  # as a data URL, or None if the input is no image
    size: tuple[int, int]
    sides: dict[str, Overlay]


def pair_of(task: AnyTask, example: Example, *, bgr: bool) -> Pair:
    title = example.file or f"sample {example.sample}"
    sides = {"FP32": _overlay(task, example.fp32), "INT8": _overlay(task, example.int8)}
    for array in example.inputs.values():
        if (size := image_size(array.shape)) is not None:
            image = array[min(example.item, len(array) - 1)] if array.ndim == 4 else array
            pixels = np.moveaxis(image[:3], 0, -1) if image.shape[1:] == size else image
            return Pair(title, _url(_stretched(pixels[..., ::-1] if bgr else pixels), "JPEG"), size, sides)
    return Pair(title, None, (0, 0), sides)


def _stretched(pixels: Array) -> Array:
    """Undoes any normalization well enough to look at."""
    finite = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    shares = (finite - finite.min()) / (np.ptp(finite) or 1)
    return np.broadcast_to(shares * 255, (*pixels.shape[:2], 3)).astype(np.uint8)


def _url(pixels: Array, kind: str) -> str:
    image, file = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    image.thumbnail((_LONGEST, _LONGEST))
    image.save(file, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def _colour(category: int) -> tuple[int, ...]:
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb((0.3 + 0.618 * category) % 1, 0.9, 1))


def _mask_url(categories: Array) -> str:
    """Category 0 is left clear."""
    palette = np.array([(*_colour(each), 140 * (each > 0)) for each in range(categories.max(initial=0) + 1)], np.uint8)
    return _url(palette[np.atleast_2d(categories)], "PNG")


@functools.singledispatch
def _overlay(task: AnyTask, prediction: Any) -> Overlay:
    raise NotImplementedError(task.name)


@_overlay.register
def _classes(task: Classification, prediction: Choice) -> Overlay:
    assert prediction.probabilities is not None
    best = np.argsort(-prediction.probabilities)[:_TOP_CLASSES]
    return Overlay(", ".join(f"{task.class_name(each)} ({prediction.probabilities[each]:.0%})" for each in best))


@_overlay.register
def _text(task: TextRecognition, prediction: Line) -> Overlay:
    return Overlay(task.spelled(prediction))


@_overlay.register
def _class_map(_: Segmentation, prediction: Array) -> Overlay:
    return Overlay(mask=_mask_url(prediction))


@_overlay.register
def _points(_: Keypoints, prediction: Array) -> Overlay:
    return Overlay(points=visible(prediction).round(1).tolist())


@_overlay.register
def _objects(task: Detection, prediction: Objects) -> Overlay:
    found, masks = prediction.boxes, []
    shown = np.flatnonzero(found.scores >= task.confident)[:_MOST_BOXES]
    boxes = [
        Box(
            found.corners[index].round(1).tolist(),
            "#{:02x}{:02x}{:02x}".format(*_colour(found.classes[index])),
            f"{task.class_name(found.classes[index])} {found.scores[index]:.2f}",
        )
        for index in shown
    ]
    if prediction.prototypes is not None:
        masks = [task.mask(prediction, index) * (number + 1) for number, index in enumerate(shown)]
    points = [] if prediction.points is None else visible(prediction.points[shown]).round(1).tolist()
    caption = ", ".join(box.title for box in boxes[:_TOP_CLASSES]) + ", ..." * (len(boxes) > _TOP_CLASSES)
    return Overlay(caption or "nothing found", boxes, points, _mask_url(np.max(masks, 0)) if masks else None)
