"""Finds a graph's weights, in each of the ways that exporters store them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, constant_value, tensor_of
from surgery.graph.nodes import drop_if_unused, graphs, input_at, is_op, operand, remove_if_dead
from surgery.graph.provenance import copy_provenance

# The indices of the inputs that hold learned parameters, by op.
_PARAMETERS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("PRelu", "RMSNormalization"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "BatchNormalization": (1, 2, 3, 4),
    "MatMul": (0, 1),
}
_MADE_UP = re.compile(r"^(onnx::|/|val_\d+$|\d+$|_v_\d+$|const_fold)|_output_\d+$")
_PARAMETER_NAME = re.compile(r"(weight|bias|kernel|gamma|beta|running_mean|running_var)s?(:0)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Filters:
    """Says where a layer's weight tensor has its input channels, or its output channels."""

    shape: tuple[int, ...]
    axis: int
    groups: int = 1  # above 1 if `axis` holds only one group's channels, and axis 0 selects the group

    @property
    def count(self) -> int:
        return self.shape[self.axis] * self.groups

    def spread(self, per_channel: Array) -> Array:
        if self.groups == 1:
            return per_channel.reshape([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])
        rows = np.repeat(per_channel.reshape(self.groups, -1), self.shape[0] // self.groups, axis=0)
        return rows.reshape(*self.shape[:2], *[1] * (len(self.shape) - 2))


def weights(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields initializers, Constant nodes that are parameters, and Identity aliases of weights, in subgraphs too."""
    for scope in graphs(graph):
        yield from (value for value in scope.initializers.values() if value.const_value is not None)
        for node in scope:
            if is_op(node, "Constant", "Identity") and (
                _is_constant_weight(node) or aliased_initializer(node.outputs[0])
            ):
                yield node.outputs[0]


def _is_constant_weight(node: ir.Node) -> bool:
    value = node.outputs[0]
    if not is_op(node, "Constant") or not (is_read_as_parameter(value) or is_parameter_name(value.name or "")):
        return False
    return (tensor := tensor_of(value)) is not None and tensor.dtype in FLOATS


def aliased_initializer(value: ir.Value) -> ir.Value | None:
    """Returns the initializer that this value is an Identity alias of, or None.

    PyTorch stores equal parameters once, and exports each of the others as an Identity of that one.
    """
    node = value.producer()
    if node is None or not is_op(node, "Identity") or value.is_graph_output():
        return None
    source, name = operand(node), value.name or ""
    named = name.startswith("onnx::") or is_parameter_name(name) or re.fullmatch(r"Identity_\d+", node.name or "")
    return source if named and source.is_initializer() else None


def stored(weight: ir.Value) -> ir.TensorProtocol:
    source = aliased_initializer(weight) or weight
    tensor = source.const_value if source.is_initializer() else tensor_of(source)
    assert tensor is not None, f"{weight.name} is not a weight"
    return tensor


def store(weight: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    """Gives a weight new values and returns it. An Identity alias is replaced by an initializer of its own."""
    node, graph = weight.producer(), weight.graph
    if node is None:
        weight.const_value = tensor
    elif is_op(node, "Constant"):
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))
        weight.const_value = None
    else:
        assert graph is not None
        own = constant_value(weight.name or "", tensor)
        copy_provenance(weight, own)
        weight.replace_all_uses_with(own)
        node.replace_input_with(0, None)  # so that the aliased initializer stays, even if it is unused
        remove_if_dead(node)
        graph.register_initializer(own)
        return own
    return weight


def set_weight(layer: ir.Node, index: int, weight: ir.Value) -> None:
    """Gives a layer a new initializer as an input. The old one is removed unless something else uses it."""
    old = input_at(layer, index)
    assert layer.graph is not None
    layer.graph.register_initializer(weight)
    layer.resize_inputs(max(len(layer.inputs), index + 1))
    layer.replace_input_with(index, weight)
    if old is not None:
        drop_if_unused(old)


def own_uses(weight: ir.Value) -> list[tuple[ir.Node, int]]:
    """Returns a weight's uses, without the Identity nodes that alias it for other weights."""
    return [
        (node, index) for node, index in weight.uses() if not (node.outputs and aliased_initializer(node.outputs[0]))
    ]


def is_read_as_parameter(value: ir.Value) -> bool:
    return any(node.domain == "" and index in _PARAMETERS.get(node.op_type, ()) for node, index in value.uses())


def is_made_up(name: str) -> bool:
    """Whether an exporter invented the name, as it does for whatever it computes itself."""
    return _MADE_UP.search(name) is not None


def is_parameter_name(name: str) -> bool:
    return not is_made_up(name) and _PARAMETER_NAME.search(name) is not None


def parts_of(name: str) -> list[str]:
    return [part for part in re.split(r"[./]", name) if part]


def path_of(name: str) -> str:
    return "/".join(parts_of(name)) or name
