"""Finding a cheap set of layers whose FP16 meets a goal. Trying every set is out of reach, so it is greedy."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
_MOST_PRUNINGS = 32


def cheapest_set(harm: Mapping[T, float], cost: Mapping[T, float], meets: Callable[[frozenset[T]], bool]) -> set[T]:
    """The caller knows that no item is too few, and that all are enough. The result has been seen to meet the goal."""
    meets = functools.cache(meets)
    thrifty = sorted(harm, key=lambda item: -harm[item] / cost[item])
    found = []
    for order in (thrifty, sorted(harm, key=lambda item: -harm[item])):
        enough = bisect.bisect_left(range(len(order)), True, 1, key=lambda size: meets(frozenset(order[:size])))
        found.append(_pruned([item for item in reversed(thrifty) if item in order[:enough]], meets))
    return min(found, key=lambda items: sum(sorted(cost[item] for item in items)))


def _pruned(items: Sequence[T], meets: Callable[[frozenset[T]], bool]) -> set[T]:
    """Give back what is not needed, the dearest for its harm first. Runs that can go are taken in longer steps."""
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
