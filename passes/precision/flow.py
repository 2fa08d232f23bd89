"""Where a node's extreme values go: through the nodes that carry them on, to those that finally take them."""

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
    """Arithmetic with a constant carries them. With `through_sums`, so does arithmetic with another activation.

    Each way is followed once, so the work grows with the graph however many nodes ask.
    """

    def __init__(self) -> None:
        self._followed: set[tuple[ir.Node, bool]] = set()
        self._before_a_mark: set[ir.Node] = set()
        self._traced: set[ir.Node] = set()

    def further(self, start: ir.Node, *, through_sums: bool) -> list[ir.Node]:
        """The nodes that its values reach, short of the ways that an earlier answer has covered."""
        found, pending = dict[ir.Node, None](), [start]
        while pending:
            if (node := pending.pop(), through_sums) in self._followed:
                continue
            self._followed.add((node, through_sums))
            for reader in (reader for value in node.outputs if value.dtype in FLOATS for reader in value.consumers()):
                if reader not in found:
                    found[reader] = None
                    pending += [reader] * _carries(reader, through_sums=through_sums)
        return list(found)

    def mark(self, nodes: Iterable[ir.Node]) -> None:
        pending = list(nodes)
        self._before_a_mark.update(pending)
        while pending:
            if (node := pending.pop()) not in self._traced:
                self._traced.add(node)
                floats = (value.producer() for value in node.inputs if value is not None and value.dtype in FLOATS)
                for source in filter(None, floats):
                    self._before_a_mark.add(source)
                    pending += [source] * _carries(source, through_sums=False)

    def reaches_a_mark(self, node: ir.Node) -> bool:
        """Whether it is marked, or its values reach a node that is, though not through sums."""
        return node in self._before_a_mark


def _carries(node: ir.Node, *, through_sums: bool) -> bool:
    arithmetic = stands_for(node, *_ARITHMETIC) and (through_sums or len(live_inputs(node)) == 1)
    return arithmetic or stands_for(node, *_CARRIERS)
