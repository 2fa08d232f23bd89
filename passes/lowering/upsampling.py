"""Moves a 1x1 convolution before the Resize that enlarges its input, where it has fewer pixels to work on."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from surgery.dla.support import unsupported_reason
from surgery.graph.constants import live_inputs
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window
from surgery.passes.lowering.axes import CHANNELS, joined
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.convolution import Convolution, convolved, need_no_int8_scale, part_of, spans


def _resizes_before(b: LoweringBuilder, value: ir.Value) -> list[ir.Node]:
    """Returns the Resizes that make only this value, in order. Those that the DLA supports are all linear maps."""
    found: list[ir.Node] = []
    while (node := b.sole_producer(value)) is not None and is_op(node, "Resize"):
        if b.skipped(node) or unsupported_reason(node, b.dla, b.opsets) is not None:
            break
        found.insert(0, node)
        value = operand(node)
    return found


@lowering("Conv", when="cheaper")
def convolved_before_a_resize(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A 1x1 Conv moves before a Resize. If the Resize feeds a Concat, as in a feature pyramid, the part of the Conv
    that reads it moves, and is added to the rest.
    """
    parts, concat = [operand(node)], b.sole_producer(operand(node))
    if concat is not None and is_op(concat, "Concat") and unsupported_reason(concat, b.dla, b.opsets) is None:
        parts = live_inputs(concat)
    index, resizes = next(((i, found) for i, x in enumerate(parts) if (found := _resizes_before(b, x))), (0, []))
    if not resizes or attribute(node, "group", 1) != 1 or set((conv := Convolution.of(node)).windows) != {Window()}:
        return None
    need_no_int8_scale(conv)
    own, others = spans([sizes_of(x)[CHANNELS] for x in parts])[index], parts[:index] + parts[index + 1 :]
    weight = part_of(b, conv.weight, CHANNELS, own)
    moved = convolved(b, replace(conv, x=operand(resizes[0]), weight=weight, bias=None if others else conv.bias))
    for resize in resizes:
        moved = b.Resize(moved, *resize.inputs[1:], **resize.attributes)
    if not others:
        return moved
    filters, channels, *_ = sizes_of(conv.weight)
    kept = [channel for channel in range(channels) if channel not in own]
    weight = b.derived(conv.weight, lambda array: array[:, kept], (filters, len(kept), 1, 1), ".part")
    return b.Add(convolved(b, replace(conv, x=joined(b, others, CHANNELS), weight=weight)), moved)
