"""The session's code for the board, against doubles of NVIDIA's libraries."""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest

from tests.inference.native import DOUBLES, build_board, call


def test_on_the_double(tmp_path):
    """Those tests have a process of their own, as the real TensorRT of other tests would take the double for CUDA."""
    pytest.importorskip("cuda.bindings")
    build_board(tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(DOUBLES)}
    tests = Path(__file__).with_name("on_the_double.py")
    done = call(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests, env=environment)
    assert re.search(r"^\d+ passed in", done.stdout, re.M)


def test_the_double_has_only_what_the_real_tensorrt_has(tensorrt):
    classes = re.findall(r"^class (\w+):(.*?)(?=^\S|\Z)", (DOUBLES / "tensorrt.py").read_text(), re.M | re.S)
    names = [
        (owner, name)
        for owner, body in classes
        for name in re.findall(r"^    (?:def )?([a-zA-Z]\w*)(?:\(| =)", body, re.M)
    ]
    assert len(names) > 15
    assert [
        each for each in names if inspect.getattr_static(getattr(tensorrt.trt, each[0]), each[1], None) is None
    ] == []
