"""Helpers that build small pieces of a replacement, in the way that the model's opset requires."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import HALVES
from surgery.graph.origins import FROM_FP32_OP
from surgery.graph.rewrite import Builder, known
from surgery.graph.shapes import rank_of, static_shape

END = 2**31 - 1  # past the end of any axis, in a number that INT32 holds


def ints(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


def type_of(value: ir.Value) -> ir.DataType:
    return known(value.dtype, f"the type of '{value.name}' is not known")


def known_rank(value: ir.Value) -> int:
    return known(rank_of(value), f"the rank of '{value.name}' is not known")


def size_of(value: ir.Value, axis: int) -> int | None:
    size = None if value.shape is None else value.shape[axis]
    return size if isinstance(size, int) else None


def number(b: Builder, value: float, like: ir.Value) -> ir.Value:
    """Returns a scalar constant with the type of `like`."""
    return b.constant(np.array(value), dtype=type_of(like))


def times(b: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else b.Mul(x, number(b, factor, x))


def cast(b: Builder, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    return x if x.dtype == dtype else b.Cast(x, to=int(dtype))


def widened(b: Builder, x: ir.Value) -> ir.Value:
    """Casts FP16 or BF16 to FP32, so that squares do not overflow."""
    return cast(b, x, ir.DataType.FLOAT) if x.dtype in HALVES else x


def in_fp32(b: Builder, start: int = 0) -> None:
    """Annotates the nodes built since `start` to be kept in FP32, unless a later pass finds that FP16 is safe."""
    for node in b.nodes[start:]:
        if node.op_type != "Cast":
            FROM_FP32_OP.set(node, True)


def reduced(b: Builder, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
    """Builds a reduction over these axes, or over all axes if none are given."""
    if not axes:
        return b.node(op_type, x, keepdims=keepdims)
    if b.opsets[""] >= (13 if op_type == "ReduceSum" else 18):
        return b.node(op_type, x, ints(*axes), keepdims=keepdims)
    return b.node(op_type, x, axes=list(axes), keepdims=keepdims)


def with_axes(b: Builder, op_type: str, x: ir.Value, *axes: int) -> ir.Value:
    """Builds a Squeeze or an Unsqueeze."""
    return b.node(op_type, x, ints(*axes)) if b.opsets[""] >= 13 else b.node(op_type, x, axes=list(axes))


def sliced(b: Builder, x: ir.Value, axis: int, start: int, end: int = END) -> ir.Value:
    return b.Slice(x, ints(start), ints(end), ints(axis), ints(1))


def shape_of(b: Builder, x: ir.Value) -> ir.Value:
    shape = static_shape(x)
    return b.Shape(x) if shape is None else b.constant(ints(*shape))


def gelu(b: Builder, x: ir.Value, *, by_tanh: bool) -> ir.Value:
    if by_tanh:  # x * (a + c * x * x), whose overflow only saturates the Tanh
        scale = math.sqrt(2 / math.pi)
        curve = b.Tanh(b.Mul(x, b.Add(times(b, b.Mul(x, x), 0.044715 * scale), number(b, scale, x))))
    else:
        curve = b.Erf(times(b, x, math.sqrt(0.5)))
    return b.Mul(times(b, x, 0.5), b.Add(curve, number(b, 1, x)))
