"""Checks after each pass that the graph is valid, and that it still has the inputs and outputs that it must keep."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from surgery.data.preparing import check_pinned_sizes
from surgery.errors import SurgeryError, VerificationError
from surgery.graph.constants import read_only
from surgery.graph.interface import Interface, checker_error, normalize
from surgery.graph.limits import check_sizes
from surgery.graph.shapes import infer_shapes
from surgery.graph.snapshot import Snapshot, swap_tensors
from surgery.passes.base import Pass, is_builtin
from surgery.passes.final import FinalPass, RunContext
from surgery.pipeline.instruments.base import Instrument, failure_hint
from surgery.usercode import describe

_NEW_TENSOR = "Weights are shared, so give the value a new tensor: value.const_value = onnx_ir.tensor(array)."


class GraphChecks(Instrument):
    """A user's pass is trusted with nothing: its errors are explained, and its graph is sorted and inferred again."""

    def __init__(self, original: Snapshot) -> None:
        self._original = original  # or the result of the latest pass that changed the function

    def before_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        if not is_builtin(step):
            swap_tensors(model, read_only)  # the caller's model and the snapshots share them

    def pass_failed(self, step: Pass, problem: BaseException) -> None:
        if is_builtin(step):
            return
        if isinstance(problem, SurgeryError):
            raise SurgeryError(f"Pass '{step.title()}' failed: {problem}") from problem
        hint = _NEW_TENSOR if "read-only" in str(problem) else "Correct that code."  # NumPy has no class for that error
        raise SurgeryError(f"Pass '{step.title()}' failed: {describe(problem)}. {hint}") from problem

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        declared = Interface.of(model) if is_builtin(step) else _repaired(step, model)
        if step.effect == "changes":
            context.interface, self._original = replace(declared, pinned=context.interface.pinned), Snapshot.of(model)
            context.reference = context.reference if step.is_simulated else self._original
        elif change := context.interface.change(model, types=not step.may_retype_io()):
            raise VerificationError(f"Pass '{step.title()}' changed the interface: {change}. {failure_hint(step)}")
        elif step.may_retype_io():
            context.interface = context.interface.with_types_of(model)
        check_sizes(model)  # folding shows more of them
        check_pinned_sizes(model, context.interface)

    def after_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        if (step.edits_model or step.checks_validity) and (complaint := checker_error(Snapshot.of(model))):
            context.interface.declare_outputs(original := self._original.model())
            if checker_error(Snapshot.of(original)) is None:
                raise VerificationError(
                    f"The original passes ONNX's checker, and the result does not: {complaint}. Nothing was written. "
                    "Leave passes out to find the one at fault."
                )


def _repaired(step: Pass, model: ir.Model) -> Interface:
    """Sorts the graph that a user's pass left and infers its shapes. Returns its interface as the pass declared it."""
    try:
        normalize(model)
        declared = Interface.of(model)
        infer_shapes(model)
    except SurgeryError as problem:
        cause = str(problem).rpartition(". ")[0]  # its last sentence is advice for a model that was loaded
        raise SurgeryError(f"Pass '{step.title()}' left a broken graph. {cause}. Correct the pass.") from problem
    return declared
