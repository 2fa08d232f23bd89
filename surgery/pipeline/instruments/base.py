"""The hooks through which the pass manager calls an instrument."""

from __future__ import annotations

import onnx_ir as ir

from surgery.passes.base import Pass, is_builtin
from surgery.passes.final import FinalPass, RunContext


class Instrument:
    """Instruments nest: `before_pass` is called in their order, and `after_pass` in the reverse order."""

    def should_run(self, step: Pass, model: ir.Model, context: RunContext) -> bool:
        return True

    def before_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        pass

    def pass_failed(self, step: Pass, problem: BaseException) -> None:
        """May raise a clearer error in place of the pass's own."""

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        pass

    def before_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        pass

    def after_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        pass

    def after_run(self, model: ir.Model, context: RunContext) -> None:
        pass


def failure_hint(step: Pass) -> str:
    """Says what to do about a pass whose result is wrong."""
    if is_builtin(step):
        return step.failure_hint or "Leave that pass out, and please report this with the model."
    declare = "If it is meant to change what the model computes, give it the effect 'changes'."
    return step.failure_hint or f"Correct the pass. {declare}"
