"""Recognising a board, and working on one whose libraries are missing or crash."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from surgery import SurgeryError
from surgery.deploy.audit.files import record_of
from surgery.deploy.audit.verdict import judge
from surgery.deploy.board.identity import Board
from surgery.deploy.engine import find_tensorrt
from surgery.deploy.plan import check_release
from surgery.dla.targets.loading import load_target, target_for
from tests.audit.logs import PREFER_ERROR, stamped

NO_COMPILER = "libnvdla_compiler.so: cannot open shared object file: No such file or directory"


@pytest.mark.parametrize(
    ("l4t", "words"),
    [((35, 4), "JetPack 5 "), ((36, 3), "JetPack 6.0 "), ((38, 2), "JetPack 7 "), (None, "no JetPack")],
)
def test_jetpack_follows_from_l4t(l4t, words):
    assert words in Board("8.5.2", l4t, "").describe()


@pytest.mark.parametrize(
    ("version", "device", "target"),
    [
        ("8.5.2", "Jetson-AGX", "xavier"),
        ("8.5.2", "NVIDIA Jetson Xavier NX Developer Kit", "xavier"),
        ("8.5.2", "Jetson-AGX-Orin", "orin-jp5"),
        ("8.5.2", "", "orin-jp5"),
        ("11.5.1", "NVIDIA Jetson AGX Orin Developer Kit", "orin-jp7"),
        ("11.5.1", "", "orin-jp7"),
        ("11.5.0", "", "spark"),
        ("11.4.1", "", "orin-jp7"),
    ],
)
def test_the_target_follows_from_the_release_and_the_device(version, device, target):
    assert target_for(version, device).name == target
    check_release(load_target(target), version, "The board", device)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (stamped(f"[E] Error[6]: {NO_COMPILER}"), "nvidia-l4t-dla-compiler"),
        (f"trtexec: error while loading shared libraries: {NO_COMPILER}", "nvidia-l4t-dla-compiler"),
        (stamped("[E] [TRT] Calibration table does not match calibrator algorithm type."), "another TensorRT release"),
        (stamped("[E] [TRT] 1: x\n[E] Unknown option: --buildDLAStandalone"), "patch in NVIDIA's cuDLA-samples"),
    ],
)
def test_an_error_is_explained_and_a_harmless_one_is_left_out(log, words):
    assert words in judge(record_of(log.encode(), "log")).errors[-1].meaning
    both = stamped(f"[E] {PREFER_ERROR}") + "\n" + log
    assert judge(record_of(both.encode(), "log")).errors == judge(record_of(log.encode(), "log")).errors


def test_a_tensorrt_that_cannot_find_the_dla_compiler_names_its_package(tensorrt, monkeypatch):
    def fail(_):
        raise ImportError(NO_COMPILER)

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(SurgeryError, match="nvidia-l4t-dla-compiler"):
        find_tensorrt()


def test_an_onnxruntime_that_aborts_stops_only_the_commands_that_need_it(folder, tensorrt):
    Path("onnxruntime.py").write_text("import os, sys; print('Assertion failed', file=sys.stderr); os.abort()")
    Path("build.log").write_text(stamped("[I] [TRT] ---------- Layers Running on DLA ----------"))
    commands = ["check net.onnx", "audit build.log --model net.onnx", "build net.onnx -o e --device gpu"]
    program = f"""
import platform, resource
from surgery.cli import main
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
platform.machine = lambda: "aarch64"
for command in {[*commands, "convert net.onnx -o out.onnx"]}:
    try:
        main(command.split())
    except SystemExit as stop:
        print("status", stop.code)
"""
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert [line[-1] for line in done.stdout.splitlines() if line.startswith("status")] == list("0002"), done.stderr
    assert "crashes as it is imported on this board (Assertion failed). Turn every CPU core on" in done.stderr
