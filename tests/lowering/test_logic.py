"""Logic as arithmetic, on the values where the two could differ."""

import numpy as np
import pytest

from tests.models import f32, i64, ops, parse, run, transform

LOGIC = {"Where", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal", "Not", "And", "Or", "Xor"}
TINY = np.finfo(np.float32).smallest_subnormal
FINITE = f32([0, -0.0, TINY, -TINY, 1e-20, 1, np.nextafter(f32(1), f32(2)), np.nextafter(f32(1), f32(0)), 3e38, -3e38])
ANY = f32([*FINITE, np.inf, -np.inf, np.nan])
INTEGERS = i64([0, 1, -1, 2, 2047, 2048, 2049, 2**24, 2**24 + 1, 2**63 - 1, -(2**63)])
CONSTANTS = {"zero": f32(0), "one": f32(1), "slope": f32(0.1), "least": f32(-3e38), "inf": f32(np.inf)}
CONSTANTS |= {"two": i64(2), "large": i64(2**24)}


def lowered(body, values, **options):
    """Returns the lowered model and its report, after checking it on every pair of the values."""
    kind, size = "float" if values.dtype == np.float32 else "int64", len(values)
    text = f"({kind}[1,{size},{size}] x, {kind}[1,{size},{size}] z) => (float[1,{size},{size}] y) {{ {body} }}"
    model = parse(text, opset=19, ir_version=9, **{name: value for name, value in CONSTANTS.items() if name in body})
    result, report = transform(model, {"lower-for-dla": options}, require={"max_gpu_nodes": 9}, target="orin")
    feeds = dict(zip("xz", (each[np.newaxis] for each in np.meshgrid(values, values)), strict=True))
    np.testing.assert_array_equal(run(result, feeds)[0], run(model, feeds)[0])
    return result, report


@pytest.mark.parametrize(
    ("reason", "body", "values"),
    [
        ("replaces NaN or infinity", "m = IsNaN(x) y = Where(m, zero, x)", ANY),
        ("replaces NaN or infinity", "m = IsInf(x) y = Where(m, zero, x)", ANY),
        ("may hold a NaN", "m = Greater(x, z) y = Cast <to=1> (m)", ANY),
        ("may hold a NaN", "m = Greater(x, zero) y = Where(m, x, zero)", ANY),  # it cleans a NaN, as Relu does not
        ("may hold a NaN or an infinity", "m = Greater(x, zero) y = Where(m, z, one)", ANY),
        ("does not fit FP16", "m = Equal(x, two) y = Where(m, least, zero)", INTEGERS),
        ("integers that may exceed", "m = Equal(x, z) y = Cast <to=1> (m)", INTEGERS),
        ("integers that may exceed", "m = Greater(x, large) y = Cast <to=1> (m)", INTEGERS),
    ],
)
def test_declines_where_arithmetic_could_differ(reason, body, values):
    result, report = lowered(body, values)
    assert LOGIC & set(ops(result))
    assert any(reason in sentence for sentence in report.declines.values()), report.declines


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("m = Less(x, zero) y = Where(m, zero, x)", ANY),
        # ONNX Runtime 1.23's own PRelu makes NaN of an infinity.
        ("m = Greater(x, zero) a = Mul(x, slope) y = Where(m, x, a)", ANY[~np.isinf(ANY)]),
        ("m = Equal(x, two) y = Where(m, one, slope)", INTEGERS),
        ("m = LessOrEqual(x, two) y = Cast <to=1> (m)", INTEGERS),
        ("a = Cast <to=9> (x) b = Cast <to=9> (z) m = Xor(a, b) y = Cast <to=1> (m)", INTEGERS),
    ],
)
def test_is_exact_with_no_promise(body, values):
    assert not LOGIC & set(ops(lowered(body, values)[0]))


@pytest.mark.parametrize("test", ["Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal"])
@pytest.mark.parametrize("other", ["z", "one", "zero"])
def test_with_a_promise_of_finite_inputs_even_neighbours_are_told_apart(test, other):
    result, _ = lowered(f"m = {test}(x, {other}) y = Where(m, z, x)", FINITE, assume_finite=True)
    assert not LOGIC & set(ops(result))


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("replaces NaN or infinity", "m = IsNaN(x) y = Where(m, zero, x)"),
        ("compares with an infinity", "m = Less(x, inf) y = Cast <to=1> (m)"),
        ("may hold a NaN", "a = Div(x, z) m = Greater(a, one) y = Cast <to=1> (m)"),  # 0 / 0
    ],
)
def test_the_promise_does_not_cover_what_the_model_makes_itself(reason, body):
    _, report = lowered(body, FINITE, assume_finite=True)
    assert any(reason in sentence for sentence in report.declines.values()), report.declines
