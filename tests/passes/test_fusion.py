import numpy as np
import pytest

from tests.models import batchnorm, check_pass, f32, i64, noise, ops, parse, transform

CONSTANTS = {
    "w": noise(4, 4, 3, 3),
    "ring": i64([0, 0, 1, 1, 0, 0, 1, 1]),
    "uneven": i64([0, 0, 0, 1, 0, 0, 2, 0]),
    "crop": i64([0, 0, -1, 0, 0, 0, 0, 0]),
    "samples": i64([1, 0, 0, 0, 0, 0, 0, 0]),
    "two": f32(2),
    "zero": f32(0),
    "tiny": f32(1e-6),
    "lowest": f32(-np.inf),
    "channel": noise(4, 1, 1),
    "row": noise(4),
} | batchnorm(4)


def image(body, inputs=""):
    return parse(f"(float[1,4,6,6] x{inputs}) => (float[N,C,H,W] y) {{ {body} }}", **CONSTANTS)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = Pad(x, uneven)  y = Conv <pads=[1,0,0,1]> (p, w)", "Conv"),
        ('p = Pad(x, ring)  y = Conv <auto_pad="VALID"> (p, w)', "Conv"),
        ("p = Pad(x, ring)  y = AveragePool <kernel_shape=[3,3]> (p)", "AveragePool"),
        ("p = Pad(x, ring, lowest)  y = MaxPool <kernel_shape=[3,3]> (p)", "MaxPool"),
        ("r = Relu(x)  p = Pad(r, ring)  y = MaxPool <kernel_shape=[3,3]> (p)", "Relu MaxPool"),
        ("c = Conv(x, w)  h = Mul(c, channel)  y = Add(channel, h)", "Conv"),
        ("c = Conv(x, w)  h = Sub(two, c)  y = Div(h, channel)", "Conv"),
        ("c = ConvTranspose(x, w)  y = Sub(c, channel)", "ConvTranspose"),
        ("n = BatchNormalization(x, s, b, m, v)  h = Mul(n, channel)  y = Add(h, two)", "BatchNormalization"),
        ("h = Sub(x, channel)  g = Div(h, two)  y = Conv(g, w)", "Conv"),
        ("h = Mul(x, channel)  y = Conv <pads=[1,1,1,1]> (h, w)", "Conv"),
        ("c = Conv(x, w)  y = Div(two, c)", "Conv Div"),
    ],
)
def test_fuses(body, expected):
    check_pass("simplify", image(body), expected)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('p = Pad <mode="reflect"> (x, ring)  y = Conv(p, w)', "copies the border"),
        ("p = Pad(x, ring, two)  y = Conv(p, w)", "does not fill with zeros"),
        ("p = Pad(x, crop)  y = Conv(p, w)", "crops"),
        ("p = Pad(x, samples)  y = Conv(p, w)", "adds channels or samples"),
        ("p = Pad(x, ring, k)  y = Conv(p, w)", "is not constant"),
        ('p = Pad(x, ring)  y = Conv <auto_pad="SAME_UPPER"> (p, w)', "its own padding"),
        ("p = Pad(x, ring)  y = MaxPool <kernel_shape=[3,3]> (p)", "may be the maximum"),
        ("p = Pad(x, ring, lowest)  y = MaxPool <kernel_shape=[2,2], dilations=[2,2]> (p)", "dilated window"),
        ("p = Pad(x, uneven)  y = AveragePool <kernel_shape=[2,2]> (p)", "wider than its window"),
        ("p = Pad(x, ring)  y = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (p)", "but not its own"),
        ("p = Pad(x, ring)  y = AveragePool <kernel_shape=[3,3], strides=[2,2], ceil_mode=1> (p)", "last window"),
        ("c = Conv(x, w)  y = Add(c, row)", "another axis"),
        ("c = Conv(x, w)  y = Div(c, zero)", "not finite"),
        ("c = Conv(x, w)  h = Mul(c, two)  y = Add(h, c)", "other consumers"),
        ("h = Sub(x, channel)  y = Conv <pads=[1,1,1,1]> (h, w)", "pads with zeros"),
        ("h = Mul(x, tiny)  y = Conv(h, w)", "would vanish in FP16"),
    ],
)
def test_does_not_fuse(body, reason):
    model = image(body, ", float k")
    check_pass("simplify", model, " ".join(ops(model)), declines=reason)


def test_a_constant_that_adds_channels_stays():
    text = "(float[1,4,6,6] x) => (float[1,4,4,4] y) { c = Conv(x, w)  y = Mul(c, k) }"
    check_pass("simplify", parse(text, w=noise(1, 4, 3, 3), k=noise(4, 1, 1)), "Conv Mul", declines="adds channels")


def test_pad_with_axes():
    text = "(float[1,4,6,6] x) => (float[1,4,4,7] y) { p = Pad(x, sizes, , axes)  y = Conv(p, w) }"
    check_pass("simplify", parse(text, opset=18, w=noise(4, 4, 3, 3), sizes=i64([1, 2]), axes=i64([-1])), "Conv")


@pytest.mark.parametrize(
    ("x", "body", "expected"),
    [
        ("2,4", "c = MatMul(x, w)  y = Add(c, k)", "Gemm"),
        ("3,2,4", "c = MatMul(x, w)  y = Mul(c, k)", "MatMul"),
        ("3,2,4", "c = MatMul(x, w)  y = Add(c, k)", "MatMul Add"),
    ],
)
def test_matmul(x, body, expected):
    check_pass("simplify", parse(f"(float[{x}] x) => (float[{x}] y) {{ {body} }}", w=noise(4, 4), k=noise(4)), expected)


def test_a_matmul_by_a_vector_stays():
    text = "(float[3,2,4] x) => (float[3,2] y) { c = MatMul(x, w)  y = Mul(c, k) }"
    check_pass("simplify", parse(text, w=noise(4), k=f32(3)), "MatMul Mul", declines="by a vector")


@pytest.mark.parametrize("width", [5, 6])
def test_ceil_mode_shapes_follow_the_runtime(width):
    model = parse(
        f"""(float[1,1,5,{width}] x) => (float[1,1,H,W] y) {{
            p = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1> (x)
            n = Size(p)  c = Cast <to=1> (n)  y = Div(p, c)
        }}"""
    )
    check_pass("simplify", model, "MaxPool Div")


def test_a_ceil_mode_that_no_padding_settles_is_reported():
    pool = "AveragePool <kernel_shape=[1,3], strides=[3,2], ceil_mode=1, count_include_pad=1>"
    text = f"(float[1,1,5,4] x) => (float[1,1,H,W] y) {{ y = {pool} (x) }}"
    assert "runtimes disagree" in transform(parse(text), "simplify", verify=True)[1].declines["y"]
