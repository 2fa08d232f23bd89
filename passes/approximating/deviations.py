"""Approximates 1 / sqrt(mean(d^2) + epsilon) in FP16, for a d of any magnitude, in two stages.

A few coarse ramps give r, about k / max|d| for a constant k. Then z = d * r peaks near k whatever d was, so its squares
cannot overflow, and v = mean(z^2) + epsilon * r^2 has a narrow range that is known in advance. Fine ramps give
1 / sqrt(v). The result is r / sqrt(v), in which the error of r cancels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of
from surgery.passes.approximating.probing import fp16_numbers
from surgery.passes.approximating.ramps import LARGEST, Ramps, fit_table
from surgery.passes.approximating.sites import Approximation, Deviation, Requirements
from surgery.passes.lowering.builder import LoweringBuilder, largest_divisor
from surgery.passes.precision.hazards import FP16_MAX, FP16_TINY

_KNOT_RATIO = 4  # between neighbouring coarse knots
_CHORD_RATIO = (1 + _KNOT_RATIO) ** 2 / (4 * _KNOT_RATIO)  # the largest ratio of a chord of 1 / x to the curve
_SLACK = 1.05  # for rounding
_MIN_EPSILON = FP16_TINY**2  # with less, the result itself could overflow
_MAX_PEAK = 64  # the largest k
_MAX_GAIN = 2  # with more, 1 over the largest spread would keep too few digits in FP16
_SUBNORMAL_ERROR = 2.0**-25  # the rounding of a number below FP16_TINY


@dataclass(frozen=True)
class Spread:
    """The divisor of a normalization: sqrt(gain * mean(d^2) + epsilon), where d is the deviation's tensor."""

    of: Deviation
    gain: float = 1.0
    epsilon: float = 0.0
    root_guard: float = 0.0  # an epsilon that is added to the root, or is its lower bound. It is not approximated


@dataclass(frozen=True)
class Normalized:
    """The tensors that an approximation has built, in the shape in which it reduces them."""

    d: ir.Value
    inverse: ir.Value  # of the spread
    axes: tuple[int, ...]
    shrink: float  # d is the deviation's tensor times this


Use = Callable[[LoweringBuilder, Normalized], ir.Value]


@functools.lru_cache(maxsize=64)
def _inverse_root(low: float, high: float, gain: float, tolerance: float) -> Approximation:
    x = fp16_numbers()
    x = x[(x >= low) & (x <= high)]
    return fit_table(x, 1 / np.sqrt(gain * x), tolerance, 0)


def approximate_spread(spread: Spread, use: Use, required: Requirements) -> Approximation:
    """Returns an approximation that computes 1 / spread. `use` builds the final result from that and d."""
    length, epsilon = math.prod(spread.of.shape[axis] for axis in spread.of.axes), spread.epsilon / spread.gain
    need(0 <= epsilon <= 1, "its epsilon is negative or above 1")
    # With no measurement, it must hold for every FP16 input. x / 2 minus its mean cannot overflow.
    shrink = 0.5 if required.measured is None and spread.of.centred else 1
    epsilon *= shrink**2
    guard = math.sqrt(max(epsilon, _MIN_EPSILON))
    # Below this deviation, using a larger epsilon or omitting the root's guard would exceed the tolerance.
    least = max(
        math.sqrt(max(_MIN_EPSILON - epsilon, 0) / (2 * required.tolerance)),
        spread.root_guard / math.sqrt(spread.gain) / required.tolerance,
    )
    if required.measured is None:
        need(not least and spread.gain <= _MAX_GAIN, required.needs_a_range)
    else:
        low, high = required.measured
        need(high <= LARGEST, f"its deviation reaches {high:.3g}, and its FP16 approximation holds up to {LARGEST:.0f}")
        need(low >= least, f"its deviation falls to {low:.3g}, and its FP16 approximation holds from {least:.3g}")

    peak = min(max(math.sqrt(length) / 16, 4), _MAX_PEAK)  # so that v stays clear of FP16's smallest numbers
    first = max(guard, peak / LARGEST)
    knots = np.geomspace(first, FP16_MAX, math.ceil(math.log(FP16_MAX / first, _KNOT_RATIO)) + 1)
    coarse = Ramps(knots, peak / knots)
    lowest = min(peak**2 / length, (guard * peak / first) ** 2) / _SLACK
    need(lowest >= 4 * FP16_TINY, f"it reduces {length} values at once, which is too many for FP16")
    fine = _inverse_root(lowest, 2 * (_CHORD_RATIO * peak) ** 2 * _SLACK, spread.gain, required.tolerance)

    def build(b: LoweringBuilder, x: ir.Value) -> ir.Value:
        shape, axes = split_long_axes(spread.of, b.dla.max_dim)
        d = b.reshaped(x if shrink == 1 else b.Mul(x, b.numbers(shrink, x)), shape)
        d = b.Sub(d, b.reduced("ReduceMean", d, axes)) if spread.of.centred else d
        r = coarse.build(b, b.reduced("ReduceMax", b.Abs(d), axes))
        z, t = b.Mul(d, r), b.Mul(r, b.numbers(guard, x))
        v = b.Add(b.reduced("ReduceMean", b.Mul(z, z), axes), b.Mul(t, t))
        result = use(b, Normalized(d, b.Mul(r, fine.build(b, v)), axes, shrink))
        wanted = sizes_of(b.root.outputs[0])
        return b.reshaped(result, wanted) if math.prod(sizes_of(result)) == math.prod(wanted) else result

    ranged = replace(fine, build=build, made_of=f"{len(coarse)} + {fine.made_of}", range=(least, LARGEST))
    if required.measured is not None:
        return ranged
    subnormal_error = _SUBNORMAL_ERROR * FP16_MAX * math.sqrt(spread.gain)
    return replace(ranged, range=(0, FP16_MAX), error=ranged.error + subnormal_error)


def approximate_root(spread: Spread, required: Requirements) -> Approximation:
    """Returns an approximation of the spread itself. It overflows for the largest inputs, so it needs a range."""
    need(required.measured, required.needs_a_range)
    return approximate_spread(spread, functools.partial(_root, spread), required)


def split_long_axes(deviation: Deviation, limit: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the deviation's shape and reduced axes, with each reduced axis over the limit split in two."""
    shape: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(deviation.shape):
        sizes = [size]
        if axis in deviation.axes and size > limit:
            short = largest_divisor(size, math.isqrt(size))
            sizes = [size // short, short]
        axes += range(len(shape), len(shape) + len(sizes)) if axis in deviation.axes else ()
        shape += sizes
    return tuple(shape), tuple(axes)


def normalized(b: LoweringBuilder, built: Normalized) -> ir.Value:
    """Returns d / spread."""
    return b.Mul(built.d, built.inverse)


def inverse(shape: tuple[int, ...], b: LoweringBuilder, built: Normalized) -> ir.Value:
    """Returns 1 / spread."""
    result = built.inverse
    return b.reshaped(result if built.shrink == 1 else b.Mul(result, b.numbers(built.shrink, result)), shape)


def _root(spread: Spread, b: LoweringBuilder, built: Normalized) -> ir.Value:
    """Returns the spread, computed as spread^2 / spread. d / |d| is at most 1, so no product is larger than d."""
    length = math.prod(sizes_of(built.d)[axis] for axis in built.axes)
    share = math.sqrt(spread.gain / length)
    unit = b.Mul(built.d, b.Mul(built.inverse, b.numbers(share, built.d)))
    total = b.reduced("ReduceSum", b.Mul(unit, built.d), built.axes)
    total = total if share == 1 else b.Mul(total, b.numbers(share, total))
    if not spread.epsilon:
        return total
    guard = b.numbers(math.sqrt(spread.epsilon), total)
    return b.Add(total, b.Mul(b.Mul(built.inverse, guard), guard))
