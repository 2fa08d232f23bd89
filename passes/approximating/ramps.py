"""Approximates any elementwise function over a range by a table: a sum of clipped ramps, flat outside the range.

The sum starts from the knot where the function is smallest. So the terms of a monotonic function share one sign, and
FP16 keeps its relative precision however many orders of magnitude the function spans.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.errors import count
from surgery.graph.constants import Array
from surgery.graph.rewrite import MatchFailure, need
from surgery.graph.shapes import sizes_of
from surgery.passes.approximating.probing import fp16_numbers, run_layers, worst_error
from surgery.passes.approximating.sites import Approximation, Requirements, Span
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.precision.hazards import FP16_MAX, FP16_TINY

MAX_RAMPS = 256
LARGEST = 1 / FP16_TINY  # the limit on a slope or a sum, which leaves a factor of 4 below FP16's maximum
_ROUNDING = 0.01  # the error that FP16 may add to the tolerance
_MAX_PROVEN_FLOOR = 1 / 16
MAX_AXES = 8  # in TensorRT
_OVERSHOOT = 1 / 16  # each ramp passes its ends by this share of its width, so that rounding cannot leave it short


@dataclass(frozen=True)
class Ramps:
    knots: Array
    heights: Array

    def __len__(self) -> int:
        return len(self.knots) - 1

    def __str__(self) -> str:
        return count(len(self), "ramp")

    def build(self, b: LoweringBuilder, x: ir.Value) -> ir.Value:
        """Builds the ramps. Min keeps their inputs from overflowing. With Clip, it stops slopes being folded."""
        shape, knots, heights = sizes_of(x), self.knots, self.heights
        need(len(shape) < MAX_AXES, "it has too many axes")
        if knots[-1] <= 0:  # the narrow ramps must come first
            return Ramps(-knots[::-1], heights[::-1]).build(b, b.Mul(x, b.numbers(-1, x)))
        start, widths = int(np.abs(heights).argmin()), np.diff(knots)
        rising = np.arange(len(self)) >= start
        signs, zeros = np.where(rising, 1, -1), np.where(rising, knots[:-1], knots[1:])
        least = knots[0] - widths[0] * _OVERSHOOT
        need(((knots[1:] - least) / widths).max() <= LARGEST, "its approximation would overflow FP16")

        y = b.reshaped(b.Max(x, b.numbers(least, x)), (*shape, 1))
        y = b.Min(y, b.numbers(np.minimum(knots[1:] + widths * _OVERSHOOT, FP16_MAX), x))
        y = b.Add(b.Mul(y, b.numbers(signs / widths, x)), b.numbers(-signs * zeros / widths, x))
        y = b.Clip(y, b.numbers(0, x), b.numbers(1, x))
        y = b.MatMul(y, b.numbers((signs * np.diff(heights))[:, np.newaxis], x))
        return b.reshaped(b.Add(y, b.numbers(heights[start], x)), shape)


def fitted(x: Array, y: Array, tolerance: float, floor: float) -> Ramps:
    """Returns the fewest linear pieces, chosen greedily from the left, that fit the points within the tolerance."""
    knots = [0]
    while (start := knots[-1]) < len(x) - 1:
        need(len(knots) <= MAX_RAMPS, f"its approximation would need more than {MAX_RAMPS} ramps")

        def is_too_far(stop: int, start: int = start) -> bool:
            chord = np.interp(x[start:stop], x[[start, stop]], y[[start, stop]])
            return worst_error(y[start:stop], chord, floor) > tolerance

        extent = 2
        while start + extent < len(x) and not is_too_far(start + extent):
            extent *= 2
        stops = range(start + extent // 2, min(start + extent, len(x)))
        stop = stops[max(bisect.bisect(stops, False, key=is_too_far) - 1, 0)]
        knots.append(max(stop, min(int(np.searchsorted(x, x[start] + FP16_TINY)), len(x) - 1)))
    if len(knots) > 2 and x[-1] - x[knots[-2]] < (x[knots[-2]] - x[knots[-3]]) / 2:  # a narrow ramp is too steep
        knots[-2] = (knots[-3] + knots[-1]) // 2
    need(len(knots) > 1 and np.diff(x[knots]).min() >= FP16_TINY / 2, "its range is too narrow for FP16")
    return Ramps(x[knots], y[knots])


def _fit_table(x: Array, y: Array, tolerance: float, floor: float) -> Approximation:
    ramps = fitted(x, y, tolerance, floor)
    error = worst_error(y, run_layers(ramps.build, x, ir.DataType.FLOAT16), floor)
    need_accuracy(error, tolerance)
    return Approximation(ramps.build, str(ramps), (x[0], x[-1]), error, floor)


def need_accuracy(error: float, tolerance: float) -> None:
    need(error <= tolerance + _ROUNDING, f"in FP16 its approximation would be off by {error:.2g}")


def table_for(curve: Array, required: Requirements) -> Approximation:
    """Returns a table of ramps for the function that takes these values at the FP16 numbers.

    The table covers the measured range with its margin. With no measurement, it covers the input's proven bounds.
    """
    if required.measured is not None:
        return _table(curve, required.measured, required.margin, required.tolerance)
    try:
        # A proven range may be far wider than the real one, so its largest result must not excuse a coarse table.
        return _table(curve, required.proven(), 1, required.tolerance, max_floor=_MAX_PROVEN_FLOOR)
    except MatchFailure:
        raise MatchFailure(required.needs_a_range) from None


def _table(curve: Array, span: Span, margin: float, tolerance: float, max_floor: float = math.inf) -> Approximation:
    low, high = span
    x, extent = fp16_numbers(), f"its input runs from {low:.3g} to {high:.3g}"
    need(-FP16_MAX <= low <= high <= FP16_MAX, f"{extent}, which FP16 cannot hold")
    first, last = int(np.searchsorted(x, low, "right")) - 1, int(np.searchsorted(x, high))
    invalid = np.flatnonzero(~(np.abs(curve) <= LARGEST) | _sign_jumps(curve))
    in_range = (invalid >= first) & (invalid <= last)
    need(not in_range.any(), f"{extent}, where its result is undefined or too large for FP16")
    valid = np.zeros(len(x), bool)
    valid[invalid[invalid < first].max(initial=-1) + 1 : invalid[invalid > last].min(initial=len(x))] = True

    peak, why = float(np.abs(curve[first : last + 1]).max()), "its range is too narrow for FP16"
    for start, stop in _widened(x[first], x[last], margin, through_zero=bool(valid[x == 0].all())):
        inside = valid & (x >= start) & (x <= stop)
        for floor in sorted({min(each, max_floor) for each in _floors(curve[inside], peak)}):
            try:
                return _fit_table(x[inside], curve[inside], tolerance, floor)
            except MatchFailure as failure:
                why = str(failure)
    raise MatchFailure(f"{extent}, and with a margin of {margin:g} {why}")


def _sign_jumps(curve: Array) -> Array:
    """Returns where the curve jumps to the other sign, as it does at a pole between two FP16 numbers."""
    with np.errstate(all="ignore"):
        return np.append(curve[:-1] * curve[1:] < -1, False)


def _widened(low: float, high: float, margin: float, *, through_zero: bool) -> Iterator[Span]:
    """Yields ranges with the margin, widest first. Samples of one sign do not rule out inputs of the other."""
    if through_zero:
        yield -margin * max(-low, high), margin * max(-low, high)
    yield min(low * margin, low / margin), max(high * margin, high / margin)


def _floors(y: Array, peak: float) -> list[float]:
    """Returns the error floors to try. Near a zero, the error is judged against a share of the largest result."""
    if y.min() >= FP16_TINY or y.max() <= -FP16_TINY:
        return [0.0]
    return sorted({max(share * peak, FP16_TINY) for share in (0, 1 / 256, 1 / 16, 1)})
