"""Labels as users have them, and a detector from its photographs to its report."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from surgery import SurgeryError
from surgery.data.dataset import Dataset
from surgery.data.declaration import Data
from surgery.data.labels import Classes, NoLabelsError
from surgery.data.samples import inputs_of
from surgery.storage.load import load_onnx_model
from tests.models import f32, parse

pytestmark = pytest.mark.usefixtures("folder")
OBJECTS = Classes(2, ("cat", "dog"), in_boxes=True)
NAME = "<script>alert(1)</script>"


def detector():
    """Finds a red or a green square of 16 pixels that lies on the grid."""
    colours = np.zeros((6, 3, 16, 16), np.float32)
    colours[4, 0] = colours[5, 1] = 12 / 256
    cells = np.mgrid[:2, :2][::-1].reshape(2, 4) * 16 + 8
    model = parse(
        """(float[1,3,32,32] x) => (float[1,4,4] boxes, float[1,4,2] scores) {
            a = Conv <strides=[16,16]> (x, k, b) r = Reshape(a, flat) t = Transpose <perm=[0,2,1]> (r)
            offsets, logits = Split <axis=2> (t, parts) boxes = Add(offsets, anchors) scores = Sigmoid(logits) }""",
        k=colours, b=f32([0] * 4 + [-8] * 2), flat=np.array([1, 6, 4]), parts=np.array([4, 2]),
        anchors=f32(np.concatenate([cells - 8, cells + 8]).T[None]),
    )  # fmt: skip
    onnx.helper.set_model_props(model, {"names": repr({0: NAME, 1: "dog"})})
    onnx.save(model, "net.onnx")
    return inputs_of(load_onnx_model("net.onnx"))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def photograph(path, size=(64, 32), **options):
    write(path, "")
    Image.new("RGB", size).save(path, **options)


def labels(classes=OBJECTS, path="set/images", **keys):
    return [label for (label,) in Dataset(Data(path=path, preset="yolo", **keys)).labels(detector(), classes)]


def coco(categories, name="a.png", **more):
    annotation = {"image_id": 7, "category_id": categories[1][0], "bbox": [16, 8, 32, 16], **more}
    images = [{"id": 7, "file_name": name, "width": 64, "height": 32}]
    listed = [{"id": key, "name": word} for key, word in categories]
    write("coco.json", json.dumps({"images": images, "annotations": [annotation], "categories": listed}))


@pytest.mark.parametrize(
    ("path", "text", "keys"),
    [
        ("set/labels/a.txt", "1 0.5 0.5 0.5 0.5\n", {}),
        ("set/images/a.txt", "\ufeff1.0\t.5 .5 .5 .5 \r\n\r\n", {}),
        ("elsewhere/a.txt", "1 0.25 0.25 0.75 0.25 0.5 0.75", {"labels": "elsewhere"}),
    ],
)
def test_yolo_files_are_placed_as_the_image_is(path, text, keys):
    photograph("set/images/a.png"), photograph("set/images/empty.png"), write(path, text)
    found, empty = labels(**keys)
    assert (found.corners.tolist(), found.classes.tolist(), len(empty.corners)) == ([[8, 12, 24, 20]], [1], 0)


def test_a_label_follows_a_photograph_that_its_camera_turned():
    (exif := Image.Exif())[0x0112] = 6
    photograph("set/images/a.jpg", exif=exif), write("set/labels/a.txt", "0 0.5 0.5 0.5 0.5")
    assert labels()[0].corners.tolist() == [[12, 8, 20, 24]]


def test_polygons_are_read_from_both_formats():
    photograph("set/images/a.png"), write("set/labels/a.txt", "1 .25 .25 .75 .25 .5 .75")
    coco([(1, "cat"), (2, "dog")], segmentation=[[16, 8, 48, 8, 32, 24]])
    for keys in ({}, {"labels": "coco.json"}):
        assert labels(**keys)[0].outlines[0][0].tolist() == [[8, 12], [24, 12], [16, 20]]


def test_keypoints_are_read_from_both_formats():
    photograph("set/images/a.png"), write("set/labels/a.txt", "1 .5 .5 .5 .5 .5 .25 2 0 0 0")
    coco([(1, "cat"), (2, "dog")], keypoints=[32, 8, 2, 0, 0, 0])
    for keys in ({}, {"labels": "coco.json"}):
        (points,) = labels(Classes(2, in_boxes=True, points=2), **keys)[0].points
        assert (points[0].tolist(), points[1, 2]) == ([16, 12, 1], 0)


@pytest.mark.parametrize(
    "categories", [[(5, "bird"), (3, "dog"), (9, "cat")], [(18, "Katze"), (90, "Hund")]], ids=["by name", "in order"]
)
def test_cocos_categories_become_the_models_classes(categories):
    photograph("set/images/a.png"), photograph("set/images/unlisted.png"), coco(categories, "val\\a.png", iscrowd=1)
    found, unlisted = labels(labels="coco.json")
    assert (found.corners.tolist(), found.classes.tolist(), found.crowds.tolist()) == ([[8, 12, 24, 20]], [1], [True])
    assert unlisted is None


@pytest.mark.parametrize(
    ("path", "text", "given", "cause"),
    [
        ("set/labels/a.txt", "1 0,5 0,5 0,5 0,5", None, "Line 1 of .*a.txt is not numbers"),
        ("set/labels/a.txt", "\n2 .5 .5 .5 .5", None, "Line 2 .* has class 2"),
        ("set/labels/a.txt", "1 32 16 20 20", None, "outside the image"),
        ("set/labels/a.txt", "1 .5 .5", None, "has 3 numbers"),
        ("set/labels/a.txt", "1 .5 .5 .5 .5".encode("utf-16"), None, "Save the file as UTF-8"),
        ("other/b.txt", "", "other", "no .txt file that is named like an image"),
        ("x", "", "missing.json", "do not exist"),
        ("l.json", '{"images": [', "l.json", "is not a COCO file"),
        ("l.json", '{"categories": [], "images": []}', "l.json", "lacks the key 'annotations'"),
        ("l.json", '{"categories": [], "images": [], "annotations": []}', "l.json", "names none of the images"),
        ("l.json", '{"categories": [{"id": 7}]}', "l.json", "one category for each class"),
    ],
)
def test_bad_labels_name_their_cause(path, text, given, cause):
    photograph("set/images/a.png"), write(path, text)
    with pytest.raises(SurgeryError, match=cause):
        labels(labels=given or "set/labels")
    if given is None:  # files that were only found may be something else, and must not stop the run
        with pytest.raises(NoLabelsError, match=cause):
            labels()


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (["ant", "bee"], Classes(2), [0, 1]),
        (["ant", "bee"], Classes(3, ("bee", "fly", "ant")), [2, 0]),
        (["10", "2"], Classes(11), [10, 2]),
    ],
)
def test_class_folders(folders, classes, expected):
    for name in folders:
        photograph(f"set/{name}/more/a.png")
    assert [label.category for label in labels(classes, "set")] == expected


def test_folders_that_may_not_be_classes_are_not_guessed():
    photograph("set/day/a.png"), photograph("set/night/a.png")
    with pytest.raises(NoLabelsError, match="2 folders and the model has 5 classes"):
        labels(Classes(5), "set")


def squares():
    detector()
    for index in range(16):
        pixels, (row, column), category = np.zeros((32, 32, 3), np.uint8), divmod(index // 4, 2), index // 8
        pixels[16 * row :, 16 * column :][:16, :16, category] = 255
        write(f"set/images/{index:02}.png", ""), Image.fromarray(pixels).save(f"set/images/{index:02}.png")
        write(f"set/labels/{index:02}.txt", f"{category} {column / 2 + 0.25} {row / 2 + 0.25} 0.5 0.5")
    return "convert", "net.onnx", "-o", "out.onnx", "--precision=int8", "--data=set/images", "--preprocess=unit"


def test_a_detector_is_measured_in_ap_and_shown_in_the_report(surgery, files):
    command = squares()
    done = surgery(*command, "--goal=no-gpu")
    assert "The task is detection, assuming that 'boxes' holds boxes (corners)" in done.out
    assert "mAP on 4 labelled: 100.0% (51.0 to 100.0) in FP32, 100.0% (51.0 to 100.0) in INT8" in done.out
    assert "That meets the goal (max_loss 10 points)" in done.out
    model = files()["out.onnx"]
    assert surgery(*command, "--goal=no-gpu", "--report", "--labels=set/labels").status == 0
    page, manifest = Path("out.report.html").read_text(), json.loads(Path("out.manifest.json").read_text())
    assert (files()["out.onnx"], manifest["pipeline"]["data"]["labels"]) == (model, "set/labels")
    assert manifest["int8"]["simulation"]["task"]["labels"]["int8"][0]["value"] == 100
    assert (page.count("data:image/jpeg"), NAME in page, "&lt;script&gt;" in page) == (8, False, True)
    assert "<code>--fp16-layers 0</code> (this result)" in page
    assert "<code>--precision fp16</code>" in page
    assert "INT8, <bdi>05.png</bdi>" in page


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--task=none", "--max-loss=3"], "Name it with --task"),
        (["--task=none", "--labels=set/labels"], "'labels' needs a detector"),
        (["--task=detecting"], "detection"),
        (["--task=classify"], "The task classification needs"),
        (["--max-loss=3", "--fp16-layers=1"], "Remove one"),
        (["--task=detection", "--precision=fp16"], "--task is for INT8"),
    ],
)
def test_flags_that_cannot_work(surgery, flags, cause):
    done = surgery(*squares(), "--goal=no-gpu", *flags)
    assert (done.status, cause in done.err, Path("out.onnx").exists()) == (2, True, False)


def test_a_detector_that_finds_nothing_is_held_to_decibels(surgery):
    command = squares()
    for index, path in enumerate(Path("set/images").iterdir()):
        Image.new("RGB", (32, 32), (index, 0, 0)).save(path)
    done = surgery(*command, "--goal=no-gpu")
    assert "FP32 finds nothing" in done.out
    assert "meets the goal (min_snr 20)" in done.out
