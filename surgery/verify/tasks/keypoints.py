"""Keypoints of one object, as a heatmap for each point or as coordinates. A pose detector's are in `detection`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure, Outputs, Signature, Task
from surgery.verify.tasks.uncertainty import mean_distance

DISTANCE = "keypoint distance"
_USUAL_SHARE = 0.01  # of the input's longer side
_VISIBLE = 0.3  # of the highest peak, or as a point's own confidence
_TOLERATED = 0.05  # the error of a heatmap near its peak, as a share of that peak
_NORMALIZED = 2.0  # coordinates that are all smaller than this are shares of the input's size


def usual_distance(size: tuple[int, int]) -> float:
    return round(_USUAL_SHARE * max(size), 1)


def visible(points: Array) -> Array:
    """Returns the x and y of the points that are confident enough to count."""
    places: Array = points[points[..., 2] >= _VISIBLE][:, :2]
    return places


def distances(truth: Array, found: Array) -> Array:
    """Returns the total distance, and the number of points. A point is x, y and its confidence."""
    counted = truth[..., 2] >= _VISIBLE
    return np.array([np.linalg.norm(truth[..., :2] - found[..., :2], axis=-1)[counted].sum(), counted.sum()], float)


@dataclass(frozen=True, kw_only=True)
class Keypoints(Task[Array, Array]):
    size: tuple[int, int]
    columns: int = 0  # the numbers for each point, or 0 for heatmaps
    normalized: bool = False

    name: ClassVar[str] = "keypoints"

    @property
    def usual_losses(self) -> tuple[float, ...]:
        return (usual_distance(self.size),)

    @property
    def gives_coordinates(self) -> bool:
        return self.columns > 0

    def predictions(self, outputs: Outputs) -> list[Array]:
        return list(map(self._of_coordinates if self.columns else self._of_heatmaps, outputs[self.outputs[0]]))

    def _of_coordinates(self, array: Array) -> Array:
        places = array.reshape(-1, self.columns)[:, :2] * (self.size[::-1] if self.normalized else 1)
        return np.column_stack([places, np.ones(len(places))])

    def _of_heatmaps(self, maps: Array) -> Array:
        flat, (height, width) = maps.reshape(len(maps), -1), maps.shape[1:]
        rows, columns = np.divmod(flat.argmax(1), width)
        peaks = flat.max(1)
        confidence = peaks / peaks.max() if peaks.max() > 0 else np.ones(len(peaks))
        return np.column_stack(
            [(columns + 0.5) * self.size[1] / width, (rows + 0.5) * self.size[0] / height, confidence]
        )

    def tally(self, truth: Array, found: Array) -> Array:
        return distances(truth, found)

    def measures(self, tallies: Sequence[Array]) -> list[Measure]:
        return mean_distance(DISTANCE, np.array(tallies), math.hypot(*self.size))

    def harm(self, tally: Array) -> float:
        return float(tally[0] / max(tally[1], 1))

    def importance(self, outputs: Outputs) -> dict[str, Array]:
        array = outputs[name := self.outputs[0]]
        if self.columns:
            pixels = max(self.size) if self.normalized else 1
            return {name: np.full_like(array, pixels / (usual_distance(self.size) * array.size**0.5))}
        heights = array - np.median(array, (2, 3), keepdims=True)
        near, peak = heights.clip(0), max(float(heights.max()), 1e-12)
        return {name: near / (max(float(np.linalg.norm(near)), 1e-12) * _TOLERATED * peak)}


def as_keypoints(model: Signature) -> Keypoints | None:
    """Heatmaps and coordinates look like many other outputs, so this task is never assumed."""
    for name, shape in model.shapes.items() if model.size is not None else ():
        assert model.size is not None
        if len(shape) == 4 and min(shape[2:]) > 3:
            about = f"'{name}' holds a heatmap for each of {shape[1]} points"
            return Keypoints(assumed=about, outputs=(name,), size=model.size)
        columns = 3 if len(shape) > 2 and shape[-1] == 3 else 2
        if (len(shape) == 2 and shape[1] % 2 == 0) or (len(shape) > 2 and shape[-1] == columns):
            normalized = bool(np.abs(model.stacked(name).reshape(-1, columns)[:, :2]).max() < _NORMALIZED)
            unit = "shares of the input's size" if normalized else "pixels"
            about = f"'{name}' holds the x and y of {math.prod(shape[1:]) // columns} points, in {unit}"
            return Keypoints(assumed=about, outputs=(name,), size=model.size, columns=columns, normalized=normalized)
    return None
