"""Computes the outputs of one node whose inputs are constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import onnx_ir as ir

from surgery.graph.constants import HALVES, as_tensor, constant_value, dims, tensor_of
from surgery.graph.names import Names
from surgery.graph.nodes import attributes_key
from surgery.graph.snapshot import Snapshot
from surgery.runtime.rounding import cast, force_rounding
from surgery.runtime.session import RunError, open_session

_SMALL, _CACHE_SIZE = 64, 2**12
_CACHE: dict[Hashable, list[ir.TensorProtocol | None]] = {}


def evaluate(node: ir.Node, opsets: Mapping[str, int]) -> list[ir.TensorProtocol | None]:
    """Returns the node's outputs, computed by the runtime that verification uses. Raises `RunError` if that fails."""
    tensors = [tensor_of(value) for value in node.inputs]
    if (key := _cache_key(node, tensors, opsets)) not in _CACHE:
        results = _computed(node, tensors, opsets)
        if key is None or not all(map(_is_small, results)) or len(_CACHE) >= _CACHE_SIZE:
            return results
        _CACHE[key] = results
    return [None if each is None else as_tensor(each.numpy().copy(), each.dtype) for each in _CACHE[key]]


def _is_small(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is None or (tensor.dtype != ir.DataType.STRING and tensor.size <= _SMALL)


def _cache_key(node: ir.Node, tensors: Sequence[ir.TensorProtocol | None], opsets: Mapping[str, int]) -> Hashable:
    """Returns all that the result depends on, or None if that is large. Networks repeat the same shape arithmetic."""
    if (attributes := attributes_key(node)) is None or not all(map(_is_small, tensors)):
        return None
    inputs = tuple(None if each is None else (each.dtype, dims(each), each.tobytes()) for each in tensors)
    return node.op_type, opsets[""], attributes, inputs, tuple((bool(v.name), v.dtype) for v in node.outputs)


def _computed(
    node: ir.Node, tensors: Sequence[ir.TensorProtocol | None], opsets: Mapping[str, int]
) -> list[ir.TensorProtocol | None]:
    inputs = [None if tensor is None else constant_value(f"in{i}", tensor) for i, tensor in enumerate(tensors)]
    outputs = [ir.Value(name=f"out{i}" if value.name else "", type=value.type) for i, value in enumerate(node.outputs)]
    nodes = [ir.node(node.op_type, inputs, node.attributes, outputs=outputs)]
    names = Names()
    widenings = {
        value: cast(value, ir.DataType.FLOAT, names) for value in outputs if value.name and value.dtype in HALVES
    }
    read = [widenings[value].outputs[0] if value in widenings else value for value in outputs if value.name]
    graph = ir.Graph(
        [], read, nodes=[*nodes, *widenings.values()], initializers=[value for value in inputs if value is not None],
        opset_imports={"": opsets[""]}, name="constant",
    )  # fmt: skip
    model = ir.Model(graph, ir_version=10)
    force_rounding(model, names)
    with open_session(Snapshot.of(model), tiny=True) as session:
        results = iter(session.run({}).values())
    try:
        return [as_tensor(next(results), value.dtype) if value.name else None for value in node.outputs]
    except (TypeError, ValueError) as problem:
        raise RunError(str(problem)) from None
