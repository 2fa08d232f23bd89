"""Caveats for nodes that the DLA supports, but that TensorRT wraps in helper layers or that no report covers."""

from __future__ import annotations

import onnx_ir as ir

from surgery.dla.target import Dla
from surgery.graph.constants import is_constant, is_weight
from surgery.graph.nodes import attribute, is_op
from surgery.graph.shapes import rank_of
from surgery.reasons import Code, Reason

_ELEMENTWISE = ("Add", "Sub", "Mul", "Max", "Min", "Sum", "PRelu")


def is_wrapped_in_shuffles(node: ir.Node | None) -> bool:
    """Whether the node runs on the DLA only between shuffle layers on the GPU, as a DLA subgraph of its own."""
    return is_op(node, "Gemm") or (node is not None and is_op(node, "MatMul") and is_weight(node.inputs[1]))


def caveat(node: ir.Node, dla: Dla) -> Reason | None:
    """Returns the caveat for a node that the support checks accept, if it has one."""
    constants = [value for value in node.inputs if value is not None and is_constant(value)]
    if is_wrapped_in_shuffles(node):
        return Reason(Code.CAVEAT, "TensorRT runs it as a convolution between reshapes on the GPU", "observed")
    if is_op(node, *_ELEMENTWISE) and any(rank_of(value) != 4 for value in constants):
        return Reason(Code.CAVEAT, "the parser adds a Shuffle layer to bring its constant to rank 4", "observed")
    if is_op(node, "Add", "Sub", "Mul") and constants:
        return Reason(Code.CAVEAT, "its Constant layer may need GPU fallback switched on", "unconfirmed")
    if is_op(node, "Sum", "Max", "Min") and len(node.inputs) > 2:
        return Reason(Code.CAVEAT, "the parser splits it into pairs, whose broadcasts the DLA may lack", "derived")
    if is_op(node, "Slice") and not dla.int64_slices and any(value.dtype == ir.DataType.INT64 for value in constants):
        return Reason(Code.CAVEAT, "TensorRT 10 parses its INT64 bounds into helper layers on the GPU", "unconfirmed")
    if is_op(node, "MaxPool", "AveragePool") and attribute(node, "ceil_mode"):
        return Reason(Code.CAVEAT, "no report shows ceil_mode on a DLA", "unknown")
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return Reason(Code.CAVEAT, "no report shows auto_pad on a DLA", "unknown")
    return None
