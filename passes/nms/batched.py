"""The replacements for TensorRT's BatchedNMS plugins and MMDeploy's variant, after the source of each."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.rewrite import Builder, need
from surgery.graph.shapes import sizes_of
from surgery.passes.legalizing.helpers import number
from surgery.passes.nms.reading import Attributes, Candidates, candidates_of, reshaped
from surgery.passes.nms.suppression import (
    Limits,
    Results,
    box_indices,
    boxes_of,
    counts,
    halves,
    ordered,
    padded,
    suppress,
)

_INT32 = ir.DataType.INT32
_LEAST_PIXEL_IOU = 0.1  # from here on, the overlap of one pixel suppresses only boxes that are a few pixels wide


def batched_nms(b: Builder, node: ir.Node) -> Results:
    """Gives the number of detections, and their corners, scores and classes. Unused rows have the class -1."""
    shared = "numClasses", "scoreThreshold", "iouThreshold", "keepTopK", "backgroundLabelId"
    switches = "isNormalized", "clipBoxes", "caffeSemantics"
    given, inputs = Attributes(node, *shared, *switches, "shareLocation", "topK", "scoreBits"), candidates_of(b, node)
    normalized, clip, caffe = (given.flag(name, True) for name in switches)
    sets = 1 if given.flag("shareLocation") else sizes_of(inputs.scores)[1]
    need(sizes_of(inputs.boxes)[1] == sets, "its shareLocation does not fit the shape of its boxes")
    limits, compared = _limits(given, inputs, given.integer("topK"), *shared), inputs.boxes
    if not normalized:  # a box includes its last row and column of pixels
        need(caffe, "with isNormalized=0 and caffeSemantics=0, its overlap is not the IoU of any two boxes")
        need(limits.iou >= _LEAST_PIXEL_IOU, "with isNormalized=0, so low an iouThreshold suppresses disjoint boxes")
        low, high = ordered(b, compared)
        compared = b.Concat(low, b.Add(high, number(b, 1, high)), axis=3)
    found = suppress(b, compared, inputs.scores, limits)
    count = counts(b, found)
    return [
        (reshaped(b, count, -1) if node.op_type == "BatchedNMS_TRT" else count, _INT32),
        (boxes_of(b, found, inputs.boxes, clip=clip), inputs.dtype),
        (padded(b, found, found.scores, 0), inputs.dtype),
        (padded(b, found, found.classes, -1), inputs.dtype),
    ]


def mmdeploy_nms(b: Builder, node: ir.Node) -> Results:
    """Gives rows of corners and a score, their classes, and on request the indices of their boxes.

    The plugin ignores is_normalized, and a box whose corners are out of order overlaps nothing.
    """
    shared = "num_classes", "score_threshold", "iou_threshold", "keep_topk", "background_label_id"
    given = Attributes(node, *shared, "topk", "is_normalized", "clip_boxes", "return_index")
    inputs, top_k = candidates_of(b, node), given.integer("topk")
    batch, _, count = sizes_of(inputs.scores)
    limits = _limits(given, inputs, top_k if 0 < top_k < count else count, *shared)
    first, second = halves(b, inputs.boxes)
    found = suppress(b, b.Concat(first, b.Max(first, second), axis=3), inputs.scores, limits)
    boxes = boxes_of(b, found, inputs.boxes, clip=given.flag("clip_boxes", True))
    scores = reshaped(b, padded(b, found, found.scores, 0), batch, -1, 1)
    results = [(b.Concat(boxes, scores, axis=2), inputs.dtype), (padded(b, found, found.classes, -1), _INT32)]
    if given.flag("return_index", False):
        results.append((padded(b, found, box_indices(b, found, inputs.boxes), -1), _INT32))
    return results


def _limits(
    given: Attributes, inputs: Candidates, top_k: int, classes: str, score: str, iou: str, keep: str, background: str
) -> Limits:
    """Reads the attributes that these plugins share, under the names that one of them uses."""
    limits = Limits(given.number(score), given.number(iou), given.integer(keep), given.integer(background), top_k=top_k)
    need(given.integer(classes) == sizes_of(inputs.scores)[1], f"its {classes} does not fit the shape of its scores")
    need(limits.score >= 0, f"with a negative {score}, the plugin ranks rejected boxes above negative scores")
    need(limits.per_image <= top_k, f"the plugin writes no results if {keep} exceeds a class's {top_k} candidates")
    return limits
