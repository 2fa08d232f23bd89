"""Detection: boxes with scores, and with them the keypoints of a pose head or the masks of a segmentation head."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from surgery.data.labels import Classes, Label
from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure, Outputs, Signature, Task
from surgery.verify.tasks.boxes import Boxes, average_precision
from surgery.verify.tasks.heads import Head, Level, find_head
from surgery.verify.tasks.keypoints import DISTANCE, distances, usual_distance
from surgery.verify.tasks.scores import sigmoid, softmax
from surgery.verify.tasks.uncertainty import mean_distance, mean_iou

_CONFIDENT = 0.25  # FP32's boxes from this score on are taken as the truth
_FAINTEST = 0.001  # the least score of a box that is counted at all, as in COCO's benchmarks
_SAME_OBJECT = 0.5  # the IoU from which two boxes' keypoints or masks are compared
# The errors that cost about the default goal: of an edge as a share of its box, of a score, and of a mask's logits.
_TOLERATED_EDGE, _TOLERATED_SCORE, _TOLERATED_MASK = 0.03, 0.09, 0.1
_NUDGE = 1e-3


class Objects(NamedTuple):
    boxes: Boxes
    points: Array | None = None  # for each box and keypoint: x, y and its confidence
    coefficients: Array | None = None
    prototypes: Array | None = None
    outlines: Sequence[Sequence[Array]] = ()  # of labelled objects, in place of masks


class Matched(NamedTuple):
    truth: Boxes
    found: Boxes
    details: (
        Array  # of the matched pairs: their keypoints' total distance and number, or their masks' overlap and union
    )


@dataclass(frozen=True, kw_only=True)
class Detection(Task[Objects, Matched]):
    head: Head
    size: tuple[int, int]
    details_first: bool = False  # the main measure is that of the keypoints or the masks

    name: ClassVar[str] = "detection"

    @property
    def confident(self) -> float:
        return math.sqrt(_CONFIDENT) if self.head.geometric_mean else _CONFIDENT

    @property
    def usual_losses(self) -> tuple[float, ...]:
        losses = (10, usual_distance(self.size)) if self.head.points else (10, 10) if self.head.prototypes else (10,)
        return losses[::-1] if self.details_first else losses

    @property
    def gives_coordinates(self) -> bool:
        return True

    @property
    def labelled_classes(self) -> Classes:
        return Classes(self.head.classes, self.class_names, in_boxes=True, points=(self.head.points or [0])[0])

    def predictions(self, outputs: Outputs) -> list[Objects]:
        return [self._objects(outputs, item) for item in range(self._items(outputs))]

    def _items(self, outputs: Outputs) -> int:
        return len(outputs[self.outputs[0]]) if self.head.batched else 1

    def _probabilities(self, scores: Array) -> Array:
        if self.head.scores == "probabilities":
            return scores.copy()
        return sigmoid(scores) if self.head.scores == "sigmoid" else softmax(scores)

    def _candidates(self, level: Level) -> Boxes:
        shares = self._probabilities(level.scores)
        if self.head.background is not None:
            shares[..., self.head.background] = 0
        scores = shares.max(-1) * (1 if level.objectness is None else self._probabilities(level.objectness)[..., 0])
        classes = shares.argmax(-1) if level.classes is None else level.classes.astype(int)
        scores = np.sqrt(scores.clip(0)) if self.head.geometric_mean else scores
        return Boxes(level.decode(level.box).reshape(-1, 4), scores.ravel(), classes.ravel())

    def _objects(self, outputs: Outputs, item: int) -> Objects:
        levels = self.head.levels(outputs, item)
        parts = [(each.corners, each.scores, each.classes) for each in map(self._candidates, levels)]
        boxes = Boxes(*map(np.concatenate, zip(*parts, strict=True)))
        kept, extra = boxes.surviving(_FAINTEST), levels[0].extra
        if extra is not None and self.head.points:
            points = extra[kept].reshape(-1, *self.head.points)
            return Objects(boxes[kept], np.pad(points, [(0, 0), (0, 0), (0, 3 - points.shape[2])], constant_values=1))
        if extra is not None and self.head.prototypes:
            return Objects(boxes[kept], None, extra[kept], outputs[self.head.prototypes][item])
        return Objects(boxes[kept])

    def mask(self, objects: Objects, index: int) -> Array:
        """Returns an object's mask, at the size of the prototypes."""
        assert objects.coefficients is not None
        assert objects.prototypes is not None
        height, width = objects.prototypes.shape[1:]
        rows, columns = np.ogrid[:height, :width]
        left, top, right, bottom = objects.boxes.corners[index] * np.tile(
            [width / self.size[1], height / self.size[0]], 2
        )
        inside = (columns >= left) & (columns < right) & (rows >= top) & (rows < bottom)
        mask: Array = inside & (np.tensordot(objects.coefficients[index], objects.prototypes, 1) > 0)
        return mask

    def _filled(self, polygons: Sequence[Array], shape: tuple[int, ...]) -> Array:
        image = Image.new("1", self.size[::-1])
        for polygon in (each for each in polygons if len(each) > 2):
            ImageDraw.Draw(image).polygon((polygon - 0.5).ravel().tolist(), fill=1)
        return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.NEAREST))

    def tally(self, truth: Objects, found: Objects) -> Matched:
        sure, details = truth.boxes.scores >= self.confident, np.zeros(2)
        overlaps = truth.boxes.overlaps(found.boxes)
        for own in np.flatnonzero(sure & (overlaps.max(1, initial=0) >= _SAME_OBJECT)).tolist():
            other = int(overlaps[own].argmax())
            if truth.points is not None and found.points is not None and truth.points.shape[1] == found.points.shape[1]:
                details += distances(truth.points[own], found.points[other])
            elif found.prototypes is not None and (truth.prototypes is not None or truth.outlines[own]):
                given = self.mask(found, other)
                wanted = self._filled(truth.outlines[own], given.shape) if truth.outlines else self.mask(truth, own)
                details += (wanted & given).sum(), (wanted | given).sum()
        return Matched(truth.boxes if sure.all() else truth.boxes[sure], found.boxes, details)

    def measures(self, tallies: Sequence[Matched]) -> list[Measure]:
        found = average_precision("AP against FP32's boxes", [each[:2] for each in tallies], by_class=False)
        details = self._details(tallies)
        return (details and details + found) if self.details_first else found + details

    def _details(self, tallies: Sequence[Matched]) -> list[Measure]:
        details = np.array([each.details for each in tallies])
        if self.head.points:
            return mean_distance(DISTANCE, details, math.hypot(*self.size))
        return mean_iou("mask IoU", details[..., np.newaxis])

    def harm(self, tally: Matched) -> float:
        truth, found = tally.truth, tally.found[tally.found.scores >= self.confident]
        overlaps = truth.overlaps(found)
        return float(truth.scores @ (1 - overlaps.max(1, initial=0)) + found.scores @ (1 - overlaps.max(0, initial=0)))

    def importance(self, outputs: Outputs) -> dict[str, Array]:
        weights = {name: np.zeros(outputs[name].shape, np.float32) for name in self.outputs}
        total = 0.0
        for item in range(self._items(outputs)):
            for level, into in zip(self.head.levels(outputs, item), self.head.levels(weights, item), strict=True):
                total += self._weigh(level, into)
        weights = {name: array / max(total, 1) ** 0.5 for name, array in weights.items()}
        if name := self.head.prototypes:
            weights[name] += 1 / (_TOLERATED_MASK * max(float(np.linalg.norm(outputs[name])), 1e-12))
        return weights

    def _weigh(self, level: Level, into: Level) -> float:
        """Writes the weights of one level, in which each box counts by its score. Returns the sum of the scores."""
        boxes, rows = self._candidates(level), level.box.shape[:-1]
        counted = np.sqrt(boxes.scores.clip(0)).reshape(*rows, 1)
        sides = np.tile(np.maximum(boxes.corners[:, 2:] - boxes.corners[:, :2], 1), 2)
        for column, nudge in enumerate(_NUDGE * np.eye(4)):
            moved = (level.decode(level.box + nudge).reshape(-1, 4) - boxes.corners) / sides / _NUDGE
            into.box[..., column] = counted[..., 0] * np.sqrt((moved**2).mean(1)).reshape(rows) / _TOLERATED_EDGE
        there = 1 if level.objectness is None else self._probabilities(level.objectness)
        shares = self._probabilities(level.scores)
        into.scores[...] = there * self._slope(shares) / _TOLERATED_SCORE
        if into.objectness is not None:
            into.objectness[...] = shares.max(-1, keepdims=True) * self._slope(there) / _TOLERATED_SCORE
        if level.extra is not None and into.extra is not None:
            by_norm = _TOLERATED_MASK * np.linalg.norm(level.extra, axis=-1, keepdims=True).clip(1e-12)
            by_pixels = usual_distance(self.size) * level.extra.shape[-1] ** 0.5
            into.extra[...] = counted / (by_pixels if self.head.points else by_norm)
        return float(boxes.scores.clip(0).sum())

    def _slope(self, shares: Array | int) -> Array | int:
        return 1 if self.head.scores == "probabilities" else shares * (1 - shares)

    def labelled(self, label: Label) -> Objects | None:
        if label.corners is None or label.classes is None:
            return None
        boxes = Boxes(label.corners, np.ones(len(label.corners)), label.classes, label.crowds)
        return Objects(boxes, label.points, outlines=label.outlines)

    def true_measures(self, tallies: Sequence[Matched]) -> list[Measure]:
        return average_precision("mAP", [each[:2] for each in tallies], by_class=True) + self._details(tallies)


def as_detection(model: Signature, *, declared: bool) -> Detection | None:
    if model.size is None or (head := find_head(model, declared=declared)) is None:
        return None
    return Detection(
        assumed=head.assumed, outputs=head.outputs, class_names=model.class_names, head=head,
        size=model.size,
    )  # fmt: skip
