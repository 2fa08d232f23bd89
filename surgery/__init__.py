"""Rewrites ONNX models for NVIDIA's DLA, verifies the result and builds the TensorRT engine."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from surgery.errors import RequirementError, SurgeryError, VerificationError
from surgery.report import Observer, PassReport

if TYPE_CHECKING:
    from surgery.passes import Context, GraphSurgeonPass, Pass
    from surgery.pipeline.definition import Pipeline
    from surgery.pipeline.engines.building import build_from
    from surgery.pipeline.inspection.auditing import audit_log
    from surgery.pipeline.inspection.comparing import compare_files
    from surgery.pipeline.running.manager import PassManager
    from surgery.pipeline.running.result import Result
    from surgery.storage.load import load_onnx_model
    from surgery.storage.save import save_onnx_model

__version__ = "0.1.0"
__all__ = [
    "Context",
    "GraphSurgeonPass",
    "Observer",
    "Pass",
    "PassManager",
    "PassReport",
    "Pipeline",
    "RequirementError",
    "Result",
    "SurgeryError",
    "VerificationError",
    "audit_log",
    "build_from",
    "compare_files",
    "load_onnx_model",
    "save_onnx_model",
]

# Imported on first use, so that help and mistakes in a pipeline file do not wait for onnx.
_HOMES = {
    "Context": "passes",
    "GraphSurgeonPass": "passes",
    "Pass": "passes",
    "PassManager": "pipeline.running.manager",
    "Pipeline": "pipeline.definition",
    "Result": "pipeline.running.result",
    "audit_log": "pipeline.inspection.auditing",
    "build_from": "pipeline.engines.building",
    "compare_files": "pipeline.inspection.comparing",
    "load_onnx_model": "storage.load",
    "save_onnx_model": "storage.save",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'surgery' has no attribute '{name}'")
        return getattr(importlib.import_module(f"surgery.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
