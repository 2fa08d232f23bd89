"""`check`, `convert`, `--split` and the report agree, and none of them decides by the words of a reason."""

import gc
import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import Observer, PassManager
from surgery.commands.check.examining import examine
from surgery.commands.report.causes import suggested_fix
from surgery.dla.targets.loading import load_target
from surgery.reasons import Reason
from tests.fuzz.graphs import random_model
from tests.fuzz.pipelines import assert_check_agrees
from tests.models import f32, i64, noise, ops, parse


def computed_weight():
    text = """(float[1,64,8,8] x) => (float[1,64,8,8] y) {
        e = Expand(w, shape) k = Sin(e) y = Conv <pads=[1,1,1,1]> (x, k)
    }"""
    return parse(text, w=noise(64, 64, 1, 1) / 9, shape=i64([64, 64, 3, 3]))


@pytest.mark.parametrize("settings", [{}, {"frozen": "w"}, {"passes": ["place-layers"]}])
def test_a_weight_that_tensorrt_folds_does_not_keep_its_layer_off_the_dla(convert, surgery, settings):
    assert "0 on the GPU" in convert(computed_weight(), **settings)
    assert "Expand" in ops(onnx.load("out/net.onnx"))
    assert_check_agrees(Path("out/net.onnx"))
    assert json.loads(surgery("check", "net.onnx", "--json").out)["converted"] == {"segments": 1, "gpu_nodes": 0}


def test_a_standalone_part_gets_such_a_weight_as_a_constant(convert):
    convert(computed_weight(), split=True, build={"standalone": True, "script_only": True})
    assert sorted(path.name for path in Path("out").glob("*.onnx")) == ["net.0.dla.onnx", "net.onnx"]
    assert ops(onnx.load("out/net.0.dla.onnx")) == ["Conv"]


def test_a_kept_qdq_model_is_predicted_alike(convert, surgery):
    np.save("x.npy", noise(8, 3, 6, 6))
    surgery("convert", "net.onnx", "-o", "q.onnx", "--target", "orin-jp7", "--precision", "int8", "--data", "x.npy")
    assert "0 on the GPU" in convert(onnx.load("q.onnx"), target="orin-jp7", passes=["place-layers"])
    assert_check_agrees(Path("out/net.onnx"))


def every_kind_of_reason():
    text = """(float[1,8,8,8] x) => (float[1,8,8,8] y, float[1,8,8,8] z, float[1,8,8,8] m) {
        a = Conv(x, w) e = Erf(a) small = Relu(e) f = Erf(small) b = Conv(f, w) n = BatchNormalization(b, s, s, s, s)
        p = Mul(n, large) q = Mul(p, p) y = Mul(q, tiny) g = Sin(x) neg = Neg(g) z = Sin(neg) m = Relu(a)
    }"""
    return parse(text, w=noise(8, 8, 1, 1), s=np.ones(8, np.float32), large=f32(1e3), tiny=f32(1e-6))


def decisions(model, settings):
    result = PassManager(verify=False, **settings).run(model)
    findings = examine(result.model.clone(), load_target("orin"), Observer()).nodes
    fixes = [(each.help, suggested_fix(each).rpartition(". ")[2]) for each in findings if each.why]
    places = [(place.name, place.device, place.pinned) for place in result.placement.nodes]
    blamed = result.frozen and {name: list(nodes) for name, nodes in result.frozen.cost.items()}
    texts = [str(place.reason) for place in result.placement.nodes if place.reason]
    return (places, result.fp32_nodes, result.int8 and result.int8.int8_nodes, blamed, fixes), texts


def test_no_decision_changes_when_every_reason_is_noise(monkeypatch):
    def samples():
        return ({"x": noise(1, 8, 8, 8, seed=seed)} for seed in range(4))

    rewrites, on_gpu = ["simplify", "fold-batchnorm", "lower-for-dla"], {"place-layers": {"gpu": "m"}}
    runs = [(random_model(seed)[0], {}) for seed in range(12)]
    runs += [
        (every_kind_of_reason(), {"passes": [*rewrites, last, on_gpu], "data": samples, "frozen": frozen})
        for last in ("convert-dtype", {"calibrate": {"keep_fp16": "b"}})
        for frozen in ((), "s")
    ]
    before = [decisions(*each) for each in runs]
    numbers, initialize = itertools.count(), Reason.__init__

    def with_noise(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        vars(self)["text"] = f"noise {next(numbers)}"

    monkeypatch.setattr(Reason, "__init__", with_noise)
    gc.unfreeze()
    for constant in [each for each in gc.get_objects() if type(each) is Reason]:
        monkeypatch.setitem(vars(constant), "text", f"noise {next(numbers)}")
    gc.freeze()
    after = [decisions(*each) for each in runs]
    assert [each[0] for each in after] == [each[0] for each in before]
    assert {text.split()[0] for _, texts in after for text in texts} == {"noise"}
    assert len({fix for (*_, fixes), _ in before for _, fix in fixes}) >= 4


def test_a_model_that_only_lacks_pinned_shapes_is_not_advised_to_leave_the_dla(convert):
    said = convert(parse("(float[n,8,8,8] x) => (float[n,8,8,8] y) { y = Conv(x, w) }", w=noise(8, 8, 1, 1)))
    assert ("--shape" in said, "--target gpu" in said) == (True, False)
