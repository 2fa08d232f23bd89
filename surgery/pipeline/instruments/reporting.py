"""Gives each pass its report, times it, and tells the observer."""

from __future__ import annotations

import functools
import time

import onnx_ir as ir

from surgery.graph.nodes import walk
from surgery.passes.base import Pass
from surgery.passes.final import FinalPass, RunContext
from surgery.pipeline.instruments.base import Instrument
from surgery.report import PassReport


class Reporting(Instrument):
    def __init__(self) -> None:
        self._started = 0.0

    def should_run(self, step: Pass, model: ir.Model, context: RunContext) -> bool:
        """A pass whose precondition is not met is skipped, and its report says why."""
        nodes = sum(1 for _ in walk(model.graph))
        context.report = PassReport(step.title(), nodes_before=nodes, nodes_after=nodes)
        context.reports.append(context.report)
        if why := step.unmet_precondition(model, context):
            context.report.note(f"Skipped: {why}.")
            context.observer.finished(context.report)
        return not why

    def before_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        context.observer.working(step.title())
        context.progress = functools.partial(context.observer.working, step.title())
        self._started = time.perf_counter()

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        context.report.seconds = time.perf_counter() - self._started
        context.report.nodes_after = sum(1 for _ in walk(model.graph))
        context.observer.finished(context.report)

    def before_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        context.report, context.progress = PassReport(step.title()), lambda _done, _total: None
