"""The `export` command, which writes what an application needs to run a converted model."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from surgery.commands.application import RECOGNIZED_ON, declared_task, preprocessing_of, samples_for, task_for
from surgery.data.dataset import Dataset
from surgery.data.declaration import Preprocessing, implies_yolo
from surgery.deploy.converted import Converted
from surgery.deploy.export.contents import Export
from surgery.deploy.export.cpp import for_cpp
from surgery.deploy.export.deepstream import for_deepstream
from surgery.deploy.export.folder import RECORD, write_export
from surgery.deploy.export.python import for_python
from surgery.deploy.export.triton import for_triton
from surgery.deploy.export.ultralytics import for_ultralytics
from surgery.deploy.session import Session
from surgery.deploy.simulation import can_simulate
from surgery.errors import SurgeryError
from surgery.report import Observer
from surgery.storage.paths import as_path
from surgery.storage.transaction import check_destination
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.detection import Detection

_WRITERS = {"python": for_python, "cpp": for_cpp, "triton": for_triton, "ultralytics": for_ultralytics}


def export_model(
    model: str, output: str, *, kind: str, dla_core: int | None, data: str | None, preprocess: Mapping[str, str],
    task: str | None, observer: Observer,
) -> list[Path]:  # fmt: skip
    """Returns the export's files, the README first."""
    if kind in _WRITERS and (data or preprocess or task):
        raise SurgeryError(f"--data, --preprocess and --task are only for deepstream. Leave them out for {kind}.")
    if not output:
        raise SurgeryError("The output is empty. Name a folder.")
    folder = as_path(os.path.join(output, RECORD)).parent
    check_destination(folder / RECORD)
    observer.working("Loading the model")
    converted = Converted.open(model)
    if dla_core is not None and converted.needs.target.dla is None:
        raise SurgeryError(f"Target {converted.needs.target.name} has no DLA. Leave --dla-core out.")
    deployment = converted.deployment
    export = Export(converted, deployment if dla_core is None else replace(deployment, dla_core=dla_core))
    if kind in _WRITERS:
        _WRITERS[kind](export)
    else:
        preprocessing, declared = preprocessing_of(converted, preprocess), declared_task(converted, task)
        recognize = functools.partial(_recognize, converted, data, preprocessing, declared, observer)
        for_deepstream(export, preprocessing, recognize)
    observer.working("Writing the export")
    files = write_export(export, kind, folder)
    for sentence in export.notices:
        observer.notice(sentence)
    return files


def _recognize(
    converted: Converted, data: str | None, preprocessing: Preprocessing, declared: str, observer: Observer
) -> AnyTask | None:
    """Runs the model on a few samples, or on noise, to see what its outputs are."""
    if declared == "none" or not can_simulate(converted, converted.deployment.stages[0]):
        return None
    with contextlib.ExitStack() as stack:
        dataset = None if data is None else stack.enter_context(contextlib.closing(Dataset(data, preprocessing)))
        session = stack.enter_context(Session(converted, backend="onnxruntime", rounding=False))
        samples = list(itertools.islice(samples_for(converted, dataset), RECOGNIZED_ON))
        outputs = [session.run(feeds) for feeds in samples]
    task = task_for(converted, samples[0], outputs, declared)
    if isinstance(task, Detection) and not implies_yolo(converted.whole.model.metadata_props):
        if not any(level.box.any() for each in outputs for level in task.head.levels(each, 0)):
            raise SurgeryError(
                f"The model finds nothing in {'the samples' if data else 'noise'}, so it is not clear how it writes a "
                "box. Give --data with a picture in which it finds something."
            )
    if task is not None:
        doubt = "Check that." if data else "If that is wrong, give --data with a few pictures."
        observer.notice(f"Judging by {'the samples' if data else 'noise'}, {task.assumed}. {doubt}")
    return task
