import hashlib
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import PassManager, VerificationError
from surgery.passes import final
from tests.models import feeds_for, i64, noise, ops, parse, run

SHAPE = "float[1,4,8,8]"
CONSTANTS = {"w": noise(4, 4, 1, 1), "flat": i64([1, 4, 64]), "m": noise(256, 3), "k": noise(2)}


def model_of(body, outputs=f"{SHAPE} y"):
    return parse(f"({SHAPE} x) => ({outputs}) {{ {body} }}", **CONSTANTS)


ATTENTION = model_of(
    """a = Conv(x, w) b = MatMul(a, a) c = Softmax(b) d = MatMul(c, a) e = Add(d, a) f = Conv(e, w)
       g = Reshape(f, flat) y = Erf(g)""",
    "float[1,4,64] y",
)


@pytest.fixture
def split(surgery):
    def convert(model, *flags):
        onnx.save(model, "net.onnx")
        done = surgery("convert", "net.onnx", "-o", "out/net.onnx", "--split", *flags)
        assert done.status == 0, done.err
        return json.loads(Path("out/net.manifest.json").read_text())

    return convert


def part_files():
    return sorted(name for name in os.listdir("out") if name.endswith((".dla.onnx", ".gpu.onnx")))


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize(
    ("model", "devices"),
    [
        (ATTENTION, "dla gpu dla gpu"),
        (model_of("y = Conv(x, w)"), "dla"),
        (model_of("y = Erf(x)"), "gpu"),
        (model_of("a = Conv(x, w) f = Flatten(a) y = Gemm(f, m)", "float[1,3] y"), "dla gpu"),
        (model_of("a = Erf(x) b = Exp(x) c = Conv(a, w) d = Conv(b, w) y = MatMul(c, d)"), "gpu dla dla gpu"),
        (
            model_of("a = Conv(x, w) b = Erf(a) y = Conv(b, w)", f"{SHAPE} a, {SHAPE} y, {SHAPE} x, float[2] k"),
            "dla gpu dla gpu",
        ),
    ],
)
def test_the_parts_run_in_order_by_name_and_give_the_result(split, model, devices, precision):
    manifest = split(model, "--precision", precision)
    names = [f"net.{index}.{device}.onnx" for index, device in enumerate(devices.split())]
    assert [part["path"] for part in manifest["parts"]] == names == part_files()
    assert manifest["verification"]["checks"][-1]["passes"][-1] == "split"
    tensors = feeds_for(model)
    for entry in manifest["parts"]:
        path = Path("out", entry["path"])
        assert entry["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        onnx.checker.check_model(path, full_check=True)
        part = onnx.load(path)
        tensors |= zip(entry["outputs"], run(part, {name: tensors[name] for name in entry["inputs"]}), strict=True)
        if entry["device"] == "dla":
            assert {len(each.type.tensor_type.shape.dim) for each in (*part.graph.input, *part.graph.output)} == {4}
            placement = PassManager([], verify=False).run(part).placement
            assert (len(placement.loadables), placement.on("gpu")) == (1, [])
    for value, want in zip(model.graph.output, run(model, {"x": tensors["x"]}), strict=True):
        np.testing.assert_allclose(tensors[value.name], want, atol=0.03 * np.abs(want).max())


def test_each_part_builds(split, surgery, tensorrt):
    for part in split(ATTENTION)["parts"]:
        assert surgery("build", f"out/{part['path']}", "-o", "part.engine", "--device", "gpu").status == 0


def test_a_gemm_that_was_not_lowered_is_in_no_dla_part():
    model = model_of("a = Conv(x, w) f = Flatten(a) y = Gemm(f, m)", "float[1,3] y")
    parts = PassManager(["place-layers"], split=True).run(model).parts
    assert [(part.device, [node.op_type for node in part.model.graph]) for part in parts] == [
        ("dla", ["Conv"]),
        ("gpu", ["Flatten", "Gemm"]),
    ]


def test_parts_of_an_earlier_run_go_unless_they_were_edited(split, surgery):
    split(ATTENTION)
    Path("out/net.3.gpu.onnx").write_text("mine")
    split(model_of("y = Conv(x, w)"))
    assert part_files() == ["net.0.dla.onnx", "net.3.gpu.onnx"]
    assert surgery("convert", "net.onnx", "-o", "out/net.onnx").status == 0
    assert part_files() == ["net.3.gpu.onnx"]


def test_a_part_that_is_the_input_is_neither_replaced_nor_removed(split, surgery):
    split(ATTENTION)
    before = Path("out/net.0.dla.onnx").read_bytes()
    done = surgery("convert", "out/net.0.dla.onnx", "-o", "out/net.onnx", "--split")
    assert (done.status, "would be both the input model" in done.err) == (2, True)
    assert surgery("convert", "out/net.0.dla.onnx", "-o", "out/net.onnx").status == 0
    assert Path("out/net.0.dla.onnx").read_bytes() == before


def test_each_part_has_its_own_sidecar_which_goes_with_it(surgery):
    onnx.save(
        parse(f"({SHAPE} x) => ({SHAPE} y) {{ a = Conv <pads=[3,3,3,3]> (x, w) y = Erf(a) }}", w=noise(4, 4, 7, 7)),
        "net.onnx",
    )
    Path("p.yaml").write_text("{input: net.onnx, output: out/net.onnx, save: {external_data: true}}")
    assert surgery("run", "p.yaml", "--split").status == 0
    (sidecar,) = json.loads(Path("out/net.manifest.json").read_text())["parts"][0]["external_data"]
    assert ops(onnx.load("out/net.0.dla.onnx")) == ["Cast", "Conv"]
    assert surgery("run", "p.yaml").status == 0
    assert sidecar not in os.listdir("out")


def test_a_failed_write_keeps_every_earlier_file(split, surgery, files, monkeypatch):
    split(ATTENTION)
    onnx.save(model_of("a = Conv(x, w) y = Erf(a)"), "net.onnx")
    before, replace = files(), os.replace

    def failing(source, target):
        if Path(target).name == "net.1.gpu.onnx":
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    assert (surgery("convert", "net.onnx", "-o", "out/net.onnx", "--split").status, files()) == (2, before)


@pytest.mark.parametrize("fault", ["order", "op"])
def test_a_wrong_chain_fails_verification(monkeypatch, fault):
    split_model = final.split_model

    def faulty(*arguments):
        parts = split_model(*arguments)
        parts[-1].model.graph.node("y").op_type = "Tanh" if fault == "op" else "Erf"
        return parts[::-1] if fault == "order" else parts

    monkeypatch.setattr(final, "split_model", faulty)
    with pytest.raises(VerificationError, match="chain of parts"):
        PassManager(["place-layers"], split=True).run(ATTENTION)


def test_the_chain_is_verified_around_a_plugin(split):
    model = model_of("a = Conv(x, w) p = custom.Warp(a) y = Conv(p, w)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("p", 1, [1, 4, 8, 8]))
    manifest = split(model)
    assert [part["device"] for part in manifest["parts"]] == ["dla", "gpu", "dla"]
    assert set(manifest["verification"]["checks"][-1]["errors"]) == {"y", "input 0 of p"}


def test_init_writes_the_key(surgery):
    assert "\nsplit: true\n" in surgery("init", "net.onnx", "--split").out


@pytest.mark.parametrize("declared", [True, False])
def test_a_detector_that_ends_in_an_nms_plugin_is_split_for_standalone_loadables(surgery, declared):
    text = """(float[1,3,8,8] x) => (int32[1,1] count, float[1,5,4] kept) {
        c = Conv(x, w)  r = Reshape(c, rows)  boxes = Transpose <perm=[0,2,1]> (r)  scores = Sigmoid(boxes)
        count, kept = custom.EfficientNMS_TRT <max_output_boxes=5> (boxes, scores)
    }"""
    model = parse(text, w=noise(4, 3, 1, 1), rows=np.array([1, 4, 64]))
    for output in () if declared else model.graph.output:
        output.ClearField("type")
    onnx.save(model, "net.onnx")
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--split", "--standalone")
    assert done.status == 0, done.err
    assert "Conv" in ops(onnx.load("out.0.dla.onnx"))
    last = onnx.load("out.1.gpu.onnx")
    assert (ops(last)[-1], list(last.graph.output)) == ("EfficientNMS_TRT", list(model.graph.output))
