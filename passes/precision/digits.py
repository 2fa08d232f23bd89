"""Finds the nodes that need more precision than FP16 has, although nothing in them overflows.

FP16 keeps about three significant digits. That is too few where the absolute error matters: for a position in a large
image, for a large angle, and for an integer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from surgery.graph.bounds import Prover
from surgery.graph.choices import is_choice
from surgery.graph.constants import FLOATS, is_constant, is_weight, live_inputs, tensor_of
from surgery.graph.nodes import PRODUCTS, RECURRENT, attribute, input_at, is_op, label, operand
from surgery.graph.origins import APPROXIMATES
from surgery.graph.shapes import static_shape
from surgery.passes.precision.flow import Flow
from surgery.passes.precision.hazards import WHOLE_NUMBERS
from surgery.runtime.ranges import Ranges

_LARGE_ANGLE = 32  # radians; from here on, FP16 rounds an angle by more than 0.01
_LARGE_IMAGE = 256  # pixels on a side; past it, FP16 rounds a sampling position by more than 1/30 of a pixel
_SMALL_MATRIX = 256  # elements, as in a camera's matrix or a table of frequencies
_PERIODIC = ("Sin", "Cos", "Tan")
_COORDINATES = {"GridSample": 1, "RoiAlign": 1, "MaxRoiPool": 1, "DeformConv": 2}  # by op, the input that has them
_ROUNDING = ("Floor", "Ceil", "Round", "Mod")


def is_convolution(node: ir.Node) -> bool:
    return is_op(node, "Conv", "ConvTranspose", "DeformConv")


def is_layer(node: ir.Node) -> bool:
    """Returns whether the node applies learnt weights, and so gains much from half precision."""
    sizes = (tensor.size for value in node.inputs if (tensor := tensor_of(value)) is not None)
    is_product = is_op(node, *PRODUCTS, "Einsum") and max(sizes, default=0) > _SMALL_MATRIX
    return is_product or is_convolution(node) or is_op(node, *RECURRENT)


def computation_of(values: Iterable[ir.Value | None], seen: set[ir.Node]) -> list[ir.Node]:
    """Returns the nodes between the preceding layers and these floats. Skips the nodes in `seen`, and adds to it."""
    found, pending = [], list(values)
    while pending:
        value = pending.pop()
        node = None if value is None or value.dtype not in FLOATS or is_weight(value) else value.producer()
        if node is not None and node not in seen and not is_layer(node):
            seen.add(node)
            found.append(node)
            pending += node.inputs
    return found


def sensitive_input(node: ir.Node) -> tuple[list[ir.Value], str] | None:
    """Returns the inputs whose absolute error reaches this node's result, and a description of their role."""
    name = f"{node.op_type} node '{label(node)}'"
    if is_op(node, *_COORDINATES) and (value := input_at(node, _COORDINATES[node.op_type])) is not None:
        return [value], f"the sampling coordinates of {name}"
    if is_op(node, *_PERIODIC):
        return [operand(node)], f"the angle of {name}"
    to_integer = is_op(node, "Cast") and attribute(node, "to") not in FLOATS and operand(node).dtype in FLOATS
    if to_integer or is_op(node, *_ROUNDING):
        return [operand(node)], f"what {name} rounds to whole numbers"
    if is_op(node, "Softmax", "LogSoftmax", "Exp"):
        return [operand(node)], f"the exponents of {name}"
    return (live_inputs(node), f"what {name} chooses by") if is_choice(node) else None


def precision_hazards(graph: ir.Graph, ranges: Ranges, *, trusted: bool) -> dict[ir.Node, str]:
    """Returns the nodes known to need FP32 precision, each with the reason. Ranges from real data are `trusted`."""
    kept, sizes = dict[ir.Node, str](), from_dynamic_sizes(graph)
    seen, flow, prover = set[ir.Node](), Flow(), Prover()
    for node in graph:
        if is_op(node, "Cast") and node.outputs[0].dtype in FLOATS and not is_constant(source := operand(node)):
            unbounded = source.dtype is not None and source.dtype.is_integer() and (not trusted or source in sizes)
            if unbounded and prover.of(source).size > WHOLE_NUMBERS:
                why = f"'{source.name}' may hold integers past {WHOLE_NUMBERS}, some of which FP16 skips"
                carriers = (each for each in flow.downstream(node, through_sums=False) if not is_layer(each))
                kept = dict.fromkeys((node, *carriers), why) | kept
        elif _is_large(node, ranges, sizes) and (sensitive := sensitive_input(node)) is not None:
            why = f"FP16 has too few digits for {sensitive[1]}"
            for each in (node, *computation_of(sensitive[0], seen)):
                kept.setdefault(each, why)
    return kept


def _is_large(node: ir.Node, ranges: Ranges, sizes: set[ir.Value]) -> bool:
    if is_op(node, *_PERIODIC) and APPROXIMATES.get(node) is None:
        return operand(node) in sizes or ranges.largest.get(operand(node).name or "", math.inf) > _LARGE_ANGLE
    if is_op(node, "GridSample"):
        dims = (operand(node).shape or [None] * 4)[2:]
        return any(not isinstance(dim, int) or dim > _LARGE_IMAGE for dim in dims)
    return False


def from_dynamic_sizes(graph: ir.Graph) -> set[ir.Value]:
    """Returns the tensors computed from a dynamic size with no layer in between, such as positions in a sequence."""
    found: set[ir.Value] = set()
    for node in graph:
        if is_op(node, "Shape", "Size"):
            found.update(node.outputs if static_shape(operand(node)) is None else ())
        elif found and not found.isdisjoint(_numbers_read(node)) and not is_layer(node):
            found.update(node.outputs)
    return found


def _numbers_read(node: ir.Node) -> Iterator[ir.Value | None]:
    """Yields the node's inputs, except those that only give a shape or an index."""
    shaped = is_op(node, "Reshape", "Expand", "Tile", "Slice", "Gather", "Resize", "Pad", "Split", "TopK")
    yield from () if is_op(node, "ConstantOfShape") else node.inputs[:1] if shaped else node.inputs
