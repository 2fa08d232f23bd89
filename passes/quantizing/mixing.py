"""Chooses the layers that go back to FP16 for the accuracy goal, by simulating points along their ranking."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from surgery.errors import SurgeryError, VerificationError, count, listing
from surgery.quant import QAT_HINT
from surgery.quant.layers import Layer
from surgery.quant.outcome import Tradeoff
from surgery.quant.search import Move
from surgery.verify.accuracy import Accuracy, Goal

_NOTICEABLE = 0.85  # a point is worth simulating if it has at most this share of the last point's noise
_PRICE = 5  # while the default goal is in doubt, each percent of latency must take away this many percent of the noise
_MOST_SLOWDOWN = 1.15
_MOST_CHANCE = 2.5  # times the default goal. A larger loss is not put down to chance while FP16 layers can still help
_SAFE_NOISE = 0.3  # of the noise that the default goal allows. No time is spent on going below it
_EXPLORED = (1.1, 1.3, 1.8)  # times the latency in INT8, for the points that a report shows


@dataclass
class Mixer:
    """Each point is the number of layers in FP16, counted from the top of the ranking."""

    layers: Sequence[Layer]
    rank: Callable[[], tuple[float, Sequence[Move]]]  # it is only called if a layer may have to move
    simulate: Callable[[frozenset[Layer]], Accuracy]
    latency_ms: Callable[[frozenset[Layer]], float | None]
    _simulated: dict[int, Accuracy] = field(default_factory=dict)

    @functools.cached_property
    def _ranking(self) -> tuple[list[Layer], dict[int, float]]:
        """The layers in order, and the predicted noise at the points that are far enough apart to be simulated."""
        (noise, moves), order = self.rank(), list[Layer]()
        points = {0: noise}
        for move in moves:
            order += move.layers
            if move.noise <= _NOTICEABLE * noise and len(order) < len(self.layers):
                points[len(order)] = noise = move.noise
        return order, points

    def in_fp16(self, point: int) -> frozenset[Layer]:
        return frozenset(self.layers if point >= len(self.layers) else self._ranking[0][:point] if point else ())

    def accuracy(self, point: int) -> Accuracy:
        if point not in self._simulated:
            self._simulated[point] = self.simulate(self.in_fp16(point))
        return self._simulated[point]

    def requested(self, point: int) -> int:
        if point and point >= len(self.layers):
            raise SurgeryError(
                f"fp16_layers is {point}, and only {count(len(self.layers), 'layer')} can be in INT8. "
                "Give a smaller number, or use --precision fp16."
            )
        return point

    def choose(self, goal: Goal, *, is_default: bool, fix: str) -> int:
        """Returns the first point that meets the goal. A miss that the samples cannot tell from chance never fails."""
        in_int8 = self.accuracy(0)
        in_doubt = is_default and not goal.is_met(in_int8, "worst")
        first = self._cheap_point() if in_doubt and in_int8.measures else 0
        # The interval must reach the goal, and the figure itself this bound.
        bound = replace(goal, max_loss=goal.max_loss and _MOST_CHANCE * goal.max_loss) if is_default else goal

        def meets(point: int) -> bool:
            return goal.is_met(self.accuracy(point), "best") and bound.is_met(self.accuracy(point))

        if meets(first):
            return first
        if goal.is_met(self.accuracy(len(self.layers)), "best"):
            if (found := _first([point for point in self._ranking[1] if point >= first], meets)) is not None:
                return found
            tried = (point for point in sorted(self._simulated) if point < len(self.layers))
            if close := [point for point in tried if goal.is_met(self._simulated[point], "best")]:
                return min(close, key=lambda point: self._simulated[point].measures[0].loss())
        raise VerificationError(
            f"The accuracy goal ({goal.describe()}) cannot be met with any layer in INT8.\n"
            f"Simulated in INT8: {self.accuracy(0).describe()}.\n"
            f"Simulated in FP16: {self.accuracy(len(self.layers)).describe()}.\n"
            f"The layers most at fault are {listing(self.most_at_fault(), 5)}. {QAT_HINT}\n"
            f"Nothing was written. {fix}, or use --precision fp16."
        )

    def most_at_fault(self) -> list[str]:
        """Returns the layers whose moves take away the most noise, whatever they cost."""
        noise, moves = self.rank()
        saved = -np.diff([noise, *(move.noise for move in moves)])
        worst = sorted(zip(saved, moves, strict=True), key=lambda pair: -pair[0])
        return [layer.name for share, move in worst if share >= worst[0][0] / 10 for layer in move.layers]

    def _cheap_point(self) -> int:
        """Returns the point up to which FP16 layers take away much noise for little time, by the prediction alone."""
        points, least = self._ranking[1], self.latency_ms(frozenset())

        def slowdown(point: int) -> float:
            return (self.latency_ms(self.in_fp16(point)) or 0) / least if least else 1 + point / len(self.layers)

        hopeful = itertools.takewhile(lambda point: slowdown(point) <= _MOST_SLOWDOWN, points)
        return min(hopeful, key=lambda point: max(points[point], _SAFE_NOISE) * slowdown(point) ** _PRICE)

    def _within(self, factor: float) -> int:
        """Returns the last point whose latency is within this factor of the first's."""
        points, least = list(self._ranking[1]), self.latency_ms(frozenset())
        if least is None:
            return points[bisect.bisect(points, (factor - 1) * len(self.layers)) - 1]
        end = bisect.bisect(points, least * factor, key=lambda point: self.latency_ms(self.in_fp16(point)) or 0)
        return points[max(end - 1, 0)]

    def tradeoffs(self, *, explore: bool) -> list[Tradeoff]:
        """Returns the points that were simulated. With `explore`, they include a few more, and all-FP16."""
        for point in (0, *map(self._within, _EXPLORED), len(self.layers)) if explore else ():
            self.accuracy(point)
        return [
            Tradeoff(point, self.latency_ms(self.in_fp16(point)), _lean(accuracy), all_fp16=point == len(self.layers))
            for point, accuracy in sorted(self._simulated.items())
        ]


def _lean(accuracy: Accuracy) -> Accuracy:
    return accuracy if accuracy.task is None else replace(accuracy, task=replace(accuracy.task, worst=()))


def _first(points: Sequence[int], meets: Callable[[int], bool]) -> int | None:
    """Returns the first point that meets the goal, which `points[0]` misses. Steps double, as it is usually near."""
    missed = 0
    while missed < len(points) - 1:
        index = min(2 * missed + 1, len(points) - 1)
        if meets(points[index]):
            return points[bisect.bisect_left(points, True, missed + 1, index, key=meets)]
        missed = index
    return None
