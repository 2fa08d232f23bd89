"""`Pipeline`, which is how Python runs a pipeline file. Importing this does not import onnx."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surgery.documents.document import Document
from surgery.options import OptionError
from surgery.pipeline.definition import Definition, read_document, validate
from surgery.report import Observer

if TYPE_CHECKING:
    from surgery.pipeline.result import Result


class Pipeline(Definition):
    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Pipeline:
        """Reads a pipeline file. `overrides` are `KEY=VALUE`, as `--set` takes them."""
        path = Path(os.path.expanduser(path))
        return cls.from_document(read_document(path, overrides), path)

    @classmethod
    def from_document(cls, document: Document, path: Path) -> Pipeline:
        try:
            return cls(*validate(document.data, path.absolute().parent), path.absolute().parent, path.absolute())
        except OptionError as problem:
            raise document.explain(problem) from None

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], folder: str | os.PathLike[str] = ".") -> Pipeline:
        """Makes a pipeline from the keys of a pipeline file. `passes` may also hold `Pass` objects and functions."""
        return cls(*validate(settings, Path(folder).absolute()), Path(folder).absolute())

    def run(self, observer: Observer | None = None) -> Result:
        """Loads the model, runs the passes, verifies, builds and saves. If any step fails, no file changes."""
        if self.settings.on is not None:
            from surgery.commands.learn.adapting import adapt

            return adapt(self, observer or Observer())
        from surgery.commands.run.execution import execute

        return execute(self, observer or Observer())
