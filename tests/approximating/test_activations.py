"""Activations, whichever nodes compute them, at every FP16 number."""

import numpy as np
import pytest

from tests.approximating.helpers import approximated, error, run_in_fp16, whole_on_the_dla
from tests.models import f32, ops, parse, run

NUMBERS = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
NUMBERS = np.where(np.abs(NUMBERS) <= 16384, NUMBERS, 0).reshape(1, 16, 64, 64)
CONSTANTS = {"half": 0.5, "one": 1, "three": 3, "root2": 2**0.5, "zero": 0, "k": 0.8, "limit": 20}

ACTIVATIONS = [
    ("GELU", "y = Gelu(x)"),
    ("GELU", 'y = Gelu <approximate="tanh"> (x)'),
    ("GELU", "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
    ("GELU", "h = Mul(half, x) a = Div(x, root2) b = Erf(a) c = Add(one, b) y = Mul(c, h)"),
    ("Erf", "y = Erf(x)"),
    ("Softplus", "y = Softplus(x)"),
    ("Softplus", "a = Softplus(x) big = Greater(x, limit) y = Where(big, x, a)"),
    ("LogSigmoid", "a = Sigmoid(x) y = Log(a)"),
    ("Mish", "y = Mish(x)"),
    ("Mish", "a = Softplus(x) b = Tanh(a) y = Mul(x, b)"),
    ("ELU", "y = Elu(x)"),
    ("ELU", "y = Elu <alpha=0.3> (x)"),
    ("ELU", "y = Selu(x)"),
    ("ELU", "y = Celu <alpha=2.0> (x)"),
]


def model_of(body, **changes):
    used = {name: f32(value) for name, value in (CONSTANTS | changes).items() if name in body}
    return parse(f"(float[1,16,64,64] x) => (float[1,16,64,64] y) {{ {body} }}", opset=20, ir_version=9, **used)


@pytest.mark.parametrize(("function", "body"), ACTIVATIONS)
def test_holds_in_fp16_for_every_input(function, body, parsed):
    model = model_of(body)
    done, report = approximated(model, verify=True)
    result, (made,) = whole_on_the_dla(model, done), report.approximations
    parsed(result)
    x = np.maximum(NUMBERS, -8) if function == "LogSigmoid" else NUMBERS  # further down, the original loses digits
    (want,), (got,) = run(model, {"x": x}), run_in_fp16(result, {"x": x})
    assert made.function == function
    assert error(want, got, made.error_floor) <= 1.5 * made.worst_error <= 0.006


@pytest.mark.parametrize("target", ["xavier", "orin-jp5", "orin-jp7"])
def test_is_whole_on_each_target(target):
    model = model_of("a = Gelu(x) b = Mish(a) y = Selu(b)")
    done, report = approximated(model, target=target)
    assert [each.function for each in report.approximations] == ["GELU", "Mish", "ELU"]
    assert not {"Gelu", "Mish", "Selu", "Erf", "Exp"} & {node.op_type for node in done.model.graph}


def test_a_near_miss_keeps_its_own_constants():
    model = model_of(ACTIVATIONS[2][1], root2=1.3)
    done, report = approximated(model)
    assert [each.function for each in report.approximations] == ["Erf"]
    (want,), (got,) = (run(each, {"x": NUMBERS}) for each in (model, whole_on_the_dla(model, done)))
    assert error(want, got, 1) <= 1e-3


def test_an_erf_with_another_consumer_is_approximated_alone():
    model = model_of("a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) e = Mul(d, half) y = Sub(e, b)")
    done, report = approximated(model, verify=True)
    assert [each.function for each in report.approximations] == ["Erf"]
    assert "Erf" not in ops(whole_on_the_dla(model, done))


def test_what_has_an_exact_lowering_is_not_approximated():
    _, report = approximated(model_of("a = HardSwish(x) b = Pow(a, three) c = Div(b, k) y = Sigmoid(c)"))
    assert (report.approximations, dict(report.changes)) == ([], {})
