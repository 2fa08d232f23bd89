"""Merging nodes that compute the same thing from the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import onnx_ir as ir

from surgery.graph.annotations import propagate_constraints
from surgery.graph.constants import dims, is_constant, tensor_of
from surgery.graph.nodes import QUANTIZERS, graphs, is_pure, remove_if_dead, uses_of
from surgery.graph.provenance import is_frozen
from surgery.graph.scales import propagate_scale

_BY_VALUE = 8  # elements; a larger constant is a weight, which stays itself even if another equals it today


def merge_duplicates(model: ir.Model, among: Callable[[ir.Node], bool] = lambda _: True) -> int:
    merged = 0
    for graph in list(graphs(model.graph)):
        first: dict[Hashable, ir.Node] = {}
        alone: set[ir.Node] = set()
        for node in list(graph):
            # Where each Q/DQ pair stands tells TensorRT what to fuse, so equal ones are not the same.
            if not among(node) or not is_pure(node, model.opset_imports) or node.op_type in QUANTIZERS:
                continue
            if any(map(_has_one_reader, node.inputs)):
                alone.add(node)
                continue
            twin = first.setdefault(_signature(node), node)
            if twin is not node and not any(value.is_graph_output() for value in node.outputs):
                for old, new in zip(node.outputs, twin.outputs, strict=True):
                    propagate_scale(old, new)
                propagate_constraints([node], [twin])
                for reader in alone.intersection(twin.successors()):  # it is about to get company
                    first.setdefault(_signature(reader), reader)
                    alone.remove(reader)
                ir.convenience.replace_all_uses_with(node.outputs, twin.outputs)
                remove_if_dead(node)
                merged += 1
    return merged


def _has_one_reader(value: ir.Value | None) -> bool:
    """That reader has no twin so far, which spares most nodes their signature."""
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
