"""Models that end in TopK, NonMaxSuppression, ArgMax or a comparison: swapped ties pass, and faults do not."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import PassManager, Pipeline, VerificationError
from surgery.commands.compare import compare_files
from surgery.verify.exchange import encode_outputs, read_outputs
from surgery.verify.sets import as_sets
from tests.models import f32, i64, noise, parse

HEAD = """
    s = Conv(x, ws)  p = Sigmoid(s)  scores = Reshape(p, flat)
    b = Conv(x, wb)  rows = Reshape(b, by_box)  t = Transpose <perm=[0,2,1]> (rows)  boxes = Add(t, anchors)
"""
NMS = "kept = NonMaxSuppression(boxes, scores, k, iou, bar)"
AFTER_NMS = "at = Gather <axis=1> (kept, two)  picked = Gather <axis=1> (boxes, at)  y = Mul(picked, gain)"
TAILS = {
    "topk": (
        "float[1,N,4] y, float[1,1,N] best",
        "best, index = TopK(scores, k)  at = Reshape(index, list)  picked = Gather <axis=1> (boxes, at) "
        "y = Mul(picked, gain)",
    ),
    "nms": ("float[1,N,4] y", f"{NMS}  {AFTER_NMS}"),
    "nms in a branch": (
        "float[1,N,4] y",
        f"""top = ReduceMax <keepdims=0> (scores)  some = Greater(top, low)
        kept = If(some) <
            then_branch = t () => (int64[N,3] found) {{ {NMS.replace("kept", "found")} }},
            else_branch = e () => (int64[N,3] none) {{ none = Identity(empty) }}>  {AFTER_NMS}""",
    ),
    "threshold": (
        "float[1,N,4] y",
        "over = Greater(scores, bar)  places = NonZero(over)  at = Gather(places, two) "
        "picked = Gather <axis=1> (boxes, at)  y = Mul(picked, gain)",
    ),
    "peaks": (
        "float[1,1,64,64] y",
        "most = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (p)  peak = Equal(most, p)  mask = Cast <to=1> (peak) "
        "heat = Mul(p, mask)  y = Mul(heat, gain)",
    ),
    "argmax": (
        "float[1,1,64,64] y",
        "label = ArgMax <axis=1> (b)  number = Cast <to=1> (label)  y = Mul(number, gain)",
    ),
}


def detector(tail, bar=0.6):
    outputs, body = TAILS[tail]
    cells = np.mgrid[:64, :64].reshape(2, -1).T * 2.0
    return parse(
        f"(float[1,3,64,64] x) => ({outputs}) {{ {HEAD} {body} }}",
        ws=noise(1, 3, 1, 1) / 3, wb=noise(4, 3, 1, 1) / 3, anchors=f32(np.hstack([cells, cells + 8])[None]),
        flat=i64([1, 1, -1]), by_box=i64([1, 4, -1]), list=i64([-1]), two=i64(2), empty=np.zeros((0, 3), np.int64),
        k=i64([300]), iou=f32([0.45]), bar=f32([bar]), low=f32(0), gain=f32(1.5),
    )  # fmt: skip


def scaling(name, by):
    def wrong(model):
        value = model.graph.initializers[name]
        array = value.const_value.numpy()
        value.const_value = ir.tensor(np.asarray(array * by).astype(array.dtype))

    return wrong


def verify(model, *passes, **settings):
    return PassManager(list(passes), target="gpu", **settings).run(model)


@pytest.mark.parametrize("tail", TAILS)
def test_swapped_ties_pass_with_the_convolutions_in_fp16(tail):
    result = verify(detector(tail), "convert-dtype")
    assert result.verification.verified
    assert result.verification.chosen_outputs[0] == "y"
    assert sum(choice["members"] for choice in result.verification.checks[-1].choices.values()) > 500
    assert result.verification.checks[-1].error < 0.02
    assert not {"s", "b"} & result.fp32_nodes


@pytest.mark.parametrize(
    ("tail", "name", "by"),
    [
        *((tail, "gain", 1.02) for tail in TAILS),
        ("topk", "ws", 1.02),
        ("nms", "anchors", 1.01),
        ("nms", "iou", 1.02),
        ("nms", "k", 0.7),
        ("nms in a branch", "k", 0.7),
        ("threshold", "bar", 1.01),
        ("peaks", "ws", 1.02),
    ],
)
def test_a_small_fault_before_in_or_after_the_choice_is_caught(tail, name, by):
    for passes in ([scaling(name, by), "convert-dtype"], ["convert-dtype", scaling(name, by)]):
        with pytest.raises(VerificationError, match="pass 'wrong'"):
            verify(detector(tail), *passes)


def test_a_choice_by_another_rule_is_caught():
    def smallest(model):
        next(node for node in model.graph if node.op_type == "TopK").attributes.add(ir.AttrInt64("largest", 0))

    with pytest.raises(VerificationError):
        verify(detector("topk"), smallest)


def test_what_would_be_chosen_from_is_judged_where_nothing_is_chosen():
    found = verify(detector("threshold", bar=2), "convert-dtype").verification
    assert (found.verdict, found.unproven_outputs) == ("partly verified", {"y": "is empty"})
    with pytest.raises(VerificationError, match="tensor 'boxes' before the choice"):
        verify(detector("threshold", bar=2), scaling("wb", -7))


def test_a_choice_that_rounding_ruins_is_kept_in_fp32():
    """Distances near 1000 agree to three digits in FP16, and yet their order is lost."""
    text = "(float[1,8,32,32] x) => (int64[1,1,32,32] y) { a = Conv(x, w)  d = Add(a, far)  y = ArgMin <axis=1> (d) }"
    result = verify(parse(text, w=noise(8, 8, 1, 1) / 4, far=f32(1000)), "convert-dtype")
    assert result.fp32_nodes == {"d", "y"}


def test_the_chain_of_parts_is_judged_around_its_choices():
    result = PassManager(split=True).run(detector("topk"))
    assert len(result.parts) > 1
    assert result.verification.checks[-1].choices


@pytest.mark.parametrize("tail", ["topk", "nms", "peaks"])
def test_compare_judges_models_and_saved_results_alike(tmp_path, tail):
    onnx.save(detector(tail), tmp_path / "in.onnx")
    Pipeline.from_dict({"input": "in.onnx", "output": "net.onnx", "target": "gpu", "golden": True}, tmp_path).run()
    seen = tmp_path / "both.json"
    assert not compare_files(tmp_path / "in.onnx", tmp_path / "net.onnx", save_outputs=str(seen)).failures

    _, results = read_outputs(seen).values()
    for gain, fails in ((1, False), (1.3, True)):
        (tmp_path / "board.json").write_bytes(encode_outputs({"trt": [{**r, "y": r["y"] * gain} for r in results[:3]]}))
        assert bool(compare_files(tmp_path / "net.outputs.json", tmp_path / "board.json").failures) == fails
    assert json.loads((tmp_path / "net.manifest.json").read_text())["verification"]["chosen_outputs"]

    wrong = verify(detector(tail), "convert-dtype", scaling("ws", 1.3), verify=False).model
    ir.save(wrong, tmp_path / "wrong.onnx")
    assert compare_files(tmp_path / "in.onnx", tmp_path / "wrong.onnx").failures


ROWS = np.hstack([np.abs(noise(100, 4)) * 200, np.linspace(0.9, 0.3, 100)[:, None], np.arange(100)[:, None] % 80])


@pytest.mark.parametrize(
    ("got", "differing"),
    [
        (ROWS[::-1], 0),
        (ROWS[:97], 3),
        (np.vstack([ROWS[3:], np.zeros((3, 6))]), 3),
        (ROWS + np.array([0, 0, 0, 0, 0, 40]), 100),
        (ROWS * [1, 1, 1, 1, 0.5, 1], 100),
        (ROWS[[0] * 100], 99),
    ],
)
def test_rows_as_a_set(got, differing):
    found = as_sets(ROWS[None], got[None], 0.05)
    assert (found.members, found.differing) == (100, differing)
