"""Computes the outputs of one node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir

from surgery.graph.constants import HALVES, Array, as_tensor, constant_value, dims, live_inputs, tensor_of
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
        results = _computed(node, opsets)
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


def _computed(node: ir.Node, opsets: Mapping[str, int]) -> list[ir.TensorProtocol | None]:
    with open_node(node, opsets) as run:
        results = run({})
    try:
        return [as_tensor(results[value], value.dtype) if value.name else None for value in node.outputs]
    except (TypeError, ValueError) as problem:
        raise RunError(str(problem)) from None


@contextlib.contextmanager
def open_node(
    node: ir.Node, opsets: Mapping[str, int], constants: Mapping[int, ir.TensorProtocol] | None = None
) -> Iterator[Callable[[Mapping[ir.Value, Array]], dict[ir.Value, Array]]]:
    """Yields a function from the node's computed inputs to its outputs. Half-precision tensors are FP32 on both sides.

    `constants` replace or add inputs, by index.
    """
    fed = {value: ir.Value(name=f"fed{i}", type=value.type) for i, value in enumerate(live_inputs(node))}
    tensors = {i: tensor for i, value in enumerate(node.inputs) if (tensor := tensor_of(value)) is not None}
    held = {i: constant_value(f"in{i}", tensor) for i, tensor in {**tensors, **(constants or {})}.items()}
    given = [*node.inputs, *[None] * (max(held, default=0) + 1 - len(node.inputs))] if held else node.inputs
    inputs = [held.get(i) or (None if value is None else fed[value]) for i, value in enumerate(given)]
    outputs = [ir.Value(name=f"out{i}" if value.name else "", type=value.type) for i, value in enumerate(node.outputs)]
    nodes = [ir.node(node.op_type, inputs, node.attributes, outputs=outputs)]
    names = Names()
    widenings = {
        value: cast(value, ir.DataType.FLOAT, names) for value in outputs if value.name and value.dtype in HALVES
    }
    read = [widenings[value].outputs[0] if value in widenings else value for value in outputs if value.name]
    graph = ir.Graph(
        list(fed.values()), read, nodes=[*nodes, *widenings.values()], initializers=list(held.values()),
        opset_imports={"": opsets[""]}, name="node",
    )  # fmt: skip
    keys, results = {value: own.name or "" for value, own in fed.items()}, [v for v in node.outputs if v.name]
    model = ir.Model(graph, ir_version=10)
    force_rounding(model, names)
    with open_session(Snapshot.of(model), tiny=True) as session:
        yield lambda feeds: dict(
            zip(results, session.run({keys[v]: x for v, x in feeds.items()}).values(), strict=True)
        )
