"""Lowers pools, reductions and Resize in 3-D, as one step for the height and width and another for the depth."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.indexing import reduced_axes
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window, windows_of
from surgery.passes.lowering.axes import mixed_channels, need_small_matrix
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.convolution import tap_positions
from surgery.passes.lowering.pooling import explicit_windows, window_counts
from surgery.passes.lowering.resizing import probed_resize, resize_arguments, resize_matrix, resize_scales, resized_axes
from surgery.passes.lowering.volumes.planes import (
    DEPTH,
    Planes,
    depth_first,
    most_planes,
    need_few_layers,
    planes_of,
    runs_of,
)

_SIDES = (3, 4)  # a volume's height and width


def pool(b: LoweringBuilder, node: ir.Node) -> list[Planes]:
    windows, declared, planes = explicit_windows(node), windows_of(node), planes_of(b, operand(node))
    counted = attribute(node, "count_include_pad", 0)
    overhangs = any(each.after > own.after for each, own in zip(windows, declared, strict=True))
    need(not (counted and overhangs), "runtimes disagree on what its last window counts")
    if set(windows[1:]) != {Window()}:
        attributes: dict[str, Any] = dict(node.attributes)
        for name in attributes.keys() & {"kernel_shape", "strides", "dilations", "pads"}:
            attributes[name] = [size for index, size in enumerate(attribute(node, name)) if index % 3]
        planes = planes.each(lambda x: b.node(node.op_type, x, **attributes))
    window, averages = windows[0], is_op(node, "AveragePool")
    if window == Window():
        return [planes]
    places = tap_positions(window, planes.depth)
    taps = [np.flatnonzero((row >= 0) & (row < planes.depth)).tolist() for row in places]
    need(all(taps), "one of its windows sees only padding")
    runs = runs_of(taps, most_planes(b, planes.channels))
    need_few_layers(sum(len(taps[run[0]]) for run in runs))
    counts = window_counts(window, planes.depth, counted * window.before, counted * window.after)
    if averages and window.kernel > 1:  # dividing first keeps the sum from overflowing
        planes = planes.each(lambda x: b.scaled(x, 1 / window.kernel))
    pieces = []
    for run in runs:
        total = b.summed([planes.at(b, places[list(run), tap]) for tap in taps[run[0]]], "Add" if averages else "Max")
        gain = window.kernel / counts[run[0]] if averages else 1
        pieces.append(total if gain == 1 else b.scaled(total, gain))
    return [Planes(pieces, planes.channels)]


def reduction(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Reduces the height and width of all planes. Layout assignment then finds a slot for the depth of what is left."""
    axes = known(reduced_axes(node), "its axes are not constant")
    sides = [axis - 1 for axis in axes if axis in _SIDES]
    if DEPTH not in axes or not sides or min(axes) < DEPTH:
        return None
    op_type = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}.get(node.op_type, node.op_type)
    planes = planes_of(b, operand(node)).merged(b).each(lambda x: b.reduced(op_type, x, sides))
    result = planes.pieces[0] if planes.depth == 1 else b.reduced(op_type, depth_first(b, planes), [1])
    return b.reshaped(result, sizes_of(node.outputs[0]))


def resize(b: LoweringBuilder, node: ir.Node) -> list[Planes] | None:
    axes = resized_axes(node, known(resize_scales(node), "it crops, keeps an aspect ratio, or has computed sizes"))
    if min(axes, default=0) < DEPTH:
        return None
    planes, matrix = planes_of(b, operand(node)), _along_the_depth(b, node)
    if (np.count_nonzero(matrix, axis=1) == 1).all() and np.allclose(matrix.sum(axis=1), 1, rtol=0, atol=1e-6):
        planes = Planes(planes.parts(b, matrix.argmax(axis=1)), planes.channels)
    else:
        need_small_matrix(*(size * planes.channels for size in matrix.shape))
        mixing = np.kron(matrix, np.eye(planes.channels, dtype=matrix.dtype))
        planes = Planes([mixed_channels(b, planes.at(b, range(planes.depth)), mixing)], planes.channels)

    def resized(x: ir.Value) -> ir.Value:
        parameters, attributes = resize_arguments(node, [None, None, *_SIDES], sizes_of(x))
        return b.Resize(x, *parameters, **attributes)

    return [planes if axes == [DEPTH] else planes.merged(b).each(resized)]


def _along_the_depth(b: LoweringBuilder, node: ir.Node) -> Array:
    """Returns what a Resize does along the depth, as a matrix. ONNX Runtime checks that the two steps equal it."""
    matrix = resize_matrix(b, node, DEPTH)
    sample = np.random.RandomState(0).standard_normal((1, 1, *sizes_of(operand(node))[DEPTH:])).astype(np.float32)
    want = probed_resize(b, node, sample, [None, None, DEPTH, *_SIDES])
    mixed = np.tensordot(matrix, sample[0, 0], 1)[np.newaxis]
    got = probed_resize(b, node, mixed, [None, None, *_SIDES]).reshape(1, 1, len(matrix), *want.shape[-2:])
    need(got.shape == want.shape and np.allclose(got, want, rtol=0, atol=2e-5), "it cannot be done one axis at a time")
    return matrix
