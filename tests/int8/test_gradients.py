"""The backward pass, against finite differences of the forward one."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery.graph.shapes import infer_shapes
from surgery.graph.snapshot import Snapshot
from surgery.quant.gradients import Backward, backpropagate
from surgery.quant.sensitivity import measure_profiles
from surgery.runtime.runner import open_runner
from surgery.runtime.stubs import Stubs
from tests.int8.nets import SHAPE, kernel, net
from tests.models import batchnorm, f32, noise, run


def ints(*values):
    return np.array(values, np.int64)


EXACT = {
    "conv": ("y = Conv <strides=[3,2], pads=[1,0,0,2], dilations=[1,2], group=2> (x, k)", {"k": kernel(6, 2, 3)}),
    "same conv": ('y = Conv <strides=[2,2], auto_pad="SAME_UPPER"> (x, k)', {"k": kernel(6, 4, 3)}),
    "deconv": ("y = ConvTranspose <strides=[2,2], pads=[1,1,1,1], output_padding=[1,0]> (x, k)",
               {"k": kernel(4, 3, 3)}),
    "pools": (
        "a = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x) "
        "y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1> (a)",
        {},
    ),
    "excitation": ("p = GlobalAveragePool(x) g = Sigmoid(p) m = Mul(x, g) y = Sub(p, m)", {}),
    "activations": ("r = Relu(x) c = Clip(x, lo, hi) t = Tanh(x) h = HardSwish(x) m = Max(r, t) y = Sum(m, c, h)",
                    {"lo": f32(-1), "hi": f32(0.5)}),
    "division": ("e = Exp(x) y = Div(x, e)", {}),
    "batchnorm": ("y = BatchNormalization(x, s, b, m, v)", batchnorm(4)),
    "pieces": (
        "a, c = Split <axis=1> (x) s = Slice(x, from, to, axes, by) j = Concat <axis=1> (c, s, a) y = Pad(j, pads)",
        {"from": ints(3), "to": ints(0), "axes": ints(1), "by": ints(-2), "pads": ints(0, 0, 1, 0, 0, 0, 0, 2)},
    ),
    "gather": ("y = Gather <axis=2> (x, at)", {"at": ints(5, -1, 0)}),
    "attention": ("t = Transpose <perm=[0,1,3,2]> (x) a = MatMul(x, t) s = Softmax(a) y = MatMul(s, x)", {}),
    "dense": ("r = ReduceMax <axes=[2]> (x) f = Flatten(r) y = Gemm <transB=1, alpha=0.5> (f, k)", {"k": noise(5, 32)}),
    "upsampling": ("y = Resize(x, , by)", {"by": f32([1, 1, 2, 3])}),
}  # fmt: skip


def loaded(body, **weights):
    model = net(body, "?", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    infer_shapes(own := ir.from_proto(model))
    return model, own


@pytest.mark.parametrize("name", EXACT)
def test_a_gradient_predicts_a_small_step(name):
    model, own = loaded(EXACT[name][0], **EXACT[name][1])
    x, seed, seeds = noise(*SHAPE, seed=1), noise(*own.graph.outputs[0].shape, seed=2), []

    def probe(copy, cut, names):
        nodes, b = list(copy.graph), Backward(copy, names)
        seeds.append(b.new_input(copy.graph.outputs[0]))
        return {"x": dict(backpropagate(b, nodes, {copy.graph.outputs[0]: seeds[0]}, (), 0.1))[copy.graph.inputs[0]]}

    with open_runner(Snapshot.of(own), Stubs(), probe) as runner:
        gradient = runner.run({"x": x, seeds[0].name: seed})["x"]
    for step in (gradient, gradient * (noise(*SHAPE, seed=3) > 0)):
        step = step / np.abs(step).max() * f32(1e-3)
        above, below = (run(model, {"x": x + sign * step})[0].astype(float) for sign in (1, -1))
        assert ((above - below) * seed).sum() / 2 == pytest.approx((gradient * step).sum(), rel=0.03)


def sensitivity(body, **weights):
    samples = [{"x": noise(*SHAPE, seed=seed)} for seed in range(8)]
    return measure_profiles(loaded(body, **weights)[1], samples, None)[0]["x"].sensitivity


def test_equal_maxima_share_a_gradient():
    pool = "MaxPool <kernel_shape=[5,5], pads=[2,2,2,2]>"
    once, thrice = sensitivity(f"y = {pool} (x)"), sensitivity(f"a = {pool} (x) b = {pool} (a) y = {pool} (b)")
    assert thrice.sum() < 2 * once.sum()


@pytest.mark.parametrize("middle", ["LpNormalization <axis=1> (x)", "DepthToSpace <blocksize=2> (x)"])
def test_an_op_with_no_rule_passes_a_relative_error_on(middle):
    assert sensitivity(f"y = {middle}").sum() == pytest.approx(sensitivity("y = Neg(x)").sum(), rel=0.4)


def test_a_tensor_before_a_choice_is_not_taken_as_harmless():
    found = sensitivity("i = ArgMax <axis=1> (x) y = Cast <to=1> (i)")
    assert found.sum() == pytest.approx(sensitivity("y = Neg(x)").sum(), rel=0.4)


def test_a_channel_that_is_ignored_has_no_sensitivity():
    found = sensitivity("y = Conv(x, k)", k=kernel(8, 4) * f32([1, 0, 1, 10])[:, None, None])
    assert found[1] == 0
    assert found[3] > 20 * found[0]
