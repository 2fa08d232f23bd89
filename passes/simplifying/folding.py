"""Constant folding: computes at conversion time whatever does not depend on the values of the inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, array_of, as_tensor, derive, ints_of, is_constant, read, tensor_of
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import QUANTIZERS, VIEWS, attribute, input_at, is_op, is_pure, operand, sole_consumer, values
from surgery.graph.provenance import provenance_of
from surgery.graph.rewrite import Builder, MatchFailure, Rule, need, need_unfrozen, rule
from surgery.graph.shapes import static_shape
from surgery.graph.weights import is_made_up
from surgery.runtime.evaluate import evaluate
from surgery.runtime.session import RunError

_FREE = 256  # bytes; a result this small costs less than the node that made it
_SHARE_OF_WEIGHTS = 0.05
_SUFFIXES = {"Transpose": ".transposed", "Slice": ".part", "Split": ".part"}


def rules(model: ir.Model, max_growth: int) -> list[Rule]:
    """Returns the folding rules, which share one allowance for how much the model may grow."""
    constants = (tensor_of(value) for value in values(model.graph))
    allowance = max_growth + _SHARE_OF_WEIGHTS * sum(_bytes(tensor) for tensor in constants)

    @rule()
    def folded_a_constant(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
        """op(constants) -> constant. Q/DQ stays, because it carries the quantization."""
        nonlocal allowance
        inputs = {value for value in node.inputs if value is not None}
        if not inputs or not all(map(is_constant, inputs)) or not is_pure(node, b.opsets):
            return None
        named = (value for value in (*inputs, *node.outputs) if value.name)
        numeric = all(isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING for value in named)
        if not numeric or is_op(node, "Identity", "DynamicQuantizeLinear", *QUANTIZERS):
            return None
        need_unfrozen(node.inputs)
        freed = sum(_bytes(tensor_of(each)) for each in inputs if sole_consumer(each) and not each.is_graph_output())

        def growth(size: float) -> float:
            added = 0 if size <= _FREE else size - freed
            need(added <= allowance, f"folding it would add {added / 1024:,.0f} KiB to the model")
            return added

        growth(sum(_expected_bytes(value) for value in node.outputs if value.name))
        results = _compute(node, b)
        allowance -= growth(sum(map(_bytes, results)))
        parents = [value for value in node.inputs if value is not None and value.dtype in FLOATS] or node.inputs
        name = _folded_name(node, parents)
        return [None if tensor is None else b.constant(tensor, name, of=parents) for tensor in results]

    return [hoisted_a_constant, gave_a_range_scalars, folded_a_shape, folded_part_of_a_shape, folded_a_constant]


def _folded_name(node: ir.Node, parents: Sequence[ir.Value | None]) -> str | None:
    """Returns a name based on the weight that the result comes from, or None if the result's own name is meaningful."""
    by_dynamo = any(key.startswith("pkg.torch") for key in node.metadata_props)  # which names a result after its op
    if not (by_dynamo or is_made_up(node.outputs[0].name or "")):
        return None
    for value in parents:
        if value is not None and value.dtype in FLOATS and (provenance := provenance_of(value)) and provenance.sources:
            if not is_made_up(name := value.name or ""):
                suffix = _SUFFIXES.get(node.op_type, ".reshaped" if node.op_type in VIEWS else ".folded")
                return name if name.endswith(suffix) else name + suffix
    return None


def _bytes(tensor: ir.TensorProtocol | None) -> int:
    return 0 if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _expected_bytes(value: ir.Value) -> float:
    shape = static_shape(value)
    return 0 if shape is None or value.dtype is None else math.prod(shape) * value.dtype.itemsize


def _compute(node: ir.Node, b: Builder) -> Sequence[ir.TensorProtocol | None]:
    """Computes the node's results. Reshapes, Transpose and Concat need no runtime; the first two read no weights."""
    source, shape = tensor_of(node.inputs[0]), static_shape(node.outputs[0])
    if source is not None and shape is not None:
        if node.op_type in VIEWS:
            need(math.prod(shape) == source.size, "its new shape does not fit its input")
            return [derive(source, shape=shape)]
        if node.op_type == "Transpose":
            order = attribute(node, "perm")
            return [derive(source, lambda array: array.transpose(order), shape=shape)]
        if node.op_type == "Concat":
            arrays = [read(tensor) for value in node.inputs if (tensor := tensor_of(value)) is not None]
            return [as_tensor(np.concatenate(arrays, attribute(node, "axis")), source.dtype)]
    try:
        return evaluate(node, b.opsets)
    except RunError:
        raise MatchFailure("ONNX Runtime cannot compute it") from None


@rule("Constant")
def hoisted_a_constant(b: Builder, node: ir.Node) -> ir.Value | None:
    """A Constant node -> an initializer."""
    tensor = tensor_of(node.outputs[0])
    return None if tensor is None else b.constant(tensor)


@rule("Range")
def gave_a_range_scalars(b: Builder, node: ir.Node) -> ir.Value | None:
    """Range([a], [b], [c]) -> Range(a, b, c). Runtimes take the first only while they cannot see its shapes."""
    if not any(static_shape(value) == (1,) for value in node.inputs):
        return None
    return b.Range(*(b.Reshape(value, np.zeros(0, np.int64)) for value in node.inputs))


def _dimensions(shape_node: ir.Node) -> list[int | None] | None:
    """Returns the result of a Shape node, with None for each size that is not static."""
    shape = operand(shape_node).shape
    if shape is None:
        return None
    sizes = [dim if isinstance(dim, int) else None for dim in shape]
    return sizes[attribute(shape_node, "start", 0) : attribute(shape_node, "end")]


@rule("Shape", "Size")
def folded_a_shape(b: Builder, node: ir.Node) -> ir.Value | None:
    """Shape(x), Size(x) -> constant, if the sizes are static."""
    sizes = _dimensions(node)
    if sizes is None or None in sizes:
        return None
    array = np.array(sizes, np.int64)
    return b.constant(array.prod() if node.op_type == "Size" else array)


@rule("Gather", "Slice")
def folded_part_of_a_shape(b: Builder, node: ir.Node) -> ir.Value | None:
    """Shape(x)[i] -> constant, if those sizes are static although others are not."""
    source = operand(node).producer()
    sizes = _dimensions(source) if source is not None and is_op(source, "Shape") else None
    if sizes is None or not has_constant_parameters(node):
        return None
    array = np.array([-1 if size is None else size for size in sizes], np.int64)
    if is_op(node, "Gather"):
        indices = array_of(node.inputs[1])
        if indices is None or ((indices < -len(array)) | (indices >= len(array))).any():
            return None
        picked = np.asarray(array[indices])
    else:
        starts, ends = ints_of(input_at(node, 1)), ints_of(input_at(node, 2))
        if not starts or not ends or ints_of(input_at(node, 4)) not in (None, [1]):
            return None
        picked = array[starts[0] : ends[0]]
    return None if (picked < 0).any() else b.constant(picked)
