"""Counts the work that a layer gives to each unit of a device. The counts do not depend on any rate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import onnx_ir as ir

from surgery.dla.fusion import COPIES, FUSED_ACTIVATIONS
from surgery.dla.macs import macs_of
from surgery.graph.constants import is_constant, scalar_of
from surgery.graph.indexing import slice_ranges
from surgery.graph.nodes import PRODUCTS, RECURRENT, VIEWS, attribute, input_at, is_op, operand, subgraphs
from surgery.graph.shapes import static_shape
from surgery.inference.packing import padded

Precision = Literal["fp32", "fp16", "int8"]
BYTES: dict[Precision, int] = {"fp32": 4, "fp16": 2, "int8": 1}
_ATOM = 32  # bytes: the DLA reads and writes the channels of one position in groups of this size
# In one cycle the MAC array takes this many input channels, and as many filters as fill an atom. It keeps its weights
# for at least _STRIPE positions. NVIDIA gives these sizes only for the open NVDLA. For FP16, others fit Orin better.
_CHANNELS_PER_CYCLE = {"int8": 64, "fp16": 16, "grouped fp16": 32}
_STRIPE = 16
_PIXEL = 4  # the channels of an image, whose neighbouring pixels an INT8 convolution takes as further channels
_ENDLESS = 2**31 - 1  # the least trip count with which an exporter says that a loop ends by its condition
_SHUFFLES = frozenset({"Softmax", "Transpose", "LRN"})
_REDUCING = frozenset({"MaxPool", "AveragePool", "GlobalMaxPool", "ReduceMax"})
_STREAMING = PRODUCTS | COPIES | FUSED_ACTIVATIONS | {"Add", "Sub", "Mul", "Max", "Min", "Abs", "Neg", "Cast", "Pad"}
_PICKING = ("Slice", "Gather", "GatherElements", "GatherND")  # they read no more than they write


class Work(NamedTuple):
    macs: int = 0  # on the DLA, with those that idle on padding
    elements: int = 0  # that pass through the DLA's elementwise and pooling units, or the CPU's one by one
    shuffled: int = 0  # the elements of a Softmax or Transpose on the DLA
    bytes: int = 0  # read from memory and written to it
    launches: int = 1  # the DLA operations or GPU kernels that are started
    steps: int = 0  # of a recurrent layer on the GPU, each of which waits for the one before


def elements(value: ir.Value | None) -> int:
    """Returns the number of elements of a tensor. A size that is not known counts as 1."""
    if (shape := static_shape(value)) is not None:
        return math.prod(shape)
    return math.prod(size for size in (value and value.shape) or () if isinstance(size, int))


def padded_elements(shape: Sequence[int], precision: Precision) -> int:
    """Returns the number of elements that the DLA stores for a tensor, whose channels it pads to whole atoms."""
    if len(shape) != 4 or not shape[1]:
        return math.prod(shape)
    return shape[0] * padded(shape[1], _ATOM // BYTES[precision]) * shape[2] * shape[3]


def dla_work(layer: Sequence[ir.Node], precision: Precision) -> Work:
    node, op = layer[0], layer[0].op_type
    if op in ("Constant", "Cast"):  # a cast only adapts an input or output, and is part of its reformatting
        return Work(launches=0)
    inputs, weights = _operands(layer)
    read = sum(padded_elements(static_shape(value) or (), precision) for value in inputs)
    if op == "Concat":  # it copies a tensor as often as it is listed
        read = sum(padded_elements(static_shape(value) or (), precision) for value in node.inputs)
    written = sum(padded_elements(static_shape(value) or (), precision) for value in layer[-1].outputs)
    moved = ((written if op == "Slice" else read) + written + weights) * BYTES[precision]
    if op in COPIES:
        before, after = (static_shape(value) or () for value in (operand(node), node.outputs[0]))
        if op in VIEWS and before[:2] == after[:2]:  # every element stays where it is
            return Work(launches=0)
        return Work(bytes=moved, launches=1 if op in VIEWS else _unaligned_pieces(node, precision))
    if op in _SHUFFLES:
        return Work(shuffled=padded_elements(static_shape(node.outputs[0]) or (), "fp16"), bytes=moved)
    macs = _padded_macs(node, precision) if op in PRODUCTS else macs_of(node).least
    return Work(macs, max(read, written) if op in _REDUCING else written, bytes=moved)


def _unaligned_pieces(node: ir.Node, precision: Precision) -> int:
    """A piece of a Concat, Split or Slice is only an address, unless its channels start in the middle of an atom."""
    if is_op(node, "Slice"):
        ranges = slice_ranges(node) if len(static_shape(operand(node)) or ()) == 4 else None
        starts = [ranges[1].start] if ranges and 1 in ranges else []
    else:
        shapes = [static_shape(each) or () for each in (node.inputs if is_op(node, "Concat") else node.outputs)]
        along_channels = attribute(node, "axis", 0) % 4 == 1 and all(len(shape) == 4 for shape in shapes)
        starts = list(accumulate(shape[1] for shape in shapes[:-1])) if along_channels else []
    return sum(start % (_ATOM // BYTES[precision]) != 0 for start in starts)


def _padded_macs(node: ir.Node, precision: Precision) -> int:
    """The MAC array takes a fixed number of input channels and filters in each cycle, whether or not they are there."""
    macs, source, result = macs_of(node).least, static_shape(operand(node)), static_shape(node.outputs[0])
    if not (macs and source and result) or min(len(source), len(result)) < 2:
        return macs
    axis, groups = (1, attribute(node, "group", 1)) if is_op(node, "Conv", "ConvTranspose") else (-1, 1)
    depth, filters = source[axis] // groups, result[axis]
    positions = math.prod((source if is_op(node, "ConvTranspose") else result)[2:]) if axis == 1 else 1
    per_cycle = _CHANNELS_PER_CYCLE["int8" if precision == "int8" else "grouped fp16" if groups > 1 else "fp16"]
    taken = padded(depth, per_cycle)
    if precision == "int8" and is_op(node, "Conv") and groups == 1 and depth <= _PIXEL:
        width = (static_shape(operand(node, 1)) or (1,))[-1]
        depth, taken = depth * width, padded(_PIXEL * width, per_cycle)
    whole = taken * padded(filters, _ATOM // BYTES[precision]) * padded(positions, _STRIPE)
    return macs * whole // (depth * filters * positions)


def gpu_work(layer: Sequence[ir.Node], precision: Precision) -> Work:
    node = layer[0]
    if is_op(node, *VIEWS):
        return Work(launches=0)
    inputs, weights = _operands(layer)
    written = sum(map(elements, layer[-1].outputs))
    read = written if is_op(node, "Slice", "Gather") else sum(map(elements, inputs)) + weights
    launches = 1 + _iterations(node) * max(map(len, subgraphs(node)), default=0)
    steps = (static_shape(operand(node)) or (0,))[0] if is_op(node, *RECURRENT) else 0
    return Work(macs_of(node).least, bytes=(read + written) * BYTES[precision], launches=launches, steps=steps)


def cpu_work(node: ir.Node) -> Work:
    """ONNX Runtime computes in FP32. Beyond simple arithmetic and copies, it is bound by the number of elements."""
    if is_op(node, *VIEWS):
        return Work(launches=0)
    work = gpu_work([node], "fp32")
    tensors = node.outputs if is_op(node, *_PICKING) else (*_operands([node])[0], *node.outputs)
    one_by_one = 0 if node.op_type in _STREAMING else max(map(elements, tensors))
    return work._replace(elements=one_by_one, launches=work.launches + work.steps, steps=0)


def _iterations(node: ir.Node) -> int:
    """Returns how often a node runs its body, where that is plain to see, and else 1."""
    if is_op(node, "Scan"):
        shape = static_shape(node.inputs[-1])
        return shape[attribute(node, "scan_input_axes", [0])[-1]] if shape else 1
    trips = scalar_of(input_at(node, 0)) if is_op(node, "Loop") else None
    return int(trips) if trips is not None and 0 <= trips < _ENDLESS else 1


def reformat_work(value: ir.Value) -> Work:
    """The GPU converts a tensor to or from the DLA's own format. The measurements show no effect of its type."""
    return Work(bytes=elements(value) * BYTES["fp16"])


def _operands(layer: Sequence[ir.Node]) -> tuple[list[ir.Value], int]:
    """Returns the computed tensors that a layer reads from memory, and the number of elements of its constants."""
    inputs, weights, inside = dict[ir.Value, None](), 0, set(layer)
    for node in layer:
        for value in node.inputs:
            if value is None or (producer := value.producer()) in inside:
                continue
            if (producer is None or producer.op_type == "Constant") and is_constant(value):
                weights += elements(value)
            else:
                inputs[value] = None
    return list(inputs), weights
