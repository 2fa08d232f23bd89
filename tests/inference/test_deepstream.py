"""nvinfer's config preprocesses as the model expects, and the generated parsers decode as the task's own code does."""

import configparser
import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from surgery import Session
from surgery.deploy.export.box_parser import candidates_of
from surgery.deploy.export.rendering import render
from surgery.inference.deployment import Tensor
from tests.inference.cases import ODD, decibels, plain, renamed
from tests.inference.native import DOUBLES, SYSTEM, WARNINGS, call, compile_with, find_header
from tests.inference.test_infer import red_finder
from tests.int8.nets import kernel
from tests.int8.test_tasks import HEADS, SIZE, task_for
from tests.models import f32, noise, parse, run

MODEL = "out/net.onnx"


def headers():
    """DeepStream's own if the compiler finds them."""
    return [] if find_header("nvdsinfer_custom_impl.h") and find_header("NvOnnxParser.h") else ["-I", str(DOUBLES)]


@pytest.fixture(scope="module")
def nvinfer(tmp_path_factory):
    program = tmp_path_factory.mktemp("bin") / "deepstream"
    compile_with(*headers(), DOUBLES / "deepstream.cpp", "-o", program)

    def parse_with(library, function, size, classes, outputs):
        layers = []
        for index, (name, array) in enumerate(outputs.items()):
            array.tofile(f"layer{index}")
            layers += [name, array.size, f"layer{index}"]
        return call(program, Path(library).absolute(), function, *size[::-1], classes, *layers).stdout

    return parse_with


def exported(surgery, *flags):
    done = surgery("export", MODEL, "--for", "deepstream", "-o", "export", *flags)
    assert done.status == 0, done.err
    config = configparser.ConfigParser(interpolation=None)
    config.read("export/config_infer.txt")
    if (source := find_header("gstnvinfer_property_parser.h")) is not None:
        known = set(re.findall(r'"([\w-]+)"', source.read_text()))
        assert {key for section in config.values() for key in section} <= known
    return config["property"]


def make():
    if shutil.which("make") is None:
        pytest.skip("make is not installed")
    call("make", "-C", "export", f"CXXFLAGS={' '.join([*WARNINGS, *SYSTEM, *headers()])}")


def as_nvinfer_feeds(keys, rgb):
    pixels = {"0": rgb, "1": rgb[..., ::-1]}[keys["model-color-format"]]
    fed = f32(float(keys["net-scale-factor"]) * (pixels - f32(keys["offsets"].split(";"))))
    assert keys["infer-dims"] == f"3;{rgb.shape[1]};{rgb.shape[2]}"
    return fed if keys["network-input-order"] == "1" else fed.transpose(0, 3, 1, 2)


def test_the_config_gives_the_model_what_it_was_trained_on(convert, surgery):
    rgb = np.random.RandomState(0).randint(0, 256, (2, 5, 10, 3))
    convert(model := plain())
    flags = "--preprocess", "mean=0.4,0.5,0.6", "--preprocess", "std=0.25", "--preprocess", "channels=bgr"
    keys = exported(surgery, *flags)
    wanted = (rgb[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / 0.25
    np.testing.assert_allclose(as_nvinfer_feeds(keys, rgb), wanted.transpose(0, 3, 1, 2), atol=1e-5)
    assert [keys[key] for key in ("enable-dla", "batch-size", "network-type", "output-tensor-meta")] == [
        "1",
        "2",
        "100",
        "1",
    ]
    assert "onnx-file" not in keys
    done = surgery("export", MODEL, "--for", "deepstream", "-o", "export", "--preprocess", "imagenet")
    cure = re.search(r"Convert it with (--camera rgb --float-frames) and", done.err)[1].split()
    assert surgery("convert", "net.onnx", "-o", MODEL, *cure, "--preprocess", "imagenet").status == 0
    found = Session(MODEL).run({"x": as_nvinfer_feeds(exported(surgery), rgb)})["y"]
    wanted = (rgb / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert decibels(run(model, {"x": f32(wanted.transpose(0, 3, 1, 2))})[0], found) > 55
    assert "can only stretch" in Path("export/README.md").read_text()


def test_a_detector_gets_its_labels_and_a_parser_that_builds(convert, surgery, nvinfer, board):
    model = renamed(red_finder(), output0=ODD)
    onnx.helper.set_model_props(model, {p.key: p.value for p in model.metadata_props} | {"names": "['red;\\nsquare']"})
    convert(model)
    keys = exported(surgery)
    assert (keys["num-detected-classes"], keys["maintain-aspect-ratio"], keys["cluster-mode"]) == ("1", "1", "2")
    assert Path("export", keys["labelfile-path"]).read_text() == "red, square\n"
    make()
    rgb = np.zeros((1, 64, 64, 3))
    rgb[0, 8:16, 16:24, 0] = 255
    outputs = Session(MODEL).run({"images": as_nvinfer_feeds(keys, rgb)})
    found = nvinfer(Path("export", keys["custom-lib-path"]), keys["parse-bbox-func-name"], (64, 64), 1, outputs)
    assert f32(found.split()) == pytest.approx([0, 1, 16, 8, 24, 16], abs=0.01)
    assert board("export/build.sh").returncode == 0
    assert Path("export", keys["model-engine-file"]).read_text() == "new"


@pytest.mark.parametrize("name", [name for name in HEADS if name not in ("after NMS", "YOLOv5, cut")])
def test_every_head_is_parsed_as_it_is_measured(folder, nvinfer, name):
    task = task_for(HEADS[name])
    outputs = {key: f32(x + np.abs(noise(*x.shape)) * 0.2 * (name != "end to end")) for key, x in HEADS[name].items()}
    tensors = [Tensor(key, array.shape, "float32") for key, array in outputs.items()]
    values = {"head": task.head, "candidates": list(candidates_of(task.head, tensors)), "outputs": tensors}
    Path("parser.cpp").write_bytes(render("deepstream/box_parser.cpp", **values))
    compile_with(*WARNINGS, *headers(), "-shared", "-fPIC", "parser.cpp", "-o", "parser.so")
    found = f32(nvinfer("parser.so", "ParseBoxes", SIZE, task.head.classes, outputs).split()).reshape(-1, 6)
    levels = [task._candidates(level) for level in task.head.levels(outputs, 0)]
    rows = np.concatenate([np.column_stack([each.classes, each.scores, each.corners]) for each in levels])
    rows[:, 2:] = rows[:, 2:].clip(0, SIZE[::-1] * 2)
    assert len(found) > 0
    np.testing.assert_allclose(found, rows[rows[:, 1] >= 0.25], atol=1e-3)


def test_boxes_that_noise_does_not_show_need_a_sample(convert, surgery):
    body = (
        """m = ReduceMin <axes=[1,2], keepdims=0> (x) f = Floor(m) a = Relu(f) r = Reshape(a, shape) y = Mul(r, rows)"""
    )
    rows = f32([[[0.1, 0.2, 0.5, 0.6, 0.9, 0]] * 8])
    convert(parse(f"(float[1,3,16,8] x) => (float[1,8,6] y) {{ {body} }}", shape=np.int64([1, 8, 1]), rows=rows))
    done = surgery("export", MODEL, "--for", "deepstream", "-o", "export", "--preprocess", "unit")
    assert (done.status, "finds nothing in noise" in done.err) == (2, True)
    Image.new("RGB", (8, 16), "white").save("white.png")
    keys = exported(surgery, "--preprocess", "unit", "--data", "white.png")
    assert (keys["cluster-mode"], "Coding::Corners, {8, 16}" in Path("export/parser.cpp").read_text()) == ("4", True)


def test_a_classifiers_logits_become_a_label_with_its_probability(convert, surgery, nvinfer):
    body = "c = Conv(x, k) g = GlobalAveragePool(c) y = Flatten(g)"
    model = parse(f"(float[1,3,8,8] x) => (float[1,3] y) {{ {body} }}", k=kernel(3, 3))
    onnx.helper.set_model_props(model, {"names": repr(["a", ODD, "c"])})
    convert(model)
    keys = exported(surgery, "--preprocess", "unit", "--task", "classify")
    make()
    found = nvinfer(
        "export/libparser.so", keys["parse-classifier-func-name"], (8, 8), 3, {"y": np.log(f32([[1, 6, 3]]))}
    )
    assert (keys["network-type"], found) == ("1", f"1 0.600000 {ODD}")


def test_a_segmentations_probabilities_use_the_built_in_parser(convert, surgery):
    body = "c = Conv(x, k) y = Softmax <axis=1> (c)"
    convert(parse(f"(float[1,3,8,8] x) => (float[1,5,8,8] y) {{ {body} }}", k=kernel(5, 3)), target="gpu")
    keys = exported(surgery, "--preprocess", "raw")
    assert (keys["network-type"], "enable-dla" in keys, os.path.exists("export/Makefile")) == ("2", False, False)
