"""Compares what a model chose as a set: rows in any order and number, or the nonzero positions of a map."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.metric import FINEST, Difference

LEAST_SHARE = 0.05  # this share of a choice's members may differ, whatever the tolerance for values is
_MOST_ROWS = 2**14  # a tensor with more rows is not a list of detections


@dataclass
class Overlap:
    """How many members two sets have, and in how many they differ, summed over the samples."""

    members: int = 0
    differing: int = 0
    ties: int = 0  # of the differing ones, those that nearly tied with the member that they replace

    def add(self, other: Overlap) -> None:
        self.members += other.members
        self.differing += other.differing
        self.ties += other.ties

    @property
    def share(self) -> float:
        """The share that differs, less what chance explains in a small set: one member and one standard deviation."""
        excess = self.differing - self.ties - 1 - math.sqrt(LEAST_SHARE * self.members)
        return max(excess, 0) / max(self.members, 1)

    def holds(self, tolerance: float) -> bool:
        return self.share <= max(tolerance, LEAST_SHARE)

    def describe(self) -> str:
        return f"differs in {self.differing - self.ties} of its {self.members} members, judged as a set"


def as_sets(want: Array, got: Array, tolerance: float) -> Overlap | None:
    """Compares two tensors as unordered rows and as maps, and returns the closer result. None if neither applies."""
    if want.ndim != got.ndim or not all(each.dtype.kind in "fiub" for each in (want, got)):
        return None
    want, got = want.astype(np.float64), got.astype(np.float64)
    if np.isfinite(want).all() and not np.isfinite(got).all():
        return None
    readings = filter(None, (_as_rows(want, got, tolerance), _as_map(want, got, tolerance)))
    return min(readings, key=lambda each: each.differing / max(each.members, 1), default=None)


def _as_map(want: Array, got: Array, tolerance: float) -> Overlap | None:
    """Compares the sets of nonzero positions. A position that is nonzero in both must have the same value."""
    if want.shape != got.shape:
        return None
    differing = want != got
    if (want != np.round(want)).any():  # else it is a mask, or a map of labels
        differing, shared = (want == 0) != (got == 0), Difference()
        shared.add(want, np.where(differing, want, got))
        if shared.worst()[0] > tolerance:
            return None
    return Overlap(int(np.count_nonzero((want != 0) | (got != 0))), int(np.count_nonzero(differing)))


def _as_rows(want: Array, got: Array, tolerance: float) -> Overlap | None:
    """Compares rows in any order. The last axis holds a row's fields, unless it is a list of scores or labels."""
    few_long_rows = want.ndim == 2 and 1 <= len(want) < want.shape[1] / 8
    is_list = want.ndim < 2 or want.shape[-1] != got.shape[-1] or few_long_rows
    width = 1 if is_list else want.shape[-1]
    if want.ndim > 3 or not width or max(want.size, got.size) > _MOST_ROWS * width:
        return None
    batched = want.ndim == (2 if is_list else 3)
    if batched and len(want) != len(got):
        return None
    allowance, found = _allowance(want.reshape(-1, width), tolerance), Overlap()
    for wants, gots in zip(want, got, strict=True) if batched else [(want, got)]:
        wants, gots = (rows[rows.any(1)] for rows in (wants.reshape(-1, width), gots.reshape(-1, width)))  # no padding
        members, free = max(len(wants), len(gots)), np.ones(len(gots), bool)
        for row in wants if len(gots) else ():
            distances = np.where(free, np.nan_to_num(np.abs(gots - row) / allowance, nan=np.inf).max(1), np.inf)
            free[distances.argmin()] &= distances.min() > 1
        found.add(Overlap(members, members - int(np.count_nonzero(~free))))
    return found


def _allowance(rows: Array, tolerance: float) -> Array:
    """Returns how far off each field may be. A field of whole numbers is a label or an index, and must be equal."""
    finite = np.where(np.isfinite(rows), np.abs(rows), 0)
    scales = np.maximum(finite.max(0, initial=0), FINEST * min(finite.max(initial=0), 1))
    allowance: Array = np.where((finite == np.round(finite)).all(0), 0.5, np.maximum(tolerance * scales, 1e-30))
    return allowance
