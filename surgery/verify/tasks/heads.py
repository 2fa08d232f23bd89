"""The usual layouts of a detector's outputs: how each is recognized, and how its boxes are decoded."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import Outputs, Signature
from surgery.verify.tasks.codings import RAW, BoxCoding, Grid

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# YOLOv5's anchors for COCO, by stride. A model's own differ a little, which scales FP32's boxes and INT8's alike.
_ANCHORS = {
    8: ((10, 13), (16, 30), (33, 23)),
    16: ((30, 61), (62, 45), (59, 119)),
    32: ((116, 90), (156, 198), (373, 326)),
}
_NORMALIZED = 2.0  # coordinates that are all smaller than this are shares of the input's size
_MOST_FINAL = 1000  # rows of an output that holds finished detections


class Level(NamedTuple):
    """Views of the outputs for one image, with one row for each candidate box. The last axis holds the columns."""

    box: Array
    decode: BoxCoding
    scores: Array  # of each class, or of the class in `classes`
    objectness: Array | None = None
    classes: Array | None = None
    extra: Array | None = None  # keypoints, or the coefficients of masks


@dataclass(frozen=True)
class Head:
    assumed: str
    outputs: tuple[str, ...]
    classes: int
    levels: Callable[[Outputs, int], list[Level]]  # for one item of the batch
    scores: Literal["probabilities", "sigmoid", "softmax"] = "probabilities"  # or what turns them into probabilities
    batched: bool = True
    background: int | None = None  # the column of the scores that stands for no object
    geometric_mean: bool = False  # a score is the root of objectness times the class's probability
    points: tuple[int, int] | None = None  # the shape of the keypoints in `extra`
    prototypes: str | None = None  # the output from which `extra` combines masks


def find_head(model: Signature, *, declared: bool) -> Head | None:
    if model.size is None or model.metadata.get("task") == "obb":
        return None
    finders = (
        _by_stride,
        functools.partial(_in_rows, declared=declared),
        _of_anchors,
        _of_one_grid,
        _of_boxes_and_scores,
    )
    return next((head for find in finders for head in find(model, model.size)), None)


def _of_finished_boxes(boxes: Array, size: tuple[int, int], *, final: bool = False) -> tuple[BoxCoding, str]:
    """Tells corners from centres and sizes, and pixels from shares, by these boxes. Returns the coding and its name."""
    normalized = 0 < np.abs(boxes).max(initial=0) < _NORMALIZED
    gain, unit = (size[::-1], " as shares of the input") if normalized else ((1, 1), "")
    if not boxes.size or (final and not normalized) or (boxes[..., 2:] >= boxes[..., :2]).all(-1).mean() > 0.9:
        return BoxCoding("corners", gain), f"corners{unit}"
    return BoxCoding("centres", gain), f"centres and sizes{unit}"


def _grid(size: tuple[int, int], stride: int) -> Grid:
    return Grid(math.ceil(size[0] / stride), math.ceil(size[1] / stride), (stride, stride), (stride, stride))


def _cells(size: tuple[int, int], stride: int) -> int:
    return math.prod(_grid(size, stride)[:2])


def _from_cells(size: tuple[int, int], strides: tuple[int, ...]) -> BoxCoding:
    return BoxCoding("cells", grids=tuple(_grid(size, stride) for stride in strides))


def _strides_of(candidates: int, size: tuple[int, int]) -> tuple[int, ...] | None:
    """Returns the strides whose grids have this many cells together."""
    return next((each for each in _STRIDES if candidates == sum(_cells(size, stride) for stride in each)), None)


def _in_rows(model: Signature, size: tuple[int, int], declared: bool) -> Iterator[Head]:
    """Yields the head of a model that has all its candidates in one output, as the YOLO family has."""
    name, shape = next(iter(model.shapes.items()))
    if len(shape) != 3 or min(shape[1:]) < 5:
        return
    is_told = declared or model.metadata.get("task") in ("detect", "segment", "pose")
    prototypes = next(
        (key for key, each in model.shapes.items() if len(each) == 4 and each[1] < min(shape[1:]) - 4), None
    )
    prototypes = prototypes if len(model.shapes) == 2 else None
    points = _keypoint_shape(model)
    extra = math.prod(points) if points else model.shapes[prototypes][1] if prototypes else 0
    transposed = _strides_of(shape[2], size) is not None or (is_told and shape[2] > max(shape[1], _MOST_FINAL))
    rows = model.stacked(name).swapaxes(-1, -2) if transposed else model.stacked(name)
    candidates, end = rows.shape[-2], rows.shape[-1] - extra
    strides = _strides_of(candidates, size)
    in_threes = candidates % 3 == 0 and _strides_of(candidates // 3, size) is not None
    is_final = end == 6 and not (strides or in_threes) and bool((rows[..., 5] % 1 == 0).all())
    scores = rows[..., 4 : 5 if is_final else end]
    if not scores.size or scores.min() < 0 or scores.max() > 1.001:
        return
    if np.allclose(model.samples[0][name].sum(-1), 1, atol=0.01):  # a Softmax's result, whose size is a coincidence
        return
    if not (is_told or strides or in_threes or (is_final and candidates <= _MOST_FINAL)):
        return
    has_objectness = end > 5 and not (transposed or is_final) and bool(strides or in_threes)
    first = 4 + has_objectness
    decode, form = _of_finished_boxes(rows[..., :4], size, final=is_final)
    if has_objectness and strides and rows[..., :4].min() < 0 and rows[..., :4].max() < RAW:
        decode, form = _from_cells(size, strides), "offsets from cells"

    def levels(outputs: Outputs, item: int) -> list[Level]:
        own = outputs[name][item].T if transposed else outputs[name][item]
        level = Level(own[:, :4], decode, own[:, first:end], extra=own[:, end:] if extra else None)
        if is_final:
            return [level._replace(scores=own[:, 4:5], classes=own[:, 5])]
        return [level._replace(objectness=own[:, 4:5]) if has_objectness else level]

    classes = len(model.class_names) or int(rows[..., 5].max()) + 1 if is_final else end - first
    scored = "a score and a class" if is_final else f"{'objectness and ' * has_objectness}{classes} class scores"
    more = f", and {points[0]} keypoints" if points else f", and masks from '{prototypes}'" if prototypes else ""
    assumed = f"'{name}' holds {candidates} boxes ({form}), each with {scored}{more}"
    read = (name, prototypes) if prototypes else (name,)
    yield Head(assumed, read, classes, levels, points=points, prototypes=None if points else prototypes)


def _keypoint_shape(model: Signature) -> tuple[int, int] | None:
    found = re.fullmatch(r"\s*[\[(](\d+),\s*([23])[\])]\s*", model.metadata.get("kpt_shape", ""))
    return (int(found[1]), int(found[2])) if found else None


def _of_anchors(model: Signature, size: tuple[int, int]) -> Iterator[Head]:
    """Yields the head of a YOLOv5 that was cut before its decoding: one output for each stride, with 3 anchors."""
    strides, widths = {}, set()
    for name, shape in model.shapes.items():
        grid = shape[2:4]
        stride = next((each for each in _ANCHORS if _grid(size, each)[:2] == grid), None)
        if stride is None or not ((len(shape) == 5 and shape[1] == 3) or (len(shape) == 4 and shape[1] % 3 == 0)):
            return
        strides[name] = stride
        widths.add(shape[4] if len(shape) == 5 else shape[1] // 3)
    if len(set(strides.values())) < max(len(strides), 2) or len(widths) > 1 or min(widths) < 6:
        return
    squashed = all(map(model.holds_probabilities, strides))
    if not squashed and any(np.median(_by_anchor(model.samples[0][name][0])[..., 4]) > -2 for name in strides):
        return  # most anchors of a detector see no object

    def coding(stride: int) -> BoxCoding:
        grids = tuple(_grid(size, stride)._replace(anchor=anchor) for anchor in _ANCHORS[stride])
        return BoxCoding("anchors" if squashed else "anchor_logits", grids=grids)

    codings = {stride: coding(stride) for stride in strides.values()}

    def level(array: Array, stride: int) -> Level:
        return Level(array[..., :4], codings[stride], array[..., 5:], array[..., 4:5])

    yield Head(
        f"the outputs are YOLOv5's, with its usual anchors at strides {', '.join(map(str, sorted(strides.values())))}",
        tuple(strides),
        min(widths) - 5,
        lambda outputs, item: [level(_by_anchor(outputs[name][item]), stride) for name, stride in strides.items()],
        "probabilities" if squashed else "sigmoid",
    )


def _by_anchor(array: Array) -> Array:
    return array if array.ndim == 4 else np.moveaxis(array.reshape(3, -1, *array.shape[1:]), 1, -1)


def _of_one_grid(model: Signature, size: tuple[int, int]) -> Iterator[Head]:
    """Yields the head with one box in each cell: objectness, the box's four logits, and a Softmax, as FastestDet's."""
    (name, shape), *others = model.shapes.items()
    if others or len(shape) != 4 or shape[1] < 6 or 4 * shape[2] > size[0]:
        return
    grid = model.stacked(name)
    if np.abs(grid[:, :, 0] - 0.5).max() > 0.5 or not np.allclose(grid[:, :, 5:].sum(2), 1, atol=0.01):
        return
    cells = Grid(shape[2], shape[3], (size[1] / shape[3], size[0] / shape[2]), size[::-1])
    decode = BoxCoding("shares", grids=(cells,))

    def levels(outputs: Outputs, item: int) -> list[Level]:
        rows = np.moveaxis(outputs[name][item], 0, -1)
        return [Level(rows[..., 1:5], decode, rows[..., 5:], rows[..., :1])]

    assumed = f"'{name}' holds objectness, a box and {shape[1] - 5} class scores for each cell, as FastestDet's does"
    yield Head(assumed, (name,), shape[1] - 5, levels, geometric_mean=True)


def _by_stride(model: Signature, size: tuple[int, int]) -> Iterator[Head]:
    """Yields the head whose outputs are named bbox_8, obj_8, cls_8 and so on for each stride, as YuNet's are."""
    shapes = model.shapes
    strides = [int(found[1]) for name in shapes if (found := re.fullmatch(r"bbox_([1-9]\d{0,2})", name))]
    names = [f"{kind}_{stride}" for stride in strides for kind in ("bbox", "obj", "cls")]
    if not strides or not all(len(shapes.get(name, ())) == 3 for name in names):
        return
    if any(shapes[f"bbox_{stride}"][1:] != (_cells(size, stride), 4) for stride in strides):
        return

    codings = {stride: _from_cells(size, (stride,)) for stride in strides}

    def levels(outputs: Outputs, item: int) -> list[Level]:
        parts = {stride: [outputs[f"{kind}_{stride}"][item] for kind in ("bbox", "cls", "obj")] for stride in strides}
        return [Level(box, codings[at], scores, there) for at, (box, scores, there) in parts.items()]

    assumed = f"bbox, obj and cls hold offsets from cells and their scores, at strides {', '.join(map(str, strides))}"
    kind: Literal["probabilities", "sigmoid"] = "probabilities" if model.holds_probabilities(names[1]) else "sigmoid"
    yield Head(assumed, tuple(names), shapes[names[2]][2], levels, kind, geometric_mean=True)


def _of_boxes_and_scores(model: Signature, size: tuple[int, int]) -> Iterator[Head]:
    """Yields the head with one output of boxes, one of scores, and perhaps one of classes."""
    first = model.samples[0]
    fours = [
        name for name, array in first.items() if array.dtype.kind == "f" and array.ndim > 1 and array.shape[-1] == 4
    ]
    for boxes in sorted(fours, key=lambda name: "box" not in name.lower())[:1]:
        batched = first[boxes].ndim > 2
        leading = first[boxes].shape[: 1 + batched]
        alike = [name for name, array in first.items() if name != boxes and array.shape[: len(leading)] == leading]
        labels = next((n for n in alike if first[n].dtype.kind in "iu" or re.search("label|classes", n.lower())), None)
        floats = [name for name in alike if name != labels and first[name].ndim <= len(leading) + 1]
        if floats and first[boxes].size == 4 * math.prod(leading):
            scores = min(floats, key=lambda name: not re.search("score|conf|logit", name.lower()))
            yield _paired(model, size, boxes, scores, labels, batched)


def _paired(
    model: Signature, size: tuple[int, int], boxes: str, scores: str, labels: str | None, batched: bool
) -> Head:
    decode, form = _of_finished_boxes(np.concatenate([each[boxes].reshape(-1, 4) for each in model.samples]), size)
    columns = math.prod(model.shapes[scores][1 + batched :])

    def levels(outputs: Outputs, item: int) -> list[Level]:
        box, score, *given = (
            outputs[name][item] if batched else outputs[name] for name in (boxes, scores, labels) if name
        )
        return [Level(box.reshape(-1, 4), decode, score.reshape(-1, columns), classes=given[0] if given else None)]

    assumed = f"'{boxes}' holds boxes ({form}) and '{scores}' their scores"
    read, rows = (boxes, scores, *filter(None, [labels])), model.samples[0][scores].reshape(-1, columns)
    highest = max(int(each[labels].max(initial=0)) for each in model.samples) if labels else columns - 1
    head = Head(assumed, read, len(model.class_names) or highest + 1, levels, batched=batched)
    if columns > 1 and len(rows):
        # In SSD and DETR, the first or the last class stands for no object, and so wins nearly everywhere.
        for column in (column for column in (0, columns - 1) if (rows.argmax(1) == column).mean() > 0.7):
            if np.median(rows[:, column]) > 0.5:
                head = replace(head, assumed=f"{assumed}, with class {column} as the background", background=column)
    if model.holds_probabilities(scores):
        return head
    return replace(head, scores="sigmoid" if head.background is None else "softmax")
