"""What a pass did, and the hooks through which a run shows its progress."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Approximation:
    """One function that was replaced by a form that is only close to it."""

    node: str
    function: str
    form: str
    range_of: str  # "input", or for a normalization "deviation"
    range: tuple[float, float]  # where the form holds
    measured_range: tuple[float, float] | None  # what the samples reached
    worst_error: float  # in FP16, over the range, as a share of max(|exact result|, error_floor)
    error_floor: float


@dataclass
class PassReport:
    name: str
    changes: Counter[str] = field(default_factory=Counter)  # how often each kind of change was made
    declines: dict[str, str] = field(default_factory=dict)  # by node name: "stays ... because ..."
    notes: list[str] = field(default_factory=list)
    nodes_before: int = 0
    nodes_after: int = 0
    seconds: float = 0.0
    approximations: list[Approximation] = field(default_factory=list)

    def changed(self, what: str, times: int = 1) -> None:
        if times:
            self.changes[what] += times

    def declined(self, node: str, sentence: str) -> None:
        self.declines[node] = sentence

    def note(self, sentence: str) -> None:
        self.notes.append(sentence)


class Observer:
    """Told of a run as it goes. This one ignores everything; override what you need."""

    def working(self, task: str, done: int = 0, total: int | None = None) -> None:
        """A task began, or got further."""

    def finished(self, report: PassReport) -> None:
        """A pass ended."""

    def notice(self, sentence: str) -> None:
        """Something that the user should know, though the run goes on."""
