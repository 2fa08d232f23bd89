"""Restores annotations by name after each pass, as a user's pass may rebuild the graph and lose them all."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.restoring import NamedNodes, NamedTensors
from surgery.passes.base import Pass, is_builtin
from surgery.passes.final import RunContext
from surgery.pipeline.instruments.base import Instrument


class RestoreAnnotations(Instrument):
    _before: NamedTensors

    def before_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        """A built-in pass propagates the annotations of its nodes itself, and may drop some on purpose."""
        self._before = NamedTensors(model.graph) if is_builtin(step) else NamedNodes(model.graph)

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        self._before.restore(model.graph)
        del self._before  # it holds the old graph, and so the old weights
