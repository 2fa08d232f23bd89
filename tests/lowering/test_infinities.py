"""A lowering that multiplies by 0 must not turn an infinity into NaN where the original model removes it."""

import re

import numpy as np
import onnx_ir as ir
import pytest

from tests.lowering.properties import lowered
from tests.models import f32, i64, noise, ops, parse, run

CONSTANTS = {
    "low": f32(0), "high": f32(10), "border": i64([0, 0, 1, 1] * 2), "sizes": i64([1, 4, 9, 60]),
    "scattered": np.random.RandomState(0).permutation(40), "two": i64([0, 3]), "zeros": np.zeros((1, 4, 2, 40), "f"),
    "dense": noise(4, 4, 1, 1), "narrow": noise(4, 2, 1, 1), "each": noise(4, 1, 2, 2), "one": f32(1),
    "unbounded": np.finfo("f").max,
    "anywhere": np.random.RandomState(0).randint(0, 40, (1, 4, 6, 40)),
}  # fmt: skip


def model_of(body):
    used = {name: array for name, array in CONSTANTS.items() if name in re.findall(r"\w+", body)}
    model = parse(f"(float[1,4,6,40] x) => (float y) {{ {body} }}", **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def lowered_alike(model, hole=np.inf):
    """Asserts equal, finite outputs for an input with one hole. Returns the result of the run."""
    done, x = lowered(model), np.abs(noise(1, 4, 6, 40))
    x[0, 1, 0, 20] = hole
    (want,), (got,) = (run(each, {"x": x}) for each in (model, ir.to_proto(done.model)))
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, atol=1e-4)
    return done


@pytest.mark.parametrize(
    "move",
    [
        "m = Pad(x, border)",
        "c = Clip(x, low, unbounded)  m = Pad(c, border)",
        "m = Concat <axis=2> (x, zeros)",
        "m = Gather <axis=3> (x, scattered)",
        "g = Gather <axis=1> (x, two)  m = Conv(g, narrow)",
        "c = Conv(x, dense)  m = Pad(c, border)",
        "m = Conv <pads=[2,2,2,2]> (x, dense)",
        "m = ConvTranspose <group=4, strides=[2,2]> (x, each)",
    ],
)
def test_a_lowering_without_zeros_keeps_the_move_on_the_dla(move):
    assert not lowered_alike(model_of(f"{move}  y = Clip(m, low, high)")).placement.on("gpu")


@pytest.mark.parametrize(
    "move",
    [
        'm = Resize <mode="linear"> (x, , , sizes)',
        "m = ConvTranspose <group=4, strides=[3,3], dilations=[2,2]> (x, each)",
        "m = GatherElements <axis=3> (x, anywhere)",
    ],
)
def test_a_move_that_has_only_a_lowering_with_zeros_is_declined(move):
    done = lowered_alike(model_of(f"{move}  y = Clip(m, low, high)"))
    assert "would turn an infinity into NaN" in done.reports[-1].declines["m"]


def test_an_infinity_that_the_model_makes_is_followed_too():
    lowered_alike(model_of("t = Tanh(x)  d = Div(one, t)  m = Pad(d, border)  y = Min(m, high)"), hole=0)


def test_a_nan_that_the_model_replaces_does_not_reach_the_border():
    body = "c = Conv(x, dense)  m = Pad(c, border)  n = IsNaN(m)  y = Where(n, high, m)"
    assert "copy a NaN" in lowered_alike(model_of(body), hole=np.nan).reports[-1].declines["m"]


@pytest.mark.parametrize(
    "body",
    [
        'c = Clip(x, low, high)  y = Resize <mode="linear"> (c, , , sizes)',
        'c = Conv(x, dense)  r = Relu(c)  m = Resize <mode="linear"> (r, , , sizes)  d = Conv(m, dense)  y = Tanh(d)',
    ],
)
def test_zeros_are_used_where_no_infinity_arrives_or_the_original_spreads_it(body):
    assert "Resize" not in ops(ir.to_proto(lowered(model_of(body)).model))
