"""Reads the constant parameters of Slice, Split, Pad and the reductions in any opset. A computed one gives None."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import ints_of, is_constant, scalar_of
from surgery.graph.nodes import attribute, input_at, operand
from surgery.graph.shapes import rank_of, sizes_of


def has_constant_parameters(node: ir.Node) -> bool:
    return all(value is None or is_constant(value) for value in node.inputs[1:])


def _listed(node: ir.Node, name: str, index: int) -> list[int] | None:
    found: list[int] | None = attribute(node, name, ints_of(input_at(node, index)))
    return found


def slice_ranges(node: ir.Node) -> dict[int, range] | None:
    """Returns, by axis, the indices that a Slice keeps of a tensor with a static shape."""
    if not has_constant_parameters(node):
        return None
    shape, starts, ends = sizes_of(operand(node)), _listed(node, "starts", 1) or [], _listed(node, "ends", 2) or []
    axes, steps = _listed(node, "axes", 3) or range(len(starts)), _listed(node, "steps", 4) or [1] * len(starts)
    ranges = {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = shape[axis]
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        last = size if step > 0 else size - 1  # unlike Python, ONNX clamps a reversal's start to 0
        ranges[axis % len(shape)] = range(min(max(start, 0), last), min(max(end, 0 if step > 0 else -1), last), step)
    return ranges


def pad_sizes(pad: ir.Node) -> tuple[list[tuple[int, int]], float] | None:
    """Returns what a Pad adds before and after each axis, and its fill value."""
    sizes, axes = _listed(pad, "pads", 1), ints_of(input_at(pad, 3))
    fill = attribute(pad, "value", 0.0) if input_at(pad, 2) is None else scalar_of(pad.inputs[2])
    if sizes is None or fill is None or not has_constant_parameters(pad):
        return None
    pairs = list(zip(sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :], strict=True))
    if axes is None:
        return pairs, fill
    if (rank := rank_of(pad.inputs[0])) is None:
        return None
    by_axis = {axis % rank: pair for axis, pair in zip(axes, pairs, strict=True)}
    return [by_axis.get(axis, (0, 0)) for axis in range(rank)], fill


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Returns the axes that a Reduce or a global pool reduces. Its input must have a static shape."""
    rank = len(sizes_of(operand(node)))
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    if not has_constant_parameters(node):
        return None
    if axes := _listed(node, "axes", 1):
        return sorted({axis % rank for axis in axes})
    return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
