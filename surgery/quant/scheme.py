"""A quantization scheme: which layers are in INT8, and the scale of each tensor that they read or write."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from surgery.graph.annotations import Annotation
from surgery.graph.nodes import is_op, operand
from surgery.graph.scales import LEVELS, scale_factor
from surgery.quant.histogram import Histogram, shared_range
from surgery.quant.layers import Layer, tie_groups

HISTOGRAM = Annotation[ir.Value, Histogram]("surgery.histogram")  # of a tensor whose range is the one of least noise


@dataclass(frozen=True)
class Scheme:
    layers: tuple[Layer, ...]
    scales: Mapping[ir.Value, float]

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> Scheme:
        """Builds a scheme from the tensors' own scales, and gives those that are tied one scale."""
        layers = tuple(layers)
        scales = {value: scale_factor(value) for layer in layers for value in layer.inner}
        copies = {value for layer in layers for value in layer.copies}
        for group in tie_groups(layers):
            scales |= dict.fromkeys(group, shared_scale(group, copies))
        for last in (layer.nodes[-1] for layer in layers if layer.inner):
            # Should the DLA not fuse such an activation, rounding before it at the same scale changes nothing.
            if is_op(last, "Relu", "Clip") and HISTOGRAM.get(last.outputs[0]) and last.outputs[0] in scales:
                scales[operand(last)] = scales[last.outputs[0]]
        return cls(layers, scales)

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


def shared_scale(group: Collection[ir.Value], copies: Container[ir.Value]) -> float:
    """Returns the scale with the least noise for all of these tensors, or the largest if one must not be clipped."""
    if len(group) == 1 or not all(map(HISTOGRAM.get, group)):
        return max(map(scale_factor, group))
    histograms = filter(None, (HISTOGRAM.get(value) for value in group if value not in copies))
    return float(np.float32(shared_range(list(histograms)) / LEVELS))


def consumers_of(value: ir.Value) -> list[ir.Node | None]:
    return [*value.consumers(), *[None] * value.is_graph_output()]
