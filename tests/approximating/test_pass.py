"""The pass in a pipeline: what it leaves exact, what it reports, and how it is verified."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import PassManager, SurgeryError, VerificationError
from tests.approximating.helpers import EVERYTHING
from tests.models import noise, parse
from tests.verify.test_verification import Scale


def block(before="a = Conv <pads=[1,1,1,1]> (x, w)", after="y = Conv <pads=[1,1,1,1]> (h, v)"):
    text = f"""(float[1,16,12,12] x) => (float[1,16,12,12] y) {{
        {before}  t = Transpose <perm=[0,2,3,1]> (a)  n = LayerNormalization(t, s, s)
        m = MatMul(n, d)  g = Gelu(m)  h = Transpose <perm=[0,3,1,2]> (g)  {after}
    }}"""
    weights = {"w": noise(16, 16, 3, 3) / 12, "v": noise(16, 16, 3, 3, seed=1) / 12, "d": noise(16, 16) / 4}
    return parse(text, opset=20, ir_version=9, s=noise(16), **weights)


def manifest():
    found = json.loads(Path("out.manifest.json").read_text())
    return found, {each["name"]: each for each in found["passes"]}


@pytest.mark.parametrize("flags", [[], ["--target", "orin-jp7"], ["--target", "xavier"], ["--split"]])
def test_the_flag_makes_one_dla_subgraph_and_reports_each_range_and_error(surgery, flags):
    onnx.save(block(), "net.onnx")
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--approximate", *flags)
    assert done.status == 0, done.err
    found, passes = manifest()
    assert found["placement"]["segments"] == 1
    assert "gpu" not in {node["device"] for node in found["placement"]["nodes"]}
    norm, gelu = passes["approximate"]["approximations"]
    assert [(each["node"], each["function"], each["range_of"]) for each in (norm, gelu)] == [
        ("n", "LayerNormalization", "deviation"), ("g", "GELU", "input"),
    ]  # fmt: skip
    for each in (norm, gelu):
        assert (each["range"][1] > 30000, each["measured_range"]) == (True, None)
        assert 0 < each["worst_error"] < 0.005
        assert f"{each['function']} at {each['node']}: worst error {each['worst_error']:.2g}" in done.out


def test_it_is_off_unless_asked_for_and_check_suggests_it(surgery):
    onnx.save(block(), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx").status == 0
    assert "approximate" not in manifest()[1]
    assert "surgery convert --approximate" in surgery("check", "net.onnx").out


def test_init_writes_the_same_pipeline(surgery):
    onnx.save(block(), "net.onnx")
    Path("pipeline.yaml").write_text(surgery("init", "net.onnx", "--approximate").out)
    assert "GELU at g" in surgery("run", "pipeline.yaml").out


def test_int8_gives_its_layers_scales(surgery):
    onnx.save(block(), "net.onnx")
    np.save("x.npy", noise(16, 16, 12, 12))
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--approximate", "--precision", "int8", "--data", "x.npy")
    assert done.status == 0, done.err
    assert len(manifest()[1]["approximate"]["approximations"]) == 2


def test_the_result_builds(surgery, tensorrt):
    onnx.save(block(), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--approximate").status == 0
    done = surgery("build", "out.onnx", "-o", "out.engine", "--device", "gpu")
    assert done.status == 0, done.err
    assert Path("out.engine").stat().st_size


@pytest.mark.parametrize(
    ("options", "later", "reason"),
    [
        ({"keep_exact": "g"}, "place-layers", "the pattern 'g' keeps it"),
        ({}, {"place-layers": {"gpu": "g"}}, "a later pass keeps it off the DLA"),
        ({}, {"convert-dtype": {"keep_fp32": "g"}}, "a later pass keeps it off the DLA"),
    ],
)
def test_a_named_node_stays_exact(options, later, reason):
    done = PassManager([{"approximate": options}, "lower-for-dla", later]).run(block())
    assert "Gelu" in [node.op_type for node in done.model.graph]
    assert reason in done.reports[0].declines["g"]


def test_what_would_stay_on_the_gpu_anyway_stays_exact():
    model = block(after="f = Floor(h) e = Erf(f) y = Floor(e)")
    report = PassManager(["approximate", "lower-for-dla", "place-layers"], verify=False).run(model).reports[0]
    assert [each.node for each in report.approximations] == ["n", "g"]
    assert "would not be on the DLA either" in report.declines["e"]


def test_it_may_follow_the_lowering():
    done = PassManager(["lower-for-dla", "approximate", "place-layers"]).run(block())
    assert (done.placement.segments, done.placement.on("gpu")) == (1, [])


def test_it_may_not_follow_calibration(tmp_path):
    np.save(tmp_path / "x.npy", noise(4, 16, 12, 12))
    with pytest.raises(SurgeryError, match="Move it before lower-for-dla"):
        PassManager(["calibrate", "approximate"], data=tmp_path / "x.npy").run(block())


def test_a_target_with_no_dla_is_left_exact():
    report = PassManager(["approximate"], target="gpu").run(block()).reports[0]
    assert not report.changes
    assert "has no DLA" in report.notes[0]


def test_its_allowance_does_not_hide_a_fault_of_a_later_exact_pass():
    with pytest.raises(VerificationError, match="pass 'Scale'"):
        PassManager(["approximate", Scale(weight="v", by=1.005), "lower-for-dla", EVERYTHING]).run(block())
