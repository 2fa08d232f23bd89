"""The smallest model for each kind of fault that the random graphs have shown."""

import numpy as np
import pytest

from tests.models import check_pass, f32, feeds_for, noise, parse, run, transform


def assert_converts_rightly(model, target):
    result, _ = transform(model, "simplify", "lower-for-dla", target=target)
    for got, want in zip(run(result, feeds_for(model)), run(model, feeds_for(model)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_slope_that_enlarges_its_input_is_left_alone():
    """ONNX does not allow it, but ONNX Runtime broadcasts both ways. Shapes that ONNX infers after it are wrong."""
    text = "(float[2,1] x) => (int64[3] s, float[1,2,3] y) { p = PRelu(x, w) s = Shape(p) y = Neg(p) }"
    model = parse(text, w=noise(1, 1, 3))
    assert_converts_rightly(model, "spark")
    fitting = parse(text.replace("[2,1] x", "[1,2,3] x"), w=noise(1, 1, 3))
    check_pass("simplify", fitting, "PRelu Identity Neg")


@pytest.mark.parametrize(("opset", "window"), [(20, 3), (17, 11)])
def test_an_average_whose_window_is_larger_than_its_padded_input(opset, window):
    """ONNX Runtime divides by another count from opset 19 on. The first would change opset, the second be lowered."""
    pool = f"AveragePool<count_include_pad=1, kernel_shape=[2,{window}], pads=[0,0,0,1], strides=[1,{window}]>"
    text = f"(float[2,4,2,1] x) => (float[2,4,1,1] y) {{ y = {pool}(x) }}"
    assert_converts_rightly(parse(text, opset=opset, ir_version=9), "orin-jp5")


def test_a_resize_along_four_axes_of_six():
    text = "(float[1,1,2,2,2,2] x) => (float[1,1,4,4,4,4] y) { r = Resize(x, , s) y = Relu(r) }"
    assert_converts_rightly(parse(text, s=f32([1, 1, 2, 2, 2, 2])), "orin-jp6")


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("stride", "width"), [(1, 9), (3, 4)])
def test_a_disputed_window_on_one_axis_of_two(op, stride, width):
    pool = f"{op}<ceil_mode=1, kernel_shape=[2,9], pads=[0,4,1,1], strides=[3,{stride}]>"
    result = check_pass("simplify", parse(f"(float[1,8,12,12] x) => (float[1,8,4,{width}] y) {{ y = {pool}(x) }}"), op)
    assert [each.i for each in result.graph.node[0].attribute if each.name == "ceil_mode"] == [0]


def test_a_trilinear_resize_where_every_op_gets_rank_4():
    text = '(float[1,1,2,2,2] x) => (float[1,1,4,4,4] y) { r = Resize<mode="linear">(x, , s) y = Relu(r) }'
    assert_converts_rightly(parse(text, s=f32([1, 1, 2, 2, 2])), "spark")


def test_an_average_whose_auto_pad_is_negative():
    pool = 'AveragePool<auto_pad="SAME_LOWER", kernel_shape=[1,3,3], strides=[3,1,1]>'
    text = f"(float[1,3,3,6,6] x) => (float[1,3,1,6,6] y) {{ y = {pool}(x) }}"
    assert_converts_rightly(parse(text, opset=19, ir_version=9), "xavier")
