"""Changes a model's opset within a pass, and reports the outcome."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.opsets import change_opset
from surgery.graph.rewrite import MatchFailure
from surgery.report import PassReport


def convert_opset(model: ir.Model, opset: int, report: PassReport) -> bool:
    """Converts the model to an opset, and returns whether that worked. If not, the report says why."""
    old = model.opset_imports[""]
    if old == opset:
        return True
    try:
        change_opset(model, opset)
    except MatchFailure as why:
        report.note(f"The opset stays {old}, not {opset}, because {why}.")
        return False
    report.changed(f"converted opset {old} to {opset}")
    return True
