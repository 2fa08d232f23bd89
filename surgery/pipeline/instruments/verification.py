"""Decides which models are compared with the reference, and when. It also gives the passes their samples."""

from __future__ import annotations

import onnx_ir as ir

from surgery.passes.base import Pass, is_builtin
from surgery.passes.final import FinalPass, RunContext
from surgery.pipeline.instruments.base import Instrument, failure_hint
from surgery.verify.verifier import Verifier


class Verification(Instrument):
    """A run of exact passes is verified once, after the last of them, unless the user asks for `each_pass`."""

    def __init__(self, verifier: Verifier | None, *, each_pass: bool) -> None:
        self._verifier, self._each_pass = verifier, each_pass
        self._has_reference = False

    def before_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        verifier = self._verifier
        context.trial = verifier.trial if verifier is not None and step.effect == "approximate" else None
        context.collector = None
        if verifier is not None and self._has_reference and step.effect != "exact":
            context.collector = step.range_collector(model, context)
            verifier.check(context.collector)
        if step.effect != "changes":
            self._take_reference(model, context)
        for sampler in (context.data, context.test_data):
            sampler.cut(model, step.tensors_made_inputs())

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        if step.effect == "changes":
            self._has_reference, context.samples, context.profile_bounds = False, None, None
            for sampler in (context.data, context.test_data):
                sampler.take_frames(context.cameras)
            # A built-in pass of this kind makes a new reference on purpose, or is checked by the INT8 simulation.
            if self._verifier is not None and not is_builtin(step):
                self._verifier.leave_out(f"{step.title()} changes the function on purpose, so it was not verified.")
        elif self._verifier is not None:
            lossy = step.effect == "approximate" and bool(context.report.changes or not is_builtin(step))
            self._verifier.record(step.title(), model, failure_hint(step), step.allowed_error if lossy else None)
            if self._each_pass:
                self._verifier.check()

    def before_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        if self._verifier is not None and self._has_reference and step.follows_verification:
            self._verifier.check()
        if self._verifier is not None and step.is_verified:
            self._take_reference(model, context)

    def after_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        if self._verifier is not None and step.is_verified:
            step.verify(model, context, self._verifier)

    def _take_reference(self, model: ir.Model, context: RunContext) -> None:
        """From here on, the model must keep computing what it computes now."""
        if not self._has_reference and (self._verifier is not None or context.real_data):
            samples, ends = context.data.of(model), context.data.at_profile_bounds(model)
            context.samples = samples if self._verifier is None else self._verifier.start(model, samples, ends)
            context.profile_bounds = ends
        self._has_reference = True
