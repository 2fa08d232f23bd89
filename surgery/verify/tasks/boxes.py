"""Detected boxes: their overlap, their suppression, and their average precision as COCO defines it."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure
from surgery.verify.tasks.uncertainty import in_percent, jackknife, wilson

_SUPPRESSED_FROM = 0.45  # the IoU with a better box of the same class
_MOST_CANDIDATES, _MOST_BOXES = 1000, 100
_APART = 2.0**16  # pixels. Boxes that are moved by a multiple of this for each class never overlap another class's


@dataclass(frozen=True)
class Boxes:
    corners: Array
    scores: Array
    classes: Array
    crowds: Array | None = None  # among labels, the regions in which COCO ignores what is found

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, kept: Array) -> Boxes:
        return Boxes(self.corners[kept], self.scores[kept], self.classes[kept])

    def overlaps(self, others: Boxes) -> Array:
        """Returns the IoU of each box with each of the others, or 0 where their classes differ."""
        own, other = self.corners[:, np.newaxis], others.corners
        both = (np.minimum(own[..., 2:], other[:, 2:]) - np.maximum(own[..., :2], other[:, :2])).clip(0).prod(-1)
        areas = sum((each[..., 2:] - each[..., :2]).clip(0).prod(-1) for each in (own, other))
        return np.where(self.classes[:, np.newaxis] == others.classes, both / np.maximum(areas - both, 1e-12), 0)

    def surviving(self, least_score: float) -> Array:
        """Returns the indices of the boxes that non-maximum suppression keeps, the best first."""
        order = np.flatnonzero((self.scores >= least_score) & np.isfinite(self.corners).all(1))
        order = order[np.argsort(-self.scores[order], kind="stable")][:_MOST_CANDIDATES]
        kept: list[int] = []
        while len(order) and len(kept) < _MOST_BOXES:
            kept.append(order[0])
            order = order[1:][self[order[:1]].overlaps(self[order[1:]])[0] <= _SUPPRESSED_FROM]
        return np.array(kept, int)


def average_precision(name: str, pairs: Sequence[tuple[Boxes, Boxes]], *, by_class: bool) -> list[Measure]:
    """Returns AP over the IoUs from 0.5 to 0.95, for pairs of the true and the found boxes of each image.

    `by_class` averages over the classes, as COCO's mAP does. Otherwise all boxes share one precision-recall curve,
    which is steadier on a few images.
    """
    if not (total := sum(len(truth) for truth, _ in pairs)):
        return []
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        value, low, high = jackknife(_evaluated(pairs, by_class), len(pairs))
    if math.isnan(value):
        return []
    # A few boxes that all came out well do not show how often one is lost altogether.
    fewest, most = wilson(value, total)
    return [in_percent(name, value, min(low, fewest), max(high, most))]


def _evaluated(pairs: Sequence[tuple[Boxes, Boxes]], by_class: bool) -> Callable[[Array], float]:
    """Matches the boxes once, and returns a function that gives the AP of the images in a mask."""
    from pycocotools.cocoeval import COCOeval

    evaluation = COCOeval(*(_as_coco(side, by_class) for side in zip(*pairs, strict=True)), iouType="bbox")
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, math.inf]], ["all"]
    evaluation.params.maxDets = [_MOST_BOXES]
    evaluation.evaluate()
    matches = evaluation.evalImgs

    def of_images(kept: Array) -> float:
        evaluation.evalImgs = [each if each and kept[each["image_id"]] else None for each in matches]
        evaluation.accumulate()
        precision = evaluation.eval["precision"]
        return float(precision[precision >= 0].mean()) if (precision >= 0).any() else math.nan

    return of_images


def _as_coco(images: Sequence[Boxes], by_class: bool) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for image, boxes in enumerate(images):
        for index, (left, top, right, bottom) in enumerate(boxes.corners.tolist()):
            category, width, height = int(boxes.classes[index]), max(right - left, 0), max(bottom - top, 0)
            annotations.append({
                "id": len(annotations) + 1,
                "image_id": image,
                "category_id": category * by_class,
                "bbox": [left + (0 if by_class else category * _APART), top, width, height],
                "area": width * height,
                "score": float(boxes.scores[index]),
                "iscrowd": int(boxes.crowds is not None and boxes.crowds[index]),
            })  # fmt: skip
    coco, categories = COCO(), sorted({each["category_id"] for each in annotations})
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": category} for category in categories],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
