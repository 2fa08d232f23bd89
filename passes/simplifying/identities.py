"""Removes nodes that do nothing, and merges pairs of nodes that do the work of one."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import array_of, ints_of, tensor_of
from surgery.graph.nodes import VIEWS, attribute, input_at, is_op, is_random, is_used, operand
from surgery.graph.rewrite import Builder, rule
from surgery.graph.shapes import rank_of, static_shape


def _keeps_shape(node: ir.Node, index: int = 0) -> bool:
    shape = static_shape(node.outputs[0])
    return shape is not None and shape == static_shape(node.inputs[index])


def _permutation(transpose: ir.Node) -> list[int] | None:
    rank = rank_of(transpose.inputs[0])
    order: list[int] | None = attribute(transpose, "perm", None if rank is None else list(range(rank))[::-1])
    return order


@rule("Identity", "Dropout", "Cast", "Concat", "Sum", "Min", "Max", "Mean", "Pad", "Transpose")
def removed_an_identity(_: Builder, node: ir.Node) -> ir.Value | None:
    """Removes a node that copies its input, whatever the input's shape."""
    x = operand(node)
    if is_op(node, "Dropout"):
        copies = not is_random(node) and not any(map(is_used, node.outputs[1:]))
    elif is_op(node, "Cast"):
        copies = x.dtype == attribute(node, "to")
    elif is_op(node, "Pad"):
        copies = (pads := ints_of(input_at(node, 1))) is not None and not any(pads)
    elif is_op(node, "Transpose"):
        copies = (order := _permutation(node)) is not None and order == sorted(order)
    else:
        copies = len(node.inputs) == 1
    return x if copies else None


@rule("Reshape", "Flatten", "Squeeze", "Expand", "Tile", "Slice", "Split")
def removed_a_same_shape_copy(_: Builder, node: ir.Node) -> ir.Value | None:
    """Removes a node whose output has its input's shape, and so is a copy. A reversing Slice is the exception."""
    if is_op(node, "Slice") and input_at(node, 4) is not None and min(ints_of(node.inputs[4]) or [0]) <= 0:
        return None
    return operand(node) if len(node.outputs) == 1 and _keeps_shape(node) else None


@rule("Add", "Sub", "Mul", "Div")
def removed_neutral_arithmetic(_: Builder, node: ir.Node) -> ir.Value | None:
    """x + 0, x - 0, x * 1, x / 1 -> x. Exactly 0 and 1: a guard such as 1e-12 stays."""
    neutral = 0 if node.op_type in ("Add", "Sub") else 1
    for index in (0, 1) if node.op_type in ("Add", "Mul") else (0,):
        other = tensor_of(node.inputs[1 - index])
        if other is None or other.size > 2**16:
            continue
        scalar = other.size == 1 and len(other.shape) <= (rank_of(node.inputs[index]) or 0)
        if (scalar or _keeps_shape(node, index)) and np.all(array_of(node.inputs[1 - index]) == neutral):
            return operand(node, index)
    return None


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def merged_two_reshapes(b: Builder, node: ir.Node) -> ir.Value | None:
    """view(view(x)) -> Reshape(x, sizes), with every size written out: a 0 would copy from the wrong tensor."""
    first, shape = operand(node).producer(), static_shape(node.outputs[0])
    if first is None or not is_op(first, *VIEWS) or tensor_of(first.inputs[0]) is not None:
        return None
    if shape is None or 0 in shape:
        return None
    return b.Reshape(first.inputs[0], np.array(shape, np.int64))


@rule("Transpose")
def merged_two_transposes(b: Builder, node: ir.Node) -> ir.Value | None:
    """Transpose(Transpose(x, p), q) -> Transpose(x, p[q])."""
    first = operand(node).producer()
    if first is None or not is_op(first, "Transpose"):
        return None
    inner, outer = _permutation(first), _permutation(node)
    return b.Transpose(first.inputs[0], perm=[inner[axis] for axis in outer]) if inner and outer else None


@rule("CastLike")
def resolved_a_cast_like(b: Builder, node: ir.Node) -> ir.Value | None:
    """CastLike(x, y) -> Cast(x, to=type of y), which folds if x is constant."""
    dtype = operand(node, 1).dtype
    return None if dtype is None else b.Cast(node.inputs[0], to=int(dtype), **node.attributes)


RULES = [
    removed_an_identity,
    removed_a_same_shape_copy,
    removed_neutral_arithmetic,
    merged_two_reshapes,
    merged_two_transposes,
    resolved_a_cast_like,
]
