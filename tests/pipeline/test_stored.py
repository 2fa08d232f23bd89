"""What an earlier release wrote, or was given, still opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import Pipeline, SurgeryError
from surgery.deploy.manifest import Manifest
from surgery.deploy.needs import BuildNeeds, read_build_needs, read_quantization
from surgery.dla.targets.loading import load_target
from surgery.storage.load import load_source
from tests.models import noise, run, weights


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


def test_a_version_1_manifest_gives_a_build_its_constraints(v1):
    assert read_build_needs(load_source(v1 / "net.onnx")) == BuildNeeds(load_target("orin-jp6.0"), ("b", "c"), ("b",))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"gpu_nodes"', '"nodes"'), "it has no 'build.gpu_nodes'"),
        (lambda text: text[:100], "Cannot read the manifest"),
        (lambda _: "[]", "Cannot read the manifest"),
    ],
)
def test_an_unreadable_manifest_is_never_ignored(v1, damage, message):
    manifest = v1 / "net.manifest.json"
    manifest.write_text(damage(manifest.read_text()))
    with pytest.raises(SurgeryError, match=message):
        read_build_needs(load_source(v1 / "net.onnx"))


def test_a_manifest_for_another_model_is_rejected(v1):
    shutil.copy(v1 / "in.onnx", v1 / "net.onnx")
    with pytest.raises(SurgeryError, match="another version of net"):
        read_build_needs(load_source(v1 / "net.onnx"))


def test_a_version_1_int8_run_gives_a_build_its_scales_and_runs_again(surgery):
    shutil.copytree(Path(__file__).parent / "stored/v1-int8", "v1")
    source = load_source("v1/net.onnx")
    stored = read_quantization(source, read_build_needs(source))
    assert (stored.int8_nodes, stored.fp16_nodes, list(stored.scales)) == (("a", "y"), ("b",), list("xaby"))
    assert Pipeline.from_yaml("v1/pipeline.yaml").run().int8.scales == pytest.approx(stored.scales, rel=0.02)


def test_a_version_1_record_parts_aliases_and_repeats_a_transposition(surgery):
    shutil.copytree(Path(__file__).parent / "stored/v1-weights", "v1")
    stored = json.loads(Path("v1/net.manifest.json").read_text())["weights"]
    assert json.loads(surgery("weights", "list", "v1/net.onnx", "--json").out)["weights"] == stored
    new = {"fc.weight": noise(4, 4)} | dict(zip(("fc.bias", "gain.weight", "out.bias"), noise(3, 4), strict=True))
    np.savez("new.npz", **new)
    assert surgery("weights", "load", "v1/net.onnx", "new.npz", "-o", "out.onnx").status == 0
    x = noise(2, 4)
    wanted = (x @ new["fc.weight"].T + new["fc.bias"]) * new["gain.weight"] - new["out.bias"]
    np.testing.assert_allclose(run(onnx.load("out.onnx"), {"x": x})[0], wanted, rtol=1e-5)
    assert surgery("run", "v1/pipeline.yaml").status == 0


def test_a_model_from_before_the_record_is_known_as_transformed_by_its_manifest(surgery, v1):
    np.savez("new.npz", **weights(onnx.load(v1 / "net.onnx")))
    done = surgery("weights", "load", v1 / "net.onnx", "new.npz", "-o", "out.onnx")
    assert (done.status, "its source, v1/in.onnx" in done.err) == (2, True)


def test_a_version_1_run_in_standalone_parts_gives_each_part_its_options(surgery):
    shutil.copytree(Path(__file__).parent / "stored/v1-standalone", "v1")
    source = load_source("v1/net.0.dla.onnx")
    needs = read_build_needs(source)
    assert (needs.part, needs.halves, needs.shared) == ("dla", ("x", "y"), {"b": "fp16:chw16"})
    assert needs.options.stored() == {
        "dla_core": 1,
        "standalone": True,
        "input_format": "int8:dla_hwc4",
        "memory": {"dla_sram": "524288B"},
        "timing_cache": str(Path("v1/orin.cache").absolute()),
    }
    assert read_quantization(source, needs).int8_nodes == ("a", "b")
    stored = json.loads(Path("v1/net.manifest.json").read_text())
    assert surgery("run", "v1/pipeline.yaml").status == 0
    assert json.loads(Path("v1/net.manifest.json").read_text())["io"] == stored["io"]


def test_a_version_1_run_without_the_gpu_keeps_its_cpu_part_and_its_camera(surgery):
    shutil.copytree(Path(__file__).parent / "stored/v1-no-gpu", "v1")
    stored = json.loads(Path("v1/net.manifest.json").read_text())
    estimate = json.loads(surgery("estimate", "v1/net.onnx", "--json").out)
    assert (estimate["gpu_ms"], estimate["cpu_ms"] > 0) == (0, True)
    assert read_build_needs(load_source("v1/net.0.dla.onnx")).part == "dla"
    assert surgery("run", "v1/pipeline.yaml").status == 0
    written = json.loads(Path("v1/net.manifest.json").read_text())
    assert (written["camera"], [part["device"] for part in written["parts"]]) == (stored["camera"], ["dla", "cpu"])


def test_what_a_double_of_a_board_has_taught_opens_and_is_followed(surgery):
    shutil.copytree(Path(__file__).parent / "stored/v2-learned", "v2")
    target, manifest = load_target("v2/net.target.yaml"), Manifest.beside(Path("v2/net.onnx"))
    assert [each.describe().removeprefix("the board's DLA ") for each in target.dla.rejects] == [
        "cannot compile any Sigmoid in INT8",
        "does not support Add (operand constant) without GPU fallback",
        "does not support Conv (window 4 or more)",
        "miscomputes every Softmax",
    ]
    assert list(map(str, target.dla.accepts)) == ["Clip (low -1, high 1)"]
    assert (manifest.board.measured_ms, manifest.board.placement_seen) == (0.4536, True)
    assert read_build_needs(load_source("v2/net.onnx")).target.dla == target.dla
    result = Pipeline.from_yaml("v2/pipeline.yaml", ["on=null", "target=net.target.yaml"]).run()
    assert (result.gpu_nodes, len(result.placement.loadables)) == ({"y"}, 1)
