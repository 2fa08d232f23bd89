"""Conversions that cover what lies between the application and the engines: parts, formats, scales and frames."""

from pathlib import Path

import numpy as np
import onnx

from surgery import Pipeline
from surgery.pipeline.settings import default_passes
from tests.int8.nets import kernel
from tests.models import all_on_the_dla, f32, feeds_for, i64, noise, parse, run

ODD = 'a "b" \\n\n*/ ??/ é {{ 1 }} $(x) ```'  # a name that must stay text
LONG = "/".join(["model"] * 20)  # cuDLA keeps 80 bytes of it
STANDALONE = {"standalone": True, "script_only": True}


def renamed(model, **names):
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    return model


def plain(batch=2):
    body = "a = Conv <pads=[1,1,1,1]> (x, k) r = Relu(a) y = Conv(r, v)"
    return parse(
        f"(float[{batch},3,5,10] x) => (float[{batch},35,5,10] y) {{ {body} }}", k=kernel(8, 3, 3), v=kernel(35, 8)
    )


def two_loadables():
    """An Erf between two DLA parts, a tensor that passes it by, an output of rank 2, and an index."""
    body = """a = Conv <pads=[1,1,1,1]> (x, k) e = Erf(a) b = Conv <pads=[1,1,1,1]> (e, v) y = Add(a, b)
        m = ReduceMax <axes=[2,3], keepdims=0> (y) i = ArgMax <axis=1, keepdims=0> (m)"""
    outputs = "float[1,40,33,47] y, float[1,40] m, int64[1] i"
    return parse(f"(float[1,3,33,47] x) => ({outputs}) {{ {body} }}", k=kernel(40, 3, 3), v=kernel(40, 40, 3))


def cpu_first():
    body = "e = Erf(x) y = Conv <pads=[1,1,1,1]> (e, k)"
    return parse(f"(float[2,3,5,10] x) => (float[2,8,5,10] y) {{ {body} }}", k=kernel(8, 3, 3))


def streaming():
    """The state comes in as a vector, and leaves a Conv in another shape."""
    body = "f = Flatten(x) j = Concat <axis=1> (f, h) r = Reshape(j, s) c = Conv(r, k) t = Tanh(c) next_h = Flatten(t)"
    body += " m = MatMul(h, w) y = Add(m, next_h)"
    weights = {"s": i64([1, 6, 4, 4]), "k": kernel(2, 6), "w": noise(32, 32) / f32(6)}
    return parse(f"(float[1,4,4,4] x, float[1,32] h) => (float[1,32] y, float[1,32] next_h) {{ {body} }}", **weights)


CAMERA = {"camera": {"order": "bgr", "preset": "unit"}}
CASES = {
    "whole": (plain, {}),
    "gpu": (plain, {"target": "gpu"}),
    "split": (two_loadables, {"split": True}),
    "dla-io": (two_loadables, {"io": "dla", "target": "orin-jp5"}),
    "loadable": (lambda: renamed(plain(), x=ODD, y=LONG), {"build": STANDALONE | {"output_format": "dla_linear"}}),
    "gpu-parts": (two_loadables, {"split": True, "build": STANDALONE, "target": "orin-jp6.0"}),
    "gpu-parts-linear": (two_loadables, {"split": True, "build": STANDALONE, "target": "orin-jp7"}),
    "cpu-parts": (two_loadables, {"goal": "no-gpu"}),
    "engines-and-cpu": (two_loadables, {"goal": "no-gpu", "build": {"standalone": False, "script_only": True}}),
    "int8": (plain, {"build": STANDALONE | {"input_format": "int8:dla_hwc4", "output_format": "int8:chw32"}}),
    "int8-explicit": (plain, {"target": "orin-jp7"}),
    "camera": (plain, CAMERA),
    "camera-floats": (plain, {"camera": CAMERA["camera"] | {"float_frames": True}, "golden": True}),
    "camera-fp16": (plain, CAMERA | {"goal": "no-gpu", "target": "xavier"}),
    "camera-on-the-cpu": (cpu_first, CAMERA | {"goal": "no-gpu", "passes": [{"place-layers": {"gpu": "x*"}}]}),
    "camera-int8": (plain, CAMERA | {"goal": "no-gpu"}),
    "camera-int8-explicit": (plain, CAMERA | {"goal": "no-gpu", "target": "orin-jp7"}),
    "state": (streaming, {"split": True, "build": STANDALONE}),
}


def converted(case, folder="."):
    """Writes out/net.onnx. Returns two frames as a session takes them, and the original's outputs for each."""
    make, settings = CASES[case]
    model, in_int8 = make(), "int8" in case
    onnx.save(model, Path(folder, "net.onnx"))
    random = np.random.RandomState(0)
    frames = [{k: f32(random.randint(0, 256, x.shape) / 255) for k, x in feeds_for(model).items()} for _ in range(8)]
    if in_int8:
        np.save(Path(folder, "x.npy"), np.concatenate([each["x"] for each in frames]))
    keys = {"input": "net.onnx", "output": "out/net.onnx", "verify": False, **({"data": "x.npy"} if in_int8 else {})}
    passes = default_passes("int8" if in_int8 else "fp16", settings.get("target", "orin"))
    keys["passes"] = passes if case == "gpu" else all_on_the_dla(passes)
    Pipeline.from_dict(keys | settings, folder).run()
    names = [value.name for value in model.graph.output]
    expected = [dict(zip(names, run(model, feeds), strict=True)) for feeds in frames[:2]]
    if "camera" in case:
        dtype = np.float32 if case == "camera-floats" else np.uint8
        frames = [{"x": np.rint(255 * each["x"][:, ::-1].transpose(0, 2, 3, 1)).astype(dtype)} for each in frames]
    return frames[:2], expected


def decibels(want, got):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return 20 * np.log10(
        np.linalg.norm(want.astype(float)) / (np.linalg.norm(want.astype(float) - got) + 1e-30) + 1e-30
    )


def assert_same(wants, gots):
    assert list(gots) == list(wants)
    for name, want in wants.items():
        np.testing.assert_array_equal(gots[name], want, strict=True)
