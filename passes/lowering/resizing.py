"""Lowers Resize in any mode. Along each axis a Resize is a matrix, which is found by running ONNX Runtime."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import attribute, input_at, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, SPATIAL, WIDTH, enlarged, gathered, mapped, need_small_matrix
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.pooling import average, window_counts


def resize_scales(node: ir.Node) -> dict[int, float] | None:
    """Returns a Resize's scales by axis: empty if it is given sizes, and None if it cannot be rebuilt."""
    stretches = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if len(node.inputs) < 3 or crops or not stretches or not has_constant_parameters(node):
        return None
    rank, scales = len(sizes_of(operand(node))), array_of(input_at(node, 2))
    if scales is None or not scales.size:
        return {}
    return {axis % rank: float(each) for axis, each in zip(attribute(node, "axes", range(rank)), scales, strict=True)}


def resized_axes(node: ir.Node, scales: Mapping[int, float]) -> list[int]:
    before, after = sizes_of(operand(node)), sizes_of(node.outputs[0])
    return [axis for axis in range(len(before)) if before[axis] != after[axis] or scales.get(axis, 1) != 1]


def resize_arguments(
    node: ir.Node, sources: Sequence[int | None], shape: Sequence[int]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns the inputs and attributes that resize each axis of `shape` as the node does its axis in `sources`."""
    scales, sizes = resize_scales(node), sizes_of(node.outputs[0])
    attributes = {name: attr for name, attr in node.attributes.items() if name != "axes"}
    if scales:
        factors = [1 if axis is None else scales.get(axis, 1) for axis in sources]
        return [None, np.array(factors, np.float32)], attributes
    wanted = [size if axis is None else sizes[axis] for axis, size in zip(sources, shape, strict=True)]
    return [None, None, np.array(wanted, np.int64)], attributes


def probed_resize(b: LoweringBuilder, node: ir.Node, x: Array, sources: Sequence[int | None]) -> Array:
    parameters, attributes = resize_arguments(node, sources, x.shape)
    return b.probed("Resize", x, *parameters, **attributes)


def resize_matrix(b: LoweringBuilder, node: ir.Node, axis: int) -> Array:
    """Returns what a Resize does along one axis, with a row for each position of its result."""
    before, after = sizes_of(operand(node))[axis], sizes_of(node.outputs[0])[axis]
    need_small_matrix(max(before, after), before)
    units = np.eye(before, dtype=np.float32)[np.newaxis, :, :, np.newaxis]
    return probed_resize(b, node, units, [None, None, axis, None])[0, :, :, 0].T


def _matrices(b: LoweringBuilder, node: ir.Node) -> dict[int, Array]:
    scales = known(resize_scales(node), "it crops, keeps an aspect ratio, or has computed sizes")
    before, after = sizes_of(operand(node)), sizes_of(node.outputs[0])
    matrices = {axis: resize_matrix(b, node, axis) for axis in resized_axes(node, scales)}
    # The runtime has special cases for some shapes, so the matrices are checked on the real shape.
    shape = [size if axis in matrices else 1 for axis, size in enumerate(before)]
    got = np.random.RandomState(0).standard_normal(shape).astype(np.float32)
    want = probed_resize(b, node, got, [axis if axis in matrices else None for axis in range(4)])
    for axis, matrix in matrices.items():
        got = np.moveaxis(np.tensordot(matrix, got, (1, axis)), 0, axis)
    fits = all(len(matrix) == after[axis] for axis, matrix in matrices.items()) and got.shape == want.shape
    need(fits and np.allclose(got, want, rtol=0, atol=2e-5), "it cannot be done one axis at a time")
    return matrices


def _whole_factor(matrix: Array, mode: str) -> int | None:
    """Returns the integer factor with which the DLA's own Resize would give this matrix, if there is one."""
    outputs, size = matrix.shape
    if outputs % size:
        return None
    factor, places = outputs // size, np.arange(outputs)
    places = places // factor if mode == "nearest" else np.clip((places + 0.5) / factor - 0.5, 0, size - 1)
    expected = np.maximum(1 - np.abs(np.subtract.outer(places, np.arange(size))), 0)
    # The runtime computes its coordinates in FP32, and the tolerance allows for that rounding.
    return factor if np.allclose(matrix, expected, rtol=0, atol=1e-6 + 2e-7 * size) else None


@lowering("Resize")
def resize_by_whole_scales(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Sizes become scales. A large factor becomes several Resizes, or a nearest Resize and pools. Downsampling becomes
    a stride or a filter. Any other mode or factor becomes a 1x1 Conv along each axis. A nearest Resize that the
    target's `rejects` names may become a ConvTranspose.
    """
    x, matrices = operand(node), _matrices(b, node)

    def whole(mode: str) -> dict[int, int] | None:
        found = {axis: _whole_factor(matrix, mode) or 0 for axis, matrix in matrices.items()}
        return found if all(found.values()) and found.keys() <= {HEIGHT, WIDTH} else None

    def native(mode: str) -> ir.Value | None:
        return None if (scales := whole(mode)) is None else enlarged(b, x, scales, mode)

    def smoothed() -> ir.Value | None:
        return None if (scales := whole("linear")) is None else _smoothed(b, x, scales)

    def deconvolved() -> ir.Value | None:
        """A ConvTranspose repeats each value, for a board that rejects the Resize."""
        if not b.dla.rejects or (scales := whole("nearest")) is None:
            return None
        channels, window = sizes_of(x)[CHANNELS], [scales.get(axis, 1) for axis in SPATIAL]
        need_small_matrix(channels * math.prod(window), channels)
        b.need_safe_zeros()
        weight = b.numbers(np.multiply.outer(np.eye(channels), np.ones(window)), x)
        return b.ConvTranspose(x, weight, kernel_shape=window, strides=window)

    def by_axes(order: Sequence[int]) -> ir.Value:
        return functools.reduce(lambda y, axis: mapped(b, y, axis, matrices[axis]), order, x)

    others = [functools.partial(by_axes, order) for order in itertools.permutations(matrices)]
    return b.first(
        lambda: native("nearest") if matrices else x,
        lambda: native("linear"),
        lambda: b.cheapest(*others, smoothed, deconvolved),
    )


def _smoothed(b: LoweringBuilder, x: ir.Value, scales: Mapping[int, int]) -> ir.Value:
    """Builds a linear upsampling by n as a nearest one, followed by an average over n.

    For an even n, that gives the values on the borders between rows. An average over 2 moves those to the centres. So
    does the DLA's linear Resize by an even factor, which then does most of the upsampling.
    """
    rests = range(b.dla.max_linear_scale, 1, -2)
    last = {axis: rest for axis, n in scales.items() if (rest := next((r for r in rests if n % (2 * r) == 0), None))}
    first = {axis: scales.get(axis, 1) // last.get(axis, 1) for axis in (HEIGHT, WIDTH)}
    for axis, n in first.items():
        x = gathered(b, x, axis, np.arange(sizes_of(x)[axis]).repeat(n))
    boxes = [Window(n, 1, n // 2, n // 2) for n in first.values()]
    for windows in (boxes, [Window(1 if n % 2 or axis in last else 2) for axis, n in first.items()]):
        if set(windows) != {Window()}:
            counts = [window_counts(each, size, 0, 0) for each, size in zip(windows, sizes_of(x)[2:], strict=True)]
            x = average(b, x, windows, counts)
    x = enlarged(b, x, last, "linear") if last else x
    return b.cropped(x, {axis: (n // 2, sizes_of(x)[axis] - n // 2) for axis, n in last.items()})
