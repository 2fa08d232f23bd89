"""Checkpoint files that need no PyTorch to make. tests/weights/test_pytorch.py has those that it writes."""

import os
import pickle
import re
import zipfile
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import save_file

from surgery import SurgeryError
from surgery.storage.checkpoint import open_checkpoint
from surgery.storage.pickles import LEGACY_MAGIC
from tests.models import noise

TENSORS = {"a/b.weight": noise(3, 4), "half": noise(2).astype(np.float16), "steps": np.array(7), "none": noise(0, 2)}


def contents(path, key=None):
    with open_checkpoint(path, key) as checkpoint:
        assert all(checkpoint.shape(name) == checkpoint.read(name).shape for name in checkpoint.tensors)
        return {name: (str(checkpoint.read(name).dtype), checkpoint.read(name).tolist()) for name in checkpoint.tensors}


def write_npz(tensors, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **{name: np.array(array, order="F") for name, array in tensors.items()})


@pytest.mark.parametrize("write", [save_file, write_npz])
def test_the_content_tells_the_format(tmp_path, write):
    write(TENSORS, tmp_path / "weights.bin")
    assert contents(tmp_path / "weights.bin") == {name: (str(a.dtype), a.tolist()) for name, a in TENSORS.items()}
    assert list(contents(tmp_path / "weights.bin", "a/b")) == ["weight"]
    with pytest.raises(SurgeryError, match="has no key 'hlaf'"):
        contents(tmp_path / "weights.bin", "hlaf")


def test_bf16_safetensors(tmp_path):
    save_file({"w": np.array([1.5, -2], ir.DataType.BFLOAT16.numpy())}, tmp_path / "w")
    assert contents(tmp_path / "w") == {"w": ("bfloat16", [1.5, -2])}


@pytest.mark.parametrize("write", [save_file, write_npz])
def test_a_file_cut_anywhere_is_rejected(tmp_path, write):
    write(TENSORS, path := tmp_path / "w")
    whole = path.read_bytes()
    for size in range(0, len(whole), 13):
        path.write_bytes(whole[:size])
        with pytest.raises(SurgeryError, match=r"Give a \.safetensors"):
            contents(path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "w.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SurgeryError, match="git lfs pull"):
        contents(tmp_path / "w.pt")


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def as_zip(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content)


def as_legacy(path, content):
    path.write_bytes(b"".join(pickle.dumps(each, 2) for each in (LEGACY_MAGIC, 1001, {})) + content)


@pytest.mark.parametrize("write", [as_zip, as_legacy, Path.write_bytes])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    "call",
    [
        Call(os.mkdir, ("ran",)),
        Call(open, ("ran", "w")),
        Call(eval, ("open('ran', 'w')",)),
        Call(Path.touch, (Path("ran"),)),
    ],
)
def test_no_pickled_code_runs(folder, write, protocol, call):
    write(folder / "w.pt", pickle.dumps({"state_dict": {}, "extra": call}, protocol))
    with pytest.raises(SurgeryError, match=r"asks to run|Cannot read"):
        contents("w.pt")
    assert not Path("ran").exists()


def test_no_module_that_a_pickle_names_is_imported(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    Path("mine.py").write_text("open('ran', 'w')")
    as_zip("w.pt", b"\x80\x02cmine\nThing\n)\x81.")
    with pytest.raises(SurgeryError, match="holds no tensor"):
        contents("w.pt")
    assert not Path("ran").exists()


def test_an_npz_of_pickled_objects_is_rejected(folder):
    np.savez("w.npz", w=np.array([Call(os.mkdir, ("ran",))], object))
    with pytest.raises(SurgeryError, match="not a file of plain arrays"):
        contents("w.npz")
    assert not Path("ran").exists()


def test_a_dictionary_that_holds_itself_or_doubles_without_end_is_rejected(folder):
    looped, doubled = {}, []
    looped["again"] = looped
    for _ in range(60):
        doubled = [doubled, doubled]
    for content in (looped, doubled):
        as_zip("w.pt", pickle.dumps(content))
        with pytest.raises(SurgeryError, match="entries, or over 64 levels"):
            contents("w.pt")


@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_hyperparameters_are_accepted_under_any_protocol(tmp_path, protocol):
    plain = [range(1, 9, 2), slice(3), 1j, b"", b"a", bytearray(b"a"), {1}, frozenset([1]), Call(str, ("a",))]
    plain += [Call(int, ("1",)), Decimal("0.1"), Fraction(1, 3), re.compile("a"), deque([1]), Path("a")]
    as_zip(tmp_path / "w.pt", pickle.dumps({"hyper_parameters": plain}, protocol))
    with pytest.raises(SurgeryError, match="holds no tensor"):  # it was read to its end
        contents(tmp_path / "w.pt")
