"""What every task provides: how outputs become predictions, and how two sets of predictions are compared."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import numpy as np

from surgery.data.labels import Classes, Label
from surgery.graph.constants import Array

Outputs: TypeAlias = Mapping[str, Array]
Prediction = TypeVar("Prediction")
Tally = TypeVar("Tally")


@dataclass(frozen=True)
class Measure:
    """A figure with its 95% confidence interval. A share is in percent, and a distance in the input's pixels."""

    name: str
    value: float
    low: float
    high: float
    unit: Literal["%", "px"] = "%"

    def loss(self, case: Literal["best", "likely", "worst"] = "likely") -> float:
        """Returns how far it is from perfect, in points or pixels. The other cases are the ends of its interval."""
        losses = [100 - each if self.unit == "%" else each for each in (self.value, self.low, self.high)]
        return {"likely": losses[0], "best": min(losses), "worst": max(losses)}[case]

    def figure(self) -> str:
        digits, unit = (1, "%") if self.unit == "%" else (2, " px")
        return f"{self.value:.{digits}f}{unit} ({self.low:.{digits}f} to {self.high:.{digits}f})"


@dataclass(frozen=True)
class Signature:
    """What a model says of itself, and its outputs on a few samples."""

    size: tuple[int, int] | None  # the height and width of its image input, if it has one
    metadata: Mapping[str, str]
    class_names: Sequence[str]  # from the metadata, or empty
    samples: Sequence[Outputs]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.samples[0].items()}

    def stacked(self, name: str) -> Array:
        """Returns an output of the samples in which it has the same shape as in the first."""
        return np.stack([each[name] for each in self.samples if each[name].shape == self.shapes[name]])

    def holds_probabilities(self, name: str) -> bool:
        return all(((each[name] >= 0) & (each[name] <= 1.001)).all() for each in self.samples)


@dataclass(frozen=True, kw_only=True)
class Task(ABC, Generic[Prediction, Tally]):
    assumed: str  # how the outputs are read, as a phrase for the user
    outputs: tuple[str, ...]  # those that the measures account for
    class_names: Sequence[str] = ()

    name: ClassVar[str]

    @property
    def gives_coordinates(self) -> bool:
        return False

    @property
    def labelled_classes(self) -> Classes | None:
        """What its labels must name, or None if labels cannot be compared with its predictions."""
        return None

    @property
    @abstractmethod
    def usual_losses(self) -> tuple[float, ...]:
        """The default goal: the most that each of `measures` may lose."""

    @abstractmethod
    def predictions(self, outputs: Outputs) -> list[Prediction]:
        """Returns one prediction for each item of the batch."""

    @abstractmethod
    def tally(self, truth: Prediction, found: Prediction) -> Tally:
        """Reduces a pair of predictions to the little that the measures need."""

    @abstractmethod
    def measures(self, tallies: Sequence[Tally]) -> list[Measure]:
        """Returns the measures against FP32, the main one first. There are none if FP32 predicts nothing."""

    @abstractmethod
    def harm(self, tally: Tally) -> float:
        """Returns a number by which the items can be ranked, the worst highest."""

    @abstractmethod
    def importance(self, outputs: Outputs) -> dict[str, Array]:
        """Returns a weight for each output element.

        Errors whose weighted squares add up to 1 on a sample lose about as much as the default goal allows.
        """

    def labelled(self, label: Label) -> Prediction | None:
        """Returns the prediction that a label stands for, or None if it is not a label of this task."""
        return None

    def true_measures(self, tallies: Sequence[Tally]) -> list[Measure]:
        """Returns the measures of tallies whose truth came from `labelled`."""
        return []

    def class_name(self, index: int) -> str:
        return self.class_names[index] if 0 <= index < len(self.class_names) else f"class {index}"


AnyTask: TypeAlias = Task[Any, Any]
