"""Finds a cheap set of layers to move to FP16 to meet a goal. The search is greedy, as there are too many sets."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
_MOST_PRUNINGS = 32


def cheapest_set(
    sensitivity: Mapping[T, float], cost: Mapping[T, float], meets: Callable[[frozenset[T]], bool]
) -> set[T]:
    """Returns a cheap set that was seen to meet the goal. The empty set must miss it, and the full set must meet it."""
    meets = functools.cache(meets)
    by_benefit = sorted(sensitivity, key=lambda item: -sensitivity[item] / cost[item])
    found = []
    for order in (by_benefit, sorted(sensitivity, key=lambda item: -sensitivity[item])):
        enough = bisect.bisect_left(range(len(order)), True, 1, key=lambda size: meets(frozenset(order[:size])))
        found.append(_pruned([item for item in reversed(by_benefit) if item in order[:enough]], meets))
    return min(found, key=lambda items: sum(sorted(cost[item] for item in items)))


def _pruned(items: Sequence[T], meets: Callable[[frozenset[T]], bool]) -> set[T]:
    """Drops unneeded items, the costliest for its sensitivity first. Each success doubles the number tried at once."""
    kept, start, length = set(items), 0, 1
    for _ in range(_MOST_PRUNINGS):
        if start >= len(items):
            break
        fewer = kept.difference(items[start : start + length])
        if fewer and meets(frozenset(fewer)):
            kept, start, length = fewer, start + length, length * 2
        else:
            start, length = start + (length == 1), 1
    return kept
