import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import PassManager, SurgeryError
from tests.models import feeds_for, noise, ops, parse, run, transform, weights

SHAPE = "float[1,4,8,8]"
MODEL = parse(
    f"""({SHAPE} x, {SHAPE} z) => ({SHAPE} y) {{
        a = Conv(x, w)  b = Relu(a)  left, right = Split <axis=1> (b)  c = Concat <axis=1> (right, left)
        d = Add(c, z)  y = Conv(d, v)
    }}""",
    w=noise(4, 4, 1, 1),
    v=noise(4, 4, 1, 1, seed=1),
)
MODEL.graph.node[1].name = "relu"


def extract(**options):
    return transform(MODEL, {"extract": options})


def names(values):
    return " ".join(value.name for value in values)


@pytest.mark.parametrize(
    ("options", "inputs", "outputs", "expected", "kept"),
    [
        ({"outputs": ["b", "a"]}, "x", "b a", "Conv Relu", "w"),
        ({"inputs": "d"}, "d", "y", "Conv", "v"),
        ({"inputs": "c"}, "c z", "y", "Add Conv", "v"),
        ({"inputs": "a", "outputs": "left"}, "a", "left", "Relu Split", ""),
        ({"inputs": "left", "outputs": "c"}, "left x", "c", "Conv Relu Split Concat", "w"),
    ],
)
def test_the_cut_model_computes_what_the_whole_did(options, inputs, outputs, expected, kept):
    result, _ = extract(**options)
    onnx.checker.check_model(result, full_check=True)
    found = names(result.graph.input), names(result.graph.output), " ".join(ops(result)), " ".join(weights(result))
    assert found == (inputs, outputs, expected, kept)
    whole, made = onnx.ModelProto(), [name for node in MODEL.graph.node for name in node.output]
    whole.CopyFrom(MODEL)
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made[:-1])
    tensors = feeds_for(MODEL) | dict(zip(["y", *made[:-1]], run(whole, feeds_for(MODEL)), strict=True))
    got = run(result, {name: tensors[name] for name in inputs.split()})
    np.testing.assert_array_equal(got, [tensors[name] for name in outputs.split()])


def test_says_which_old_input_stays():
    assert extract(inputs="c")[1].notes == ["The outputs also depend on 'z', which stays an input."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "names no tensor"),
        ({"outputs": ["a", "a"]}, "'a' twice"),
        ({"outputs": "lefft"}, "Did you mean 'left'"),
        ({"outputs": "relu"}, "That is a node: name its output, 'b'"),
        ({"inputs": "w"}, "constant 'w'"),
        ({"inputs": "d", "outputs": "b"}, "No output of extract depends on its input 'd'"),
        ({"inputs": "d", "shapes": {"d": "1x4x9x9"}}, "cannot be pinned"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(SurgeryError, match=message):
        extract(**options)


def test_a_dynamic_tensor_is_pinned_where_it_is_cut():
    model = parse("(float[N,4] x) => (float[N,4] y) { a = Relu(x) y = Tanh(a) }")
    result, _ = transform(model, {"extract": {"inputs": "a", "shapes": {"a": [3, 4]}}})
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [3, 4]


@pytest.mark.parametrize("samples", ["of the whole model", "of the cut one"])
def test_later_passes_are_verified_and_measured_on_the_users_samples(tmp_path, samples):
    large = {name: array * 1e6 for name, array in feeds_for(MODEL).items()}
    np.savez(tmp_path / "data.npz", **(large if "whole" in samples else {"c": large["x"], "z": large["z"] * 0}))
    passes = [*["simplify"] * ("whole" in samples), {"extract": {"inputs": "c"}}, "convert-dtype"]
    result = PassManager(passes, data=tmp_path / "data.npz").run(MODEL)
    assert (result.verification.checks[-1].passes, result.verification.left_out) == (["convert-dtype"], [])
    assert result.model.graph.node("y").outputs[0].dtype == ir.DataType.FLOAT  # it would overflow
