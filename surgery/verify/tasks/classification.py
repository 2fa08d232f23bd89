"""Classification: one vector of class scores for each item."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from surgery.data.labels import Classes, Label
from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure, Outputs, Signature, Task
from surgery.verify.tasks.scores import rivalry, softmax
from surgery.verify.tasks.uncertainty import share_of_trials

_TOLERATED = 0.5  # the standard deviation of the logits' errors
_FEWEST_CLASSES = 10  # fewer unnormalized numbers are as likely to be a regression
_CONFIDENT = 0.2  # the best class of a trained classifier usually has a higher probability, and an embedding's has not
_NEGATIVE = 0.2  # more than this share of logits is negative, unlike coordinates and pooled features


class Choice(NamedTuple):
    category: int
    probabilities: Array | None = None  # a label has none


class Verdict(NamedTuple):
    same: bool
    shift: float  # the probability that has moved to other classes


@dataclass(frozen=True, kw_only=True)
class Classification(Task[Choice, Verdict]):
    classes: int
    probabilities: bool

    name: ClassVar[str] = "classification"

    @property
    def usual_losses(self) -> tuple[float, ...]:
        return (10,)

    @property
    def labelled_classes(self) -> Classes:
        return Classes(self.classes, self.class_names)

    def predictions(self, outputs: Outputs) -> list[Choice]:
        rows = outputs[self.outputs[0]].reshape(-1, self.classes)
        shares = rows if self.probabilities else softmax(rows)
        return [Choice(int(row.argmax()), share) for row, share in zip(rows, shares, strict=True)]

    def tally(self, truth: Choice, found: Choice) -> Verdict:
        if truth.probabilities is None or found.probabilities is None:
            return Verdict(truth.category == found.category, 0)
        return Verdict(truth.category == found.category, float(np.abs(truth.probabilities - found.probabilities).sum()))

    def measures(self, tallies: Sequence[Verdict]) -> list[Measure]:
        return [share_of_trials("top-1 agreement", sum(each.same for each in tallies), len(tallies))]

    def harm(self, tally: Verdict) -> float:
        return tally.shift + 2 * (not tally.same)

    def importance(self, outputs: Outputs) -> dict[str, Array]:
        scores = outputs[self.outputs[0]]
        rows = [rivalry(row, 0, probabilities=self.probabilities) for row in scores.reshape(-1, self.classes)]
        return {self.outputs[0]: np.reshape(rows, scores.shape) / (_TOLERATED * len(rows) ** 0.5)}

    def labelled(self, label: Label) -> Choice | None:
        return None if label.category is None else Choice(label.category)

    def true_measures(self, tallies: Sequence[Verdict]) -> list[Measure]:
        return [share_of_trials("top-1 accuracy", sum(each.same for each in tallies), len(tallies))]


def as_classification(model: Signature, *, declared: bool) -> Classification | None:
    for name, shape in model.shapes.items():
        classes = max(shape[1:] or shape, default=0)
        if classes < 2 or np.prod(shape[1:] or shape) != classes or model.samples[0][name].dtype.kind != "f":
            continue
        rows, probabilities = model.stacked(name).reshape(-1, classes), model.holds_probabilities(name)
        if declared or (len(model.shapes) == 1 and _look_like_scores(rows, probabilities)):
            return Classification(
                assumed=f"'{name}' holds the {'probabilities' if probabilities else 'logits'} of {classes} classes",
                outputs=(name,),
                class_names=model.class_names,
                classes=classes,
                probabilities=probabilities,
            )
    return None


def _look_like_scores(rows: Array, probabilities: bool) -> bool:
    """A regression or an embedding must not pass for a classifier, as its largest number says nothing of its error."""
    if probabilities:
        return bool(np.allclose(rows.sum(1), 1, atol=0.01) and np.median(rows.max(1)) > 1.5 / rows.shape[1])
    varied, confident = len(set(rows.argmax(1))) >= min(len(rows), 3), np.median(softmax(rows).max(1)) > _CONFIDENT
    signed = (rows < 0).mean() > _NEGATIVE
    return bool(rows.shape[1] >= _FEWEST_CLASSES and varied and confident and signed)
