"""Rewrites batch-first recurrent layers, which neither ONNX Runtime nor TensorRT supports."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.nodes import RECURRENT, attribute
from surgery.graph.rewrite import Builder, rule

STATES = (5, 6)  # the inputs that hold the initial h and c


@rule(*RECURRENT)
def put_time_first(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    """LSTM(layout=1) -> LSTM(layout=0) between transposes. Likewise for GRU and RNN."""
    if not attribute(node, "layout"):
        return None
    inputs = [
        b.Transpose(value, perm=[1, 0, 2]) if value is not None and index in (0, *STATES) else value
        for index, value in enumerate(node.inputs)
    ]
    attributes = {name: each for name, each in node.attributes.items() if name != "layout"}
    sequence, *last = b.several(node.op_type, len(node.outputs), *inputs, **attributes)
    return [b.Transpose(sequence, perm=[2, 0, 1, 3]), *(b.Transpose(each, perm=[1, 0, 2]) for each in last)]
