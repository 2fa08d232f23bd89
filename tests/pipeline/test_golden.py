"""The golden check fails wrong scores beside boxes. ONNX Runtime stands in for the engine, which needs a GPU."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.json import load_json

from surgery.pipeline.settings import default_passes
from surgery.verify.exchange import encode_outputs
from tests.int8.nets import kernel, net, samples
from tests.models import f32, i64, run
from tests.verify.test_compare import polygraphy


def detector():
    """Four channels of pixels on both sides of 0, then four of scores."""
    body = "a = Conv(x, k) b = Mul(a, pixels) l = Conv(x, j) s = Sigmoid(l) y = Concat <axis=1> (b, s)"
    return net(body, k=kernel(4, 4), j=kernel(4, 4, seed=1), pixels=f32(300))


def commands():
    command = json.loads(Path("out/net.manifest.json").read_text())["golden"]["command"]
    return command, [shlex.split(each) for each in command.split(" && ")]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_wrong_scores_fail_the_stored_check(convert, surgery, monkeypatch, precision):
    np.save("d.npy", samples(16))
    passes = default_passes(precision, **({"keep_fp16": "y"} if precision == "int8" else {}))
    said = convert(detector(), golden=True, data="d.npy", passes=passes)
    command, (running, judging) = commands()
    assert command in said
    assert "to fail the golden check" not in said
    monkeypatch.chdir("out")
    results = running[running.index("--save-outputs") + 1]
    right = [run(onnx.load("net.onnx"), feeds)[0] for feeds in load_json("net.inputs.json")]
    for change, status in ((lambda s: s, 0), (lambda s: s * 0, 1), (lambda s: 1 - s, 1), (lambda s: s[:, ::-1], 1)):
        outputs = [{"y": np.concatenate([y[:, :4], change(y[:, 4:])], 1)} for y in right]
        Path(results).write_bytes(encode_outputs({"trt-runner": outputs}))
        assert surgery(*judging[1:]).status == status


def test_on_jetpack_5_polygraphy_only_runs_the_engine_and_the_host_judges(convert, surgery, monkeypatch):
    said = convert(detector(), golden=True, target="orin-jp5")
    assert "Run the golden check up to its '&&' on the board" in said
    _, (running, judging) = commands()
    assert running[:6] == ["polygraphy", "run", "./net.engine", "--model-type", "engine", "--trt"]
    assert "--load-outputs" not in running  # so it never says that wrong scores have passed
    monkeypatch.chdir("out")
    assert polygraphy("run", "net.onnx", "--onnxrt", *running[6:]).returncode == 0
    assert surgery(*judging[1:]).status == 0


def test_an_ordinary_output_needs_only_polygraphy(convert):
    convert(golden=True, target="orin-jp5")
    assert "surgery" not in commands()[0]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_detections_after_a_choice_pass_in_any_order_and_wrong_ones_fail(convert, surgery, monkeypatch, precision):
    body = """a = Conv(x, k) f = Reshape(a, rows) t = Transpose <perm=[0,2,1]> (f)
        s = ReduceMax <axes=[2], keepdims=0> (t) best, i = TopK(s, most) j = Squeeze(i) y = Gather <axis=1> (t, j)"""
    np.save("d.npy", samples(16))
    model = net(body, "1,32,4", k=kernel(4, 4), rows=i64([1, 4, 64]), most=i64([32]))
    convert(model, golden=True, data="d.npy", passes=default_passes(precision))
    _, (_, judging) = commands()
    monkeypatch.chdir("out")
    right = [run(onnx.load("net.onnx"), feeds)[0] for feeds in load_json("net.inputs.json")]
    for change, status in ((lambda y: y[:, ::-1], 0), (lambda y: y * f32([1, 1, 1, -1]), 1)):
        Path("net.board.json").write_bytes(encode_outputs({"trt-runner": [{"y": change(y).copy()} for y in right]}))
        assert surgery(*judging[1:]).status == status
