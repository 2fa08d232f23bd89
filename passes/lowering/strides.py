"""Works out how a chain of reshapes and transposes reorders the elements, and how to do the same in rank 4.

A chain is tracked as strides into its input. So whatever ranks it passes through, it reduces to a permutation of a few
factors of the input's size.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from surgery.passes.lowering.builder import largest_divisor

Shape = tuple[int, ...]
Factor = tuple[int, int]  # its size, and its stride in the input
_MAX_FACTORS = 7  # the search visits every order of them


@dataclass(frozen=True)
class Step:
    """A reshape to `shape`, then a transpose by `order`."""

    shape: Shape
    order: Shape


@dataclass(frozen=True)
class Shuffle:
    """The input's factors, in the order in which the result has them."""

    factors: tuple[Factor, ...]

    def merged(self) -> Shuffle:
        """Returns the same shuffle with factors that stay adjacent merged into one."""
        factors: list[Factor] = []
        for size, stride in self.factors:
            if factors and factors[-1][1] == size * stride:
                size *= factors.pop()[0]
            factors.append((size, stride))
        return Shuffle(tuple(factors))

    @property
    def moves(self) -> bool:
        return len(self.merged().factors) > 1

    def step(self) -> Step:
        """Returns the shuffle as one transpose, of any rank."""
        inputs = sorted(self.factors, key=lambda factor: -factor[1])
        return Step(tuple(size for size, _ in inputs), tuple(map(inputs.index, self.factors)))

    def within(self, batch: int) -> Shuffle | None:
        """Returns the shuffle of each sample, or None if it mixes or reorders the samples of the batch."""
        each = math.prod(size for size, _ in self.factors) // batch
        for factors in (self.factors, self.merged().factors):
            axes = _cut(factors, (batch, each))
            if axes is not None and Shuffle(axes[0]).merged().factors in ((), ((batch, each),)):
                return Shuffle(axes[1])
        return None


def _cut(factors: Sequence[Factor], shape: Shape) -> list[tuple[Factor, ...]] | None:
    """Returns the factors of each axis of a shape, or None if an axis ends in a factor that it does not divide."""
    pending, axes = deque(factors), []
    for wanted in shape:
        axis = []
        while wanted > 1:
            size, stride = pending.popleft() if pending else (wanted + 1, 0)
            if size > wanted and size % wanted == 0:
                pending.appendleft((size // wanted, stride))
                size, stride = wanted, stride * (size // wanted)
            if wanted % size:
                return None
            axis.append((size, stride))
            wanted //= size
        axes.append(tuple(axis))
    return axes


def shuffles_of(steps: Iterable[Step]) -> list[Shuffle]:
    """Returns the steps as the fewest shuffles: one, unless a reshape cuts across factors that have been moved."""
    return list(_shuffles_of(tuple(steps)))


@functools.lru_cache(maxsize=2**14)
def _shuffles_of(steps: tuple[Step, ...]) -> tuple[Shuffle, ...]:
    done: list[Shuffle] = []
    current = None
    for step in steps:
        whole = Shuffle(((math.prod(step.shape), 1),) if math.prod(step.shape) > 1 else ())
        current = current or whole
        axes = _cut(current.factors, step.shape) or _cut(current.merged().factors, step.shape)
        if axes is None:
            done.append(current)
            axes = _cut(whole.factors, step.shape) or []
        current = Shuffle(tuple(factor for axis in step.order for factor in axes[axis]))
    return tuple(each for each in (*done, current) if each is not None and each.moves)


@functools.lru_cache(maxsize=2**12)
def in_rank_4(shuffle: Shuffle, batch: int, limit: int, shapes: tuple[Shape, ...]) -> Sequence[Step] | None:
    """Returns the shuffle as the fewest rank-4 transposes that keep the batch and have no axis over the limit.

    A transpose that starts in the first of `shapes` and ends in the second, or does one of these, saves reshapes.
    """
    inner = shuffle.within(batch)
    if inner is None:
        return None
    single = []
    for shape, order in itertools.product(shapes, itertools.permutations((1, 2, 3))):
        if len(shape) == 4 and shape[0] == batch and max(shape[1:]) <= limit:
            for start in (shape, (batch, *(shape[order.index(axis) + 1] for axis in (1, 2, 3)))):
                step = Step(start, (0, *order))
                if [each.merged() for each in shuffles_of([step])] == [shuffle.merged()]:
                    single.append(step)
    if single:
        return [min(single, key=lambda step: (step.shape, tuple(step.shape[axis] for axis in step.order)) != shapes)]
    for finer in _refinements(inner, limit):
        if (path := _search(finer.step(), limit)) is not None:
            return [Step((batch, *step.shape), (0, *(axis + 1 for axis in step.order))) for step in path]
    return None


def _refinements(shuffle: Shuffle, limit: int) -> Iterator[Shuffle]:
    """Yields the shuffle with its largest factor split repeatedly, which gives the search more ways to group."""
    factors = list(shuffle.factors if len(shuffle.factors) < _MAX_FACTORS else shuffle.merged().factors)
    while len(factors) <= _MAX_FACTORS:
        if max(factors)[0] <= limit:
            yield Shuffle(tuple(factors))
        splits = [(size, stride, largest_divisor(size, math.isqrt(size))) for size, stride in factors]
        size, stride, inner = max(splits, key=lambda split: (split[2] > 1, split[0]))
        if inner == 1:
            return
        index = factors.index((size, stride))
        factors[index : index + 1] = [(size // inner, stride * inner), (inner, stride)]


@functools.lru_cache(maxsize=256)
def _search(goal: Step, limit: int) -> list[Step] | None:
    """Searches breadth first for the fewest steps. Each step cuts the factors into three runs and permutes them."""
    start = tuple(range(len(goal.shape)))
    paths: dict[Shape, list[Step]] = {start: []}
    pending = deque([start])
    while pending and goal.order not in paths:
        state = pending.popleft()
        for first, second in itertools.combinations(range(len(state)), 2):
            runs = state[:first], state[first:second], state[second:]
            shape = tuple(math.prod(goal.shape[factor] for factor in run) for run in runs)
            for order in itertools.permutations(range(3)) if max(shape) <= limit else ():
                if (reached := runs[order[0]] + runs[order[1]] + runs[order[2]]) not in paths:
                    paths[reached] = [*paths[state], Step(shape, order)]
                    pending.append(reached)
    return paths.get(goal.order)
