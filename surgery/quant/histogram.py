"""Collects a tensor's magnitudes in constant memory, and chooses its INT8 range from them by each method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from surgery.graph.constants import Array
from surgery.graph.scales import LEVELS

Method = Literal["mse", "entropy", "percentile", "minmax"]

# A float's top bits are its bin, which gives 64 bins per octave. One pass is enough, as no range is needed first.
_SHIFT, _BINS = 17, 2**14
_ENTROPY_BINS = 2048
_TRIALS = np.geomspace(1, 1 / 64, 96)
# Clipping errors share a sign and hit the strongest features, so they do more harm than their squares say.
_CLIPPING = 4


class Histogram:
    def __init__(self) -> None:
        self.peak = 0.0  # infinite if the tensor held NaN
        self._first, self._samples, self._peak_weight = 0, 0, 1.0
        self._counts: Array = np.zeros(0)

    def add(self, peak: float, some: Array, size: int, weights: Array | None = None) -> None:
        """Adds `some`, an even sample of a tensor that has `size` elements and whose largest magnitude is `peak`.

        `weights` say how much an error in each of those elements matters.
        """
        self.peak = max(self.peak, peak if math.isfinite(peak) and np.isfinite(some).all() else math.inf)
        self._samples += 1
        bins = (some[some != 0].view(np.uint32) >> _SHIFT) & (_BINS - 1)  # 0 is exact at any scale
        if not len(bins):
            return
        self._first = self._first if len(self._counts) else int(bins.min())
        if weights is not None and peak == self.peak:
            self._peak_weight = float(weights[np.abs(some).argmax()])
        first, weights = min(int(bins.min()), self._first), None if weights is None else weights[some != 0]
        counts = np.bincount(bins - np.uint32(first), weights, self._first + len(self._counts) - first)
        weighted = counts * (size / len(some))
        weighted[self._first - first :][: len(self._counts)] += self._counts
        self._first, self._counts = first, weighted

    def range(self, method: Method, percentile: float = 100) -> float:
        """Returns the magnitude that the INT8 value 127 stands for."""
        if method == "minmax" or not len(self._counts) or not math.isfinite(self.peak):
            return self.peak
        if method == "percentile":
            below = np.cumsum(self._counts)
            return float(self._edges()[1:][np.searchsorted(below, below[-1] * (percentile / 100))])
        return shared_range((self,)) if method == "mse" else _least_divergence(self._edges(), self._counts, self.peak)

    def noise(self, ranges: Array) -> Array:
        """Returns, for each range, the weighted squared error of one sample, from rounding and clipping together."""
        edges = self._edges()
        sizes = np.append((edges[:-1] + edges[1:]) / 2, self.peak)
        counts = np.append(self._counts, self._peak_weight)  # the peak may not be among the sampled values
        # Each total runs over the sizes up to an index, so that a range costs one search and not a pass.
        powers = [np.append(0, np.cumsum(counts * sizes**power)) for power in range(3)]
        vanishing, clipped = (np.searchsorted(sizes, each, "right") for each in (ranges / (LEVELS * 12**0.5), ranges))
        rounding = powers[2][vanishing] + (powers[0][-1] - powers[0][vanishing]) * (ranges / LEVELS) ** 2 / 12
        count, total, squares = (each[-1] - each[clipped] for each in powers)
        clipping = np.maximum(squares - 2 * ranges * total + ranges**2 * count, 0)
        noise: Array = (rounding + _CLIPPING * clipping) / max(self._samples, 1)
        return noise

    def _edges(self) -> Array:
        codes = np.arange(self._first, self._first + len(self._counts) + 1, dtype=np.uint32) << _SHIFT
        edges: Array = np.minimum(codes.view(np.float32).astype(float), self.peak)
        return edges


def shared_range(histograms: Sequence[Histogram]) -> float:
    """Returns the one range that gives these tensors the least noise together."""
    ranges = max(each.peak for each in histograms) * _TRIALS
    return float(ranges[np.argmin(np.sum([each.noise(ranges) for each in histograms], axis=0))])


def _least_divergence(edges: Array, counts: Array, peak: float) -> float:
    """Returns the range whose 128 levels have the least KL divergence, as TensorRT's entropy calibrators do."""
    below = np.interp(np.linspace(0, peak, _ENTROPY_BINS + 1), edges, np.append(0, np.cumsum(counts)), left=0)
    below[-1] = counts.sum()
    even, levels, found = np.diff(below), LEVELS + 1, {}
    for length in range(_ENTROPY_BINS, levels - 1, -levels // 8):
        clipped = even[:length].copy()
        clipped[-1] += even[length:].sum()
        filled, level = clipped > 0, np.arange(length) * levels // length
        merged = np.bincount(level, even[:length]) / np.maximum(np.bincount(level, filled), 1)
        # Divide by the whole count, so that clipped values count as lost even if they all fall into one level.
        wanted, kept = clipped[filled] / below[-1], np.maximum(merged[level][filled] / below[-1], 1e-12)
        found[length] = float(wanted @ np.log(wanted / kept))
    return peak * min(found, key=found.__getitem__) / _ENTROPY_BINS
