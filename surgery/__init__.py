"""Rewrites ONNX models for NVIDIA's DLA, verifies the result and builds the TensorRT engine."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from surgery.errors import RequirementError, SurgeryError, VerificationError
from surgery.report import Observer, PassReport

if TYPE_CHECKING:
    from surgery.passes import Context, GraphSurgeonPass, Pass
    from surgery.pipeline.auditing import audit_log
    from surgery.pipeline.building import build_from
    from surgery.pipeline.comparing import compare_files
    from surgery.pipeline.definition import Pipeline
    from surgery.pipeline.manager import PassManager, Result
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
    "PassManager": "pipeline.manager",
    "Pipeline": "pipeline.definition",
    "Result": "pipeline.manager",
    "audit_log": "pipeline.auditing",
    "build_from": "pipeline.building",
    "compare_files": "pipeline.comparing",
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
