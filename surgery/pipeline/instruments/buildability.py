"""Stops a run before its long work, if a node cannot be built and no built-in pass rewrites it."""

from __future__ import annotations

import onnx_ir as ir

from surgery.dla.buildable import describe, find_problems
from surgery.errors import SurgeryError
from surgery.passes.base import Pass
from surgery.passes.final import RunContext
from surgery.pipeline.instruments.base import Instrument
from surgery.pipeline.requirements import KEEP_HINT


class EarlyBuildCheck(Instrument):
    def __init__(self, after: Pass | None) -> None:
        self._after = after

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        if step is not self._after or not context.target.parser.is_certain:
            return
        unfixable = {node: each for node, each in find_problems(model, context.target).items() if each.unfixable}
        if unfixable:
            raise SurgeryError("\n".join([*describe(unfixable, context.target), f"Nothing was written. {KEEP_HINT}"]))
