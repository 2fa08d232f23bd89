"""Images, Polygraphy's JSON and Python loaders as samples."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image
from polygraphy.json import save_json

from surgery import PassManager, SurgeryError
from surgery.storage.dataset import Dataset
from surgery.storage.declaration import Data
from surgery.storage.samples import Input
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
        (takes(1, 3, 4, 4), {}, "nothing says what numbers"),
        (takes(1, 3, "H", "W"), {"preset": "unit"}, "leaves the images' size open"),
        (takes(1, 3, 4, 3), {"preset": "unit"}, "Give 'data' a layout"),
        (takes(1, 10), {"preset": "unit"}, "not an image"),
        (takes(1, 3, 4, 4), {"preset": "unit", "size": 8}, "makes images of 1x3x8x8"),
        (takes(1, 1, 4, 4), {"preset": "imagenet"}, "one number for each"),
        (takes(1, 3, 4, 4), {"preset": "unit", "resize": 2}, "too small to crop"),
        (takes(1, 3, 4, 4, dtype=ir.DataType.UINT8), {"preset": "unit"}, "Use the raw preset"),
        (takes(1, 3, 4, 4) * 2, {"preset": "unit"}, "Images fill one input"),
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
