"""The keys `constants` and `uint8_outputs`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery.pipeline.settings import default_passes
from tests.models import f32, i64, noise, ops, parse, run

X = noise(1, 4, 8, 8)


def sized():
    text = """(float[1,4,8,8] x, int64[N,2] size, float threshold) => (float[?,?,?,?] y) {
        c = Conv(x, w)  s = Reshape(size, flat)  all = Concat <axis=0> (lead, s)
        r = Resize <coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (c, , , all)
        y = Sub(r, threshold) }"""
    return parse(text, w=noise(4, 4, 1, 1), flat=i64([2]), lead=i64([1, 4]))


def classes(tail="y = ArgMax <axis=1> (c)", output="int64", count=19):
    text = f"(float[1,4,8,8] x) => ({output}[?,?,?,?] y) {{ c = Conv(x, w)  {tail} }}"
    return parse(text, w=noise(count, 4, 1, 1), zero=f32(0), twice=f32([1, 1, 2, 2]), one=i64(1))


@pytest.mark.parametrize("size", ["16,24", "16x24", "[[16, 24]]", "16 24", " [16,24] "])
def test_what_depends_on_a_constant_folds_away(surgery, size):
    onnx.save(sized(), "net.onnx")
    np.savez("data.npz", x=X, size=i64([[1, 1]]), threshold=f32(9))  # the constants override these
    flags = "--constant", f"size={size}", "--constant", "threshold=.25", "--precision", "keep", "--data", "data.npz"
    done = surgery("convert", "net.onnx", "-o", "out.onnx", *flags)
    assert "0 on the GPU" in done.out, done.err
    result = onnx.load("out.onnx")
    assert ([value.name for value in result.graph.input], "Concat" in ops(result)) == (["x"], False)
    want = run(sized(), {"x": X, "size": i64([[16, 24]]), "threshold": f32(0.25)})[0]
    np.testing.assert_allclose(run(result, {"x": X})[0], want, atol=1e-5)


def test_init_and_run_take_the_flags(surgery, files):
    onnx.save(sized(), "net.onnx")
    flags = "--constant", "size=16,24", "--constant", "threshold=1e-2"
    Path("a.yaml").write_text(surgery("init", "net.onnx", "-o", "a.onnx", *flags).out)
    Path("b.yaml").write_text(surgery("init", "net.onnx", "-o", "b.onnx").out)
    assert (surgery("run", "a.yaml").status, surgery("run", "b.yaml", *flags).status) == (0, 0)
    assert files()["a.onnx"] == files()["b.onnx"]


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"sise": 1}, "Did you mean 'size'"),
        ({"size": [1.5, 2]}, "cannot hold [1.5, 2.0]"),
        ({"size": [1, 2, 3]}, "has 3 numbers"),
        ({"size": [[1, 2], [3]]}, "rows differ in length"),
        ({"size": "large"}, "is not a number"),
        ({"threshold": 1e39}, "cannot hold"),
        ({"threshold": "0,25"}, "has 2 numbers"),
        ({"x": 0, "size": [8, 8], "threshold": 0}, "Leave one free"),
    ],
)
def test_bad_constants(convert, constants, message):
    assert message in convert(sized(), status=2, constants=constants)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (classes(count=256), "orin-jp6"),
        (classes(), "xavier"),
        (classes("y = Greater(c, zero)", "bool"), "orin-jp6"),
        (classes("a = ArgMax <axis=1> (c)  f = Cast <to=1> (a)  y = Resize(f, , twice)", "float"), "orin-jp7"),
    ],
)
def test_a_class_map_or_a_mask_becomes_uint8(convert, parsed, model, target):
    convert(model, uint8_outputs="y", target=target)
    result = onnx.load("out/net.onnx")
    got, want = run(result, {"x": X})[0], run(model, {"x": X})[0]
    assert (got.dtype, (got == want).mean() > 0.95) == (np.uint8, True)
    parsed(result)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (classes(count=257), "y", "whole numbers from 0 to 256"),
        (classes("a = ArgMax <axis=1> (c)  y = Sub(a, one)"), "y", "whole numbers from -1 to 17"),
        (classes("y = Sigmoid(c)", "float"), "y", "may hold fractions"),
        (classes(), "Y", "Did you mean 'y'"),
    ],
)
def test_an_output_that_may_not_fit_is_refused(convert, model, name, message):
    assert message in convert(model, status=2, uint8_outputs=[name])


@pytest.mark.parametrize("narrowed", [[], ["y"]])
def test_int8_measures_a_wide_class_map_as_a_segmentation(convert, narrowed):
    """Most of its rows have their largest class first, as the steps of a text line have the blank."""
    text = """(float[1,3,32,64] x) => (int64[1,32,64] y) {
        c = Conv(x, w)  s = Shape(c)  r = Reshape(c, s)  y = ArgMax <axis=1, keepdims=0> (r) }"""
    np.save("data.npy", noise(8, 3, 32, 2).repeat(32, 3))
    keys = {
        "data": "data.npy",
        "uint8_outputs": narrowed,
        "goal": "no-gpu",
        "passes": default_passes("int8", max_loss=50),
    }
    assert "The task is segmentation" in convert(parse(text, w=noise(19, 3, 1, 1)), **keys)
