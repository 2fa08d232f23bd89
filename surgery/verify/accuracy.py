"""Measures how close a simulated model's outputs are to the original's, and whether that meets a goal."""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.usercode import blamed_on
from surgery.verify.tasks.base import Measure
from surgery.verify.tasks.scoring import TaskAccuracy

USUAL_SNR = 20.0  # decibels: the accuracy goal where the user gives none
BEFORE_THE_CHOICE = ", before the choice"  # ends the key of a tensor that is compared in place of reordered outputs

MOST_DECIBELS = 200.0  # stands for "no noise at all", and its negative for "not comparable": JSON has no infinity
_GAP = 32  # slices whose peaks are this far apart hold different quantities, such as pixels and scores


class Noise:
    """Accumulates one float tensor's signal and error energy over the samples."""

    def __init__(self) -> None:
        self._signal = self._error = 0.0
        self._slices: dict[tuple[int, int], Array] = {}  # by axis and length: each slice's peak, signal and error

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._error = math.inf
            return
        want, finite = expected.astype(float), np.isfinite(expected)
        with np.errstate(all="ignore"):
            error = np.where((want == actual) | (np.isnan(want) & np.isnan(actual)), 0, (want - actual) ** 2)
            signal, error = np.where(finite, want**2, 0), np.where(np.isnan(error), math.inf, error)
        self._signal, self._error = self._signal + float(signal.sum()), self._error + float(error.sum())
        for axis, length in enumerate(want.shape if want.ndim > 1 and want.size else ()):
            rest = tuple(other for other in range(want.ndim) if other != axis)
            sums = self._slices.setdefault((axis, length), np.zeros((3, length)))
            sums[0] = np.maximum(sums[0], np.sqrt(signal.max(rest)))
            sums[1:] += signal.sum(rest), error.sum(rest)

    @property
    def decibels(self) -> float:
        """The signal-to-noise ratio. If some slices are far smaller than the rest, theirs counts where it is worse."""
        found = [_decibels(self._signal, self._error)]
        for peaks, signal, error in self._slices.values():
            if (small := _small_slices(peaks)).any():
                found.append(_decibels(signal[small].sum(), error[small].sum()))
        return min(found)


def _small_slices(peaks: Array) -> Array:
    """Returns which slices lie below the last wide gap among these peaks."""
    ordered = np.sort(peaks[peaks > 0])
    return peaks <= ordered[:-1][(ordered[1:] > _GAP * ordered[:-1]) & (ordered[1:] > 1)].max(initial=-1)  # type: ignore[no-any-return]


def relative_weights(expected: Array) -> Array:
    """Returns weights under which an error as large as the tensor, or as its far smaller slices, has the norm 1."""
    sizes = np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0))
    weights = np.full(sizes.shape, 1 / (np.linalg.norm(sizes) or math.inf))
    for axis in range(sizes.ndim) if sizes.ndim > 1 else ():
        slices, own = np.moveaxis(sizes, axis, 0), np.moveaxis(weights, axis, 0)
        if (small := _small_slices(slices.reshape(len(slices), -1).max(1))).any():
            own[small] = np.maximum(own[small], 1 / np.linalg.norm(slices[small]))
    return weights.astype(np.float32)


def _decibels(signal: float, error: float) -> float:
    if error == 0 or signal == 0 or error == math.inf:
        return MOST_DECIBELS if error == 0 else -MOST_DECIBELS
    return max(min(10 * math.log10(signal / error), MOST_DECIBELS), -MOST_DECIBELS)


@dataclass(frozen=True)
class Accuracy:
    """The accuracy metrics of a simulated model, by output."""

    snr: dict[str, float] = field(default_factory=dict)  # in decibels, for the float outputs
    top1: dict[str, float] = field(default_factory=dict)  # the share of equal classes, or of equal integers
    metric: float | None = None  # the user's own
    task: TaskAccuracy | None = None

    @property
    def measures(self) -> Sequence[Measure]:
        return self.task.measures if self.task else ()

    @property
    def snr_of_outputs(self) -> list[str]:
        """The outputs that have a signal-to-noise ratio. The inputs of a final choice stand in for some."""
        return [name for name in self.snr if not name.endswith(BEFORE_THE_CHOICE)]

    def summary(self) -> dict[str, Any]:
        figures = {"snr": self.snr, "top1": self.top1, "metric": self.metric}
        return figures | ({"task": self.task.summary()} if self.task and self.measures else {})

    def lines(self) -> Iterator[str]:
        measured = self.task.task.outputs if self.task and self.measures else ()
        if self.task and measured:
            yield from self.task.lines()
            if ratios := [self.snr[name] for name in measured if name in self.snr]:
                yield f"signal-to-noise {min(ratios):.1f} dB{' at the noisiest of its outputs' * (len(ratios) > 1)}"
        for name in (name for name in self.snr | self.top1 if name not in measured):
            snr = [f"signal-to-noise {self.snr[name]:.1f} dB"] if name in self.snr else []
            top1 = [f"top-1 agreement {self.top1[name]:.1%}"] if name in self.top1 else []
            yield f"'{name}': {', '.join(snr + top1)}"
        if self.metric is not None:
            yield f"your metric: {self.metric:.4g}"
        elif not (self.snr or self.top1 or measured):
            yield "no output could be compared"

    def describe(self) -> str:
        return "; ".join(self.lines())


@dataclass(frozen=True)
class Goal:
    min_snr: float | None = None
    min_top1: float | None = None
    min_metric: float | None = None
    max_loss: float | None = None  # in the task's main measure. Its other measures are held in proportion
    snr_of: tuple[str, ...] = ()  # the outputs that `min_snr` is for, if not all

    @property
    def bounds(self) -> dict[str, float]:
        return {key: bound for key, bound in vars(self).items() if bound is not None and key != "snr_of"}

    def is_met(self, found: Accuracy, case: Literal["best", "likely", "worst"] = "likely") -> bool:
        """The best and the worst case are the ends of the confidence intervals of the task's measures."""
        snr = [ratio for name, ratio in found.snr.items() if name in self.snr_of or not self.snr_of]
        top1 = found.top1
        if found.task is not None and found.task.task.name == "classification":
            top1 = top1 | {name: 1 - found.measures[0].loss(case) / 100 + 1e-9 for name in found.task.task.outputs}
        figures = snr, top1.values(), [] if found.metric is None else [found.metric]
        bounds = self.min_snr, self.min_top1, self.min_metric
        if self.max_loss is not None and found.task is not None:
            usual = found.task.task.usual_losses
            for measure, own in zip(found.measures, usual, strict=False):
                if measure.loss(case) > self.max_loss * own / usual[0] + 1e-9:
                    return False
            if not found.measures:
                return False
        return all(bound is None or each >= bound for bound, some in zip(bounds, figures, strict=True) for each in some)

    def check_measurable(self, found: Accuracy) -> None:
        if self.max_loss is not None and not found.measures:
            why = "FP32 finds nothing in the samples that judge INT8" if found.task else "the task was not recognized"
            fix = "Give samples of what it will see" if found.task else "Name it with --task"
            raise SurgeryError(f"max_loss is in the task's own measure, and {why}. {fix}, or use min_snr.")
        if self.min_snr is not None and not found.snr:
            raise SurgeryError("min_snr needs a float output that can be simulated. Use min_top1 or a metric.")
        if self.min_top1 is not None and not found.top1:
            raise SurgeryError("min_top1 needs an output of class scores. Give calibrate a class_axis, or use min_snr.")

    def describe(self) -> str:
        return ", ".join(f"{key} {bound:g}" for key, bound in self.bounds.items())


@dataclass(frozen=True)
class Case:
    """One sample, with the original's outputs."""

    index: int  # its place in the data
    inputs: Mapping[str, Array]
    expected: Mapping[str, Any]


def compare(
    results: Iterable[tuple[Case, Mapping[str, Any]]],
    class_axis: int | None = None,
    metric: Any = None,
    reordered: Collection[str] = (),
) -> Accuracy:
    """Returns the accuracy metrics over all the samples. Only the user's metric sees the `reordered` outputs."""
    noises: dict[str, Noise] = defaultdict(Noise)
    equal: dict[str, Array] = defaultdict(lambda: np.zeros(2))
    score = None if metric is None else _Score(metric)
    for case, actual in results:
        for name, want, got in _tensors(case.expected, actual):
            if name in reordered:
                continue
            if want.dtype.kind == "f":
                noises[name].add(want, got)
                if (axis := _class_axis(want.shape, class_axis)) is None:
                    continue
                want, got = want.argmax(axis), got.argmax(axis) if got.shape == want.shape else got
            equal[name] += np.count_nonzero(want == got) if want.shape == got.shape else 0, want.size
        if score is not None:
            score.add(case, actual)
    top1 = {name: float(same / total) for name, (same, total) in equal.items() if total}
    snr = {name: noise.decibels for name, noise in noises.items()}
    return Accuracy(snr, top1, None if score is None else score.result())


def _tensors(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Iterator[tuple[str, Array, Array]]:
    for name, want in expected.items():
        if isinstance(want, np.ndarray) and isinstance(actual.get(name), np.ndarray):
            yield name, want, actual[name]


def _class_axis(shape: tuple[int, ...], given: int | None) -> int | None:
    """Returns the axis of the class scores. Unless one is `given`, each batch item must be a single vector."""
    if given is not None:
        return given if -len(shape) <= given < len(shape) and shape[given] > 1 else None
    long = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    return long[0] if len(long) == 1 and 0 not in shape else None


class _Score:
    """The user's metric: a function whose results are averaged, or a class with `update` and `compute`."""

    def __init__(self, metric: Any) -> None:
        with blamed_on("The metric"):
            self._gatherer = metric() if isinstance(metric, type) else None
            self._call: Callable[..., Any] = metric if self._gatherer is None else self._gatherer.update
            self._extras = {"index", "inputs"}.intersection(inspect.signature(self._call).parameters)
        self._total, self._count = 0.0, 0

    def add(self, case: Case, actual: Mapping[str, Any]) -> None:
        with blamed_on("The metric"):
            result = self._call(case.expected, actual, **{key: getattr(case, key) for key in self._extras})
            self._total += float(np.mean(result)) if self._gatherer is None else 0
        self._count += 1

    def result(self) -> float:
        with blamed_on("The metric"):
            score = self._total / self._count if self._gatherer is None else float(self._gatherer.compute())
        if not math.isfinite(score):
            raise SurgeryError(f"The metric gave {score}. Make it give a finite number, where higher is better.")
        return score
