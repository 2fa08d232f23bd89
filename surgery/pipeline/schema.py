"""The JSON Schemas of a pipeline file and of a target file. Unlike a run, they take each key in one spelling only."""

from __future__ import annotations

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from surgery.data.declaration import Data
from surgery.dla.target import Dla, Module, Parser, Rates, Target
from surgery.dla.targets import ALIASES, MODULE_NAMES, TARGET_NAMES
from surgery.dla.targets.loading import FORMAT_VERSION, OPTIONAL_KEYS
from surgery.options import field_help
from surgery.passes.catalog import PASSES
from surgery.pipeline.settings import Settings

Schema = dict[str, Any]
_OWN_PASS = r"^.+:\w+$"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum"}
_TARGET: list[Schema] = [{"enum": [*TARGET_NAMES, *ALIASES]}, {"type": "string", "pattern": r"\.(ya?ml|json)$"}]
_SWITCH: Schema = {"type": "boolean"}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        found = super().model_schema(schema)
        for key, text in field_help(schema["cls"]).items():
            found["properties"][key]["description"] = text
        return found

    def generate_inner(self, schema: Any) -> Schema:
        """A bound that follows a validator keeps pydantic's own name."""
        found = super().generate_inner(schema)
        return {_BOUNDS.get(word, word): value for word, value in found.items()}


def json_schema() -> Schema:
    records = [(record, "validation") for record in (Settings, Data, *PASSES.values())]
    parts = models_json_schema(records, schema_generator=_Untitled)[1]["$defs"]  # type: ignore[arg-type]
    root = parts.pop(Settings.__name__)
    samples = {"type": "string"}, _part(Data)
    for record, key, forms in (  # where a validator reads more than the field's type says
        (root, "target", _TARGET),
        (root, "passes", [{"type": "array", "items": _entry()}]),
        (root, "data", samples),
        (root, "camera", [{"enum": ["rgb", "bgr"]}, {"$ref": "#/$defs/Camera"}]),
        (root, "on", [{"type": "string"}, {"$ref": "#/$defs/On"}]),
        (root, "verify", [_SWITCH, {"$ref": "#/$defs/Verify"}]),
        (root, "build", [_SWITCH, {"$ref": "#/$defs/Build"}]),
        (parts["Verify"], "test_data", samples),
        (parts["Save"], "external_data", [_SWITCH, {"const": "auto"}]),
    ):
        about = {word: value for word, value in record["properties"][key].items() if word in ("description", "default")}
        record["properties"][key] = about | {"anyOf": [*forms, {"type": "null"}]}
    return {"$schema": _Untitled.schema_dialect, **root, "title": "A dla-surgery pipeline", "$defs": parts}


def target_schema() -> Schema:
    """A target file takes every key that it does not give from its base, so only an entry's op is required."""
    root = Target.model_json_schema(schema_generator=_Untitled)
    for record in (root, *(root["$defs"][each.__name__] for each in (Dla, Parser, Rates, Module))):
        del record["required"]
    for key in root["$defs"]["Parser"]["properties"].values():
        if key.get("type") == "array":
            listed = {word: key.pop(word) for word in ("type", "items", "uniqueItems")}
            edits = {"type": "object", "properties": {"add": listed, "remove": listed}, "additionalProperties": False}
            key["anyOf"] = [listed, edits]
    module = root["properties"]["module"]
    module["anyOf"] = [{"$ref": module.pop("$ref")}, {"enum": list(MODULE_NAMES)}]
    for name in OPTIONAL_KEYS:
        root["properties"][name]["anyOf"].append({"const": False})
    root["properties"] = {
        "version": {"enum": [1, FORMAT_VERSION], "description": "The format of this file."},
        "base": {"anyOf": _TARGET, "description": "The target that gives every key which this file does not."},
    } | root["properties"]
    return {"$schema": _Untitled.schema_dialect, **root, "title": "A dla-surgery target"}


def _part(record: type) -> Schema:
    return {"$ref": f"#/$defs/{record.__name__}"}


def _entry() -> Schema:
    """A pass's name, alone or with its options."""
    names = [{"const": name, "description": inspect.cleandoc(each.__doc__ or "")} for name, each in PASSES.items()]
    with_options = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": 1,
        "properties": {name: {"anyOf": [_part(each), {"type": "null"}]} for name, each in PASSES.items()},
        "patternProperties": {_OWN_PASS: {"type": ["object", "null"]}},
        "additionalProperties": False,
    }
    return {"anyOf": [*names, {"type": "string", "pattern": _OWN_PASS}, with_options]}
