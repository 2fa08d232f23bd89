"""Folds a camera input's preprocessing into the convolutions that read it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, derive, dims, read, tensor_of
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.origins import IS_UNTRAINED
from surgery.graph.pixels import IS_PIXELS
from surgery.graph.rewrite import Builder, known, need, rewrite, rule
from surgery.graph.windows import Window, windows_of
from surgery.report import PassReport


def fold_preprocessing(model: ir.Model, report: PassReport) -> None:
    if any(map(IS_PIXELS.get, model.graph.inputs)):
        rewrite(model, [folded_the_preprocessing], report)


def _is_the_preprocessing(node: ir.Node) -> bool:
    if not (is_op(node, "Conv") and IS_UNTRAINED.get(node) and IS_PIXELS.get(operand(node))):
        return False
    return input_at(node, 2) is None and attribute(node, "group", 1) == 1 and set(windows_of(node)) == {Window()}


@rule("Conv")
def folded_the_preprocessing(b: Builder, conv: ir.Node) -> ir.Value | None:
    """Conv(Conv1x1(pixels, M), W, B) -> Conv(pixels, W', B). The 1x1 Conv has no bias, so it keeps padding 0."""
    first = operand(conv).producer()
    if first is None or not _is_the_preprocessing(first):
        return None
    weight = known(tensor_of(conv.inputs[1]), "its weights are not constant")
    groups, (filters, _, *kernel) = attribute(conv, "group", 1), dims(weight)
    mixing = known(array_of(first.inputs[1]), "").astype(np.float64).reshape(groups, -1, 4)

    def mixed(array: Array) -> Array:
        by_group = array.astype(np.float64).reshape(groups, filters // groups, -1, *kernel)
        product: Array = np.einsum("gfchw,gcp->gfphw", by_group, mixing)
        return product

    folded = derive(weight, mixed, shape=(filters, 4, *kernel))
    need(np.isfinite(read(folded)).all(), f"the folded weights would overflow {weight.dtype}")
    constant = b.constant(folded, f"{operand(conv, 1).name}.camera", of=[conv.inputs[1]])
    return b.Conv(operand(first), constant, *conv.inputs[2:], **{**conv.attributes, "group": 1})
