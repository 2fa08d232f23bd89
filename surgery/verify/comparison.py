"""The result of comparing two models, and a runner for the chain of parts of a split model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from surgery.graph.constants import Array
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import Probe, Runner, open_runner
from surgery.runtime.stubs import Stubs
from surgery.verify.metric import Difference
from surgery.verify.sets import LEAST_SHARE, Overlap


@dataclass
class Comparison:
    differences: dict[str, Difference] = field(default_factory=dict)  # by output's name, or by an inner tensor's role
    outputs: frozenset[str] = frozenset()
    broken: str = ""  # why the model could not be compared at all
    left_out: list[str] = field(default_factory=list)
    choices: dict[str, Overlap] = field(default_factory=dict)  # by node, if the original followed the model's choices
    own_rounding: dict[str, float] = field(default_factory=dict)  # the errors that rounding was measured to explain
    by_sample: dict[int, float] = field(default_factory=dict)  # each sample's largest error

    @property
    def errors(self) -> dict[str, float]:
        return {key: difference.worst()[0] for key, difference in self.differences.items()}

    def allowed(self, key: str, tolerance: float) -> float:
        return max(tolerance, self.own_rounding.get(key, 0.0))

    def excess(self, tolerance: float) -> float:
        """Returns the worst error as a multiple of what is allowed. The comparison passes if that is at most 1."""
        return math.inf if self.broken else max((excess for excess, _ in self._findings(tolerance)), default=0.0)

    def holds(self, tolerance: float) -> bool:
        return self.excess(tolerance) <= 1

    def describe(self, tolerance: float) -> str:
        return self.broken or max(self._findings(tolerance), key=lambda finding: finding[0])[1]

    def _findings(self, tolerance: float) -> Iterator[tuple[float, str]]:
        for key, error in self.errors.items():
            allowed = self.allowed(key, tolerance)
            bound = f" (the tolerance is {allowed:.3g})" if error < math.inf else ""
            subject = f"output {key!r}" if key in self.outputs else key
            excess = error / allowed if allowed else math.inf if error else 0.0
            yield excess, f"{subject} {self.differences[key].describe()}{bound}"
        for name, overlap in self.choices.items():
            yield overlap.share / max(tolerance, LEAST_SHARE), f"the choice of node '{name}' {overlap.describe()}"


@dataclass(frozen=True)
class Chain:
    """One model, or several of which each reads the outputs of those before it by name."""

    snapshots: Sequence[Snapshot]
    runners: Sequence[Runner]

    @property
    def left_out(self) -> set[str]:
        return {key for runner in self.runners for key in runner.left_out}

    @property
    def altered(self) -> list[str]:
        """The names of the original's plugin nodes that no part contains unchanged."""
        return [name for name in self.runners[0].cut.altered if all(name in r.cut.altered for r in self.runners)]

    def run_each(self, samples: Iterable[Mapping[str, Array]]) -> Iterator[dict[str, Any]]:
        return self.runners[0].run_each(samples) if len(self.runners) == 1 else map(self._run, samples)

    def _run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Returns the sample, together with the outputs of every part whose inputs are available."""
        known = dict[str, Any](feeds)
        for runner, snapshot in zip(self.runners, self.snapshots, strict=True):
            if all(value.name in known for value in snapshot.proto.graph.input):
                known |= runner.run(known)
        return known


@contextlib.contextmanager
def open_chain(
    snapshots: Sequence[Snapshot], stubs: Stubs, probe: Probe, *, few: bool, singly: bool = False
) -> Iterator[Chain]:
    """Opens a runner for each snapshot. With `singly`, each sample gets all the cores."""
    with contextlib.ExitStack() as stack:
        busy = len(snapshots) == 1 and not singly
        runners = [stack.enter_context(open_runner(each, stubs, probe, busy=busy, few=few)) for each in snapshots]
        yield Chain(snapshots, runners)
