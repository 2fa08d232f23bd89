"""Stores weight provenance in the graph's metadata, so that it always travels with the model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal

import onnx_ir as ir
from pydantic import BaseModel, ConfigDict, ValidationError

from surgery.errors import SurgeryError
from surgery.graph.provenance import PROVENANCE, Provenance, provenance_or_own
from surgery.graph.weights import weights

KEY = "dla-surgery.weights"
FORMAT_VERSION = 1


class _Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)
    sources: tuple[str, ...] = ()
    passes: tuple[str, ...] = ()
    exported_as: str | None = None
    form: Literal["folded", "pieced"] | tuple[int, ...] | None = None
    aliases: dict[str, _Entry] = {}
    readers: tuple[tuple[str, int], ...] = ()

    def provenance(self) -> Provenance:
        aliases = {name: alias.provenance() for name, alias in self.aliases.items()}
        return Provenance(self.sources, self.passes, self.exported_as, self.form, aliases, self.readers)


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)
    version: Literal[1]
    passes: tuple[str, ...]
    weights: dict[str, _Entry]


def read_record(model: ir.Model) -> tuple[str, ...]:
    """Annotates every weight with its provenance. Returns the passes that the model has been through."""
    record = _parse(model)
    for value in weights(model.graph):
        entry = record.weights.get(value.name or "")
        PROVENANCE.set(value, Provenance.exported(value.name or "") if entry is None else entry.provenance())
    return record.passes


def passes_on_record(model: ir.Model) -> tuple[str, ...]:
    return _parse(model).passes


def _parse(model: ir.Model) -> _Record:
    if KEY not in model.graph.metadata_props:
        return _Record.model_construct(version=1, passes=(), weights={})
    try:
        return _Record.model_validate_json(model.graph.metadata_props[KEY])
    except ValidationError as problem:
        if any(error["loc"] == ("version",) and error["type"] == "literal_error" for error in problem.errors()):
            raise SurgeryError("A later release of dla-surgery wrote this model. Upgrade dla-surgery.") from None
        raise SurgeryError(
            f"The model's metadata '{KEY}', which says what was done to its weights, is damaged. "
            "Start again from the exported model."
        ) from None


def write_record(model: ir.Model, passes: Sequence[str]) -> None:
    """Stores the provenance of the changed weights. It holds no path or hash, so equal inputs give equal bytes."""
    if not passes:
        return
    entries = {}
    for value in weights(model.graph):
        if (provenance := provenance_or_own(value)).passes or provenance.aliases:
            aliases = {name: summary(each) | {"readers": each.readers} for name, each in provenance.aliases.items()}
            entries[value.name] = summary(provenance) | ({"aliases": aliases} if aliases else {})
    record = {"version": FORMAT_VERSION, "passes": list(passes), "weights": entries}
    model.graph.metadata_props[KEY] = json.dumps(record, separators=(",", ":"), sort_keys=True)


def summary(provenance: Provenance) -> dict[str, Any]:
    aliases = list(provenance.aliases) or None
    optional = {"exported_as": provenance.exported_as, "form": provenance.form, "aliases": aliases}
    given = {key: item for key, item in optional.items() if item is not None}
    return {"sources": list(provenance.sources), "passes": list(provenance.passes)} | given
