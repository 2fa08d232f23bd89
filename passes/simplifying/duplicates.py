"""Merges nodes that compute the same thing from the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import onnx_ir as ir

from surgery.graph.annotations import propagate_constraints
from surgery.graph.constants import dims, is_constant, tensor_of
from surgery.graph.nodes import QUANTIZERS, graphs, is_pure, remove_if_dead, uses_of
from surgery.graph.provenance import is_frozen
from surgery.graph.scales import propagate_scale

_BY_VALUE = 8  # elements; a larger constant is a weight, and two weights stay distinct even if they are equal


def merge_duplicates(model: ir.Model, among: Callable[[ir.Node], bool] = lambda _: True) -> int:
    merged = 0
    for graph in list(graphs(model.graph)):
        first: dict[Hashable, ir.Node] = {}
        alone: set[ir.Node] = set()
        for node in list(graph):
            # The position of each Q/DQ pair tells TensorRT what to fuse, so equal pairs are not merged.
            if not among(node) or not is_pure(node, model.opset_imports) or node.op_type in QUANTIZERS:
                continue
            if any(map(_has_one_consumer, node.inputs)):
                alone.add(node)
                continue
            original = first.setdefault(_signature(node), node)
            if original is not node and not any(value.is_graph_output() for value in node.outputs):
                for old, new in zip(node.outputs, original.outputs, strict=True):
                    propagate_scale(old, new)
                propagate_constraints([node], [original])
                for consumer in alone.intersection(original.successors()):  # its input gains more consumers
                    first.setdefault(_signature(consumer), consumer)
                    alone.remove(consumer)
                ir.convenience.replace_all_uses_with(node.outputs, original.outputs)
                remove_if_dead(node)
                merged += 1
    return merged


def _has_one_consumer(value: ir.Value | None) -> bool:
    """Returns whether this activation has one consumer, which then has no duplicate yet and needs no signature."""
    return value is not None and len(uses_of(value)) == 1 and not is_constant(value)


def _signature(node: ir.Node) -> Hashable:
    if is_frozen(node.outputs[0]):
        return node
    attributes = tuple((name, _attribute(attr)) for name, attr in sorted(node.attributes.items()))
    return node.op_type, tuple(map(_input, node.inputs)), attributes, tuple(bool(value.name) for value in node.outputs)


def _input(value: ir.Value | None) -> Hashable:
    tensor = tensor_of(value)
    return value if tensor is None or tensor.size > _BY_VALUE or is_frozen(value) else _tensor(tensor)


def _attribute(attr: ir.Attr) -> Hashable:
    return _tensor(attr.value) if attr.type == ir.AttributeType.TENSOR else repr(attr.value)


def _tensor(tensor: ir.TensorProtocol) -> Hashable:
    return id(tensor) if tensor.dtype == ir.DataType.STRING else (tensor.dtype, dims(tensor), tensor.tobytes())
