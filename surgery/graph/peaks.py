"""Finds peak searches, such as a centre head's `heat == MaxPool(heat)`.

A peak is found only because both sides hold the very same number. If one side alone is rounded, the peaks vanish.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.choices import COMPARISONS
from surgery.graph.constants import FLOATS, live_inputs
from surgery.graph.nodes import VIEWS, is_op

_EXTREMES = ("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Max", "Min", "TopK")
_COPYING = (
    *_EXTREMES,
    *VIEWS,
    "Transpose",
    "Slice",
    "Split",
    "Gather",
    "Concat",
    "Pad",
    "Expand",
    "Resize",
    "Cast",
    "Neg",
)


@dataclass(frozen=True)
class PeakSearch:
    comparison: ir.Node  # or the Sub that stands for it
    sources: tuple[ir.Value, ...]  # the tensors whose numbers reach both sides
    between: tuple[ir.Node, ...]  # the nodes that select or move those numbers on the way


def peak_searches(graph: ir.Graph) -> Iterator[PeakSearch]:
    for node in graph:
        sides = live_inputs(node) if is_op(node, "Sub", *COMPARISONS) else []
        if len(sides) != 2 or sides[0].dtype not in FLOATS:
            continue
        shared = _copied_from(sides[:1], set()).keys() & _copied_from(sides[1:], set()).keys()
        reached = _copied_from(sides, shared)
        sources, between = [value for value in reached if value in shared], dict[ir.Node, None]()
        pending = list(sources)
        while pending:
            for each in pending.pop().consumers():
                if each not in between and (onward := [v for v in each.outputs if v in reached and v not in shared]):
                    between[each] = None
                    pending += onward
        if any(is_op(each, *_EXTREMES) for each in between):
            yield PeakSearch(node, tuple(sources), tuple(each for each in between if is_op(each, *_COPYING)))


def _copied_from(values: list[ir.Value], stops: set[ir.Value]) -> dict[ir.Value, None]:
    """Returns these tensors, and all those back to the `stops` whose numbers may be copied into them."""
    found, pending = dict.fromkeys(values), list(values)
    while pending:
        if (value := pending.pop()) not in stops and (node := value.producer()) is not None and is_op(node, *_COPYING):
            earlier = [each for each in live_inputs(node) if each not in found and each.dtype in FLOATS]
            found |= dict.fromkeys(earlier)
            pending += earlier
    return found
