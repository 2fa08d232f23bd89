"""Telling an error of the result from a place where the original itself is unsteady.

Noise is no input that a model was trained on. On it, a few values may jump when the input moves by
one step of FP16, as where two attention scores tie. No FP16 model can match those, so they prove nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from surgery.errors import listing
from surgery.graph.constants import Array
from surgery.graph.outline import Outline
from surgery.runtime.runner import open_runner
from surgery.verify.reference import Comparison, Reference

_NUDGES, _STEP = 4, 2.0**-10
_JUMP = 0.01  # of a tensor's scale: ten times the nudge
_SLACK = 4  # an error is excused up to this many times the original's own movement
_MOST = 0.001  # of a tensor's values


def without_the_unsteady(reference: Reference, chain: Sequence[Outline]) -> tuple[Comparison, str]:
    """The comparison without those values, and which they are. That is empty if there are none, or too many."""
    rng, movements = np.random.RandomState(0), list[dict[str, Array]]()
    with open_runner(reference.outline, reference.stand_ins, busy=True) as runner:
        for index, feeds in enumerate(reference.samples()):
            nudged = list(runner.run_each(_nudged(feeds, rng) for _ in range(_NUDGES)))
            movements.append(
                {
                    key: np.max([np.abs(each[key] - answer) for each in nudged], axis=0)
                    for key, answer in reference.answer(index).items()
                    if _is_float(answer) and all(_is_like(each[key], answer) for each in nudged)
                }
            )
    excused = Counter[str]()

    def amend(index: int, key: str, expected: Any, actual: Any) -> Any:
        if (moved := movements[index].get(key)) is None or not _is_like(actual, expected):
            return actual
        gap, jump = np.abs(actual - expected), _JUMP * np.abs(expected).max()
        unsteady = (gap > jump) & (gap <= _SLACK * moved)
        excused[key] += int(unsteady.sum())
        return np.where(unsteady, expected, actual)

    found = reference.compare(*chain, amend=amend)
    if any(times > _MOST * found.differences[key].values for key, times in excused.items()):
        return found, ""
    return found, listing(f"{n} of {found.differences[key].values} values of '{key}'" for key, n in (+excused).items())


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def _is_like(value: Any, answer: Array) -> bool:
    return _is_float(value) and value.shape == answer.shape and bool(np.isfinite(answer).all())


def _nudged(feeds: Mapping[str, Array], rng: np.random.RandomState) -> dict[str, Array]:
    return {
        name: (array * (1 + _STEP * rng.choice([-1, 1], array.shape))).astype(array.dtype)
        if _is_float(array)
        else array
        for name, array in feeds.items()
    }
