"""What an application must know of a converted model besides its tensors: its preprocessing and its task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.data.dataset import Dataset
from surgery.data.declaration import Preprocessing, implies_yolo
from surgery.data.noise import noise
from surgery.data.samples import Input
from surgery.deploy.converted import Converted
from surgery.deploy.manifest import CameraRecord
from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.inference.deployment import DYNAMIC
from surgery.passes.quantizing.options import Int8Options
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.recognition import task_from_outputs

RECOGNIZED_ON = 4  # samples


def preprocessing_of(converted: Converted, given: Mapping[str, Any]) -> Preprocessing:
    """Returns the `given` keys, or else what the conversion declared. It has no keys if nothing is known."""
    manifest, chosen = converted.manifest, Preprocessing.parse(given, "--preprocess")
    if manifest.camera:
        if chosen.image_keys:
            raise SurgeryError(f"{converted.path.name} was converted with its preprocessing. Leave --preprocess out.")
        return _of_frames(manifest.camera[0])
    data = manifest.pipeline.get("data")
    stored = {key: data[key] for key in Preprocessing.model_fields if key in data} if isinstance(data, dict) else {}
    if chosen.image_keys or stored:
        return chosen if chosen.image_keys else Preprocessing.parse(stored, "the manifest's data")
    return Preprocessing(preset="yolo") if implies_yolo(converted.whole.model.metadata_props) else chosen


def _of_frames(camera: CameraRecord) -> Preprocessing:
    """Returns what a camera's model leaves to the application, which is to fit the frame and keep its bytes."""
    keys = {key: value for key, value in camera.resize.items() if key != "cover"}
    keys |= {"channels": camera.order, "layout": "nhwc", "range": 255, "mean": 0, "std": 1}
    has_margin = camera.resize.get("cover", keys.get("size")) != keys.get("size")  # only this preset has one
    return Preprocessing.parse(keys | ({"preset": "imagenet"} if has_margin else {}), "the manifest's camera")


def inputs_of(converted: Converted) -> list[Input]:
    return [
        Input(
            each.name,
            ir.DataType.from_numpy(np.dtype(each.dtype)),
            None if each.shape is None else ir.Shape([None if size == DYNAMIC else size for size in each.shape]),
        )
        for each in converted.deployment.inputs
    ]


def samples_for(converted: Converted, dataset: Dataset | None) -> Iterator[dict[str, Array]]:
    """Yields a dataset's samples, or else noise, in the very types that a session takes."""
    inputs = inputs_of(converted)
    for feeds in noise(inputs) if dataset is None else dataset.read(inputs):
        yield {each.name: np.asarray(feeds[each.name], each.dtype.numpy()) for each in inputs}


def widened(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Returns FP16 outputs as FP32, in which sums and products do not overflow."""
    return {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in outputs.items()}


def declared_task(converted: Converted, given: str | None) -> str:
    """Returns the task that the user names now, or else the one that was named for INT8, or else "auto"."""
    entries = (entry.get("calibrate") for entry in converted.manifest.pipeline.get("passes", ()))
    stored = next((options.get("task") for options in entries if isinstance(options, dict)), None)
    return Int8Options.parse({"task": given or (stored if stored != "none" else None) or "auto"}, "--task").task


def task_for(
    converted: Converted, feeds: Mapping[str, Array], outputs: Sequence[Mapping[str, Array]], declared: str
) -> AnyTask | None:
    if declared == "none":
        return None
    return task_from_outputs(converted.whole.model, feeds, list(map(widened, outputs)), declared)
