"""A throwaway copy of a model on disk, for tools that want a path."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from surgery.errors import SurgeryError, brief
from surgery.graph import wire
from surgery.graph.outline import Outline


@contextlib.contextmanager
def scratch_copy(outline: Outline) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        with scratch_errors():
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="surgery-", ignore_cleanup_errors=True))
            )
            for name, pieces in zip(("model.onnx", "weights"), wire.external(outline, "weights"), strict=True):
                with (folder / name).open("wb") as file:
                    file.writelines(wire.chunks(pieces))
        yield folder / "model.onnx"


@contextlib.contextmanager
def scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise SurgeryError(
            f"Cannot write a temporary file: {brief(problem)}. Set TMPDIR to a folder with room for the model."
        ) from None
