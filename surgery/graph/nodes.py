"""Walks, classifies and removes nodes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_COMMON = VIEWS | PRODUCTS | {"Add", "Mul", "Relu", "Sigmoid", "Clip", "Concat", "Transpose", "Cast", "Constant"}
_GRAPHS = frozenset({ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS})
_PLAIN = frozenset(ir.AttributeType[kind] for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS"))
_RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard ops, and not an op of the same name from another domain."""
    return node is not None and node.op_type in op_types and node.domain == ""


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """Returns an optional input, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Returns an input that the op requires."""
    value = input_at(node, index)
    assert value is not None, f"{label(node)} lacks input {index}"
    return value


def connected(node: ir.Node) -> list[ir.Value]:
    """Returns a node's inputs and outputs, without those that are left out."""
    return [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Returns an attribute's value. A list is returned as a copy."""
    if (attr := node.attributes.data.get(name)) is None:
        return default
    value = attr.value
    return list(value) if isinstance(value, (list, tuple)) else value


def attributes_key(node: ir.Node) -> Hashable:
    """Returns a key that is equal for nodes with equal attributes, or None if one is not numbers or text."""
    key: list[Hashable] = []
    for attr in node.attributes.data.values():
        if attr.type not in _PLAIN or attr.is_ref():
            return None
        key.append((attr.name, attr.type, repr(attr.value)))  # as text, 0.0 is not -0.0
    return tuple(key)


def make_node(op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], **more: Any) -> ir.Node:
    """Does what `onnx_ir.node` does, which takes ten times as long to recognize a list of integers."""
    known = {
        name: ir.AttrInt64s(name, value)
        for name, value in attributes.items()
        if type(value) in (list, tuple) and value and all(type(item) is int for item in value)
    }
    return ir.node(op_type, inputs, {**attributes, **known}, **more)


def label(node: ir.Node) -> str:
    """Returns what to call a node in a message, even if it has no name."""
    return node.name or f"{node.op_type}({node.outputs[0].name if node.outputs else ''})"


def uses_of(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    """Returns `value.uses()` without copying it, as there may be thousands. Do not edit the graph while iterating."""
    uses: Collection[tuple[ir.Node, int]] | None = getattr(value, "_uses", None)
    return value.uses() if uses is None else uses


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """Returns the node that consumes the value, once or more, if no other node in a graph does."""
    consumers = (node for node, _ in uses_of(value) if node.graph is not None)
    first = next(consumers, None)
    return first if all(other is first for other in consumers) else None


def is_used(value: ir.Value) -> bool:
    return bool(uses_of(value)) or value.is_graph_output()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    if node.op_type in _COMMON and not node.domain:  # every walk asks this of every node
        return found
    for attr in node.attributes.data.values():
        if attr.type in _GRAPHS and not attr.is_ref():
            found += [attr.value] if attr.type == ir.AttributeType.GRAPH else attr.value
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields every node in execution order. The nodes of a subgraph come before the node that contains it."""
    for node in graph:
        for inner in subgraphs(node):
            yield from walk(inner)
        yield node


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yields a graph and all the graphs nested in it, outermost first."""
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from graphs(inner)


def values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields, once each, the values that a graph or its subgraphs define."""
    for scope in graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from (value for value in node.outputs if value.name)


def reads(node: ir.Node) -> list[ir.Value]:
    """Returns a node's inputs, and the values that its subgraphs read."""
    found = [value for value in node.inputs if value is not None]
    for inner in subgraphs(node):
        found += [value for held in walk(inner) for value in held.inputs if value is not None]
    return found


@functools.cache
def _schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """Returns ONNX's definition of the op, or None for a plugin op or a local function."""
    return _schema(node.op_type, opsets.get(node.domain, 1), node.domain)


def is_random(node: ir.Node) -> bool:
    if is_op(node, "Dropout") and (training := input_at(node, 2)) is not None:
        return training.const_value is None or bool(training.const_value.numpy().any())
    return node.domain == "" and node.op_type in _RANDOM


def is_pure(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether the outputs depend on the listed inputs and nothing else."""
    return node.domain == "" and schema_of(node, opsets) is not None and not is_random(node) and not subgraphs(node)


def dead_without(root: ir.Node, kept: Container[ir.Value | None] = ()) -> list[ir.Node]:
    """Returns `root` and the nodes that would be dead without it. The producer of a `kept` value is left out."""
    dying, pending = {root: None}, [root]
    while pending:
        for value in pending.pop().inputs:
            source = None if value is None else value.producer()
            if source is None or source in dying or any(v.is_graph_output() or v in kept for v in source.outputs):
                continue
            if all(consumer in dying for each in source.outputs for consumer, _ in uses_of(each)):
                dying[source] = None
                pending.append(source)
    return list(dying)


def remove_if_dead(start: ir.Node) -> list[ir.Node]:
    """Removes a node if it is unused, and then whatever only it was using. Returns the nodes removed."""
    removed: list[ir.Node] = []
    pending = [start]
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        inputs = reads(node)
        for consumer in (node, *(held for inner in subgraphs(node) for held in walk(inner))):
            for index in range(len(consumer.inputs)):
                consumer.replace_input_with(index, None)
        node.graph.remove(node)
        removed.append(node)
        for value in inputs:
            if (producer := value.producer()) is not None:
                pending.append(producer)
            else:
                drop_if_unused(value)
    return removed


def drop_if_unused(value: ir.Value) -> None:
    """Removes the value if it is an unused initializer."""
    if value.is_initializer() and not is_used(value) and not value.is_graph_input():
        assert value.graph is not None
        assert value.name is not None
        del value.graph.initializers[value.name]


def remove_dead(graph: ir.Graph) -> int:
    """Removes every node and initializer that no output depends on. Returns the number of nodes removed."""
    removed = sum(len(remove_if_dead(node)) for node in reversed(list(walk(graph))))
    for value in list(values(graph)):
        drop_if_unused(value)
    return removed
