"""Computes an op's result for each scale by itself. An op that mixes anchors, or that the DLA lacks, fails to match."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.target import Dla
from surgery.graph.constants import Array, array_of, is_constant
from surgery.graph.indexing import has_constant_parameters, reduced_axes, slice_ranges
from surgery.graph.nodes import VIEWS, attribute, input_at, is_op, operand
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window, windows_of
from surgery.passes.lowering.axes import CHANNELS, in_range, joined
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.channelwise import POINTWISE
from surgery.passes.lowering.heads.anchors import Joined
from surgery.passes.lowering.heads.features import FeatureMap, as_a_map, as_features, per_position

MOVES = ("Transpose", "Slice", "Split", "Gather", *VIEWS)
_MOST_GROUPS = 64  # of features in one anchor, each of which gets a Softmax or a group of a Conv
_MIXES = "it mixes anchors, or its parameters are not constant"
_Layer = Callable[..., ir.Value]  # from the builder and a feature map for each operand


def by_scale(node: ir.Node, inputs: Sequence[Joined | None], dla: Dla) -> list[Joined]:
    """Returns the node's outputs. `inputs` has None for each input that is not joined from scales."""
    x = next(each for each in inputs if each is not None)
    for value, each in zip(node.inputs, inputs, strict=True):
        fits = value is None or is_constant(value) or (each is not None and each.has_the_anchors_of(x))
        need(fits, "its operands have different anchors")
    if is_op(node, "Concat"):
        return [_concatenated(node, [known(each, "it joins a constant") for each in inputs])]
    if is_op(node, "Add", "Sub", "Mul", "Div", "Max", "Min") and len(inputs) == 2:
        need(len(sizes_of(node.outputs[0])) == x.scales[0].ndim, "its constant adds axes")
        return [replace(x, scales=_arithmetic(node, x, inputs))]
    need(inputs[0] is not None and has_constant_parameters(node), _MIXES)
    if is_op(node, *MOVES):
        return _moved(node, x)
    if is_op(node, "ReduceSum", "ReduceMean"):
        return [_reduced(node, x)]
    if is_op(node, "Conv", "MatMul"):
        return [_product(node, x)]
    if is_op(node, "Softmax") and dla.softmax:
        return [_along(x, attribute(node, "axis", -1), _softmax)]
    if is_op(node, *POINTWISE, "Pow"):
        return [_pointwise(node, x)]
    raise MatchFailure("the DLA has no such layer")


def _through(layer: _Layer, *operands: Array, shape: Sequence[int] | None = None) -> Array:
    """Returns the features that come out of a layer which takes these features as its channels."""
    operands, shape = np.broadcast_arrays(*operands), shape or np.broadcast_shapes(*(each.shape for each in operands))
    result = FeatureMap(lambda b: layer(b, *(as_a_map(b, each) for each in operands)))
    return result.features(np.arange(math.prod(shape)).reshape(shape))


def _pointwise(node: ir.Node, x: Joined) -> Joined:
    op, parameters, attributes = node.op_type, node.inputs[1:], dict(node.attributes)
    need(all(each is None or math.prod(sizes_of(each)) == 1 for each in parameters), _MIXES)
    return replace(x, scales=[_through(lambda b, y: b.node(op, y, *parameters, **attributes), s) for s in x.scales])


def _feature_axis(x: Joined, axis: int) -> int:
    need(axis % x.scales[0].ndim not in (0, x.axis), _MIXES)
    return axis % int(x.scales[0].ndim)


def _concatenated(node: ir.Node, inputs: Sequence[Joined]) -> Joined:
    axis, scales = _feature_axis(inputs[0], attribute(node, "axis")), zip(*(x.scales for x in inputs), strict=True)
    return replace(inputs[0], scales=[np.concatenate(each, axis) for each in scales])


def _moved(node: ir.Node, x: Joined) -> list[Joined]:
    before, after = sizes_of(operand(node)), sizes_of(node.outputs[0])
    if is_op(node, "Transpose"):
        order = attribute(node, "perm", list(range(len(before)))[::-1])
        need(order[0] == 0, _MIXES)
        return [Joined(order.index(x.axis), x.grids, [each.transpose(order) for each in x.scales])]
    if is_op(node, "Split"):
        axis = _feature_axis(x, attribute(node, "axis", 0))
        ends = np.cumsum([sizes_of(each)[axis] for each in node.outputs])[:-1]
        return [replace(x, scales=parts) for parts in zip(*(np.split(s, ends, axis) for s in x.scales), strict=True)]
    if is_op(node, "Slice", "Gather"):
        gathered = {attribute(node, "axis", 0): array_of(node.inputs[1])}
        for axis, given in (known(slice_ranges(node), _MIXES) if is_op(node, "Slice") else gathered).items():
            if not np.array_equal(index := np.ravel(known(given, _MIXES)), range(before[axis])):
                index = in_range(index, before[axis])
                x = replace(x, scales=[each.take(index, _feature_axis(x, axis)) for each in x.scales])
        before = tuple(before[a] if a in (0, x.axis) else size for a, size in enumerate(x.scales[0].shape))
    return [_viewed(x, before, after)]


def _viewed(x: Joined, before: Sequence[int], after: Sequence[int]) -> Joined:
    """Reshapes the features, and leaves the batch and the anchors whole."""
    kept = before[0], math.prod(before[: x.axis]), before[x.axis]
    fitting = (axis for axis in range(1, len(after)) if (after[0], math.prod(after[:axis]), after[axis]) == kept)
    axis = known(next(fitting, None), _MIXES)
    shapes = ((1, *after[1:axis], grid.anchors, *after[axis + 1 :]) for grid in x.grids)
    return Joined(axis, x.grids, [each.reshape(shape) for each, shape in zip(x.scales, shapes, strict=True)])


def _reduced(node: ir.Node, x: Joined) -> Joined:
    before, axes = sizes_of(operand(node)), tuple(_feature_axis(x, each) for each in known(reduced_axes(node), _MIXES))
    gain = 1 / math.prod(before[axis] for axis in axes) if is_op(node, "ReduceMean") else 1
    x = replace(x, scales=[each.sum(axes, keepdims=True) * gain for each in x.scales])
    return _viewed(x, [1 if axis in axes else size for axis, size in enumerate(before)], sizes_of(node.outputs[0]))


def _along(x: Joined, axis: int, work: Callable[[Array], Array]) -> Joined:
    """Applies `work` to a matrix of features, each row of which lies along the axis."""
    axis, scales = _feature_axis(x, axis), []
    for features in (np.moveaxis(each, axis, -1) for each in x.scales):
        rows = features.reshape(-1, features.shape[-1])
        need(len(rows) <= _MOST_GROUPS, f"it would become more than {_MOST_GROUPS} layers for each scale")
        scales.append(np.moveaxis(work(rows).reshape(*features.shape[:-1], -1), -1, axis))
    return replace(x, scales=scales)


def _softmax(rows: Array) -> Array:
    def layer(b: LoweringBuilder, x: ir.Value) -> ir.Value:
        parts = b.split(x, CHANNELS, [rows.shape[1]] * len(rows))
        return joined(b, [b.Softmax(each, axis=CHANNELS) for each in parts], CHANNELS)

    return _through(layer, rows)


def _product(node: ir.Node, x: Joined) -> Joined:
    """One filter, such as a distribution's expectation, joins the sums. More filters become a Conv."""
    weight, bias, is_conv = operand(node, 1), input_at(node, 2), is_op(node, "Conv")
    shape = sizes_of(weight)
    is_pointwise = is_conv and attribute(node, "group", 1) == 1 and set(windows_of(node)) == {Window()}
    need(is_pointwise or (not is_conv and len(shape) <= 2), _MIXES)
    filters = shape[0] if is_conv else math.prod(shape[1:])

    def matrix(array: Array) -> Array:
        return array.reshape(filters, -1) if is_conv else array.reshape(-1, filters).T

    def weighted_sums(rows: Array) -> Array:
        gains, shift = matrix(known(array_of(weight), _MIXES))[0].tolist(), array_of(bias)
        sums = [functools.reduce(operator.add, map(operator.mul, row, gains)) for row in rows]
        return as_features([each if shift is None else each.shifted(shift.astype(float)) for each in sums], [-1, 1])

    def convolved(rows: Array) -> Array:
        groups, wide = len(rows), len(rows) * filters

        def layer(b: LoweringBuilder, y: ir.Value) -> ir.Value:
            tiled = b.derived(weight, lambda w: np.tile(matrix(w), (groups, 1)), (wide, rows.shape[1], 1, 1), ".conv")
            shifts = bias and b.derived(bias, lambda array: np.tile(array, groups), (wide,), ".conv")
            return b.Conv(y, tiled, shifts, kernel_shape=[1, 1], group=groups)

        return _through(layer, rows, shape=(groups, filters))

    result = _along(x, CHANNELS if is_conv else -1, weighted_sums if filters == 1 else convolved)
    after = sizes_of(node.outputs[0])
    return result if len(shape) > 1 else _viewed(result, (*after, 1), after)


def _arithmetic(node: ir.Node, x: Joined, inputs: Sequence[Joined | None]) -> list[Array]:
    op, (left, right) = node.op_type, inputs
    if left is not None and right is not None:
        need(op != "Div", "the DLA has no FP16 division")
        pairs = zip(left.scales, right.scales, strict=True)
        if op in ("Add", "Sub"):
            return [first + second * (1 if op == "Add" else -1) for first, second in pairs]
        return [_through(lambda b, *maps: b.node(op, *maps), *pair) for pair in pairs]
    numbers = known(array_of(node.inputs[left is not None]), _MIXES)
    if op == "Div":
        need(left is not None and numbers.all(), "the DLA has no FP16 division")
        op, numbers = "Mul", 1 / numbers.astype(np.float64)
    scales = x.scales
    if op == "Sub":
        op, numbers, scales = ("Add", -numbers, scales) if left else ("Add", numbers, [each * -1 for each in scales])
    return [_with_constant(op, *pair) for pair in zip(scales, x.constant_by_scale(numbers), strict=True)]


def _with_constant(op: str, features: Array, numbers: Array) -> Array:
    shape = np.broadcast_shapes(features.shape, numbers.shape[:-1])
    features = np.broadcast_to(features, shape)
    rows = np.broadcast_to(numbers, (*shape, numbers.shape[-1])).reshape(features.size, -1)
    if op == "Add":
        return as_features([each.shifted(row) for each, row in zip(features.flat, rows, strict=True)], shape)
    if op == "Mul" and rows.shape[1] == 1:
        return as_features([each * float(row[0]) for each, row in zip(features.flat, rows, strict=True)], shape)
    return _through(lambda b, x: b.node(op, x, per_position(b, rows, x)), features)
