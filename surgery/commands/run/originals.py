"""Rejects a run whose result would replace the only copy of the model that it came from."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from surgery.deploy.manifest import originals_of
from surgery.errors import SurgeryError, shown
from surgery.passes.base import Pass
from surgery.passes.catalog import Calibrate, ConvertDtype
from surgery.pipeline.definition import Definition
from surgery.pipeline.result import Result
from surgery.storage.leftovers import unchanged
from surgery.storage.paths import same_file


def check_original_survives(pipeline: Definition, model: Path, output: Path) -> None:
    """Checks before a run that only an exact result replaces its input, and that none replaces the input's original."""
    if not same_file(model, output):
        if unchanged(each for each in originals_of(model).items() if same_file(each[0], output)):
            raise SurgeryError(
                f"{shown(output)} is the original that {shown(model)} was made from, and the result would replace "
                "it. Choose another path for the output."
            )
    elif lossy := next(filter(_is_lossy, pipeline.passes), None):
        raise _cannot_replace(model, f"{lossy.title()} cannot be undone")
    elif pipeline.settings.camera is not None:
        raise _cannot_replace(model, "the camera's preprocessing cannot be undone")
    elif not pipeline.settings.verify.enabled:
        raise _cannot_replace(model, "nothing would verify it")


def io_signature(model: ir.Model) -> list[tuple[str | None, ir.DataType | None, list[int | None] | None]]:
    """Returns the name and type of each input and output, and the static sizes of each input."""
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    sizes = {v: [d if isinstance(d, int) and d >= 0 else None for d in v.shape] for v in inputs if v.shape is not None}
    return [(value.name, value.dtype, sizes.get(value)) for value in (*inputs, *graph.outputs)]


def check_is_equivalent(result: Result, signature: object, model: Path) -> None:
    """Checks that a result may replace its input: it is verified, and has the input's I/O `signature`."""
    if io_signature(result.model) != signature:
        raise _cannot_replace(model, "it has different shapes or types at its inputs or outputs")
    if result.verification is None or not result.verification.verified:
        raise _cannot_replace(model, "it is not verified")


def _is_lossy(step: Pass) -> bool:
    if isinstance(step, ConvertDtype):
        return step.to != "keep"
    return step.effect != "exact" or isinstance(step, Calibrate)


def _cannot_replace(model: Path, why: str) -> SurgeryError:
    return SurgeryError(f"The result would replace its input, {shown(model)}, and {why}. Choose another output path.")
