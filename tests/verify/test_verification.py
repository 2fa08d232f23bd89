import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from surgery import Pass, PassManager, SurgeryError, VerificationError
from surgery.graph.snapshot import Snapshot
from surgery.runtime import session
from surgery.runtime.runner import open_runner
from surgery.runtime.stubs import Stubs
from surgery.verify.metric import Difference
from surgery.verify.reference import Reference
from tests.models import conv_bn_relu, f32, i64, noise, parse


class Scale(Pass):
    """A faulty pass, which claims to be exact."""

    weight: str
    by: float

    def run(self, model, context):
        value = model.graph.initializers[self.weight]
        value.const_value = ir.tensor(value.const_value.numpy() * np.float32(self.by))


def verify(model, *passes, **settings):
    return PassManager(list(passes), **settings).run(model).verification


def two_layers():
    text = "(float[1,4,3,3] x) => (float[1,4,3,3] y) { a = Conv(x, u)  r = Relu(a)  b = Conv(r, w)  y = Tanh(b) }"
    return parse(text, u=noise(4, 4, 1, 1) / 2, w=noise(4, 4, 1, 1, seed=1) / 2)


@pytest.mark.parametrize(
    ("dtype", "body", "x", "expected"),
    [
        ("float16", "s = Mul(x, x)  y = Div(s, x)", 300, np.inf),
        ("float16", "s = Mul(x, x)  y = Div(s, x)", 1e-4, 0),
        ("float16", "y = Identity(x)", 2049, 2048),
        ("float16", "q = QuantizeLinear(x, one)  y = DequantizeLinear(q, one)", 1.75, 2),
        ("bfloat16", "s = Mul(x, x)  y = Add(s, x)", 17, 304),  # 289 rounds to 288, and 305 to 304
    ],
)
def test_half_rounding_really_happens(dtype, body, x, expected):
    source = parse(f"({dtype}[1] x) => ({dtype}[1] y) {{ {body} }}", opset=19, one=np.array(1, np.float16))
    model = PassManager([], verify=False).run(source).model
    with open_runner(Snapshot.of(model), Stubs()) as runner:
        assert runner.run({"x": f32([x])})["y"].tolist() == [expected]


@pytest.mark.parametrize("each_pass", [False, True])
def test_a_failure_names_the_pass_and_the_first_tensor(each_pass):
    passes = "simplify", Scale(weight="w", by=1.01), "fold-batchnorm", "convert-dtype"
    with pytest.raises(VerificationError) as failure:
        verify(two_layers(), *passes, verify={"each_pass": each_pass})
    assert "failed in pass 'Scale': output 'y'" in str(failure.value)  # although FP16 would be allowed that error
    assert "first tensor that diverges is 'b', from Conv node 'b'" in str(failure.value)


def test_a_fault_after_the_conversion_is_not_blamed_on_it():
    class Nudge(Pass):
        def run(self, model, context):
            value = model.graph.initializers["w"]
            value.const_value = ir.tensor(value.const_value.numpy() * np.float16(1.5))

    with pytest.raises(VerificationError, match="pass 'Nudge'"):
        verify(two_layers(), "convert-dtype", Nudge())


def test_only_each_pass_sees_faults_that_cancel():
    passes = Scale(weight="w", by=2), Scale(weight="w", by=0.5)
    assert verify(two_layers(), *passes).verified
    with pytest.raises(VerificationError):
        verify(two_layers(), *passes, verify={"each_pass": True})


def test_a_model_that_no_pass_changed_is_not_run_again(monkeypatch):
    compared, compare = [], Reference.compare
    monkeypatch.setattr(Reference, "compare", lambda *given, **more: compared.append(1) or compare(*given, **more))
    found = verify(two_layers(), "simplify", {"convert-dtype": {"to": "keep"}}, "place-layers")
    assert (len(found.checks), len(compared)) == (2, 1)


def test_a_sample_that_the_model_cannot_run_is_named():
    model = parse("(int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=noise(4))
    with pytest.raises(SurgeryError, match="on sample 5"):
        verify(model, "simplify", data=[i64([each]) for each in (0, 1, 2, 3, 0, 9, 9, 1)])


def test_the_tolerance_can_be_set():
    found = verify(two_layers(), Scale(weight="w", by=1.01), verify={"tolerance": 0.1})
    assert 1e-3 < found.checks[0].error < 0.1
    with pytest.raises(VerificationError, match="pass 'convert-dtype'"):
        verify(two_layers(), "convert-dtype", verify={"tolerance": 1e-6})


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,4,50] x) => (float[1,4,50] boxes, float[1,4,50] scores) { BODY }",
        "(float[1,4,50] x) => (float[1,8,50] y) { BODY  y = Concat <axis=1> (boxes, scores) }",
        "(float[1,50,4] x) => (float[1,50,8] y) { BODY  y = Concat <axis=2> (boxes, scores) }",
    ],
)
def test_box_coordinates_cannot_hide_wrong_scores(text):
    body = "boxes = Mul(x, pixels)  logits = Mul(x, gain)  scores = Sigmoid(logits)"
    model = parse(text.replace("BODY", body), pixels=f32(640), gain=f32(2))
    assert verify(model, "convert-dtype").verified
    with pytest.raises(VerificationError, match="diverges is 'logits'"):
        verify(model, Scale(weight="gain", by=-1), verify={"tolerance": 0.05})


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        (f32([1, 4]), f32([1, 3]), 0.25),
        (f32([1e-9, 4e-9]), f32([1e-9, 3e-9]), 0.25),
        (f32([np.nan, -np.inf, 1]), f32([np.nan, -np.inf, 1]), 0),
        (f32([1, 2]), f32([1, np.nan]), np.inf),
        (f32([1, np.inf]), f32([1, 2]), np.inf),
        (f32([1, 1]), f32([[1, 1]]), np.inf),
        (i64([1000, 5]), i64([1001, 5]), 0.5),
        ([f32([1])], [f32([1]), f32([1])], np.inf),
    ],
)
def test_the_error(expected, actual, error):
    difference = Difference()
    difference.add(expected, actual)
    assert difference.worst()[0] == pytest.approx(error)


def test_the_users_data_is_what_is_run(tmp_path):
    model = parse("(float[1] x) => (float[1] y) { y = Min(x, top) }", top=f32(100))
    np.save(tmp_path / "x.npy", f32([[1], [150]]))
    assert verify(model, Scale(weight="top", by=2)).verified  # noise never gets there
    with pytest.raises(VerificationError):
        verify(model, Scale(weight="top", by=2), data=tmp_path)


@pytest.mark.parametrize("op", ["custom.Warp", "Warp_TRT", "RandomNormalLike"])
@pytest.mark.parametrize("weight", ["u", "w"])
def test_both_sides_of_a_plugin_or_random_op_are_verified(op, weight):
    text = f"(float[8] x) => (float[8] y) {{ a = Mul(x, u)  p = {op}(a)  s = Add(p, a)  y = Mul(s, w) }}"
    model = parse(text, u=noise(8), w=noise(8, seed=1))
    found = verify(model, "simplify")
    assert (found.verdict, found.verified) == ("partly verified", False)
    assert "left out of verification (p)" in found.left_out[0]
    with pytest.raises(VerificationError):
        verify(model, Scale(weight=weight, by=2))


def test_a_plugins_attributes_are_compared():
    def retune(model):
        model.graph[0].attributes.add(ir.AttrInt64("taps", 3))

    with pytest.raises(VerificationError, match="plugin node y is changed or gone"):
        verify(parse("(float[8] x) => (float[8] y) { y = custom.Warp <taps=2> (x) }"), retune)


def test_a_model_that_cannot_be_run_is_not_called_verified():
    model = parse("(float[N] x) => (float[7,3] y) { y = Reshape(x, to) }", to=i64([7, 3]))
    with pytest.raises(SurgeryError, match=r"nothing can be verified.*--shape"):
        verify(model, "simplify")
    assert verify(model, "simplify", shapes={"x": [21]}).verified


def test_cuda_comes_first_where_it_is_installed(monkeypatch):
    assert verify(conv_bn_relu(), "simplify").provider in onnxruntime.get_available_providers()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [session.CUDA, session.CPU])
    assert session.providers() == [(session.CUDA, {"use_tf32": "0"}), session.CPU]


def test_a_sigmoid_of_tiny_scores_does_not_fail_on_the_runtimes_own_resolution():
    text = (
        "(float[1,4,32,32] x) => (float[1,4,32,32] y) { a = Conv(x, w) b = Mul(a, k) c = Add(b, low) y = Sigmoid(c) }"
    )
    model = parse(text, w=noise(4, 4, 1, 1), k=f32(0.13), low=f32(-11))
    result = PassManager(["simplify"]).run(model)
    assert result.reports[0].changes
    assert 0 < result.verification.checks[0].error < 1e-5
