"""Images, Polygraphy's JSON and Python loaders as samples."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image
from polygraphy.json import save_json

from surgery import PassManager, SurgeryError
from surgery.data.dataset import Dataset
from surgery.data.declaration import Data
from surgery.data.samples import Input
from tests.models import noise

RED = (255, 51, 0)


def takes(*shape, dtype=ir.DataType.FLOAT):
    return [Input("x", dtype, ir.Shape(shape))]


def read(path, inputs, **keys):
    return [feeds["x"] for feeds in Dataset(Data(path=str(path), **keys)).read(inputs)]


@pytest.fixture
def red(folder):
    Image.new("RGB", (8, 4), RED).save("red.png")
    return "red.png"


@pytest.mark.parametrize(
    ("keys", "pixel"),
    [
        ({"preset": "unit"}, [1, 0.2, 0]),
        ({"preset": "raw"}, RED),
        ({"preset": "raw", "channels": "bgr"}, RED[::-1]),
        ({"mean": 0.5, "std": 0.5}, [1, -0.6, -1]),
        ({"range": 255, "mean": [104, 117, 123], "channels": "bgr"}, [-104, -66, 132]),
        ({"preset": "imagenet"}, [0.515 / 0.229, -0.256 / 0.224, -0.406 / 0.225]),
        ({"preset": "imagenet", "channels": "bgr"}, [-0.406 / 0.225, -0.256 / 0.224, 0.515 / 0.229]),
    ],
)
def test_pixels_are_scaled_as_declared(red, keys, pixel):
    (first,), (last,) = (read(red, takes(*shape), **keys) for shape in ((1, 3, 4, 4), (1, 4, 4, 3)))
    assert first.dtype == np.float32
    np.testing.assert_allclose([first[0, :, 2, 2], last[0, 2, 2]], [pixel, pixel], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({"fit": "stretch"}, [[10, 30, 50, 70]] * 4),
        ({"fit": "crop"}, [[20, 30, 40, 50]] * 4),
        ({"resize": 8}, [[30, 30, 40, 40]] * 4),
        ({"fit": "letterbox"}, [[114] * 4, [10, 30, 50, 70], [10, 30, 50, 70], [114] * 4]),
        ({"fit": "letterbox", "fill": 0}, [[0] * 4, [10, 30, 50, 70], [10, 30, 50, 70], [0] * 4]),
    ],
)
def test_an_image_is_fitted_as_declared(folder, keys, rows):
    Image.fromarray(np.tile(np.arange(0, 80, 10, np.uint8), (4, 1))).save("ramp.png")
    (found,) = read("ramp.png", takes(1, 1, 4, 4), preset="raw", interpolation="nearest", **keys)
    assert found[0, 0].tolist() == rows


def test_a_photograph_is_turned_upright(folder):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.array([[0, 0], [0, 255]], np.uint8)).save("turned.png", exif=exif)
    assert read("turned.png", takes(1, 1, 2, 2), preset="unit")[0].ravel().tolist() == [1, 0, 0, 0]


def test_a_limit_spreads_over_the_folder_and_the_last_batch_is_filled(folder):
    for shade in range(10):
        Path(f"photos/class{shade // 5}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(f"photos/class{shade // 5}/{shade}.PNG")
    Path("photos/labels.json").write_text("{}")
    batches = read("photos", takes(2, 1, 2, 2, dtype=ir.DataType.UINT8), limit=5)
    assert [batch[:, 0, 0, 0].tolist() for batch in batches] == [[0, 2], [4, 6], [8, 0]]


@pytest.mark.parametrize(
    ("inputs", "keys", "reason"),
    [
        (takes(1, 3, 4, 4), {}, "no preprocessing is declared"),
        (takes(1, 3, "H", "W"), {"preset": "unit"}, "the image size is unknown"),
        (takes(1, 3, 4, 3), {"preset": "unit"}, "Give 'data' a layout"),
        (takes(1, 10), {"preset": "unit"}, "not an image"),
        (takes(1, 3, 4, 4), {"preset": "unit", "size": 8}, "produces 1x3x8x8"),
        (takes(1, 1, 4, 4), {"preset": "imagenet"}, "one number for each"),
        (takes(1, 3, 4, 4), {"preset": "unit", "resize": 2}, "too small to crop"),
        (takes(1, 3, 4, 4, dtype=ir.DataType.UINT8), {"preset": "unit"}, "Use the raw preset"),
        (takes(1, 3, 4, 4) * 2, {"preset": "unit"}, "Images feed one input"),
    ],
)
def test_images_that_do_not_fit_the_model(red, inputs, keys, reason):
    with pytest.raises(SurgeryError, match=reason):
        read(red, inputs, **keys)


@pytest.mark.parametrize("flags", [(), ("--precision=int8",), ("--precision=int8", "--no-verify"), ("--no-verify",)])
def test_a_torn_image_is_blamed_and_not_the_model(surgery, red, flags):
    Path("torn.png").write_bytes(Path(red).read_bytes()[:50])
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--data=.", "--preprocess=unit", *flags)
    assert done.status == 2
    assert done.err.startswith("Error: Cannot read the image")


def test_images_that_cannot_be_read(folder):
    Path("torn.jpg").write_bytes(b"\xff\xd8\xff cut short")
    Image.fromarray(np.full((2, 2), 4000, np.uint16)).save("deep.png")
    for name, reason in (("torn.jpg", "Cannot read the image"), ("deep.png", "more than 8 bits")):
        with pytest.raises(SurgeryError, match=reason):
            read(name, takes(1, 1, 2, 2), preset="unit")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, "add 'range: 255'"),
        ({"std": 0}, "above 0"),
        ({"mean": [0.5, 0.5]}, "one number or three"),
        ({"resize": "letterbox"}, "Write 'fit: letterbox'"),
        ({"resize": 256, "fit": "stretch"}, "before a crop"),
        ({"preset": "imagnet"}, "imagenet"),
    ],
)
def test_declarations_that_cannot_be_meant(red, keys, reason):
    with pytest.raises(SurgeryError, match=reason):
        PassManager(data={"path": red, **keys})


def test_preprocessing_is_never_ignored(folder):
    np.save("x.npy", noise(2, 3))
    with pytest.raises(SurgeryError, match="would do nothing"):
        read("x.npy", takes(1, 3), preset="imagenet")


def test_test_images_are_preprocessed_like_the_data(red):
    (feeds,) = Dataset(red, like=Data(path="other", preset="raw", channels="bgr")).read(takes(1, 3, 4, 4))
    assert tuple(feeds["x"][0, :, 0, 0]) == RED[::-1]


def test_polygraphys_json(folder):
    save_json([{"x": noise(1, 3, seed=seed)} for seed in range(3)], "inputs.json")
    np.testing.assert_array_equal(read("inputs.json", takes(1, 3)), [noise(1, 3, seed=seed) for seed in range(3)])
    for text in (Path("inputs.json").read_text()[:-40], '{"x": 1}'):
        Path("bad.json").write_text(text)
        with pytest.raises(SurgeryError, match="--save-inputs"):
            read("bad.json", takes(1, 3))


def test_a_loader_is_called_once_and_may_reuse_its_buffer(folder):
    Path("loader.py").write_text(
        "import numpy as np\n"
        "def load_data():\n"
        "    buffer = np.zeros((1, 3))\n"
        "    for _ in range(3):\n"
        "        buffer[:] = np.random.default_rng().random(3)\n"
        "        yield {'x': buffer, 'names': ['cat']}\n"
    )
    dataset = Dataset("loader.py")
    first, second = ([tuple(feeds["x"][0]) for feeds in dataset.read(takes(1, 3))] for _ in range(2))
    dataset.close()
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [("return []", "gives no samples"), ("yield 1 / 0", "ZeroDivisionError"), ("yield 'a.jpg'", "it gave a str")],
)
def test_a_loader_that_fails(surgery, body, reason):
    Path("loader.py").write_text(f"def batches():\n    {body}\n")
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--data", "loader.py:batches")
    assert done.status == 2
    assert reason in " ".join(done.err.split())


@pytest.mark.parametrize("kind", ["npy", "npz", "json", "loader"])
def test_samples_are_not_held_together(folder, kind):
    every = np.zeros((256, 3, 128, 128), np.float32)
    np.save("x.npy", every)
    np.savez_compressed("x.npz", x=every)
    if kind == "json":
        save_json([{"x": each} for each in every], "x.json")
    dataset = Dataset((each.copy() for each in every) if kind == "loader" else f"x.{kind}")
    tracemalloc.start()
    number = sum(1 for _ in dataset.read(takes("N", 3, 128, 128), singly=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    dataset.close()
    assert number == 256
    assert peak < every.nbytes / 4


def test_linked_folders_and_other_suffixes_are_read_once_each(folder):
    Path("photos").mkdir()
    Path("day").mkdir()
    for shade, (name, kind) in enumerate([("day/a.jfif", "JPEG"), ("day/b.pnm", "PPM"), ("photos/c.JPE", "JPEG")]):
        Image.new("L", (2, 2), shade).save(name, kind)
    for link, target in (("photos/one", "day"), ("photos/two", "day"), ("day/back", "photos")):
        Path(link).symlink_to(folder / target)
    assert sorted(x.max() for x in read("photos", takes(1, 1, 2, 2), preset="raw")) == [0, 1, 2]
    Path("photos/unmounted").symlink_to(folder / "nowhere")
    with pytest.raises(SurgeryError, match="unmounted in the data folder is broken"):
        Dataset("photos")


def test_files_of_another_kind_are_named(folder):
    Path("mixed").mkdir()
    np.save("mixed/a.npy", noise(1, 3))
    Path("mixed/labels.txt").touch()
    assert Dataset("mixed").notice is None
    for name in ("b.png", "c.png", "d.heic"):
        Path("mixed", name).touch()
    assert "Files of another kind are skipped: 2 .png, 1 .heic" in Dataset("mixed").notice


def test_arrays_that_were_appended_to_one_file_are_rejected(folder):
    with open("x.npy", "wb") as file:
        np.save(file, noise(1, 3))
        np.save(file, noise(1, 3))
    with pytest.raises(SurgeryError, match="data follows its first array"):
        read("x.npy", takes(1, 3))


def deep_png():
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(7)), b"IEND"]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff():
    tags = {256: 1, 257: 1, 258: 16, 262: 2, 273: 8, 277: 3, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, number) for tag, number in tags.items())
    return b"II*\0" + struct.pack("<I6xH", 14, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.png", deep_png()),
        ("a.tif", deep_tiff()),
        ("a.ppm", b"P6 1 1 65535 " + bytes(6)),
        ("plain.ppm", b"P3 1 1 4095 1 2 3"),
    ],
    ids=["png", "tiff", "ppm", "plain ppm"],
)
def test_a_colour_image_of_16_bits_is_rejected(folder, name, content):
    Path(name).write_bytes(content)
    with pytest.raises(SurgeryError, match="more than 8 bits"):
        read(name, takes(1, 3, 2, 2), preset="unit")


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.png"])
def test_an_image_of_several_frames_is_rejected(folder, name):
    first, second = (Image.new("RGB", (2, 2), colour) for colour in (RED, "blue"))
    first.save(name)
    assert len(read(name, takes(1, 3, 2, 2), preset="unit")) == 1
    first.save(name, save_all=True, append_images=[second])
    with pytest.raises(SurgeryError, match="several frames"):
        read(name, takes(1, 3, 2, 2), preset="unit")


@pytest.mark.parametrize(("side", "row"), [(3, [90, 0, 255]), (4, [56, 175, 35, 159])])
def test_the_yolo_preset_reads_two_by_two_pixels_as_opencv_does(folder, side, row):
    Image.fromarray(np.tile(np.uint8([0, 90, 0, 200, 0, 40, 0, 255, 0]), (9, 1))).save("stripes.png")
    (found,) = read("stripes.png", takes(1, 1, side, side), preset="yolo", range=255, layout="nchw")
    assert found[0, 0].tolist() == [row] * side
