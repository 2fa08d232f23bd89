"""Which TensorRT layers an ONNX node becomes, so that a constraint on the node reaches all of them.

The parser names a node's first layer after the node. A later one gets that name plus a counter, which runs through
the whole model, or gets no name at all.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from surgery.graph.constants import is_constant
from surgery.graph.nodes import connected, graphs, is_op, label, walk

# In some release, the parser gives several layers the name of such a node.
_SEVERAL_LAYERS = (
    "ArgMax", "ArgMin", "Celu", "Gelu", "GlobalLpPool", "GreaterOrEqual", "GroupNormalization", "HardSwish", "Hardmax",
    "IsInf", "IsNaN", "LessOrEqual", "LogSoftmax", "LpNormalization", "LpPool", "Mean", "MeanVarianceNormalization",
    "Mish", "Mod", "RMSNormalization", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare",
    "Shrink", "Swish", "Trilu",
)  # fmt: skip
_METADATA = re.compile(r"\[ONNX Layer: (.*?)(?: \| .*)?\]", re.DOTALL)  # TensorRT 8.6 appends the doc string


@dataclass(frozen=True)
class LayerNames:
    """The names that TensorRT's parser will give to a model's layers. Nodes are identified by their labels."""

    nodes: Mapping[str, str] = field(default_factory=dict)  # by the name of the node's first layer
    producers: Mapping[str, str] = field(default_factory=dict)  # the node that computes each tensor
    weights: Collection[str] = ()  # a constant layer is named after its weight
    several: Collection[str] = ()  # the names that the parser gives to more than one layer

    @classmethod
    def of(cls, graph: ir.Graph) -> LayerNames:
        nodes = list(walk(graph))
        weights = {name for each in graphs(graph) for name in each.initializers}
        uses = Counter([*map(_first_layer, nodes), *weights])
        return cls(
            {_first_layer(node): label(node) for node in nodes},
            {value.name: label(node) for node in nodes for value in node.outputs if value.name},
            weights,
            {_first_layer(node) for node in nodes if _has_several_layers(node) or uses[_first_layer(node)] > 1},
        )

    def first_layers(self, words: Mapping[str, str]) -> dict[str, str]:
        """Returns a mapping by node as a mapping by the name of each node's first layer."""
        names = {node: name for name, node in self.nodes.items()}
        return {names.get(node, node): word for node, word in words.items()}

    def has_own_prefix(self, name: str) -> bool:
        """Returns whether the pattern NAME_* matches the layers of this node alone."""
        return not any(other.startswith(f"{name}_") for other in (*self.nodes, *self.weights))

    def owners(self, network: Iterable[Any]) -> list[tuple[Any, str]]:
        """Returns each layer of a parsed network, with the node that it was made from."""
        layers = [(layer, self._named_owner(layer)) for layer in network]
        if all(owner for _, owner in layers):
            return layers
        # An unnamed layer with an unnamed output belongs to the node that consumes that output.
        consumers: dict[str, str] = {}
        found = []
        for layer, named in reversed(layers):
            owner = named or next((consumers[name] for name in _outputs(layer) if name in consumers), "")
            inputs = (layer.get_input(index) for index in range(layer.num_inputs))
            consumers |= {tensor.name: owner for tensor in inputs if tensor is not None}
            found.append((layer, owner))
        return found[::-1]

    def _named_owner(self, layer: Any) -> str:
        """Returns the layer's node, found by its name, its metadata (from TensorRT 8.6) or its output; else ""."""
        name: str = layer.name
        if name in self.nodes:
            return self.nodes[name]
        if name in self.weights:
            return name
        if found := _METADATA.fullmatch(getattr(layer, "metadata", "")):
            return self.nodes.get(found[1], found[1])
        stem, _, counter = name.rpartition("_")
        if counter.isdecimal() and stem in self.nodes:
            return self.nodes[stem]
        return next((self.producers[each] for each in _outputs(layer) if each in self.producers), "")


def _outputs(layer: Any) -> list[str]:
    return [layer.get_output(index).name for index in range(layer.num_outputs)]


def _first_layer(node: ir.Node) -> str:
    return node.name or f"node_of_{node.outputs[0].name if node.outputs else ''}"


def _has_several_layers(node: ir.Node) -> bool:
    if is_op(node, "Split"):
        return len(node.outputs) > 1
    if is_op(node, "Sum", "Min", "Max"):
        return len(node.inputs) > 2
    if is_op(node, "Clip"):
        return not all(map(is_constant, connected(node)[1:]))
    return is_op(node, *_SEVERAL_LAYERS)
