"""The cost model. Its estimates choose between rewrites and between devices, and are never shown as a latency."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from surgery.dla.macs import total_macs
from surgery.dla.target import Target
from surgery.graph.constants import live_inputs
from surgery.graph.nodes import RECURRENT, VIEWS, connected, is_op, operand
from surgery.graph.shapes import static_shape

_ELEMENT = 2  # bytes
_LAYER_SECONDS = 1e-12  # only so that fewer layers win a tie


def elements(value: ir.Value) -> int:
    shape = static_shape(value)
    return 0 if shape is None else math.prod(shape)


@dataclass(frozen=True)
class CostModel:
    target: Target

    def dla_seconds(self, nodes: Iterable[ir.Node]) -> float:
        """Counts the MACs, and every byte that is read or written. A reshape is free."""
        rates, total = self.target.rates, 0.0
        for node in nodes:
            moved = 0 if is_op(node, *VIEWS) else sum(map(elements, connected(node)))
            if is_op(node, "Slice"):  # it reads only what it keeps
                moved = 2 * elements(node.outputs[0])
            elif is_op(node, *RECURRENT):  # each step reads the recurrent weights again
                moved += (static_shape(operand(node)) or (0,))[0] * elements(operand(node, 2))
            total += self.dla_compute_seconds([node]) + moved * _ELEMENT / rates.dla_bytes_per_second + _LAYER_SECONDS
        return total

    def dla_compute_seconds(self, nodes: Iterable[ir.Node]) -> float:
        return total_macs(nodes) / self.target.rates.dla_macs_per_second

    def gpu_compute_seconds(self, nodes: Iterable[ir.Node]) -> float:
        return total_macs(nodes) / self.target.rates.gpu_macs_per_second

    def round_trip_seconds(self, crossing: Iterable[ir.Value]) -> float:
        """Returns the time that one more DLA subgraph adds, if these tensors move between devices."""
        rates = self.target.rates
        return rates.round_trip_seconds + sum(map(elements, crossing)) * _ELEMENT / rates.transfer_bytes_per_second

    def budget_seconds(self, node: ir.Node, *absorbed: ir.Node) -> float:
        """Returns the DLA time that a rewrite may take: as much as uses the energy of these nodes and a round trip."""
        crossing = [value for value in live_inputs(node) if not value.is_graph_input()]
        crossing += [value for value in node.outputs if value.uses()]
        saved = self.dla_seconds([node, *absorbed]) + self.round_trip_seconds(crossing)
        return self.target.rates.dla_efficiency * saved
