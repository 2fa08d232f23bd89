import numpy as np
import pytest

from tests.models import batchnorm, check_pass, f32, noise, ops, parse, transform, weights

FOLD = "fold-batchnorm"


def after(layer, x, y, channels, **constants):
    text = f"(float[{x}] x) => (float[{y}] y) {{ c = {layer}  y = BatchNormalization <epsilon=0.1> (c, s, b, m, v) }}"
    return parse(text, **(batchnorm(channels) | constants))


@pytest.mark.parametrize(
    ("layer", "x", "y", "w", "expected"),
    [
        ("Conv(x, w)", "1,3,5,5", "1,6,3,3", (6, 3, 3, 3), "Conv"),
        ("Conv <group=2> (x, w, bias)", "2,4,5,5", "2,6,3,3", (6, 2, 3, 3), "Conv"),
        ("Conv <group=6> (x, w, bias)", "1,6,5", "1,6,3", (6, 1, 3), "Conv"),
        ("Conv(x, w)", "N,2,3,3,3", "N,6,2,2,2", (6, 2, 2, 2, 2), "Conv"),
        ("ConvTranspose(x, w, bias)", "1,6,3,3", "1,6,4,4", (6, 6, 2, 2), "ConvTranspose"),
        ("ConvTranspose <group=2> (x, w)", "1,4,3,3", "1,6,4,4", (4, 3, 2, 2), "ConvTranspose"),
        ("Gemm <transB=1, alpha=0.5, beta=2.0> (x, w, bias)", "2,6", "2,6", (6, 6), "Gemm"),
        ("Gemm <transA=1, beta=3.0> (x, w)", "6,2", "2,6", (6, 6), "Gemm"),
        ("MatMul(x, w)", "2,6", "2,6", (6, 6), "Gemm"),
    ],
)
def test_folds_into_the_layer_before(layer, x, y, w, expected):
    check_pass(FOLD, after(layer, x, y, 6, w=noise(*w), bias=noise(6)), expected)


@pytest.mark.parametrize("shape", [(), (1, 6), (2, 1), (2, 6)])
def test_folds_a_gemm_bias_of_any_shape(shape):
    check_pass(
        FOLD,
        after("Gemm(x, w, bias)", "2,6", "2,6", 6, w=noise(6, 6), bias=f32(noise(*shape or [1]).reshape(shape))),
        "Gemm",
    )


def test_shared_weights_stay_whole_for_their_other_consumer():
    model = parse(
        """(float[1,3,4,4] x) => (float[1,3,4,4] y) {
            c = Conv(x, w, bias)  n = BatchNormalization(c, s, b, m, v)  y = Conv(n, w, bias)
        }""",
        w=noise(3, 3, 1, 1),
        bias=noise(3),
        **batchnorm(3),
    )
    result = check_pass(FOLD, model, "Conv Conv")
    assert [node.name for node in result.graph.node] == ["c", "y"]
    assert sorted(weights(result)) == ["bias", "bias.folded", "w", "w.folded"]
    np.testing.assert_array_equal(weights(result)["w"], weights(model)["w"])


@pytest.mark.parametrize(
    ("conv", "expected"),
    [
        ("Conv <group=2> (n, w)", "Conv"),
        ("Conv <group=2, pads=[1,1,1,1], strides=[2,2]> (n, w)", "BatchNormalization Conv"),
    ],
)
def test_folds_forward_only_into_an_unpadded_conv(conv, expected):
    text = f"(float[1,4,3,3] x) => (float[1,6,2,2] y) {{ n = BatchNormalization(x, s, b, m, v)  y = {conv} }}"
    check_pass(FOLD, parse(text, w=noise(6, 2, 2, 2), **batchnorm(4)), expected)


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "reason"),
    [
        ("", ", float[2,3,3,3] c", "c = Conv(x, w)  y = BN", "is also a graph output"),
        ("", ", float[2,3,3,3] r", "c = Conv(x, w)  y = BN  r = Relu(c)", "has other consumers"),
        ("", "", "c = Relu(x)  y = BN", "follows no Conv"),
        (", float[3,3,1,1] k", "", "c = Conv(x, k)  y = BN", "weights of the Conv are not constant"),
        (", float[3] k", "", "c = Conv(x, w, k)  y = BN", "bias of the Conv is not constant"),
        (", float[3] k", "", "c = Conv(x, w)  y = BatchNormalization(c, k, b, m, v)", "parameters are not constant"),
        ("", "", "c = MatMul(x, square)  y = BN", "normalizes the rows"),
        ("", "", "c = Conv(x, w)  y, p, q = BatchNormalization <training_mode=1> (c, s, b, m, v)", "batch statistics"),
    ],
)
def test_does_not_fold(inputs, outputs, body, reason):
    body = body.replace("BN", "BatchNormalization(c, s, b, m, v)")
    constants = {"w": noise(3, 3, 1, 1), "square": noise(3, 3)} | batchnorm(3)
    model = parse(f"(float[2,3,3,3] x{inputs}) => (float[2,3,3,3] y{outputs}) {{ {body} }}", **constants)
    result, report = transform(model, FOLD)
    assert ops(result) == ops(model)
    assert reason in report.declines["y"]


def test_does_not_fold_a_negative_variance():
    model = after("Conv(x, w)", "1,2,2,2", "1,2,2,2", 2, w=noise(2, 2, 1, 1), v=f32([1, -1]))
    check_pass(FOLD, model, "Conv BatchNormalization", declines="not finite")


def test_does_not_fold_weights_that_would_overflow_fp16():
    constants = {
        name: array.astype(np.float16) for name, array in (batchnorm(1) | {"s": f32([6e4]), "v": f32([1])}).items()
    }
    text = "(float16[1,1,2,2] x) => (float16[1,1,2,2] y) { c = Conv(x, w)  y = BatchNormalization(c, s, b, m, v) }"
    result, report = transform(parse(text, w=np.full((1, 1, 1, 1), 100, np.float16), **constants), FOLD)
    assert ops(result) == ["Conv", "BatchNormalization"]
    assert "would overflow FLOAT16" in report.declines["y"]


def test_does_not_fold_statistics_for_each_position():
    text = """(float[1,2,2,2] x) => (float[1,2,2,2] y) {
        c = Conv(x, w)  y = BatchNormalization <spatial=0> (c, p, p, p, p)
    }"""
    _, report = transform(parse(text, opset=8, w=noise(2, 2, 1, 1), p=np.ones((2, 2, 2), np.float32)), FOLD)
    assert "statistics for each position" in report.declines["y"]


def test_does_not_fold_a_conv_outside_its_subgraph():
    model = parse(
        """(float[1,3,3,3] x, bool flag) => (float[1,3,3,3] y) {
            c = Conv(x, w)
            y = If(flag) <then_branch = t () => (float[1,3,3,3] n) { n = BatchNormalization(c, s, b, m, v) },
                          else_branch = e () => (float[1,3,3,3] r) { r = Relu(x) }>
        }""",
        w=noise(3, 3, 1, 1),
        **batchnorm(3),
    )
    check_pass(FOLD, model, "Conv If", declines="outside its subgraph")
