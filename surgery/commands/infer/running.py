"""Opens the session, and then checks, predicts and times as the flags ask."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from surgery.commands.application import declared_task, preprocessing_of, samples_for
from surgery.commands.infer.checking import GoldenCheck, check_against_golden
from surgery.commands.infer.predicting import Predictions, Predictor
from surgery.commands.infer.timing import Timing, time_session
from surgery.data.dataset import Dataset
from surgery.data.declaration import Data, Preprocessing
from surgery.deploy.companions import INPUTS, OUTPUTS, beside, manifest_path
from surgery.deploy.converted import Converted
from surgery.deploy.manifest import LatencyRecord
from surgery.deploy.session import Session
from surgery.errors import SurgeryError
from surgery.inference.engine_files import RECORD_SUFFIX
from surgery.report import Observer
from surgery.storage.paths import as_path, check_distinct
from surgery.storage.transaction import check_destination, write_files
from surgery.verify.exchange import encode_outputs


@dataclass(frozen=True)
class Inferred:
    backend: str
    description: str
    predictions: Predictions
    golden: GoldenCheck | None
    timing: Timing | None
    estimate: LatencyRecord | None

    def summary(self) -> dict[str, Any]:
        task, golden = self.predictions.task, self.golden
        predictions = [
            {"name": name, "caption": each.caption, "points": each.points}
            | {"boxes": [{"corners": box.corners, "title": box.title} for box in each.boxes]}
            for name, each in self.predictions.overlays
        ]
        return {
            "backend": self.backend,
            "description": self.description,
            "samples": self.predictions.samples,
            "task": task and {"name": task.name, "assumed": task.assumed},
            "predictions": predictions,
            "golden": golden and {"passed": not golden.failures, **asdict(golden)},
            "timing": self.timing and asdict(self.timing),
        }


def infer(
    model: str, *, data: str | None, preprocess: Mapping[str, str], task: str | None, draw: str | None,
    save_outputs: str | None, golden: bool | None, runs: int, backend: str, dla_cores: Sequence[int],
    engines: Sequence[str], rounding: bool, observer: Observer,
) -> Inferred:  # fmt: skip
    """With `golden` as None, the golden check runs if the conversion has golden files."""
    for flag, given in (("--draw", draw), ("--save-outputs", save_outputs), ("--preprocess", preprocess)):
        if given and data is None:
            raise SurgeryError(f"{flag} needs samples. Name pictures or arrays with --data.")
    folder = None if draw is None else Path(os.path.expanduser(draw)).absolute()
    saved = None if save_outputs is None else as_path(save_outputs)
    for path in filter(None, (saved, folder and folder / "picture")):
        check_destination(path)
    observer.working("Loading the model")
    converted = Converted.open(model)
    options: dict[str, Any] = {"dla_cores": dla_cores or None, "engines": engines or None, "rounding": rounding}
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session(converted, backend=backend, **options))
        predictions, check, golden_feeds = Predictions(), None, None
        declared, dataset = declared_task(converted, task), None
        if data is not None:
            source = Data.parse({**preprocess, "path": data}, "--preprocess")
            own = {key: value for key, value in preprocess.items() if key in Preprocessing.model_fields}
            dataset = stack.enter_context(contextlib.closing(Dataset(source, preprocessing_of(converted, own))))
            if dataset.notice:
                observer.notice(dataset.notice)
        if saved is not None:
            _check_replaces_nothing(saved, converted.path, dataset)
        if golden is None and converted.manifest.golden is not None:
            if not (golden := beside(converted.path, OUTPUTS).exists()):
                observer.notice("The golden files are not beside the model, so the outputs are not checked.")
        if golden:
            observer.working("Checking the golden outputs")
            check, golden_feeds = check_against_golden(converted, session)
        if data is not None and dataset is not None:
            predictor = Predictor(converted, session, dataset, Path(os.path.expanduser(data)).absolute(), folder)
            predictions = predictor.predict(declared, observer, keep_outputs=saved is not None)
        if saved is not None:
            write_files({saved: encode_outputs({session.backend: predictions.outputs})})
            predictions.files.append(saved)
        timing = None
        if runs:
            observer.working("Timing")
            feeds = golden_feeds if golden_feeds is not None and not dataset else next(samples_for(converted, dataset))
            session.run(feeds)
            timing = time_session(session, feeds, runs)
        return Inferred(session.backend, str(session), predictions, check, timing, converted.manifest.latency)


def _check_replaces_nothing(saved: Path, model: Path, dataset: Dataset | None) -> None:
    if saved.suffix.lower() != ".json" or saved.name.endswith(RECORD_SUFFIX):
        raise SurgeryError(f"The outputs are Polygraphy's JSON, and cannot be saved as {saved.name}. Use NAME.json.")
    read = {manifest_path(model): "the manifest"}
    read |= {beside(model, suffix): "a golden file" for suffix in (INPUTS, OUTPUTS)}
    check_distinct({"the outputs": saved}, read | dict.fromkeys(dataset.files if dataset else (), "the data"))
