"""`surgery.Session`: the portable session, opened from a conversion's own files and not from an export."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from surgery.deploy.converted import Converted
from surgery.deploy.simulation import can_simulate, with_rounding, without_rounding
from surgery.graph.scratch import scratch_copy
from surgery.inference import session
from surgery.inference.deployment import Deployment, Stage
from surgery.inference.onnx_runtime import OnnxModel, needs_tensorrt
from surgery.runtime.session import import_onnxruntime


class Session(session.Session):
    """Runs the converted model at `path`, which must have its manifest and its parts beside it.

    `run` takes and gives the original model's tensors by name. The base class describes the other arguments.
    """

    def _load(self, path: str | os.PathLike[str]) -> tuple[Path, Deployment]:
        self._converted = converted = path if isinstance(path, Converted) else Converted.open(path)
        stages = tuple(
            stage if stage.engine is None else replace(stage, engine=str(converted.engine_path(stage)))
            for stage in converted.deployment.stages
        )
        return converted.path.parent, replace(converted.deployment, stages=stages)

    def _loaded(self) -> None:
        del self._converted

    def _open_model(self, stage: Stage, *, rounding: bool) -> OnnxModel:
        if not can_simulate(self._converted, stage):
            raise needs_tensorrt(stage)
        import_onnxruntime()
        with scratch_copy((with_rounding if rounding else without_rounding)(self._converted, stage)) as path:
            return OnnxModel(stage, path, as_written=rounding)
