"""Compiles C++ against the real headers that the compiler finds, and builds the doubles of NVIDIA's libraries."""

import functools
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

DOUBLES = Path(__file__).parent / "doubles"
WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"
NAMES = "cuda.so.1", "cudla.so.1"  # by which Python loads them


def _wheels():
    spec = importlib.util.find_spec("nvidia")
    return [
        each for root in (spec.submodule_search_locations if spec else ()) for each in Path(root).glob("cu*/include")
    ]


SYSTEM = [word for folder in _wheels() for word in ("-isystem", str(folder))]


@functools.cache
def find_header(name):
    """Returns the header's path. CPLUS_INCLUDE_PATH adds folders to those that the compiler searches."""
    if shutil.which("g++") is None:
        pytest.skip("g++ is not installed")
    command = ["g++", *SYSTEM, "-M", "-MG", "-xc++", "-"]
    done = subprocess.run(command, input=f"#include <{name}>", text=True, capture_output=True)
    return next((Path(word) for word in done.stdout.split() if word.endswith(f"/{name}")), None)


def require(*headers):
    if missing := [name for name in headers if find_header(name) is None]:
        pytest.skip(f"the compiler does not find {missing[0]}")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def compile_with(*arguments):
    call("g++", "-std=c++17", *SYSTEM, *arguments)


def build_board(folder):
    """One library is the double of all of CUDA and cuDLA, so that they share their streams."""
    require("cuda_runtime_api.h", "cudla.h")
    compile_with("-shared", "-fPIC", DOUBLES / "board.cpp", "-Wl,-soname,libcudart.so", "-o", folder / "libcudart.so")
    for name in (*NAMES, "cudla.so"):
        (folder / f"lib{name}").symlink_to("libcudart.so")


def build_nvinfer(folder):
    """TensorRT's classes call an inner class whose methods differ by release. Those that go unused abort."""
    header = re.sub(r"//.*|/\*(?s:.*?)\*/", "", find_header("NvInferImpl.h").read_text())
    lines = ["namespace nvinfer1::apiv {"]
    for name in ("VRuntime", "VCudaEngine", "VExecutionContext"):
        body = re.search(rf"^class {name} : .*?^}};", header, re.M | re.S)[0]
        methods = re.findall(r"virtual\s([^;{]*?)=\s*0;", body)
        lines += [
            f"struct Unused{name} : {name} {{",
            *(f"{each} override {{ std::abort(); }}" for each in methods),
            "};",
        ]
    (folder / "unused.hpp").write_text("\n".join([*lines, "}"]))
    compile_with("-shared", "-fPIC", "-w", "-I", folder, DOUBLES / "nvinfer.cpp", "-o", folder / "libnvinfer.so")
    (folder / "libnvinfer_plugin.so").symlink_to("libnvinfer.so")
