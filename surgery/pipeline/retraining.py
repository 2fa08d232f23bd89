"""Keeping a checkpoint out of a model that has been transformed, and saying where it belongs."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from surgery.errors import SurgeryError
from surgery.passes.load import FROM_THE_SOURCE, transformed
from surgery.passes.weight_passes import transforming
from surgery.pipeline.manifest import manifest_path
from surgery.storage.load import Source
from surgery.storage.paths import same_file
from surgery.weights.record import passes_on_record


def refuse_if_transformed(source: Source) -> None:
    """The model's own record tells. So does its manifest, which is all that the first releases left."""
    passes, origin = _from_the_manifest(source)
    if not (done := transforming([*passes_on_record(source.model), *passes])):
        return
    cure = FROM_THE_SOURCE
    if origin is not None:
        where = "a new export, as it has replaced its source" if same_file(origin, source.path) else None
        cure = (
            f"Load the checkpoint into {where or f'its source, {_shown(origin)}'}, and run its pipeline again, "
            f"which {_shown(manifest_path(source.path))} records. "
            "In a pipeline file, make load-weights the first pass."
        )
    raise SurgeryError(f"{transformed(_shown(source.path), done)} {cure}")


def _from_the_manifest(source: Source) -> tuple[list[str], Path | None]:
    """Its passes and its source, if it can be read and is this very model's."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads(manifest_path(source.path).read_bytes())
        if manifest["output"]["sha256"] == source.sha256:
            return [str(each["name"]) for each in manifest["passes"]], source.path.parent / manifest["source"]["path"]
    return [], None


def _shown(path: Path) -> str:
    path = Path(os.path.normpath(path))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
