import pytest

from surgery import PassManager
from tests.models import batchnorm, check_pass, feeds_for, i64, noise, ops, parse, transform

LOWER = "lower-for-dla"


@pytest.mark.parametrize(
    ("size", "pool", "expected"),
    [
        ("7,7", "GlobalAveragePool(x)", "AveragePool"),
        ("56,20", "GlobalAveragePool(x)", "AveragePool AveragePool"),
        ("14,3", "ReduceMean <axes=[-1,-2]> (x)", "AveragePool AveragePool"),
        ("7,7", "GlobalMaxPool(x)", "GlobalMaxPool"),
    ],
)
def test_global_pooling(size, pool, expected):
    check_pass(LOWER, parse(f"(float[2,3,{size}] x) => (float[2,3,1,1] y) {{ y = {pool} }}"), expected)


@pytest.mark.parametrize("size", ["11,11", "13,4", "10,19", "65,65", "1,97"])
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pooling_over_sides_with_large_prime_factors(size, pool):
    model = parse(f"(float[2,3,{size}] x) => (float[2,3,1,1] y) {{ y = {pool}(x) }}")
    result = PassManager([LOWER], target="xavier").run(model)
    assert [place.device for place in result.placement.nodes] == ["dla"] * len(result.model.graph)
    negative = {"x": -1 - abs(feeds_for(model)["x"])}  # padding with zeros would show
    check_pass(LOWER, model, " ".join(node.op_type for node in result.model.graph), feeds=negative, target="xavier")


def test_the_target_decides_whether_a_maximum_is_lowered():
    model = parse("(float[1,3,16,16] x) => (float[1,3,1,1] y) { y = GlobalMaxPool(x) }")
    check_pass(LOWER, model, "MaxPool MaxPool", target="xavier")


def test_a_mean_over_other_axes_stays():
    check_pass(
        LOWER, parse("(float[1,3,4,4] x) => (float[1,1,4,1] y) { y = ReduceMean <axes=[1,3]> (x) }"), "ReduceMean"
    )


@pytest.mark.parametrize(
    ("body", "w", "expected"),
    [
        (
            "p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm <transB=1> (f, w, bias)",
            (5, 4),
            "AveragePool Conv Reshape",
        ),
        ("f = ReduceMean <axes=[2,3], keepdims=0> (x)  y = MatMul(f, w)", (4, 5), "AveragePool Conv Reshape"),
        ("f = Flatten(x)  y = Gemm <alpha=2.0, beta=0.5> (f, w, bias)", (24, 5), "Conv Reshape"),
        ("f = Reshape(x, flat)  g = Gemm(f, w)  r = Relu(g)  y = Gemm(r, square)", (24, 5), "Conv Relu Conv Reshape"),
        ("f = Flatten(x)  g = Gemm(f, w)  y = Softmax(g)", (24, 5), "Conv Softmax Reshape"),
        (
            "f = Flatten(x)  g = Gemm(f, w)  y = BatchNormalization(g, s, b, m, v)",
            (24, 5),
            "Conv BatchNormalization Reshape",
        ),
    ],
)
def test_a_classifier_head_runs_whole_on_the_dla(body, w, expected):
    constants = {"w": noise(*w), "bias": noise(5), "square": noise(5, 5), "flat": i64([2, -1])} | batchnorm(5)
    result = check_pass(LOWER, parse(f"(float[2,4,3,2] x) => (float[2,5] y) {{ {body} }}", **constants), expected)
    placement = PassManager([], verify=False).run(result).placement
    assert (placement.segments, placement.on("gpu")) == (1, [])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Gemm(f, k)", "weights are not constant"),
        ("y = Gemm(f, w, k)", "bias is not constant"),
        ("y = Gemm(f, w, w)", "differs from row to row"),
        ("y = Gemm <transA=1> (f, w)", "input is transposed"),
        ("e = Erf(f)  y = Gemm(e, w)", "no view of a rank-4 tensor"),
        ("y = Softmax <axis=0> (f)", "along the batch"),
    ],
)
def test_declines(body, reason):
    model = parse(f"(float[4,4,1,1] x, float[4,4] k) => (float[4,4] y) {{ f = Flatten(x)  {body} }}", w=noise(4, 4))
    check_pass(LOWER, model, " ".join(ops(model)), declines=reason)


def test_declines_a_conv_that_the_dla_would_refuse_too():
    text = "(float[1,4,1,1] x) => (float[1,9000] y) { f = Flatten(x)  y = Gemm(f, w) }"
    check_pass(LOWER, parse(text, w=noise(4, 9000)), "Flatten Gemm", declines="as a Conv, its dimension of 9000")


def test_declines_integers():
    text = "(int64[1,2,1,1] x) => (int64[1,2] y) { f = Flatten(x)  y = MatMul(f, w) }"
    check_pass(LOWER, parse(text, w=i64([[1, 2], [3, 4]])), "Flatten MatMul", declines="integers")


@pytest.mark.parametrize(
    ("batch", "target", "why"), [("N", "orin", "Pin 'x' with --shape"), ("1", "gpu", "has no DLA")]
)
def test_is_skipped_with_a_reason(batch, target, why):
    model = parse(f"(float[{batch},3,4,4] x) => (float[{batch},3,1,1] y) {{ y = GlobalAveragePool(x) }}")
    result, report = transform(model, LOWER, target=target)
    assert ops(result) == ["GlobalAveragePool"]
    assert why in report.notes[0]
