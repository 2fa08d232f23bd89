"""The C++ export compiles against NVIDIA's real headers, and gives the double the very bytes that Python packs."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest

from surgery.deploy.converted import Converted
from tests.inference.cases import converted
from tests.inference.native import SYSTEM, WARNINGS, build_board, build_nvinfer, call, find_header, require
from tests.inference.recording import record, write_engine
from tests.models import parse

MODEL = "out/net.onnx"
TENSORRT, ONNX_RUNTIME = "NvInferRuntime.h", "onnxruntime_cxx_api.h"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """The doubles, and the real ONNX Runtime of the Python package."""
    folder = tmp_path_factory.mktemp("lib")
    require("openssl/evp.h")
    build_board(folder)
    if find_header(TENSORRT):
        build_nvinfer(folder)
    for real in Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"):
        for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
            (folder / name).symlink_to(real)
    return folder


def build(surgery, libraries, *flags):
    if shutil.which("cmake") is None:
        pytest.skip("CMake is not installed")
    assert surgery("export", MODEL, "--for", "cpp", "-o", "cpp", *flags).status == 0
    headers = {str(path.parent) for name in (TENSORRT, ONNX_RUNTIME, "cudla.h") if (path := find_header(name))}
    paths = f"-DCMAKE_INCLUDE_PATH={';'.join([*SYSTEM[1::2], *headers])}", f"-DCMAKE_LIBRARY_PATH={libraries}"
    call(
        "cmake",
        "-S",
        "cpp",
        "-B",
        "build",
        "-DCMAKE_BUILD_TYPE=None",
        f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}",
        *paths,
    )
    call("cmake", "--build", "build")


def example(libraries, feeds, outputs=(), folder="cpp/model", **variables):
    for index, array in enumerate(feeds.values()):
        array.tofile(f"in{index}")
    files = [*(f"in{index}" for index in range(len(feeds))), *(f"out{index}" for index in range(len(outputs)))]
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries), "DOUBLE_REPORTS": "1"} | variables
    done = subprocess.run(["build/example", folder, *files], capture_output=True, text=True, env=environment)
    assert "live=0" in done.stderr, done.stderr
    return done


@pytest.mark.parametrize(
    ("case", "headers"),
    [
        ("int8", []),
        ("camera-int8", []),
        ("cpu-parts", [ONNX_RUNTIME]),
        ("camera-on-the-cpu", [ONNX_RUNTIME]),
        ("camera-fp16", [TENSORRT]),
        ("camera", [TENSORRT]),
        ("dla-io", [TENSORRT]),
        ("gpu-parts", [TENSORRT]),
    ],
)
def test_it_packs_and_unpacks_as_python_does(surgery, libraries, case, headers):
    require(*headers)
    frames, _ = converted(case)
    wanted = record(MODEL, frames)
    build(surgery, libraries, "--dla-core", "1")
    for feeds, outputs in zip(frames, wanted, strict=True):
        done = example(libraries, feeds, outputs)
        assert (done.returncode, "core 1=" in done.stderr, "core 0=" in done.stderr) == (0, True, False), done.stderr
        assert [Path(f"out{at}").read_bytes() for at in range(len(outputs))] == [x.tobytes() for x in outputs.values()]


@pytest.mark.parametrize(("case", "headers"), [("loadable", []), ("whole", [TENSORRT])])
def test_names_stay_text_and_failures_are_named(surgery, libraries, case, headers):
    require(*headers)
    frames, _ = converted(case)
    (outputs,) = record(MODEL, frames[:1])
    build(surgery, libraries)
    assert next(iter(outputs)) in example(libraries, frames[0], outputs).stdout
    assert Path("out0").read_bytes() == next(iter(outputs.values())).tobytes()

    def failure(feeds=frames[0], **options):
        done = example(libraries, feeds, **options)
        assert done.returncode == 2
        return done.stderr

    assert "failed" in failure(frames[1])
    assert "no DLA core 0: this machine has 0" in failure(DOUBLE_CORES="0")
    record(MODEL, frames[:1], lambda tensor: replace(tensor, format="dla_hwc4", row_alignment=64))
    assert "does not have" in failure(folder="out")
    (stage,) = Converted.open(MODEL).deployment.stages
    write_engine(engine := Path("out", stage.engine), engine.read_bytes(), "another")
    assert "built from another conversion" in failure(folder="out")
    engine.write_bytes(b"cut off")
    assert "is damaged" in failure(folder="out")


def test_a_dynamic_engine_is_refused(convert, surgery):
    convert(parse("(float[N] x) => (float[N] y) { y = Relu(x) }"), target="gpu")
    done = surgery("export", MODEL, "--for", "cpp", "-o", "cpp")
    assert (done.status, "Convert with --shape" in done.err, Path("cpp").exists()) == (2, True, False)
