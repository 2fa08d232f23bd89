"""Boolean and integer tensors, carried as floats."""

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

SMALL = Bounds(1 - WHOLE_NUMBERS, WHOLE_NUMBERS - 1, whole=True, nan=False)  # in FP16 too, each has both neighbours
_ARITHMETIC = ("Add", "Sub", "Mul", "Max", "Min", "Abs", "Neg")
_DEEPEST = 32  # nodes


def float_type(node: ir.Node) -> ir.DataType:
    """The type in which to carry a node's masks: that of its own floats, or else of the model's."""
    graph = node.graph
    assert graph is not None
    ports = (*connected(node), *graph.inputs, *graph.outputs)
    return next((value.dtype for value in ports if value.dtype in DLA_TYPES), ir.DataType.FLOAT)


def as_float(b: LoweringBuilder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Cast(value), made as early as gives the same numbers, so that what follows the Cast can run on the DLA."""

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

    return carried(value, _DEEPEST)


def _works_on_floats(b: LoweringBuilder, node: ir.Node) -> bool:
    """Whether the node's result, as floats, is what it makes of its inputs as floats."""
    if b.pinned(node) or not live_inputs(node) or any(static_shape(value) is None for value in connected(node)):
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
    """A Cast to float moves up past moves and small integer arithmetic, to where the mask enters or is made."""
    mask, dtype = operand(node), node.outputs[0].dtype
    if dtype is None or dtype not in DLA_TYPES or not limits_of(mask.dtype).whole:
        return None
    result = as_float(b, mask, dtype)
    made = b.ancestry(result)
    still_cast = any(is_op(each, "Cast") and operand(each).dtype not in FLOATS for each in made)
    return None if still_cast and all(is_op(each, "Cast", *VIEWS) for each in made) else result


RULES = [mask_carried_as_floats]
