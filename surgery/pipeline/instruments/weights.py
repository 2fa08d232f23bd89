"""Tracks where each weight came from, and checks after every pass that frozen weights are unchanged."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from surgery.dla.macs import total_macs
from surgery.errors import SurgeryError
from surgery.graph.weights import weights
from surgery.passes.base import Context, Pass, is_builtin
from surgery.passes.final import FinalPass, RunContext
from surgery.pipeline.instruments.base import Instrument
from surgery.reasons import Code
from surgery.report import Decline, PassReport
from surgery.weights.aliases import unmerge_all
from surgery.weights.freezing import Freezer, Freezing
from surgery.weights.tracking import ProvenanceTracker


class WeightTracking(Instrument):
    def __init__(self, model: ir.Model, passes: Sequence[Pass], frozen: Sequence[str], context: RunContext) -> None:
        self._tracker, self._freezer, self._ahead = ProvenanceTracker(model), Freezer(frozen), list(passes)
        context.history, context.freezer = self._tracker.passes, self._freezer
        self._freeze(model, context)

    def before_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        self._ahead = self._ahead[next(i for i, each in enumerate(self._ahead) if each is step) + 1 :]
        if not is_builtin(step):
            self._tracker.before_pass(model)

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        self._tracker.after_pass(model, step.title(), trusted=is_builtin(step))
        self._freezer.check(model, f"Pass '{step.title()}'", may_drop=step.may_drop_weights and is_builtin(step))
        if step.loads_weights or not is_builtin(step):
            self._freeze(model, context)

    def after_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        for each in context.with_its_parts(model) if step.edits_model else ():
            self._tracker.after_pass(each, step.title())

    def after_run(self, model: ir.Model, context: RunContext) -> None:
        if self._freezer.patterns:
            self._freezer.check(model, "The run", thorough=True)
            for sentence in self._freezer.warnings():
                context.observer.notice(sentence)
            context.frozen = _cost_of_freezing(self._freezer, context)
        self._tracker.write(context.with_its_parts(model))

    def _freeze(self, model: ir.Model, context: RunContext) -> None:
        """A weight must be frozen before the pass that gives it the name which a pattern matches."""
        if not self._freezer.patterns:
            return
        later_names: dict[str, list[str]] = defaultdict(list)
        if renames := [step for step in self._ahead if step.renames_weights]:
            unmerge_all(trial := model.clone())
            present = {value: value.name or "" for value in weights(trial.graph)}
            for step in renames:
                with contextlib.suppress(SurgeryError):  # the pass will say so itself, if it still holds then
                    step.run(trial, Context(context.target, PassReport("")))
                for value, name in present.items():
                    later_names[name].append(value.name or "")
        self._freezer.choose(model, later_names)


def _cost_of_freezing(freezer: Freezer, context: RunContext) -> Freezing:
    """Collects the rewrites that were declined because of a frozen weight, and the GPU nodes that this leaves."""
    declines = [(report.name, report.left_alone) for report in context.reports]
    if context.int8 is not None:
        declines.append(("INT8", {name: Decline("stays FP16", why) for name, why in context.int8.left_out.items()}))
    costs: dict[str, dict[str, str]] = defaultdict(dict)
    for name, by_node in declines:
        for node, decline in by_node.items():
            if decline.reason.code is Code.FROZEN_WEIGHT:
                costs[name][node] = str(decline)
    blamed, places = {node for nodes in costs.values() for node in nodes}, context.places
    off = [n for n, place in places.items() if context.target.dla and place.falls_back and place.name in blamed]
    share = total_macs(off) / max(total_macs(places), 1)
    return Freezing(freezer.hashes(), dict(costs), tuple(places[node].name for node in off), round(share, 4))
