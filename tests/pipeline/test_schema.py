"""An editor with the JSON Schema accepts what we write, and underlines what a run would reject."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from surgery import Pipeline, SurgeryError
from tests.pipeline.test_file import FULL, HEAD
from tests.test_manual import DOCS, as_an_editor_reads

SCHEMA = json.loads((DOCS / "pipeline.schema.json").read_text())


def test_the_command_prints_a_valid_schema(surgery):
    assert json.loads(surgery("schema").out) == SCHEMA
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


def test_every_pipeline_that_we_write_is_accepted(surgery):
    flags = [
        "",
        "--on local",
        "--approximate --split --standalone",
        "--precision int8 --min-snr 25 --data . --preprocess imagenet",
    ]
    texts = [FULL, *(surgery("init", "net.onnx", *each.split()).out for each in flags)]
    texts += [
        path.read_text()
        for path in (*Path(__file__).parent.rglob("pipeline.yaml"), DOCS.parent / "examples/pipeline.yaml")
    ]
    texts += ["verify: false\nbuild: true\nshapes: {x: 1x3}\nfrozen: a\ntarget: orin\npasses: ['a.py:B', simplify: ]"]
    for data in map(as_an_editor_reads, texts):
        jsonschema.validate({"input": "a", "output": "b"} | data, SCHEMA)


@pytest.mark.parametrize(
    "text",
    [
        "pases: []",
        "target: nano",
        "passes: [simplfy]",
        "passes: [convert-dtype: {to: int4}]",
        "passes: [convert-dtype: {too: fp16}]",
        "passes: [approximate: {margin: 0}]",
        "passes: [load-weights: {}]",
        "verify: {tolerance: -1}",
        "data: {preset: yolo}",
        "build: {memory: {sram: 1}}",
    ],
)
def test_a_mistake_is_one_to_both(text):
    data = yaml.safe_load(HEAD + text)
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(data)
    with pytest.raises(SurgeryError):
        Pipeline.from_dict(data)
