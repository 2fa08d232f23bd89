"""Fits one layer's INT8 weights and its bias to the outputs of the float layer, in the manner of GPTQ.

The inputs are those that the INT8 model gives the layer, so the fit also takes out what it can of earlier layers'
errors. Each weight's rounding error is then made up for by the weights that are still to be rounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from surgery.graph.constants import Array
from surgery.graph.scales import LEVELS

_BLOCK = 1152  # inputs that are fitted together. The time grows with the cube of this, but linearly beyond it
_AT_ONCE = 48  # columns whose rounding errors reach the later columns in one matrix product
_RIDGES = (0.003, 0.03, 0.3, 3.0)  # relative to the inputs' mean variance


@dataclass(frozen=True)
class Rows:
    """Examples of a layer's work: for each group and example, its input patch and the float layer's result."""

    inputs: Array
    results: Array  # without the bias

    def residuals(self, weights: Array) -> Array:
        residuals: Array = self.results - self.inputs @ weights.swapaxes(1, 2)
        return residuals

    def error(self, weights: Array, shift: Array) -> Array:
        """Returns the squared error of each group and output channel, with this shift of the bias."""
        errors: Array = np.square(self.residuals(weights) - shift[:, np.newaxis]).sum(1)
        return errors


def fit_layer(
    weights: Array, scales: Array, fitting: Rows, checking: Rows, *, rounds: bool, shifts: bool
) -> tuple[Array, Array]:
    """Returns the levels of the weights, and what to add to the bias. Each is kept only where `checking` confirms it.

    `weights` has the axes group, output channel and input, and `scales` broadcasts against it. Each filter's largest
    weight keeps the level 127, so that TensorRT derives the same scale from the written weights.
    """
    nearest, unshifted = np.rint(weights / scales).clip(-LEVELS, LEVELS), np.zeros(weights.shape[:2], np.float32)

    def shift_for(levels: Array) -> Array:
        return fitting.residuals(levels * scales).mean(1) if shifts else unshifted

    candidates = [(nearest, unshifted), (nearest, shift_for(nearest))]
    if rounds:
        levels = _rounded(weights, scales, *(_centred(fitting, checking) if shifts else (fitting, checking)))
        candidates.append((levels, shift_for(levels)))
    # The whole layer takes one candidate, as a few samples would choose badly for a single channel.
    errors = np.array([checking.error(levels * scales, shift) for levels, shift in candidates])
    return candidates[int(np.nan_to_num(errors, nan=np.inf).sum((1, 2)).argmin())]


def _centred(fitting: Rows, checking: Rows) -> Iterator[Rows]:
    inputs, results = fitting.inputs.mean(1, keepdims=True), fitting.results.mean(1, keepdims=True)
    return (Rows(rows.inputs - inputs, rows.results - results) for rows in (fitting, checking))


def _rounded(weights: Array, scales: Array, fitting: Rows, checking: Rows) -> Array:
    levels, peaks = weights / scales, np.abs(weights).argmax(2)[..., np.newaxis]
    fixed = np.zeros(weights.shape, bool)
    np.put_along_axis(fixed, peaks, True, 2)
    fixed |= ~weights.any(2, keepdims=True)
    fixed |= (weights == 0) if (weights == 0).mean() > 0.25 else False  # sparse weights stay sparse
    residuals = [rows.residuals(weights) for rows in (fitting, checking)]
    blocks = -(-weights.shape[2] // _BLOCK)
    for block in np.array_split(np.arange(weights.shape[2]), blocks):
        part = slice(block[0], block[-1] + 1)
        inputs = [rows.inputs[..., part] for rows in (fitting, checking)]
        covariance = (inputs[0].swapaxes(1, 2) @ inputs[0]).astype(float)
        wanted = levels[..., part] + _regressed(covariance, inputs, residuals) / scales
        # With few examples for each input, most directions only seem to be free of error.
        damping = 0.01 + 0.2 * len(block) / inputs[0].shape[1]
        rounded = _in_turn(wanted, np.rint(levels[..., part]), fixed[..., part], _damped(covariance, damping))
        change = ((rounded - levels[..., part]) * scales).swapaxes(1, 2)
        residuals = [left - x @ change for left, x in zip(residuals, inputs, strict=True)]
        levels[..., part] = rounded
    return levels


def _damped(covariance: Array, ridge: float) -> Array:
    mean = np.trace(covariance, axis1=1, axis2=2) / covariance.shape[1]
    damped: Array = covariance + np.eye(covariance.shape[1]) * np.where(mean > 0, ridge * mean, 1)[:, None, None]
    return damped


def _regressed(covariance: Array, inputs: list[Array], residuals: list[Array]) -> Array:
    """Returns the change of the weights that best explains the residuals, with the ridge that checks best."""
    cross = inputs[0].swapaxes(1, 2) @ residuals[0]
    best, least = np.zeros_like(cross), np.square(residuals[1]).sum()
    for ridge in _RIDGES[::-1]:
        change = np.linalg.solve(_damped(covariance, ridge), cross).astype(np.float32)
        if not (error := np.square(residuals[1] - inputs[1] @ change).sum()) < least:
            break
        best, least = change, error
    return best.swapaxes(1, 2)


def _in_turn(wanted: Array, nearest: Array, fixed: Array, covariance: Array) -> Array:
    """Rounds one input's weights after another, the strongest input first, and passes each error on to the rest."""
    order = np.argsort(-np.einsum("gii->i", covariance), kind="stable")
    # The rows of this factor say how the later inputs stand in for each one.
    factor = np.linalg.cholesky(np.linalg.inv(covariance[:, order][:, :, order])).swapaxes(1, 2)
    factor = (factor / np.einsum("gii->gi", factor)[..., np.newaxis]).astype(np.float32)
    values, nearest, fixed = (np.ascontiguousarray(x[..., order].swapaxes(1, 2)) for x in (wanted, nearest, fixed))
    for start in range(0, len(order), _AT_ONCE):
        end = min(start + _AT_ONCE, len(order))
        errors = np.zeros_like(values[:, start:end])
        for index in range(start, end):
            passed = factor[:, np.newaxis, start:index, index] @ errors[:, : index - start]
            value = values[:, index] - passed[:, 0]
            values[:, index] = np.where(fixed[:, index], nearest[:, index], np.rint(value).clip(-LEVELS, LEVELS))
            errors[:, index - start] = value - values[:, index]
        values[:, end:] -= factor[:, start:end, end:].swapaxes(1, 2) @ errors
    return values.swapaxes(1, 2)[..., np.argsort(order)]
