"""Computes boolean and integer tensors as floats, so that the DLA can run the ops on them."""

from __future__ import annotations

import functools

import onnx_ir as ir

from surgery.dla.support import DLA_TYPES
from surgery.graph.bounds import MOVERS, Bounds, limits_of
from surgery.graph.constants import FLOATS, array_of, as_tensor, live_inputs
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import VIEWS, connected, is_op, operand
from surgery.graph.rewrite import need
from surgery.graph.shapes import static_shape
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.precision.hazards import FP16_MAX, WHOLE_NUMBERS

SMALL = Bounds(1 - WHOLE_NUMBERS, WHOLE_NUMBERS - 1, whole=True, nan=False)  # n - 1, n and n + 1 are exact in FP16
_ARITHMETIC = ("Add", "Sub", "Mul", "Max", "Min", "Abs", "Neg")
_MAX_DEPTH = 32  # nodes


def float_type(node: ir.Node) -> ir.DataType:
    """Returns the float type for a node's masks: that of its own float tensors, or else that of the model's."""
    graph = node.graph
    assert graph is not None
    tensors = (*connected(node), *graph.inputs, *graph.outputs)
    return next((value.dtype for value in tensors if value.dtype in DLA_TYPES), ir.DataType.FLOAT)


def as_float(b: LoweringBuilder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Casts the value to float as early in the graph as is exact, so that the nodes after the Cast suit the DLA."""

    @functools.cache
    def carried(value: ir.Value, depth: int) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (array := array_of(value)) is not None:
            need(b.bounds.of(value).size <= FP16_MAX, f"its constant '{value.name}' does not fit FP16")
            return b.constant(as_tensor(array, dtype), f"{value.name}.float", of=[value])
        node = value.producer()
        if node is not None and depth and value.dtype not in FLOATS and _works_on_floats(b, node):
            if is_op(node, "Cast"):
                return carried(operand(node), depth - 1)
            count = len(node.inputs) if is_op(node, "Concat", *_ARITHMETIC) else 1
            inputs = [*(carried(operand(node, index), depth - 1) for index in range(count)), *node.inputs[count:]]
            return b.several(node.op_type, len(node.outputs), *inputs, **node.attributes)[value.index() or 0]
        return b.Cast(value, to=int(dtype))

    return carried(value, _MAX_DEPTH)


def _works_on_floats(b: LoweringBuilder, node: ir.Node) -> bool:
    """Returns whether casting the node's inputs to float gives the same result as casting its output."""
    if b.excluded(node) or not live_inputs(node) or any(static_shape(value) is None for value in connected(node)):
        return False
    if is_op(node, "Cast"):
        return b.bounds.of(operand(node)).within(limits_of(node.outputs[0].dtype))
    if is_op(node, *_ARITHMETIC):  # one that may wrap around has the bounds of its whole type
        result = b.bounds.of(node.outputs[0])
        wraps = result == limits_of(node.outputs[0].dtype)
        return not wraps and all(b.bounds.of(value).within(SMALL) for value in connected(node))
    return is_op(node, "Concat") or (is_op(node, *MOVERS) and has_constant_parameters(node))


@lowering("Cast", when="always", any_rank=True)
def mask_carried_as_floats(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A Cast to float moves up past data movement and small integer arithmetic, to the source of the mask."""
    mask, dtype = operand(node), node.outputs[0].dtype
    if dtype is None or dtype not in DLA_TYPES or not limits_of(mask.dtype).whole:
        return None
    result = as_float(b, mask, dtype)
    made = b.ancestry(result)
    still_cast = any(is_op(each, "Cast") and operand(each).dtype not in FLOATS for each in made)
    return None if still_cast and all(is_op(each, "Cast", *VIEWS) for each in made) else result
