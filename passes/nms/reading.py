"""Reads and checks the attributes and the inputs of an NMS plugin's node."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.errors import listing
from surgery.graph.nodes import attribute
from surgery.graph.rewrite import Builder, known, need
from surgery.graph.shapes import show, sizes_of, static_shape
from surgery.passes.legalizing.helpers import ints, type_of, widened

_STOCK_PLUGIN = {"plugin_version": "1", "plugin_namespace": ""}


class Attributes:
    """A plugin's attributes. One that is not `expected` may belong to a modified plugin, so the node is declined."""

    def __init__(self, node: ir.Node, *expected: str) -> None:
        self._node = node
        unknown = [name for name in node.attributes if name not in (*expected, *_STOCK_PLUGIN)]
        need(not unknown, f"it has attributes that the plugin does not define: {listing(unknown)}")
        for name, stock in _STOCK_PLUGIN.items():
            given = attribute(node, name, stock)
            need(str(given) == stock, f"its {name} is '{given}', and only '{stock}' is known")

    def number(self, name: str, default: float | None = None) -> float:
        """Returns a number, which some exporters write as a list or a tensor of one element."""
        given = known(attribute(self._node, name, default), f"it lacks the attribute {name}")
        array = given.numpy() if isinstance(given, ir.TensorProtocol) else np.asarray(given)
        need(array.size == 1 and array.dtype.kind in "fiub" and np.isfinite(array).all(), f"its {name} is not a number")
        return float(array.item())

    def integer(self, name: str, default: int | None = None) -> int:
        number = self.number(name, default)
        need(number.is_integer(), f"its {name} is not a whole number")
        return int(number)

    def flag(self, name: str, default: bool | None = None) -> bool:
        number = self.number(name, default)
        need(number in (0, 1), f"its {name} is neither 0 nor 1")
        return bool(number)


@dataclass(frozen=True)
class Candidates:
    """A plugin's inputs, in FP32 and with the classes before the boxes."""

    boxes: ir.Value  # [batch, 1 or classes, boxes, 4]
    scores: ir.Value  # [batch, classes, boxes]
    dtype: ir.DataType  # that of the plugin's own inputs
    anchors: ir.Value | None  # [1 or batch, 1, boxes, 4]

    @property
    def shares_boxes(self) -> bool:
        return sizes_of(self.boxes)[1] == 1


def candidates_of(b: Builder, node: ir.Node, *, takes_anchors: bool = False) -> Candidates:
    inputs = [value for value in node.inputs if value is not None]
    need(2 <= len(inputs) <= 2 + takes_anchors, f"the plugin does not take {len(inputs)} inputs")
    for value in inputs:
        need(type_of(value) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), f"'{value.name}' is neither FP32 nor FP16")
        need(static_shape(value), f"'{value.name}' is {show(value.shape)}, and must have a static shape (see --shape)")
    boxes, scores, *anchors = inputs
    shape = sizes_of(scores)
    is_valid = len(shape) >= 3 and shape[3:] in ((), (1,)) and min(shape) > 0
    need(is_valid, f"its scores are {show(shape)}, not batch x boxes x classes")
    batch, count, classes = shape[:3]
    layouts = (batch, count, 4), (batch, count, 1, 4), (batch, count, classes, 4)
    need(sizes_of(boxes) in layouts, f"its boxes are {show(boxes.shape)}, which does not fit scores of {show(shape)}")
    for value in anchors:
        fits = sizes_of(value) in ((1, count, 4), (batch, count, 4))
        need(fits, f"its anchors are {show(value.shape)}, which does not fit scores of {show(shape)}")

    def laid_out(value: ir.Value, *sizes: int) -> ir.Value:
        return reshaped(b, widened(b, value), *sizes)

    if sizes_of(boxes) in layouts[:2]:
        by_class = laid_out(boxes, batch, 1, count, 4)
    else:
        by_class = b.Transpose(laid_out(boxes, batch, count, classes, 4), perm=[0, 2, 1, 3])
    return Candidates(
        by_class,
        b.Transpose(laid_out(scores, batch, count, classes), perm=[0, 2, 1]),
        type_of(boxes),
        laid_out(anchors[0], -1, 1, count, 4) if anchors else None,
    )


def reshaped(b: Builder, x: ir.Value, *sizes: int) -> ir.Value:
    return b.Reshape(x, ints(*sizes))
