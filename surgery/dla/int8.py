"""What the DLA does with a node in an INT8 network: what it fuses, which scales it ties, and what it keeps in FP16."""

from __future__ import annotations

import onnx_ir as ir

from surgery.dla.target import Target
from surgery.graph.constants import is_constant, live_inputs, live_io
from surgery.graph.nodes import attribute, is_op

QDQ_PLACEMENT = (
    "It is not known where this TensorRT release places Q/DQ. The prediction takes each pair as part of its layer."
)
ALWAYS_FP16 = ("Sigmoid", "Tanh", "Softmax", "LRN")  # the DLA promotes these by itself
_ELEMENTWISE = ("Add", "Sub", "Mul", "Max", "Min", "Sum")
_ONE_SCALE = ("MaxPool", "AveragePool", "GlobalMaxPool", "ReduceMax", "Concat", "Reshape", "Flatten", "Transpose")
_ACCUMULATING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", *_ELEMENTWISE)
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu")


def not_in_int8(node: ir.Node, target: Target) -> str | None:
    """Why a node that is on the DLA computes in FP16 there, if it does. It completes "... because"."""
    if is_op(node, *ALWAYS_FP16):
        return f"the DLA computes {node.op_type} in FP16"
    has_constant_layer = is_op(node, "Gemm", "MatMul", "PRelu", *_ELEMENTWISE) and any(map(is_constant, node.inputs))
    if has_constant_layer and not (target.strongly_typed and is_op(node, "Gemm", "MatMul")):
        return "TensorRT makes a tensor of its constant, and that has no scale"
    return None


def fuses(last: ir.Node, reader: ir.Node) -> bool:
    """Whether the only reader of a node's result takes it unrounded, as part of the same pass over the data."""
    if is_op(reader, "BatchNormalization"):
        return is_op(last, "Conv", "ConvTranspose")
    return is_op(last, *_ACCUMULATING) and is_op(reader, *_ACTIVATIONS)


def tied(node: ir.Node) -> list[ir.Value]:
    """The tensors that must share one scale. A node that only moves numbers ties too, or they would round twice."""
    if is_op(node, *_ELEMENTWISE):
        return list(dict.fromkeys(live_inputs(node)))
    moves = is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest"
    return live_io(node) if moves or is_op(node, *_ONE_SCALE) else []
