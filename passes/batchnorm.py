"""The fold-batchnorm pass."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.nodes import is_op, operand
from surgery.graph.rewrite import Builder, MatchFailure, known, need, only_producer, rewrite, rule
from surgery.passes.affine import LAYERS, absorb_after, absorb_before, batchnorm_affine, channel_axis
from surgery.passes.base import Context


def fold_batchnorm(model: ir.Model, context: Context) -> None:
    rules = [folded_into_the_layer_before, folded_into_the_conv_after]
    rewrite(model, rules, context.report, declined="is not folded", progress=context.progress)


@rule("BatchNormalization")
def folded_into_the_layer_before(b: Builder, bn: ir.Node) -> ir.Value:
    """BatchNormalization(Conv(x, W, B)) -> Conv(x, W', B'), and likewise for the other layers."""
    affine = batchnorm_affine(bn)
    layer = known(
        only_producer(bn.inputs[0], *LAYERS, "BatchNormalization"), "it follows no Conv, ConvTranspose, Gemm or MatMul"
    )
    need(channel_axis(layer) == 1, "it normalizes the rows of the MatMul before it, not the columns")
    return absorb_after(b, layer, affine)


@rule("Conv")
def folded_into_the_conv_after(b: Builder, conv: ir.Node) -> ir.Value | None:
    """Conv(BatchNormalization(x), W, B) -> Conv(x, W', B'), if the Conv does not pad."""
    if not is_op(operand(conv).producer(), "BatchNormalization"):
        return None
    try:
        bn = known(only_producer(conv.inputs[0], "BatchNormalization"), "")
        return absorb_before(b, conv, operand(bn), batchnorm_affine(bn))
    except MatchFailure:  # the BatchNormalization's own rule has reported why it stays
        return None
