import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from surgery import PassManager, SurgeryError
from tests.models import conv_bn_relu, f32, feeds_for, i64, interface, noise, ops, parse, run, transform, weights


@pytest.fixture
def convert(tmp_path):
    """Converts under verification, and checks the result in numpy's real half arithmetic too."""

    def call(model, feeds=None, target="orin", **options):
        feeds = feeds or feeds_for(model)
        np.savez(tmp_path / "data.npz", **feeds)
        result, report = transform(
            model, {"convert-dtype": options}, data=tmp_path / "data.npz", verify=True, target=target
        )
        onnx.checker.check_model(result, full_check=True)
        assert interface(result) == interface(model)
        for want, got in zip(run(model, feeds), ReferenceEvaluator(result).run(None, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=0.02 * np.abs(want).max())
        return result, report

    return call


def types(model):
    return {name: array.dtype.name for name, array in weights(model).items()}


def chain(body, **constants):
    return parse(f"(float[1,4,3,3] x) => (float[1,4,3,3] y) {{ {body} }}", w=noise(4, 4, 1, 1), **constants)


def test_casts_go_only_at_the_interface(convert):
    result, report = convert(chain("a = Conv(x, w)  b = Relu(a)  c = Add(b, x)  y = Conv(c, w)"))
    assert ops(result) == ["Cast", "Conv", "Relu", "Add", "Conv", "Cast"]
    assert types(result) == {"w": "float16"}
    assert not report.declines
    assert convert(result)[0] == result


@pytest.mark.parametrize("first", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("second", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("keep_io", [True, False])
def test_every_direction(first, second, keep_io):
    start, _ = transform(conv_bn_relu(), {"convert-dtype": {"to": first, "keep_io": keep_io}}, verify=True)
    result, _ = transform(start, {"convert-dtype": {"to": second, "keep_io": keep_io}}, verify=True)
    onnx.checker.check_model(result, full_check=True)
    assert set(types(result).values()) == {{"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[second]}
    assert ops(result).count("Cast") == (2 if keep_io and second != "fp32" else 0)


@pytest.mark.parametrize(
    ("body", "scale", "node", "reason"),
    [
        ("sq = Mul(a, a)  b = Div(sq, a)", 300, "sq", "would overflow"),
        ("s = Mul(a, small)  t = Mul(s, small)  u = Div(t, small)  b = Div(u, small)", 1, "t", "would vanish"),
        ("s = Mul(a, huge)  b = Div(s, huge)", 1, "s", "the constant 'huge' reaches 1e+06"),
        ("s = Abs(a)  g = Add(s, guard)  b = Div(a, g)", 1, "g", "the constant 'guard'"),
    ],
)
def test_keeps_in_fp32_what_fp16_would_break(convert, body, scale, node, reason):
    model = chain(f"a = Conv(x, w)  {body}  y = Conv(b, w)", small=f32(1e-4), huge=f32(1e6), guard=f32(1e-12))
    result, report = convert(model, {"x": noise(1, 4, 3, 3) * scale})
    assert reason in report.declines[node]
    assert not {"a", "y"} & set(report.declines)
    assert ops(result).count("Cast") == 4


def test_the_data_decides(convert):
    assert not convert(chain("a = Conv(x, w)  y = Mul(a, a)"))[1].declines


def test_a_tiny_learnt_bias_costs_no_casts(convert):
    model = chain("a = Conv(x, w)  b = Add(a, bias)  y = Conv(b, w)", bias=f32([1e-6, -1e-6, 2e-6]))
    assert not convert(model)[1].declines


def test_a_mask_stays_fp32_although_the_samples_mask_nothing(convert):
    model = parse(
        """(float[2,4] x, float[2,4] keep) => (float[2,4] y) {
            d = Sub(one, keep)  p = Mul(d, lowest)  s = Add(x, p)  y = Softmax(s)
        }""",
        one=f32(1),
        lowest=f32(np.finfo(np.float32).min),
    )
    result, _ = convert(model, {"x": noise(2, 4), "keep": np.ones((2, 4), np.float32)})
    masked = {"x": noise(2, 4), "keep": f32([[1, 0, 1, 0], [0, 0, 0, 0]])}
    np.testing.assert_allclose(ReferenceEvaluator(result).run(None, masked)[0], run(model, masked)[0], atol=2e-3)


def test_a_weight_read_in_two_types_is_kept_in_both(convert):
    result, report = convert(chain("a = Conv(x, w)  y = Conv(a, w)"), keep_fp32="y")
    assert sorted(types(result).values()) == ["float16", "float32"]
    assert report.declines == {"y": "stays FP32 because the pattern 'y' keeps it"}
    assert ops(result) == ["Cast", "Conv", "Cast", "Conv"]


def test_a_cheap_node_between_fp32_nodes_is_not_wrapped_in_casts(convert):
    result, report = convert(chain("a = Conv(x, w)  r = Relu(a)  y = Conv(r, w)"), keep_fp32=["a", "y"])
    assert ops(result) == ["Conv", "Relu", "Conv"]
    assert "saves casts" in report.declines["r"]


def test_an_existing_cast_makes_the_new_type_itself(convert):
    model = parse(
        "(uint8[1,4,3,3] x) => (float[1,4,3,3] y) { f = Cast <to=1> (x)  y = Conv(f, w) }", w=noise(4, 4, 1, 1)
    )
    assert ops(convert(model, {"x": np.arange(36, dtype=np.uint8).reshape(1, 4, 3, 3)})[0]) == ["Cast", "Conv", "Cast"]


def test_resize_scales_stay_fp32(convert):
    model = parse(
        "(float[1,1,2,10] x) => (float[1,1,2,13] y) { r = Relu(x)  y = Resize(r, , k) }", k=f32([1, 1, 1, 1.3001])
    )
    assert types(convert(model)[0]) == {"k": "float32"}


def test_an_unbounded_clip_converts(convert):
    result, report = convert(chain("a = Conv(x, w)  y = Clip(a, low, high)", low=f32(0), high=f32(3.4e38)))
    assert not report.declines
    assert weights(result)["high"] == 65504


def test_plugins_and_subgraphs_keep_their_types():
    model = parse(
        """(float[1,4,3,3] x, bool flag) => (float[1,4,3,3] y) <float[1,4,3,3] p> {
            a = Conv(x, w)  p = custom.Warp(a)  c = Conv(p, w)
            y = If(flag) <then_branch = t () => (float[1,4,3,3] r) { r = Relu(c) },
                          else_branch = e () => (float[1,4,3,3] n) { n = Neg(c) }>
        }""",
        w=noise(4, 4, 1, 1),
    )
    result, report = transform(model, "convert-dtype", verify=True)
    assert ops(result) == ["Cast", "Conv", "Cast", "Warp", "Cast", "Conv", "Cast", "If"]
    assert "plugin" in report.declines["p"]
    assert "subgraph" in report.declines["y"]


def test_without_verification_or_data_the_model_is_never_run(monkeypatch):
    monkeypatch.delattr("onnxruntime.InferenceSession")
    model = chain("a = Conv(x, w)  sq = Pow(a, two)  m = ReduceMean(sq)  r = Sqrt(m)  y = Div(a, r)", two=f32(2))
    result, report = transform(model, "convert-dtype")
    assert "was not run" in report.notes[0]
    assert {"sq", "m", "r"} <= set(report.declines)
    assert types(result)["w"] == "float16"


def test_double_is_narrowed_where_it_fits():
    text = "(double[2] x) => (double[2] y, double[2] z) { y = Mul(x, fits)  z = Mul(x, vast) }"
    result, report = transform(
        parse(text, fits=np.array(3.0), vast=np.array(1e100)), {"convert-dtype": {"to": "fp32"}}, verify=True
    )
    assert types(result) == {"fits": "float32", "vast": "float64"}
    assert "FP32 cannot hold" in report.declines["z"]


def test_a_double_interface_can_be_converted_too():
    model = parse("(double[2] x) => (double[2] y) { y = Mul(x, k) }", k=np.array(3.0))
    result, _ = transform(model, {"convert-dtype": {"to": "fp32", "keep_io": False}}, verify=True)
    assert {value.type.tensor_type.elem_type for value in (*result.graph.input, *result.graph.output)} == {
        onnx.TensorProto.FLOAT
    }


def test_indices_are_narrowed_and_shapes_are_not(convert):
    text = "(float[4,3] x) => (float[9] y) { s = Slice(x, start, end)  y = Reshape(s, flat) }"
    result, _ = convert(parse(text, start=i64([1]), end=i64([2**63 - 1]), flat=i64([-1])), to="keep")
    assert [types(result)[name] for name in result.graph.node[0].input[1:]] == ["int32"] * 4
    assert types(result)["flat"] == "int64"


@pytest.mark.parametrize(
    ("target", "largest", "dtype"),
    [("orin-jp5", 1000, "int32"), ("orin-jp5", 2**40, "int64"), ("orin-jp6", 1000, "int64")],
)
def test_integer_arithmetic_narrows_where_needed_and_safe(convert, target, largest, dtype):
    model = parse("(int64[2] x) => (int64[2] y) { h = Mul(x, k)  y = Add(h, k) }", k=i64(3))
    result, report = convert(model, {"x": i64([1, largest])}, target, to="keep")
    assert types(result) == {"k": dtype}
    assert bool(report.declines) == (largest > 2**31)


def test_bf16_is_rejected_for_a_target_without_it():
    with pytest.raises(SurgeryError, match="has no BF16"):
        transform(conv_bn_relu(), {"convert-dtype": {"to": "bf16"}}, target="orin-jp5")


LOWEST = np.finfo(np.float32).min


def test_a_constant_mask_stays_finite_in_bf16():
    model = parse("(float[2,2] x) => (float[2,2] y) { s = Add(x, mask)  y = Softmax(s) }", mask=f32([[0], [LOWEST]]))
    result, _ = transform(model, {"convert-dtype": {"to": "bf16"}}, verify=True)
    assert weights(result)["mask"].astype(np.float64).ravel().tolist() == [0, -(2.0**128 - 2.0**120)]


def test_a_fed_mask_past_bf16_stays_fp32(convert):
    model = parse("(float[2,2] x, float[2,1] mask) => (float[2,2] y) { s = Add(x, mask)  y = Softmax(s) }")
    _, report = convert(model, {"x": noise(2, 2), "mask": f32([[0], [LOWEST]])}, to="bf16")
    assert "BF16 ends at" in report.declines["s"]


def test_classical_ml_ops_keep_their_types():
    model = parse("(double[1,2] x) => (double[1,2] y) { r = Relu(x)  y = Binarizer <threshold=0.5> (r) }")
    model.graph.node[1].domain = "ai.onnx.ml"
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    _, report = transform(model, {"convert-dtype": {"to": "fp32"}})
    assert "ai.onnx.ml" in report.declines["y"]


@pytest.mark.parametrize(("scale", "device"), [(1, "dla"), (1e6, "gpu")])
def test_a_model_that_only_moves_numbers_gets_no_cast_and_is_constrained_only_if_they_are_large(
    tmp_path, scale, device
):
    np.save(tmp_path / "x.npy", noise(1, 4, 2, 2) * scale)
    model = parse("(float[1,4,2,2] x) => (float[1,8,2,2] y) { y = Concat <axis=1> (x, x) }")
    placement = PassManager(data=tmp_path / "x.npy").run(model).placement
    assert [(place.op, place.device) for place in placement.nodes] == [("Concat", device)]
