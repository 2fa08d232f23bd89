"""Narrows INT64 to INT32 where TensorRT needs that and the values fit."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import array_of, is_constant
from surgery.graph.nodes import input_at, is_op, label, walk
from surgery.graph.provenance import frozen_among
from surgery.graph.rewrite import Builder, rewrite, rule
from surgery.passes.base import Context
from surgery.passes.precision.plan import IoIndices, Plan, convertible_io
from surgery.runtime.ranges import Ranges

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_LIMIT = 2**31 - 1
_INDEXED = {"Slice": (1, 2, 3, 4), "Gather": (1,), "GatherElements": (1,), "ScatterElements": (1,)}
_COMPARISONS = ("Equal", "Greater", "Less")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", *_COMPARISONS, "Where", "Cast", "Concat")


@rule("Slice")
def spelled_out_a_slice(b: Builder, node: ir.Node) -> ir.Value | None:
    """Slice(x, starts, ends) -> Slice(x, starts, ends, axes, steps). TensorRT misreads INT32 slices that omit them."""
    starts, axes, steps = array_of(input_at(node, 1)), input_at(node, 3), input_at(node, 4)
    if starts is None or (axes is not None and steps is not None):
        return None
    axes_or_all = np.arange(starts.size, dtype=starts.dtype) if axes is None else axes
    return b.Slice(*node.inputs[:3], axes_or_all, np.ones_like(starts) if steps is None else steps)


def narrow_integers(model: ir.Model, context: Context, ranges: Ranges) -> None:
    """Narrows constant indices and integer arithmetic to INT32.

    Indices are narrowed for every target, because TensorRT 10 parses INT64 indices into casts on the GPU. Arithmetic is
    narrowed only for releases without INT64, and only where the user's data shows that it fits.
    """
    rewrite(model, [spelled_out_a_slice], context.report)
    plan = Plan(model)
    sizes: set[ir.Value] = set()  # shape arithmetic, which ONNX wants in INT64 and TensorRT does itself
    for node in walk(model.graph):
        if is_op(node, "Shape", "Size") or any(value in sizes for value in node.inputs):
            sizes.update(value for value in node.outputs if value.dtype == _INT64)
        if frozen := frozen_among(value for value in node.inputs if value is not None and value.dtype == _INT64):
            if is_op(node, *_INDEXED) or (is_op(node, *_ARITHMETIC) and not context.target.int64):
                context.report.declined(label(node), "stays INT64", frozen)
        elif is_op(node, *_INDEXED):
            slots = [i for i in _INDEXED[node.op_type] if i < len(node.inputs) and node.inputs[i] is not None]
            io = IoIndices(frozenset(slots), frozenset())
            indices = io.values(node)
            if slots and all(is_constant(value) and value.dtype == _INT64 for value in indices):
                # A Slice's bounds are clamped to the tensor anyway.
                if is_op(node, "Slice") or all(_largest(value, ranges) <= _LIMIT for value in indices):
                    plan.choose(node, io, _INT32)
        elif is_op(node, *_ARITHMETIC) and not context.target.int64 and sizes.isdisjoint((*node.inputs, *node.outputs)):
            typed = all(value is None or value.type is not None for value in (*node.inputs, *node.outputs))
            if typed and (found := convertible_io(node, model.opset_imports, [_INT64], _INT32)) is not None:
                if (why := _too_wide(found.values(node), ranges, context)) is None:
                    plan.choose(node, found, _INT32)
                else:
                    outcome = f"stays INT64, which TensorRT {context.target.tensorrt} will cut to INT32,"
                    context.report.declined(label(node), outcome, why)
    if plan.choices:
        plan.apply(context.report)


def _too_wide(tensors: list[ir.Value], ranges: Ranges, context: Context) -> str | None:
    for value in sorted(tensors, key=is_constant, reverse=True):
        size = _largest(value, ranges)
        if not is_constant(value) and (size == math.inf or not context.real_data):
            return "no data shows that its values fit"
        if size > (_LIMIT if is_constant(value) else _LIMIT / 2):
            return f"'{value.name}' reaches {size:.3g}"
    return None


def _largest(value: ir.Value, ranges: Ranges) -> float:
    array = array_of(value)
    if array is None:
        return ranges.largest.get(value.name or "", math.inf)
    return float(np.abs(array.astype(np.float64)).max(initial=0))
