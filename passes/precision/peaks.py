"""Keeps both sides of a peak search equally rounded."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import HALVES
from surgery.graph.peaks import peak_searches
from surgery.passes.precision.plan import Plan
from surgery.reasons import Code, Reason

_COMPARED = Reason(Code.NEEDS_FP32, "a peak search compares its result with FP32 numbers, and would find no peaks")


def keep_peaks(plan: Plan, narrow: ir.DataType, kept: dict[ir.Node, Reason]) -> None:
    """Changes the plan, and the nodes `kept` in FP32, wherever only one side of a comparison would be rounded."""
    for search in peak_searches(plan.model.graph):
        rounding = [node for node in search.between if node in plan.choices and plan.choices[node].dtype == narrow]
        comparison, choice = search.comparison, plan.choices.get(search.comparison)
        rounded = all(plan.produced_as(value) in HALVES for value in search.sources)
        if rounded or not rounding or (choice is not None and choice.dtype == narrow):
            continue
        if comparison in kept and kept[comparison].code == Code.SAVES_CASTS:
            plan.retype(comparison, narrow)
            del kept[comparison]
            continue
        for node in rounding:
            plan.retype(node, ir.DataType.FLOAT)
            kept[node] = _COMPARED
