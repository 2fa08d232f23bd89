"""Normalizations, fused and decomposed, in FP16 and at scales that no sample showed."""

import re

import numpy as np
import pytest

from tests.approximating.helpers import approximated, error, halved, run_in_fp16, whole_on_the_dla
from tests.models import f32, feeds_for, i64, noise, parse, run

CENTRED = "m = ReduceMean(x, last) d = Sub(x, m)"
SQUARES = "p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, eps)"
NORMS = {
    "layer": ("2,5,96", "y = LayerNormalization(x, g96, g96)"),
    "layer without a bias": ("1,768", "y = LayerNormalization <epsilon=1e-6> (x, g768)"),
    "layer over three axes": ("1,8,4,6", "y = LayerNormalization <axis=1> (x, g846)"),
    "layer with channels last": (
        "1,8,4,6",
        "t = Transpose <perm=[0,2,3,1]> (x) n = LayerNormalization(t, g8, g8) y = Transpose <perm=[0,3,1,2]> (n)",
    ),
    "instance": ("2,8,24,20", "y = InstanceNormalization(x, g8, g8)"),
    "instance of a large image": ("1,8,224,224", "y = InstanceNormalization(x, g8, g8)"),
    "instance of rank 3": ("1,8,50", "y = InstanceNormalization(x, g8, g8)"),
    "group": ("1,8,6,10", "y = GroupNormalization <num_groups=2> (x, g8, g8)"),
    "group as PyTorch exports it": (
        "1,8,160,160",
        "r = Reshape(x, groups) n = InstanceNormalization(r, g2, g2) s = Shape(x) y = Reshape(n, s)",
    ),
    "rms": ("1,5,96", "y = RMSNormalization(x, g96)"),
    "unit vectors": ("1,96", "y = LpNormalization(x)"),
    "mean and variance": ("1,8,6,10", "y = MeanVarianceNormalization(x)"),
    "decomposed layer": (
        "1,5,96",
        f"{CENTRED} p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e) y = Div(d, r)",
    ),
    "decomposed rms": ("1,5,96", f"{SQUARES} r = Sqrt(e) i = Div(one, r) y = Mul(x, i)"),
    "rms by a reciprocal": ("1,5,96", f"{SQUARES} r = Sqrt(e) i = Reciprocal(r) y = Mul(i, x)"),
    "rms by a power": ("1,5,96", f"{SQUARES} i = Pow(e, minus_half) y = Mul(x, i)"),
    "difference of means": (
        "1,5,96",
        f"{CENTRED} p = Mul(x, x) q = ReduceMean(p, last) mm = Mul(m, m) v = Sub(q, mm) e = Add(v, eps) r = Sqrt(e) "
        "y = Div(d, r)",
    ),
    "as torch.nn.functional.normalize": (
        "2,96",
        "r = ReduceL2(x, last) c = Clip(r, tiny) s = Shape(x) e = Expand(c, s) y = Div(x, e)",
    ),
}
CONSTANTS = {"two": f32(2), "one": f32(1), "minus_half": f32(-0.5), "eps": f32(1e-5), "tiny": f32(1e-12)}
CONSTANTS |= {"last": i64([-1]), "groups": i64([1, 2, -1]), "g846": 1 + noise(8, 4, 6) / 4}
CONSTANTS |= {f"g{size}": 1 + noise(size) / 4 for size in (2, 8, 96, 768)}


def model_of(shape, body, result=None):
    used = {name: value for name, value in CONSTANTS.items() if name in re.findall(r"\w+", body)}
    opset = 23 if "RMSNorm" in body else 21 if "GroupNorm" in body else 18
    text = f"(float[{shape}] x) => (float[{result or shape}] y) {{ {body} }}"
    return parse(text, opset=opset, ir_version=10, **used)


def hard_inputs(shape):
    x = noise(*map(int, shape.split(",")))
    spike = x.copy()
    spike.flat[3] = 9000
    yield from (halved(each) for each in (x, x / 100, x * 300, x * 3000, x + 3, spike))


@pytest.mark.parametrize("name", NORMS)
def test_holds_in_fp16_whatever_the_scale(name, parsed, tmp_path):
    model = model_of(*NORMS[name])
    done, report = approximated(model, [feeds_for(model)] * 2, tmp_path, verify=True)
    result, (made,) = whole_on_the_dla(model, done), report.approximations
    parsed(result)
    assert made.range[0] <= made.measured_range[0] <= made.measured_range[1] <= made.range[1]
    for x in hard_inputs(NORMS[name][0]):
        (want,), (exact,), (got,) = run(model, {"x": x}), run(result, {"x": x}), run_in_fp16(result, {"x": x})
        assert error(want, exact, want.std()) <= 2 * made.worst_error
        assert error(want, got, want.std()) <= 0.012


@pytest.mark.parametrize("name", ["layer", "rms", "decomposed rms", "difference of means"])
def test_with_no_data_it_holds_for_every_fp16_input(name):
    model, shape = model_of(*NORMS[name]), NORMS[name][0]
    result = whole_on_the_dla(model, approximated(model)[0])
    x = noise(*map(int, shape.split(",")))
    extremes = [np.sign(x) * 40000, x * 1e-6, *[np.where(x > 1, 65504, -65504)] * ("difference" not in name)]
    for each in (*hard_inputs(shape), *map(halved, extremes)):
        (want,), (got,) = run(model, {"x": each}), run_in_fp16(result, {"x": each})
        assert error(want, got, max(want.std(), 0.01)) <= 0.012


@pytest.mark.parametrize(
    "body", ["y = LayerNormalization <epsilon=1e-12> (x, g96)", "y = LpNormalization(x)", f"{SQUARES} y = Sqrt(e)"]
)
def test_with_no_data_a_norm_that_needs_a_range_stays_exact(body):
    _, report = approximated(model_of("1,96", body, "1,1" if "Sqrt" in body else None))
    assert (report.approximations, "--data" in " ".join(report.declines.values())) == ([], True)


def test_the_original_would_overflow_there():
    model = model_of(*NORMS["decomposed rms"])
    x = noise(1, 5, 96) * 300
    assert error(run(model, {"x": x})[0], run_in_fp16(model, {"x": x})[0], 1) > 0.9


@pytest.mark.parametrize("level", [0, 1e-6, 5, 60000])
def test_a_flat_input_gives_the_bias(level):
    model = model_of(*NORMS["layer"])
    result = whole_on_the_dla(model, approximated(model)[0])
    (got,) = run_in_fp16(result, {"x": halved(np.full((2, 5, 96), level))})
    np.testing.assert_allclose(got, np.broadcast_to(CONSTANTS["g96"], got.shape), atol=2e-3)


def test_a_length_is_right_although_its_square_overflows(tmp_path):
    model = model_of("4,96", "y = ReduceL2(x, last)", "4,1")
    result = whole_on_the_dla(model, approximated(model, [feeds_for(model)] * 2, tmp_path, verify=True)[0])
    x = halved(noise(4, 96) * f32([[0], [0.1], [1], [2000]]))
    assert error(run(model, {"x": x})[0], run_in_fp16(result, {"x": x})[0], 1e-3) <= 0.006


@pytest.mark.parametrize("target", ["xavier", "orin-jp5"])
def test_is_right_on_older_targets(target):
    model = model_of(*NORMS["instance"])
    whole_on_the_dla(model, approximated(model, target=target, verify=True)[0])


@pytest.mark.parametrize(
    ("reason", "body", "scale"),
    [
        (
            "its mean or its inverse standard deviation output is used",
            "n, m = LayerNormalization(x, g96) y = Add(n, m)",
            1,
        ),
        ("holds up to 16384", "y = LayerNormalization(x, g96)", 1e5),
        ("its deviation falls to", "y = LayerNormalization <epsilon=1e-12> (x, g96)", 1e-5),
        ("epsilon is negative or above 1", "y = LayerNormalization <epsilon=2.0> (x, g96)", 1),
    ],
)
def test_declines(reason, body, scale, tmp_path):
    samples = [{"x": noise(1, 5, 96, seed=seed) * f32(scale)} for seed in range(2)]
    _, report = approximated(model_of("1,5,96", body), samples, tmp_path)
    assert not report.approximations
    assert [reason in sentence for sentence in report.declines.values()] == [True]


@pytest.mark.parametrize("length", [8, 2048])
def test_a_row_with_one_value_holds_at_every_magnitude(length):
    """Its square is the largest that a row of that mean magnitude can have."""
    text = f"(float[1,100,{length}] x) => (float[1,100,{length}] y) {{ y = RMSNormalization(x, g) }}"
    model = parse(text, opset=23, ir_version=10, g=np.ones(length, np.float32))
    done, report = approximated(model)
    assert "ramp" not in report.approximations[0].form
    for row in (np.eye(1, length), np.ones(length)):
        x = halved(np.geomspace(1e-4, 65504, 100).reshape(1, 100, 1) * row)
        (want,), (got,) = run(model, {"x": x}), run_in_fp16(whole_on_the_dla(model, done), {"x": x})
        assert error(want, got, 1) <= 0.005
