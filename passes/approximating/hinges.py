"""Approximates a convex, falling function of a tensor that is never negative, by a sum of hinges.

A hinge is Relu(knot - x). Unlike a ramp it cannot overflow, so a table is only two 1x1 Convs with a Relu between them.
All its terms share one sign, so FP16 keeps their relative precision.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.errors import count
from surgery.graph.constants import Array
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of
from surgery.passes.approximating.probing import fp16_numbers, run_layers, worst_error
from surgery.passes.approximating.ramps import MAX_AXES, fitted, need_accuracy
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.precision.hazards import FP16_MAX, SAFE_IN_FP16


@dataclass(frozen=True)
class Hinges:
    """The lines through some points. The first line continues to 0, and the last point's height to infinity."""

    knots: Array
    heights: Array

    def __len__(self) -> int:
        return len(self.knots) - 1

    def __str__(self) -> str:
        return count(len(self), "hinge")

    def build(self, b: LoweringBuilder, x: ir.Value, axis: int | None = None) -> ir.Value:
        return self.multiples(b, x, axis, [1])[0]

    def multiples(self, b: LoweringBuilder, x: ir.Value, axis: int | None, *gains: Sequence[float]) -> list[ir.Value]:
        """Builds the hinges once, and returns the table times each list of gains.

        The hinges and the gains lie along `axis`, where x has a size of 1. With no axis, a list must hold one gain.
        """
        shape, ends = sizes_of(x), self.knots[1:]
        need(axis is not None or len(shape) < MAX_AXES, "it has too many axes")
        # Powers of 2 add no rounding. They bring each hinge's peak near 1, unless an x in range would then overflow.
        scales = 2 ** np.floor(np.log2(np.minimum(1 / ends, max(FP16_MAX / ends[-1], 1))))
        weights = np.diff(np.diff(self.heights) / np.diff(self.knots), append=0) / scales
        need(np.abs(weights).max() <= SAFE_IN_FP16, "its approximation would overflow FP16")

        y = b.reshaped(x, (*shape, 1)) if axis is None else moved_axis(b, x, axis, -1)
        y = b.Relu(b.Add(b.MatMul(y, b.numbers(-scales[np.newaxis], x)), b.numbers(scales * ends, x)))
        results = []
        for each in map(np.asarray, gains):
            total = b.MatMul(y, b.numbers(np.outer(weights, each), x))
            total = b.Add(total, b.numbers(self.heights[-1] * each, x)) if self.heights[-1] else total
            results.append(b.reshaped(total, shape) if axis is None else moved_axis(b, total, -1, axis))
        return results


def moved_axis(b: LoweringBuilder, x: ir.Value, source: int, destination: int) -> ir.Value:
    order = list(range(len(sizes_of(x))))
    axis = order.pop(source)
    order.insert(destination % (len(order) + 1), axis)
    return b.transposed(x, order)


@functools.lru_cache(maxsize=64)
def inverse_root(low: float, high: float, tolerance: float, gain: float, epsilon: float = 0) -> tuple[Hinges, float]:
    """Returns a table for 1 / sqrt(gain * (x + epsilon)) from `low` to `high`, and its worst error in FP16."""
    x = fp16_numbers()
    x = x[np.searchsorted(x, low, "right") - 1 : np.searchsorted(x, high) + 1]
    y = 1 / np.sqrt(gain * (x + epsilon))
    # Chords lie above a convex curve. Lowered by the tolerance, they may be twice as far from it.
    chords = fitted(x, y, 2 * tolerance, 0)
    table = Hinges(chords.knots, chords.heights / (1 + tolerance))
    error = worst_error(y, run_layers(table.build, x, ir.DataType.FLOAT16), 0)
    need_accuracy(error, tolerance)
    return table, error
