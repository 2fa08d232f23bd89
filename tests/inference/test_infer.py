"""The infer command: its drawings land on the objects, its golden check can fail, and its times are labelled."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from surgery import Session
from surgery.verify.exchange import read_outputs
from tests.inference.cases import STANDALONE, converted, two_loadables
from tests.models import f32, i64, noise, parse
from tests.pipeline.test_golden import detector as boxes_beside_scores

MODEL = "out/net.onnx"
SIDE, CELLS = 64, 8 * 8 + 4 * 4 + 2 * 2


def red_finder(batch=1, last="Identity"):
    """A YOLOv8 head with one box for each cell. Its only class is a cell of the finest grid that is all red."""
    grids = [(np.indices((SIDE // s,) * 2)[::-1].reshape(2, -1) + 0.5) * s for s in (8, 16, 32)]
    boxes = np.concatenate([np.concatenate(grids, 1), np.full((2, CELLS), 8)])
    body = f"""c = Conv <strides=[8,8]> (images, k, b) s = Sigmoid(c) f = Reshape(s, flat)
        scores = Concat <axis=2> (f, none) all = Concat <axis=1> (boxes, scores) output0 = {last}(all)"""
    model = parse(
        f"(float[{batch},3,{SIDE},{SIDE}] images) => (float[{batch},5,{CELLS}] output0) {{ {body} }}",
        k=f32(np.ones((1, 3, 8, 8)) * np.reshape([1, -1, -1], (3, 1, 1)) * 40 / 64), b=f32([-34]),
        flat=i64([batch, 1, 64]), none=f32(np.zeros((batch, 1, CELLS - 64))), boxes=f32([boxes] * batch),
    )  # fmt: skip
    keys = {"author": "Ultralytics", "task": "detect", "names": "{0: 'red'}", "stride": "32", "args": "{'nms': False}"}
    onnx.helper.set_model_props(model, keys)
    return model


def photograph(path, colour=(255, 0, 0)):
    """It is letterboxed at a quarter of its size, so that its square is the cell at column 5 and row 3."""
    pixels = np.full((128, 256, 3), 90, np.uint8)
    pixels[32:64, 160:192] = colour
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(pixels).save(path)


def changed(drawn, original):
    one, other = (np.asarray(Image.open(each).convert("RGB"), int) for each in (drawn, original))
    rows, columns = np.nonzero(np.abs(one - other).max(-1) > 90)
    return [columns.min(), rows.min(), columns.max(), rows.max()]


@pytest.mark.parametrize(("batch", "settings"), [(1, {}), (2, {"camera": "bgr", "goal": "no-gpu"})])
def test_a_box_is_drawn_around_its_object_in_the_picture_itself(convert, surgery, batch, settings):
    convert(red_finder(batch), verify=False, **settings)
    for name in ("a.png", "a.bmp", "more/b.png"):
        photograph(f"photos/{name}")
    done = surgery("infer", MODEL, "--data", "photos", "--draw", "drawn", "--json", "--save-outputs", "o.json")
    found = json.loads(done.out)
    assert [each["name"] for each in found["predictions"]] == ["a.bmp", "a.png", "more/b.png"]
    assert found["predictions"][2]["boxes"] == [{"corners": [160, 32, 192, 64], "title": "red 1.00"}]
    assert (found["backend"], found["timing"]["runs"], found["task"]["name"]) == ("onnxruntime", 10, "detection")
    drawn = sorted(path.as_posix() for path in Path("drawn").rglob("*.jpg"))
    assert drawn == ["drawn/a.bmp.drawn.jpg", "drawn/a.png.drawn.jpg", "drawn/more/b.drawn.jpg"]
    left, top, right, bottom = changed(drawn[2], "photos/a.png")
    assert ([left, top, bottom], right > 190) == (pytest.approx([160, 32, 64], abs=1), True)  # the label is wider
    assert len(read_outputs(Path("o.json"))["onnxruntime"]) == -(-3 // batch)


def test_every_object_of_a_crowd_is_listed(convert, surgery):
    convert(red_finder(), verify=False)
    Image.new("RGB", (SIDE, SIDE), "red").save("a.png")
    (found,) = json.loads(surgery("infer", MODEL, "--data", "a.png", "--json").out)["predictions"]
    assert len(found["boxes"]) == 8 * 8


def test_a_mask_covers_its_object(convert, surgery):
    model = parse(
        f"(float[1,3,{SIDE},{SIDE}] x) => (float[1,1,{SIDE},{SIDE}] y) {{ c = Conv(x, k, b) y = Sigmoid(c) }}",
        k=f32([-20, 20, -20]).reshape(1, 3, 1, 1), b=f32([-10]),
    )  # fmt: skip
    convert(model, verify=False)
    photograph("a.png", (0, 255, 0))
    said = surgery("infer", MODEL, "--data", "a.png", "--preprocess", "yolo", "--draw", ".", "--runs", "1").out
    assert ("The task is segmentation" in said, "says nothing of the board's speed" in said) == (True, True)
    assert changed("a.drawn.jpg", "a.png") == pytest.approx([160, 32, 191, 63], abs=2)


def test_arrays_are_drawn_as_the_model_saw_them(convert, surgery):
    convert(red_finder(), verify=False)
    pixels = np.zeros((1, 3, SIDE, SIDE), np.float32)
    pixels[0, 0, 8:16, 16:24] = 1
    np.save("x.npy", pixels)
    done = surgery("infer", MODEL, "--data", "x.npy", "--draw", "drawn", "--runs", "0", "--json")
    assert json.loads(done.out)["predictions"][0]["boxes"][0]["corners"] == [16, 8, 24, 16]
    assert Image.open("drawn/sample-0-0.drawn.jpg").size == (SIDE, SIDE)


@pytest.mark.parametrize(
    ("make", "channels"), [(two_loadables, slice(None)), (boxes_beside_scores, slice(4, None))], ids=["plain", "scores"]
)
def test_the_golden_check_runs_the_parts_and_fails_wrong_values(convert, surgery, monkeypatch, make, channels):
    said = convert(make(), golden=True, goal="no-gpu")
    assert "surgery infer ./net.onnx --golden" in said
    assert "agree with the golden outputs" in surgery("infer", MODEL, "--runs", "0").out
    right = Session.run

    def wrong(session, feeds):
        outputs = right(session, feeds)
        outputs["y"][:, channels] *= 0.5
        return outputs

    monkeypatch.setattr(Session, "run", wrong)
    done = surgery("infer", MODEL, "--runs", "0")
    assert (done.status, "differ from the golden outputs" in done.out, "'y'" in done.out) == (1, True, True)
    assert surgery("infer", MODEL, "--runs", "0", "--no-golden").status == 0


def test_an_elementwise_golden_check_fails_one_wrong_value(convert, surgery, monkeypatch):
    convert(golden=True, build=STANDALONE)
    assert "--rtol" in Path("out/net.manifest.json").read_text()
    assert surgery("infer", MODEL).status == 0
    right = Session.run
    spike = f32(np.arange(576).reshape(1, 16, 6, 6) == 7) * 9
    monkeypatch.setattr(Session, "run", lambda session, feeds: {"y": right(session, feeds)["y"] + spike})
    assert "'y' has 1 of its 576 values out of tolerance" in surgery("infer", MODEL).out


def test_mistakes_are_named_and_lose_nothing(surgery, files):
    converted("camera-floats")
    photograph("photos/a.png"), photograph("photos/a.drawn.jpg")
    np.save("x.npy", noise(2, 5, 10, 3))
    before = files()
    for flags, message in (
        (["--draw", "drawn"], "--draw needs samples"),
        (["--data", "photos", "--draw", "photos"], "is a sample, and a drawing would replace it"),
        (["--data", "photos", "--draw", "net.onnx"], "is not a folder"),
        (["--data", "photos", "--preprocess", "yolo"], "converted with its preprocessing"),
        (["--data", "x.npy", "--draw", "drawn", "--task", "none"], "nothing to draw"),
        (["--data", "x.npy", "--task", "detect"], "The task detection needs"),
        (["--data", "x.npy", "--save-outputs", MODEL], "Use NAME.json"),
        (["--data", "x.npy", "--save-outputs", "out/net.outputs.json"], "both a golden file and the outputs"),
        (["--backend", "hardware", "--engine", "a", "--engine", "b"], "but 2 are named"),
    ):
        done = surgery("infer", MODEL, *flags)
        assert (done.status, message in done.err, files() == before) == (2, True, True), done.err
    Path("out/net.inputs.json").write_text("[]")
    assert "was not written with net.onnx" in surgery("infer", MODEL).err
    Path("out/net.outputs.json").unlink(), Path("out/net.inputs.json").unlink()
    done = surgery("infer", MODEL)
    assert (done.status, "are not checked" in done.out + done.err) == (0, True)
    assert "is missing" in surgery("infer", MODEL, "--golden").err
