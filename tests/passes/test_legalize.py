"""Models that a target's TensorRT would misread or reject: each is rewritten exactly, rejected, or reported."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import PassManager, SurgeryError
from surgery.commands.check.examining import check_model
from surgery.dla.buildable import find_problems
from surgery.dla.targets.loading import load_target
from surgery.graph.snapshot import Snapshot
from surgery.pipeline.settings import default_passes
from surgery.quant.outcome import with_qdq
from surgery.report import Observer
from tests.models import all_nodes, f32, feeds_for, i64, noise, ops, parse, run, weights

JP5, JP60, JP6 = "orin-jp5", "orin-jp6.0", "orin-jp6"
CONSTANTS = {
    "g2": noise(2), "g4": noise(4), "b4": noise(4, seed=1), "g6": noise(6), "b6": noise(6, seed=1), "b18": noise(18),
    "w": noise(4, 4, 1, 1), "m": noise(6, 6), "qkv": noise(6, 18) / 3, "table": noise(9, 6), "mean": f32([0] * 4),
    "var": f32([1] * 4), "zero": i64(0), "one": i64(1), "two": i64(2), "last": i64(-1), "axis1": i64([1]),
    "none": i64([]), "sides": i64([1, 2]), "ring": i64([0, 0, 1, 2, 0, 0, 2, 0]), "twice": f32([2, 2]),
    "sizes": i64([12, 18]), "grow": f32([1, 1, 2, 3]), "parts": i64([1, 3]), "grid": np.tanh(noise(2, 3, 3, 2)),
    "mask": np.array([True, False, True, True]), "cos": noise(2, 6, 3), "sin": noise(2, 6, 3, seed=1),
    "theta": i64([2, 1, 3, 4]), "big": f32(100), "rois": f32([[0, 0, 5, 5]]), "first": i64([0]),
    "flags": np.int32([[1, 1, 1, 0], [1, 1, 0, 0]]), "k": i64([4000]), "at": i64([[1]]), "row": noise(1, 4, 6, 6),
    "s": f32(0.02), "z": np.int8(0), "u0": np.uint8(0), "u7": np.uint8(7), "u128": np.uint8(128),
    "steps": f32([0.1, 0.2, 0.3, 0.4]), "dead": f32([0.1, 0, 0.3, 0.4]), "z4": np.zeros(4, np.int8),
    "w8": (noise(4, 4, 1, 1) * 40).astype(np.int8), "b32": np.int32([5, -300, 70000, 0]),
}  # fmt: skip
IMAGE, TOKENS, BYTES = "float[2,4,6,6] x", "float[2,4,6] x", "uint8[2,4,6,6] x"


def model_of(body, opset=17, inputs=IMAGE, output="float", **more):
    """The output's shape is left to inference, and only the constants that the body reads are stored."""
    names = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    constants = {name: array for name, array in (CONSTANTS | more).items() if name in names}
    model = parse(f"({inputs}) => ({output}[] y) {{ {body} }}", opset=opset, ir_version=10, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    if "com.microsoft" in body:
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def converted(model, target=JP6, passes=None, **settings):
    notices, observer = [], Observer()
    observer.notice = notices.append
    result = PassManager(passes, target=target, **settings).run(model, observer)
    return result, [each for each in notices if each.startswith("TensorRT")]


def assert_is_legal_and_equal(model, result, target, tolerance=1e-5):
    assert not find_problems(result.model, load_target(target))
    assert result.model.opset_imports[""] <= load_target(target).max_opset
    feeds = feeds_for(model)
    if feeds["x"].dtype.kind in "iu":
        feeds["x"] = np.random.RandomState(0).randint(0, 256 if feeds["x"].itemsize == 1 else 9, feeds["x"].shape)
        feeds["x"] = feeds["x"].astype(feeds_for(model)["x"].dtype)
    (want,), (got,) = run(model, feeds), run(ir.to_proto(result.model), feeds)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got.astype(float), want.astype(float), 0, tolerance * np.abs(want.astype(float)).max())


REWRITTEN = [
    (JP5, 17, IMAGE, "y = LayerNormalization(x, g6, b6)"),
    (JP5, 17, IMAGE, "y = LayerNormalization <axis=2> (x, m)"),
    (JP6, 17, IMAGE, "n, a, r = LayerNormalization(x, g6) p = Add(n, a) y = Mul(p, r)"),
    (JP6, 17, IMAGE, "y, a = LayerNormalization(x, g6)"),
    (JP60, 18, IMAGE, "y = GroupNormalization <num_groups=2> (x, g2, g2)"),
    (JP6, 21, "float[N,4,H,6] x", "y = GroupNormalization <num_groups=2> (x, g4, b4)"),
    ("gpu", 23, IMAGE, "y = RMSNormalization(x, g6)"),
    (JP6, 15, IMAGE, "y, p, q = BatchNormalization <training_mode=1> (x, g4, b4, mean, var)"),
    (JP5, 17, f"{IMAGE}, float[4] scale", "y = InstanceNormalization(x, scale, b4)"),
    (JP60, 20, IMAGE, "y = Gelu(x)"),
    (JP5, 20, IMAGE, 'y = Gelu <approximate="tanh"> (x)'),
    (JP5, 18, IMAGE, "y = Mish(x)"),
    (JP6, 24, IMAGE, "y = Swish <alpha=1.5> (x)"),
    (JP5, 17, IMAGE, "r = Relu(x) d = Div(g6, r) i = IsInf <detect_negative=0> (d) y = Cast <to=1> (i)"),
    (JP5, 17, IMAGE, "y = Hardmax <axis=1> (x)"),
    (JP5, 17, IMAGE, "i = ArgMax(x) y = CastLike(i, x)"),
    (JP6, 18, IMAGE, "p = Mul(x, big) y = ReduceLogSumExp <keepdims=0> (p, axis1)"),
    ("gpu", 23, IMAGE, "y = Attention <is_causal=1> (x, x, x)"),
    (JP6, 23, IMAGE, "y = RotaryEmbedding(x, cos, sin)"),
    (JP6, 20, "float[2,2,3] x", "y = AffineGrid(x, theta)"),
    (JP6, 18, IMAGE, "y = CenterCropPad <axes=[2,3]> (x, parts)"),
    (JP6, 17, IMAGE, "y = Compress <axis=1> (x, mask)"),
    (JP6, 17, "float[2,20,1] x", "y = STFT(x, two, g6)"),
    (JP6, 17, "float[2,5,3,2] x", "y = DFT <inverse=1> (x)"),
    (JP6, 20, "float[2,3,6,1] x", "y = DFT <onesided=1> (x)"),
    # Sequences and optionals
    (JP6, 17, IMAGE, "q = SplitToSequence <axis=1, keepdims=0> (x) y = SequenceAt(q, last)"),
    ("gpu", 17, "float[2,N] x", "q = SplitToSequence <axis=1> (x, two) y = SequenceAt(q, one)"),
    (JP6, 17, IMAGE, "q = SplitToSequence <axis=1> (x, parts) e = SequenceErase(q, zero) y = SequenceAt(e, zero)"),
    (JP6, 17, IMAGE, "r = Relu(x) q = SequenceConstruct(x) i = SequenceInsert(q, r, zero) "
                     "y = ConcatFromSequence <axis=-1, new_axis=1> (i)"),
    (JP6, 17, IMAGE, "q = SplitToSequence(x) n = SequenceLength(q) i = Sub(n, one) y = SequenceAt(q, i)"),
    (JP6, 18, IMAGE, "o = Optional(x) e = OptionalGetElement(o) h = OptionalHasElement(o) y = Where(h, e, big)"),
    # Forms of opset 18 and later
    (JP60, 18, IMAGE, "a, b, c, d = Split <axis=1, num_outputs=4> (x) r = ReduceMax(a, axis1) y = Add(r, d)"),
    (JP5, 18, "float[2,N] x", "y, b = Split <axis=1, num_outputs=2> (x)"),
    (JP5, 18, IMAGE, "r = ReduceMean <noop_with_empty_axes=1> (x, none) y = ReduceSum(r, none)"),
    (JP5, 18, IMAGE, "y = Pad(x, sides, big, axis1)"),
    (JP5, 19, IMAGE, 'y = Pad <mode="wrap"> (x, ring)'),
    (JP5, 18, IMAGE, 'y = Resize <mode="linear", axes=[2,3]> (x, , twice)'),
    (JP5, 18, "float[N,4,6,6] x", "y = Resize <axes=[3,2]> (x, , , sizes)"),
    (JP6, 18, IMAGE, 'y = Resize <axes=[2,3], keep_aspect_ratio_policy="not_larger"> (x, , , sizes)'),
    ("gpu", 18, IMAGE, 'y = Resize <mode="linear", antialias=1> (x, , grow)'),
    (JP6, 19, IMAGE, 'y = Resize <mode="linear", coordinate_transformation_mode="half_pixel_symmetric"> (x, , grow)'),
    (JP6, 20, IMAGE, 'y = GridSample <mode="linear"> (x, grid)'),
    (JP6, 20, IMAGE, 'c = Gelu(x) y = GridSample <mode="cubic"> (c, grid)'),
    (JP5, 20, IMAGE, "p = Greater(x, s) a = ReduceMax(p, axis1) y = Cast <to=1, saturate=1> (a)"),
    (JP5, 21, f"{IMAGE}, bool flag", "y = If(flag) <then_branch = t () => (float[] p) { p = ReduceMin(x, axis1) }, "
                                     "else_branch = e () => (float[] q) { q = Mish(x) }>"),
    # What a parser ignores, or reads with another default
    (JP60, 17, "float[2,N,3] x", "d = Shape <start=1, end=2> (x) y = Cast <to=1> (d)"),
    (JP6, 18, IMAGE, 'y = ScatterND <reduction="none"> (x, at, row)'),
    (JP6, 17, IMAGE, "y, i = MaxPool <kernel_shape=[2,2]> (x)"),
    (JP6, 17, IMAGE, "q = QuantizeLinear(x, steps, z4) y = DequantizeLinear(q, steps, z4)"),
    (JP6, 17, IMAGE, "q = QuantizeLinear(x, s, u0) y = DequantizeLinear(q, s, u0)"),
    (JP5, 17, IMAGE, 'y = Einsum <equation="...ij,jk"> (x, m)'),
    ("gpu", 17, "float[6] x", "y = LogSoftmax(x)"),
    ("gpu", 17, "float[2,4,1] x", "y = InstanceNormalization(x, g4, b4)"),
    ("gpu", 21, "float[2,4] x", "y = GroupNormalization <num_groups=2> (x, g4, b4)"),
    (JP6, 17, "float[1,1,5,5] x", "y = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1> (x)"),
    # Bytes
    ("gpu", 17, BYTES, "t = Transpose(x) a, b = Split(t) c = Concat <axis=1> (b, a) y = Cast <to=1> (c)"),
    (JP6, 17, BYTES, "p = Greater(x, u128) y = Cast <to=1> (p)"),
    (JP6, 17, IMAGE, "p = Greater(x, s) u = Cast <to=2> (p) t = Transpose(u) y = Cast <to=1> (t)"),
    (JP5, 17, BYTES, "i = Cast <to=6> (x) y = Cast <to=1> (i)"),
    # The fused ops of ONNX Runtime
    (JP6, 13, IMAGE, 'y = com.microsoft.FusedConv <activation="Clip", activation_params=[0.0, 1.5]> (x, w, b4, x)'),
    (JP6, 13, "float[2,6] x", 'y = com.microsoft.FusedGemm <activation="LeakyRelu", activation_alpha=0.3> (x, m, b6)'),
    (JP6, 13, IMAGE, "y = com.microsoft.FusedMatMul <transA=1, alpha=0.5> (x, m)"),
    (JP6, 13, TOKENS, "y = com.microsoft.FusedMatMul <transBatchA=1, transBatchB=1, transB=1> (x, x)"),
    (JP5, 13, TOKENS, "a = com.microsoft.Gelu(x) b = com.microsoft.BiasGelu(a, b6) c = com.microsoft.FastGelu(b, g6) "
                      "y = com.microsoft.QuickGelu <alpha=1.0> (c)"),
    (JP6, 17, TOKENS, "r = Relu(x) y = com.microsoft.SkipLayerNormalization(x, r, g6, b6, g6)"),
    (JP5, 13, TOKENS, "n, , , t = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g6) y = Add(n, t)"),
    (JP6, 13, TOKENS, "n = SimplifiedLayerNormalization(x, g6) y = LayerNormalization(n, g6, b6)"),
    (JP6, 17, TOKENS, "y = com.microsoft.Attention <num_heads=2> (x, qkv, b18, flags)"),
    (JP6, 17, TOKENS, "r = Relu(x) y = com.microsoft.MultiHeadAttention <num_heads=3> (x, r, x, b18)"),
    (JP6, 17, "int32[2,4] x", "e, n = com.microsoft.EmbedLayerNormalization(x, x, table, table, table, g6, b6, flags) "
                              "y = com.microsoft.Attention <num_heads=2> (e, qkv, b18, n)"),
]  # fmt: skip


@pytest.mark.parametrize(("target", "opset", "inputs", "body"), REWRITTEN, ids=[each[3][:60] for each in REWRITTEN])
@pytest.mark.parametrize("passes", [["simplify"], []], ids=["simplify", "alone"])
def test_is_rewritten_exactly(passes, target, opset, inputs, body, parsed):
    model = model_of(body, opset, inputs)
    result, notices = converted(model, target, passes, verify=False)
    assert not notices
    assert_is_legal_and_equal(model, result, target)
    if passes and "N" not in inputs:
        assert parsed(ir.to_proto(result.model))
        assert [each.name for each in converted(result.model, target, [], verify=False)[0].reports] == []


def test_an_ordinary_model_gets_no_closing_pass():
    result, notices = converted(model_of("c = Conv(x, w) y = Relu(c)"))
    assert "legalize" not in [each.name for each in result.reports]
    assert not notices


def test_attribute_defaults_that_only_tensorrt_can_tell_apart():
    def attributes(body, opset=17):
        node = ir.to_proto(converted(model_of(body, opset), passes=[])[0].model).graph.node[0]
        return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    assert attributes("y = RoiAlign(x, rois, first)") == {"sampling_ratio": 0}
    assert attributes('y = GridSample <mode="linear"> (x, grid)', 20) == {}
    assert attributes('y = GridSample <mode="cubic"> (x, grid)', 20) == {"mode": b"bicubic"}
    assert attributes("q = QuantizeLinear(x, steps, z4) y = DequantizeLinear(q, steps, z4)") == {"axis": 1}


def test_the_opset_is_lowered_once_lowering_has_removed_the_obstacle():
    body = 'r = Resize <mode="linear", antialias=1> (x, , , small) c = Conv(r, w) y = ReduceMax(c, axis1)'
    model = model_of(body, 18, small=i64([2, 4, 3, 3]))
    assert_is_legal_and_equal(model, converted(model, JP5)[0], JP5, 0.01)
    with pytest.raises(
        SurgeryError, match="wrong engine from the Resize node 'r', because its parser ignores antialias"
    ):
        converted(model, JP5, ["simplify"])


@pytest.mark.parametrize(
    ("opset", "body", "cause"),
    [
        (18, "i = ArgMax(x) n = BitwiseNot(i) c = Cast <to=1> (n) y = ReduceMax(c, axis1)", "ignores the axes input"),
        (28, 'y = SpaceToDepth <blocksize=2, mode="CRD"> (x)', "ignores mode=CRD"),
        (16, 'y = ScatterND <reduction="add"> (x, at, row)', "ignores reduction=add"),
    ],
)
def test_what_would_be_misread_is_rejected_whatever_the_passes(opset, body, cause):
    for passes in ([], ["simplify", "convert-dtype"]):
        with pytest.raises(SurgeryError, match=f"TensorRT 8.6 would build a wrong engine .*{cause}"):
            converted(model_of(body, opset), JP60, passes, verify=False)


HALF = {name: CONSTANTS[name].astype(np.float16) for name in ("g4", "b4", "g6", "s", "w")}
BRANCH = (
    "y = If(flag) <then_branch = t () => (float16[] p) { p = InstanceNormalization(x, g4, b4) }, "
    "else_branch = e () => (float16[] q) { q = Relu(x) }>"
)


@pytest.mark.parametrize("passes", [[], default_passes("keep"), None], ids=["none", "keep", "fp16"])
@pytest.mark.parametrize(
    ("opset", "body", "op"),
    [
        (17, "y = InstanceNormalization(x, g4, b4)", "InstanceNormalization"),
        (17, BRANCH, "InstanceNormalization"),
        (19, "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "DequantizeLinear"),
    ],
)
def test_tensorrt_8_gets_fp32_parameters_from_an_fp16_export(opset, body, op, passes):
    model = model_of(body, opset, "float16[2,4,6,6] x, bool flag", "float16", **HALF)
    result = converted(model, JP5, passes)[0]
    (node,) = (node for node in result.model.graph.all_nodes() if node.op_type == op)
    assert node.inputs[1].dtype == ir.DataType.FLOAT
    assert result.verification.verified


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_decomposed_normalization_squares_in_fp32(dtype, precision, tmp_path):
    model = model_of(
        "y = LayerNormalization(x, g6)", 17, f"{dtype}[2,4,6] x", dtype, **HALF if dtype != "float" else {}
    )
    np.save(tmp_path / "x.npy", feeds_for(model)["x"] * 400)
    result = converted(model, JP5, default_passes(precision), data=tmp_path / "x.npy")[0]
    (square,) = (node for node in result.model.graph if node.op_type == "Mul" and len(set(node.inputs)) == 1)
    assert square.outputs[0].dtype == ir.DataType.FLOAT
    assert (
        square.name in result.fp32_nodes or dtype == "float16"
    )  # the build constrains each FP32 node of a mixed model


def test_the_squares_inside_a_norm_do_not_overflow(tmp_path):
    model = model_of("n = ReduceL2 <axes=[1]> (x) y = Div(x, n)")
    np.save(tmp_path / "x.npy", feeds_for(model)["x"] * 400)
    result = converted(model, "gpu", data=tmp_path / "x.npy")[0]
    assert ops(ir.to_proto(result.model)).count("ReduceL2") == 0
    assert [node.outputs[0].dtype for node in result.model.graph if node.op_type == "Mul"] == [ir.DataType.FLOAT]


PINNED = [
    "y = Gemm <alpha=0.5, beta=2.0, transB=1> (x, m, b6)", "y = ReduceSumSquare <axes=[1]> (x)", "y = HardSwish(x)",
    "y = ReduceL1 <keepdims=0> (x)", "y = LogSoftmax(x)", "y = Mean(x, g6, b6)", "y = Max(x, g6, b6)",
    "y = Celu <alpha=2.0> (x)", "y = Shrink <bias=0.2> (x)", "y = LpNormalization <p=1> (x)", "y = Clip(x, s, top)",
    "y = LayerNormalization(x, g6)",
]  # fmt: skip


@pytest.mark.parametrize("body", PINNED)
@pytest.mark.parametrize("constraint", [{"place-layers": {"gpu": "y"}}, {"convert-dtype": {"keep_fp32": "y"}}])
def test_a_constraint_reaches_every_layer(constraint, body, parsed):
    model = model_of(body, 17, "float[2,6] x, float top")
    result = converted(model, JP60, [constraint])[0]
    assert_is_legal_and_equal(model, result, JP60)
    nodes = [node for node in result.model.graph if node.op_type != "Cast"]
    assert {node.name for node in nodes} <= {*(result.gpu_nodes if "place-layers" in constraint else result.fp32_nodes)}
    helpers = ("CONSTANT", "SHUFFLE", "CAST", "IDENTITY")
    assert len([kind for kind in parsed(ir.to_proto(result.model)) if kind not in helpers]) == len(nodes) > 1


def test_a_gemm_that_placement_keeps_on_the_gpu_is_split_while_the_model_is_fp32():
    body = "c = Conv(x, w) e = Erf(c) r = ReduceMax <axes=[1,2], keepdims=0> (e) f = Erf(r) y = Gemm(f, m, b6)"
    model = model_of(body, 17, "float[1,4,64,6] x")
    result = converted(model, JP6, default_passes())[0]
    assert result.reports[2].changes == {"split a gemm": 1}
    assert result.reports[-1].name == "place-layers"
    assert result.gpu_nodes == {"y", "y/Add"}
    unplaced = converted(model, JP6, ["lower-for-dla"])[0]
    assert ops(ir.to_proto(unplaced.model))[-1] == "Gemm"


def test_a_pattern_names_every_node_of_a_decomposed_op():
    passes = ["simplify", "lower-for-dla", {"place-layers": {"gpu": "n"}}]
    result = converted(model_of("n = Mish(x) y = Conv(n, w)", 18), JP5, passes)[0]
    assert [place.op for place in result.placement.nodes if place.pinned][:3] == ["Softplus", "Tanh", "Mul"]


def test_approximate_still_sees_the_fused_ops():
    model = model_of("n = LayerNormalization(x, g6) y = Gelu(n)", 20)
    result = converted(model, JP5, default_passes("fp16", JP5, approximate=True))[0]
    found = [each.function for report in result.reports for each in report.approximations]
    assert found == ["LayerNormalization", "GELU"]
    assert result.model.opset_imports[""] == 17


QDQ = "q = QuantizeLinear(x, s, {0}) d = DequantizeLinear(q, s, {0}) v = DequantizeLinear <axis=0> (w8, {1}, z4) "


@pytest.mark.parametrize(
    "body",
    [
        QDQ.format("z", "steps") + "b = DequantizeLinear <axis=0> (b32, steps) y = Conv(d, v, b)",
        QDQ.format("z", "dead") + "y = Conv(d, v)",
        QDQ.format("u128", "steps") + "y = Conv(d, v)",
    ],
)
def test_qdq_is_repaired_unless_the_precision_is_kept(body, parsed):
    model = model_of(body)
    result, notices = converted(model, "gpu")
    assert not notices
    assert_is_legal_and_equal(model, result, "gpu")
    assert parsed(ir.to_proto(result.model))
    kept, notices = converted(model, JP6, default_passes("keep"))
    assert "DequantizeLinear" in " ".join(notices)
    assert weights(ir.to_proto(kept.model)).keys() == weights(model).keys()


UNBUILDABLE = [
    ("float[1,5000] x", "y, i = TopK(x, k)", "TopK node 'y', because its K of 4000 is over the limit of 3840"),
    (IMAGE, "p, i = MaxPool <kernel_shape=[2,2]> (x) y = Cast <to=1> (i)", "MaxPool gives no indices"),
    (BYTES, "a = Add(x, x) y = Cast <to=1> (a)", "takes UINT8 only as a graph input or output"),
    (IMAGE, "q = QuantizeLinear(x, s, u7) y = DequantizeLinear(q, s, u7)", "zero point must be 0"),
]


@pytest.mark.parametrize(("inputs", "body", "cause"), UNBUILDABLE)
def test_what_cannot_be_built_is_rejected_or_named(inputs, body, cause, tmp_path):
    model = model_of(body, 17, inputs)
    with pytest.raises(SurgeryError, match=f"TensorRT 10.3 cannot build .*{cause}"):
        converted(model, verify=False)
    for settings in ({"target": "gpu"}, {"passes": default_passes("keep")}):
        assert cause in converted(model, verify=False, **settings)[1][0]
    onnx.save(model, tmp_path / "net.onnx")
    summary = json.loads(json.dumps(check_model(tmp_path / "net.onnx").summary()))
    assert not summary["buildable"]
    assert cause in summary["notices"][0]
    assert "rewrites it" not in summary["notices"][0]
    assert summary["nodes"][0]["problem"]["kind"] == "rejected"
    assert summary["nodes"][0]["reason"].startswith("TensorRT cannot build it")


def test_a_lasting_problem_is_rejected_before_the_long_work():
    finished = []
    observer = Observer()
    observer.finished = lambda report: finished.append(report.name)
    with pytest.raises(SurgeryError, match="TopK"):
        PassManager().run(model_of("y, i = TopK(x, k)", 17, "float[1,5000] x"), observer)
    assert finished == ["simplify"]


@pytest.mark.parametrize(
    ("inputs", "body", "cause"),
    [
        (IMAGE, "y = Det(x)", "Det node 'y', because its parser has no importer"),
        (IMAGE, "y = custom.Warp(x)", "Load a plugin named Warp"),
        (IMAGE, "y = custom.Relu(x)", "takes it for ONNX's own Relu"),
        (IMAGE, "y = Swish(x)", "Load a plugin named Swish"),  # opset 17 has no such op
        ("uint16[2,4] x", "y = Cast <to=1> (x)", "it has no UINT16 tensors"),
    ],
)
def test_what_a_user_may_still_serve_gets_a_notice(inputs, body, cause):
    (notice,) = converted(model_of(body, 17, inputs), verify=False)[1]
    assert cause in notice


def test_check_says_what_convert_rewrites(tmp_path):
    onnx.save(model_of("n = LayerNormalization(x, g6) y = ReduceMax(n, axis1)", 18), tmp_path / "net.onnx")
    summary = check_model(tmp_path / "net.onnx", target=JP5).summary()
    assert [node["problem"]["kind"] for node in summary["nodes"]] == ["doubtful", "misread"]
    assert {node["problem"]["cure"] for node in summary["nodes"]} == {"'surgery convert' rewrites it."}
    assert check_model(tmp_path / "net.onnx", target=JP6).buildable


def test_a_function_with_the_name_of_an_op_is_inlined_whatever_the_passes():
    text = """(float[2] x) => (float[2] y) { y = custom.Relu(x) }
        <domain: "custom", opset_import: ["": 17]> Relu (a) => (b) { b = Neg(a) }"""
    assert ops(ir.to_proto(converted(parse(text), passes=[])[0].model)) == ["Neg"]


def test_an_opset_9_pad_that_states_an_idle_value_is_raised():
    model = model_of('y = Pad <mode="reflect", pads=[0,0,1,1,0,0,1,1], value=0.0> (x)', 9)
    result = converted(model, passes=["simplify"])[0]
    assert result.model.opset_imports[""] == 13
    assert [node.op_type for node in all_nodes(ir.to_proto(result.model).graph)] == ["Pad"]


def test_batch_statistics_with_shared_constants_are_verified_and_named():
    model = model_of("y, p, q = BatchNormalization <training_mode=1> (x, var, mean, mean, var)", 15)
    result, (notice,) = converted(model)
    assert result.verification.verified
    assert "no normalization by batch statistics" in notice


def test_fp16_scales_below_opset_19_are_repaired():
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    result, notices = converted(model_of(body, 17, "float16[2,4] x", "float16", **HALF), verify=False)
    assert not notices
    assert ops(ir.to_proto(result.model)) == ["Cast", "QuantizeLinear", "DequantizeLinear", "Cast"]


def test_an_fp16_export_in_int8_keeps_fp32_parameters_and_can_be_given_qdq(tmp_path):
    body = "c = Conv(x, w) n = InstanceNormalization(c, g4, b4) y = Conv(n, w)"
    model = model_of(body, 17, "float16[2,4,6,6] x", "float16", **HALF)
    np.save(tmp_path / "x.npy", noise(8, 4, 6, 6).astype(np.float16))
    result = converted(model, JP5, default_passes("int8", JP5), data=tmp_path / "x.npy")[0]
    (norm,) = (node for node in result.model.graph if node.op_type == "InstanceNormalization")
    assert norm.inputs[1].dtype == ir.DataType.FLOAT
    explicit = with_qdq(Snapshot.of(result.model), result.int8, load_target(JP5)).proto
    assert "QuantizeLinear" in ops(explicit)
    assert explicit.opset_import[0].version == 19
