"""Global pooling as a chain of windows that the DLA takes."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from surgery.dla.targets import Dla
from surgery.graph.constants import ints_of
from surgery.graph.nodes import attribute, input_at, operand
from surgery.graph.rewrite import Builder, Rule, known, rule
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
        heights, widths = (
            known(
                _windows(size, dla.max_pool_window),
                f"its side of {size} is no product of windows up to {dla.max_pool_window}",
            )
            for size in shape[2:]
        )
        windows = list(itertools.zip_longest(heights, widths, fillvalue=1))
        for index, window in enumerate(windows):
            strides = window if index < len(windows) - 1 else (1, 1)
            x = b.node(_POOL_FOR[node.op_type], x, kernel_shape=window, strides=strides)
        return x if attribute(node, "keepdims", 1) else b.Reshape(x, np.array(shape[:2], np.int64))

    return [global_pool_as_windows]


def _windows(size: int, limit: int) -> list[int] | None:
    """Factors of a size, none over the limit, largest first so that the map shrinks soonest."""
    windows = []
    while size > 1:
        window = next(each for each in range(min(size, limit), 0, -1) if size % each == 0)
        if window == 1:
            return None
        windows.append(window)
        size //= window
    return windows
