"""Approximates activations with Tanh and Sigmoid. These hold for every input, so they need no measured range.

Each polynomial is a minimax fit. Its argument is a Tanh or a Sigmoid, so no power can overflow. GELU also has two
shorter forms, which are used where they are accurate enough.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.passes.approximating.probing import fp16_numbers, run_layers, worst_error
from surgery.passes.approximating.sites import Approximation, Build, Requirements
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.precision.hazards import FP16_MAX, SAFE_IN_FP16

_MATCH = 1e-3  # a curve this close to an approximation counts as its function. The two GELUs are 5e-4 apart
_FAR = 16  # at this input, each function has reached its asymptote
_FINITE_UP_TO = 64  # up to this input, an activation is finite in FP32, even if the model computes it with Exp
_MAX_GAIN = 64  # the smallest gain is its reciprocal
_INT8_ALLOWANCE = 8  # times the tolerance. The default then comes to one INT8 step of a gate from 0 to 1
_LOGIT_SLOPE = 5.444108


def _times(b: LoweringBuilder, x: ir.Value, gain: float) -> ir.Value:
    return x if math.isclose(gain, 1, rel_tol=1e-5) else b.Mul(x, b.numbers(gain, x))


def _polynomial(b: LoweringBuilder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """Builds a polynomial by Horner's rule. The coefficients run from that of x to that of the highest power."""
    y = _times(b, x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        y = b.Mul(b.Add(y, b.numbers(coefficient, x)), x)
    return y


def _saturating_cubic(b: LoweringBuilder, x: ir.Value, rate: float, linear: float, cubic: float) -> ir.Value:
    """Builds t * (linear + cubic * t^2), with t = Tanh(rate * x): a cubic in x that levels off."""
    t = b.Tanh(_times(b, x, rate))
    return b.Mul(b.Add(_times(b, b.Mul(t, t), cubic), b.numbers(linear, x)), t)


def _gelu(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    return b.Mul(x, b.Sigmoid(_saturating_cubic(b, x, 0.125, 12.737677, 43.633914)))


def _gelu_by_a_logit(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    """Builds x * Sigmoid(p * x - q * Tanh(x / 4)). Only x / 4 is used, so that the layers around it absorb the 4."""
    u = _times(b, x, 1 / 4)
    logit = _times(b, b.Sub(u, _times(b, b.Tanh(u), 15.420578 / (4 * _LOGIT_SLOPE))), 4 * _LOGIT_SLOPE)
    return _times(b, b.Mul(u, b.Sigmoid(logit)), 4)


def _gelu_by_a_clip(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    """Builds x times a clipped Tanh. Calibration recognizes that as a gate, and brings x to the gate's range."""
    gate = b.Add(_times(b, b.Tanh(_times(b, x, 0.832168)), 0.50919), b.numbers(0.5, x))
    return b.Mul(x, b.Clip(gate, b.numbers(0, x), b.numbers(1, x)))


def _erf(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    return b.Tanh(_saturating_cubic(b, x, 0.1875, 6.009678, 18.465158))


def _softplus(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    """Approximates Relu(x) - log(1 - s), with s = Sigmoid(-|x|)."""
    s = b.Sigmoid(_times(b, b.Abs(x), -1))
    return b.Add(b.Relu(x), _polynomial(b, s, (0.999688, 0.518808, 0.164337, 0.685482)))


def _log_sigmoid(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    return _times(b, _softplus(b, _times(b, x, -1)), -1)


def _mish(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    return b.Mul(x, b.Tanh(_softplus(b, x)))


def _elu(depth: float, width: float, b: LoweringBuilder, x: ir.Value) -> ir.Value:
    """Approximates Relu(x) + depth * (exp(Min(x, 0) / width) - 1)."""
    t = b.Tanh(_times(b, b.Min(x, b.numbers(0, x)), 0.5125 / width))
    fit = (1.95076, 1.879238, 1.662102, 1.048197, 0.314678)
    return b.Add(b.Relu(x), _polynomial(b, t, [depth * each for each in fit]))


def _candidates(curve: Array) -> Iterator[tuple[str, Build, float]]:
    """Yields each activation that the curve might be a multiple of: its name, its builder and the multiple."""

    def at(x: float) -> float:
        return float(np.interp(x, fp16_numbers(), curve))

    slope = at(_FAR) / _FAR
    yield from (("GELU", _gelu, slope), ("Softplus", _softplus, slope), ("Mish", _mish, slope))
    yield from (("Erf", _erf, at(_FAR)), ("LogSigmoid", _log_sigmoid, -at(-_FAR) / _FAR))
    bottom = -at(-FP16_MAX)
    if slope and bottom and 0 < (left := 1 + at(-0.25) / bottom) < 1:
        depth, width = bottom / slope, -0.25 / math.log(left)
        if _is_moderate(depth) and _is_moderate(width):
            yield "ELU", functools.partial(_elu, depth, width), slope


def _is_moderate(gain: float) -> bool:
    return 1 / _MAX_GAIN <= abs(gain) <= _MAX_GAIN


def _multiple(build: Build, gain: float, b: LoweringBuilder, x: ir.Value) -> ir.Value:
    return _times(b, build(b, x), gain)


@functools.lru_cache(maxsize=16)
def _in_fp32(build: Build) -> Array:
    return run_layers(build, fp16_numbers(), ir.DataType.FLOAT)


@dataclass(frozen=True, eq=False)
class Activation:
    """An activation that a curve was recognized as."""

    name: str
    curve: Array
    general: Build  # the form that is always accurate, for a gain of 1
    gain: float
    _measured: dict[Build, Approximation] = field(default_factory=dict)

    def choose(self, required: Requirements) -> Approximation:
        """Returns the form with the fewest layers that meets the requirements."""
        if self.general is _gelu:
            in_int8 = required.precision == "int8"
            if self.error_of(_gelu_by_a_clip) <= required.tolerance * (_INT8_ALLOWANCE if in_int8 else 1):
                return self._approximation(_gelu_by_a_clip, "a clipped Tanh")
            # Its difference would lose too much in 8 bits, and convert-dtype would keep a large logit in FP32.
            suits = not in_int8 and required.peak * required.margin * _LOGIT_SLOPE <= SAFE_IN_FP16
            if suits and self.error_of(_gelu_by_a_logit) <= required.tolerance:
                return self._approximation(_gelu_by_a_logit, "a Tanh and a Sigmoid")
        return self._approximation(self.general, "Tanh or Sigmoid")

    def error_of(self, form: Build) -> float:
        """Returns the form's worst error before rounding."""
        finite = np.isfinite(self.curve)
        return worst_error(self.curve[finite], self.gain * _in_fp32(form)[finite], abs(self.gain))

    def _approximation(self, form: Build, made_of: str) -> Approximation:
        if form not in self._measured:
            build, fits = functools.partial(_multiple, form, self.gain), np.abs(self.curve) <= SAFE_IN_FP16
            x, floor = fp16_numbers()[fits], abs(self.gain)
            error = worst_error(self.curve[fits], run_layers(build, x, ir.DataType.FLOAT16), floor)
            self._measured[form] = Approximation(build, made_of, (x[0], x[-1]), error, floor)
        return self._measured[form]


def match_activation(curve: Array) -> Activation | None:
    """Recognizes an activation by its values at every FP16 number."""
    if not np.isfinite(curve[np.abs(fp16_numbers()) <= _FINITE_UP_TO]).all():
        return None
    found = (Activation(name, curve, form, gain) for name, form, gain in _candidates(curve) if _is_moderate(gain))
    return next((each for each in found if each.error_of(each.general) <= _MATCH), None)
