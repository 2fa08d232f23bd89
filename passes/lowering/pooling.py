"""Global pooling as a chain of windows that the DLA takes."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from surgery.dla.targets import Dla
from surgery.graph.constants import ints_of
from surgery.graph.nodes import attribute, input_at, operand
from surgery.graph.rewrite import Builder, Rule, rule
from surgery.graph.shapes import static_shape

_POOL_FOR = {
    "GlobalAveragePool": "AveragePool",
    "ReduceMean": "AveragePool",
    "GlobalMaxPool": "MaxPool",
    "ReduceMax": "MaxPool",
}


def rules(dla: Dla) -> list[Rule]:
    @rule(*_POOL_FOR)
    def global_pool_as_windows(b: Builder, node: ir.Node) -> ir.Value | None:
        """The mean of equal tiles' means is the mean of the map, and likewise for the maximum."""
        x, shape = operand(node), static_shape(node.inputs[0])
        if shape is None or len(shape) != 4 or 0 in shape:
            return None
        if node.op_type.startswith("Reduce"):
            axes = attribute(node, "axes", ints_of(input_at(node, 1))) or []
            if {axis % 4 for axis in axes} != {2, 3}:
                return None
        op_type, scale = _POOL_FOR[node.op_type], 1.0
        heights, widths = (_tilings(size, dla.max_pool_window) for size in shape[2:])
        steps = list(itertools.zip_longest(heights, widths, fillvalue=(1, 0)))
        for index, ((height, top), (width, left)) in enumerate(steps):
            strides = (height, width) if index < len(steps) - 1 else (1, 1)
            attributes: dict[str, object] = {"kernel_shape": (height, width), "strides": strides}
            if top or left:
                attributes["pads"] = (top // 2, left // 2, top - top // 2, left - left // 2)
                attributes |= {"count_include_pad": 1} if op_type == "AveragePool" else {}
            x = b.node(op_type, x, **attributes)
            scale *= height * width
        if op_type == "AveragePool" and (scale := scale / (shape[2] * shape[3])) != 1:
            x = b.Mul(x, b.constant(np.full((1, 1, 1, 1), scale), dtype=x.dtype))  # the mean has counted the padding
        return x if attribute(node, "keepdims", 1) else b.Reshape(x, np.array(shape[:2], np.int64))

    return [global_pool_as_windows]


def _tilings(size: int, limit: int) -> list[tuple[int, int]]:
    """Windows, each with its padding, that bring a side down to 1. Only a side with no small factor is padded."""
    tilings = []
    while size > 1:
        window = next((each for each in range(min(size, limit), 1, -1) if size % each == 0), limit)
        tilings.append((window, -size % window))
        size = -(-size // window)
    return tilings
