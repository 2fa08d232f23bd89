"""Splits a tensor with more channels than the DLA supports into pieces, from the Conv that makes it to the next."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import is_constant, live_inputs
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import Window
from surgery.passes.lowering.axes import CHANNELS, joined
from surgery.passes.lowering.builder import LoweringBuilder, even_parts, lowering
from surgery.passes.lowering.channelwise import CHANNELWISE, is_channelwise, on_channels
from surgery.passes.lowering.convolution import Convolution, over_channels, some_filters, spans

_MAX_EQUAL_PIECES = 32


def _is_wide(b: LoweringBuilder, value: ir.Value) -> bool:
    return sizes_of(value)[CHANNELS] > b.dla.max_dim


def _sizes(b: LoweringBuilder, channels: int) -> list[int]:
    """Returns the channels of each piece. Equal pieces are preferred, as they can be stacked in one tensor."""
    fewest = -(-channels // b.dla.max_dim)
    return even_parts(channels, next((n for n in range(fewest, _MAX_EQUAL_PIECES + 1) if channels % n == 0), fewest))


def _stacked(b: LoweringBuilder, shape: tuple[int, ...], count: int, piece: int) -> tuple[int, ...]:
    batch, _, height, width = shape
    rows = (piece, height * width) if height * width <= b.dla.max_dim else (piece * height, width)
    return batch, count, *rows


def _pieces(b: LoweringBuilder, x: ir.Value) -> list[ir.Value]:
    shape, source = sizes_of(x), x.producer()
    if not _is_wide(b, x):
        return [x]
    if source is not None and is_op(source, "Concat") and attribute(source, "axis") % 4 == CHANNELS:
        if not b.excluded(source) and not any(map(is_constant, source.inputs)):
            return [piece for value in live_inputs(source) for piece in _pieces(b, value)]
    sizes = _sizes(b, shape[CHANNELS])
    need(len(set(sizes)) == 1, f"its {shape[CHANNELS]} channels exceed the limit and do not divide into equal pieces")
    stack = b.reshaped(x, _stacked(b, shape, len(sizes), sizes[0]))
    return [b.reshaped(each, (shape[0], sizes[0], *shape[2:])) for each in b.split(stack, CHANNELS, [1] * len(sizes))]


@lowering("Conv")
def wide_convolution_in_pieces(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Over 8192 input channels, a dense layer reads them as a feature map, and any other Conv becomes a sum of smaller
    ones. Over 8192 filters, it becomes a Concat of smaller ones.
    """
    if not _is_wide(b, operand(node)) and not _is_wide(b, node.outputs[0]):
        return None
    conv = Convolution.of(node)
    if conv.groups > 1:
        return joined(b, over_channels(b, conv, _pieces(b, conv.x)), CHANNELS)
    (batch, channels, *spatial), filters = sizes_of(conv.x), sizes_of(conv.weight)[0]
    sizes = _sizes(b, channels)
    dense = spatial == [1, 1] and set(conv.windows) == {Window()}
    if dense and len(sizes) > 1 and len(set(sizes)) == 1 and not is_op(conv.x.producer(), "Concat"):
        shape = (sizes[0], len(sizes), 1)
        weight = b.derived(conv.weight, lambda array: array, (filters, *shape), ".conv")
        windows = (Window(len(sizes)), Window())
        conv = replace(conv, x=b.reshaped(conv.x, (batch, *shape)), weight=weight, windows=windows)
    pieces = _pieces(b, conv.x)
    parts = [some_filters(b, conv, kept) for kept in spans(_sizes(b, filters))]
    return joined(b, [over_channels(b, part, pieces)[0] for part in parts], CHANNELS)


@lowering(*CHANNELWISE)
def wide_layer_in_pieces(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A channelwise layer with over 8192 channels runs on each piece of them."""
    if not is_channelwise(node) or not _is_wide(b, operand(node)):
        return None
    pieces = _pieces(b, operand(node))
    kept = spans([sizes_of(each)[CHANNELS] for each in pieces])
    results = [on_channels(b, node, x, np.array(index)) for x, index in zip(pieces, kept, strict=True)]
    return joined(b, results, CHANNELS)


@lowering("Concat")
def wide_concat_as_a_stack(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """Equal pieces with over 8192 channels in all are stacked, so that only a Reshape has the long axis."""
    shape, pieces = sizes_of(node.outputs[0]), live_inputs(node)
    equal = len(pieces) == len(node.inputs) and len(set(map(sizes_of, pieces))) == 1
    if attribute(node, "axis") % 4 != CHANNELS or not _is_wide(b, node.outputs[0]) or not equal:
        return None
    layer = _stacked(b, shape, 1, sizes_of(pieces[0])[CHANNELS])
    return b.reshaped(joined(b, [b.reshaped(each, layer) for each in pieces], CHANNELS), shape)


RULES = [wide_convolution_in_pieces, wide_layer_in_pieces]
