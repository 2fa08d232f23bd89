import numpy as np
import onnx_ir as ir
import pytest

from surgery import SurgeryError
from surgery.data.folders import sample_files
from surgery.data.noise import noise as drawn
from surgery.data.samples import Input, read_samples
from tests.models import noise

IMAGE = Input("image", ir.DataType.FLOAT, ir.Shape([1, 3, 2]))
COUNT = Input("count", ir.DataType.INT32, ir.Shape([1]))


def read(path, *inputs):
    return list(read_samples(sample_files(path).files, inputs))


@pytest.mark.parametrize(("shape", "number"), [((1, 3, 2), 1), ((3, 2), 1), ((5, 3, 2), 5), ((4, 1, 3, 2), 4)])
def test_an_array_holds_one_sample_or_several(tmp_path, shape, number):
    np.save(tmp_path / "a.npy", noise(*shape).astype(np.float64))
    found = np.stack([feeds["image"] for feeds in read(tmp_path / "a.npy", IMAGE)])
    np.testing.assert_array_equal(found, noise(*shape).reshape(number, 1, 3, 2), strict=True)


def test_a_folder_is_read_in_order_without_its_other_files(tmp_path):
    (tmp_path / "b").mkdir()
    np.savez(tmp_path / "b" / "1.npz", anything=[3])
    np.save(tmp_path / "a.npy", [1, 2])
    for name in ("labels.txt", "._a.npy"):
        (tmp_path / name).write_text("no array")
    assert [feeds["count"].tolist() for feeds in read(tmp_path, COUNT)] == [[1], [2], [3]]


def test_several_inputs_go_by_name_and_a_single_value_serves_every_sample(tmp_path):
    np.savez(tmp_path / "a.npz", count=[7], image=noise(2, 3, 2), labels=[0, 1])
    assert [(feeds["image"].shape, feeds["count"][0]) for feeds in read(tmp_path, IMAGE, COUNT)] == [((1, 3, 2), 7)] * 2


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"images": noise(1, 3, 2), "count": [1]}, "no array for input 'image'.* Did you mean 'images'"),
        ({"image": noise(1, 2, 3), "count": [1]}, "holds a 1x2x3 array, but input 'image' is 1x3x2"),
        ({"image": noise(2, 3, 2), "count": [1, 2, 3]}, "2 of 'image', 3 of 'count'"),
        ({"image": noise(0, 3, 2), "count": [1]}, "at least one"),
        ({"image": noise(1, 3, 2), "count": [1.5]}, "cannot take"),
        ({"image": noise(1, 3, 2), "count": [2**40]}, "cannot take"),
        ({"image": np.array([{}]), "count": [1]}, "not a file of plain arrays"),
    ],
)
def test_samples_that_do_not_fit(tmp_path, arrays, reason):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(SurgeryError, match=reason):
        read(tmp_path, IMAGE, COUNT)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("absent", "does not exist"),
        ("empty", "holds no"),
        ("a.txt", "is not a supported sample file"),
        ("a.npz", "Cannot read"),
    ],
)
def test_paths_that_hold_no_samples(tmp_path, name, reason):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.txt").touch()
    (tmp_path / "a.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(SurgeryError, match=reason):
        read(tmp_path / name, IMAGE)


def test_noise_is_seeded_and_tries_two_batch_sizes():
    spec = Input("x", ir.DataType.FLOAT, ir.Shape(["N", 3]))
    first, second = ([feeds["x"].tolist() for feeds in drawn([spec])] for _ in range(2))
    assert first == second
    assert {len(batch) for batch in first} == {1, 2}
