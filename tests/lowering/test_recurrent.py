"""What the seeded recurrent layers leave out: the other layout, the limits, and the shape of the result."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from surgery import PassManager
from tests.lowering.beyond_cnns import GATES
from tests.lowering.properties import assert_same_function, lowered
from tests.models import ALL_ON_THE_DLA, feeds_for, noise, ops, parse, run, transform


def layer(op="LSTM", attributes="", rest="", steps=5, **more):
    text = f"""(float[{steps},1,3] x) => (float[{steps},1,1,4] y) {{
        y = {op} <hidden_size=4 {attributes}> (x, w, r {rest})
    }}"""
    return parse(text, w=noise(1, 4 * GATES[op], 3), r=noise(1, 4 * GATES[op], 4), **more)


@pytest.mark.parametrize("op", GATES)
def test_batch_first(op):
    """ONNX Runtime does not run this layout, so ONNX's own evaluator is the judge."""
    text = f"""(float[2,5,3] x) => (float[2,5,1,4] y, float[2,1,4] h) {{
        y, h = {op} <hidden_size=4, layout=1> (x, w, r, b)
    }}"""
    rows = 4 * GATES[op]
    model = parse(text, w=noise(1, rows, 3), r=noise(1, rows, 4), b=noise(1, 2 * rows))
    done = PassManager(["simplify", "lower-for-dla"]).run(model)
    result, feeds = ir.to_proto(done.model), feeds_for(model)
    assert op not in ops(result)
    assert done.verification.verified
    for want, got in zip(*(ReferenceEvaluator(each).run(None, feeds) for each in (model, result)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_input_is_projected_once_and_all_steps_share_their_weights():
    convs = [node for node in lowered(layer(steps=7)).model.graph if node.op_type == "Conv"]
    assert [tuple(node.inputs[1].shape) for node in convs] == [(16, 3, 1, 1), *[(16, 4, 1, 1)] * 6]
    assert len({node.inputs[1] for node in convs}) == 2


@pytest.mark.parametrize(
    ("reason", "model", "options"),
    [
        ("would unroll into 513 steps, and max_steps of lower-for-dla is 512", layer(steps=513), {}),
        ("would unroll into 5 steps", layer(), {"max_steps": 4}),
        ("clips its cell state", layer(attributes=", clip=1.0"), {}),
        ("sequences may end", layer("GRU", rest=", , n", n=np.array([3], np.int32)), {}),
        ("cannot compute its Softsign activation exactly", layer("RNN", ', activations=["Softsign"]'), {}),
    ],
)
def test_declines(reason, model, options):
    result, report = transform(model, {"lower-for-dla": options})
    assert ops(result) == ops(model)
    assert reason in report.declines["y"]


def test_weights_that_arrive_as_an_input_are_declined():
    text = "(float[5,1,3] x, float[1,4,3] w) => (float[5,1,1,4] y) { y = RNN <hidden_size=4> (x, w, r) }"
    assert "weights are not constant" in transform(parse(text, r=noise(1, 4, 4)), "lower-for-dla")[1].declines["y"]


def test_a_head_that_keeps_time_first_stays_in_the_same_dla_subgraph():
    text = """(float[1,3,1,6] x) => (float[6,1,5] y) {
        c = Conv(x, k)  s = Squeeze(c, two)  t = Transpose <perm=[2,0,1]> (s)
        h = LSTM <hidden_size=4> (t, w, r)  f = Squeeze(h, one)  m = MatMul(f, d)  y = Add(m, b)
    }"""
    weights = {"k": noise(3, 3, 1, 1), "w": noise(1, 16, 3), "r": noise(1, 16, 4), "d": noise(4, 5), "b": noise(5)}
    done = PassManager().run(parse(text, one=np.array([1]), two=np.array([2]), **weights))
    assert (done.placement.segments, done.placement.on("gpu")) == (1, [])


def unrolled(model):
    return ir.to_proto(PassManager(["lower-for-dla", ALL_ON_THE_DLA], verify=False).run(model).model)


def bidirectional(op="LSTM", attributes="", steps=4, sequences=1, features=3, hidden=4):
    text = f"""(float[{steps},{sequences},{features}] x) => (float[{steps},2,{sequences},{hidden}] y) {{
        y = {op} <hidden_size={hidden}, direction="bidirectional" {attributes}> (x, w, r)
    }}"""
    rows = hidden * GATES[op]
    return parse(text, w=noise(2, rows, features) / features**0.5, r=noise(2, rows, hidden) / hidden)


@pytest.mark.parametrize(("op", "tanhs"), [("LSTM", 2), ("GRU", 1)])
def test_both_directions_share_the_layers_of_a_step(op, tanhs):
    model = bidirectional(op, steps=24, hidden=32)
    result = unrolled(model)
    assert ops(result).count("Tanh") == 24 * tanhs
    assert_same_function(model, result)


def test_one_product_applies_the_input_and_forget_gates():
    assert ops(unrolled(layer(steps=5))).count("Mul") == 2 * 5


@pytest.mark.parametrize(
    ("model", "sigmoids"),
    [
        (bidirectional("GRU", ', activations=["Sigmoid", "Tanh", "Sigmoid", "Relu"]', steps=8), 16),
        (bidirectional(steps=2, sequences=16, features=1024), 4),  # reversing the input would cost more than it saves
        (bidirectional(steps=2, sequences=512, hidden=64), 4),  # together they would overflow the convolution buffer
    ],
)
def test_directions_stay_apart(model, sigmoids):
    result = unrolled(model)
    assert ops(result).count("Sigmoid") == sigmoids
    assert_same_function(model, result)


@pytest.mark.parametrize("hidden", [4, 16])
@pytest.mark.parametrize("op", GATES)
def test_the_gates_still_remove_an_infinite_input(op, hidden):
    model, feeds = bidirectional(op, steps=6, hidden=hidden), {"x": noise(6, 1, 3)}
    feeds["x"][2, 0, 1] = np.inf
    with np.errstate(all="ignore"):
        (got,) = ReferenceEvaluator(unrolled(model)).run(None, feeds)
    np.testing.assert_allclose(got, run(model, feeds)[0], atol=1e-5, equal_nan=False)
