"""What is not rewritten, and the reason that the user is given."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery import PassManager
from tests.models import f32, i64, noise, ops, parse, transform

LOWER = "lower-for-dla"


def model_of(body, shape="2,4,8,8", kind="float", **constants):
    text = f"({kind}[{shape}] x, {kind}[{shape}] z) => ({kind} y) {{ {body} }}"
    model = parse(text, opset=19, ir_version=9, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


DECLINED = [
    ("weights are not constant", model_of("y = MatMul(x, z)")),
    ("weights are not constant", model_of("y = Conv <strides=[9,9]> (x, z)")),
    ("weights for each sample", model_of("y = MatMul(x, k)", k=noise(4, 8, 3))),
    ("bias is not constant", model_of("y = Gemm(x, k, z)", "4,4", k=noise(4, 4))),
    ("input is transposed", model_of("y = Gemm <transA=1> (x, k)", "4,4", k=noise(4, 4))),
    ("divisor is not constant", model_of("y = Div(x, z)")),
    ("reciprocal of its divisor", model_of("y = Div(x, k)", k=f32(0))),
    ("reciprocal of its divisor", model_of("y = Div(x, k)", kind="float16", k=np.float16(6e4))),
    ("whole number from 1 to 8", model_of("y = Pow(x, k)", k=f32(2.5))),
    ("whole number from 1 to 8", model_of("y = Pow(x, k)", k=f32(-1))),
    ("is not one number", model_of("y = Pow(x, z)")),
    ("NaN", model_of("y = Clip(x, k)", k=f32(np.nan))),
    ("along the batch", model_of("a = Conv(x, w) b = Concat <axis=0> (a, a) y = Conv(b, w)", w=noise(4, 4, 1, 1))),
    ("out of range", model_of("y = Gather <axis=1> (x, k)", k=i64([0, 4]))),
    ("fill is not finite", model_of("y = Pad(x, k, v)", k=i64([0, 0, 1, 1] * 2), v=f32(-np.inf))),
    ("both crops and copies", model_of('y = Pad <mode="edge"> (x, k)', k=i64([0, 0, -1, 0, 0, 0, 2, 0]))),
    ("wider than its input", model_of('y = Pad <mode="reflect"> (x, k)', k=i64([0, 0, 8, 0, 0, 0, 0, 0]))),
    ("keeps nothing", model_of("y = Pad(x, k)", k=i64([0, 0, -8, 0, 0, 0, 2, 0]))),
    ("indices are used", model_of("m, i = MaxPool <kernel_shape=[9,9]> (x) y = Cast <to=1> (i)", "1,1,9,9")),
    ("sees only padding", model_of("y = Conv <pads=[9,0,9,0], strides=[20,1]> (x, k)", k=noise(1, 4, 1, 1))),
    ("sees only padding", model_of("y = MaxPool <kernel_shape=[9,9], pads=[9,0,0,0]> (x)", "1,1,9,9")),
    ("sees only padding", model_of("y = AveragePool <kernel_shape=[9,9], pads=[9,0,0,0]> (x)", "1,1,9,9")),
    (
        "disagree on its auto_pad",
        model_of('y = MaxPool <kernel_shape=[1,1], strides=[20,20], auto_pad="SAME_UPPER"> (x)'),
    ),
    (
        "disagree on its auto_pad",
        model_of('y = Conv <strides=[9,9], auto_pad="SAME_UPPER"> (x, k)', k=noise(1, 4, 1, 1)),
    ),
    ("disagree on its padding", model_of("y = ConvTranspose <output_shape=[12,12]> (x, k)", k=noise(4, 1, 2, 2))),
    ("two dimensions", model_of("y = Conv(x, k)", "1,2,4,4,4,4", k=noise(1, 2, 2, 2, 2, 2))),
    (
        "it crops",
        model_of(
            'y = Resize <coordinate_transformation_mode="tf_crop_and_resize"> (x, r, , k)',
            r=f32([0] * 4 + [1] * 4),
            k=i64([2, 4, 5, 5]),
        ),
    ),
    ("cannot compute it", model_of('y = Resize <mode="cubic"> (x, , k)', k=f32([1, 1.5, 1.5, 1.5]))),
    ("do not divide", model_of("y = Conv(x, k)", "1,8209,1,1", k=noise(1, 8209, 1, 1))),
    ("dimension of 9000", model_of("y = Conv(x, k)", "1,1,1,9000", k=noise(1, 1, 1, 3))),
    ("would overflow FLOAT16", model_of("y = HardSigmoid <alpha=100000.0> (x)", kind="float16")),
    (
        "by the estimate",
        model_of('a = Tanh(x) y = Resize <mode="linear"> (a, , , k)', "1,21,33,33", k=i64([1, 21, 520, 520])),
    ),
    ("by the estimate", model_of("a = Conv(x, k) b = HardSwish(a) y = Erf(b)", k=noise(4, 4, 1, 1))),
    ("by the estimate", model_of("a = Erf(x) b = HardSwish(a) y = Conv(b, k)", k=noise(4, 4, 1, 1))),
    ("by the estimate", model_of("a = Erf(x) b = HardSwish(a) y = Erf(b)")),
    (
        "by the estimate",
        model_of(
            "a = Conv(x, k) b = Erf(a) y = Conv <strides=[9,9]> (b, v)",
            k=noise(4, 4, 1, 1).repeat(3, 2).repeat(3, 3),
            v=noise(1, 4, 1, 1),
        ),
    ),
    (
        "infinities",
        model_of("a = Add(x, k) y = Pad(a, p)", k=np.full((2, 4, 8, 8), -np.inf, np.float32), p=i64([0, 0, 1, 1] * 2)),
    ),
    ("indices are out of range", model_of("y = GatherElements <axis=1> (x, k)", "1,2", k=i64([[0, 2]]))),
    ("overwrite one element", model_of("y = ScatterElements <axis=1> (x, k, z)", "1,2", k=i64([[1, 1]]))),
]


@pytest.mark.parametrize(("reason", "model"), DECLINED, ids=[reason for reason, _ in DECLINED])
def test_declines(reason, model):
    result, report = transform(model, LOWER)
    assert ops(result) == ops(model)
    assert any(reason in sentence for sentence in report.declines.values()), report.declines


def test_an_op_that_is_newer_than_the_rules_is_left_alone(monkeypatch):
    monkeypatch.setattr("surgery.passes.lowering._NEWEST_OPSET", 13)
    result, _ = transform(model_of("a = Neg(x) y = HardSwish(a)"), LOWER, {"place-layers": {"dla": "*"}})
    assert ops(result) == ["BatchNormalization", "HardSwish"]
    assert "opset 14 has changed" in transform(model_of("y = HardSwish(x)"), LOWER)[1].declines["y"]


def test_integers_are_left_alone():
    model = model_of("f = Flatten(x) y = MatMul(f, w)", "1,2,1,1", "int64", w=i64([[1, 2], [3, 4]]))
    assert ops(transform(model, LOWER)[0]) == ["Flatten", "MatMul"]


def test_a_legal_model_is_left_as_it_is():
    model = model_of("a = Conv(x, k) b = Relu(a) c = GlobalMaxPool(b) y = Mul(b, c)", k=noise(4, 4, 1, 1))
    result, report = transform(model, LOWER)
    assert (ops(result), dict(report.changes)) == (ops(model), {})


TAIL = model_of("a = Conv(x, k) b = HardSwish(a) y = Erf(b)", "1,4,8,8", k=noise(4, 4, 1, 1))
MIDDLE = model_of("a = Conv(x, k) b = HardSwish(a) y = Conv(b, k)", k=noise(4, 4, 1, 1))


@pytest.mark.parametrize(
    ("model", "later", "settings", "stays"),
    [
        (MIDDLE, "place-layers", {}, False),
        (MIDDLE, {"place-layers": {"gpu": "b"}}, {}, True),
        (MIDDLE, {"convert-dtype": {"keep_fp32": "b"}}, {}, True),
        (MIDDLE, {"convert-dtype": {"to": "bf16"}}, {}, True),
        (TAIL, "place-layers", {}, True),
        (TAIL, {"place-layers": {"dla": "b"}}, {}, False),
        (TAIL, "place-layers", {"require": {"max_gpu_nodes": 1}}, False),
        (TAIL, "place-layers", {"target": "spark"}, False),  # there is no GPU to fall back to
    ],
)
def test_what_the_user_wants_outranks_the_cost_model(model, later, settings, stays):
    assert ("HardSwish" in ops(transform(model, LOWER, later, **settings)[0])) == stays


def test_a_node_kept_on_the_gpu_takes_nothing_into_its_weights():
    model = model_of("a = Conv(x, k) b = HardSigmoid(a) y = Conv(b, k)", k=noise(4, 4, 1, 1))
    result, _ = transform(model, LOWER, {"place-layers": {"gpu": "a", "dla": "b"}})
    assert ops(result) == ["Conv", "BatchNormalization", "Clip", "Conv"]
    assert list(result.graph.node[0].input) == ["x", "k"]


def test_a_lowered_sum_of_squares_is_still_kept_in_fp32():
    model = model_of(
        "a = Pow(x, two) b = ReduceMean(a, one) y = Add(b, guard)", two=f32(2), one=i64([1]), guard=f32(1e-12)
    )
    result = PassManager([LOWER, "convert-dtype"]).run(model)
    computing = [node for node in result.model.graph if node.op_type != "Cast"]
    assert [(node.op_type, node.outputs[0].dtype) for node in computing] == [
        (op, ir.DataType.FLOAT) for op in ("Mul", "Conv", "Add")
    ]


@pytest.mark.parametrize(
    ("batch", "target", "why"), [("N", "orin", "Pin 'x' with --shape"), ("1", "gpu", "has no DLA")]
)
def test_is_skipped_with_a_reason(batch, target, why):
    model = parse(f"(float[{batch},3,4,4] x) => (float[{batch},3,1,1] y) {{ y = GlobalAveragePool(x) }}")
    result, report = transform(model, LOWER, target=target)
    assert ops(result) == ["GlobalAveragePool"]
    assert why in report.notes[0]


def test_an_average_that_the_runtime_divides_otherwise_is_left_alone(monkeypatch):
    pool = "y = AveragePool <kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1> (x)"
    whole_windows = np.multiply.outer(*[f32([1, 1, 1, 2 / 3])] * 2)[np.newaxis, np.newaxis]
    monkeypatch.setattr("surgery.passes.lowering.builder.LoweringBuilder.probed", lambda *_, **__: whole_windows)
    result, _ = transform(model_of(pool), LOWER)
    assert "ceil_mode" in {each.name for node in result.graph.node for each in node.attribute}
    monkeypatch.setattr(
        "surgery.passes.lowering.builder.LoweringBuilder.probed", lambda *_, **__: np.ones_like(whole_windows)
    )
    result, _ = transform(model_of(pool), LOWER)
    assert "ceil_mode" not in {each.name for node in result.graph.node for each in node.attribute}
