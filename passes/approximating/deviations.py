"""Approximates 1 / sqrt(mean(d^2) + epsilon), the divisor of a normalization, in FP16.

The general form takes a d of any magnitude, in two stages. A coarse table gives r, about a constant over the size of d.
Then z = d * r has about the same size whatever d was, so its squares cannot overflow, and v = mean(z^2) + epsilon * r^2
has a narrow range that is known in advance. A fine table gives 1 / sqrt(v). The result is r / sqrt(v), in which the
error of r cancels.

In INT8, the scales limit d to the measured range anyway. There, one table over that range takes mean(d^2) itself.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.constraints import KEEP_FP16
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import sizes_of
from surgery.passes.approximating.hinges import Hinges, inverse_root, moved_axis
from surgery.passes.approximating.probing import fp16_numbers, run_layers
from surgery.passes.approximating.ramps import LARGEST, Ramps
from surgery.passes.approximating.sites import Approximation, Deviation, Requirements, Span
from surgery.passes.lowering.builder import LoweringBuilder, largest_divisor
from surgery.passes.precision.hazards import FP16_MAX, FP16_TINY, SAFE_IN_FP16
from surgery.reasons import Code, Reason

_KNOT_RATIO = 4  # between neighbouring coarse knots
_CHORD_RATIO = (1 + _KNOT_RATIO) ** 2 / (4 * _KNOT_RATIO)  # the largest ratio of a chord of 1 / x to the curve
_SLACK = 1.05  # for rounding
_MIN_EPSILON = FP16_TINY**2  # with less, the result itself could overflow
_MAX_PEAK = 64  # of z, where the size of d is its largest value
_MAX_AVERAGED = 2048  # values. With more, z would have to be too small, as one value may be that many times the mean
_LEAST_SIZE = 0.1  # of z, where that is its mean. With less, r would keep few digits for the largest d
_MAX_GAIN = 2  # with more, 1 over the largest spread would keep too few digits in FP16
_SUBNORMAL_ERROR = 2.0**-25  # the rounding of a number below FP16_TINY
_LEAST_VARIANCE = 8 * FP16_TINY  # below it, knots that are FP16_TINY apart would be too coarse
_MAX_INT8_RATIO = 8  # of the largest spread to the smallest. Beyond it, 1 / spread would keep under 4 bits in INT8
_UNCLIPPED = 0.75  # about the share of a tensor's peak that calibration keeps
_STATISTIC = Reason(Code.NO_INT8_FORM, "the statistics of a normalization span too wide a range for 8 bits")


@dataclass(frozen=True)
class Spread:
    """The divisor of a normalization: sqrt(gain * mean(d^2) + epsilon), where d is the deviation's tensor."""

    of: Deviation
    gain: float = 1.0
    epsilon: float = 0.0
    root_guard: float = 0.0  # an epsilon that is added to the root, or is its lower bound. It is not approximated
    channels: int | None = None  # the reduced axis, if there is only one and the DLA will hold it as the channels

    @property
    def length(self) -> int:
        return math.prod(self.of.shape[axis] for axis in self.of.axes)


@dataclass(frozen=True)
class Normalized:
    """The tensors that an approximation has built, in the shape in which it reduces them."""

    d: ir.Value
    inverse: ir.Value  # of the spread
    quotient: ir.Value  # d / spread
    axes: tuple[int, ...]
    shrink: float  # d is the deviation's tensor times this


Use = Callable[[LoweringBuilder, Normalized], ir.Value]


def approximate_quotient(spread: Spread, required: Requirements) -> Approximation:
    """Returns an approximation of d / spread."""
    if required.precision == "int8":
        with contextlib.suppress(MatchFailure):
            return _in_one_stage(spread, required)
    return approximate_spread(spread, lambda _, built: built.quotient, required)


def approximate_spread(spread: Spread, use: Use, required: Requirements) -> Approximation:
    """Returns an approximation in two stages. `use` builds the final result from its tensors."""
    epsilon = _epsilon(spread)
    # With no measurement, it must hold for every FP16 input. x / 2 minus its mean cannot overflow.
    shrink = 0.5 if required.measured is None and spread.of.centred else 1
    epsilon *= shrink**2
    guard = math.sqrt(max(epsilon, _MIN_EPSILON))
    # Below this deviation, using a larger epsilon or omitting the root's guard would exceed the tolerance.
    least = max(math.sqrt(max(_MIN_EPSILON - epsilon, 0) / (2 * required.tolerance)), _unguarded(spread, required))
    if required.measured is None:
        need(not least and spread.gain <= _MAX_GAIN, required.needs_a_range)
    else:
        low, high = required.measured
        need(high <= LARGEST, f"its deviation reaches {high:.3g}, and its FP16 approximation holds up to {LARGEST:.0f}")
        need(low >= least, f"its deviation falls to {low:.3g}, and its FP16 approximation holds from {least:.3g}")

    coarse, variances = _coarse_table(spread.length, guard, in_channels=spread.channels is not None)
    fine, error = inverse_root(*variances, required.tolerance, spread.gain)

    def build(b: LoweringBuilder, x: ir.Value) -> ir.Value:
        d, axes = _centred(b, x, spread, shrink)
        axis, ones = _axis_for_convs(b, spread), [1] * _copies(b, spread)
        with _kept_in_fp16(b, required.precision == "int8"):
            if isinstance(coarse, Hinges):
                size = b.reduced("ReduceMean", b.Abs(d), axes)
                r, repeated, t = coarse.multiples(b, size, axis, [1], ones, [guard])
            else:
                r = repeated = coarse.build(b, b.reduced("ReduceMax", b.Abs(d), axes))
                t = b.Mul(r, b.numbers(guard, x))
            z, floor = b.Mul(d, repeated), b.Mul(t, t)
            v = b.Add(b.reduced("ReduceMean", b.Mul(z, z), axes), floor)
            rest, repeated = fine.multiples(b, v, axis, [1], ones)
            result = use(b, Normalized(d, b.Mul(r, rest), b.Mul(z, repeated), axes, shrink))
        b.keep_only([result])
        wanted = sizes_of(b.root.outputs[0])
        return b.reshaped(result, wanted) if math.prod(sizes_of(result)) == math.prod(wanted) else result

    if required.measured is not None:
        return Approximation(build, f"{coarse} + {fine}", (least, LARGEST), error, 0)
    error += _SUBNORMAL_ERROR * FP16_MAX * math.sqrt(spread.gain)
    return Approximation(build, f"{coarse} + {fine}", (0, FP16_MAX), error, 0)


@functools.lru_cache(maxsize=64)
def _coarse_table(length: int, guard: float, *, in_channels: bool) -> tuple[Hinges | Ramps, Span]:
    """Returns the table that gives r, and the range of v. Hinges take the mean of |d|, and ramps take its maximum.

    The mean of the channels is a 1x1 Conv, which is cheaper than a maximum. Hinges cannot be as steep as ramps.
    """
    steepest = (_KNOT_RATIO - 1) * SAFE_IN_FP16  # the largest size / first^2 at which the first slope fits FP16
    size = math.sqrt(SAFE_IN_FP16) / (_CHORD_RATIO * _SLACK * length)  # so that no z^2 can overflow
    size = min(size, max(steepest * guard**2, _LEAST_SIZE))  # a first knot nearer the guard narrows the range of v
    first = max(guard, math.sqrt(size / steepest))
    if in_channels and length <= _MAX_AVERAGED and first <= 2 * _KNOT_RATIO * guard:
        knots, x = _coarse_knots(first), fp16_numbers()[fp16_numbers() >= 0]
        # The last chord is continued down to 0, so that the sum needs no constant term.
        hinges = Hinges(np.append(knots[:-1], knots[-2:].sum()), np.append(size / knots[:-1], 0))
        r = run_layers(hinges.build, x, ir.DataType.FLOAT16)
        # The mean of d^2 is from 1 to `length` times the square of the mean of |d|.
        lowest, highest = ((x**2 + guard**2) * r**2).min(), ((length * x**2 + guard**2) * r**2).max()
        if lowest >= _LEAST_VARIANCE:
            return hinges, (float(lowest) / _SLACK, float(highest) * _SLACK)
    peak = min(max(math.sqrt(length) / 16, 4), _MAX_PEAK)  # so that v stays clear of FP16's smallest numbers
    knots = _coarse_knots(max(guard, peak / LARGEST))
    lowest = min(peak**2 / length, (guard * peak / knots[0]) ** 2) / _SLACK
    need(lowest >= 4 * FP16_TINY, f"it reduces {length} values at once, which is too many for FP16")
    return Ramps(knots, peak / knots), (float(lowest), 2 * (_CHORD_RATIO * peak) ** 2 * _SLACK)


def _coarse_knots(first: float) -> Array:
    return np.geomspace(first, FP16_MAX, math.ceil(math.log(FP16_MAX / first, _KNOT_RATIO)) + 1)


def _in_one_stage(spread: Spread, required: Requirements) -> Approximation:
    """Returns an approximation of d / spread over the measured range with its margin, for an INT8 build."""
    low, high = known(required.measured, required.needs_a_range)
    first, last = low / required.margin, high * required.margin
    need(first >= _unguarded(spread, required) and last <= LARGEST, "its deviation is out of range")
    # One value may be sqrt(length) times the deviation, and its square must not overflow.
    least, most = math.sqrt(_LEAST_VARIANCE) / first, math.sqrt(FP16_MAX / _SLACK / spread.length) / last
    need(least <= most, "its squares span too wide a range for FP16")
    shrink = 1 if least <= 1 <= most else math.sqrt(least * most)
    epsilon = _epsilon(spread) * shrink**2
    smallest, largest = (math.sqrt(spread.gain * ((each * shrink) ** 2 + epsilon)) for each in (low, high))
    # Both factors of an INT8 product share one scale, so 1 / spread is brought to the size of d. The gain is negative
    # because lowering would move a positive one back through the product, where it would cancel.
    gain = -_UNCLIPPED * required.peak * shrink * smallest
    variances = (first * shrink) ** 2, (last * shrink) ** 2
    table, error = inverse_root(*variances, required.tolerance, spread.gain / gain**2, epsilon)
    need(abs(gain) * math.sqrt(spread.length / spread.gain) <= SAFE_IN_FP16, "its approximation would overflow FP16")

    def build(b: LoweringBuilder, x: ir.Value) -> ir.Value:
        d, axes = _centred(b, x, spread, shrink)
        with _kept_in_fp16(b):
            r = table.build(b, b.reduced("ReduceMean", b.Mul(d, d), axes), _axis_for_convs(b, spread))
        with _kept_in_fp16(b, largest > _MAX_INT8_RATIO * smallest):
            product = b.Mul(d, _negated(b, r, spread))
        return b.reshaped(b.Mul(product, b.numbers(1 / gain, x)), sizes_of(b.root.outputs[0]))

    return Approximation(build, str(table), (first, last), error, 0)


def _epsilon(spread: Spread) -> float:
    """Returns the epsilon as it would be added to mean(d^2)."""
    need(0 <= spread.epsilon <= spread.gain, "its epsilon is negative or above 1")
    return spread.epsilon / spread.gain


def _unguarded(spread: Spread, required: Requirements) -> float:
    """Returns the deviation from which the root's guard can be omitted within the tolerance."""
    return spread.root_guard / math.sqrt(spread.gain) / required.tolerance


def _centred(b: LoweringBuilder, x: ir.Value, spread: Spread, shrink: float) -> tuple[ir.Value, tuple[int, ...]]:
    """Returns the deviation's tensor times `shrink`, and its reduced axes. A gain above 1 must not reach the mean."""
    shape, axes = split_long_axes(spread.of, b.dla.max_dim)
    d = b.reshaped(b.Mul(x, b.numbers(shrink, x)) if shrink < 1 else x, shape)
    if spread.of.centred:
        mean = b.reduced("ReduceMean", d, axes)
        # The DLA fuses an Add into the Conv that repeats the mean, but not a Sub.
        d = b.Add(d, _negated(b, mean, spread)) if _copies(b, spread) > 1 else b.Sub(d, mean)
    return b.Mul(d, b.numbers(shrink, x)) if shrink > 1 else d, axes


def _axis_for_convs(b: LoweringBuilder, spread: Spread) -> int | None:
    """Returns the reduced axis if 1x1 Convs can work along it. Along any other, they would need transposes."""
    return spread.channels if spread.length <= b.dla.max_dim else None


def _copies(b: LoweringBuilder, spread: Spread) -> int:
    """Returns how many times a Conv must repeat each row's statistic. The DLA itself broadcasts that of a lone row."""
    several_rows = math.prod(spread.of.shape[1:]) > spread.length
    return spread.length if several_rows and _axis_for_convs(b, spread) is not None else 1


def _negated(b: LoweringBuilder, x: ir.Value, spread: Spread) -> ir.Value:
    """Returns -x, where x holds a statistic for each row, ready to be broadcast."""
    if (copies := _copies(b, spread)) == 1:
        return b.Mul(x, b.numbers(-1, x))
    (axis,) = spread.of.axes
    return moved_axis(b, b.MatMul(moved_axis(b, x, axis, -1), b.numbers(-np.ones((1, copies)), x)), -1, axis)


@contextlib.contextmanager
def _kept_in_fp16(b: LoweringBuilder, applies: bool = True) -> Iterator[None]:
    """Keeps the nodes that are built inside the block out of INT8."""
    start = len(b.nodes)
    yield
    for node in b.nodes[start:] if applies else ():
        KEEP_FP16.set(node, _STATISTIC)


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


def inverse(shape: tuple[int, ...], b: LoweringBuilder, built: Normalized) -> ir.Value:
    """Returns 1 / spread."""
    result = built.inverse
    return b.reshaped(result if built.shrink == 1 else b.Mul(result, b.numbers(built.shrink, result)), shape)


def _root(spread: Spread, b: LoweringBuilder, built: Normalized) -> ir.Value:
    """Returns the spread, computed as spread^2 / spread. d / |d| is at most 1, so no product is larger than d."""
    share = math.sqrt(spread.gain / spread.length)
    unit = b.Mul(built.d, b.Mul(built.inverse, b.numbers(share, built.d)))
    total = b.reduced("ReduceSum", b.Mul(unit, built.d), built.axes)
    total = total if share == 1 else b.Mul(total, b.numbers(share, total))
    if not spread.epsilon:
        return total
    guard = b.numbers(math.sqrt(spread.epsilon), total)
    return b.Add(total, b.Mul(b.Mul(built.inverse, guard), guard))
