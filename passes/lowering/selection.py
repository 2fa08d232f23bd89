"""Lowers Slice, Gather, Pad, Tile, Expand and Concat on tensors of rank 4."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.dla.support import broadcasts
from surgery.graph.constants import Array, array_of, is_constant, live_inputs
from surgery.graph.indexing import pad_sizes, slice_ranges
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import Replacement, known, need
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, WIDTH, expanded, gathered, in_range, joined, padded
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.simplifying.fusion import fused_a_pad

_VARIABLE = "its parameters are not constant"


@lowering("Slice")
def slice_by_whole_steps(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Bounds become INT32. A step becomes a MaxPool with a window of 1, and a reversal becomes slices or a Conv."""
    x, ranges = operand(node), known(slice_ranges(node), _VARIABLE)
    steps = {axis: each.step for axis, each in ranges.items() if each.step != 1 and len(each) > 1}
    if not steps and all(value is None or value.dtype == ir.DataType.INT32 for value in node.inputs[1:]):
        if all(each.step == 1 for each in ranges.values()):
            return None
    spans = {axis: (min(each), max(each) + 1) for axis, each in ranges.items()}
    # Elements after the last one selected need not be cropped, if the step skips them anyway.
    spans |= {a: (spans[a][0], sizes_of(x)[a]) for a, step in steps.items() if spans[a][1] + step > sizes_of(x)[a]}
    x = b.cropped(x, spans)
    if set(steps) == {HEIGHT, WIDTH} and all(0 < step <= b.dla.max_pool_stride for step in steps.values()):
        return b.MaxPool(x, kernel_shape=[1, 1], strides=[steps[HEIGHT], steps[WIDTH]])
    for axis in steps:
        x = gathered(b, x, axis, np.array(ranges[axis]) - spans[axis][0])
    return x


@lowering("Gather")
def constant_gather(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Constant indices become slices and a Concat, a stride, a nearest Resize, or else a 1x1 Conv."""
    x, axis = operand(node), attribute(node, "axis", 0) % 4
    index = in_range(known(array_of(node.inputs[1]), "its indices are not constant"), sizes_of(x)[axis])
    return gathered(b, x, axis, index) if index.ndim == 1 else None


@lowering("Pad")
def pad_by_slices(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """A constant border becomes a Concat, or a depthwise Conv where no infinity can be spread. Reflect, edge and wrap
    become slices and a Concat.
    """
    x, mode = operand(node), attribute(node, "mode", "constant")
    borders, fill = known(pad_sizes(node), _VARIABLE)
    for axis, (before, after) in enumerate(borders):
        size = sizes_of(x)[axis]
        if mode == "constant":
            x = padded(b, x, axis, before, after, fill)
        elif before or after:
            need(min(before, after) >= 0, "it both crops and copies the border, on which runtimes disagree")
            need(mode == "edge" or max(before, after) < size + (mode == "wrap"), "its border is wider than its input")
            x = gathered(b, x, axis, np.pad(np.arange(size), (before, after), mode))
    return x


@lowering("Conv", "AveragePool", "MaxPool", when="cheaper")
def folded_a_pad(b: LoweringBuilder, node: ir.Node) -> Replacement:
    """A constant Pad that layout assignment has left before a Conv or a pool becomes that layer's own padding."""
    pad = operand(node).producer()
    return None if pad is None or b.excluded(pad) else fused_a_pad.apply(b, node)


@lowering("Tile")
def tile_by_concat(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Tile becomes a Concat of copies, or a nearest Resize along an axis of size 1."""
    x = operand(node)
    for axis, size in enumerate(sizes_of(node.outputs[0])):
        x = gathered(b, x, axis, np.arange(size) % sizes_of(x)[axis])
    return x


@lowering("Expand")
def expand_by_resize(b: LoweringBuilder, node: ir.Node) -> ir.Value:
    """Expand becomes a nearest Resize for height and width, and a Conv of ones for channels."""
    return expanded(b, operand(node), sizes_of(node.outputs[0]))


@lowering("Add", "Sub", "Mul", "Max", "Min", when="always")
def dropped_an_expand(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """op(x, Expand(y)) becomes op(x, y), if the layer can broadcast y itself. Likewise for Tile and Resize from 1x1."""
    full = sizes_of(node.outputs[0])
    for index in (0, 1) if len(node.inputs) == 2 else ():
        producer = operand(node, index).producer()
        if producer is None or not is_op(producer, "Expand", "Tile", "Resize") or b.excluded(producer):
            continue
        small = static_shape(operand(producer))
        if small is None or len(small) != 4 or sizes_of(node.inputs[1 - index]) != full:
            continue
        if is_op(producer, "Resize") and attribute(producer, "coordinate_transformation_mode") == "tf_crop_and_resize":
            continue
        if small[0] == full[0] and small[2:] == (1, 1) and broadcasts(small, full):
            inputs = (operand(producer) if i == index else each for i, each in enumerate(node.inputs))
            return b.node(node.op_type, *inputs)
    return None


@lowering("Concat")
def concat_along_channels(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """The axis is transposed to the channels and back. A constant input is added onto zero padding."""
    axis, live = attribute(node, "axis") % 4, live_inputs(node)
    need(axis != 0 or len(node.inputs) == 1, "it works along the batch")
    if len(live) == len(node.inputs):
        return joined(b, live, axis) if axis != CHANNELS or len(live) == 1 else None
    parts: list[ir.Value] = []
    pending = 0
    for value in node.inputs:
        assert value is not None
        if is_constant(value):
            pending += sizes_of(value)[axis]
        else:
            parts.append(padded(b, value, axis, pending, 0))
            pending = 0
    parts[-1] = padded(b, parts[-1], axis, 0, pending)
    constants: list[Array] = [
        np.zeros(sizes_of(value), np.float32) if (array := array_of(value)) is None else array for value in node.inputs
    ]
    offset, result = np.concatenate(constants, axis), joined(b, parts, axis)
    return b.Add(result, b.numbers(offset, result)) if offset.any() else result


RULES = [slice_by_whole_steps, constant_gather, pad_by_slices, tile_by_concat, expand_by_resize, concat_along_channels]
