"""The replacements for TensorRT's EfficientNMS plugins, after plugin/efficientNMSPlugin in its source."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from surgery.graph.rewrite import Builder, need
from surgery.graph.shapes import sizes_of
from surgery.passes.legalizing.helpers import cast, ints, reduced, times
from surgery.passes.nms.reading import Attributes, Candidates, candidates_of, reshaped
from surgery.passes.nms.suppression import Limits, Results, boxes_of, counts, halves, ordered, padded, suppress

_INT32 = ir.DataType.INT32
_THRESHOLDS = ("score_threshold", "iou_threshold")
_LOWEST_LOGIT = -(2.0**15)  # the plugin's threshold for a probability of 0


def efficient_nms(b: Builder, node: ir.Node) -> Results:
    """Gives the number of detections, and their corners, scores and classes. Unused rows are zeros."""
    switches = "score_activation", "class_agnostic", "box_coding"
    given = Attributes(node, *_THRESHOLDS, *switches, "max_output_boxes", "background_class")
    sigmoid, class_agnostic, centered = (given.flag(name, False) for name in switches)
    inputs = candidates_of(b, node, takes_anchors=True)
    limits = Limits(
        *_thresholds(given, inputs.dtype, logits=sigmoid),
        given.integer("max_output_boxes", 100),
        given.integer("background_class", -1),
        class_agnostic,
    )
    boxes = _corners(b, inputs, centered=centered)
    found = suppress(b, boxes, inputs.scores, limits)
    return [
        (counts(b, found), _INT32),
        (boxes_of(b, found, boxes), inputs.dtype),
        (padded(b, found, b.Sigmoid(found.scores) if sigmoid else found.scores, 0), inputs.dtype),
        (padded(b, found, found.classes, 0), _INT32),
    ]


def efficient_nms_indices(b: Builder, node: ir.Node) -> Results:
    """Gives rows of image, class and box for the whole batch. Unused rows repeat the last one, or are -1 without it.

    Despite its name, max_output_boxes_per_class limits each image's total.
    """
    given = Attributes(node, *_THRESHOLDS, "max_output_boxes_per_class", "center_point_box")
    inputs = candidates_of(b, node)
    need(inputs.shares_boxes, "the plugin gives wrong indices for boxes that differ by class")
    limits = Limits(*_thresholds(given, inputs.dtype), given.integer("max_output_boxes_per_class"))
    found = suppress(b, _corners(b, inputs, centered=given.flag("center_point_box", False)), inputs.scores, limits)
    slots = np.arange(sizes_of(inputs.scores)[0] * limits.per_image, dtype=np.int64)
    columns = (reshaped(b, field, -1, 1) for field in (found.classes, found.positions))
    rows = b.Concat(slots[:, None] // limits.per_image, *columns, axis=1)
    sizes = cast(b, counts(b, found), ir.DataType.INT64)
    total, ends = reduced(b, "ReduceSum", sizes, [0], keepdims=0), b.CumSum(sizes, np.int64(0))
    wanted = b.Where(b.Less(slots, total), slots, b.Sub(total, ints(1)))  # -1 if there is no detection
    gaps = b.Where(b.Less(wanted, ends), ints(0), b.Sub(ints(limits.per_image), sizes))  # earlier images' unused rows
    source = b.Add(wanted, reduced(b, "ReduceSum", gaps, [0], keepdims=0))
    return [(b.Gather(b.Concat(rows, ints(-1, -1, -1)[None], axis=0), source), _INT32)]


def _thresholds(given: Attributes, dtype: ir.DataType, *, logits: bool = False) -> tuple[float, float]:
    """Returns the next floats below the plugin's thresholds, which are inclusive. It compares scores in their type."""
    score, iou = (given.number(name, 0.5) for name in _THRESHOLDS)
    need(score >= 0, "its score_threshold is negative")
    if logits:
        need(score < 1, "no sigmoid reaches its score_threshold")
        score = math.log(score / (1 - score)) if score else _LOWEST_LOGIT
    inclusive = np.array([np.array(score, dtype.numpy()), iou], np.float32)
    score, iou = np.nextafter(inclusive, np.float32(-np.inf)).tolist()
    return score, iou


def _corners(b: Builder, inputs: Candidates, *, centered: bool) -> ir.Value:
    """Returns the boxes as pairs of corners, after decoding them against the anchors if there are any."""
    boxes, anchors = inputs.boxes, inputs.anchors
    if not centered:
        return boxes if anchors is None else b.Add(*(b.Concat(*ordered(b, each), axis=3) for each in (boxes, anchors)))
    center, size = halves(b, boxes)
    if anchors is not None:
        origin, scale = halves(b, anchors)
        center, size = b.Add(b.Mul(center, scale), origin), b.Mul(b.Exp(size), scale)
    reach = times(b, size, 0.5)
    return b.Concat(b.Sub(center, reach), b.Add(center, reach), axis=3)
