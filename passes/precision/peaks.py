"""Keeps both sides of a peak search equally rounded."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import HALVES
from surgery.graph.peaks import peak_searches
from surgery.passes.precision.plan import Plan
from surgery.reasons import Code, Reason

_COMPARED = Reason(Code.NEEDS_FP32, "a peak search compares its result with FP32 numbers, and would find no peaks")


def keep_peaks(plan: Plan, narrow: ir.DataType) -> dict[ir.Node, Reason]:
    """Moves back to FP32 the nodes that would round only one side of a comparison, and returns them."""

    def is_narrow(node: ir.Node) -> bool:
        return node in plan.choices and plan.choices[node].dtype == narrow

    moved: dict[ir.Node, Reason] = {}
    for search in peak_searches(plan.model.graph):
        if not is_narrow(search.comparison) and not all(plan.produced_as(each) in HALVES for each in search.sources):
            for node in filter(is_narrow, search.between):
                plan.retype(node, ir.DataType.FLOAT)
                moved[node] = _COMPARED
    return moved
