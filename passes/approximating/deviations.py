"""1 / sqrt(mean(d^2) + epsilon) in FP16, for a d of any size, in two stages.

A few coarse ramps give r, about k / max|d|. Then z = d r is near k whatever d was, so its squares
cannot overflow, and v = mean(z^2) + epsilon r^2 has a narrow range that is known in advance. Fine
ramps give 1 / sqrt(v). The answer is r / sqrt(v), in which the error of r cancels.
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
from surgery.passes.approximating.ramps import LARGEST, Ramps, ramp_form
from surgery.passes.approximating.sites import Demands, Deviation, Form
from surgery.passes.lowering.builder import LoweringBuilder, largest_divisor
from surgery.passes.precision.hazards import FP16_MAX, FP16_TINY

_STEP = 4  # between coarse knots
_SAG = (1 + _STEP) ** 2 / (4 * _STEP)  # the most by which a chord of 1 / x lies above it
_SLACK = 1.05  # for rounding
_LEAST_EPSILON = FP16_TINY**2  # with less, the answer itself could overflow
_MOST_PEAK = 64  # for k
_MOST_GAIN = 2  # with more, 1 over the largest spread would keep too few digits in FP16
_SUBNORMAL_ERROR = 2.0**-25  # the rounding of a number below FP16_TINY


@dataclass(frozen=True)
class Spread:
    """sqrt(gain * mean(d^2) + epsilon), where d is a deviation's tensor."""

    of: Deviation
    gain: float = 1.0
    epsilon: float = 0.0
    blur: float = 0.0  # a guard that is added to the root, or is its least value. The form leaves it out


@dataclass(frozen=True)
class Normalized:
    """The values of one built form, in the shape in which it reduces."""

    d: ir.Value
    inverse: ir.Value  # of the spread
    axes: tuple[int, ...]
    shrink: float  # d is the deviation's tensor times this


Use = Callable[[LoweringBuilder, Normalized], ir.Value]


@functools.lru_cache(maxsize=64)
def _inverse_root(low: float, high: float, gain: float, tolerance: float) -> Form:
    x = fp16_numbers()
    x = x[(x >= low) & (x <= high)]
    return ramp_form(x, 1 / np.sqrt(gain * x), tolerance, 0)


def spread_form(spread: Spread, use: Use, demands: Demands) -> Form:
    """`use` makes the result from d and 1 over the spread."""
    length, epsilon = math.prod(spread.of.shape[axis] for axis in spread.of.axes), spread.epsilon / spread.gain
    need(0 <= epsilon <= 1, "its epsilon is negative or above 1")
    # With no measurement, the form must hold for every FP16 input. Half of x, less its mean, cannot overflow.
    shrink = 0.5 if demands.measured is None and spread.of.centred else 1
    epsilon *= shrink**2
    guard = math.sqrt(max(epsilon, _LEAST_EPSILON))
    # Below this, the form's larger epsilon or its lack of a guard would show.
    least = max(
        math.sqrt(max(_LEAST_EPSILON - epsilon, 0) / (2 * demands.tolerance)),
        spread.blur / math.sqrt(spread.gain) / demands.tolerance,
    )
    if demands.measured is None:
        need(not least and spread.gain <= _MOST_GAIN, f"its form holds only over a range, and {demands.unmeasured}")
    else:
        low, high = demands.measured
        need(high <= LARGEST, f"its deviation reaches {high:.3g}, and in FP16 its form holds up to {LARGEST:.0f}")
        need(low >= least, f"its deviation falls to {low:.3g}, and in FP16 its form holds from {least:.3g}")

    peak = min(max(math.sqrt(length) / 16, 4), _MOST_PEAK)  # so that v stays clear of FP16's smallest numbers
    first = max(guard, peak / LARGEST)
    knots = np.geomspace(first, FP16_MAX, math.ceil(math.log(FP16_MAX / first, _STEP)) + 1)
    coarse = Ramps(knots, peak / knots)
    lowest = min(peak**2 / length, (guard * peak / first) ** 2) / _SLACK
    need(lowest >= 4 * FP16_TINY, f"it reduces {length} numbers at once, too many for FP16")
    fine = _inverse_root(lowest, 2 * (_SAG * peak) ** 2 * _SLACK, spread.gain, demands.tolerance)

    def build(b: LoweringBuilder, x: ir.Value) -> ir.Value:
        shape, axes = within(spread.of, b.dla.max_dim)
        d = b.reshaped(x if shrink == 1 else b.Mul(x, b.numbers(shrink, x)), shape)
        d = b.Sub(d, b.reduced("ReduceMean", d, axes)) if spread.of.centred else d
        r = coarse.build(b, b.reduced("ReduceMax", b.Abs(d), axes))
        z, t = b.Mul(d, r), b.Mul(r, b.numbers(guard, x))
        v = b.Add(b.reduced("ReduceMean", b.Mul(z, z), axes), b.Mul(t, t))
        result = use(b, Normalized(d, b.Mul(r, fine.build(b, v)), axes, shrink))
        return b.reshaped(result, sizes_of(b.root.outputs[0])) if _fills(result, b.root.outputs[0]) else result

    form = replace(fine, build=build, made_of=f"{len(coarse)} + {fine.made_of}", range=(least, LARGEST))
    if demands.measured is not None:
        return form
    return replace(form, range=(0, FP16_MAX), error=form.error + _SUBNORMAL_ERROR * FP16_MAX * math.sqrt(spread.gain))


def root_form(spread: Spread, demands: Demands) -> Form:
    """The spread itself. Its sum overflows for the largest FP16 inputs, so it needs a measurement."""
    need(demands.measured, f"its form holds only over a range, and {demands.unmeasured}")
    return spread_form(spread, functools.partial(_root, spread), demands)


def _fills(value: ir.Value, other: ir.Value) -> bool:
    return math.prod(sizes_of(value)) == math.prod(sizes_of(other))


def within(deviation: Deviation, limit: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape and its axes, where a reduced axis that is too long for the DLA has become two."""
    shape: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(deviation.shape):
        sides = [size]
        if axis in deviation.axes and size > limit:
            short = largest_divisor(size, math.isqrt(size))
            sides = [size // short, short]
        axes += range(len(shape), len(shape) + len(sides)) if axis in deviation.axes else ()
        shape += sides
    return tuple(shape), tuple(axes)


def normalized(b: LoweringBuilder, built: Normalized) -> ir.Value:
    """d over the spread."""
    return b.Mul(built.d, built.inverse)


def inverse(shape: tuple[int, ...], b: LoweringBuilder, built: Normalized) -> ir.Value:
    """1 over the spread."""
    result = built.inverse
    return b.reshaped(result if built.shrink == 1 else b.Mul(result, b.numbers(built.shrink, result)), shape)


def _root(spread: Spread, b: LoweringBuilder, built: Normalized) -> ir.Value:
    """The spread itself, as its square over itself. d / |d| is at most 1, so no product is larger than d."""
    length = math.prod(sizes_of(built.d)[axis] for axis in built.axes)
    share = math.sqrt(spread.gain / length)
    unit = b.Mul(built.d, b.Mul(built.inverse, b.numbers(share, built.d)))
    total = b.reduced("ReduceSum", b.Mul(unit, built.d), built.axes)
    total = total if share == 1 else b.Mul(total, b.numbers(share, total))
    if not spread.epsilon:
        return total
    guard = b.numbers(math.sqrt(spread.epsilon), total)
    return b.Add(total, b.Mul(b.Mul(built.inverse, guard), guard))
