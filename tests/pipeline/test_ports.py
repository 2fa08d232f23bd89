"""`io: dla`: FP16 inputs and outputs in rank 4, which compute what the original's do by the manifest's mapping."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery.passes import adapting as ports
from tests.int8.nets import as_built, classifier, kernel, net, quantize, samples
from tests.models import f32, feeds_for, i64, noise, ops, parse, run

W = kernel(4, 4)
CASES = {
    "a classifier": (classifier(), ["1x4x8x8"], ["1x10x1x1"]),
    "rank 3": (
        parse("(float[1,4,9] x) => (float[1,4,9] y) { a = Conv(x, k) y = Relu(a) }", k=W[..., 0]),
        ["1x4x1x9"], ["1x4x1x9"],
    ),
    "a flat input that is read in two shapes": (
        parse(
            "(float[64] x) => (float[1,4,4,4] y, float[64] z) { a = Reshape(x, s) y = Conv(a, w) z = Softsign(x) }",
            s=i64([1, 4, 4, 4]), w=W,
        ),
        ["1x4x4x4"], ["1x4x4x4", "1x1x1x64"],
    ),
    "two outputs of one tensor, of which one is read on": (
        parse(
            "(float[1,4,2,2] x) => (float[1,16] f, float[1,4,2,2] a, float[1,16] z) "
            "{ a = Conv(x, w) f = Flatten(a) z = Erf(f) }", w=W,
        ),
        ["1x4x2x2"], ["1x4x2x2", "1x4x2x2", "1x1x1x16"],
    ),
    "bytes in": (
        parse("(uint8[1,4,2,2] x) => (float[1,4,2,2] y) { a = Cast <to=1> (x) y = Conv(a, w) }", w=W),
        ["1x4x2x2"], ["1x4x2x2"],
    ),
    "an output that is declared with named sizes": (
        parse("(float[1,4,2,2] x) => (float[N,M] y) { a = Conv(x, w) y = Flatten(a) }", w=W), ["1x4x2x2"], ["1x4x2x2"],
    ),
    "rank 5": (parse("(float[2,3,2,2,4] x) => (float[2,3,2,2,4] y) { y = Erf(x) }"), ["2x6x2x4"], ["2x6x2x4"]),
}  # fmt: skip


def mapping(stem="out/net"):
    return json.loads(Path(f"{stem}.manifest.json").read_text())["io"]


def by_the_mapping(model, feeds, io):
    given = {
        port["name"]: feeds[port["name"]].astype(port["model"]["dtype"]).reshape(port["model"]["shape"])
        for port in io["inputs"]
    }
    found = zip(run(model, given), io["outputs"], strict=True)
    return [array.astype(port["original"]["dtype"]).reshape(port["original"]["shape"]) for array, port in found]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_interface_is_the_dlas_and_the_numbers_are_the_originals(convert, case, split):
    original, inputs, outputs = CASES[case]
    assert "after io" in convert(original, io="dla", split=split)
    model, io = onnx.load("out/net.onnx"), mapping()
    onnx.checker.check_model(model, full_check=True)
    for declared, before, shapes in (
        (model.graph.input, original.graph.input, inputs),
        (model.graph.output, original.graph.output, outputs),
    ):
        assert [value.name for value in declared] == [value.name for value in before]
        assert {value.type.tensor_type.elem_type for value in declared} == {onnx.TensorProto.FLOAT16}
        assert ["x".join(str(dim.dim_value) for dim in v.type.tensor_type.shape.dim) for v in declared] == shapes
    assert "Cast" not in ops(model)
    feeds = feeds_for(original)
    for want, got in zip(run(original, feeds), by_the_mapping(model, feeds, io), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


def test_a_whole_cnn_is_left_with_nothing_but_dla_layers(surgery, parsed):
    onnx.save(classifier(), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--standalone").status == 0
    assert {node["device"] for node in json.loads(surgery("check", "out.onnx", "--json").out)["nodes"]} == {"dla"}
    assert not {"CAST", "SHUFFLE", "IDENTITY"} & set(parsed(onnx.load("out.onnx")))


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_int8_scales_follow_their_tensors(folder, board, target):
    plain = quantize(classifier(), target=target).int8
    wanted = run(as_built(), {"x": samples(1)})[0]
    result = quantize(classifier(), target=target, settings={"io": "dla"})
    assert sorted(set(result.int8.scales.values())) == sorted(set(plain.scales.values()))
    np.testing.assert_array_equal(by_the_mapping(as_built(), {"x": samples(1)}, mapping("out"))[0], wanted)
    # With a cache the model is FP32, and the build makes its ends FP16.
    assert {port["engine"]["dtype"] for side in mapping("out").values() for port in side} == {"float16"}
    assert ("--outputIOFormats=fp16:chw" in board("out.build.sh").flags) == (target == "orin-jp6")


def test_what_must_keep_its_type_does_and_is_named(convert):
    text = "(float[1,4,2,2] x) => (int64[1,1,2,2] y, float[1,4,2,2] z)"
    text += "{ a = Conv(x, w) y = ArgMax <axis=1> (a) z = Erf(a) }"
    said = convert(parse(text, w=W), io="dla", passes=[{"convert-dtype": {"keep_fp32": "z"}}])
    assert "'y', 'z' cannot be FP16" in said
    assert [port["engine"]["dtype"] for port in mapping()["outputs"]] == ["int64", "float32"]


def test_an_output_too_large_for_fp16_is_not_made_so_by_an_int8_build(folder, board):
    model = net("a = Conv(x, u) b = Conv(a, v) m = Mul(b, big) y = Flatten(m)", "1,512", big=f32(1e6))
    passes = ["calibrate", {"convert-dtype": {"to": "keep"}}, "place-layers"]
    assert "m" in quantize(model, settings={"io": "dla", "passes": passes}).fp32_nodes
    assert [side[0]["engine"]["dtype"] for side in mapping("out").values()] == ["float16", "float32"]
    assert not any("outputIOFormats" in flag for flag in board("out.build.sh").flags)


def test_dynamic_inputs_must_be_pinned(convert):
    assert "Pin 'x'" in convert(parse("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"), 2, io="dla")


def test_a_fault_in_the_adaptation_fails_verification(convert, monkeypatch):
    take_over = ports._replace_output

    def of_the_wrong_tensor(graph, names, output, heir):
        monkeypatch.setattr(ports, "_replace_output", take_over)
        take_over(graph, names, output, heir.producer().inputs[0])

    monkeypatch.setattr(ports, "_replace_output", of_the_wrong_tensor)
    model = parse("(float[1,4,2,2] x) => (float[1,4,2,2] y) { a = Conv(x, w) y = Relu(a) }", w=noise(4, 4, 1, 1))
    assert "Verification failed in pass 'io'" in convert(model, 1, io="dla")


def test_init_keeps_the_flags(surgery):
    flags = "--standalone", "--dla-io", "--golden", "--report"
    Path("p.yaml").write_text(surgery("init", "net.onnx", *flags).out)
    assert surgery("run", "p.yaml").status == surgery("convert", "net.onnx", "-o", "again/net.onnx", *flags).status == 0
    for end in ("onnx", "build.sh", "outputs.json", "report.html"):
        assert Path(f"build/net.{end}").read_bytes() == Path(f"again/net.{end}").read_bytes()


def test_the_indices_of_a_choice_are_an_output_beside_the_rows_that_they_pick(surgery):
    text = """(float[1,4,8,8] x) => (float[1,64] rows, int64[1,64] places) {
        c = Conv(x, w)  near = Add(c, offset)  scores = Reshape(near, flat)  boxes = Reshape(c, flat)
        best, places = TopK(scores, all)  rows = GatherElements <axis=1> (boxes, places)
    }"""
    constants = {"w": noise(1, 4, 1, 1), "offset": np.float32(200), "flat": np.array([1, 64]), "all": np.array([64])}
    onnx.save(parse(text, **constants), "net.onnx")  # in FP16, the offset makes ties of many scores
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--dla-io")
    assert done.status == 0, done.err
