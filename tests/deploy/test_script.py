"""The board's script, run by a real shell. A double stands in for the board's trtexec."""

import os
import shutil
from pathlib import Path

import pytest

from tests.models import noise, parse

PINS = [{"convert-dtype": {"to": "fp16", "keep_fp32": ["b"]}}, {"place-layers": {"gpu": ["c"], "dla": ["y"]}}]


def chain(batch="1"):
    shape = f"float[{batch},4,8,8]"
    body = "a = Conv(x, w) b = Tanh(a) c = Conv(b, w) y = Relu(c)"
    return parse(f"({shape} x) => ({shape} y) {{ {body} }}", w=noise(4, 4, 1, 1))


def test_builds_beside_the_model_wherever_that_was_copied(convert, board):
    convert()
    shutil.move("out", "else where")
    done = board("else where/net.build.sh", "--sparsity=enable")
    assert done.returncode == 0, done.stderr
    assert Path("else where/net.engine").read_text() == "new"
    assert Path("else where/net.build.log").read_text() == "last words\n"
    assert (done.flags[0], done.flags[-1]) == ("--onnx=./net.onnx", "--sparsity=enable")


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("orin-jp6", "--useDLACore=0 --allowGPUFallback --fp16 --skipInference"),
        ("xavier", "--useDLACore=0 --allowGPUFallback --fp16 --buildOnly"),
        ("orin-jp7", "--useDLACore=0 --allowGPUFallback --stronglyTyped --skipInference"),
        ("spark", "--useDLACore=0 --stronglyTyped --skipInference"),
        ("gpu", "--stronglyTyped --skipInference"),
    ],
)
def test_each_target_gets_only_flags_that_its_trtexec_has(convert, board, target, flags):
    convert(target=target)
    assert board("out/net.build.sh").flags[4:] == [*flags.split(), "--verbose"]


def test_constraints_reach_trtexec(convert, board):
    convert(chain(), passes=PINS)
    pins = {"--precisionConstraints=obey", "--layerPrecisions=b:fp32", "--layerDeviceTypes=b:GPU,c:GPU"}
    assert pins <= set(board("out/net.build.sh").flags)


def test_a_constraint_that_an_old_trtexec_cannot_take_is_reported(convert, board):
    assert "cannot keep c on the GPU" in convert(chain(), passes=PINS, target="orin-jp5")
    assert not any("layerDeviceTypes" in flag for flag in board("out/net.build.sh").flags)


@pytest.mark.parametrize("failure", [{"STATUS": "1"}, {"ENGINE": ""}])
def test_a_failed_build_keeps_the_earlier_engine(convert, board, failure):
    convert()
    board("out/net.build.sh", ENGINE="old")
    names = sorted(os.listdir("out"))
    done = board("out/net.build.sh", **failure)
    assert done.returncode == 2
    assert "last words" in done.stderr
    assert (Path("out/net.engine").read_text(), sorted(os.listdir("out"))) == ("old", names)


@pytest.mark.parametrize("name", ["net.onnx", "w.bin"])
def test_rejects_a_file_that_is_stale_or_missing(convert, board, name):
    convert(save={"external_data": True, "external_data_name": "w.bin"}, passes=[])
    with open(f"out/{name}", "ab") as file:
        file.write(b"\0")
    assert f"{name} is not the file" in board("out/net.build.sh").stderr
    os.remove(f"out/{name}")
    done = board("out/net.build.sh")
    assert (done.returncode, done.flags) == (2, None)
    assert f"{name} is missing" in done.stderr


def test_says_how_to_find_trtexec(convert, board):
    convert()
    done = board("out/net.build.sh", TRTEXEC="absent/trtexec")
    assert done.returncode == 2
    assert "set TRTEXEC" in done.stderr


def test_a_dynamic_model_needs_shapes(convert, board):
    assert "needs trtexec's --shapes" in convert(chain("N"))
    assert board("out/net.build.sh").returncode == 2
    assert board("out/net.build.sh", "--shapes=x:2x4x8x8").returncode == 0


def test_names_stay_text(convert, board, folder):
    model, name = chain(), '-$(touch hit) `touch hit` "; {x} \\n'
    model.graph.node[2].name = f"n{name}"
    convert(model, output=f"out/{name}'.onnx", passes=[{"place-layers": {"gpu": ["n*"], "dla": ["y"]}}])
    done = board(f"out/{name}'.build.sh")
    assert done.returncode == 0, done.stderr
    assert {f"--onnx=./{name}'.onnx", f"--layerDeviceTypes=n{name}:GPU"} <= set(done.flags)
    assert not list(folder.rglob("hit"))


@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        ("orin-jp6", ["100300", "100700"], {"8602": "8.6", "101602": "10.16", "100001": "10.0"}),
        ("orin-jp6.0", ["8602", "8612"], {"8502": "8.5", "100300": "10.3"}),
        ("xavier", ["8502"], {"8412": "8.4", "8602": "8.6"}),
        ("orin-jp7", ["110401"], {"110300": "11.3"}),
        ("gpu", ["100001", "110100"], {"8601": "8.6"}),
    ],
)
def test_stops_on_another_tensorrt(convert, board, target, right, wrong):
    convert(target=target)
    for code, version in wrong.items():
        done = board("out/net.build.sh", CODE=code)
        assert (done.returncode, done.flags) == (2, None)
        assert f"This is TensorRT {version}, and the model was converted for {target}" in done.stderr
    assert [(done.returncode, done.stderr) for code in right if (done := board("out/net.build.sh", CODE=code))] == [
        (0, "")
    ] * len(right)
    assert board("out/net.build.sh", CODE=next(iter(wrong)), ANY_TENSORRT="1").returncode == 0


def test_a_trtexec_from_before_the_version_code_is_too_old_and_a_silent_one_is_let_be(convert, board):
    convert()
    assert "is not checked" in board("out/net.build.sh").stderr
    Path("board/trtexec").write_text("#!/bin/sh\necho '&&&& RUNNING TensorRT.trtexec # trtexec --help'\n")
    assert "This is TensorRT before 8" in board("out/net.build.sh").stderr


def test_keeps_the_layers_and_on_request_the_timings(convert, board):
    convert(build={"script_only": True, "dla_core": 1})
    assert board("out/net.build.sh", MEASURE="1").returncode == 0
    assert Path("board/arguments.run").read_text().split() == [
        "--loadEngine=./net.engine", "--exportTimes=./net.times.json", "--useDLACore=1",
    ]  # fmt: skip
    assert {"net.layers.json", "net.times.json"} <= set(os.listdir("out"))
    done = board("out/net.build.sh", "--exportLayerInfo=mine.json", "--profilingVerbosity=none")
    keys = [flag.partition("=")[0] for flag in done.flags]
    assert len(keys) == len(set(keys))
    assert not {"net.layers.json", "net.times.json"} & set(os.listdir("out"))  # those were of another engine


def test_an_engine_that_cannot_be_timed_is_kept(convert, board):
    convert()
    done = board("out/net.build.sh", MEASURE="1", RUN_STATUS="1")
    assert (done.returncode, Path("out/net.engine").read_text()) == (0, "new")
    assert "could not run it" in done.stderr
