"""What a pass did, and the hooks through which a run shows its progress."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from surgery.reasons import Reason, as_reason


@dataclass(frozen=True)
class Approximation:
    """A record of one function that was replaced by an approximation."""

    node: str
    function: str
    form: str  # the name of the approximation
    range_of: str  # "input", or for a normalization "deviation"
    range: tuple[float, float]  # the range in which the approximation is valid
    measured_range: tuple[float, float] | None  # the range seen on the samples
    worst_error: float  # in FP16, over the range, as a share of max(|exact result|, error_floor)
    error_floor: float


@dataclass(frozen=True)
class Decline:
    """What became of a node or a weight that a pass left alone, and why."""

    outcome: str  # such as "stays FP32"
    reason: Reason

    def __str__(self) -> str:
        return f"{self.outcome} because {self.reason}"


@dataclass
class PassReport:
    name: str
    changes: Counter[str] = field(default_factory=Counter)  # how often each kind of change was made
    left_alone: dict[str, Decline] = field(default_factory=dict)  # by node name
    notes: list[str] = field(default_factory=list)
    nodes_before: int = 0
    nodes_after: int = 0
    seconds: float = 0.0
    approximations: list[Approximation] = field(default_factory=list)

    @property
    def declines(self) -> dict[str, str]:
        """Returns a sentence for each node that the pass left alone, by node name."""
        return {name: str(decline) for name, decline in self.left_alone.items()}

    def changed(self, what: str, times: int = 1) -> None:
        if times:
            self.changes[what] += times

    def declined(self, node: str, outcome: str, why: Reason | str) -> None:
        self.left_alone[node] = Decline(outcome, as_reason(why))

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)


class Observer:
    """Receives a run's progress events. This base class ignores them all; override the methods that you need."""

    def working(self, task: str, done: int = 0, total: int | None = None) -> None:
        """Called when a task starts or makes progress."""

    def finished(self, report: PassReport) -> None:
        """Called when a pass ends."""

    def notice(self, sentence: str) -> None:
        """Called with a warning for the user. The run continues."""
