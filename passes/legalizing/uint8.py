"""Computes ops on UINT8 in floats, because TensorRT accepts UINT8 only at a Cast next to a graph input or output.

Each such op gets a Cast from UINT8 before it and a Cast to UINT8 after it. Where two of these meet, they cancel.
"""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.annotations import Annotation, dropped
from surgery.graph.constants import FLOATS, derive, is_constant, tensor_of
from surgery.graph.nodes import attribute, connected, is_op, operand, uses_of
from surgery.graph.rewrite import Builder, rule
from surgery.passes.legalizing.helpers import cast

_UINT8 = ir.DataType.UINT8
# Set on a Cast to UINT8 whose input is known to hold whole numbers from 0 to 255.
_EXACT = Annotation[ir.Node, bool]("surgery.holds_bytes", dropped)


def _source(value: ir.Value) -> ir.Value | None:
    """Returns the tensor that this UINT8 tensor is an exact cast of, if there is one."""
    node = value.producer()
    if node is None or not is_op(node, "Cast"):
        return None
    return operand(node) if _EXACT.get(node) or operand(node).dtype == ir.DataType.BOOL else None


def _float_type(node: ir.Node) -> ir.DataType:
    """Returns FP16 if the model later casts these bytes to FP16, and FP32 otherwise. Both hold every byte exactly."""
    while node.outputs[0].dtype == _UINT8 and (uses := uses_of(node.outputs[0])):
        node = next(iter(uses))[0]
    return ir.DataType.FLOAT16 if node.outputs[0].dtype == ir.DataType.FLOAT16 else ir.DataType.FLOAT


@rule(
    "ArgMax", "ArgMin", "Clip", "Concat", "DepthToSpace", "Equal", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "Pad", "ReduceMax",
    "ReduceMin", "Reshape", "Resize", "Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose",
    "Unsqueeze", "Where",
)  # fmt: skip
def moved_bytes_as_floats(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    """op(UINT8) -> Cast(op(Cast(UINT8))), for the ops that only move, choose or compare numbers."""
    if _UINT8 not in (value.dtype for value in node.inputs if value is not None):
        return None
    quantized = any(is_op(value.producer(), "QuantizeLinear") for value in connected(node)) or any(
        is_op(consumer, "DequantizeLinear") for value in node.outputs for consumer in value.consumers()
    )
    interpolates = attribute(node, "mode") in ("linear", "cubic")
    if quantized or interpolates or all(value is None or is_constant(value) for value in node.inputs):
        return None
    dtype = _float_type(node)

    def as_floats(value: ir.Value) -> ir.Value:
        if (tensor := tensor_of(value)) is not None:
            return b.constant(derive(tensor, dtype=dtype), of=[value])
        return cast(b, _source(value) or value, dtype)

    inputs = [as_floats(value) if value is not None and value.dtype == _UINT8 else value for value in node.inputs]
    results = b.several(node.op_type, len(node.outputs), *inputs, **node.attributes)
    for index, result in enumerate(results):
        if result.dtype == dtype:
            results[index] = cast(b, result, _UINT8)
            _EXACT.set(b.nodes[-1], True)
    return results


@rule("Cast")
def cancelled_a_cast_to_bytes(b: Builder, node: ir.Node) -> ir.Value | None:
    """Cast(Cast(x, UINT8), T) -> Cast(x, T), if x holds only bytes."""
    source = _source(operand(node)) if operand(node).dtype == _UINT8 else None
    dtype = ir.DataType(attribute(node, "to"))
    return None if source is None or dtype == _UINT8 else cast(b, source, dtype)


@rule("Cast")
def cast_bytes_through_floats(b: Builder, node: ir.Node) -> ir.Value | None:
    """A Cast between a UINT8 input or output and another integer type -> the same through FP32, for TensorRT 8.5."""
    x, y = operand(node), node.outputs[0]
    is_graph_io = (x.dtype == _UINT8 and x.is_graph_input()) or (y.dtype == _UINT8 and y.is_graph_output())
    if not is_graph_io or x.dtype in FLOATS or y.dtype in FLOATS:
        return None
    return b.Cast(cast(b, operand(node), ir.DataType.FLOAT), **node.attributes)


RULES = [moved_bytes_as_floats, cancelled_a_cast_to_bytes]
