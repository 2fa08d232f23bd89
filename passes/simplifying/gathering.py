"""Simplifies the gathering of whole rows by computed indices, as detectors do it after a TopK."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import is_constant
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.rewrite import Builder, rule
from surgery.graph.shapes import aligned, static_shape

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


@rule("GatherElements")
def gathered_whole_rows(b: Builder, node: ir.Node) -> ir.Value | None:
    """GatherElements(x, Tile(i)) -> Gather(x, i), if i is one list that is only copied along x's other axes."""
    index, casts = operand(node, 1), list[int]()
    while (source := index.producer()) is not None and is_op(source, "Cast", "Tile", "Expand"):
        if is_op(source, "Cast"):
            casts.append(attribute(source, "to"))
        index = operand(source)
    data, full, own = (static_shape(value) for value in (*node.inputs, index))
    if not data or full is None or own is None or is_constant(index) or not set(casts) <= set(_INDEX_TYPES):
        return None
    axis = attribute(node, "axis", 0) % len(data)
    whole_rows = full == (*data[:axis], math.prod(own), *data[axis + 1 :])
    if not whole_rows or aligned(own, len(data))[axis] != full[axis] or own == full or 0 in full:
        return None
    index = index if len(own) == 1 else b.Reshape(index, np.array([full[axis]], np.int64))
    for dtype in reversed(casts):
        index = b.Cast(index, to=dtype)
    return b.Gather(node.inputs[0], index, axis=axis)
