"""Folds the Scale layers that lowering creates into the weights of neighbouring layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, is_constant, scalar_of
from surgery.graph.nodes import input_at, is_op, operand
from surgery.graph.origins import SOURCE_NODE
from surgery.graph.rewrite import MatchFailure, need
from surgery.graph.shapes import sizes_of
from surgery.passes.affine import Affine, absorb_after, absorb_before, batchnorm_affine
from surgery.passes.lowering.builder import LoweringBuilder, lowering

_WEIGHTED = ("Conv", "ConvTranspose", "BatchNormalization")
_LINEAR = ("AveragePool",)  # op(g * x) = g * op(x) for each channel
_HOMOGENEOUS = ("Relu", "LeakyRelu", "MaxPool")  # the same, if g is positive
_MAX_GAIN = 256  # a gain that moves past other layers changes their range, so it must be within this factor of 1
_MAX_LAYERS = 4  # layers


def _is_new_scale(node: ir.Node) -> bool:
    """Returns whether lowering made this Scale. The model's own are for fold-batchnorm, which may be left out."""
    origin = SOURCE_NODE.get(node)
    return is_op(node, "BatchNormalization") and origin is not None and origin.op_type != node.op_type


def _passes_through(node: ir.Node, affine: Affine) -> bool:
    sizes = np.abs(affine.gain)
    moderate = not affine.shift.any() and sizes.min() >= 1 / _MAX_GAIN and sizes.max() <= _MAX_GAIN
    return moderate and (is_op(node, *_LINEAR) or (is_op(node, *_HOMOGENEOUS, "Clip", "Mul") and affine.gain.min() > 0))


@lowering("BatchNormalization", when="cheaper")
def folded_a_scale_backward(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A Scale folds into the Conv or Scale before it. A gain also passes back through Relu, Clip, pools and Mul."""
    return _absorbed(b, operand(node), batchnorm_affine(node), _MAX_LAYERS) if _is_new_scale(node) else None


def _absorbed(b: LoweringBuilder, value: ir.Value, affine: Affine, reach: int) -> ir.Value:
    node = b.sole_producer(value)
    if node is not None and is_op(node, *_WEIGHTED):
        return absorb_after(b, node, affine)
    if node is None or not reach or not _passes_through(node, affine):
        raise MatchFailure("no layer before it can absorb it")
    if is_op(node, "Mul"):
        sides = [side for side in (0, 1) if not is_constant(node.inputs[side])]
        sides = [side for side in sides if sizes_of(node.inputs[side])[-3:-2] == sizes_of(value)[1:2]]
        need(node.inputs[0] is not node.inputs[1], "it follows a square")

        def through(side: int) -> ir.Value:
            return b.Mul(node.inputs[1 - side], _absorbed(b, operand(node, side), affine, reach - 1))

        return b.cheapest(*(partial(through, side) for side in sides))
    x = _absorbed(b, operand(node), affine, reach - 1)
    if is_op(node, "Clip"):
        return b.Clip(x, node.inputs[1], b.numbers(_scaled_bound(node, affine.gain), x))
    return b.node(node.op_type, x, **node.attributes)


def _scaled_bound(clip: ir.Node, gain: Array) -> float:
    low, high = (scalar_of(input_at(clip, index)) for index in (1, 2))
    need(low == 0 and high is not None and np.ptp(gain) == 0, "the Clip before it cannot absorb it")
    bound = (high or 0) * float(gain[0])
    return 1.0 if abs(bound - 1) < 1e-6 else bound  # 6 * (1 / 6) must not fall just short of the DLA's least bound


@lowering("Conv", when="cheaper")
def folded_a_scale_forward(b: LoweringBuilder, conv: ir.Node) -> ir.Value | None:
    """A Scale folds into the Conv after it, unless it shifts and the Conv pads. A gain also passes Relu and pools."""
    between: list[ir.Node] = []
    node = b.sole_producer(operand(conv))
    while node is not None and is_op(node, "Transpose", *_LINEAR, *_HOMOGENEOUS) and len(between) < _MAX_LAYERS:
        between.append(node)
        node = b.sole_producer(operand(node))
    if node is None or not _is_new_scale(node):
        return None
    x, affine = operand(node), batchnorm_affine(node)
    if uniform := not np.ptp(affine.gain) and not np.ptp(affine.shift):  # then it is the same along any axis
        affine = replace(affine, gain=affine.gain[:1], shift=affine.shift[:1])
    if not all(uniform if is_op(each, "Transpose") else _passes_through(each, affine) for each in between):
        return None
    for each in reversed(between):
        x = b.node(each.op_type, x, **each.attributes)
    return absorb_before(b, conv, x, affine)


RULES = [folded_a_scale_backward, folded_a_scale_forward]
