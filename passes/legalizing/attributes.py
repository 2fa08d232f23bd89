"""Rewrites a node as the same op without an attribute, input or output that a parser or an older opset lacks."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, ints_of, is_constant
from surgery.graph.indexing import pad_sizes
from surgery.graph.nodes import attribute, input_at, is_op, is_used, operand
from surgery.graph.opsets import REDUCTIONS
from surgery.graph.rewrite import Builder, known, need, rule
from surgery.graph.shapes import rank_of, static_shape
from surgery.passes.legalizing.helpers import END, cast, ints, known_rank, shape_of, size_of, sliced, with_axes

_KEEP_A_LONE_ELEMENT = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def without(node: ir.Node, *names: str) -> dict[str, Any]:
    """Returns the node's attributes, except the named ones."""
    return {name: attr for name, attr in node.attributes.items() if name not in names}


def _picked(b: Builder, first: ir.Value, second: ir.Value, indices: list[int]) -> ir.Value:
    """Builds Concat(first, second)[indices], as a constant if both vectors are constants."""
    one, other = array_of(first), array_of(second)
    if one is not None and other is not None:
        return b.constant(np.concatenate([one, other])[indices])
    return b.Gather(b.Concat(first, second, axis=0), ints(*indices), axis=0)


@rule("Split")
def listed_the_sizes_of_a_split(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Split(x, num_outputs=n) -> Split(x, sizes). The last piece takes what is left."""
    if (count := attribute(node, "num_outputs")) is None:
        return None
    x, axis = operand(node), attribute(node, "axis", 0)
    if (size := size_of(x, axis)) is not None:
        each = math.ceil(size / count)
        sizes = b.constant(ints(*[each] * (count - 1), size - each * (count - 1)))
    else:
        whole = b.Gather(b.Shape(x), ints(axis % known_rank(x)), axis=0)
        most = b.Div(b.Add(whole, ints(count - 1)), ints(count))
        sizes = b.Concat(*[most] * (count - 1), b.Sub(whole, b.Mul(most, ints(count - 1))), axis=0)
    return b.several("Split", count, x, sizes, axis=axis)


@rule("Shape")
def sliced_a_shape(b: Builder, node: ir.Node) -> ir.Value | None:
    """Shape(x, start, end) -> Slice(Shape(x))."""
    start, end = attribute(node, "start", 0), attribute(node, "end", END)
    return sliced(b, b.Shape(operand(node)), 0, start, end) if start or "end" in node.attributes else None


@rule("Pad")
def listed_every_axis_of_a_pad(b: Builder, node: ir.Node) -> ir.Value | None:
    """Pad(x, pads, value, axes) -> Pad(x, pads for every axis, value)."""
    if input_at(node, 3) is None:
        return None
    x = operand(node)
    rank = known_rank(x)
    axes = [axis % rank for axis in known(ints_of(node.inputs[3]), "its axes are computed")]
    indices = [side * len(axes) + axes.index(a) if a in axes else 2 * len(axes) for side in (0, 1) for a in range(rank)]
    return b.Pad(x, _picked(b, operand(node, 1), b.constant(ints(0)), indices), node.inputs[2], **node.attributes)


@rule("Pad")
def wrapped_by_slices(b: Builder, node: ir.Node) -> ir.Value | None:
    """Pad(x, mode=wrap) -> Concat(the end of x, x, the start of x)."""
    if attribute(node, "mode") != "wrap":
        return None
    y = operand(node)
    for axis, (before, after) in enumerate(known(pad_sizes(node), "its pads are computed")[0]):
        if before or after:
            size = known(size_of(operand(node), axis), "the size of a padded axis is not static")
            need(0 <= min(before, after) <= max(before, after) <= size, "it crops, or wraps around more than once")
            head = [sliced(b, y, axis, size - before)] if before else []
            tail = [sliced(b, y, axis, 0, after)] if after else []
            y = b.Concat(*head, y, *tail, axis=axis)
    return y


def _sizes_or_scales(node: ir.Node) -> tuple[int, ir.Value]:
    sizes = input_at(node, 3)
    return (2, operand(node, 2)) if sizes is None or static_shape(sizes) == (0,) else (3, sizes)


def _resized(b: Builder, node: ir.Node, index: int, amount: ir.Value | Array, *dropped: str) -> ir.Value:
    return b.Resize(operand(node), *[None] * (index - 1), amount, **without(node, *dropped))


@rule("Resize")
def listed_every_axis_of_a_resize(b: Builder, node: ir.Node) -> ir.Value | None:
    """Resize(x, axes, keep_aspect_ratio_policy) -> Resize with a scale or a size for every axis."""
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if "axes" not in node.attributes and policy == "stretch":
        return None
    need(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    x, (index, given), dropped = operand(node), _sizes_or_scales(node), ("axes", "keep_aspect_ratio_policy")
    rank = known_rank(x)
    axes = [axis % rank for axis in attribute(node, "axes", range(rank))]
    if index == 2 or policy == "stretch":
        kept = b.constant(np.ones(rank, np.float32)) if index == 2 else shape_of(b, x)
        indices = [rank + axes.index(axis) if axis in axes else axis for axis in range(rank)]
        return _resized(b, node, index, _picked(b, kept, given, indices), *dropped)
    static = known(static_shape(x), "it keeps the aspect ratio of an input whose size is not static")
    shape = np.array(static, np.float32)
    ratios = known(array_of(given), "its sizes are computed").astype(np.float32) / shape[axes]
    scales = np.ones(rank, np.float32)
    scales[axes] = ratios.min() if policy == "not_larger" else ratios.max()
    need((np.floor(shape * scales) == np.floor(shape * scales + 0.5)).all(), "no scale gives its rounded size")
    return _resized(b, node, 2, scales, *dropped)


@rule("Resize")
def dropped_an_idle_resize_option(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drops antialias from a linear enlargement and half_pixel_symmetric at whole sizes, where they have no effect."""
    symmetric = attribute(node, "coordinate_transformation_mode") == "half_pixel_symmetric"
    if not (symmetric or attribute(node, "antialias")) or "axes" in node.attributes:
        return None
    index, given = _sizes_or_scales(node)
    shape, amounts = static_shape(operand(node)), array_of(given)
    if symmetric:
        whole = index == 3 or (amounts is not None and not (amounts * np.array(shape or 1) % 1).any())
        return _resized(b, node, index, given, "coordinate_transformation_mode") if whole else None
    least = 1 if index == 2 else shape
    enlarges = amounts is not None and least is not None and (amounts >= np.array(least)).all()
    plain = attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    if enlarges and plain and attribute(node, "mode") == "linear":
        return _resized(b, node, index, given, "antialias")
    return None


@rule(*REDUCTIONS)
def dropped_empty_axes(b: Builder, node: ir.Node) -> ir.Value | None:
    """A reduction over an empty list of axes -> its input, or a reduction over all axes."""
    axes = input_at(node, 1)
    if "axes" in node.attributes or (axes is not None and (not is_constant(axes) or ints_of(axes))):
        return None
    if attribute(node, "noop_with_empty_axes"):
        return operand(node) if is_op(node, *_KEEP_A_LONE_ELEMENT) else None
    return None if axes is None else b.node(node.op_type, operand(node), **node.attributes)


@rule("ReduceMax", "ReduceMin")
def reduced_truth_as_numbers(b: Builder, node: ir.Node) -> ir.Value | None:
    """ReduceMax(BOOL) -> the same on INT32, between casts."""
    if operand(node).dtype != ir.DataType.BOOL:
        return None
    numbers = cast(b, operand(node), ir.DataType.INT32)
    return b.Greater(b.node(node.op_type, numbers, *node.inputs[1:], **node.attributes), np.int32(0))


@rule("MaxPool", "LayerNormalization", "Attention")
def dropped_unused_outputs(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drops the extra outputs that nothing consumes, because the parser rejects even those."""
    if len(node.outputs) == 1 or any(map(is_used, node.outputs[1:])) or len(node.inputs) > 4:
        return None
    return b.node(node.op_type, *node.inputs, **node.attributes)


@rule("GridSample", "ScatterND")
def left_out_a_default(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drops GridSample's mode=linear, which TensorRT 10 reads as nearest, and ScatterND's rejected reduction=none."""
    name, default = ("mode", "linear") if is_op(node, "GridSample") else ("reduction", "none")
    return b.node(node.op_type, *node.inputs, **without(node, name)) if attribute(node, name) == default else None


@rule("RoiAlign")
def stated_a_sampling_ratio(b: Builder, node: ir.Node) -> ir.Value | None:
    """Sets sampling_ratio to ONNX's default, because TensorRT's default differs."""
    given = "sampling_ratio" in node.attributes
    return None if given else b.RoiAlign(*node.inputs, sampling_ratio=0, **node.attributes)


@rule("Einsum")
def lettered_an_ellipsis(b: Builder, node: ir.Node) -> ir.Value | None:
    """Einsum("...ij,...jk->...ik") -> the same with a letter for each axis."""
    equation = attribute(node, "equation").replace(" ", "")
    if "..." not in equation:
        return None
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    counts = [known_rank(operand(node, index)) - len(term.replace("...", "")) for index, term in enumerate(terms)]
    letters = "".join(each for each in string.ascii_lowercase if each not in equation)[: max(counts)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    terms = [term.replace("...", letters[len(letters) - count :]) for term, count in zip(terms, counts, strict=True)]
    return b.Einsum(*node.inputs, equation=f"{','.join(terms)}->{right.replace('...', letters)}")


@rule("Softmax", "LogSoftmax")
def gave_a_softmax_a_batch(b: Builder, node: ir.Node) -> ir.Value | None:
    """Softmax(vector) -> the same on a matrix of one row."""
    if rank_of(node.inputs[0]) != 1:
        return None
    return with_axes(b, "Squeeze", b.node(node.op_type, with_axes(b, "Unsqueeze", operand(node), 0), axis=1), 0)


RULES = [
    gave_a_softmax_a_batch,
    lettered_an_ellipsis,
    listed_the_sizes_of_a_split,
    sliced_a_shape,
    listed_every_axis_of_a_pad,
    wrapped_by_slices,
    listed_every_axis_of_a_resize,
    dropped_an_idle_resize_option,
    dropped_empty_axes,
    reduced_truth_as_numbers,
    dropped_unused_outputs,
    left_out_a_default,
    stated_a_sampling_ratio,
]
