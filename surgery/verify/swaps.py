"""Measures how far one model's choice is from another's, as a set, and counts near ties separately.

Each function takes the original's operands and its own results, and the results that the other model gave.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from surgery.graph.choices import COMPARISONS
from surgery.graph.constants import Array
from surgery.graph.nodes import attribute, input_at, is_op, subgraphs
from surgery.verify.sets import Overlap, as_sets

_NEAR = 0.01  # a near tie is within this share of the spread of the candidates' values


def overlap_of(
    node: ir.Node, operands: Sequence[Array], own: Sequence[Array], other: Sequence[Array], tolerance: float
) -> Overlap:
    if is_op(node, "NonMaxSuppression"):
        return _suppressed(node, operands, own[0], other[0])
    if is_op(node, "NonZero"):
        wants, gots = ({*map(tuple, each[0].T)} for each in (own, other))
        return Overlap(len(wants | gots), len(wants ^ gots))
    if subgraphs(node):
        pairs = (as_sets(want, got, tolerance) or _disjoint(want, got) for want, got in zip(own, other, strict=True))
        return max(pairs, key=lambda each: each.share)
    want, got = own[-1], other[-1]
    if want.shape != got.shape:
        return _disjoint(want, got)
    if is_op(node, "TopK", "ArgMax", "ArgMin"):
        return _ranked(node, operands[0], want, got) if want.size else Overlap()
    if is_op(node, *COMPARISONS):
        return _compared(operands, want, got)
    return Overlap(int(np.count_nonzero(want)), int(np.count_nonzero(want != got)))


def _disjoint(want: Array, got: Array) -> Overlap:
    return Overlap(size := max(want.size, got.size), size)


def _ranked(node: ir.Node, scores: Array, want: Array, got: Array) -> Overlap:
    """Compares top-k indices. A member differs if the original ranks it below its own last member."""
    axis = attribute(node, "axis", -1 if is_op(node, "TopK") else 0)
    scores = -scores if is_op(node, "ArgMin") or not attribute(node, "largest", 1) else scores
    if want.ndim < scores.ndim:
        want, got = np.expand_dims(want, axis), np.expand_dims(got, axis)
    last = np.take_along_axis(scores, want, axis).min(axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        shortfall = last - np.take_along_axis(scores, got, axis)
    finite = scores[np.isfinite(scores)]
    near = _NEAR * float(finite.max() - np.median(finite)) if finite.size else 0.0
    differing = shortfall > 0
    return Overlap(want.size, int(differing.sum()), int((differing & (shortfall <= near)).sum()))


def _compared(operands: Sequence[Array], want: Array, got: Array) -> Overlap:
    """Compares boolean maps. The members are the positions with the rarer value, such as a heat map's peaks."""
    differing, larger = want != got, max(operands, key=np.size)
    finite = larger[np.isfinite(larger)]
    near = _NEAR * float(np.abs(finite - np.median(finite)).max()) if finite.size else 0.0
    with np.errstate(invalid="ignore"):
        ties = differing & (np.abs(operands[0] - operands[1]) <= near)
    members = min(np.count_nonzero(want | got), np.count_nonzero(~want | ~got))
    return Overlap(int(members), int(differing.sum()), int(ties.sum()))


def _suppressed(node: ir.Node, operands: Sequence[Array], want: Array, got: Array) -> Overlap:
    """Compares NMS results. Two boxes of one class that would suppress each other count as the same object."""
    boxes = operands[0].astype(np.float64)
    if attribute(node, "center_point_box", 0):
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    given = [index for index in range(len(node.inputs)) if input_at(node, index) is not None]
    threshold = float(operands[given.index(3)].item()) if 3 in given else 0.0
    wants, gots = ({*map(tuple, each.tolist())} for each in (want, got))
    spare = defaultdict(list)
    for batch, label, box in sorted(gots - wants):
        spare[batch, label].append(box)
    ties = 0
    for batch, label, box in sorted(wants - gots):
        if others := spare[batch, label]:
            lows, highs = low[batch, others], high[batch, others]
            shared = np.clip(np.minimum(highs, high[batch, box]) - np.maximum(lows, low[batch, box]), 0, None).prod(1)
            union = (highs - lows).prod(1) + (high[batch, box] - low[batch, box]).prod() - shared
            overlaps = shared / np.maximum(union, 1e-30)
            if overlaps.max() > threshold:
                ties += 1
                del others[int(overlaps.argmax())]
    return Overlap(max(len(wants), len(gots)), max(len(wants - gots), len(gots - wants)), ties)
