import os
import shutil
import stat

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from surgery import SurgeryError, load_onnx_model, save_onnx_model
from surgery.graph import wire
from tests.models import feeds_for, noise, parse, run, transform, weights
from tests.storage.versions import version, version_at

both_forms = pytest.mark.parametrize("form", [lambda model: model, ir.from_proto], ids=["proto", "ir"])


def stored(path):
    return onnx.load(path, load_external_data=False)


@both_forms
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [8, 4096])
def test_payloads_round_trip_byte_for_byte(path, layout, form, dtype, size):
    payload = np.random.RandomState(0).bytes(size - 4) + b"\r\n\x00\x1a"
    model = parse("(float[1] x) => (float[1] y) { y = Relu(x) }", ir_version=7, w=np.frombuffer(payload, dtype))
    save_onnx_model(form(model), path, **layout)
    assert onnx.load(path).graph.initializer[0].raw_data == payload
    assert load_onnx_model(path).graph.initializers["w"].const_value.tobytes() == payload
    assert stored(path).ir_version == 7
    assert bool(stored(path).graph.initializer[0].external_data) == (bool(layout) and size == 4096)


def test_an_inline_file_is_what_protobuf_would_write(path):
    model = version(1)
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.graph.initializer.append(helper.make_tensor("typed", onnx.TensorProto.FLOAT, [2], [1, 2]))
    model.graph.initializer.append(helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"cat"]))
    save_onnx_model(model, path)
    assert path.read_bytes() == model.SerializeToString()


@both_forms
def test_the_callers_model_is_unchanged(path, layout, form):
    model = form(version(1))
    as_proto = ir.to_proto if isinstance(model, ir.Model) else lambda proto: proto
    before = as_proto(model).SerializeToString()
    save_onnx_model(model, path, **layout)
    assert as_proto(model).SerializeToString() == before


@both_forms
def test_tensors_in_attributes_and_subgraphs_go_external(path, form):
    model = parse(
        """(float[4096] x, bool flag) => (float[4096] y) {
            k = Constant <value = float[1] {0}> ()
            y = If(flag) <then_branch = t () => (float[4096] r) { r = Mul(inner, k) },
                          else_branch = e () => (float[4096] n) { n = Add(x, k) }>
        }"""
    )
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(noise(4096)))
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(noise(4096, seed=1), "inner"))
    save_onnx_model(form(model), path, True)
    assert path.stat().st_size < 1024
    feeds = feeds_for(model) | {"flag": np.array(True)}
    np.testing.assert_array_equal(run(onnx.load(path), feeds), run(model, feeds))


def test_by_default_only_a_model_past_the_limit_gets_a_sidecar(path, files, monkeypatch):
    save_onnx_model(version(1), path)
    assert list(files()) == ["net.onnx"]
    monkeypatch.setattr(wire, "PROTOBUF_LIMIT", 2000)
    with pytest.raises(SurgeryError, match="Save it with external data"):
        save_onnx_model(version(2), path, use_external_data=False)
    assert version_at(path) == 1
    save_onnx_model(version(2), path)
    assert (len(files()), version_at(path)) == (2, 2)


def test_repeated_saves_leave_what_one_would(path, layout, files):
    save_onnx_model(version(1), path, **layout)
    once = files()
    for number in (2, 2, 3, 1):
        save_onnx_model(version(number), path, **layout)
        assert version_at(path) == number
    assert files() == once


def test_a_relative_path_in_the_working_directory_or_in_new_folders(tmp_path, layout, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("net.onnx", "net.onnx", "new/folder/net.onnx"):
        save_onnx_model(version(1), name, **layout)
        assert version_at(tmp_path / name) == 1


@pytest.mark.parametrize("load", [load_onnx_model, ir.load])
def test_saving_over_the_model_being_read(path, layout, load, tmp_path):
    save_onnx_model(version(1), path, **layout)
    model = load(path)
    first = model.graph.initializers["a"]
    first.const_value, first.shape = ir.tensor(noise(2, 512)), ir.Shape([2, 512])  # moves b's offset
    for target in (path, path, tmp_path / "later" / "net.onnx"):
        save_onnx_model(model, target, **layout)
        np.testing.assert_array_equal(weights(onnx.load(target))["a"], noise(2, 512))
        np.testing.assert_array_equal(weights(onnx.load(target))["b"], 1)


def test_an_inline_save_clears_its_old_sidecar(path, files):
    save_onnx_model(version(1), path, True)
    save_onnx_model(version(2), path, False)
    assert list(files()) == ["net.onnx"]


def test_no_file_of_anothers_is_deleted(path, tmp_path, files):
    save_onnx_model(version(1), path, True)
    shutil.copy(path, tmp_path / "backup.onnx")
    for name in ("net.onnx.data", "net.onnx.0123456789abcdef.data", "net.onnx.tmp", ".surgery-notes.tmp"):
        (tmp_path / name).write_text("mine")
    others = {name: content for name, content in files().items() if name != "net.onnx"}
    save_onnx_model(version(2), path, True)
    assert others.items() <= files().items()
    assert version_at(tmp_path / "backup.onnx") == 1


def test_a_private_model_stays_private(path):
    save_onnx_model(version(1), path)
    path.chmod(0o600)
    save_onnx_model(version(2), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("../net.data", "outside the model's folder"),
        ("sub/../../net.data", "outside the model's folder"),
        ("..\\net.data", "outside the model's folder"),
        ("{root}/out/net.data", "absolute"),
        ("C:\\net.data", "absolute"),
        ("away/net.data", "through a linked folder"),
        ("net.onnx", "the model itself"),
        ("./NET.onnx", "the model itself"),
        ("net.onnx.", "the model itself"),
        ("here/net.onnx", "the model itself"),
        ("twin", "the model itself"),
        ("net.onnx/data", "the model itself"),
        ("link", "a symlink"),
        ("dangling", "a symlink"),
        ("folder", "not a regular file"),
        ("pipe", "not a regular file"),
        ("shared", "2 hard links"),
        ("net.onnx:data", "NTFS stream"),
        ("", "not a file name"),
        ("other.data", "holds the weights of other.onnx"),
    ],
)
def test_an_unsafe_sidecar_is_rejected_before_anything_is_touched(tmp_path, files, name, reason):
    out = tmp_path / "out"
    save_onnx_model(version(1), out / "net.onnx")
    save_onnx_model(version(3), out / "other.onnx", True, "other.data")
    (tmp_path / "precious").write_text("mine")
    for link, target in (("away", ".."), ("here", "."), ("link", "../precious"), ("dangling", "../absent")):
        (out / link).symlink_to(target)
    os.link(out / "net.onnx", out / "twin")
    os.link(tmp_path / "precious", out / "shared")
    os.mkfifo(out / "pipe")
    (out / "folder").mkdir()
    before = files(), out.stat().st_mtime_ns
    with pytest.raises(SurgeryError, match=reason):
        save_onnx_model(version(2), out / "net.onnx", True, name.format(root=tmp_path))
    assert (files(), out.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("name", "reason"), [(".", "a folder"), ("new/", "a folder"), ("net.onnx/net.onnx", "not a folder")]
)
def test_a_path_that_cannot_be_a_file_is_rejected(path, name, reason):
    path.touch()
    with pytest.raises(SurgeryError, match=reason):
        save_onnx_model(version(1), f"{path.parent}/{name}")


def test_unloaded_external_tensors_are_rejected(path, layout, files):
    save_onnx_model(version(1), path, True)
    before = files()
    with pytest.raises(SurgeryError, match="was not loaded"):
        save_onnx_model(stored(path), path, **layout)
    assert files() == before


def test_a_loaded_tensor_that_still_says_external_keeps_its_numbers(path, layout):
    model = version(1)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "gone.data")
    save_onnx_model(model, path, **layout)
    assert version_at(path) == 1
    assert layout or stored(path) == version(1)
    path.write_bytes(model.SerializeToString())
    for source in (model, load_onnx_model(path)):
        np.testing.assert_array_equal(weights(transform(source, "simplify", verify=True)[0])["b"], 1)


@pytest.mark.parametrize("load", [load_onnx_model, ir.load])
def test_a_short_read_is_an_error(path, tmp_path, layout, load):
    save_onnx_model(version(1), path, True, "source.data")
    model = load(path)
    os.truncate(tmp_path / "source.data", 3000)
    with pytest.raises(SurgeryError, match="truncated"):
        save_onnx_model(model, tmp_path / "out" / "net.onnx", **layout)
    assert not (tmp_path / "out").exists()


def test_a_tensor_with_too_few_bytes_is_an_error(path, layout, files):
    model = version(1)
    model.graph.initializer[1].raw_data = bytes(100)
    with pytest.raises(SurgeryError, match="'b' holds 100 bytes"):
        save_onnx_model(model, path, **layout)
    assert not files()
