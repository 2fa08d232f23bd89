"""Q/DQ models, from onnxruntime.quantization and as PyTorch exports them."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from surgery import SurgeryError
from tests.int8.nets import answers, as_built, classifier, kernel, manifest, net, quantize, samples, snr
from tests.models import batchnorm, f32, ops, parse, run, transform, weights
from tools.cache_as_qdq import precisions_of, scales_of

pytestmark = pytest.mark.usefixtures("folder")
OUT = Path("out.onnx")
SYMMETRIC = {"ActivationSymmetric": True, "WeightSymmetric": True}
ZERO = np.array(0, np.int8)


def by_onnxruntime(model, per_channel=True, **options):
    onnx.save(model, "float.onnx")
    feeds = ({"x": each[np.newaxis]} for each in samples())
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static("float.onnx", "qdq.onnx", reader, per_channel=per_channel, **options)
    return onnx.load("qdq.onnx")


def pair(source, result, scale):
    return f"{result}q = QuantizeLinear({source}, {scale}, zero) {result} = DequantizeLinear({result}q, {scale}, zero)"


def by_training(middle="r = Relu(a)", **more):
    """Pairs only before weighted layers, and float weights behind pairs of their own."""
    arrays = {"u": kernel(8, 4), "v": kernel(8, 8, seed=1), "zeros": np.zeros(8, np.int8), "zero": ZERO}
    arrays |= {f"{name}s": np.abs(arrays[name]).max((1, 2, 3)) / 127 for name in "uv"}
    rounded = " ".join(
        f"{w}q = QuantizeLinear <axis=0> ({w}, {w}s, zeros) {w}d = DequantizeLinear <axis=0> ({w}q, {w}s, zeros)"
        for w in "uv"
    )
    body = f"{rounded} {pair('x', 'xd', 'xs')} a = Conv(xd, ud) {middle} {pair('r', 'rd', 'rs')} y = Conv(rd, vd)"
    return net(body, **arrays | {"xs": f32(0.05), "rs": f32(0.07)} | more)


def strip(model, **settings):
    result = quantize(model, settings={"data": None} | settings)
    assert not {"QuantizeLinear", "DequantizeLinear"} & set(ops(onnx.load(OUT))) or result.int8.explicit
    return result


def notes(result):
    return " ".join(result.reports[0].notes)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"extra_options": SYMMETRIC}, ""),
        ({"extra_options": SYMMETRIC | {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}}, ""),
        ({"extra_options": SYMMETRIC | {"QuantizeBias": False, "UseQDQContribOps": True}}, ""),
        ({"extra_options": SYMMETRIC, "per_channel": False}, "rounded a second time"),
        ({}, "no zero point"),
        ({"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}, "no zero point"),
    ],
)
def test_onnxruntimes_model_becomes_one_dla_subgraph_in_int8(options, note):
    result = strip(by_onnxruntime(classifier(), **options))
    assert (len(result.placement.loadables), result.placement.on("gpu"), result.int8.mac_share) == (1, [], 1)
    assert note in notes(result)
    assert snr(classifier(), onnx.load(OUT)) > 30  # the floats: no Relu that a range stood for is lost
    assert snr(classifier(), as_built()) > 20


def test_the_scales_are_the_models_own_and_so_are_the_numbers():
    source = by_onnxruntime(net("a = Conv(x, u) b = Conv(a, v) y = Conv(b, w)"), extra_options=SYMMETRIC)
    strip(source)
    assert list(scales_of(OUT).values()) == [weights(source)[f"{name}_scale"] for name in "xaby"]
    np.testing.assert_allclose(answers(as_built(), samples(4)), answers(source, samples(4)), atol=1e-5)


@pytest.mark.parametrize("opset", [17, 21])
def test_16_bit_pairs_leave_their_layers_in_fp16(opset):
    model = net("a = Conv(x, u) b = Conv(a, v) c = Conv(b, w) y = Conv(c, k)", k=kernel(8, 8, seed=3))
    model.opset_import[0].version, model.ir_version = opset, 10
    wide = {"TensorQuantOverrides": {"b": [{"quant_type": QuantType.QInt16}]}, "UseQDQContribOps": opset < 21}
    result = strip(by_onnxruntime(model, extra_options=SYMMETRIC | wide))
    assert (result.int8.int8_nodes, precisions_of(OUT)) == (("a", "y"), {"b": "fp16", "c": "fp16"})
    assert "stay in FP16" in notes(result)
    assert [entry.domain for entry in onnx.load(OUT).opset_import if entry.domain == "com.microsoft"] == []


def test_an_output_with_no_scale_is_measured_or_stays_in_fp16():
    assert "With --data" in strip(by_training()).int8.reasons["y"]
    assert (sorted(scales_of(OUT).values()), precisions_of(OUT)) == ([f32(0.05), f32(0.07), f32(0.07)], {"y": "fp16"})
    assert quantize(by_training()).int8.mac_share == 1
    assert scales_of(OUT)["x"] == f32(0.05)
    assert snr(by_training(), as_built()) > 30


@pytest.mark.parametrize(
    ("middle", "more"),
    [
        ("n = BatchNormalization(a, s, b, m, var) r = Relu(n)", batchnorm(8) | {"var": batchnorm(8)["v"]}),
        ("n = Mul(a, half) r = Relu(n)", {"half": f32(0.5)}),
        ("n = Relu(a) r = Identity(n)", {}),
        ("n = Relu(a) t = Transpose <perm=[0,1,3,2]> (n) r = Transpose <perm=[0,1,3,2]> (t)", {}),
    ],
)
def test_scales_follow_their_tensors_through_later_passes(middle, more):
    source = by_training(middle, **{name: array for name, array in more.items() if name != "v"})
    assert "a" in strip(source).int8.int8_nodes
    assert scales_of(OUT)[onnx.load(OUT).graph.node[-1].input[0]] == f32(0.07)
    assert snr(source, as_built()) > 32


def test_a_gain_that_is_folded_does_not_keep_the_old_scale():
    source = by_training(f"{pair('a', 'ad', 'rs')} r = Mul(ad, gain)", gain=f32(0.01))
    source.graph.initializer.append(onnx.numpy_helper.from_array(f32(0.0007), "fine"))
    for node in source.graph.node[-3:-1]:
        node.input[1] = "fine"
    strip(source)
    assert snr(source, as_built()) > 32


@pytest.mark.parametrize("target", ["orin-jp7", "gpu"])
def test_a_strongly_typed_target_gets_symmetric_pairs_again(target):
    strip(
        by_onnxruntime(classifier(), activation_type=QuantType.QUInt8),
        target=target,
        passes=["strip-qdq", "convert-dtype"],
    )
    result = onnx.load(OUT)
    zeros = [weights(result)[node.input[2]] for node in result.graph.node if "QuantizeLinear" in node.op_type]
    assert {(zero.dtype.name, zero.any()) for zero in zeros} == {("int8", False)}
    assert snr(classifier(), result) > 22


def test_the_pairs_are_not_dropped_for_want_of_fp16():
    with pytest.raises(SurgeryError, match="add 'convert-dtype"):
        strip(by_training(), target="orin-jp7", passes=["strip-qdq"])


def test_integer_inputs_and_outputs_keep_their_meaning():
    text = """(uint8[1,256] x) => (int8[1,256] y) {
        d = DequantizeLinear(x, s, z) r = Neg(d) y = QuantizeLinear(r, t, zero)
    }"""
    model = parse(text, s=f32(0.25), z=np.array(100, np.uint8), t=f32(0.2), zero=ZERO)
    result, _ = transform(model, "strip-qdq")
    feeds = {"x": np.arange(256, dtype=np.uint8)[np.newaxis]}
    assert "QuantizeLinear" not in ops(result)
    np.testing.assert_array_equal(run(result, feeds), run(model, feeds), strict=True)


def test_a_computed_scale_is_rejected():
    model = net(f"s = ReduceMax <keepdims=0> (x) {pair('x', 'd', 's')} y = Conv(d, u)", zero=ZERO)
    with pytest.raises(SurgeryError, match="its scale is computed"):
        strip(model)


def test_models_that_compute_on_integers_are_rejected():
    operators = by_onnxruntime(classifier(), quant_format=QuantFormat.QOperator)
    quantize_dynamic("float.onnx", "dynamic.onnx")
    for model in (operators, onnx.load("dynamic.onnx")):
        with pytest.raises(SurgeryError, match="computes on integers"):
            strip(model)


def test_calibrate_alone_points_to_strip_qdq():
    with pytest.raises(SurgeryError, match="Put strip-qdq before it"):
        quantize(by_training(), settings={"passes": ["calibrate"]})


def test_check_and_convert_say_what_would_help(surgery):
    by_onnxruntime(classifier(), extra_options=SYMMETRIC)
    found = json.loads(surgery("check", "qdq.onnx", "--json").out)
    assert (found["loadables"], found["converted"]) == (0, {"segments": 1, "gpu_nodes": 0})
    assert {node.get("help") for node in found["nodes"] if node["op"] == "Conv"} == {"strip-qdq"}
    assert "--precision int8" in " ".join(surgery("convert", "qdq.onnx", "-o", "out.onnx").out.split())
    done = surgery("convert", "qdq.onnx", "-o", "out.onnx", "--precision", "int8")
    assert "simulated on noise" in " ".join((done.out + done.err).split())
    assert manifest()["placement"]["loadables"] == 1


def two_branches(join, constants=(), **more):
    """The scales of `large` and `small` differ a hundredfold. Each Conv has its weights behind a pair."""
    kernels = {"u": kernel(8, 4) * 100, "v": kernel(8, 4, seed=1)} | more
    scales = {"xs": f32(0.04), "wide": f32(6), "narrow": f32(0.06), "zero": ZERO, "zeros": np.zeros(8, np.int8)}
    scales |= {f"{name}s": np.abs(array).max((1, 2, 3)) / 127 for name, array in kernels.items()}
    rounded = " ".join(
        f"{w}q = QuantizeLinear <axis=0> ({w}, {w}s, zeros) {w}d = DequantizeLinear <axis=0> ({w}q, {w}s, zeros)"
        for w in kernels
    )
    branches = f"a = Conv(xd, ud) {pair('a', 'large', 'wide')} b = Conv(xd, vd) {pair('b', 'small', 'narrow')}"
    return net(f"{rounded} {pair('x', 'xd', 'xs')} {branches} {join}", **kernels | scales | dict(constants))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("join", "w"),
    [
        ("j = Concat <axis=1> (large, small) y = Conv(j, wd)", kernel(8, 16) * f32([0.01, 1]).repeat(8)[:, None, None]),
        (f"p = Abs(large) {pair('p', 'r', 'wide')} j = Min(r, small) {pair('j', 'jd', 'narrow')} y = Conv(jd, wd)",
         kernel(8, 8)),
        (f"j = Add(large, small) {pair('j', 'jd', 'wide')} t = Sigmoid(jd) c = Conv(small, wd) y = Add(c, t)",
         kernel(8, 8)),
    ],
    ids=["concat", "minimum", "a term with another consumer"],
)  # fmt: skip
def test_with_no_data_a_layer_that_ties_far_scales_stays_in_fp16(join, w, verify):
    model = two_branches(join, w=w)
    result = strip(model, verify=verify)
    assert "j" not in result.int8.int8_nodes
    assert {"a", "b"} <= set(result.int8.int8_nodes)
    assert snr(model, as_built()) > 20


def test_a_sum_may_tie_far_scales():
    model = two_branches(f"j = Add(large, small) {pair('j', 'jd', 'wide')} y = Conv(jd, wd)", w=kernel(8, 8))
    result = strip(model)
    assert ("j" in result.int8.int8_nodes, result.int8.simulation.goal.min_snr) == (True, 20)


def test_channel_scales_that_are_far_apart_keep_their_layers_in_fp16():
    scales = f32([6, 0.06]).repeat(4)
    join = "jq = QuantizeLinear(b, far, zeros) j = DequantizeLinear(jq, far, zeros) c = Conv(j, wd) y = Add(c, large)"
    result = strip(two_branches(join, w=kernel(8, 8), constants={"far": scales}), verify=False)
    assert "with one scale" in result.int8.reasons["c"]
