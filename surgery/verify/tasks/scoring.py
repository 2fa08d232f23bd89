"""Accumulates a task's measures over the samples, against FP32 and against the user's labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from surgery.data.labels import Label
from surgery.verify.tasks.base import AnyTask, Measure, Outputs

_WORST = 4


@dataclass(frozen=True)
class Example:
    """One item of a sample, with what FP32 and INT8 make of it."""

    sample: int
    item: int  # its place in the batch
    inputs: Outputs
    fp32: Any
    int8: Any
    harm: float
    file: str | None = None  # the name of its image


@dataclass(frozen=True)
class TaskAccuracy:
    task: AnyTask
    measures: Sequence[Measure]  # against FP32
    labelled: int = 0  # the number of items that have a label
    of_fp32: Sequence[Measure] = ()  # against the labels
    of_int8: Sequence[Measure] = ()
    worst: Sequence[Example] = ()

    def lines(self) -> list[str]:
        lines = [f"{each.name}: {each.figure()}" for each in self.measures]
        return lines + [
            f"{before.name} on {self.labelled} labelled: {before.figure()} in FP32, {after.figure()} in INT8"
            for before, after in zip(self.of_fp32, self.of_int8, strict=False)
        ]

    def summary(self) -> dict[str, Any]:
        def listed(measures: Sequence[Measure]) -> list[dict[str, Any]]:
            return [{k: round(v, 3) if isinstance(v, float) else v for k, v in asdict(m).items()} for m in measures]

        found = {"name": self.task.name, "assumed": self.task.assumed, "measures": listed(self.measures)}
        labels = {"items": self.labelled, "fp32": listed(self.of_fp32), "int8": listed(self.of_int8)}
        return found | ({"labels": labels} if self.labelled else {})


class Scoreboard:
    def __init__(self, task: AnyTask) -> None:
        self._task, self._worst = task, list[Example]()
        self._tallies, self._of_fp32, self._of_int8 = list[Any](), list[Any](), list[Any]()

    def add(
        self, index: int, inputs: Outputs, expected: Outputs, actual: Outputs, labels: Sequence[Label | None]
    ) -> None:
        task = self._task
        finite = {name: np.nan_to_num(actual[name], posinf=0, neginf=0) for name in task.outputs}
        for item, (fp32, int8) in enumerate(zip(task.predictions(expected), task.predictions(finite), strict=True)):
            self._tallies.append(tally := task.tally(fp32, int8))
            self._worst.append(Example(index, item, inputs, fp32, int8, task.harm(tally)))
            self._worst = sorted(self._worst, key=lambda each: -each.harm)[:_WORST]
            label = labels[item] if item < len(labels) else None
            if label is not None and (truth := task.labelled(label)) is not None:
                self._of_fp32.append(task.tally(truth, fp32))
                self._of_int8.append(task.tally(truth, int8))

    def result(self) -> TaskAccuracy:
        task = self._task
        before, after = (task.true_measures(each) if each else [] for each in (self._of_fp32, self._of_int8))
        return TaskAccuracy(task, task.measures(self._tallies), len(self._of_fp32), before, after, self._worst)
