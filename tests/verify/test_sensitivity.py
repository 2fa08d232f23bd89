"""On noise, the few values that the original itself does not hold steady prove nothing."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery import Pass, PassManager, VerificationError
from tests.models import f32, noise, parse


class Halve(Pass):
    def run(self, model, context):
        model.graph.initializers["w"].const_value = ir.tensor(np.array(0.5, np.float16))


def cliffs(places):
    """Steep steps, which rounding moves. The larger the number, the more of them."""
    text = """(float[1,8,64,64] x) => (float[1,8,64,64] y) {
        a = Mul(x, k)  b = Sin(a)  c = Mul(b, s)  d = Tanh(c)  y = Mul(d, w)
    }"""
    return parse(text, k=f32(places), s=f32(3000), w=f32(1))


def test_a_few_unsteady_values_are_left_out_and_counted():
    verification = PassManager(["convert-dtype"]).run(cliffs(1.7)).verification
    (sentence,) = verification.left_out
    assert "values of 'y' move in the original itself" in sentence
    assert "With them the error is" in sentence


def test_many_are_not():
    with pytest.raises(VerificationError, match="'convert-dtype'"):
        PassManager(["convert-dtype"]).run(cliffs(90.7))


def test_they_do_not_excuse_a_fault():
    with pytest.raises(VerificationError, match="Verification failed"):
        PassManager(["convert-dtype", Halve()]).run(cliffs(1.7))


def test_real_samples_and_a_stated_tolerance_are_held_in_full(tmp_path):
    np.save(tmp_path / "x.npy", noise(4, 8, 64, 64))
    for settings in ({"data": tmp_path / "x.npy"}, {"verify": {"tolerance": 0.05}}):
        with pytest.raises(VerificationError):
            PassManager(["convert-dtype"], **settings).run(cliffs(1.7))
