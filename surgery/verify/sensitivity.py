"""Telling an error of the result from a place where the original itself is unsteady.

Noise is no input that a model was trained on. On it, a few values may jump when the input moves by
one step of FP16, as where two attention scores tie. No FP16 model can match those, so they prove nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from surgery.errors import listing
from surgery.graph.constants import Array
from surgery.graph.outline import Outline
from surgery.runtime.runner import open_runner
from surgery.verify.metric import Difference
from surgery.verify.reference import Comparison, Reference

_NUDGES, _STEP = 4, 2.0**-10
_JUMP = 0.01  # of a tensor's scale: ten times the nudge
_SLACK = 4  # an error is excused up to this many times the original's own movement
_ONE_IN = 1000  # of a tensor's values may be left out


class _Suspect:
    """An output that fails: each sample's answer and result, and how far off its unsteady values are."""

    def __init__(self, pairs: Mapping[int, tuple[Any, Any]]) -> None:
        self._pairs = pairs
        self._gaps = dict[int, Array]()  # over the sample's scale, and 0 where the original is steady

    def gap(self, index: int) -> float:
        want, got = self._pairs.get(index, (None, None))
        return float(np.abs(got - want).max()) / _scale(want) if _is_like(got, want) else 0.0

    def learn(self, index: int, nudged: Sequence[Any]) -> None:
        """From what the original gives where that sample is nudged."""
        want, got = self._pairs.get(index, (None, None))
        if all(_is_like(each, want) for each in (got, *nudged)):
            gap, moved = np.abs(got - want), np.max([np.abs(each - want) for each in nudged], axis=0)
            self._gaps[index] = np.where(gap <= _SLACK * moved, gap / _scale(want), 0)

    def judge(self, values: int) -> tuple[Difference, int]:
        """The difference without as many of the worst unsteady values as may be left out, and their number."""
        gaps = np.sort(np.concatenate([[_JUMP], *(each[each > _JUMP] for each in self._gaps.values())]))[::-1]
        most = gaps[min(values // _ONE_IN, len(gaps) - 1)]
        difference, count = Difference(), 0
        for index, (want, got) in self._pairs.items():
            if index in self._gaps:
                count += int(np.count_nonzero(unsteady := self._gaps[index] > most))
                got = np.where(unsteady, want, got)
            difference.add(want, got)
        return difference, count


def needs_more_noise(found: Comparison, tolerance: float) -> bool:
    """Whether an output fails that has too few values to show how rare the unsteady ones are."""
    return any(each.values < _ONE_IN and each.worst()[0] > tolerance for each in found.differences.values())


def without_the_unsteady(
    reference: Reference, chain: Sequence[Outline], tolerance: float = 0.0
) -> tuple[Comparison, str]:
    """The comparison without those values, and a notice of them, which is empty if there are none.

    The worst sample is looked into first, and no more once the tolerance holds.
    """
    pairs: dict[str, dict[int, tuple[Any, Any]]] = defaultdict(dict)

    def keep(index: int, key: str, expected: Any, actual: Any) -> Any:
        pairs[key][index] = expected, actual
        return actual

    whole = reference.compare(*chain, amend=keep)
    if not np.isfinite(whole.error):
        return whole, ""
    suspects = {key: _Suspect(pairs[key]) for key, each in whole.differences.items() if each.worst()[0] > tolerance}
    samples = list(reference.samples())
    gaps = [max((each.gap(index) for each in suspects.values()), default=0) for index in range(len(samples))]
    found, counts = replace(whole, differences=dict(whole.differences)), dict[str, int]()
    with open_runner(reference.outline, reference.stand_ins, busy=True) as runner:
        for index in sorted(range(len(samples)), key=gaps.__getitem__, reverse=True):
            if found.error <= tolerance or gaps[index] <= _JUMP:
                break
            rng = np.random.RandomState(index)
            nudged = list(runner.run_each(_nudged(samples[index], rng) for _ in range(_NUDGES)))
            for key, suspect in suspects.items():
                suspect.learn(index, [each.get(key) for each in nudged])
                found.differences[key], counts[key] = suspect.judge(whole.differences[key].values)
    if not (which := [f"{n} of {whole.differences[key].values} values of '{key}'" for key, n in counts.items() if n]):
        return whole, ""
    return found, (
        f"On {len(samples)} samples of noise, {listing(which)} move in the original itself when its input moves by one "
        f"FP16 step, so they were left out. With them the error is {whole.error:.2g}. "
        "Real samples say more: use --data."
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def _is_like(value: Any, answer: Any) -> bool:
    return _is_float(value) and _is_float(answer) and value.shape == answer.shape and bool(np.isfinite(answer).all())


def _scale(answer: Array) -> float:
    return float(np.abs(answer).max()) or 1.0


def _nudged(feeds: Mapping[str, Array], rng: np.random.RandomState) -> dict[str, Array]:
    return {
        name: (array * (1 + _STEP * rng.choice([-1, 1], array.shape))).astype(array.dtype)
        if _is_float(array)
        else array
        for name, array in feeds.items()
    }
