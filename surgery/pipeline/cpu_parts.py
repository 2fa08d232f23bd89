"""The final passes that hold the CPU parts of a result to what ONNX Runtime can run."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from surgery.errors import SurgeryError, listing
from surgery.graph.nodes import label
from surgery.graph.snapshot import Snapshot
from surgery.passes.final import FinalPass, RunContext
from surgery.passes.nms.options import ReplaceNmsPlugins
from surgery.runtime.runner import runnable
from surgery.runtime.session import RunError, open_session
from surgery.runtime.stubs import plugin_nodes

_FIX = "Nothing was written. Export that with standard ops, cut it off with the extract pass, or change the goal."


@dataclass
class CheckNoPlugins(FinalPass):
    """Rejects the plugin ops that no pass has replaced. Only TensorRT runs them, and only on the GPU."""

    follows_verification = False
    nodes_may_go: bool  # a pass may cut a plugin off, or replace it

    def check_input(self, model: ir.Model, context: RunContext) -> None:
        from surgery.passes.nms.replacing import has_nms_plugin  # only this goal needs that package

        if not self.nodes_may_go and plugin_nodes(model) and not has_nms_plugin(model):
            self.run(runnable(Snapshot.of(model)), context)

    def run(self, model: ir.Model, context: RunContext) -> None:
        if not (plugins := plugin_nodes(model)):
            return
        reports = (each for each in context.reports if each.name == ReplaceNmsPlugins.pass_name)
        declines = {name: decline for report in reports for name, decline in report.left_alone.items()}
        names = listing((f"'{label(node)}' ({node.op_type})" for node in plugins), 3)
        why = "".join(f" '{name}' {declines[name]}." for name in map(label, plugins) if name in declines)
        raise SurgeryError(
            f"The goal no-gpu leaves {names} to the CPU, where ONNX Runtime has no such op: a TensorRT plugin runs "
            f"only on the GPU.{why} {_FIX}"
        )


class CheckCpuParts(FinalPass):
    """Loads each CPU part in ONNX Runtime, as the application will. Nothing is run."""

    def run(self, model: ir.Model, context: RunContext) -> None:
        for index, part in enumerate(context.parts):
            if part.device == "cpu":
                try:
                    with open_session(Snapshot.of(part.model), tiny=True):
                        pass
                except RunError as problem:
                    raise SurgeryError(f"ONNX Runtime cannot load part {index} on the CPU: {problem}. {_FIX}") from None
