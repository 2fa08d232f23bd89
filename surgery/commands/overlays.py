"""What to draw over a picture for one prediction of each task."""

from __future__ import annotations

import colorsys
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.classification import Choice, Classification
from surgery.verify.tasks.detection import Detection, Objects
from surgery.verify.tasks.keypoints import Keypoints, visible
from surgery.verify.tasks.recognition import image_size
from surgery.verify.tasks.segmentation import Segmentation
from surgery.verify.tasks.text import Line, TextRecognition

_TOP_CLASSES = 3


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
    mask: Array | None = None  # RGBA, to be stretched over the whole input


def input_picture(inputs: Mapping[str, Array], item: int, *, bgr: bool) -> Array | None:
    """Returns an item of the first input that is an image, with any normalization undone well enough to look at."""
    for array in inputs.values():
        if (size := image_size(array.shape)) is not None:
            image = array[min(item, len(array) - 1)] if array.ndim == 4 else array
            pixels = np.moveaxis(image[:3], 0, -1) if image.shape[1:] == size else image
            finite = np.nan_to_num((pixels[..., ::-1] if bgr else pixels).astype(np.float32), posinf=0, neginf=0)
            shares = (finite - finite.min()) / (np.ptp(finite) or 1)
            return np.broadcast_to(shares * 255, (*pixels.shape[:2], 3)).astype(np.uint8)
    return None


def _colour(category: int) -> tuple[int, ...]:
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb((0.3 + 0.618 * category) % 1, 0.9, 1))


def _coloured(categories: Array) -> Array:
    """Category 0 is left clear."""
    palette = np.array([(*_colour(each), 140 * (each > 0)) for each in range(categories.max(initial=0) + 1)], np.uint8)
    return np.asarray(palette[np.atleast_2d(categories)])


@functools.singledispatch
def overlay_of(task: AnyTask, prediction: Any) -> Overlay:
    raise NotImplementedError(task.name)


@overlay_of.register
def _classes(task: Classification, prediction: Choice) -> Overlay:
    assert prediction.probabilities is not None
    best = np.argsort(-prediction.probabilities)[:_TOP_CLASSES]
    return Overlay(", ".join(f"{task.class_name(each)} ({prediction.probabilities[each]:.0%})" for each in best))


@overlay_of.register
def _text(task: TextRecognition, prediction: Line) -> Overlay:
    return Overlay(task.spelled(prediction))


@overlay_of.register
def _class_map(_: Segmentation, prediction: Array) -> Overlay:
    return Overlay(mask=_coloured(prediction))


@overlay_of.register
def _points(_: Keypoints, prediction: Array) -> Overlay:
    return Overlay(points=visible(prediction).round(1).tolist())


@overlay_of.register
def _objects(task: Detection, prediction: Objects) -> Overlay:
    found, masks = prediction.boxes, []
    shown = np.flatnonzero(found.scores >= task.confident)
    boxes = [
        Box(
            found.corners[index].round(1).tolist(),
            "#{:02x}{:02x}{:02x}".format(*_colour(found.classes[index])),
            f"{task.class_name(found.classes[index])} {found.scores[index]:.2f}",
        )
        for index in shown
    ]
    if prediction.prototypes is not None:
        masks = [task.mask(prediction, int(index)) * (number + 1) for number, index in enumerate(shown)]
    points = [] if prediction.points is None else visible(prediction.points[shown]).round(1).tolist()
    caption = ", ".join(box.title for box in boxes[:_TOP_CLASSES]) + ", ..." * (len(boxes) > _TOP_CLASSES)
    return Overlay(caption or "nothing found", boxes, points, _coloured(np.max(masks, 0)) if masks else None)
