"""What the DLA does with a node in an INT8 network: what it fuses, which scales it ties, and what it keeps in FP16."""

from __future__ import annotations

import onnx_ir as ir

from surgery.dla.fusion import FUSED_ACTIVATIONS
from surgery.dla.target import Target
from surgery.dla.traits import is_accepted, rejection_of
from surgery.graph.constants import is_constant, live_inputs, live_io
from surgery.graph.nodes import attribute, is_op

QDQ_PLACEMENT = (
    "It is not known where this TensorRT release places Q/DQ. The prediction takes each pair as part of its layer."
)
ALWAYS_FP16 = ("Sigmoid", "Tanh", "Softmax", "LRN")  # the DLA promotes these by itself
_ELEMENTWISE = ("Add", "Sub", "Mul", "Max", "Min", "Sum")
_SELECTING = ("Concat", "Split", "Slice", "Reshape", "Flatten", "Transpose", "MaxPool", "GlobalMaxPool", "ReduceMax")
_ACCUMULATING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", *_ELEMENTWISE)


def not_in_int8(node: ir.Node, target: Target) -> str | None:
    """Says why a node on the DLA computes in FP16 there, or returns None. The text completes "... because"."""
    if is_op(node, *ALWAYS_FP16):
        return f"the DLA computes {node.op_type} in FP16"
    if target.dla is not None and (entry := rejection_of(node, target.dla, "int8")):
        return entry.describe()
    if target.dla is not None and is_accepted(node, target.dla):
        return "the board is known to run it only in FP16"
    has_constant_layer = is_op(node, "Gemm", "MatMul", "PRelu", *_ELEMENTWISE) and any(map(is_constant, node.inputs))
    if has_constant_layer and not (target.strongly_typed and is_op(node, "Gemm", "MatMul")):
        return "TensorRT turns its constant into a tensor that has no scale"
    return None


def fuses(producer: ir.Node, consumer: ir.Node) -> bool:
    """Whether the DLA fuses a node with its only consumer, so that the tensor between them is not quantized."""
    if is_op(consumer, "BatchNormalization"):
        return is_op(producer, "Conv", "ConvTranspose")
    return is_op(producer, *_ACCUMULATING) and is_op(consumer, *FUSED_ACTIVATIONS)


def tied(node: ir.Node) -> list[ir.Value]:
    """Returns the tensors that must share a scale. A node that only moves data shares one, to avoid rounding twice."""
    if is_op(node, *_ELEMENTWISE):
        return list(dict.fromkeys(live_inputs(node)))
    return live_io(node) if only_selects(node) or is_op(node, "AveragePool") else []


def only_selects(node: ir.Node) -> bool:
    """Whether every number in the node's result is one of its input's, so that it rounds nothing at a shared scale."""
    return is_op(node, *_SELECTING) or (is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest")
