"""Chooses a gain for each channel, so that rounding the tensors and the weights that read them adds the least noise.

The noise is a sum of terms. With each maximum replaced by a high norm, it is convex in the logarithms of the gains. Its
derivative for each gain has a part that pushes the gain up and a part that pushes it down, and the solver multiplies
the gain by a small power of their ratio until they balance.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from surgery.graph.constants import Array
from surgery.quant.sensitivity import ROUNDING

_NORM = 16
_ROUNDS, _MOMENTUM, _SETTLED = 60, 0.8, 2e-3
_TINY = 1e-300


@dataclass(frozen=True)
class RangeTerm:
    """The rounding noise of the tensors that share one scale. Each array has an entry for each of their channels."""

    variables: Array
    peaks: Array
    sensitivity: Array

    def noise(self, gains: Array) -> float:
        own = gains[self.variables]
        return float(ROUNDING * (own * self.peaks).max() ** 2 * (self.sensitivity / own**2).sum())

    def forces(self, gains: Array) -> tuple[Array, Array]:
        """Returns the parts of the derivative that push each gain up, and down."""
        own = gains[self.variables]
        peak = (peaks := own * self.peaks).max()
        total = (shares := (peaks / peak) ** _NORM).sum()
        up = ROUNDING * peak**2 * total ** (2 / _NORM) * self.sensitivity / own**2
        return up, up.sum() / total * shares


@dataclass(frozen=True)
class WeightTerm:
    """The rounding noise of a Conv's weights, which are divided by the gains of its input channels."""

    variables: Array
    sizes: Array  # for each group, output channel and input channel: the largest weight, as a share of the filter's
    sensitivity: Array  # for each group and output channel, times its largest weight squared and the kernel's size
    variance: Array  # for each group and input channel

    @functools.cached_property
    def _powers(self) -> Array:
        return np.power(self.sizes, _NORM, dtype=float)

    def noise(self, gains: Array) -> float:
        own = gains[self.variables].reshape(self.variance.shape)
        steps = (self.sizes / own[:, np.newaxis]).max(2)
        return float(ROUNDING * (self.sensitivity * steps**2).sum(1) @ (self.variance * own**2).sum(1))

    def forces(self, gains: Array) -> tuple[Array, Array]:
        own = gains[self.variables].reshape(self.variance.shape)
        inverse, inputs = own**-_NORM, self.variance * own**2
        totals = (self._powers @ inverse[..., np.newaxis])[..., 0] + _TINY
        filters = ROUNDING * self.sensitivity * totals ** (2 / _NORM)
        up = ((filters / totals)[:, np.newaxis] @ self._powers)[:, 0] * inverse * inputs.sum(1, keepdims=True)
        return up.ravel(), (filters.sum(1, keepdims=True) * inputs).ravel()


Term = RangeTerm | WeightTerm


def renumbered(terms: Sequence[Term], variables: Array) -> list[Term]:
    """Returns the terms with each variable replaced by its place among the sorted `variables`."""
    return [replace(term, variables=np.searchsorted(variables, term.variables)) for term in terms]


def noise_of(terms: Sequence[Term], gains: Array) -> float:
    return sum(term.noise(gains) for term in terms)


def best_gains(terms: Sequence[Term], least: Array, most: Array) -> Array:
    """Returns the gains, each within its bounds, for which the noise is about the least."""
    gains, velocity = _first_guess(terms, least, most), np.zeros(len(least))
    variables = np.concatenate([term.variables for term in terms])
    for _ in range(_ROUNDS):
        forces = zip(*(term.forces(gains) for term in terms), strict=True)
        up, down = (np.bincount(variables, np.concatenate(each), len(gains)) + _TINY for each in forces)
        step = ((np.log(up) - np.log(down)) / (1.25 * _NORM + 2)).clip(-0.5, 0.5)
        # Momentum speeds up the gains that have to move together, which hardly changes the balance of any one.
        velocity = step + _MOMENTUM * velocity * (velocity * step > 0)
        gains, before = np.clip(gains * np.exp(velocity), least, most), gains
        if np.abs(np.log(gains / before)).max() < _SETTLED:
            break
    return gains


def _first_guess(terms: Sequence[Term], least: Array, most: Array) -> Array:
    """Brings each channel that shares a scale with a gate, or with another fixed tensor, to that tensor's range."""
    gains = np.full(len(least), np.inf)
    for term in terms:
        if isinstance(term, RangeTerm) and (fixed := (least == most)[term.variables]).any():
            np.minimum.at(gains, term.variables, term.peaks[fixed].max() / term.peaks)
    return np.clip(np.where(np.isfinite(gains), gains, 1), least, most)
