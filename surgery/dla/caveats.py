"""Nodes that the DLA runs, but in a form that TensorRT's parser wraps in helper layers or that nobody has tried."""

from __future__ import annotations

import onnx_ir as ir

from surgery.dla.target import Dla
from surgery.graph.constants import is_constant
from surgery.graph.nodes import attribute, is_op
from surgery.graph.shapes import rank_of
from surgery.reasons import Code, Reason

_ELEMENTWISE = ("Add", "Sub", "Mul", "Max", "Min", "Sum", "PRelu")


def is_wrapped_in_shuffles(node: ir.Node | None) -> bool:
    """Whether the node reaches the DLA only between reshapes on the GPU, as a loadable of its own."""
    return is_op(node, "Gemm", "MatMul")


def caveat(node: ir.Node, dla: Dla) -> Reason | None:
    """What speaks against a node that the support checks accept."""
    constants = [value for value in node.inputs if value is not None and is_constant(value)]
    if is_wrapped_in_shuffles(node):
        return Reason(Code.CAVEAT, "TensorRT runs it as a convolution between reshapes on the GPU", "observed")
    if is_op(node, *_ELEMENTWISE) and any(rank_of(value) != 4 for value in constants):
        return Reason(Code.CAVEAT, "the parser adds a Shuffle layer to bring its constant to rank 4", "observed")
    if is_op(node, "Add", "Sub", "Mul") and constants:
        return Reason(Code.CAVEAT, "its Constant layer may need GPU fallback switched on", "unconfirmed")
    if is_op(node, "Sum", "Max", "Min") and len(node.inputs) > 2:
        return Reason(
            Code.CAVEAT, "the parser pairs its inputs up, and a pair may broadcast as the DLA cannot", "derived"
        )
    if is_op(node, "Slice") and not dla.int64_slices and any(value.dtype == ir.DataType.INT64 for value in constants):
        return Reason(Code.CAVEAT, "TensorRT 10 parses its INT64 bounds into helper layers on the GPU", "unconfirmed")
    if is_op(node, "MaxPool", "AveragePool") and attribute(node, "ceil_mode"):
        return Reason(Code.CAVEAT, "no report shows ceil_mode on a DLA", "unknown")
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return Reason(Code.CAVEAT, "no report shows auto_pad on a DLA", "unknown")
    return None
