"""The final passes that hold the CPU parts of a result to what ONNX Runtime can run."""

from __future__ import annotations

import onnx_ir as ir

from surgery.errors import SurgeryError, listing
from surgery.graph.nodes import label
from surgery.graph.snapshot import Snapshot
from surgery.passes.final import FinalPass, RunContext
from surgery.runtime.session import RunError, open_session
from surgery.runtime.stubs import plugin_nodes

_FIX = "Nothing was written. Export that with standard ops, cut it off with the extract pass, or change the goal."


class CheckNoPlugins(FinalPass):
    """Rejects the plugin ops that no pass has replaced. Only TensorRT runs them, and only on the GPU."""

    follows_verification = False

    def run(self, model: ir.Model, context: RunContext) -> None:
        if plugins := [f"'{label(node)}' ({node.op_type})" for node in plugin_nodes(model)]:
            raise SurgeryError(
                f"The goal no-gpu leaves {listing(plugins, 3)} to the CPU, where ONNX Runtime has no such op: "
                f"a TensorRT plugin runs only on the GPU. {_FIX}"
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
