"""Measures how far a tensor is from its expected value, relative to its own scale.

The error is the largest difference over the largest magnitude. One tensor may hold quantities of
different scales, as a detector's holds pixels beside scores, so each slice along each axis is judged
on its own scale too, and so is each sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surgery.graph.constants import Array
from surgery.graph.shapes import show

_CHANCE = 1e-3  # how often a slice may look small by luck alone
_SLACK = 2  # rounding error spreads evenly over a tensor, so among many slices some get more than their share
FINEST = 0.25  # no slice is judged on a scale below this share of min(1, the whole tensor's scale)


@dataclass
class _Slices:
    """For each slice: its largest magnitude, its largest difference, and its count of values other than 0."""

    scale: Array
    gap: Array
    filled: Array

    def add(self, other: _Slices) -> None:
        self.scale, self.gap = np.maximum(self.scale, other.scale), np.maximum(self.gap, other.gap)
        self.filled = self.filled + other.filled

    def errors(self, whole: float) -> Array:
        # The largest of n values falls below 1/k of their scale about once in k^n tries. So a slice of
        # few values is given the scale that it might have, and one of many the scale that it shows.
        allowance = (len(self.scale) / _CHANCE) ** (1 / np.maximum(self.filled, 1))
        own = np.where(self.filled > 0, self.scale * np.maximum(allowance, _SLACK), max(1, whole / 64))
        errors: Array = self.gap / np.clip(own, FINEST * min(whole, 1), whole)
        return errors


@dataclass
class Difference:
    """Accumulates one tensor's differences over the samples."""

    mismatch: str = ""  # a difference of shape or kind, which no tolerance excuses
    values: int = 0
    not_finite: int = 0  # of the expected values
    unequal: int = 0  # of the integers, booleans or strings
    least_scale: float = 0.0  # the least scale on which the tensor is judged, however small its values are
    _discrete: int = 0
    _samples: list[tuple[float, float, int]] = field(default_factory=list)
    _axes: dict[tuple[int, int], _Slices] = field(default_factory=dict)  # by axis and length

    def add(self, expected: Any, actual: Any) -> float:
        """Adds one sample, and returns its error alone, relative to its largest magnitude."""
        errors = [0.0]
        wants, gots = list(arrays_in(expected)), list(arrays_in(actual))
        if len(wants) != len(gots):
            self.mismatch = f"has {len(gots)} tensors, not {len(wants)}"
        for want, got in zip(wants, gots, strict=False):
            self.values += want.size
            if want.shape != got.shape:
                self.mismatch = f"has shape {show(got.shape)}, not {show(want.shape)}"
            elif want.dtype.kind != "f":
                self._discrete += want.size
                self.unequal += (unequal := int(np.count_nonzero(want != got)))
                errors.append(unequal / max(want.size, 1))
            elif want.size:
                self._add_floats(want, got)
                errors.append(self._samples[-1][1] / (self._samples[-1][0] or 1))
        return math.inf if [each.shape for each in wants] != [each.shape for each in gots] else max(errors)

    def _add_floats(self, want: Array, got: Array) -> None:
        finite = np.isfinite(want)
        with np.errstate(all="ignore"):
            gap, size = np.abs(want - got), np.abs(want)
        if not np.isfinite(gap).all():
            gap = np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0, gap)
            gap, size = np.where(np.isnan(gap), np.inf, gap), np.where(finite, size, 0)
        self.not_finite += int(want.size - np.count_nonzero(finite))
        filled = size > 0
        self._samples.append((float(size.max()), float(gap.max()), int(np.count_nonzero(filled))))
        for axis, length in enumerate(want.shape):
            if length > 1:
                rest = tuple(other for other in range(want.ndim) if other != axis)
                counts = np.full(length, want.size // length) if filled.all() else filled.sum(rest)
                found = _Slices(size.max(rest).astype(float), gap.max(rest).astype(float), counts)
                if (axis, length) in self._axes:
                    self._axes[axis, length].add(found)
                else:
                    self._axes[axis, length] = found

    @property
    def proves_little(self) -> bool:
        """Whether the expected tensor is empty, or mostly infinity or NaN."""
        return self.not_finite * 2 > self.values or not self.values

    def worst(self) -> tuple[float, str]:
        """Returns the error, and its location if it is in a slice that is judged on its own scale."""
        if self.mismatch:
            return math.inf, ""
        error, where = self.unequal / max(self._discrete, 1), ""
        if self._samples:
            samples = _Slices(*np.array(self._samples).T)
            whole = max(float(samples.scale.max()), self.least_scale) or 1.0
            error = max(error, float(samples.gap.max()) / whole)
            parts = {"sample {}": samples} | {f"index {{}} of axis {a}": part for (a, _), part in self._axes.items()}
            for place, slices in parts.items():
                errors = slices.errors(whole)
                if errors.max() > error:
                    error, where = float(errors.max()), place.format(int(errors.argmax()))
        return error, where

    def describe(self) -> str:
        error, where = self.worst()
        if self.mismatch:
            return self.mismatch
        if self.unequal:
            return f"differs in {self.unequal} of {self._discrete} values"
        if error == math.inf:
            return "has infinity or NaN where the original has another value"
        return f"is off by {error:.2g} of its scale" + (f" at {where}" if where else "")


def arrays_in(value: Any) -> Iterator[Array]:
    """Yields the tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif value is not None:
        yield np.asarray(value)
