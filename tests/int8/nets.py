"""Small networks with the structures that INT8 treats apart, and ways to quantize and judge them."""

import json
from pathlib import Path

import numpy as np
import onnx

from surgery import Pipeline
from surgery.pipeline.settings import default_passes
from tests.models import f32, noise, parse, session
from tools.cache_as_qdq import as_qdq

SHAPE = (1, 4, 8, 8)


def kernel(outputs, inputs, size=1, seed=0):
    return noise(outputs, inputs, size, size, seed=seed) / f32(np.sqrt(inputs) * size)


def net(body, out="1,8,8,8", **weights):
    """From x to y. The kernels u (4 to 8 channels), v and w (8 to 8) are there for any body that names them."""
    usual = {"u": kernel(8, 4), "v": kernel(8, 8, seed=1), "w": kernel(8, 8, seed=2)}
    named = {name: array for name, array in usual.items() if f", {name})" in body or f", {name}," in body}
    return parse(f"(float{list(SHAPE)} x) => (float[{out}] y) {{ {body} }}", **named | weights)


def classifier():
    return net(
        """a = Conv <pads=[1,1,1,1]> (x, k, bias)  r = Relu(a)
        b = Conv(r, v, bias)  s = Add(b, r)  t = Relu(s)
        p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (t)
        c = Conv(p, w)  j = Concat <axis=1> (c, p)
        g = GlobalAveragePool(j)  f = Flatten(g)  y = Gemm <transB=1> (f, head, shift)""",
        "1,10",
        k=kernel(8, 4, 3), bias=noise(8) / 4, head=noise(10, 16), shift=noise(10),
    )  # fmt: skip


def samples(number=64, seed=0):
    return noise(number, *SHAPE[1:], seed=seed) + noise(number, SHAPE[1], 1, 1, seed=seed)


def quantize(model, data=None, *, target="orin-jp6", settings=None, **calibrate):
    """Runs the default INT8 pipeline in the working directory, into out.onnx."""
    onnx.save(model, "in.onnx")
    np.save("data.npy", samples() if data is None else data)
    given = {"input": "in.onnx", "output": "out.onnx", "data": "data.npy", "target": target}
    return Pipeline.from_dict(given | {"passes": default_passes("int8", target, **calibrate)} | (settings or {})).run()


def as_built(path="out.onnx"):
    """What the written files compute, by code that is not the product's."""
    return as_qdq(Path(path)) if Path(path).with_suffix(".calib.cache").exists() else onnx.load(path)


def quantizing_in_fp32(model):
    """On FP16, the QuantizeLinear of ONNX Runtime 1.23 truncates."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for place, node in reversed(list(enumerate(copy.graph.node))):
        for index, name in enumerate(node.input[:2] if node.op_type == "QuantizeLinear" else ()):
            node.input[index] = f"{node.output[0]}/{index}"
            copy.graph.node.insert(place, onnx.helper.make_node("Cast", [name], [node.input[index]], to=1))
    return copy


def answers(model, data):
    opened = session(quantizing_in_fp32(model))
    return np.concatenate([opened.run(None, {"x": each[np.newaxis]})[0] for each in data]).astype(float)


def snr(original, other, data=None):
    want, got = (answers(model, samples(32, seed=7) if data is None else data) for model in (original, other))
    return 10 * np.log10((want**2).sum() / (((want - got) ** 2).sum() + 1e-30))


def manifest():
    return json.loads(Path("out.manifest.json").read_text())
