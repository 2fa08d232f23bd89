"""Collects a tensor's magnitudes in constant memory, and chooses its INT8 range from them by each method."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from surgery.graph.constants import Array
from surgery.graph.scales import LEVELS

Method = Literal["mse", "entropy", "percentile", "minmax"]

# A float's top bits are its bin, which gives 64 bins per octave. One pass is enough, as no range is needed first.
_SHIFT, _BINS = 17, 2**14
_ENTROPY_BINS = 2048
_TRIALS = 96


class Histogram:
    def __init__(self) -> None:
        self.peak = 0.0  # infinite if the tensor held NaN
        self._first = 0
        self._counts: Array = np.zeros(0)

    def add(self, peak: float, some: Array, size: int) -> None:
        """Adds `some`, an even sample of a tensor that has `size` elements and whose largest magnitude is `peak`."""
        self.peak = max(self.peak, peak if math.isfinite(peak) and np.isfinite(some).all() else math.inf)
        bins = (some[some != 0].view(np.uint32) >> _SHIFT) & (_BINS - 1)  # 0 is exact at any scale
        if not len(bins):
            return
        self._first = self._first if len(self._counts) else int(bins.min())
        first = min(int(bins.min()), self._first)
        counts = np.bincount(bins - np.uint32(first), minlength=self._first + len(self._counts) - first)
        weighted = counts * (size / len(some))
        weighted[self._first - first :][: len(self._counts)] += self._counts
        self._first, self._counts = first, weighted

    def range(self, method: Method, percentile: float = 100) -> float:
        """Returns the magnitude that the INT8 value 127 stands for."""
        if method == "minmax" or not len(self._counts) or not math.isfinite(self.peak):
            return self.peak
        codes = np.arange(self._first, self._first + len(self._counts) + 1, dtype=np.uint32) << _SHIFT
        edges = np.minimum(codes.view(np.float32).astype(float), self.peak)
        if method == "percentile":
            below = np.cumsum(self._counts)
            return float(edges[1:][np.searchsorted(below, below[-1] * (percentile / 100))])
        return (_least_error if method == "mse" else _least_divergence)(edges, self._counts, self.peak)


def _least_error(edges: Array, counts: Array, peak: float) -> float:
    """Returns the range with the least squared error from rounding and clipping together."""
    sizes = np.append((edges[:-1] + edges[1:]) / 2, peak)
    counts = np.append(counts, 1)  # the peak may not be among the sampled values
    ranges = peak * np.geomspace(1, 1 / 64, _TRIALS)[:, np.newaxis]
    rounding = np.minimum(sizes**2, (ranges / LEVELS) ** 2 / 12)
    errors = np.where(sizes > ranges, (sizes - ranges) ** 2, 0) + rounding
    return float(ranges[np.argmin(errors @ counts), 0])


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
