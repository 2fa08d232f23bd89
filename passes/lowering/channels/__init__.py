"""Folds moves of whole channels into weights: chooses each tensor's channel order, then rebuilds each node once.

A rebuilt node is followed by a Gather that restores the old order, so that each step is exact by itself. The nodes
after it read past that Gather, which then has no consumers.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.nodes import is_op, is_used, operand
from surgery.graph.scales import propagate_scale
from surgery.passes.lowering.builder import Lowering, LoweringBuilder, NodeTest, lowering
from surgery.passes.lowering.channels.building import assembled, convolution_in_order, layer_in_order, reordered
from surgery.passes.lowering.channels.moves import MOVES, Tracer
from surgery.passes.lowering.channels.orders import Step
from surgery.passes.lowering.channelwise import CHANNELWISE, ELEMENTWISE, REDUCTIONS, keeps_channels_apart


def in_channel_orders(steps: Mapping[ir.Node, Step], is_free: NodeTest = bool) -> Lowering:
    @lowering(*MOVES, "Conv", *CHANNELWISE, *ELEMENTWISE, *REDUCTIONS, when="faster", any_rank=True)
    def folded_channel_moves(b: LoweringBuilder, node: ir.Node) -> list[ir.Value | None] | None:
        """Connected shuffles, Slices, Splits, Gathers and Concats of channels are [folded](#channel-shuffles) into the
        weights of the layers around them. What is left becomes slices and a Concat, or a 1x1 Conv.
        """
        if (step := steps.get(node)) is None:
            return None
        if is_op(node, *MOVES):
            tracer = Tracer(is_free)
            exits = {index: order for index, order in step.outputs.items() if is_used(node.outputs[index])}
            built = {index: _exit(b, tracer, node.outputs[index], order) for index, order in exits.items()}
            return [built.get(index) for index in range(len(node.outputs))] if built else None
        order = step.outputs.get(0)
        if order is not None and keeps_channels_apart(node):
            new = layer_in_order(b, node, order)
        else:
            new = convolution_in_order(b, node, reordered(b, operand(node), step.reads), step.reads, order)
        propagate_scale(node.outputs[0], new)
        return [_restored(b, new, order)]

    return folded_channel_moves


def _exit(b: LoweringBuilder, tracer: Tracer, old: ir.Value, order: Array | None) -> ir.Value:
    picks, start = tracer.picks(old), len(b.nodes)
    new = assembled(b, picks if order is None else [picks[each] for each in order])
    for node in b.nodes[start:]:  # the old INT8 scale covers all the channels that are kept
        for value in node.outputs:
            propagate_scale(old, value)
    return _restored(b, new, order)


def _restored(b: LoweringBuilder, x: ir.Value, order: Array | None) -> ir.Value:
    return x if order is None else b.Gather(x, np.argsort(order).astype(np.int64), axis=1)
