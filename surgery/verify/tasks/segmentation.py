"""Semantic segmentation: a class for each pixel, as scores, as a class map, or as the scores of one class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure, Outputs, Signature, Task
from surgery.verify.tasks.scores import rivalry, sigmoid
from surgery.verify.tasks.uncertainty import mean_iou

_TOLERATED = 0.5  # the standard deviation of the logits' errors
_TOLERATED_MASK = 0.15  # the error of a mask's probabilities, summed in squares and divided by the mask's area
_MOST_CLASSES = 4096
_IMAGE_CHANNELS = 4  # an output with no more channels than this may be an image, a flow or a depth map
_DECIDED = 0.7  # a mask has more than this share of its probabilities near 0 or 1, and a picture has not


@dataclass(frozen=True, kw_only=True)
class Segmentation(Task[Array, Array]):
    """A prediction is a class map. A tally is the intersection and the union for each class."""

    form: Literal["scores", "mask", "map"]
    categories: int
    axis: int = 1  # of the scores
    probabilities: bool = False

    name: ClassVar[str] = "segmentation"

    @property
    def usual_losses(self) -> tuple[float, ...]:
        return (7,)

    def predictions(self, outputs: Outputs) -> list[Array]:
        array = outputs[self.outputs[0]]
        if self.form == "scores":
            return list(array.argmax(self.axis))
        maps = array > 0.5 * self.probabilities if self.form == "mask" else array
        return [each.squeeze().astype(np.int64).clip(0, self.categories - 1) for each in maps]

    def tally(self, truth: Array, found: Array) -> Array:
        wanted, given, both = (
            np.bincount(each.ravel(), minlength=self.categories) for each in (truth, found, truth[truth == found])
        )
        return np.stack([both, wanted + given - both])[:, int(self.form == "mask") :]

    def measures(self, tallies: Sequence[Array]) -> list[Measure]:
        return mean_iou("IoU" if self.form == "mask" else "mean IoU", np.array(tallies))

    def harm(self, tally: Array) -> float:
        return float((tally[1] - tally[0]).sum())

    def importance(self, outputs: Outputs) -> dict[str, Array]:
        array = outputs[name := self.outputs[0]]
        if self.form == "map":
            return {}
        if self.form == "scores":
            return {name: rivalry(array, self.axis, probabilities=self.probabilities) / _TOLERATED}
        shares = array if self.probabilities else sigmoid(array)
        slope = np.ones_like(array) if self.probabilities else shares * (1 - shares)
        return {name: slope / (_TOLERATED_MASK * max(shares.sum(), array.size / 1000) ** 0.5)}


def as_segmentation(model: Signature, *, declared: bool) -> Segmentation | None:
    for name, shape in model.shapes.items():
        if len(shape) not in (3, 4):
            continue
        axis = 3 if len(shape) == 4 and shape[3] < min(shape[1:3]) and shape[1:3] == model.size else 1
        channels, first = shape[axis] if len(shape) == 4 else 1, model.samples[0][name]
        at_full_size = model.size == (shape[1:3] if axis == 3 else shape[-2:])
        if not (declared or at_full_size):
            continue
        if first.dtype.kind != "f":
            if channels == 1 and 0 <= first.min(initial=0) <= first.max(initial=0) < _MOST_CLASSES:
                if declared or first.dtype != np.uint8:
                    about = f"'{name}' is a class map"
                    return Segmentation(assumed=about, outputs=(name,), form="map", categories=_MOST_CLASSES)
            continue
        probabilities = model.holds_probabilities(name)
        if declared or _look_like_scores(first, axis, channels, probabilities):
            kind = "probabilities" if probabilities else "logits"
            of_what = f"{channels} classes" if channels > 1 else f"a mask, which is cut at {0.5 * probabilities:g}"
            return Segmentation(
                assumed=f"'{name}' holds the {kind} of {of_what}",
                outputs=(name,),
                class_names=model.class_names,
                form="scores" if channels > 1 else "mask",
                categories=max(channels, 2),
                axis=axis,
                probabilities=probabilities,
            )
    return None


def _look_like_scores(array: Array, axis: int, channels: int, probabilities: bool) -> bool:
    if channels == 1:
        return probabilities and bool((np.abs(array - 0.5) > 0.45).mean() > _DECIDED)
    if probabilities:
        return bool(np.allclose(array.sum(axis), 1, atol=0.01))
    # The best class of a segmentation forms regions, and stands clear of the others.
    best, margin = array.argmax(axis), np.diff(np.sort(array, axis).take([-2, -1], axis), axis=axis)
    return bool(channels > _IMAGE_CHANNELS and (best[..., 1:] == best[..., :-1]).mean() > 0.9 and np.median(margin) > 1)
