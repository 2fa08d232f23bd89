"""Fuses padding, scales and shifts into neighbouring layers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import dims, is_constant, read, tensor_of
from surgery.graph.indexing import pad_sizes
from surgery.graph.nodes import attribute, is_op, is_used, operand
from surgery.graph.rewrite import Builder, MatchFailure, known, need, only_producer, rule
from surgery.graph.shapes import aligned, disputed_axes, pool_geometry, rank_of
from surgery.passes.affine import (
    ARITHMETIC,
    LAYERS,
    Affine,
    absorb_after,
    absorb_before,
    channel_axis,
    variable_operand,
)


@rule("Conv", "AveragePool", "MaxPool")
def fused_a_pad(b: Builder, layer: ir.Node) -> ir.Value | None:
    """layer(Pad(x)) -> layer(x, pads), if the layer's own padding would give the same numbers."""
    pad = operand(layer).producer()
    if pad is None or not is_op(pad, "Pad") or any(map(is_used, layer.outputs[1:])):
        return None
    added, fill = _spatial_padding(pad)
    auto_pad = attribute(layer, "auto_pad", "NOTSET")
    need(auto_pad in ("NOTSET", "VALID"), "it works out its own padding")
    own = attribute(layer, "pads", [0] * len(added))
    pads = [mine + more for mine, more in zip(own, added, strict=True)]
    attributes: dict[str, object] = {name: attr for name, attr in layer.attributes.items() if name != "auto_pad"}
    if not is_op(layer, "Conv"):
        need(not attribute(layer, "ceil_mode"), "its last window would move if it did the Pad's work")
        need(max(attribute(layer, "dilations", [1])) == 1, "its dilated window might see only padding")
        window = attribute(layer, "kernel_shape") * 2
        fits = all(size < span for size, span in zip(pads, window, strict=True))
        need(fits, "the Pad before it is wider than its window")
    if is_op(layer, "MaxPool"):
        never_wins = fill == -np.inf or (fill <= 0 and is_op(operand(pad).producer(), "Relu", "Sigmoid", "Abs"))
        need(never_wins, "the fill of the Pad before it may be the maximum, and its own padding never is")
    else:
        need(fill == 0, "the Pad before it does not fill with zeros")
    if is_op(layer, "AveragePool"):
        need(not any(own) or attribute(layer, "count_include_pad"), "it counts the Pad's zeros but not its own")
        attributes["count_include_pad"] = 1
    return b.node(layer.op_type, pad.inputs[0], *layer.inputs[1:], **attributes | {"pads": pads})


def _spatial_padding(pad: ir.Node) -> tuple[list[int], float]:
    """Returns a Pad's sizes in the order of a Conv's `pads`, and its fill value."""
    need(attribute(pad, "mode", "constant") == "constant", "the Pad before it copies the border")
    borders, fill = known(pad_sizes(pad), "the Pad before it is not constant")
    starts, ends = ([border[side] for border in borders] for side in (0, 1))
    need(min(starts + ends) >= 0, "the Pad before it crops")
    need(not any(starts[:2] + ends[:2]), "the Pad before it adds channels or samples")
    return starts[2:] + ends[2:], fill


_UNSETTLED = "runtimes disagree on its last window, and no padding settles that"


@rule("MaxPool", "AveragePool", "LpPool")
def settled_a_ceil_mode(b: Builder, pool: ir.Node) -> ir.Value | None:
    """Drops the padding from which `ceil_mode` would start one more window in some runtimes but not in others."""
    disputed = disputed_axes(pool) if attribute(pool, "ceil_mode") else {}
    if not disputed or any(map(is_used, pool.outputs[1:])):
        return None
    rank = len(attribute(pool, "kernel_shape"))
    attributes: dict[str, object] = dict(pool.attributes)
    pads = attribute(pool, "pads", [0] * 2 * rank)
    if len(disputed) == rank:
        attributes["ceil_mode"] = 0
    elif min(disputed.values()) >= 0:
        attributes["pads"] = [disputed.get(index - rank, size) for index, size in enumerate(pads)]
    else:  # those axes round down, so the others need the padding that `ceil_mode` gave them
        sides = pool_geometry(pool)
        more = {
            a: (reach - size - before - after) % stride for a, (size, before, after, reach, stride) in sides.items()
        }
        more |= dict.fromkeys(disputed, 0)
        plain = "auto_pad" not in attributes and max(attribute(pool, "dilations", [1])) == 1
        may_pad = plain and not attribute(pool, "count_include_pad")
        need(len(sides) == rank and (may_pad or not any(more.values())), _UNSETTLED)
        padded = [size + more.get(index - rank, 0) for index, size in enumerate(pads)]
        attributes |= {"ceil_mode": 0} | ({"pads": padded} if padded != pads else {})
    return b.node(pool.op_type, pool.inputs[0], **attributes)


def _as_affine(node: ir.Node, axis: int) -> Affine:
    """Returns arithmetic with one constant as a gain and a shift along an axis."""
    first = is_constant(node.inputs[0])
    constant, data = operand(node, 0 if first else 1), operand(node, 1 if first else 0)
    tensor, rank = tensor_of(constant), known(rank_of(data), "its rank is not known")
    assert tensor is not None
    shape = aligned(dims(tensor), rank)
    per_channel = len(shape) == rank > axis and tensor.size == shape[axis] > 0
    need(per_channel, "its constant varies along another axis than the layer's channels")
    assert data.shape is not None
    need(tensor.size in (1, data.shape[axis]), "its constant adds channels")
    numbers, one, zero = read(tensor).astype(np.float64).ravel(), np.ones(1), np.zeros(1)
    with np.errstate(divide="ignore"):
        gain, shift = {
            "Add": (one, numbers),
            "Sub": (-one, numbers) if first else (one, -numbers),
            "Mul": (numbers, zero),
            "Div": (1 / numbers, zero),
        }[node.op_type]
    scales = is_op(node, "Mul", "Div")
    return Affine(gain, shift, constant.name or "bias", (constant,) * scales, (constant,) * (not scales))


@rule(*ARITHMETIC)
def fused_a_scale_or_shift(b: Builder, node: ir.Node) -> ir.Value | None:
    """Conv(x, W, B) * c -> Conv(x, W', B'), and likewise for +, - and / and the other layers."""
    x = variable_operand(node)
    producer = None if x is None else x.producer()
    if producer is None or not is_op(producer, *LAYERS, "BatchNormalization") or not is_constant(producer.inputs[1]):
        return None
    if is_op(producer, "MatMul") and node.op_type in ("Add", "Sub") and rank_of(x) != 2:
        return None  # this is how such a layer's bias is written
    layer = known(only_producer(x, producer.op_type), "")
    return absorb_after(b, layer, _as_affine(node, channel_axis(layer)))


@rule("Conv")
def fused_an_input_scale_or_shift(b: Builder, conv: ir.Node) -> ir.Value | None:
    """Conv((x - mean) / std, W, B) -> Conv(x, W', B'). The shift moves only if the Conv does not pad."""
    x = variable_operand(operand(conv).producer())
    if x is None:
        return None
    try:
        arithmetic = known(only_producer(conv.inputs[0], *ARITHMETIC), "")
        return absorb_before(b, conv, x, _as_affine(arithmetic, 1))
    except MatchFailure as why:
        raise MatchFailure(why.reason.after("the arithmetic before it cannot move in:")) from None


RULES = [fused_a_pad, settled_a_ceil_mode, fused_a_scale_or_shift, fused_an_input_scale_or_shift]
