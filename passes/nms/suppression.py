"""Builds what the NMS plugins have in common: suppression, and then each image's best detections in fixed shapes.

Only NonMaxSuppression and TopK choose by a float's value, and all else follows from their indices. Verification can
therefore compare both choices as sets.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from surgery.graph.rewrite import Builder, need
from surgery.graph.shapes import sizes_of
from surgery.passes.legalizing.helpers import cast, ints, number, reduced, sliced
from surgery.passes.nms.reading import reshaped

Results: TypeAlias = list[tuple[ir.Value, ir.DataType]]  # each output, with the type that the plugin gives it


@dataclass(frozen=True)
class Limits:
    """Which candidates are kept. Both thresholds are exclusive, as those of NonMaxSuppression are."""

    score: float
    iou: float
    per_image: int
    background: int = -1
    class_agnostic: bool = False
    top_k: int | None = None  # how many of each class's best candidates take part

    @property
    def rejected(self) -> float:
        """A score that stays under the threshold after any rounding."""
        return 2 * min(self.score, 0) - 1


@dataclass(frozen=True)
class Detections:
    """Each image's detections, the best first, as [batch, per_image]. Rows that are not `valid` hold anything."""

    valid: ir.Value
    scores: ir.Value
    classes: ir.Value
    positions: ir.Value  # the index of each among the boxes of its class


def suppress(b: Builder, boxes: ir.Value, scores: ir.Value, limits: Limits) -> Detections:
    """Takes boxes as pairs of corners, and scores, in the layouts of `Candidates`."""
    need(limits.per_image > 0, f"it keeps {limits.per_image} boxes")
    need(0 <= limits.iou <= 1, "its IoU threshold is outside the plugin's range")
    batch, classes, count = sizes_of(scores)
    size, images = classes * count, _images(batch)
    # These spare rows belong to image -1. With them, TopK has enough to choose from, and no tensor is empty.
    kept = b.Concat(_survivors(b, boxes, scores, limits), np.full(limits.per_image, -size, np.int64), axis=0)
    own = b.Equal(b.Div(kept, ints(size)), images)
    by_image = b.Where(own, b.Gather(reshaped(b, scores, -1), kept), number(b, limits.rejected, scores))
    ranking = b.several("TopK", 2, by_image, ints(limits.per_image), axis=1)
    best, order = (reshaped(b, each, batch, limits.per_image) for each in ranking)  # ONNX infers no sizes for them
    chosen = b.Gather(kept, order)
    within = b.Sub(chosen, images * size)
    labels = b.Div(within, ints(count))
    valid = b.Equal(b.Div(chosen, ints(size)), images)
    return Detections(valid, best, labels, b.Sub(within, b.Mul(labels, ints(count))))


def _survivors(b: Builder, boxes: ir.Value, scores: ir.Value, limits: Limits) -> ir.Value:
    """Returns the candidates that NonMaxSuppression keeps, as indices into the flattened scores."""
    batch, classes, count = shape = sizes_of(scores)
    if 0 <= limits.background < classes:
        is_object = np.arange(classes)[:, None] != limits.background
        scores = b.Where(is_object, scores, number(b, limits.rejected, scores))
    if limits.top_k is not None and limits.top_k < count:
        best, where = b.several("TopK", 2, scores, ints(limits.top_k), axis=2)
        nothing = b.ConstantOfShape(ints(*shape), value=ir.tensor(np.array([limits.rejected], np.float32)))
        scores = b.ScatterElements(nothing, where, best, axis=2)
    if limits.class_agnostic:  # all of an image's candidates compete as one class
        boxes, layout = b.Expand(boxes, ints(*shape, 4)), (batch, 1, classes * count)
    else:  # a class with its own boxes is treated as an image
        layout = (batch, classes, count) if sizes_of(boxes)[1] == 1 else (batch * classes, 1, count)
    groups, labels, members = layout
    thresholds = (np.array([each], np.float32) for each in (limits.iou, limits.score))
    operands = reshaped(b, boxes, groups, members, 4), reshaped(b, scores, *layout)
    triples = b.NonMaxSuppression(*operands, ints(limits.per_image), *thresholds)
    return reduced(b, "ReduceSum", b.Mul(triples, ints(labels * members, members, 1)), [1], keepdims=0)


def _images(batch: int) -> np.ndarray:
    return np.arange(batch, dtype=np.int64)[:, None]


def padded(b: Builder, found: Detections, field: ir.Value, fill: int) -> ir.Value:
    """Returns a field of the detections with `fill` in the unused rows."""
    return b.Where(found.valid, field, number(b, fill, field))


def counts(b: Builder, found: Detections) -> ir.Value:
    """Returns the number of detections, as [batch, 1]."""
    return reduced(b, "ReduceSum", cast(b, found.valid, ir.DataType.INT32), [1])


def box_indices(b: Builder, found: Detections, boxes: ir.Value) -> ir.Value:
    """Returns the index of each detection among all the boxes of its image."""
    _, sets, count, _ = sizes_of(boxes)
    return found.positions if sets == 1 else b.Add(b.Mul(found.classes, ints(count)), found.positions)


def boxes_of(b: Builder, found: Detections, boxes: ir.Value, *, clip: bool = False) -> ir.Value:
    """Returns the detections' boxes, with zeros in the unused rows."""
    batch, sets, count, _ = sizes_of(boxes)
    rows = b.Add(padded(b, found, box_indices(b, found, boxes), 0), _images(batch) * sets * count)
    taken = b.Gather(reshaped(b, boxes, -1, 4), rows)
    if clip:
        taken = b.Clip(taken, number(b, 0, taken), number(b, 1, taken))
    return b.Where(reshaped(b, found.valid, batch, -1, 1), taken, number(b, 0, taken))


def halves(b: Builder, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the two corners of each box, or its center and its size."""
    return sliced(b, boxes, 3, 0, 2), sliced(b, boxes, 3, 2, 4)


def ordered(b: Builder, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the lower and the upper corner of boxes that are given by any two opposite corners."""
    corners = halves(b, boxes)
    return b.Min(*corners), b.Max(*corners)
