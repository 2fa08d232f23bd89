"""Stubs out a model's plugin ops and seeds its random ops, so that two models can still be compared.

A random op gets the same seed in both models. A plugin op is cut out: its inputs are compared, and the same noise
replaces its outputs. Where no noise of the right shape can be made, what follows the op is left out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, as_tensor, constant_value
from surgery.graph.nodes import is_op, is_random, label, reads, schema_of, subgraphs, walk
from surgery.graph.shapes import static_shape

_RUNTIME_DOMAINS = ("com.microsoft",)
_RUNTIME_OPS = ("LayerNormalization", "SimplifiedLayerNormalization")  # its own, in the standard domain of any opset


@dataclass(frozen=True)
class _Recorded:
    """A plugin or random node of the reference model."""

    op: tuple[str, str]
    output: str | None
    name: str
    attributes: bytes
    noise: tuple[ir.TensorProtocol | None, ...] | None = None  # by output; None if no stub can be made


@dataclass
class Cut:
    """What `Stubs.apply` did to one model."""

    probes: dict[str, ir.Value] = field(default_factory=dict)  # plugin inputs, under names that both models share
    lost: set[ir.Value] = field(default_factory=set)  # values that cannot be computed
    plugins: list[str] = field(default_factory=list)
    random: list[str] = field(default_factory=list)
    altered: list[str] = field(default_factory=list)  # the reference's plugin nodes that are gone or changed


@dataclass(frozen=True)
class Stubs:
    plugins: tuple[_Recorded, ...] = ()
    random: tuple[_Recorded, ...] = ()

    @classmethod
    def of(cls, model: ir.Model, *, noise: bool) -> Stubs:
        """Records a reference model's plugin and random nodes. For `noise`, first pin its shapes to a sample's."""
        nodes = enumerate(plugin_nodes(model))
        plugins = tuple(_record(node, _noise(node, seed) if noise else None) for seed, node in nodes)
        return cls(plugins, tuple(_record(node) for node in walk(model.graph) if is_random(node)))

    def apply(self, model: ir.Model) -> Cut:
        """Edits a model so that ONNX Runtime can compute every value that is not in the result's `lost`."""
        cut = Cut()
        for node, index in _pair([node for node in walk(model.graph) if is_random(node)], self.random).items():
            seed = len(self.random) + len(cut.random) if index is None else index
            cut.random.append(label(node))
            if "seed" not in node.attributes:
                make_attribute = ir.AttrInt64 if is_op(node, "Dropout") else ir.AttrFloat32
                node.attributes.add(make_attribute("seed", seed))
        pairs = _pair(plugin_nodes(model), self.plugins)
        cut.altered = [recorded.name for index, recorded in enumerate(self.plugins) if index not in pairs.values()]
        for node in model.graph:
            if node not in pairs:
                if cut.lost and not cut.lost.isdisjoint(reads(node)):
                    cut.lost.update(node.outputs)
                continue
            index = pairs[node]
            recorded = None if index is None else self.plugins[index]
            cut.plugins.append(label(node))
            if recorded is not None:
                if recorded.attributes != _record(node).attributes:
                    cut.altered.append(recorded.name)
                cut.probes |= {f"input {i} of {recorded.name}": v for i, v in enumerate(node.inputs) if v is not None}
            if recorded is None or recorded.noise is None:
                cut.lost.update(node.outputs)
                continue
            for value, tensor in zip(node.outputs, recorded.noise, strict=False):
                if value.is_graph_output():
                    cut.lost.add(value)  # comparing noise with itself would prove nothing
                if tensor is not None:
                    model.graph.register_initializer(stub := constant_value(f"{value.name}@noise", tensor))
                    for use in value.uses():
                        use.node.replace_input_with(use.idx, stub)
        return cut


def plugin_nodes(model: ir.Model) -> list[ir.Node]:
    """Returns the main graph's nodes that ONNX Runtime cannot run, or that contain such a node in a subgraph."""
    return [node for node in model.graph if _is_plugin(node, model.opset_imports)]


def _is_plugin(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    nodes = (node, *(held for inner in subgraphs(node) for held in walk(inner)))
    unknown = (each for each in nodes if schema_of(each, opsets) is None)
    return any(each.domain not in _RUNTIME_DOMAINS and not is_op(each, *_RUNTIME_OPS) for each in unknown)


def _record(node: ir.Node, noise: tuple[ir.TensorProtocol | None, ...] | None = None) -> _Recorded:
    plain = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSORS)
    attributes = b"".join(
        name.encode() + attr.value.tobytes()
        if attr.type == ir.AttributeType.TENSOR
        else ir.serde.serialize_attribute(attr).SerializeToString()
        for name, attr in sorted(node.attributes.items())
        if attr.type not in plain
    )
    return _Recorded((node.domain, node.op_type), node.outputs[0].name, label(node), attributes, noise)


def _noise(node: ir.Node, seed: int) -> tuple[ir.TensorProtocol | None, ...] | None:
    """Returns noise for each used output. An output with no declared type or shape takes those of the first input."""
    rng, like = np.random.RandomState(seed), next((value for value in node.inputs if value is not None), None)
    tensors: list[ir.TensorProtocol | None] = []
    for value in node.outputs:
        if not value.uses():
            tensors.append(None)
            continue
        if value.type is None and like is not None:
            value.type = like.type
        shape = static_shape(value)
        if shape is None and (guess := static_shape(like)) is not None and len(value.shape or guess) == len(guess):
            declared = zip(value.shape or guess, guess, strict=True)
            shape = tuple(dim if isinstance(dim, int) else size for dim, size in declared)
            value.shape = ir.Shape(shape)
        if shape is None or not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            return None
        drawn = rng.standard_normal(shape) if value.dtype in FLOATS else np.zeros(shape)
        tensors.append(as_tensor(drawn, value.dtype))
    return tuple(tensors)


def _pair(nodes: list[ir.Node], recorded: tuple[_Recorded, ...]) -> dict[ir.Node, int | None]:
    """Maps each node to its index among the reference's nodes: by its output's name, or else in order."""
    free = dict(enumerate(recorded))
    pairs: dict[ir.Node, int | None] = dict.fromkeys(nodes)
    for by_name in (True, False):
        for node in (node for node in nodes if pairs[node] is None):
            alike = (index for index, other in free.items() if other.op == (node.domain, node.op_type))
            index = next((i for i in alike if not by_name or free[i].output == node.outputs[0].name), None)
            if index is not None:
                pairs[node] = index
                del free[index]
    return pairs
