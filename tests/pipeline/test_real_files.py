"""Models, paths and samples as people have them give what tidy ones give."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.models import conv_bn_relu, noise, weights


def converted(surgery, model, *flags):
    done = surgery("convert", model, "-o", "out/net.onnx", *flags)
    assert (done.status, "Verified" in done.out) == (0, True), done.err
    return Path("out/net.onnx").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_with_accents_spaces_and_a_tilde(surgery, folder, monkeypatch, encoding):
    tidy, home = converted(surgery, "net.onnx"), folder / "José Ñ"
    (home / "modèles d'été").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    os.rename("net.onnx", home / "modèles d'été/réseau 1.onnx")
    np.save(home / "é 1.npy", noise(1, 3, 6, 6))
    (home / "à moi.py").write_text("def nothing(model): pass")
    passes = "[~/à moi.py:nothing, simplify, fold_batchnorm, lower_for_dla, convert_dtype, place_layers]"
    text = (
        f"input: ~/modèles d'été/réseau 1.onnx\r\noutput: ~/résultat 1/网络.onnx\r\ndata: ~/é 1.npy\r\npasses: {passes}"
    )
    (home / "p 1.yaml").write_bytes(text.encode(encoding))
    assert surgery("run", "~/p 1.yaml").status == 0
    assert onnx.load(home / "résultat 1/网络.onnx").graph.initializer == onnx.load_from_string(tidy).graph.initializer


def test_a_windows_path_gets_its_fix(surgery):
    assert "with / between its folders" in surgery("check", "models\\net.onnx").err


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 7), (3, 8), (4, 9), (5, 10), (6, 11), (7, 12), (10, 21)])
def test_old_and_new_exporters(surgery, ir_version, opset):
    model = conv_bn_relu()
    model.ir_version, model.opset_import[0].version = ir_version, opset
    if ir_version == 3:
        model.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer)
    onnx.save(model, "old.onnx")
    found, tidy = (weights(onnx.load_from_string(converted(surgery, name))) for name in ("old.onnx", "net.onnx"))
    np.testing.assert_equal(found, tidy)


def test_a_sparse_weight(surgery):
    model = conv_bn_relu()
    dense = weights(model)["w"].ravel()
    halves = numpy_helper.from_array(dense, "w"), numpy_helper.from_array(np.arange(dense.size), "places")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*halves, model.graph.initializer.pop(0).dims))
    onnx.save(model, "sparse.onnx")
    found, tidy = (weights(onnx.load_from_string(converted(surgery, name))) for name in ("sparse.onnx", "net.onnx"))
    np.testing.assert_equal(found, tidy)


def test_a_file_for_each_tensor_in_a_hubs_cache(surgery):
    for name in ("blobs", "snapshots/abc/onnx"):
        Path(name).mkdir(parents=True)
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(conv_bn_relu(), "snapshots/abc/onnx/model.onnx", **options)
    for index, path in enumerate(list(Path("snapshots/abc/onnx").iterdir())):
        path.rename(f"blobs/{index}")
        path.symlink_to(f"../../../blobs/{index}")
    assert converted(surgery, "snapshots/abc/onnx/model.onnx") == converted(surgery, "net.onnx")


def test_a_name_that_is_not_utf_8_is_rejected(surgery):
    Path("net.onnx").write_bytes(conv_bn_relu().SerializeToString().replace(b"Relu", b"R\xe9lu"))
    assert "b'R\\xe9lu' is not UTF-8. Export it again" in surgery("check", "net.onnx").err


def test_untidy_samples(surgery):
    for name in ("samples/__MACOSX", "samples/.ipynb_checkpoints"):
        Path(name).mkdir(parents=True)
    for name in (".DS_Store", "Thumbs.db", "._a.npy", "__MACOSX/._a.npy", ".ipynb_checkpoints/a.npy", "notes.txt"):
        Path("samples", name).write_bytes(b"\0\0\0\1Bud1")
    whole = np.round(noise(3, 6, 6) * 3)
    kinds = {"a.npy": whole.astype(np.float64), "b.NPY": whole.astype(np.int8), "c.npy": whole.astype(">f4")[None]}
    for name, array in kinds.items():
        with open(f"samples/{name}", "wb") as file:
            np.save(file, array)
    np.save("tidy.npy", np.stack([whole] * 3))
    said = [surgery("convert", "net.onnx", "-o", "o.onnx", "--data", each).out for each in ("samples", "tidy.npy")]
    untidy, tidy = ([line for line in each.splitlines() if line.startswith("Verified")] for each in said)
    assert untidy == tidy != []
