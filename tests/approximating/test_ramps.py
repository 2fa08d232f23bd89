"""Functions that hold over a measured range, and what they do outside it."""

import numpy as np
import pytest

from surgery import PassManager, VerificationError
from tests.approximating.helpers import EVERYTHING, approximated, error, halved, run_in_fp16, whole_on_the_dla
from tests.models import f32, parse, run

SHAPE = (1, 8, 8, 8)


def model_of(body, inputs="x"):
    used = {name: f32(value) for name, value in {"one": 1, "guard": 1e-6, "power": 2.2}.items() if name in body}
    declared = ", ".join(f"float[1,8,8,8] {name}" for name in inputs)
    return parse(f"({declared}) => (float[1,8,8,8] y) {{ {body} }}", **used)


def between(low, high):
    return halved((np.geomspace if low * high > 0 else np.linspace)(low, high, 512)).reshape(SHAPE)


def samples(low, high):
    return [{"x": between(low, high)}] * 2


@pytest.mark.parametrize(
    ("body", "low", "high"),
    [
        ("y = Reciprocal(x)", 0.01, 100),
        ("y = Div(one, x)", -50, -0.5),
        ("y = Sqrt(x)", 0, 900),
        ("b = Sqrt(x) y = Reciprocal(b)", 0.01, 500),
        ("y = Exp(x)", -2, 2),
        ("y = Log(x)", 0.1, 30),
        ("y = Pow(x, power)", 0.1, 1),
        ("y = Softsign(x)", -6, 6),
        ("y = Sin(x)", -1, 1),
    ],
)
def test_holds_over_its_range_and_is_flat_outside(body, low, high, tmp_path, parsed):
    model = model_of(body)
    done, report = approximated(model, samples(low, high), tmp_path, verify=True)
    result, (made,) = whole_on_the_dla(model, done), report.approximations
    parsed(result)
    first, last = made.range
    assert made.measured_range == pytest.approx((low, high), rel=1e-3)
    assert first <= min(low * 4, low / 4) * (1 + np.sign(low) * 0.01)
    assert last >= max(high * 4, high / 4) * (1 - np.sign(high) * 0.01)
    x = between(first, last)
    (want,), (got,) = run(model, {"x": x}), run_in_fp16(result, {"x": x})
    assert error(want, got, made.error_floor) <= made.worst_error + 0.001 <= 0.012
    for outside, end in ((between(-65504, first - 1), 0), (between(last + 1, 65504), -1)):
        np.testing.assert_allclose(run_in_fp16(result, {"x": outside})[0], got.flat[end], rtol=4e-3, atol=1e-4)


def test_a_division_by_a_tensor(tmp_path):
    model, feeds = model_of("y = Div(z, x)", "xz"), {"x": between(0.5, 20), "z": between(-3, 3)}
    result = whole_on_the_dla(model, approximated(model, [feeds] * 2, tmp_path, verify=True)[0])
    assert error(run(model, feeds)[0], run_in_fp16(result, feeds)[0], 0.01) <= 0.005


@pytest.mark.parametrize("last", ["y = Div(z, a)", "b = Log(a) y = Mul(b, z)"])
def test_a_guard_that_fp16_would_lose_goes_into_the_approximation(last, tmp_path):
    np.savez(tmp_path / "data.npz", **{name: np.concatenate([between(0.5, 20)] * 2) for name in "xz"})
    passes = ["approximate", "lower-for-dla", "convert-dtype", EVERYTHING]
    done = PassManager(passes, data=tmp_path / "data.npz").run(model_of(f"a = Add(x, guard) {last}", "xz"))
    assert (done.placement.segments, done.placement.on("gpu")) == (1, [])


def test_options_set_the_margin_and_the_number_of_ramps(tmp_path):
    made = [
        approximated(model_of("y = Reciprocal(x)"), samples(1, 2), tmp_path, **options)[1].approximations[0]
        for options in ({}, {"margin": 8}, {"tolerance": 0.02})
    ]
    assert [each.range for each in made] == [(0.25, 8), (0.125, 16), (0.25, 8)]
    usual, wide, coarse = (int(each.form.split()[0]) for each in made)
    assert coarse < usual < wide
    assert made[0].worst_error < 0.01 < made[2].worst_error


@pytest.mark.parametrize(
    ("reason", "body", "given"),
    [
        ("undefined or too large", "y = Reciprocal(x)", samples(-1, 1)),
        ("undefined or too large", "y = Exp(x)", samples(-1, 20)),
        ("undefined or too large", "y = Tan(x)", samples(-2, 2)),
        ("which FP16 cannot hold", "y = Sqrt(x)", [{"x": between(1, 1000) * 1000}] * 2),
        ("more than 256 ramps", "y = Sin(x)", samples(-100, 100)),
        ("Give at least two", "y = Sqrt(x)", samples(1, 2)[:1]),
    ],
)
def test_declines(reason, body, given, tmp_path):
    _, report = approximated(model_of(body), given, tmp_path)
    assert not report.approximations
    assert reason in report.declines["y"]


def test_verification_has_samples_that_did_not_set_the_range(tmp_path):
    usual, wider = {"x": between(1, 2)}, {"x": between(1, 400)}
    _, report = approximated(model_of("y = Sqrt(x)"), [usual, wider, usual], tmp_path)
    assert report.approximations[0].measured_range == (1, 2)
    with pytest.raises(VerificationError, match="'approximate'"):
        approximated(model_of("y = Sqrt(x)"), [usual, wider, usual], tmp_path, verify=True)


def test_with_no_data_a_table_is_declined():
    _, report = approximated(model_of("a = Abs(x) b = Add(a, one) y = Sqrt(b)"), verify=True)
    assert (report.approximations, "--data" in report.declines["y"]) == ([], True)


def test_with_no_data_a_table_covers_proven_bounds():
    model = model_of("s = Sigmoid(x) b = Add(s, one) y = Log(b)")
    done, report = approximated(model)
    result, x = whole_on_the_dla(model, done), between(-255, 255)
    assert [(each.range, each.measured_range) for each in report.approximations] == [((1, 2), None)]
    assert error(run(model, {"x": x})[0], run_in_fp16(result, {"x": x})[0], 0.1) <= 0.012
