"""Describes each op for layout assignment: the axes it works along, the slots they need, and how to build it in rank 4.

An op takes any layout, needs a slot for some axes, or is anchored to fixed slots. An op not listed has no layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, is_constant, is_weight, scalar_of
from surgery.graph.indexing import pad_sizes, reduced_axes, slice_ranges
from surgery.graph.nodes import attribute, input_at, is_op, is_used, operand
from surgery.graph.rewrite import known, need, need_unfrozen
from surgery.graph.shapes import aligned, sizes_of
from surgery.passes.lowering.axes import CHANNELS, HEIGHT, SPATIAL, WIDTH
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.lowering.channelwise import POINTWISE
from surgery.passes.lowering.layout.layouts import NCHW, Layout, to_physical
from surgery.passes.lowering.resizing import resize_arguments, resize_scales, resized_axes
from surgery.passes.lowering.strides import Shape

Emit = Callable[[LoweringBuilder, Layout], Sequence[ir.Value]]
_ANYWHERE = (CHANNELS, HEIGHT, WIDTH)
_WINDOW_ATTRIBUTES = {"kernel_shape", "strides", "dilations", "output_shape", "pads", "output_padding"}
_VARIABLE = "its parameters are not constant"


@dataclass(frozen=True)
class Op:
    node: ir.Node
    inputs: Mapping[int, Shape]  # the data inputs by index. All these shapes have one rank: that of the op
    outputs: Sequence[Shape]
    emit: Emit
    axes: Sequence[int] = ()  # the axes that it works along. Each needs a slot of its own, other than N
    native_slots: Sequence[int] = _ANYWHERE  # the slots in which the DLA works along those axes with no transpose
    anchors: Mapping[int, Sequence[int]] = field(default_factory=dict)  # axes that must be in certain slots
    together: bool = False  # its axes may share a slot
    broadcasts: int = 0  # along this many of its first axes, its inputs may broadcast

    @property
    def rank(self) -> int:
        return len(self.outputs[0])

    @functools.cached_property
    def live_axes(self) -> frozenset[int]:
        shapes = (*self.inputs.values(), *self.outputs)
        return frozenset(
            {*self.axes, *self.anchors, *(a for shape in shapes for a, size in enumerate(shape) if size > 1)}
        )

    def is_in(self, layout: Layout) -> bool:
        """Returns whether rebuilding the node in this layout would change nothing."""
        becomes_a_conv = is_op(self.node, "MatMul") and len(self.inputs) == 1
        if self.rank != 4 or becomes_a_conv or any(layout.slot_of(a) != a for a in self.live_axes):
            return False
        inputs = ((operand(self.node, index), shape) for index, shape in self.inputs.items())
        computed = (each for each in inputs if not is_constant(each[0]))
        tensors = (*computed, *zip(self.node.outputs, self.outputs, strict=False))
        return all(sizes_of(value) == shape for value, shape in tensors)


Describer = Callable[[ir.Node], Op]  # takes a float node with static shapes. Fails to match if rank 4 is impossible
DESCRIBED: dict[str, Describer] = {}


def registrar(table: dict[str, Describer]) -> Callable[..., Callable[[Describer], Describer]]:
    """Returns a decorator that enters a describer in the table, under each op type that it is given."""

    def register(op_types: Sequence[str], describer: Describer) -> Describer:
        table.update(dict.fromkeys(op_types, describer))
        return describer

    return lambda *op_types: functools.partial(register, op_types)


_describes = registrar(DESCRIBED)


def on_first_input(
    node: ir.Node, make: Callable[[LoweringBuilder, ir.Value, Layout], ir.Value | Sequence[ir.Value]], *,
    result: Shape | None = None, **constraints: Any,
) -> Op:  # fmt: skip
    """Describes an op with one data input. `result` is its output shape in the input's rank, if the ranks differ."""
    need(all(value is None or is_weight(value) for value in node.inputs[1:]), _VARIABLE)
    outputs = [sizes_of(value) for value in node.outputs if value.name] if result is None else [result]
    shape = aligned(sizes_of(operand(node)), len(outputs[0]))

    def emit(b: LoweringBuilder, layout: Layout) -> Sequence[ir.Value]:
        made = make(b, to_physical(b, operand(node), shape, layout), layout)
        return [made] if isinstance(made, ir.Value) else made

    return Op(node, {0: shape}, outputs, emit, **constraints)


def copy_of(node: ir.Node) -> Callable[[LoweringBuilder, ir.Value, Layout], ir.Value]:
    return lambda b, x, _: b.node(node.op_type, x, *node.inputs[1:], **node.attributes)


def axis_of(node: ir.Node, default: int = 0) -> int:
    return int(attribute(node, "axis", default)) % len(sizes_of(operand(node)))


def _changed_axes(node: ir.Node) -> list[int]:
    after = sizes_of(node.outputs[0])
    return [axis for axis, size in enumerate(aligned(sizes_of(operand(node)), len(after))) if size != after[axis]]


@_describes(*POINTWISE)
def _pointwise(node: ir.Node) -> Op:
    return on_first_input(node, copy_of(node))


BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "PRelu")


@_describes(*BROADCASTING, "Concat")
def _many_inputs(node: ir.Node) -> Op:
    if is_op(node, "Div"):
        need(is_constant(node.inputs[1]), "the DLA has no FP16 division, and its divisor is not constant")
    if is_op(node, "Pow"):
        need(scalar_of(node.inputs[1]) is not None, "the DLA has no FP16 power, and its exponent is not one number")
    full, axes = sizes_of(node.outputs[0]), [axis_of(node)] if is_op(node, "Concat") else []
    shapes = {index: aligned(sizes_of(value), len(full)) for index, value in enumerate(node.inputs)}

    def emit(b: LoweringBuilder, layout: Layout) -> list[ir.Value]:
        inputs = {operand(node, index): shape for index, shape in shapes.items()}
        made = {each: to_physical(b, each, shape, layout, None if axes else full) for each, shape in inputs.items()}
        attributes = {"axis": layout.slot_of(axes[0])} if axes else {}
        return [b.node(node.op_type, *(made[operand(node, index)] for index in shapes), **attributes)]

    return Op(node, shapes, [full], emit, axes, [CHANNELS], broadcasts=0 if axes else len(full))


@_describes("BatchNormalization")
def _batchnorm(node: ir.Node) -> Op:
    need(not attribute(node, "training_mode") and len(node.outputs) == 1, "it uses batch statistics")
    need(len(sizes_of(operand(node))) > 1, "it has no channels")
    return on_first_input(node, copy_of(node), anchors={1: [CHANNELS]})


@_describes("Softmax")
def _softmax(node: ir.Node) -> Op:
    need(node.graph is not None and node.graph.opset_imports[""] >= 13, "before opset 13, it flattens its input to 2-D")
    axis = axis_of(node, -1)
    return on_first_input(node, lambda b, x, layout: b.Softmax(x, axis=layout.slot_of(axis)), axes=[axis])


@_describes("Split")
def _split(node: ir.Node) -> Op:
    axis = axis_of(node)
    sizes = [sizes_of(value)[axis] for value in node.outputs]
    return on_first_input(node, lambda b, x, layout: b.split(x, layout.slot_of(axis), sizes), axes=[axis])


@_describes("Slice")
def _slice(node: ir.Node) -> Op:
    shape = sizes_of(operand(node))
    ranges = {a: kept for a, kept in known(slice_ranges(node), _VARIABLE).items() if kept != range(shape[a])}

    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> ir.Value:
        cuts = []
        for axis, kept in ranges.items():
            step = kept.step if len(kept) > 1 else 1
            end = kept[-1] + 1 if step > 0 else kept[-1] - 1 - shape[axis]  # -1 would mean the last
            cuts.append((kept[0], end, layout.slot_of(axis), step))
        return b.Slice(x, *np.array(cuts, np.int32).T) if cuts else x

    strided = any(kept.step > 1 and len(kept) > 1 for kept in ranges.values())
    return on_first_input(node, make, axes=list(ranges), native_slots=SPATIAL if strided else _ANYWHERE)


@_describes("Gather")
def _gather(node: ir.Node) -> Op:
    index = known(array_of(node.inputs[1]), "its indices are not constant").ravel()
    axis, shape = axis_of(node), sizes_of(operand(node))
    return on_first_input(
        node,
        lambda b, x, layout: b.Gather(x, index, axis=layout.slot_of(axis)),
        result=(*shape[:axis], len(index), *shape[axis + 1 :]),
        axes=[axis],
        native_slots=_ANYWHERE if (np.diff(index) == 1).all() else [CHANNELS],
    )


@_describes("Pad")
def _pad(node: ir.Node) -> Op:
    borders, fill = known(pad_sizes(node), _VARIABLE)
    axes, mode = [axis for axis, border in enumerate(borders) if any(border)], attribute(node, "mode", "constant")

    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> ir.Value:
        pads = np.zeros((2, 4), np.int64)
        for axis in axes:
            pads[:, layout.slot_of(axis)] = borders[axis]
        return b.Pad(x, pads.ravel(), b.numbers(fill, x), mode=mode)

    return on_first_input(
        node, make, axes=axes, native_slots=_ANYWHERE if (mode, fill) == ("constant", 0) else [CHANNELS]
    )


@_describes("Tile", "Expand")
def _repeat(node: ir.Node) -> Op:
    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> ir.Value:
        shape = np.array(layout.physical(sizes_of(node.outputs[0])), np.int64)
        return b.node(node.op_type, x, shape // sizes_of(x) if is_op(node, "Tile") else shape)

    return on_first_input(node, make, axes=_changed_axes(node), together=is_op(node, "Expand"))


@_describes("Resize")
def _resize(node: ir.Node) -> Op:
    axes = resized_axes(node, known(resize_scales(node), "it crops, keeps an aspect ratio, or has computed sizes"))
    blends = attribute(node, "mode", "nearest") != "nearest" and len(sizes_of(operand(node))) != 4
    need(len(axes) <= 2 or not blends, "it interpolates along three axes, which runtimes do not do in rank 4")

    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> ir.Value:
        by_slot = {layout.slot_of(axis): axis for axis in axes}
        parameters, attributes = resize_arguments(node, [by_slot.get(slot) for slot in range(4)], sizes_of(x))
        return b.Resize(x, *parameters, **attributes)

    return on_first_input(node, make, anchors=dict.fromkeys(axes, SPATIAL if len(axes) <= 2 else _ANYWHERE))


REDUCTIONS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")


@_describes(*REDUCTIONS)
def _reduction(node: ir.Node) -> Op:
    shape = sizes_of(operand(node))
    axes = [axis for axis in known(reduced_axes(node), "its axes are not constant") if shape[axis] > 1]
    op_type = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}.get(node.op_type, node.op_type)
    return on_first_input(
        node,
        lambda b, x, layout: b.reduced(op_type, x, sorted(set(map(layout.slot_of, axes)))) if axes else x,
        result=tuple(1 if axis in axes else size for axis, size in enumerate(shape)),
        axes=axes,
        together=True,
    )


@_describes("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LRN")
def _windowed(node: ir.Node) -> Op:
    rank = len(sizes_of(operand(node)))
    need(all(value is None or is_weight(value) for value in node.inputs[1:]), "its weights are not constant")
    need(not any(map(is_used, node.outputs[1:])), "its indices are used")
    need(rank == 4 or (rank == 3 and not is_op(node, "LRN")), "the DLA supports windows of two dimensions only")
    dilated_pool = is_op(node, "MaxPool", "AveragePool") and max(attribute(node, "dilations", [1])) > 1
    need(not (dilated_pool and "SAME" in attribute(node, "auto_pad", "")), "runtimes disagree on its auto_pad")

    def make(b: LoweringBuilder, x: ir.Value, layout: Layout) -> ir.Value:
        def pair(own: int, other: int) -> list[int]:
            return [own, other] if layout.slot_of(2) == HEIGHT else [other, own]

        attributes: dict[str, Any] = dict(node.attributes)
        for name in attributes.keys() & _WINDOW_ATTRIBUTES:
            attributes[name] = [size for own in attribute(node, name) for size in pair(own, int("pad" not in name))]
        parameters = list(node.inputs[1:])
        if parameters:
            slots = ((0,), (1,), *((2,) if layout.slot_of(2) == slot else () for slot in SPATIAL))
            parameters[0] = to_physical(b, operand(node, 1), sizes_of(parameters[0]), Layout(slots))
        return b.node(node.op_type, x, *parameters, **attributes)

    anchors = {0: (0,), 1: (CHANNELS,), 2: SPATIAL} if rank == 3 else {axis: (axis,) for (axis,) in NCHW.slots}
    return on_first_input(node, make, result=sizes_of(node.outputs[0]), anchors=anchors)


@_describes("Gemm", "MatMul")
def _dense(node: ir.Node) -> Op:
    """Describes x @ W or W @ x as a 1x1 Conv. The axis of x that is summed over goes to the channels."""
    left = is_constant(node.inputs[0]) and is_op(node, "MatMul")
    x, weight = operand(node, int(left)), operand(node, int(not left))
    need(is_constant(weight) or _is_a_quantized_matrix(node), "its weights are not constant")
    need_unfrozen([weight])
    need(not attribute(node, "transA"), "its input is transposed")
    need(set(sizes_of(weight)[:-2]) <= {1}, "it has a matrix of weights for each sample")
    shape, by_rows = sizes_of(x), left or attribute(node, "transB", 0)
    axis = len(shape) - 1 - (left and len(shape) > 1)
    filters = int(np.prod(sizes_of(weight))) // shape[axis]
    alpha, bias = attribute(node, "alpha", 1.0), _bias(node, filters)

    def by_filter(array: Array) -> Array:
        array = array.reshape(filters, -1) if by_rows else array.reshape(-1, filters).T
        return array if alpha == 1 else array.astype(np.float64) * alpha

    def emit(b: LoweringBuilder, layout: Layout) -> list[ir.Value]:
        if is_constant(weight):
            kernel = b.derived(weight, by_filter, (filters, shape[axis], 1, 1), ".conv")
        else:
            kernel = to_physical(b, weight, sizes_of(weight), Layout(((int(not by_rows),), (int(by_rows),), (), ())))
        offset = input_at(node, 2)
        if bias is not None and offset is not None:
            offset = b.numbers(bias, x, f"{offset.name}.conv", [offset])
        return [b.Conv(to_physical(b, x, shape, layout), kernel, offset, kernel_shape=[1, 1])]

    result = (*shape[:axis], filters, *shape[axis + 1 :])
    return Op(node, {int(left): shape}, [result], emit, anchors={axis: [CHANNELS]})


def _is_a_quantized_matrix(node: ir.Node) -> bool:
    weight = operand(node, 1)
    return is_weight(weight) and len(sizes_of(weight)) == 2 and attribute(node, "alpha", 1) == 1


def _bias(gemm: ir.Node, filters: int) -> Array | None:
    """Returns a Gemm's bias as a Conv's, or None if it has none or it needs no change."""
    value, beta = input_at(gemm, 2), attribute(gemm, "beta", 1.0)
    if value is None:
        return None
    if is_weight(value) and sizes_of(value) == (filters,) and beta == 1:
        return None
    bias = known(array_of(value), "its bias is not constant")
    need(bias.ndim < 2 or len(bias) == 1, "its bias differs from row to row")
    return np.broadcast_to(bias.astype(np.float64).ravel() * beta, filters)
