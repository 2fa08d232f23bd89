"""The other forms of a layer that a target's entries reject."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import PassManager
from surgery.dla.targets.loading import target_from
from tests.int8.nets import kernel
from tests.models import batchnorm, f32, feeds_for, forced, i64, noise, ops, parse, run

SHAPE = "1,48,12,12"
WEIGHTS = {
    "w": kernel(48, 48, 3), "w7": kernel(40, 48, 7), "d": kernel(48, 1, 5), "g": kernel(24, 12, 3), "c": kernel(8, 96),
    "bias": noise(48), "slope": f32(np.linspace(0.1, 0.9, 48)).reshape(1, 48, 1, 1), "steep": noise(1, 48, 1, 1),
    "k": noise(1, 48, 12, 12), "zero": f32(0), "six": f32(6), "two": f32([1, 1, 2, 3]), "four": f32([1, 1, 4, 4]),
    "sizes": i64([8, 40]), "start": np.int32([5]), "end": np.int32([21]), "one": np.int32([1]), **batchnorm(48),
}  # fmt: skip
PADDED, STRIDED = "pads=[1,1,1,1]", "strides=[2,2]"
CASES = [
    ("y = Relu(x)", "Relu", {}, "Max"),
    ("y = LeakyRelu <alpha=1.5> (x)", "LeakyRelu", {}, "PRelu"),
    ("y = LeakyRelu <alpha=0.2> (x)", "LeakyRelu PRelu", {}, "Max"),
    ("y = PRelu(x, slope)", "PRelu", {}, "Max"),
    ("y = PRelu(x, steep)", "PRelu", {}, "Relu"),
    ("y = Sigmoid(x)", "Sigmoid", {}, "Tanh"),
    ("y = Tanh(x)", "Tanh", {}, "Sigmoid"),
    ("y = Abs(x)", "Abs", {}, "Max"),
    ("y = Clip(x, zero, six)", "Clip", {}, "Min"),
    ("t = Tanh(x) y = Add(x, t)", "Add", {}, "Sub"),
    ("y = Sub(x, k)", "Sub", {}, "Add"),
    ("t = Tanh(x) y = Max(x, t)", "Max", {}, "Min"),
    ("y = Min(k, x)", "Min", {}, "Max"),
    ("y = Mul(x, x)", "Mul", {"operand": "same"}, "BatchNormalization"),
    ("y = Add(x, x)", "Add", {"operand": "same"}, "BatchNormalization"),
    ("t = GlobalMaxPool(x) y = Mul(x, t)", "Mul", {"broadcast": "channels"}, "Resize"),
    ("y = BatchNormalization(x, s, b, m, v)", "BatchNormalization", {}, "Conv"),
    ("t = Tanh(x) u = Abs(x) y = Concat <axis=1> (x, t, u)", "Concat", {"pieces": {"min": 3}}, "Concat"),
    ("t = Tanh(x) j = Concat <axis=1> (x, t) y = Conv(j, c)", "Concat", {}, "Add"),
    ("t, u = Split <axis=1> (x, sizes) y = Concat <axis=1> (u, t)", "Split", {}, "Slice"),
    ("a = Tanh(x) t, u = Split <axis=1> (a, sizes) r = Tanh(u) y = Concat <axis=1> (r, t)", "Split Slice", {}, "Conv"),
    ("t = Tanh(x) y = Slice(t, start, end, one)", "Slice", {}, "Conv"),
    ("y = GlobalMaxPool(x)", "GlobalMaxPool ReduceMax", {}, "MaxPool"),
    ("y = MaxPool <kernel_shape=[7,7], pads=[3,3,3,3]> (x)", "MaxPool", {"window": {"min": 4}}, "MaxPool"),
    (f"r = Relu(x) y = MaxPool <kernel_shape=[3,3], {PADDED}, {STRIDED}> (r)", "MaxPool", {}, "Max"),
    (f"y = MaxPool <kernel_shape=[3,3], {PADDED}, {STRIDED}, ceil_mode=1> (x)", "MaxPool", {}, "Max"),
    ("y = GlobalAveragePool(x)", "AveragePool", {"window": {"min": 4}}, "AveragePool|Conv"),
    (f"y = AveragePool <kernel_shape=[3,3], {PADDED}> (x)", "AveragePool", {}, "Conv"),
    ("t = Tanh(x) y = Resize(t, , two)", "Resize", {}, "ConvTranspose"),
    ("y = Resize(x, , four)", "Resize", {"scale": {"min": 3}}, "Resize"),
    (f"y = Conv <pads=[3,3,3,3], {STRIDED}> (x, w7)", "Conv", {"window": {"min": 5}}, "Add"),
    (f"y = Conv <{PADDED}, {STRIDED}> (x, w, bias)", "Conv", {"stride": {"min": 2}}, "MaxPool"),
    (f"y = Conv <{PADDED}> (x, w, bias)", "Conv", {"padding": {"min": 1}}, "Concat"),
    (f"y = Conv <{PADDED}, dilations=[2,3]> (x, w)", "Conv", {"dilation": {"min": 2}}, "Conv"),
    ("t = Tanh(x) y = Conv <group=48, pads=[2,2,2,2]> (t, d, bias)", "Conv", {"groups": {"min": 2}}, "Concat"),
    ("t = Tanh(x) y = Conv <group=4> (t, g)", "Conv", {"groups": {"min": 2}}, "Conv"),
    ("y = Conv <group=48> (x, d, bias)", "Conv", {"groups": {"min": 40}}, "Split"),
    ("y = Conv(x, w, bias)", "Conv", {"channels": {"min": 40}}, "Add"),
    ("y = Conv(x, w, bias)", "Conv", {"filters": {"min": 40}}, "Concat"),
]  # fmt: skip


def model_of(body, shape=SHAPE):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: array for name, array in WEIGHTS.items() if name in words and f"{name} =" not in body}
    return onnx.shape_inference.infer_shapes(parse(f"(float[{shape}] x) => (float[?,?,?,?] y) {{ {body} }}", **used))


def rejecting(names, where=None, **keys):
    entries = [{"op": op, "where": where, **keys} for op in names.split()]
    return target_from({"base": "orin-jp6", "dla": {"rejects": entries}}, "board")


@pytest.mark.parametrize(("body", "rejected", "where", "used"), CASES)
def test_the_other_form_is_equal_and_on_the_dla(body, rejected, where, used):
    model, target = model_of(body), rejecting(rejected, where)
    done = PassManager(["lower-for-dla", {"place-layers": {"dla": "*"}}], target=target, verify=False).run(model)
    result = ir.to_proto(done.model)
    assert (done.placement.off_the_dla(), result.graph.node == model.graph.node) == ([], False)
    assert set(used.split("|")) & set(ops(result)), ops(result)
    assert where or set(rejected.split()).isdisjoint(ops(result))
    onnx.checker.check_model(result, full_check=True)
    feeds = feeds_for(model)
    np.testing.assert_allclose(run(result, feeds)[0], run(model, feeds)[0], rtol=0, atol=2e-5)


def test_a_layer_whose_forms_are_all_rejected_says_so():
    result, report = forced(model_of("y = Tanh(x)"), "lower-for-dla", target=rejecting("Tanh Sigmoid"))
    assert (ops(result), "rejects each of its other forms" in report.declines["y"]) == (["Tanh"], True)


@pytest.mark.parametrize(
    ("body", "target"),
    [
        ("y = Slice(x, start, end, one)", rejecting("Slice")),
        ("y = Conv <group=48> (x, d)", rejecting("Conv", {"groups": {"min": 2}})),
    ],
)
def test_no_form_multiplies_an_inputs_infinity_by_zero(body, target):
    model = model_of(body)
    assert ops(forced(model, "lower-for-dla", target=target)[0]) == ops(model)


@pytest.mark.parametrize(("goal", "on_the_gpu"), [({}, False), ({"goal": "fastest"}, True)])
def test_a_slow_form_stays_on_the_dla_unless_the_goal_is_speed(goal, on_the_gpu):
    body = f"a = Conv <{PADDED}, strides=[4,4]> (x, w) r = Relu(a) y = Conv <{PADDED}> (r, w)"
    target = rejecting("Conv", {"stride": {"min": 2}})
    found = PassManager(target=target, verify=False, **goal).run(model_of(body, "1,48,160,160")).placement
    assert bool(found.on("gpu")) is on_the_gpu
