import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from surgery import PassManager, SurgeryError, load_onnx_model, save_onnx_model
from surgery.storage.sidecar import Sidecar
from tests.models import f32, i64, noise, parse
from tests.storage.versions import version

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"


@pytest.fixture
def data(path):
    """The sidecar of a saved model."""
    save_onnx_model(version(1), path, True, "net.data")
    return path.with_name("net.data")


def point_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def numbers(model, name="a"):
    return model.graph.initializers[name].const_value.numpy()


def test_weights_are_read_only_when_needed(path, monkeypatch):
    text = "(float[1,64,1,1] x) => (float[1,128,1,1] y) { c = Conv(x, p_w)  y = Identity(c) }"
    save_onnx_model(parse(text, p_w=noise(128, 64, 1, 1)), path, True)
    reads, read = [], Sidecar.read
    monkeypatch.setattr(Sidecar, "read", lambda file, *span: reads.append(span) or read(file, *span))
    passes = ["simplify", {"rename-initializers": {"strip_prefix": "p_"}}, "place-layers"]
    result = PassManager(passes, verify=False).run(path)
    assert not reads
    np.testing.assert_array_equal(numbers(result.model, "w"), noise(128, 64, 1, 1))
    assert reads == [(0, 128 * 64 * 4)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (LFS, "Git LFS pointer"),
        (b"", "is empty"),
        (b"PK\x03\x04 archive", "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
        (b"input: net.onnx\n", "not an ONNX model"),
        (version(1).SerializeToString()[:3000], "truncated"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(path, content, reason):
    path.write_bytes(content)
    with pytest.raises(SurgeryError, match=reason):
        load_onnx_model(path)


def test_a_missing_model_gets_the_nearest_name(path, data):
    with pytest.raises(SurgeryError, match=r"does not exist. Did you mean 'net.onnx'"):
        load_onnx_model(path.with_name("nett.onnx"))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (os.unlink, "net.data is missing"),
        (lambda data: os.truncate(data, 4095), "net.data is truncated"),
        (lambda data: data.write_bytes(LFS), "Git LFS pointer"),
        (lambda data: os.link(data, data.with_name("twin")), "hard links"),
        (lambda data: data.symlink_to(data.rename(data.with_name("real"))), "symlink"),
    ],
)
def test_a_damaged_sidecar_is_noticed_at_once(path, data, damage, reason):
    damage(data)
    with pytest.raises(SurgeryError, match=reason):
        load_onnx_model(path)


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"location": "../net.data"}, "outside the model's folder"),
        ({"location": "/net.data"}, "absolute"),
        ({"location": "net.onnx"}, "the model itself"),
        ({"location": "net.data:stream"}, "NTFS stream"),
        ({"offset": "-4"}, "damaged"),
        ({"length": "4"}, "damaged"),
        ({"offset": "start"}, "not a valid ONNX model"),
    ],
)
def test_a_bad_reference_is_rejected(path, data, entries, reason):
    point_at(path, **entries)
    with pytest.raises(SurgeryError, match=reason):
        load_onnx_model(path)


def test_a_truncated_inline_tensor_is_rejected(path):
    model = version(1)
    model.graph.initializer[0].raw_data = bytes(8)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(SurgeryError, match="truncated"):
        load_onnx_model(path)


def test_a_sidecar_edited_after_loading_is_not_trusted(path, data):
    model = load_onnx_model(path)
    data.write_bytes(bytes(5000))
    with pytest.raises(SurgeryError, match="changed after the model was loaded"):
        numbers(model)


def test_a_hubs_cache_of_links_loads(path, data, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file, blob in ((path, "1f"), (data, "2e")):
        (tmp_path / "snapshot" / file.name).symlink_to(shutil.move(file, tmp_path / blob))
    np.testing.assert_array_equal(numbers(load_onnx_model(tmp_path / "snapshot" / "net.onnx")), 1)


def test_a_file_for_each_tensor_loads(path):
    many = {f"w{index}": np.full(512, index, np.float32) for index in range(40)}
    model = parse("(float[1] x) => (float[1] y) { y = Relu(x) }", **many)
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False)
    loaded = load_onnx_model(path)
    assert [numbers(loaded, name)[0] for name in many] == list(range(40))


def test_a_sparse_initializer_is_not_dropped(path):
    model = parse("(float[2,2] x) => (float[2,2] y) { y = Add(x, a) }")
    halves = numpy_helper.from_array(f32([5, 7]), "a"), numpy_helper.from_array(i64([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*halves, [2, 2]))
    save_onnx_model(model, path)
    assert numbers(load_onnx_model(path)).tolist() == [[0, 5], [7, 0]]
