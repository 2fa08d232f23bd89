"""Text recognition: class scores for each step along a line, which are decoded as CTC's best path."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure, Outputs, Signature, Task
from surgery.verify.tasks.scores import rivalry
from surgery.verify.tasks.uncertainty import share_of_trials

Line = tuple[int, ...]
_TOLERATED = 4.0  # the standard deviation of the logits' errors
_FEWEST_STEPS, _FEWEST_CLASSES = 4, 10
_BLANK_SHARE = 0.25  # of the steps; a CTC model gives the blank at more of them


@dataclass(frozen=True, kw_only=True)
class TextRecognition(Task[Line, float]):
    """A tally is how alike two lines are, from 0 to 1. Spaces are ignored where they are known, as PaddleOCR does."""

    blank: int
    time_first: bool
    probabilities: bool

    name: ClassVar[str] = "text"

    @property
    def usual_losses(self) -> tuple[float, ...]:
        return (5,)

    def predictions(self, outputs: Outputs) -> list[Line]:
        paths = outputs[self.outputs[0]].argmax(2)
        merged = (path[np.append(True, path[1:] != path[:-1])] for path in (paths.T if self.time_first else paths))
        return [tuple(int(index) for index in path if index != self.blank) for path in merged]

    def tally(self, truth: Line, found: Line) -> float:
        lines = ([index for index in line if self.class_name(index) != " "] for line in (truth, found))
        return difflib.SequenceMatcher(None, next(lines), next(lines)).ratio()

    def measures(self, tallies: Sequence[float]) -> list[Measure]:
        return [share_of_trials("lines read alike", tallies.count(1), len(tallies))]

    def harm(self, tally: float) -> float:
        return 1 - tally

    def importance(self, outputs: Outputs) -> dict[str, Array]:
        weights = rivalry(outputs[self.outputs[0]], 2, probabilities=self.probabilities, temperature=2)
        return {self.outputs[0]: weights / _TOLERATED}

    def spelled(self, line: Line) -> str:
        return "".join(map(self.class_name, line)) if self.class_names else " ".join(map(str, line))


def as_text_recognition(model: Signature, *, declared: bool) -> TextRecognition | None:
    for name, shape in model.shapes.items():
        if len(shape) != 3 or max(shape[:2]) < _FEWEST_STEPS or shape[2] < (2 if declared else _FEWEST_CLASSES):
            continue
        if model.samples[0][name].dtype.kind != "f":  # a class map has the same rank
            continue
        best = model.stacked(name).argmax(-1)
        blank = max((0, shape[2] - 1), key=lambda index: (best == index).sum())
        is_a_line = model.size is not None and model.size[1] >= 2 * model.size[0] and max(shape[:2]) <= model.size[1]
        if declared or (is_a_line and len(model.shapes) == 1 and _BLANK_SHARE < (best == blank).mean() < 1):
            # PaddleOCR stores its characters without the blank, which comes first, and the space, which comes last.
            characters = ["", *model.metadata.get("character", "").splitlines(), " "]
            return TextRecognition(
                assumed=f"'{name}' holds CTC scores for {max(shape[:2])} steps, with the blank as class {blank}",
                outputs=(name,),
                class_names=characters if blank == 0 and len(characters) - shape[2] in (0, 1) else (),
                blank=blank,
                time_first=shape[0] > shape[1],
                probabilities=model.holds_probabilities(name),
            )
    return None
