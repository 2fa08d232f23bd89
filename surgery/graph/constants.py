"""Reads constants, and derives new constants without loading their sources."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from surgery.graph.blocks import Streamed, blocks_of, cut, view_of
from surgery.graph.nodes import QUANTIZERS, connected, is_op, reads

Array: TypeAlias = NDArray[Any]

HALVES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
FLOATS = HALVES | {ir.DataType.FLOAT, ir.DataType.DOUBLE}
_LAZY_FROM = 4096  # elements; anything smaller is cheaper to keep than to compute again
_LONGEST_CHAIN = 16  # the most lazy tensors in a row, each of which calls the one before it


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Returns a constant's tensor without reading its data, or None if the value is computed or is a graph input."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        return None if value.is_graph_input() else value.const_value
    if producer.op_type == "Constant" and producer.domain == "" and producer.attributes:
        attr, *others = producer.attributes.data.values()
        if attr.is_ref():
            return None
        if attr.name != "value" or attr.type != ir.AttributeType.TENSOR or others or value.const_value is not None:
            return ir.convenience.get_const_tensor(value)
        tensor: ir.TensorProtocol = attr.value  # what get_const_tensor returns, without its slow protocol check
        tensor.name = value.name
        return tensor
    return None


def is_constant(value: ir.Value | None) -> bool:
    return tensor_of(value) is not None


def is_weight(value: ir.Value | None) -> bool:
    """Whether the value is a constant, or a constant that has passed through Q/DQ nodes."""
    node = None if value is None else value.producer()
    if node is not None and is_op(node, *QUANTIZERS):
        return all(each is None or is_weight(each) for each in node.inputs)
    return is_constant(value)


def fed_values(graph: ir.Graph) -> set[ir.Value]:
    """Returns the graph's inputs, and every value that depends on their data and not only on their shapes."""
    fed = set(graph.inputs)
    for node in graph:
        if not is_op(node, "Shape", "Size") and not fed.isdisjoint(reads(node)):
            fed.update(node.outputs)
    return fed


def live_inputs(node: ir.Node) -> list[ir.Value]:
    """Returns the node's inputs that are not constants."""
    return [value for value in node.inputs if value is not None and not is_constant(value)]


def live_reads(node: ir.Node) -> list[ir.Value]:
    """Returns the non-constant values that the node or its subgraphs read."""
    return [value for value in reads(node) if not is_constant(value)]


def live_io(node: ir.Node) -> list[ir.Value]:
    """Returns the node's non-constant inputs and outputs."""
    return [value for value in connected(node) if not is_constant(value)]


def array_of(value: ir.Value | None) -> Array | None:
    """Returns a constant as an array. This loads the weight, so use `tensor_of` if you need only its shape or type."""
    tensor = tensor_of(value)
    return None if tensor is None else read(tensor)


def ints_of(value: ir.Value | None) -> list[int] | None:
    array = array_of(value)
    return None if array is None else [int(item) for item in array.ravel()]


def scalar_of(value: ir.Value | None) -> float | None:
    """Returns the value of a numeric constant that has one element, or None."""
    tensor = tensor_of(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(read(tensor).astype(np.float64).item())


def read(tensor: ir.TensorProtocol) -> Array:
    """Returns a tensor as a read-only array, because other nodes and earlier snapshots may share its data."""
    array = np.asarray(tensor.numpy()).view()
    array.flags.writeable = False
    return array


def read_only(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Returns an equal tensor whose data cannot be edited in place."""
    if type(tensor) is not ir.Tensor:  # any other kind gives out read-only or new arrays
        return tensor
    props = dict(tensor.metadata_props)
    return ir.Tensor(read(tensor), tensor.dtype, name=tensor.name, doc_string=tensor.doc_string, metadata_props=props)


def dims(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def digest(tensor: ir.TensorProtocol) -> str:
    """Returns the SHA-256 of a tensor's bytes."""
    content = repr(tensor.numpy().tolist()).encode() if tensor.dtype == ir.DataType.STRING else tensor.tobytes()
    return hashlib.sha256(content).hexdigest()


def same_numbers(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    """Whether two tensors have the same type, shape and bytes."""
    if first is second:
        return True
    return (first.dtype, dims(first)) == (second.dtype, dims(second)) and digest(first) == digest(second)


def as_tensor(array: Any, dtype: ir.DataType | None = None) -> ir.TensorProtocol:
    with np.errstate(over="ignore"):
        numbers = np.asarray(array, order="C", dtype=None if dtype is None else dtype.numpy())
    return ir.Tensor(numbers, dtype)


def _itself(array: Array) -> Array:
    return array


def derive(
    source: ir.TensorProtocol,
    how: Callable[[Array], Array] = _itself,
    *,
    shape: Sequence[int] | None = None,
    dtype: ir.DataType | None = None,
    elementwise: bool = False,
) -> ir.TensorProtocol:
    """Returns `how(source)`, reshaped and cast. A large result is computed each time it is read, and never kept.

    If `how` is `elementwise`, it may be called on one block of the source at a time.
    """
    new_shape = dims(source) if shape is None else tuple(shape)
    new_dtype = source.dtype if dtype is None else dtype

    def typed(array: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(array, new_dtype.numpy())

    def made() -> Array:
        return np.reshape(how(view_of(source)), new_shape)

    def blocks(any_order: bool) -> Iterator[Array]:
        if elementwise or how is _itself:
            return (typed(how(block)) for block in blocks_of(source, any_order=any_order))
        return map(typed, cut(made(), any_order=any_order))

    depth = source.depth + 1 if isinstance(source, Streamed) else 0
    if source.size < _LAZY_FROM or depth > _LONGEST_CHAIN:
        return as_tensor(made(), new_dtype)
    return Streamed(lambda: typed(made()), blocks, new_dtype, new_shape, depth=depth)


def constant_value(name: str, tensor: ir.TensorProtocol) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(dims(tensor)), const_value=tensor)
