"""Which form is chosen at each precision, how many layers it takes, and how accurate it is in INT8."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from surgery import PassManager
from surgery.graph.rewrite import MatchFailure
from surgery.passes.approximating.deviations import Spread, approximate_quotient
from surgery.passes.approximating.hinges import inverse_root
from surgery.passes.approximating.sites import Deviation, Requirements
from tests.approximating.helpers import EVERYTHING, approximated, error, halved, run_in_fp16, whole_on_the_dla
from tests.approximating.test_activations import NUMBERS
from tests.models import f32, i64, noise, ops, parse, run

SHAPE = (1, 32, 6, 6)
NORM = "t = Transpose <perm=[0,2,3,1]> (a) n = LayerNormalization(t, gain, gain)"
BACK = "Transpose <perm=[0,3,1,2]>"
BLOCK = f"""a = Conv <pads=[1,1,1,1], group=32> (x, filters) {NORM}
    h = MatMul(n, wide) g = Gelu(h) m = MatMul(g, narrow) r = {BACK} (m) s = Mul(r, share) y = Add(s, x)"""
CONSTANTS = {"filters": noise(32, 1, 3, 3) / 3, "gain": 1 + noise(32) / 4, "share": 1 + noise(32, 1, 1) / 4}
CONSTANTS |= {"wide": noise(32, 64) / 3, "narrow": noise(64, 32) / 8, "mix": noise(32, 32, 1, 1) / 6}
CONSTANTS |= {"six": 1 + noise(6) / 4, "second": i64([1]), "epsilon": f32(1e-5)}
LONE_NORM = f"a = Identity(x) {NORM} y = {BACK} (n)"


def model_of(body, shape=SHAPE):
    used, sizes = {name: value for name, value in CONSTANTS.items() if name in body}, ",".join(map(str, shape))
    return parse(f"(float[{sizes}] x) => (float[{sizes}] y) {{ {body} }}", opset=20, ir_version=9, **used)


def in_int8(model, x, folder, *, equalize=True, **options):
    """Converts with a goal that is always met, so that every layer that may be INT8 is."""
    np.save(folder / "x.npy", x)
    calibrate = {"calibrate": {"min_snr": -99, "equalize": equalize, "round_weights": False, "correct_bias": False}}
    passes = ["simplify", {"approximate": options}, "lower-for-dla", calibrate, EVERYTHING]
    done = PassManager(passes, data=folder / "x.npy").run(model)
    return done, done.reports[1].approximations


def kept_in_fp16(done):
    names = {name for name, sentence in done.int8.reasons.items() if "statistics of a normalization" in sentence}
    return [node.op_type for node in done.model.graph if node.name in names]


def test_a_block_needs_no_shuffle_and_its_gains_fold_into_its_weights():
    model = model_of(BLOCK)
    made = ops(whole_on_the_dla(model, approximated(model, verify=True)[0]))
    assert not {"Transpose", "Reshape", "Concat", "ReduceMax", "Min", "Max"} & set(made)
    assert (made.count("BatchNormalization"), made.count("Mul")) == (2, 5)  # both Scale layers are inside the GELU


@pytest.mark.parametrize(
    "body",
    ["a = Conv(x, mix) n = LayerNormalization(a, six) y = Conv(n, mix)", "y = InstanceNormalization(x, gain, gain)"],
)
def test_a_norm_along_another_axis_does_not_move_it_to_the_channels(body):
    _, report = approximated(model_of(body))
    assert report.approximations[0].form.split()[1] == "ramps"


@pytest.mark.parametrize(
    ("tolerance", "form", "bound"),
    [(1e-4, "Tanh or Sigmoid", 0.002), (1e-3, "a Tanh and a Sigmoid", 0.002), (0.007, "a clipped Tanh", 0.008)],
)
def test_the_tolerance_chooses_the_form_of_gelu(tolerance, form, bound):
    model = model_of("y = Gelu(x)", NUMBERS.shape)
    done, report = approximated(model, tolerance=tolerance)
    (made,), x = report.approximations, np.where(NUMBERS < -8192, NUMBERS * 2, NUMBERS)
    (want,), (got,) = run(model, {"x": x}), run_in_fp16(whole_on_the_dla(model, done), {"x": x})
    assert made.form == form
    assert error(want, got, 1) <= 1.5 * made.worst_error
    assert made.worst_error <= bound


def test_a_gelu_of_large_values_gets_the_form_in_which_nothing_grows(tmp_path):
    _, report = approximated(model_of("y = Gelu(x)"), [{"x": noise(*SHAPE) * 2000}] * 2, tmp_path)
    assert report.approximations[0].form == "Tanh or Sigmoid"


def test_a_block_is_accurate_in_int8_with_only_its_statistics_in_fp16(tmp_path):
    done, (norm, gelu) = in_int8(model_of(BLOCK), noise(8, *SHAPE[1:]), tmp_path)
    assert ("+" in norm.form, gelu.form) == (False, "a clipped Tanh")
    assert kept_in_fp16(done) == ["Mul", "Conv", "Conv", "Conv"]
    assert done.int8.simulation.outputs.snr["y"] > 26


def test_a_smaller_tolerance_keeps_the_general_gelu_in_int8(tmp_path):
    _, (gelu,) = in_int8(model_of("y = Gelu(x)"), noise(4, *SHAPE[1:]), tmp_path, tolerance=5e-4)
    assert gelu.form == "Tanh or Sigmoid"


@pytest.mark.parametrize("scale", [0.01, 1, 300])
def test_one_table_holds_over_its_range_and_the_factors_suit_one_int8_scale(scale, tmp_path):
    model = model_of(LONE_NORM)
    done, (made,) = in_int8(model, noise(8, *SHAPE[1:]) * f32(scale), tmp_path, equalize=False)
    assert made.range == pytest.approx((made.measured_range[0] / 4, made.measured_range[1] * 4))
    assert done.int8.simulation.outputs.snr["y"] > 30
    spikes = np.zeros(SHAPE, np.float32)
    spikes[:, 3] = 1
    deviations = np.geomspace(*made.range, 36).reshape(6, 6)
    for rows in (noise(*SHAPE), spikes):
        x = halved(rows / rows.std(1) * deviations)
        (want,), (got,) = run(model, {"x": x}), run_in_fp16(ir.to_proto(done.model), {"x": x})
        assert error(want, got, 1) <= 0.008


def test_rows_of_very_different_sizes_are_divided_in_fp16(tmp_path):
    x = noise(8, *SHAPE[1:]) * np.geomspace(1, 10, 6, dtype=np.float32)
    done, (made,) = in_int8(model_of(LONE_NORM), x, tmp_path)
    assert ("+" in made.form, kept_in_fp16(done).count("Mul")) == (False, 2)


def test_a_decomposed_norm_gets_one_table_too(tmp_path):
    body = "p = Mul(x, x) v = ReduceMean(p, second) e = Add(v, epsilon) r = Sqrt(e) y = Div(x, r)"
    done, (made,) = in_int8(model_of(body), noise(8, *SHAPE[1:]), tmp_path)
    assert "+" not in made.form
    assert done.int8.simulation.outputs.snr["y"] > 30


@pytest.mark.parametrize(
    ("measured", "changes"),
    [
        (None, {}),
        ((0.01, 10), {}),  # its squares span more than FP16 does
        ((5000, 6000), {}),  # the margin passes the largest deviation
        ((0.002, 0.004), {"root_guard": 1e-6}),  # the margin reaches where the guard matters
        ((1e-4, 2e-4), {"epsilon": 1}),  # the product would overflow
    ],
)
def test_where_one_table_cannot_hold_int8_gets_two(measured, changes):
    spread = Spread(Deviation((1, 5, 96), (2,), True), **{"epsilon": 1e-5, "channels": 2, **changes})
    peak = 4 * measured[1] if measured else 0
    required = Requirements(1e-3, 4, measured, "", lambda: (-math.inf, math.inf), "int8", peak)
    assert " + " in approximate_quotient(spread, required).made_of


def test_hinges_that_are_too_steep_are_declined():
    with pytest.raises(MatchFailure, match="would overflow FP16"):
        inverse_root(0.001, 30000, 1e-3, gain=1e-3)
