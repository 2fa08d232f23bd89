"""'Verified' means that the samples exercised the result, and a right result is not rejected for rounding."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery import PassManager, SurgeryError, VerificationError
from surgery.commands.verdict import verification_lines
from surgery.data.profile import Range
from surgery.report import Observer
from tests.models import batchnorm, conv_bn_relu, f32, i64, noise, parse
from tests.verify.test_choices import scaling


class Notices(Observer, list):
    def __bool__(self):
        return True

    def notice(self, sentence):
        self.append(sentence)


def run(model, *passes, observer=None, **settings):
    return PassManager(list(passes), target="gpu", **settings).run(model, observer)


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("s = Sub(x, far)  y = Sqrt(s)", "is mostly infinity or NaN"),
        ("s = Sub(x, far)  y = Relu(s)", "is constant"),
        ("s = Sub(x, far)  r = Relu(s)  y = Add(r, ramp)", "is constant"),
        ("y = Slice(x, zero, zero)", "is empty"),
    ],
)
def test_an_output_that_never_varies_proves_nothing(body, why):
    constants = {"far": f32(100), "ramp": f32([1, 2, 3, 4]), "zero": i64([0])}
    result = run(parse(f"(float[4] x) => (float[N] y) {{ {body} }}", **constants), "simplify")
    record = result.verification.summary()
    assert (record["verified"], record["verdict"], record["unproven_outputs"]) == (False, "not verified", {"y": why})
    assert next(verification_lines(result)).startswith(f"Not verified: the samples prove nothing, because 'y' {why}")

    both = parse(f"(float[4] x) => (float[N] y, float[4] z) {{ {body}  z = Neg(x) }}", **constants)
    assert next(verification_lines(run(both, "simplify"))).startswith("Partly verified")


def test_an_output_that_is_meant_to_be_constant_is_verified():
    text = "(float[4] x) => (float[4] y, float[4] k, int64[1] n) { y = Neg(x)  k = Relu(ones)  n = Shape(x) }"
    assert run(parse(text, ones=f32([1] * 4)), "simplify").verification.verified


@pytest.mark.parametrize("copies", [1, 3])
def test_an_ordinary_network_is_plainly_verified_even_on_one_sample(copies):
    notices = Notices()
    result = PassManager(data=[noise(1, 3, 6, 6)] * copies).run(conv_bn_relu(), notices)
    assert next(verification_lines(result)).startswith("Verified on")
    assert notices == []


def network():
    text = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
        a = Conv <pads=[1,1,1,1]> (x, u)  h = HardSwish(a)  b = Conv(h, w)  m = Mul(b, k)
        p = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (m)  y = Add(p, x)
    }"""
    return parse(text, u=noise(4, 4, 3, 3) / 6, w=noise(4, 4, 1, 1), k=f32(0.37))


@pytest.mark.parametrize("to", ["fp16", "bf16"])
def test_an_exact_pass_after_the_conversion_may_round_new_weights_and_no_more(to):
    conversion = {"convert-dtype": {"to": to}}
    result = PassManager([conversion, "simplify", "lower-for-dla"]).run(network())
    assert result.reports[1].changes
    assert result.verification.verified
    with pytest.raises(VerificationError, match="pass 'wrong'"):
        run(network(), conversion, scaling("k", 1.01 if to == "fp16" else 1.05), "simplify")


def test_an_exact_pass_on_a_model_exported_in_fp16_is_held_as_tightly():
    half = run(network(), {"convert-dtype": {"keep_io": False}}).model
    assert run(half, "simplify").verification.verified
    with pytest.raises(VerificationError, match="pass 'wrong'"):
        run(half, scaling("k", 1.01))


def quantized(zero, between):
    """With so many values, folding the BatchNorm moves some of them to the next quantization level."""
    text = f"""(float[1,16,96,96] x) => (float[1,16,96,96] y) {{
        c = Conv(x, w)  n = BatchNormalization(c, s, b, m, v)  q = QuantizeLinear(n, step, zero)
        moved = {between}(q)  d = DequantizeLinear(moved, same_step, zero)
        scaled = Mul(d, k)  p = QuantizeLinear(scaled, fine, zero)  y = DequantizeLinear(p, fine, zero)
    }}"""
    steps = {"step": f32(0.05), "same_step": f32(0.05), "fine": f32(0.02), "zero": zero}
    return parse(text, w=noise(16, 16, 1, 1) / 4, k=f32(0.37), **steps, **batchnorm(16))


@pytest.mark.parametrize("zero", [np.array(0, np.int8), np.array(128, np.uint8)], ids=["int8", "uint8"])
@pytest.mark.parametrize("between", ["Identity", "Transpose <perm=[0,1,3,2]>"])
def test_an_exact_pass_on_a_qdq_model_may_move_values_to_the_next_level_and_no_more(zero, between):
    verification = run(quantized(zero, between), "fold-batchnorm", "simplify").verification
    assert verification.verified
    assert verification.checks[-1].error > 1e-3
    for name in ("k", "step", "same_step"):
        with pytest.raises(VerificationError, match="pass 'wrong'"):
            run(quantized(zero, between), "fold-batchnorm", scaling(name, 1.005))


def test_a_model_that_computes_on_quantized_values_is_not_rejected_for_their_rounding():
    model = quantized(np.array(0, np.int8), "MaxPool <kernel_shape=[1,1]>")
    verification = run(model, "fold-batchnorm").verification
    assert verification.verified
    assert verification.checks[-1].error > 1e-3


def cancelling():
    """The BatchNorm takes a large mean off again, so FP32 itself keeps only three digits of `y`."""
    text = """(float[1,8,8,8] x) => (float[1,8,8,8] y, float[1,8,8,8] z) {
        c = Conv(x, w, lift)  n = BatchNormalization(c, s, b, m, v)  y = Mul(n, k)  z = Mul(x, j)
    }"""
    lift = f32([2e4] * 8)
    return parse(text, w=noise(8, 8, 1, 1), lift=lift, k=f32(2), j=f32(3), **batchnorm(8) | {"m": lift})


def test_a_right_result_is_not_rejected_for_the_originals_own_rounding():
    result = run(cancelling(), "fold-batchnorm")
    (check,) = result.verification.checks
    assert 1e-4 < check.errors["y"] <= check.own_rounding["y"] < 0.01
    assert "own rounding explains" in next(verification_lines(result))


@pytest.mark.parametrize(("name", "by"), [("k", 1.008), ("j", 1.0003)])
def test_that_rounding_excuses_no_more_and_no_other_output(name, by):
    with pytest.raises(VerificationError, match="pass 'wrong'"):
        run(cancelling(), "fold-batchnorm", scaling(name, by))


def profile(low, high):
    return {"x": Range(min=low, opt=low, max=high)}


def head(target="fixed"):
    text = f"""(float[n,4,2,2] x) => (float[n,16] y) {{
        a = Relu(x)  s = Shape(fixed_like)  hidden = Identity(s)  y = Reshape(a, {target})
    }}"""
    return parse(text, fixed=i64([1, 16]), folding=i64([1, -1]), free=i64([-1, 16]), fixed_like=noise(1, 16))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("target", "words"), [("fixed", "Reshape node 'y'"), ("folding", "output 'y' declares")])
def test_a_batch_that_only_looks_dynamic_is_named(verify, target, words):
    run(head(target), "simplify", verify=verify, observer=(notices := Notices()))
    assert notices[0].startswith("The batch only looks dynamic")
    assert words in notices[0]
    run(head("free"), "simplify", verify=verify, observer=(notices := Notices()))
    assert notices == []


def test_a_declared_size_that_the_original_cannot_run_is_not_called_verified():
    found = run(head("hidden"), "simplify").verification
    assert found.verdict == "partly verified"
    assert "cannot run 'x' as 2x4x2x2" in found.left_out[0]


@pytest.mark.parametrize("target", ["fixed", "hidden"])
def test_sizes_that_the_model_cannot_run_are_rejected(target):
    with pytest.raises(SurgeryError, match="Reshape"):
        run(head(target), "simplify", shapes={"x": [4, 4, 2, 2]}, verify=False)
    for verify in (True, False):
        with pytest.raises(SurgeryError, match=r"profile.*4x4x2x2.*Reshape"):
            run(head(target), "simplify", profile=profile("1x4x2x2", "4x4x2x2"), verify=verify)


@pytest.mark.parametrize("data", [None, [noise(1, 8)]])
def test_each_end_of_a_profile_is_verified(data):
    def only_the_first_hundred(model):
        model.graph.initializers["end"].const_value = ir.tensor(i64([100]))

    text = "(float[1,n] x) => (float[1,m] y) { y = Slice(x, start, end, axis) }"
    model = parse(text, start=i64([0]), end=i64([2**31]), axis=i64([1]))
    assert run(model, only_the_first_hundred, data=data, profile=profile("1x8", "1x100")).verification.verified
    with pytest.raises(VerificationError, match="has shape 1x100, not 1x500"):
        run(model, only_the_first_hundred, data=data, profile=profile("1x8", "1x500"))


def test_ranges_are_measured_at_the_ends_of_a_profile():
    model = parse("(float[1,n] x) => (float[1,1] y) { t = Transpose(x)  y = MatMul(x, t) }")
    data = [np.full((1, 8), 5, np.float32)]
    assert not run(model, "convert-dtype", data=data).fp32_nodes
    assert "y" in run(model, "convert-dtype", data=data, profile=profile("1x8", "1x4000")).fp32_nodes
