"""What an earlier release wrote, or was given, still opens."""

import json
import shutil
from pathlib import Path

import pytest

from surgery import Pipeline, SurgeryError
from surgery.pipeline.manifest import BuildNeeds, read_build_needs, read_quantization
from surgery.storage.load import load_source


@pytest.fixture
def v1(folder):
    shutil.copytree(Path(__file__).parent / "stored/v1", "v1")
    return folder / "v1"


def test_a_version_1_pipeline_runs_and_its_manifest_keeps_every_key(surgery, v1):
    stored = json.loads((v1 / "net.manifest.json").read_text())
    done = surgery("run", v1 / "pipeline.yaml", "--set", "build=false")
    assert done.status == 0, done.err
    written = json.loads((v1 / "net.manifest.json").read_text())
    assert written.keys() >= stored.keys() - {"engine"}
    assert (written["source"], written["build"]) == (stored["source"], stored["build"])


def test_a_version_1_manifest_gives_a_build_its_pins(v1):
    assert read_build_needs(load_source(v1 / "net.onnx")) == BuildNeeds("orin-jp6.0", ("b", "c"), ("b",))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"gpu_nodes"', '"nodes"'), "it has no 'gpu_nodes'"),
        (lambda text: text[:100], "Cannot read the manifest"),
        (lambda _: "[]", "Cannot read the manifest"),
    ],
)
def test_an_unreadable_manifest_is_never_ignored(v1, damage, message):
    manifest = v1 / "net.manifest.json"
    manifest.write_text(damage(manifest.read_text()))
    with pytest.raises(SurgeryError, match=message):
        read_build_needs(load_source(v1 / "net.onnx"))


def test_a_manifest_for_another_model_is_refused(v1):
    shutil.copy(v1 / "in.onnx", v1 / "net.onnx")
    with pytest.raises(SurgeryError, match="another version of net"):
        read_build_needs(load_source(v1 / "net.onnx"))


def test_a_version_1_int8_run_gives_a_build_its_scales_and_runs_again(surgery):
    shutil.copytree(Path(__file__).parent / "stored/v1-int8", "v1")
    source = load_source("v1/net.onnx")
    stored = read_quantization(source, read_build_needs(source))
    assert (stored.int8_nodes, stored.fp16_nodes, list(stored.scales)) == (("a", "y"), ("b",), list("xaby"))
    assert Pipeline.from_yaml("v1/pipeline.yaml").run().int8.scales == pytest.approx(stored.scales, rel=0.02)
