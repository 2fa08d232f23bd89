"""Rejects loading a checkpoint into a model that has been transformed, and says which model to load it into."""

from __future__ import annotations

import os
from pathlib import Path

from surgery.deploy.companions import manifest_path
from surgery.deploy.manifest import Manifest
from surgery.errors import SurgeryError, shown
from surgery.passes.weight_passes import FROM_THE_SOURCE, transformed_message, weight_changing_passes
from surgery.storage.load import Source
from surgery.storage.paths import same_file
from surgery.weights.record import passes_on_record


def check_not_transformed(source: Source) -> None:
    """Raises if the model's metadata, or its manifest (all that the first releases wrote), shows a transformation."""
    passes, origin = _from_the_manifest(source)
    if not (done := weight_changing_passes([*passes_on_record(source.model), *passes])):
        return
    model, fix = Path(os.path.normpath(source.path)), FROM_THE_SOURCE
    if origin is not None:
        where = f"its source, {shown(Path(os.path.normpath(origin)))}"
        if same_file(origin, source.path):
            where = "a new export, as it has replaced its source"
        fix = (
            f"Load the checkpoint into {where}, and run its pipeline again, "
            f"which {shown(manifest_path(model))} records. In a pipeline file, make load-weights the first pass."
        )
    raise SurgeryError(f"{transformed_message(str(shown(model)), done)} {fix}")


def _from_the_manifest(source: Source) -> tuple[list[str], Path | None]:
    """Returns the manifest's pass names and source path, if it is readable and belongs to this model."""
    manifest = Manifest.if_readable(source.path)
    if manifest is None or manifest.output.sha256 != source.sha256:
        return [], None
    return [each.name for each in manifest.passes], source.path.parent / manifest.source.path
