"""The 95% confidence intervals of the measures, which follow from the number of samples."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.base import Measure

_Z = 1.96
_MOST_GROUPS = 16


def wilson(share: float, trials: float) -> tuple[float, float]:
    """Returns Wilson's interval for a share of so many trials. It has a width even if every trial came out alike."""
    extra = _Z**2 / trials
    middle, reach = share + extra / 2, math.sqrt(max(share * (1 - share), 0) * extra + extra**2 / 4)
    return max((middle - reach) / (1 + extra), 0), min((middle + reach) / (1 + extra), 1)


def jackknife(statistic: Callable[[Array], float], items: int) -> tuple[float, float, float]:
    """Returns a statistic of all items, and its interval. `statistic` takes a mask of items, and may give NaN."""
    groups = min(items, _MOST_GROUPS)
    value = statistic(np.ones(items, bool))
    without = np.array([statistic(np.arange(items) % groups != group) for group in range(groups)] if groups > 1 else [])
    if groups < 2 or np.isnan(without).any():
        return value, -math.inf, math.inf
    freedom = groups - 1
    students_t = (
        _Z + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3 + 3 / freedom**5
    )  # within 2% of the exact quantile
    reach = students_t * math.sqrt(freedom * without.var())
    return value, value - reach, value + reach


def share_of_trials(name: str, successes: float, trials: float) -> Measure:
    return in_percent(name, successes / trials, *wilson(successes / trials, trials))


def in_percent(name: str, value: float, low: float, high: float) -> Measure:
    return Measure(name, 100 * float(value), 100 * max(float(low), 0), 100 * min(float(high), 1))


def mean_iou(name: str, counts: Array) -> list[Measure]:
    """`counts` has the intersection and the union for each item and class. A class counts as far as it is present."""

    def statistic(kept: Array) -> float:
        both, either = counts[kept].sum(0)
        # A few stray pixels of a class would otherwise count as much as a whole object.
        weights = np.minimum(either, either.sum() / 100)
        return float(weights @ (both / np.maximum(either, 1)) / weights.sum()) if either.any() else math.nan

    return [in_percent(name, *jackknife(statistic, len(counts)))] if counts.any() else []


def mean_distance(name: str, sums: Array, farthest: float) -> list[Measure]:
    """`sums` has the total distance and the number of points for each item."""

    def statistic(kept: Array) -> float:
        total, points = sums[kept].sum(0)
        return float(total / points) if points else math.nan

    if not sums[:, 1].any():
        return []
    value, low, high = jackknife(statistic, len(sums))
    return [Measure(name, value, max(low, 0), min(high, max(farthest, value)), "px")]
