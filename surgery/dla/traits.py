"""Describes a node by the traits that a target's entries can name, and finds the entries that match it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from surgery.dla.entries import Only, Rejection, Span, Trait, Traits
from surgery.dla.target import Dla
from surgery.graph.constants import ints_of, is_weight, scalar_of
from surgery.graph.indexing import reduced_axes, slice_ranges
from surgery.graph.nodes import QUANTIZERS, attribute, connected, input_at, is_op, label, operand
from surgery.graph.shapes import aligned, sizes_of, static_shape
from surgery.graph.windows import windows_of

SIZES = ("batch", "channels", "height", "width", "filters")
CONTEXT = ("after", "before", "name")
BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum")
_TRANSPARENT = ("Cast", *QUANTIZERS)  # a conversion adds these after it has lowered the layers
_UNBOUNDED = 3e38


def traits_of(node: ir.Node) -> dict[str, Trait]:
    """A node whose shapes are not static has only the traits of its context."""
    live = [value for value in node.inputs if value is not None and not is_weight(value)]
    context: dict[str, Trait] = {
        "after": tuple(sorted({each.op_type for value in live if (each := producer_of(value)) and not each.domain})),
        "before": tuple(sorted({each.op_type for each in _consumers(node) if not each.domain})),
        "name": label(node),
    }
    if not live or any(static_shape(value) is None for value in connected(node)):
        return context
    source, result = sizes_of(live[0]), sizes_of(node.outputs[0])
    sizes = dict(zip(SIZES, (*_padded(source), _padded(result)[1]), strict=True))
    return {**dict(_form(node, source, result)), "rank": len(source), **sizes, **context}


def form_of(traits: Traits) -> dict[str, Trait]:
    """Returns the traits that say what a layer does, whatever its sizes and its neighbours."""
    return {
        key: value for key, value in traits.items() if key not in (*SIZES, *CONTEXT) and (key, value) != ("rank", 4)
    }


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1, 1, 1, 1)[:4]


def producer_of(value: ir.Value | None) -> ir.Node | None:
    """Returns the layer that computes a tensor, looking through casts and Q/DQ."""
    while value is not None and (node := value.producer()) is not None:
        if not is_op(node, *_TRANSPARENT):
            return node
        value = node.inputs[0]
    return None


def _consumers(node: ir.Node) -> Iterator[ir.Node]:
    for each in node.successors():
        yield from _consumers(each) if is_op(each, *_TRANSPARENT) else [each]


def _letters(axes: Iterable[int], rank: int) -> str:
    return "".join("NCHW"[axis % 4] if rank == 4 else str(axis % max(rank, 1)) for axis in axes)


def _form(node: ir.Node, source: tuple[int, ...], result: tuple[int, ...]) -> Iterator[tuple[str, Trait]]:
    rank = len(source)
    if is_op(node, "Conv", "ConvTranspose", "MaxPool", "AveragePool"):
        yield from _of_the_window(node)
    elif is_op(node, "LRN"):
        yield "window", attribute(node, "size")
    elif is_op(node, "Resize"):
        yield "mode", attribute(node, "mode", "nearest")
        yield "grid", attribute(node, "coordinate_transformation_mode", "half_pixel")
        yield "scale", max(after / max(before, 1) for before, after in zip(source[-2:], result[-2:], strict=True))
    elif is_op(node, "Clip"):
        for index, (trait, name, unbounded) in enumerate((("low", "min", -_UNBOUNDED), ("high", "max", _UNBOUNDED)), 1):
            bound = attribute(node, name, scalar_of(input_at(node, index)))
            yield trait, float(f"{bound:.3g}") if bound is not None and abs(bound) < _UNBOUNDED else unbounded
    elif is_op(node, "Concat", "Split"):
        yield "axes", _letters([attribute(node, "axis", 0)], rank)
        yield "pieces", max(len(node.inputs) * is_op(node, "Concat"), len(node.outputs))
    elif is_op(node, "Softmax", "LayerNormalization"):
        yield "axes", _letters([attribute(node, "axis", -1)], rank)
    elif is_op(node, "Slice"):
        yield "axes", _letters(sorted(axis for axis in slice_ranges(node) or () if source[axis] != result[axis]), rank)
        yield "stride", max(map(abs, ints_of(input_at(node, 4)) or [1]))
    elif is_op(node, "Transpose"):
        yield "axes", _letters(attribute(node, "perm", range(rank)[::-1]), rank)
    elif node.op_type.startswith("Reduce") and not node.domain:
        yield "axes", _letters(sorted(reduced_axes(node) or ()), rank)
    elif is_op(node, *BINARY, "MatMul") and len(node.inputs) == 2:
        first, second = operand(node, 0), operand(node, 1)
        is_constant = is_weight(first) or is_weight(second)
        yield "operand", "constant" if is_constant else "same" if first is second else "tensor"
        if is_op(node, *BINARY):
            yield "broadcast", _broadcast(min(sizes_of(first), sizes_of(second), key=math.prod), result)


def _of_the_window(node: ir.Node) -> Iterator[tuple[str, Trait]]:
    windows = windows_of(node)
    yield "window", max(each.kernel for each in windows)
    yield "square", int(len({each.kernel for each in windows}) == 1)
    yield "stride", max(each.stride for each in windows)
    yield "padding", max(max(each.before, each.after, 0) for each in windows)
    yield "dilation", max(each.dilation for each in windows)
    if is_op(node, "Conv", "ConvTranspose"):
        yield "groups", attribute(node, "group", 1)
    else:
        yield "ceil_mode", attribute(node, "ceil_mode", 0)
    if is_op(node, "AveragePool"):
        yield "count_include_pad", attribute(node, "count_include_pad", 0)


def _broadcast(shape: tuple[int, ...], full: tuple[int, ...]) -> str:
    if len(full) != 4:
        return "none" if shape == full else "other"
    _, channels, height, width = full
    kinds: dict[tuple[int, ...], str] = {
        (1, height, width): "plane",
        (channels, 1, 1): "channels",
        (1, 1, 1): "scalar",
        full[1:]: "none",
    }
    return kinds.get(aligned(shape)[1:], "other")


def rejection_of(node: ir.Node, dla: Dla, only: Only | None = None) -> Rejection | None:
    """Returns the first entry that rejects the node in every build, or else `only` in builds of that kind."""
    entries = [each for each in dla.rejects if each.only == only and is_op(node, each.op)]
    traits = traits_of(node) if entries else {}
    return next((each for each in entries if each.where.holds(traits)), None)


def is_accepted(node: ir.Node, dla: Dla) -> bool:
    return any(is_op(node, each.op) and each.where.holds(traits_of(node)) for each in dla.accepts)


def largest_allowed(dla: Dla, op_type: str, trait: str, limit: int, least: int = 1) -> int:
    """Lowers a limit to below the values of this trait at which entries reject the op, but not under `least`."""
    spans = (getattr(each.where, trait) for each in dla.rejects if each.op == op_type and each.only is None)
    starts = [math.ceil(each.min) - 1 for each in spans if isinstance(each, Span) and each.min > least]
    return min([limit, *starts])
