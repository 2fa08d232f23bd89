"""A calibration cache that TensorRT wrote for the exported model."""

import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import PassManager, SurgeryError
from tests.int8.nets import as_built, manifest, net, samples, snr
from tests.models import batchnorm
from tools.cache_as_qdq import precisions_of, scales_of

pytestmark = pytest.mark.usefixtures("folder")
OUT = Path("out.onnx")
SCALES = {"x": 0.0625, "a": 0.25, "n": 0.125, "r": 0.09375, "c": 0.078125, "y": 0.046875}
CONVERT = "convert", "in.onnx", "-o", "out.onnx", "--precision=int8", "--calibration-cache=trt.cache"


def exported():
    parameters = batchnorm(8)
    parameters["var"] = parameters.pop("v")
    return net(
        "a = Conv(x, u) n = BatchNormalization(a, s, b, m, var) r = Relu(n) c = Conv(r, v) y = Conv(c, w)", **parameters
    )


def write_cache(scales=SCALES, ending="\n", start=""):
    onnx.save(exported(), "in.onnx")
    lines = [f"{name}: {struct.unpack('>I', struct.pack('>f', scale))[0]:x}" for name, scale in scales.items()]
    extra = "(Unnamed Layer* 3) [Constant]_output: 3c010204", "(Unnamed Layer* 4) [Shuffle]_output: 0"
    Path("trt.cache").write_bytes((start + ending.join(["TRT-8502-EntropyCalibration2", *lines, *extra, ""])).encode())


@pytest.mark.parametrize(("ending", "start"), [("\n", ""), (" \r\n", "\ufeff")])
def test_the_scales_follow_their_tensors_through_the_passes(surgery, ending, start):
    write_cache(ending=ending, start=start)
    assert surgery(*CONVERT).status == 0
    assert scales_of(OUT) == {name: scale for name, scale in SCALES.items() if name != "a"}
    assert Path("out.calib.cache").read_text().startswith("TRT-100300-")
    assert manifest()["pipeline"]["passes"][0] == {"load-calibration-cache": {"cache": "trt.cache"}}
    assert snr(exported(), as_built()) > 25


@pytest.mark.parametrize("lacking", [{}, {"y": 0}], ids=["left out", "zero"])
def test_a_tensor_that_it_lacks_is_named_and_then_measured_or_kept_in_fp16(surgery, lacking):
    write_cache({name: scale for name, scale in SCALES.items() if name != "y"} | lacking)
    assert "The cache lacks 1 tensor: y. Their layers stay in FP16" in surgery(*CONVERT).out
    assert precisions_of(OUT) == {"y": "fp16"}
    np.save("data.npy", samples(16))
    assert "calibrate measures them" in surgery(*CONVERT, "--data=data.npy").out
    assert (precisions_of(OUT), scales_of(OUT)["r"]) == ({}, SCALES["r"])


def test_a_strongly_typed_target_gets_them_as_qdq_and_init_shows_the_pass(surgery):
    write_cache()
    Path("p.yaml").write_text(surgery("init", *CONVERT[1:], "--target=orin-jp7", "--task=none").out)
    assert surgery("run", "p.yaml").status == 0
    graph = onnx.load(OUT).graph
    held = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    found = {float(held[node.input[1]]) for node in graph.node if node.op_type == "QuantizeLinear"}
    assert found == {SCALES[name] for name in "xrcy"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"TRT-8502-EntropyCalibration2\nx: 3c010204\nother: 3c010204\nmore: 3c010204\n", "this model lacks 2"),
        (b"TRT-8502-EntropyCalibration2\nx: 3c010204\nr: 3c01", "cut short on line 3"),
        (b"ftrt\x00\xff\xfe", "is not UTF-8"),
        (b'{"x": 0.1}', "header"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_cache_is_refused(surgery, content, cause):
    write_cache()
    Path("trt.cache").unlink() if content is None else Path("trt.cache").write_bytes(content)
    done = surgery(*CONVERT)
    assert (done.status, cause in done.err, OUT.exists()) == (2, True, False)


def test_the_users_cache_is_never_written_over(surgery, files):
    write_cache()
    Path("trt.cache").rename("out.calib.cache")
    before = files()
    assert (surgery(*CONVERT[:-1], "--calibration-cache=out.calib.cache").status, files()) == (2, before)


def test_it_must_come_before_the_rewrites():
    with pytest.raises(SurgeryError, match="Move it before simplify"):
        PassManager(["simplify", {"load-calibration-cache": {"cache": "trt.cache"}}])
