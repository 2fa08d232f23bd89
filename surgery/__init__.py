"""Rewrites ONNX models for NVIDIA's DLA, verifies the result and builds the TensorRT engine."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from surgery.errors import RequirementError, SurgeryError, VerificationError
from surgery.report import Observer, PassReport
from surgery.version import __version__ as __version__

if TYPE_CHECKING:
    from surgery.commands.audit import audit_log
    from surgery.commands.build import build_from
    from surgery.commands.compare import compare_files
    from surgery.commands.pipeline import Pipeline
    from surgery.deploy.session import Session
    from surgery.passes import Context, GraphSurgeonPass, Pass
    from surgery.pipeline.manager import PassManager
    from surgery.pipeline.result import Result
    from surgery.storage.load import load_onnx_model
    from surgery.storage.save import save_onnx_model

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
    "Session",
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
    "Pipeline": "commands.pipeline",
    "Result": "pipeline.result",
    "Session": "deploy.session",
    "audit_log": "commands.audit",
    "build_from": "commands.build",
    "compare_files": "commands.compare",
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
