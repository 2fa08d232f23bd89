"""Other exact forms of layers that the DLA supports by its documents, and that a target's entries say it rejects."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.traits import largest_allowed, rejection_of
from surgery.graph.constants import Array, array_of, is_constant, live_inputs
from surgery.graph.indexing import has_constant_parameters, slice_ranges
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import known, need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window
from surgery.passes.affine import batchnorm_affine
from surgery.passes.lowering import arithmetic, pooling
from surgery.passes.lowering.axes import (
    CHANNELS,
    MAX_WEIGHTS,
    SPATIAL,
    expanded,
    filtered,
    gathered,
    joined,
    mixed_channels,
    need_small_matrix,
    padded,
)
from surgery.passes.lowering.builder import LoweringBuilder, even_parts, largest_divisor, lowering
from surgery.passes.lowering.convolution import (
    Convolution,
    convolved,
    need_no_int8_scale,
    need_unambiguous_auto_pad,
    over_channels,
    some_filters,
    spans,
    tap_positions,
    without_padding,
)

Form = Callable[[LoweringBuilder, ir.Node], ir.Value | None]
_FORMS: dict[str, list[Form]] = defaultdict(list)
_BLOCK = 32  # the channels of a grouped Conv that one dense Conv takes over
_MOST_TAPS = 16
_ALL_REJECTED = "the board rejects each of its other forms too"


def _form_of(*op_types: str) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        for op_type in op_types:
            _FORMS[op_type].append(form)
        return form

    return register


@_form_of("Relu")
def _relu_as_max(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    return b.Max(operand(node), b.numbers(np.zeros((1, 1, 1, 1)), operand(node)))


@_form_of("LeakyRelu")
def _leaky_as_prelu(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    x = operand(node)
    return b.PRelu(x, b.numbers(np.full((1, sizes_of(x)[CHANNELS], 1, 1), attribute(node, "alpha", 0.01)), x))


@_form_of("LeakyRelu", "PRelu")
def _leaky_as_max(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """For a slope between 0 and 1, the result is the larger of x and slope * x."""
    x, weights = operand(node), [operand(node, 1)] if is_op(node, "PRelu") else []
    slope = (
        known(array_of(weights[0]), "its slope is computed") if weights else np.array(attribute(node, "alpha", 0.01))
    )
    need(slope.size == 1 or slope.shape[-3:] == (slope.size, 1, 1), "its slope varies within a channel")
    need(((slope > 0) & (slope <= 1)).all(), "its slope is not between 0 and 1")
    return b.Max(x, b.scaled(x, slope.ravel(), gain_of=weights))


@_form_of("PRelu")
def _prelu_by_halves(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    x = operand(node)
    return b.Sub(b.Relu(x), b.Mul(b.Relu(b.scaled(x, -1)), operand(node, 1)))


@_form_of("Sigmoid")
def _sigmoid_as_tanh(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    return b.scaled(b.Tanh(b.scaled(operand(node), 0.5)), 0.5, 0.5)


@_form_of("Tanh")
def _tanh_as_sigmoid(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    return b.scaled(b.Sigmoid(b.scaled(operand(node), 2)), 2, -1)


@_form_of("Abs")
def _absolute_as_max(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    return b.Max(operand(node), b.scaled(operand(node), -1))


def _operands(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    need(len(node.inputs) == 2, "it has more than two operands")
    return operand(node, 0), operand(node, 1)


def _negated(b: LoweringBuilder, x: ir.Value) -> ir.Value:
    return b.derived(x, np.negative, sizes_of(x), ".negated", elementwise=True) if is_constant(x) else b.scaled(x, -1)


@_form_of("Add", "Sub")
def _with_the_other_sign(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    first, second = _operands(node)
    return b.node("Sub" if is_op(node, "Add") else "Add", first, _negated(b, second))


@_form_of("Max", "Min", "Mul")
def _of_the_negatives(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Max(a, b) is -Min(-a, -b), and the other way round. a * b is -(a * -b), whose operands are never the same."""
    first, second = _operands(node)
    if is_op(node, "Mul"):
        return b.scaled(b.Mul(first, _negated(b, second)), -1)
    return b.scaled(b.node("Min" if is_op(node, "Max") else "Max", _negated(b, first), _negated(b, second)), -1)


@_form_of("Add")
def _doubled(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    return b.scaled(operand(node), 2) if node.inputs[0] is node.inputs[1] else None


@_form_of("Add", "Sub", "Mul", "Max", "Min")
def _without_a_broadcast(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    full = sizes_of(node.outputs[0])

    def whole(x: ir.Value) -> ir.Value:
        return (
            b.derived(x, lambda array: np.broadcast_to(array, full), full, ".whole")
            if is_constant(x)
            else expanded(b, x, full)
        )

    return b.node(node.op_type, *map(whole, _operands(node)))


@_form_of("BatchNormalization")
def _scale_as_a_conv(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    x, affine = operand(node), batchnorm_affine(node)
    gain, shift = affine.spread(sizes_of(x)[CHANNELS])
    weights = [operand(node, index) for index in range(1, 5)]
    kernel, bias = (b.numbers(each, x, of=weights) for each in (gain.reshape(-1, 1, 1, 1), shift))
    return b.Conv(x, kernel, bias, kernel_shape=[1, 1], group=len(gain))


@_form_of("Concat")
def _joined_in_pairs(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    parts, axis = [operand(node, index) for index in range(len(node.inputs))], attribute(node, "axis") % 4
    return functools.reduce(lambda first, second: joined(b, [first, second], axis), parts)


def _picked_channels(b: LoweringBuilder, x: ir.Value, kept: range) -> ir.Value:
    need_small_matrix(len(kept), sizes_of(x)[CHANNELS])
    return mixed_channels(b, x, np.eye(sizes_of(x)[CHANNELS], dtype=np.float32)[list(kept)])


@_form_of("Slice")
def _slice_as_a_conv(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    x, ranges = operand(node), known(slice_ranges(node), "its parameters are not constant")
    cut = [axis for axis, kept in ranges.items() if kept != range(sizes_of(x)[axis])]
    need(cut == [CHANNELS], "it does not cut only the channels")
    return _picked_channels(b, x, ranges[CHANNELS])


@_form_of("ReduceMax", "GlobalMaxPool")
def _maximum_by_pools(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    with b.limited(reduce_max=False):
        return _value_of(pooling.reduction_as_pools.apply(b, node))


@_form_of("MaxPool")
def _maximum_of_taps(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Along each axis, the result is the Max of one shifted and strided copy of the input for each tap."""
    x, windows = operand(node), pooling.explicit_windows(node)
    need(max(each.kernel for each in windows) <= _MOST_TAPS, "its window has too many taps")
    is_nonnegative = b.bounds.of(x).low >= 0

    def by_filters(y: ir.Value, axis: int, window: Window) -> ir.Value:
        need(is_nonnegative or not window.before + window.after, "padding with zeros could change its maximum")
        return b.summed([filtered(b, y, axis, tap, window) for tap in np.eye(window.kernel)], "Max")

    def by_slices(y: ir.Value, axis: int, window: Window) -> ir.Value:
        """A tap on the padding reads the nearest real position, which is in its window too."""
        need(window.dilation == 1, "it is dilated")
        taps = tap_positions(window, sizes_of(y)[axis]).clip(0, sizes_of(y)[axis] - 1)
        return b.summed([gathered(b, y, axis, column) for column in taps.T], "Max")

    for axis, window in zip(SPATIAL, windows, strict=True):
        taps = tap_positions(window, size := sizes_of(x)[axis])
        need(((taps >= 0) & (taps < size)).any(axis=1).all(), "one of its windows sees only padding")
        if window != Window():
            x = b.cheapest(*(functools.partial(each, x, axis, window) for each in (by_filters, by_slices)))
    return x


def _convolution(node: ir.Node) -> Convolution:
    conv = Convolution.of(node)
    need_unambiguous_auto_pad(node, conv)
    return conv


@_form_of("Conv")
def _in_smaller_windows(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    kernel = largest_allowed(b.dla, "Conv", "window", b.dla.max_kernel)
    with b.limited(max_kernel=kernel, max_conv_stride=largest_allowed(b.dla, "Conv", "stride", b.dla.max_conv_stride)):
        return convolved(b, _convolution(node))


@_form_of("Conv")
def _strided_afterwards(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    conv = _convolution(node)
    y = convolved(b, replace(conv, windows=tuple(replace(each, stride=1) for each in conv.windows)))
    for axis in SPATIAL:
        y = gathered(b, y, axis, np.arange(conv.outputs(axis)) * conv.window(axis).stride)
    return y


@_form_of("Conv")
def _padded_beforehand(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    conv = _convolution(node)
    for axis in SPATIAL:
        window = conv.window(axis)
        x = padded(b, conv.x, axis, window.before, window.after)
        conv = replace(conv.with_window(axis, replace(window, before=0, after=0)), x=x)
    return convolved(b, conv)


@_form_of("Conv")
def _with_zeros_between_taps(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    conv = _convolution(node)
    (rows, columns), shape = conv.windows, (*sizes_of(conv.weight)[:2], *(each.reach for each in conv.windows))
    if shape == sizes_of(conv.weight) or max(shape[2:]) > b.dla.max_kernel:
        return None
    b.need_safe_zeros()

    def spread(array: Array) -> Array:
        wide = np.zeros(shape, array.dtype)
        wide[..., :: rows.dilation, :: columns.dilation] = array
        return wide

    windows = tuple(replace(each, kernel=each.reach, dilation=1) for each in conv.windows)
    return convolved(b, replace(conv, weight=b.derived(conv.weight, spread, shape, ".spread"), windows=windows))


@_form_of("Conv")
def _tap_by_tap(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    conv = _convolution(node)
    need(math.prod(each.kernel for each in conv.windows) <= _MOST_TAPS, "its window has too many taps")
    return without_padding(b, conv, SPATIAL)


@_form_of("Conv")
def _in_dense_blocks(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A few groups at a time become one Conv with no groups, whose weights are 0 between them."""
    conv = _convolution(node)
    if conv.groups == 1:
        return None
    filters, depth, *kernel = sizes_of(conv.weight)
    together, each_has = largest_divisor(conv.groups, max(_BLOCK // depth, 1)), filters // conv.groups
    together = conv.groups if conv.groups // together > _BLOCK else together
    shape = (together * each_has, together * depth, *kernel)
    need(math.prod(shape) <= MAX_WEIGHTS, "without groups, it would have too many weights")
    if together > 1:
        b.need_safe_zeros()

    def dense(array: Array) -> Array:
        blocks = np.zeros((together, each_has, together, depth, *kernel), array.dtype)
        blocks[np.arange(together), :, np.arange(together)] = array.reshape(together, each_has, depth, *kernel)
        return blocks.reshape(shape)

    def results() -> Iterator[ir.Value]:
        for index, x in enumerate(b.split(conv.x, CHANNELS, [shape[1]] * (conv.groups // together))):
            part = some_filters(b, conv, range(index * shape[0], (index + 1) * shape[0]))
            yield convolved(b, replace(part, x=x, weight=b.derived(part.weight, dense, shape, ".dense"), groups=1))

    return joined(b, list(results()), CHANNELS)


@_form_of("Conv")
def _in_fewer_channels(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    conv = _convolution(node)
    channels, filters = sizes_of(conv.x)[CHANNELS], sizes_of(conv.weight)[0]
    unit = channels // conv.groups if conv.groups > 1 else 1
    most = {
        key: largest_allowed(b.dla, "Conv", key, b.dla.max_dim, _BLOCK) for key in ("channels", "filters", "groups")
    }
    fit = (
        min(most["channels"], most["filters"] * channels // filters, most["groups"] * unit)
        if conv.groups > 1
        else most["channels"]
    )
    units = even_parts(channels // unit, -(-channels // unit // max(fit // unit, 1)))
    pieces = b.split(conv.x, CHANNELS, [each * unit for each in units])
    kept = spans(even_parts(filters, 1 if conv.groups > 1 else -(-filters // most["filters"])))
    return joined(b, [y for own in kept for y in over_channels(b, some_filters(b, conv, own), pieces)], CHANNELS)


def _value_of(replacement: object) -> ir.Value | None:
    return replacement if isinstance(replacement, ir.Value) else None


def _by_the_usual_rule(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    rule = pooling.large_maximum_as_a_chain if is_op(node, "MaxPool") else arithmetic.affine_as_scale
    return _value_of(rule.apply(b, node))


_form_of("MaxPool", "Add", "Sub", "Mul")(_by_the_usual_rule)


@lowering(*_FORMS)
def rejected_layer_in_another_form(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A layer that the target's `rejects` names becomes the fastest equal form that it does not name. A Conv is split
    by taps or channels, or loses its groups, dilation, stride or padding. A MaxPool becomes a Max of shifted copies.
    An activation or an elementwise layer is built from the others, and a Slice or a Scale becomes a Conv.
    """
    if rejection_of(node, b.dla) is None:
        return None
    result = b.cheapest(*(functools.partial(form, b, node) for form in _FORMS[node.op_type]))
    need(not b.price(b.ancestry(result)[::-1])[0], _ALL_REJECTED)
    return result


@lowering("Split")
def rejected_split_in_pieces(b: LoweringBuilder, node: ir.Node) -> list[ir.Value] | None:
    """A Split that the target's `rejects` names becomes a Slice or a 1x1 Conv for each output."""
    if rejection_of(node, b.dla) is None or not has_constant_parameters(node):
        return None
    axis = attribute(node, "axis", 0) % 4
    ranges = spans([sizes_of(each)[axis] for each in node.outputs])

    def piece(kept: range) -> ir.Value:
        return b.cheapest(
            lambda: b.cropped(operand(node), {axis: (kept.start, kept.stop)}),
            lambda: _picked_channels(b, operand(node), kept) if axis == CHANNELS else None,
        )

    results = list(map(piece, ranges))
    need(not b.price(b.ancestry(*results)[::-1])[0], _ALL_REJECTED)
    return results


@lowering("Conv", when="always")
def convolved_without_a_rejected_concat(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A Conv of a Concat that the target's `rejects` names becomes the sum of a Conv for each of its inputs."""
    concat = operand(node).producer()
    if concat is None or not is_op(concat, "Concat") or b.excluded(concat) or rejection_of(concat, b.dla) is None:
        return None
    parts = live_inputs(concat)
    if attribute(concat, "axis") % 4 != CHANNELS or len(parts) < len(concat.inputs) or attribute(node, "group", 1) > 1:
        return None
    need_no_int8_scale(conv := _convolution(node))
    (result,) = over_channels(b, conv, parts)
    return result


RULES = [rejected_layer_in_another_form, rejected_split_in_pieces, convolved_without_a_rejected_concat]
