"""What convert-dtype keeps in FP32 beyond the samples' own ranges: plausible inputs, digits, and the search."""

import numpy as np
import pytest

from surgery import PassManager, VerificationError
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import open_runner
from surgery.runtime.stubs import Stubs
from surgery.verify.metric import Difference
from tests.models import f32, i64, noise, parse, run


def convert(model, to="fp16", target="gpu", **settings):
    return PassManager([{"convert-dtype": {"to": to}}], target=target, **settings).run(model)


def error_on(model, result, **feeds):
    with open_runner(Snapshot.of(result.model), Stubs()) as runner:
        return Difference().add(run(model, feeds)[0], runner.run(feeds)["y"])


def uniform(*shape):
    return np.random.RandomState(3).random_sample(shape).astype(np.float32)


def loud():
    text = "(float[1,3,8,8] x) => (float[1,4,8,8] y) { a = Conv(x, u)  b = Conv(a, v)  c = Conv(b, w)  y = Conv(c, z) }"
    gains = {"u": abs(noise(8, 3, 1, 1)), "v": abs(noise(8, 8, 1, 1)) * 40, "w": noise(8, 8, 1, 1) / 1000}
    return parse(text, z=noise(4, 8, 1, 1), **gains)


def test_what_pixels_would_overflow_stays_fp32_unless_data_rules_them_out():
    result = convert(loud())
    assert result.fp32_nodes == {"b", "c"}
    assert "on pixels from 0 to 255" in result.reports[0].declines["b"]
    assert error_on(loud(), result, x=uniform(1, 3, 8, 8) * 255) < 0.01
    assert not convert(loud(), data=[uniform(1, 3, 8, 8)]).fp32_nodes


def test_a_float_model_for_a_weakly_typed_dla_gets_the_same_constraints():
    assert convert(loud(), "keep", "orin-jp6").fp32_nodes == {"b", "c"}
    assert not convert(loud(), "keep", "gpu").fp32_nodes


@pytest.mark.parametrize(
    ("gain", "last", "plausible"),
    [(1, "Mul(x, x)", False), (1 / 255, "Mul(x, x)", True), (1, "Conv(x, loud, b0)", True)],
)
def test_the_biases_tell_whether_pixels_are_plausible(gain, last, plausible):
    """The biases are of the size of the results, as after folded BatchNorms. Only `q` overflows on pixels."""
    layers = "  ".join(f"c{i} = Conv(r{i}, w{i}, b{i})  r{i + 1} = Relu(c{i})" for i in range(10))
    weights = {f"w{i}": noise(8, 8, 1, 1, seed=i) / 2 for i in range(10)}
    weights |= {f"b{i}": noise(8, seed=i) * 2 for i in range(10)}
    text = f"(float[1,8,8,8] x) => (float[1,8,8,8] y) {{ r0 = Mul(x, k)  {layers}  q = {last}  y = Add(r10, q) }}"
    result = convert(parse(text, k=f32(gain), loud=noise(8, 8, 1, 1) * 100, **weights))
    assert ("q" in result.fp32_nodes) == plausible
    assert any("normalized" in note for note in result.reports[0].notes) != plausible


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_a_saturated_depth_image(dtype, verify):
    text = f"({dtype}[1,1,8,8] x) => (float[1,4,8,8] y) {{ f = Cast <to=1> (x)  m = Mul(f, k)  y = Conv(m, w) }}"
    model = parse(text, k=f32(0.001), w=noise(4, 1, 1, 1))
    result = convert(model, verify=verify)
    assert "y" not in result.fp32_nodes
    assert error_on(model, result, x=np.full((1, 1, 8, 8), 65535, dtype)) < 0.01


@pytest.mark.parametrize("dtype", ["int64", "float"])
def test_an_image_size_beside_the_image(dtype):
    text = f"""(float[1,2,16,16] x, {dtype}[1,2,1,1] size) => (float[1,1,16,16] y) {{
        a = Conv(x, w)  share = Sigmoid(a)  side = Cast <to=1> (size)  box = Mul(share, side)
        width, height = Split <axis=1> (box)  area = Mul(width, height)  y = Sqrt(area)
    }}"""
    model = parse(text, w=noise(2, 2, 1, 1))
    result, size = convert(model), np.array([1920, 1080], "f" if dtype == "float" else dtype).reshape(1, 2, 1, 1)
    assert "a" not in result.fp32_nodes
    assert error_on(model, result, x=uniform(1, 2, 16, 16), size=size) < 0.01


def test_indices_and_masks_are_not_taken_for_quantities():
    text = """(int64[1,16] ids, int64[1,16] mask) => (float[1,16,8] y) {
        e = Gather(table, ids)  m = Cast <to=1> (mask)  u = Unsqueeze(m, last)  h = Mul(e, u)  y = MatMul(h, w)
    }"""
    result = convert(parse(text, table=noise(4, 8) * 20, last=i64([2]), w=noise(8, 8)))
    assert "integer" not in result.reports[0].notes[0]


@pytest.mark.parametrize(
    "total",
    [
        "y = ReduceSum(s, axes)",
        "rows = Reshape(s, row)  columns = Transpose <perm=[0,1,3,2]> (rows)  y = MatMul(rows, columns)",
    ],
)
def test_a_sum_over_a_dynamic_size(total):
    text = f"(float[1,3,h,w] x) => (float[1,1,1,1] y) {{ c = Conv(x, k)  s = Sigmoid(c)  {total} }}"
    model = parse(text, k=noise(1, 3, 1, 1), axes=i64([2, 3]), row=i64([1, 1, 1, -1]))
    result = convert(model)
    assert "c" not in result.fp32_nodes
    assert error_on(model, result, x=uniform(1, 3, 800, 800)) < 0.01


@pytest.mark.parametrize("settings", [{}, {"verify": False}, {"data": [noise(1, 2, 8)]}])
def test_angles_from_positions_stay_fp32_although_the_samples_are_short(settings):
    text = """(float[1,2,t] x) => (float[1,2,t] y) {
        c = Conv(x, w)  dims = Shape(c)  n = Gather(dims, two)  steps = Range(zero, n, one)  at = Cast <to=1> (steps)
        row = Unsqueeze(at, first)  angle = MatMul(rates, row)  wave = Cos(angle)  y = Mul(c, wave)
    }"""
    numbers = {"two": i64(2), "zero": i64(0), "one": i64(1), "first": i64([0])}
    model = parse(text, w=noise(2, 2, 1), rates=f32([[0.9], [0.013]]), **numbers)
    result = convert(model, **settings)
    assert "c" not in result.fp32_nodes
    assert error_on(model, result, x=noise(1, 2, 5000)) < 0.01


def test_coordinates_in_a_wide_image_stay_fp32_with_no_run():
    text = """(float[1,2,2,1024] x) => (float[1,2,2,1024] y) {
        c = Conv(x, w)  flow = Transpose <perm=[0,2,3,1]> (c)  grid = Add(flow, base)  y = GridSample(x, grid)
    }"""
    base = np.stack(np.meshgrid(np.linspace(-1, 1, 1024), [-0.5, 0.5]), -1)[None]
    model = parse(text, w=noise(2, 2, 1, 1) / 1000, base=f32(base))
    result = convert(model, verify=False)
    assert result.fp32_nodes == {"flow", "grid", "y"}
    assert error_on(model, result, x=noise(1, 2, 2, 1024)) < 0.01


def between_convolutions(body, **constants):
    text = f"""(float[1,4,8,8] x) => (float[1,4,8,8] y) {{
        a = Conv(x, w)  r = Tanh(a)  b = Conv(r, w)  {body}  d = Conv(c, w)  e = Tanh(d)  y = Conv(e, w)
    }}"""
    return parse(text, w=noise(4, 4, 1, 1) / 2, **constants)


@pytest.mark.parametrize(
    ("body", "kept", "reason"),
    [
        ("up = Add(b, far)  down = Sub(up, far)  c = Relu(down)", {"up", "down"}, "misses the tolerance"),
        ("up = Add(b, far)  c = Softmax <axis=1> (up)", {"up", "c"}, "the exponents of Softmax node 'c'"),
    ],
)
def test_the_search_keeps_only_what_is_needed_and_says_why(body, kept, reason):
    result = convert(between_convolutions(body, far=f32(1500)), data=[noise(1, 4, 8, 8)])
    assert result.fp32_nodes == kept
    assert reason in result.reports[0].declines["up"]
    assert "A search on the samples found 2 nodes" in result.reports[0].notes[-1]
    assert result.verification.verified


def test_the_search_reaches_a_matrix_product_with_many_samples():
    text = """(float[1,32] x) => (float[1,32] y) {
        a = MatMul(x, u)  b = Gemm(a, v, far)  c = Sub(b, far)  d = Tanh(c)  y = MatMul(d, u)
    }"""
    model = parse(text, u=noise(32, 32) / 6, v=noise(32, 32, seed=1) / 6, far=f32([1500] * 32))
    kept = convert(model, data=[noise(1, 32, seed=seed) for seed in range(20)]).fp32_nodes
    assert kept - {"d"} == {"b", "c"}


def test_a_convolution_stays_fp32_only_as_the_last_resort_and_never_all():
    far, data = {"far": f32([1500] * 4), "all": f32(1500)}, [noise(1, 4, 8, 8)]
    result = convert(between_convolutions("up = Conv(b, w, far)  c = Sub(up, all)", **far), data=data)
    assert result.fp32_nodes == {"up", "c"}
    assert "so 1 of the 5 stay FP32" in result.reports[0].notes[-1]
    alone = "(float[1,4,8,8] x) => (float[1,4,8,8] y) { up = Conv(x, w, far)  y = Sub(up, all) }"
    with pytest.raises(VerificationError, match="every convolution"):
        convert(parse(alone, w=noise(4, 4, 1, 1) / 2, **far), data=data)
