"""A quantization scheme: which layers are in INT8, and the scale of each tensor that they read or write."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from surgery.graph.scales import SCALE
from surgery.quant.layers import Layer


@dataclass(frozen=True)
class Scheme:
    layers: tuple[Layer, ...]
    scales: Mapping[ir.Value, float]

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> Scheme:
        """Builds a scheme from the tensors' own scales. Tensors that must share a scale all get the largest one."""
        layers = tuple(layers)
        scales = {
            value: scale.factor
            for layer in layers
            for value in (*layer.reads, *layer.inner, *layer.writes)
            if (scale := SCALE.get(value)) is not None and scale.factor is not None
        }
        groups: dict[ir.Value, set[ir.Value]] = {}
        for layer in layers:
            group = {member for value in layer.tied for member in groups.get(value, [value])}
            groups |= dict.fromkeys(group, group)
        shared = {value: max(scales[member] for member in group) for value, group in groups.items()}
        return cls(layers, scales | shared)

    @cached_property
    def nodes(self) -> frozenset[ir.Node]:
        return frozenset(node for layer in self.layers for node in layer.nodes)

    @cached_property
    def _rounded(self) -> set[ir.Value | tuple[ir.Value, ir.Node]]:
        written = (value for layer in self.layers for value in layer.writes)
        return {*written, *((value, layer.nodes[0]) for layer in self.layers for value in layer.reads)}

    def rounds(self, value: ir.Value, consumer: ir.Node | None) -> bool:
        """Returns whether this consumer gets the tensor in INT8. None stands for the model's caller."""
        return value in self._rounded or (value, consumer) in self._rounded


def consumers_of(value: ir.Value) -> list[ir.Node | None]:
    return [*value.consumers(), *[None] * value.is_graph_output()]
