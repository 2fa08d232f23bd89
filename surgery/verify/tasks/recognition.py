"""Recognizes a model's task from its metadata and from its outputs on a few samples."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, listing
from surgery.graph.choices import after_choices
from surgery.graph.constants import Array
from surgery.graph.shapes import show
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import open_runner
from surgery.runtime.stubs import Stubs
from surgery.verify.tasks.base import AnyTask, Signature
from surgery.verify.tasks.classification import as_classification
from surgery.verify.tasks.detection import as_detection
from surgery.verify.tasks.keypoints import as_keypoints
from surgery.verify.tasks.segmentation import as_segmentation
from surgery.verify.tasks.text import as_text_recognition

_LONGEST_NAMES = 2**20  # characters
_EXPECTED = {
    "classification": "one vector of class scores for each item",
    "detection": "an image input, and boxes with scores in a layout that the INT8 guide lists",
    "segmentation": "scores or a class for each pixel",
    "keypoints": "an image input, and heatmaps, coordinates or an Ultralytics pose head",
    "text": "CTC scores for each step of a line",
}


def task_of(model: ir.Model, samples: Iterable[Mapping[str, Array]], declared: str) -> AnyTask | None:
    """Returns the task that the user has `declared`. For "auto", it is None unless a few samples leave little doubt."""
    if declared == "none":
        return None
    few = list(samples)
    with open_runner(Snapshot.of(model), Stubs(), busy=True) as runner:
        names = [value.name or "" for value in model.graph.outputs]
        outputs = [
            {name: found[name] for name in names if isinstance(found.get(name), np.ndarray)}
            for found in runner.run_each(few)
        ]
    return task_from_outputs(model, few[0], outputs, declared)


def task_from_outputs(
    model: ir.Model, feeds: Mapping[str, Array], outputs: Sequence[Mapping[str, Array]], declared: str
) -> AnyTask | None:
    """As `task_of`, for a model that has been run already. `feeds` are those of any one sample."""
    chosen = {value.name for value in after_choices(model.graph) if value.dtype == ir.DataType.UINT8}
    # Bytes that follow an ArgMax or a comparison are classes, and not a picture.
    outputs = [{name: x.astype(np.int64) if name in chosen else x for name, x in each.items()} for each in outputs]
    size = next(filter(None, (image_size(array.shape) for array in feeds.values())), None)
    metadata = dict(model.metadata_props)
    return recognize(Signature(size, metadata, _class_names(metadata), outputs), declared)


def recognize(model: Signature, declared: str) -> AnyTask | None:
    is_usable = bool(model.shapes) and all(np.isfinite(x).all() for each in model.samples for x in each.values())
    task = _matching(model, declared) if is_usable else None
    if task is None and declared != "auto":
        outputs = listing(f"'{name}' ({show(shape)})" for name, shape in model.shapes.items())
        raise SurgeryError(
            f"The task {declared} needs {_EXPECTED[declared]}, with finite values. The outputs that can be computed "
            f"are {outputs or 'none'}. Name another task, or leave it out. "
            "For INT8, you can give calibrate a metric of your own."
        )
    return task


def _matching(model: Signature, declared: str) -> AnyTask | None:
    detection = as_detection(model, declared=declared == "detection")
    if declared == "auto":
        if detection is not None or model.size is None:
            return detection or as_classification(model, declared=False)
        return (
            as_classification(model, declared=model.metadata.get("task") == "classify")
            or as_text_recognition(model, declared=False)
            or as_segmentation(model, declared=False)
        )
    if declared == "keypoints":
        return replace(detection, details_first=True) if detection and detection.head.points else as_keypoints(model)
    if declared == "segmentation":
        if detection and detection.head.prototypes:
            return replace(detection, details_first=True)
        return as_segmentation(model, declared=True)
    if declared == "text":
        return as_text_recognition(model, declared=True)
    return detection if declared == "detection" else as_classification(model, declared=True)


def image_size(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Returns the height and width of an input that has the shape of an image, or of a batch of them."""
    if len(shape) not in (3, 4) or (len(shape) == 3 and 3 not in (shape[0], shape[2])):
        return None
    if shape[-3] not in (1, 3) and shape[-1] in (1, 3):
        return shape[-3], shape[-2]
    return (shape[-2], shape[-1]) if shape[-3] in (1, 3, 4) else None  # a camera's packed pixels have 4 channels


def _class_names(metadata: Mapping[str, str]) -> list[str]:
    """Reads the names as Ultralytics stores them: a Python dict by index, or a list."""
    try:
        names = ast.literal_eval(metadata.get("names", "")[:_LONGEST_NAMES])
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return []
    return list(map(str, names.values() if isinstance(names, dict) else names if isinstance(names, list) else ()))
