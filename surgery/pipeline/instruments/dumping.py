"""Saves the model after each pass, for a look at it in Netron."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import onnx_ir as ir

from surgery.errors import SurgeryError, brief, shown
from surgery.passes.base import Pass
from surgery.passes.final import FinalPass, RunContext
from surgery.pipeline.instruments.base import Instrument
from surgery.report import Observer
from surgery.storage.save import save_onnx_model


class DumpPasses(Instrument):
    """The dumps stay when a run fails, as that is when they are needed. They never replace an earlier file."""

    def __init__(self, folder: Path, model: ir.Model, observer: Observer) -> None:
        try:
            folders = itertools.chain([folder], (folder / f"run-{number}" for number in itertools.count(2)))
            self._folder = next(each for each in folders if not any(each.glob("[0-9][0-9]*-*.onnx*")))
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as problem:
            raise SurgeryError(
                f"Cannot save the passes' models in {folder}: {brief(problem)}. Name another folder."
            ) from None
        self._numbers = itertools.count()
        self._save("input", model)
        observer.notice(f"The model is saved after each pass in {shown(self._folder)}.")

    def after_pass(self, step: Pass, model: ir.Model, context: RunContext) -> None:
        self._save(step.title(), model)

    def after_final_pass(self, step: FinalPass, model: ir.Model, context: RunContext) -> None:
        if step.edits_model:
            self._save(step.title(), model)

    def _save(self, title: str, model: ir.Model) -> None:
        name = re.sub(r"[^\w-]+", "-", title)[:60]
        save_onnx_model(model, self._folder / f"{next(self._numbers):02}-{name}.onnx")
