"""Which layers are in INT8, and the scale of each tensor that they read or write."""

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
    steps: Mapping[ir.Value, float]

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> Scheme:
        """From the tensors' own scales. Those that these layers tie all take the largest among them."""
        layers = tuple(layers)
        steps = {
            value: scale.step
            for layer in layers
            for value in (*layer.reads, *layer.inner, *layer.writes)
            if (scale := SCALE.get(value)) is not None and scale.step is not None
        }
        groups: dict[ir.Value, set[ir.Value]] = {}
        for layer in layers:
            group = {member for value in layer.tied for member in groups.get(value, [value])}
            groups |= dict.fromkeys(group, group)
        return cls(layers, steps | {value: max(steps[member] for member in group) for value, group in groups.items()})

    @cached_property
    def nodes(self) -> frozenset[ir.Node]:
        return frozenset(node for layer in self.layers for node in layer.nodes)

    @cached_property
    def _rounded(self) -> set[ir.Value | tuple[ir.Value, ir.Node]]:
        written = (value for layer in self.layers for value in layer.writes)
        return {*written, *((value, layer.nodes[0]) for layer in self.layers for value in layer.reads)}

    def rounds(self, value: ir.Value, reader: ir.Node | None) -> bool:
        """Whether this reader gets the tensor in 8 bits. None stands for whoever reads the graph's outputs."""
        return value in self._rounded or (value, reader) in self._rounded


def readers_of(value: ir.Value) -> list[ir.Node | None]:
    return [*value.consumers(), *[None] * value.is_graph_output()]
