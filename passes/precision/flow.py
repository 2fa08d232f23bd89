"""Traces a node's extreme values through the nodes that pass them on, to the nodes that finally consume them."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from surgery.graph.constants import FLOATS, live_inputs
from surgery.graph.nodes import VIEWS
from surgery.graph.origins import stands_for

SUMS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "GlobalAveragePool", "AveragePool")
_CARRIERS = (*VIEWS, *SUMS, "Transpose", "Expand", "Tile", "Concat", "Slice", "Cast", "Sqrt", "Reciprocal", "Neg")
_ARITHMETIC = ("Add", "Sub", "Mul", "Max", "Min", "Clip", "Pow", "Where")


class Flow:
    """Follows extreme values through views, sums and arithmetic with a constant.

    With `through_sums`, it also follows arithmetic with another activation. Each path is followed only once, so the
    total work is linear in the size of the graph.
    """

    def __init__(self) -> None:
        self._followed: set[tuple[ir.Node, bool]] = set()
        self._before_a_sink: set[ir.Node] = set()
        self._traced: set[ir.Node] = set()

    def downstream(self, start: ir.Node, *, through_sums: bool) -> list[ir.Node]:
        """Returns the nodes that the values of `start` reach, except along paths that an earlier call has followed."""
        found, pending = dict[ir.Node, None](), [start]
        while pending:
            if (node := pending.pop(), through_sums) in self._followed:
                continue
            self._followed.add((node, through_sums))
            for consumer in (each for value in node.outputs if value.dtype in FLOATS for each in value.consumers()):
                if consumer not in found:
                    found[consumer] = None
                    pending += [consumer] * _carries(consumer, through_sums=through_sums)
        return list(found)

    def add_sinks(self, nodes: Iterable[ir.Node]) -> None:
        pending = list(nodes)
        self._before_a_sink.update(pending)
        while pending:
            if (node := pending.pop()) not in self._traced:
                self._traced.add(node)
                floats = (value.producer() for value in node.inputs if value is not None and value.dtype in FLOATS)
                for source in filter(None, floats):
                    self._before_a_sink.add(source)
                    pending += [source] * _carries(source, through_sums=False)

    def reaches_a_sink(self, node: ir.Node) -> bool:
        """Returns whether the node was added as a sink, or its values reach a sink (without `through_sums`)."""
        return node in self._before_a_sink


def _carries(node: ir.Node, *, through_sums: bool) -> bool:
    arithmetic = stands_for(node, *_ARITHMETIC) and (through_sums or len(live_inputs(node)) == 1)
    return arithmetic or stands_for(node, *_CARRIERS)
