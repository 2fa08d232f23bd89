"""Attention stays on the GPU, and placement does not cut the model up around it."""

import json

import onnx
import pytest

from surgery import PassManager
from tests.models import i64, noise, parse


def transformer(layers, backbone=0, width=64):
    """Returns a model with some convolutions, and then attention over their 64 positions."""
    body = [f"c{i + 1} = Conv <pads=[3,3,3,3]> (c{i}, k)" for i in range(backbone)]
    body.append(f"f = Reshape(c{backbone}, flat)  t0 = Transpose <perm=[0,2,1]> (f)")
    body += [
        f"""q{i} = MatMul(t{i}, w)  k{i} = Transpose <perm=[0,2,1]> (q{i})  s{i} = MatMul(q{i}, k{i})
        p{i} = Softmax(s{i})  a{i} = MatMul(p{i}, t{i})  m{i} = MatMul(a{i}, w)  r{i} = Relu(m{i})
        o{i} = MatMul(r{i}, w)  t{i + 1} = Add(o{i}, t{i})"""
        for i in range(layers)
    ]
    text = f"(float[1,{width},8,8] c0) => (float[1,64,{width}] t{layers}) {{ {' '.join(body)} }}"
    return parse(text, k=noise(width, width, 7, 7) / 56, w=noise(width, width) / 32, flat=i64([1, width, 64]))


def test_a_backbone_stays_in_one_subgraph_and_the_rest_is_not_fragmented():
    done = PassManager().run(transformer(6, backbone=3))
    assert done.verification.verified
    assert done.placement.segments == 1
    assert {"c1", "c2", "c3"} <= set(done.placement.loadables[0])
    assert {f"{name}{i}" for name in "sa" for i in range(6)} <= {place.name for place in done.placement.on("gpu")}


def test_where_the_dla_is_not_worth_it_check_and_convert_recommend_the_gpu(surgery):
    onnx.save(transformer(12), "net.onnx")
    assert json.loads(surgery("check", "net.onnx", "--json").out)["recommended_target"] == "gpu"
    for done in (surgery("check", "net.onnx"), surgery("convert", "net.onnx", "-o", "out.onnx")):
        assert "to be a poor choice for this model" in " ".join(done.out.split())
        assert "Use --target gpu" in " ".join(done.out.split())


@pytest.mark.parametrize(("layers", "target"), [(2, "orin"), (12, "gpu"), (12, "spark")])
def test_no_advice_where_the_dla_does_the_work_or_there_is_no_choice(surgery, layers, target):
    onnx.save(transformer(layers, backbone=24 * (target == "orin")), "net.onnx")
    assert "recommended_target" not in json.loads(surgery("check", "net.onnx", "--json", "--target", target).out)
