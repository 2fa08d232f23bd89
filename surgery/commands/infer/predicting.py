"""Runs the samples through a session, reads the outputs as the model's task, and draws them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from surgery.commands.application import RECOGNIZED_ON, inputs_of, samples_for, task_for, widened
from surgery.commands.infer.drawing import SUFFIX, drawing_paths, drawn, on_the_picture
from surgery.commands.overlays import Overlay, input_picture, overlay_of
from surgery.data.dataset import Dataset
from surgery.data.images import fitted_place, format_of, upright
from surgery.deploy.converted import Converted
from surgery.deploy.session import Session
from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.report import Observer
from surgery.storage.transaction import write_files
from surgery.verify.tasks.base import AnyTask

Tensors = Mapping[str, Array]


@dataclass
class Predictions:
    samples: int = 0
    task: AnyTask | None = None
    overlays: list[tuple[str, Overlay]] = field(default_factory=list)  # by picture, without the masks
    outputs: list[Tensors] = field(default_factory=list)  # only if they are to be saved
    files: list[Path] = field(default_factory=list)


class Predictor:
    def __init__(
        self, converted: Converted, session: Session, dataset: Dataset, root: Path, folder: Path | None
    ) -> None:
        """`root` is the dataset's own path, and `folder` is where to draw."""
        self._session, self._dataset, self._root, self._folder = session, dataset, root, folder
        self._converted, self._inputs = converted, inputs_of(converted)
        self._batches = dataset.batches(self._inputs) if len(self._inputs) == 1 else []
        self._paths = drawing_paths(dataset.files, root, folder) if folder and self._batches else {}
        read = set(map(os.path.realpath, dataset.files))
        if clash := next((path for path in self._paths.values() if os.path.realpath(path) in read), None):
            raise SurgeryError(f"{clash} is a sample, and a drawing would replace it. Draw into another folder.")

    def predict(self, declared: str, observer: Observer, *, keep_outputs: bool) -> Predictions:
        session, found = self._session, Predictions()
        runs = ((feeds, session.run(feeds)) for feeds in samples_for(self._converted, self._dataset))
        first = list(itertools.islice(runs, RECOGNIZED_ON))
        found.task = task_for(self._converted, first[0][0], [outputs for _, outputs in first], declared)
        if found.task is None and self._folder is not None:
            raise SurgeryError("There is nothing to draw, as the model's task is not recognized. Name it with --task.")
        for feeds, outputs in itertools.chain(first, runs):
            observer.working("Running", found.samples)
            found.outputs += [outputs] * keep_outputs
            for item, file, overlay in self._overlays(found.task, found.samples, outputs):
                name = f"sample-{found.samples}-{item}" if file is None else self._name_of(file)
                picture, overlay = self._on_its_picture(file, feeds, item, overlay)
                found.overlays.append((name, replace(overlay, mask=None)))
                if self._folder is not None:
                    if picture is None:
                        raise SurgeryError("The model has no image input to draw on. Leave --draw out.")
                    found.files.append(self._folder / f"{name}{SUFFIX}" if file is None else self._paths[file])
                    write_files({found.files[-1]: drawn(picture, overlay)})
            found.samples += 1
        return found

    def _name_of(self, file: Path) -> str:
        return file.name if file == self._root else file.relative_to(self._root).as_posix()

    def _overlays(
        self, task: AnyTask | None, sample: int, outputs: Tensors
    ) -> Iterator[tuple[int, Path | None, Overlay]]:
        """Yields each item of a batch with its picture, except for the items that only fill the last batch."""
        files = self._batches[sample] if self._batches else itertools.repeat(None)
        if task is not None:
            for item, (file, prediction) in enumerate(zip(files, task.predictions(widened(outputs)), strict=False)):
                yield item, file, overlay_of(task, prediction)

    def _on_its_picture(
        self, file: Path | None, feeds: Tensors, item: int, overlay: Overlay
    ) -> tuple[Image.Image | None, Overlay]:
        """Returns the picture itself, or for an array what the model saw, and the overlay in that one's pixels."""
        if file is not None:
            picture, preprocessing = upright(file, "RGB"), self._dataset.preprocessing
            fmt = format_of(self._inputs[0], preprocessing)
            place = fitted_place(picture.size, preprocessing, fmt)
            return picture, on_the_picture(overlay, picture.size, (fmt.width, fmt.height), place)
        is_bgr = any(camera.order == "bgr" for camera in self._converted.manifest.camera)
        if (pixels := input_picture(feeds, item, bgr=is_bgr)) is None:
            return None, overlay
        picture = Image.fromarray(pixels)
        return picture, on_the_picture(overlay, picture.size, picture.size, ((0, 0), picture.size))
