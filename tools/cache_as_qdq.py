"""Turns a converted model and its calibration cache into a Q/DQ model that plain ONNX Runtime can run.

It reads the files as a board would, and shares no code with the product's simulation, so each checks the other.
"""

from __future__ import annotations

import shlex
import struct
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_FUSING = ("Conv", "ConvTranspose", "BatchNormalization", "Add", "Sub", "Mul", "Max", "Min")


def scales_of(model: Path) -> dict[str, float]:
    entries = (line.rsplit(": ", 1) for line in model.with_suffix(".calib.cache").read_text().splitlines()[1:])
    return {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in entries}


def precisions_of(model: Path) -> dict[str, str]:
    """Returns what the build script passes as --layerPrecisions."""
    lines = [line for line in model.with_suffix(".build.sh").read_text().splitlines() if "--layerPrecisions=" in line]
    flags = [shlex.split(line.removesuffix("\\"))[0].partition("=")[2] for line in lines]
    return {name: word for flag in flags for name, _, word in (each.rpartition(":") for each in flag.split(","))}


def as_qdq(path: Path) -> onnx.ModelProto:
    model, scales, precisions = onnx.load(path), scales_of(path), precisions_of(path)
    graph, nodes = model.graph, list(model.graph.node)
    constants, consumers = {tensor.name: tensor for tensor in graph.initializer}, defaultdict(list)
    for node in nodes:
        for name in node.input:
            consumers[name].append(node)

    def in_int8(node: onnx.NodeProto) -> bool:
        tensors = [name for name in (*node.input, *node.output) if name and name not in constants]
        is_float = node.name in precisions or node.op_type in ("Sigmoid", "Tanh")
        return not is_float and all(name in scales for name in tensors)

    def pair(source: str, result: str, scale: float) -> list[onnx.NodeProto]:
        grid = [f"{result}/scale", f"{result}/zero"]
        graph.initializer.append(numpy_helper.from_array(np.array(scale, np.float32), grid[0]))
        graph.initializer.append(numpy_helper.from_array(np.array(0, np.int8), grid[1]))
        return [
            helper.make_node("QuantizeLinear", [source, *grid], [f"{result}/whole"]),
            helper.make_node("DequantizeLinear", [f"{result}/whole", *grid], [result]),
        ]

    result, written = [], set[str]()
    for number, node in enumerate(nodes):
        result.append(copy := onnx.NodeProto.FromString(node.SerializeToString()))
        if not in_int8(node):
            continue
        for index, name in enumerate(node.input):
            if name in scales and name not in written:
                copy.input[index] = f"{name}/{number}.{index}"
                result[-1:-1] = pair(name, copy.input[index], scales[name])
        if node.op_type in ("Conv", "ConvTranspose"):
            weights = numpy_helper.to_array(constants[node.input[1]])
            scale = np.abs(weights).max((int(node.op_type == "Conv"), 2, 3), keepdims=True) / 127 + np.float32(1e-30)
            copy.input[1] = f"weights/{number}"
            graph.initializer.append(numpy_helper.from_array(np.rint(weights / scale) * scale, copy.input[1]))
        written.update(node.output)
        for index, name in enumerate(node.output):
            after = [each.op_type for each in consumers[name] if in_int8(each) or len(consumers[name]) > 1]
            fused = node.op_type in _FUSING and after in (["Relu"], ["Clip"], ["LeakyRelu"])
            if not fused or any(output.name == name for output in graph.output):
                copy.output[index] = f"{name}/unrounded"
                result += pair(copy.output[index], name, scales[name])
    graph.ClearField("node")
    graph.node.extend(result)
    return model
