"""A Concat of scales moves past the work that follows it."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery import PassManager
from tests.detectors import DFL, detector
from tests.int8.nets import quantize
from tests.models import f32, feeds_for, forced, i64, noise, ops, parse, run, transform

LOWER, RULE = "lower-for-dla", "decoded each scale on its own"
MOVES = {"Reshape", "Concat", "Transpose", "Cast"}


def assert_equal(model, result):
    feeds = feeds_for(model)
    for want, got in zip(run(model, feeds), run(result, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def left_on_the_cpu(model, *passes, **settings):
    result = PassManager([*passes, LOWER], goal="no-gpu", io="keep", verify=False, **settings).run(model)
    assert_equal(model, ir.to_proto(result.model))
    assert len(result.placement.loadables) == 1
    return {place.op for place in result.placement.on("cpu")} - MOVES


@pytest.mark.parametrize(("head", "batch"), [("detect", 1), ("detect", 4), ("segment", 1), ("pose", 1), ("pose", 2)])
def test_only_the_join_is_left(head, batch):
    assert left_on_the_cpu(detector(head, batch=batch)) == set()


def test_an_oriented_head_leaves_its_rotation():
    assert left_on_the_cpu(detector("oriented")) == {"Cos", "Mul"}


def test_xavier_keeps_the_softmax_after_the_join():
    left = left_on_the_cpu(detector(), target="xavier")
    assert ("Softmax" in left, "Sigmoid" in left) == (True, False)


def test_the_decoding_needs_no_transpose_and_one_conv_for_each_scale():
    result = ops(forced(detector(), LOWER)[0])
    assert (result.count("Transpose"), result.count("Conv"), result.count("Add")) == (0, 1 + 3 + 3, 3)


def anchors_last(tail, order="0,2,3,1", **constants):
    """Two scales with three anchors at each position, as SSD and RetinaNet join them."""
    shuffle = "" if order is None else f"Transpose <perm=[{order}]>"
    if order == "0,1,3,4,2":  # each anchor has a whole map, as in YOLOv5
        pieces = "".join(f" u{i} = Reshape(c{i}, five{i}) t{i} = {shuffle} (u{i})" for i in range(2))
        constants |= {"five0": i64([2, 3, 4, 64, 48]), "five1": i64([2, 3, 4, 32, 24])}
    else:
        pieces = "".join(f" t{i} = {shuffle} (c{i})" for i in range(2))
    text = f"""(float[2,4,64,48] x) => (float[?,?,?] y) {{
        c0 = Conv(x, w)  c1 = Conv <strides=[2,2]> (x, w) {pieces}
        f0 = Reshape(t0, rows)  f1 = Reshape(t1, rows)  j = Concat <axis=1> (f0, f1)  {tail} }}"""
    return parse(text, w=noise(12, 4, 1, 1), rows=i64([2, -1, 4]), **constants)


ANCHORS = 3 * (64 * 48 + 32 * 24)
TAILS = {
    "y = Softmax <axis=-1> (j)": {},
    "a = Mul(j, priors)  b = Add(a, priors)  y = Tanh(b)": {"priors": noise(ANCHORS, 4)},
    "a = Sigmoid(j)  b = Sub(k, a)  c = Mul(b, j)  y = Max(c, k)": {"k": f32([0.1, 0.2, 0.3, 0.4])},
    "a = MatMul(j, m)  b = Add(a, k)  y = Relu(b)": {"m": noise(4, 5), "k": noise(5)},
    "a = Softmax <axis=2> (j)  b = MatMul(a, v)  y = Unsqueeze(b, two)": {"v": noise(4), "two": i64([2])},
    "a = Softmax <axis=2> (j)  b = Mul(a, v)  y = ReduceSum(b, two)": {"v": noise(4), "two": i64([2])},
    "a = Gather <axis=2> (j, i)  b = Sigmoid(a)  y = ReduceMean <axes=[2]> (b)": {"i": i64([3, -4, 3])},
    "a = Gather <axis=2> (j, i)  b = Sigmoid(a)  y = Unsqueeze(b, one)": {"i": i64(2), "one": i64([1])},
    "a = Slice(j, s, e, two, t)  b = Clip(a, lo, hi)  y = Pow(b, hi)": {
        "s": i64([3]), "e": i64([0]), "two": i64([2]), "t": i64([-2]), "lo": f32(0), "hi": f32(2),
    },
}  # fmt: skip


@pytest.mark.parametrize("order", ["0,2,3,1", "0,1,3,4,2"])
@pytest.mark.parametrize("tail", TAILS)
def test_other_heads_stay_equal(tail, order):
    model = anchors_last(tail, order, **TAILS[tail])
    result, report = forced(model, LOWER)
    assert report.changes[RULE] == 1
    assert_equal(model, result)


@pytest.mark.parametrize(
    ("tail", "constants"),
    [
        ("y = Softmax <axis=1> (j)", {}),
        ("y = ReduceMean <axes=[1]> (j)", {}),
        ("y = ReduceMean <axes=[0]> (j)", {}),
        ("a = Slice(j, s, e, s)  y = Sigmoid(a)", {"s": i64([1]), "e": i64([99])}),
        ("a = Reshape(j, mixed)  y = Sigmoid(a)", {"mixed": i64([2, 4, -1])}),
        ("a = Transpose <perm=[1,0,2]> (j)  y = Sigmoid(a)", {}),
        ("y = Add(j, k)", {"k": noise(2, 1, 4)}),
        ("y = Div(k, j)", {"k": f32(1)}),
        ("y = Div(j, j)", {}),
        ("y = MatMul(m, j)", {"m": noise(2, ANCHORS)}),
        ("y = Exp(j)", {}),
    ],
)
def test_work_that_mixes_anchors_or_that_the_dla_lacks_stays_after_the_join(tail, constants):
    model = anchors_last(tail, **constants)
    result, report = forced(model, LOWER)
    assert RULE not in report.changes
    assert_equal(model, result)


def test_an_axis_that_holds_no_whole_maps_is_left_alone():
    model = anchors_last("y = Sigmoid(j)", "0,3,2,1")  # the columns come first
    assert RULE not in forced(model, LOWER)[1].changes


def test_a_tensor_in_the_middle_of_the_head_may_be_an_output_too():
    model = detector()
    model.graph.output.add().CopyFrom(model.graph.output[0])
    model.graph.output[1].name = "wh"
    assert left_on_the_cpu(model) == set()


def test_patterns_and_frozen_weights_stop_it():
    on_gpu = PassManager([LOWER, {"place-layers": {"gpu": "d3"}}], verify=False).run(detector())
    assert [place.name for place in on_gpu.placement.nodes if place.op == "Softmax"] == ["d3"]
    assert "steps" in PassManager([LOWER], goal="no-gpu", frozen="steps").run(detector()).model.graph.initializers


def test_the_estimate_decides_whether_it_pays():
    assert RULE in transform(detector(), LOWER)[1].changes
    assert RULE not in transform(detector(), LOWER, goal="fastest")[1].changes


@pytest.mark.parametrize("head", [f"{DFL} y = Identity(boxes)", "pose"])
def test_int8_leaves_the_coordinates_alone(folder, head):
    result = quantize(detector(head), noise(4, 3, 96, 96), min_snr=-99, settings={"goal": "no-gpu"})
    in_int8 = [node for node in result.model.graph if node.name in result.int8.int8_nodes]
    decoded = {node for node in result.model.graph if node.op_type in ("Softmax", "Sigmoid", "Add")}
    for node in result.model.graph:
        decoded.update([node] * (not decoded.isdisjoint(node.predecessors())))
    assert len([node for node in in_int8 if node.op_type == "Conv"]) >= 4
    assert decoded.isdisjoint(in_int8)
