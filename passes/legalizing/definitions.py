"""Decomposes ops that a parser lacks or misreads into ops that every parser has."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, array_of, ints_of, is_constant, scalar_of
from surgery.graph.nodes import attribute, input_at, operand
from surgery.graph.rewrite import Builder, known, need, rule
from surgery.passes.legalizing.helpers import (
    cast,
    gelu,
    ints,
    known_rank,
    number,
    reduced,
    size_of,
    times,
    type_of,
    with_axes,
)

_LONGEST_TRANSFORM = 4096  # samples; the transform's matrix has the square of this many elements


@rule("Gelu")
def spelled_out_a_gelu(b: Builder, node: ir.Node) -> ir.Value:
    """Gelu(x) -> x / 2 * (1 + Erf(x / sqrt 2)), or its Tanh variant."""
    return gelu(b, operand(node), by_tanh=attribute(node, "approximate") == "tanh")


@rule("IsInf")
def compared_with_infinity(b: Builder, node: ir.Node) -> ir.Value:
    """IsInf(x) -> x == inf or x == -inf."""
    x = operand(node)
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if attribute(node, name, 1)]
    tests = [b.Equal(x, number(b, sign * math.inf, x)) for sign in signs]
    return functools.reduce(b.Or, tests) if tests else b.Less(x, x)


@rule("Hardmax")
def marked_the_largest(b: Builder, node: ir.Node) -> ir.Value:
    """Hardmax(x) -> ArgMax(x) == each position, as numbers."""
    x = operand(node)
    rank = known_rank(x)
    axis = attribute(node, "axis", -1 if b.opsets[""] >= 13 else 1) % rank
    need(b.opsets[""] >= 13 or axis == rank - 1, "before opset 13, it works on several axes at once")
    size = known(size_of(x, axis), "the size of its axis is not static")
    positions = np.arange(size, dtype=np.int64).reshape(size, *[1] * (rank - 1 - axis))
    return cast(b, b.Equal(b.ArgMax(x, axis=axis, keepdims=1), positions), type_of(x))


def constant_axes(node: ir.Node) -> list[int]:
    """Returns the axes of a reduction. An empty list means all axes."""
    given = input_at(node, 1)
    need(given is None or is_constant(given), "its axes are computed")
    axes: list[int] = attribute(node, "axes", ints_of(given)) or []
    need(axes or not attribute(node, "noop_with_empty_axes"), "it reduces no axis")
    return axes


def shifted_log_sum_exp(b: Builder, x: ir.Value, axes: Sequence[int]) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Builds m = ReduceMax(x), x - m and Log(ReduceSum(Exp(x - m))), and returns all three."""
    dtype = type_of(x)
    bound = float(min(dtype.max, ir.DataType.FLOAT.max))  # an infinite shift would give NaN
    peak = b.Min(b.Max(reduced(b, "ReduceMax", x, axes), number(b, -bound, x)), number(b, bound, x))
    shifted = b.Sub(x, peak)
    return peak, shifted, b.Log(reduced(b, "ReduceSum", b.Exp(shifted), axes))


@rule("ReduceLogSumExp")
def shifted_a_log_sum_exp(b: Builder, node: ir.Node) -> ir.Value | None:
    """ReduceLogSumExp(x) -> m + Log(ReduceSum(Exp(x - m))), where m is the largest element. That cannot overflow."""
    x, axes = operand(node), constant_axes(node)
    if x.dtype not in FLOATS:
        return None
    peak, _, logarithm = shifted_log_sum_exp(b, x, axes)
    y = b.Add(logarithm, peak)
    if attribute(node, "keepdims", 1):
        return y
    return with_axes(b, "Squeeze", y, *axes) if axes else b.Squeeze(y)


@rule("Mean")
def wrote_a_mean_as_a_sum(b: Builder, node: ir.Node) -> ir.Value:
    """Mean(a, b) -> a / 2 + b / 2. Dividing first keeps the sum in range."""
    count = len(node.inputs)
    return functools.reduce(b.Add, (times(b, operand(node, index), 1 / count) for index in range(count)))


@rule("Compress")
def gathered_by_a_constant_mask(b: Builder, node: ir.Node) -> ir.Value:
    """Compress(x, constant mask) -> Gather(x, the indices where the mask is true)."""
    indices = np.flatnonzero(known(array_of(node.inputs[1]), "its condition is computed")).astype(np.int64)
    if (axis := attribute(node, "axis")) is None:
        return b.Gather(b.Reshape(operand(node), ints(-1)), indices, axis=0)
    return b.Gather(operand(node), indices, axis=axis)


@rule("AffineGrid")
def wrote_a_grid_as_a_product(b: Builder, node: ir.Node) -> ir.Value:
    """AffineGrid(theta, constant size) -> MatMul(the coordinates of every position, theta transposed)."""
    theta, sizes = operand(node), known(ints_of(node.inputs[1]), "its size is computed")[2:]
    if attribute(node, "align_corners"):
        coordinates = [np.linspace(-1, 1, size) for size in sizes]
    else:
        coordinates = [(2 * np.arange(size) + 1) / size - 1 for size in sizes]
    grid = np.stack([*reversed(np.meshgrid(*coordinates, indexing="ij")), np.ones(sizes)], axis=-1)
    rows = b.constant(grid.reshape(1, -1, len(sizes) + 1), dtype=type_of(theta))
    return b.Reshape(b.MatMul(rows, b.Transpose(theta, perm=[0, 2, 1])), ints(0, *sizes, len(sizes)))


def _fourier(length: int, *, onesided: bool, inverse: bool = False) -> Array:
    """Returns the complex matrix of the transform, with a row for each sample and a column for each frequency."""
    need(length <= _LONGEST_TRANSFORM, f"a transform of {length} samples is too long for a matrix")
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length)) % length / length
    matrix: Array = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    return matrix


def _as_pairs(matrix: Array, parts: int) -> Array:
    """Returns a complex matrix as a real one, with the axes [sample, real or imaginary part, interleaved result]."""
    rows = np.stack([matrix, 1j * matrix][:parts], axis=1)
    return np.stack([rows.real, rows.imag], axis=-1).reshape(len(matrix), parts, -1)


@rule("STFT")
def wrote_an_stft_as_a_conv(b: Builder, node: ir.Node) -> ir.Value:
    """STFT(x) -> a strided Conv whose filters are the windowed cosines and sines."""
    x, step, window = operand(node), scalar_of(node.inputs[1]), input_at(node, 2)
    shape = array_of(window)
    need(window is None or shape is not None, "its window is computed")
    length = known(scalar_of(input_at(node, 3)) if shape is None else shape.size, "its frame length is computed")
    if known_rank(x) == 2:
        x = with_axes(b, "Unsqueeze", x, 2)
    parts = known(size_of(x, 2), "it is not known whether its signal is complex")
    matrix = _fourier(int(length), onesided=bool(attribute(node, "onesided", 1)))
    filters = _as_pairs(matrix if shape is None else matrix * shape.astype(np.float64)[:, None], parts).T
    weights = b.constant(filters, dtype=type_of(x), of=[window] if window else ())
    y = b.Conv(b.Transpose(x, perm=[0, 2, 1]), weights, strides=[int(known(step, "its step is computed"))])
    return b.Reshape(b.Transpose(y, perm=[0, 2, 1]), ints(0, 0, matrix.shape[1], 2))


@rule("DFT")
def wrote_a_dft_as_a_product(b: Builder, node: ir.Node) -> ir.Value:
    """DFT(x) -> MatMul by the cosines and sines."""
    x, inverse, onesided = operand(node), bool(attribute(node, "inverse")), bool(attribute(node, "onesided"))
    need(all(value is None or is_constant(value) for value in node.inputs[1:]), "its length or axis is computed")
    need(not (inverse and onesided), "it is a one-sided inverse")
    rank, given = known_rank(x), scalar_of(input_at(node, 2))
    axis = int(attribute(node, "axis", 1) if b.opsets[""] < 20 else -2 if given is None else given) % rank
    size, parts = (known(size_of(x, each), "the size of its axis is not static") for each in (axis, -1))
    matrix = _fourier(int(scalar_of(input_at(node, 1)) or size), onesided=onesided, inverse=inverse)[:size]
    need(len(matrix) == size, "it cuts its signal short")
    order, kept = [*(each for each in range(rank - 1) if each != axis), axis, rank - 1], [0] * (rank - 2)
    weights = b.constant(_as_pairs(matrix, parts).reshape(size * parts, -1), dtype=type_of(x))
    y = b.MatMul(b.Reshape(b.Transpose(x, perm=order), ints(*kept, size * parts)), weights)
    return b.Transpose(b.Reshape(y, ints(*kept, matrix.shape[1], 2)), perm=np.argsort(order).tolist())


RULES = [
    spelled_out_a_gelu,
    compared_with_infinity,
    marked_the_largest,
    shifted_a_log_sum_exp,
    wrote_a_mean_as_a_sum,
    gathered_by_a_constant_mask,
    wrote_a_grid_as_a_product,
    wrote_an_stft_as_a_conv,
    wrote_a_dft_as_a_product,
]
