"""Measures how well `check` agrees with a real build, from a verbose TensorRT 10 log whose model is not available.

Such a log lists every ONNX node with its shapes. This rebuilds the graph from those lines, with weights of zero, and
audits the log against it. A Transpose's order and a pool's window are not logged, so they follow from the shapes.

    python tools/log_agreement.py LOG...
"""

from __future__ import annotations

import argparse
import gzip
import itertools
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from surgery.commands.audit import audit_log
from surgery.deploy.audit.agreement import Audited

Tensor = tuple[str, tuple[int, ...], str]  # its name, shape and type
_SIDE = re.compile(r"\[TRT\] (.*) \[(\w+)\] (inputs|outputs): (.*)")
_TENSOR = re.compile(r"\[(.*?) -> \(([\d, ]*)\)\[(\w+)\]\]")
_KERNEL = re.compile(
    r"Using kernel: .*?strides: (.*?)prepadding: (.*?)postpadding: (.*?)dilations: (.*?\)).*?nbGroups: (\d+)"
)
_GEMM = re.compile(r"Using opA: (\d) opB: (\d)")
_INPUT = re.compile(r"Adding network input: (.*) with dtype")
_OUTPUT = re.compile(r"Marking .* as output: (.*)")


def _ints(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _attributes(op: str, logged: str, source: tuple[int, ...], result: tuple[int, ...]) -> dict[str, Any]:
    """Returns a node's attributes, from what the parser `logged` between its inputs and its outputs."""
    if found := _KERNEL.search(logged):
        strides, before, after, dilations, groups = map(_ints, found.groups())
        return {"strides": strides, "pads": before + after, "dilations": dilations, "group": groups[0]}
    if op == "Gemm" and (found := _GEMM.search(logged)):
        return {"transA": int(found[1]), "transB": int(found[2])}
    if op == "Transpose":
        permutations = itertools.permutations(range(len(source)))
        orders = [each for each in permutations if tuple(source[axis] for axis in each) == result]
        return {"perm": next((each for each in orders if list(each) != sorted(each)), orders[0])}
    if op in ("MaxPool", "AveragePool"):
        return {"kernel_shape": (3, 3), "pads": (1, 1, 1, 1), "strides": (round(source[-1] / result[-1]),) * 2}
    return {}


def rebuild(log: str) -> onnx.ModelProto:
    nodes, constants, logged = [], dict[str, Any](), ""
    known: dict[str, Tensor] = {}
    inputs: list[Tensor] = []
    fed = set(_INPUT.findall(log))
    for line in log.splitlines():
        if not (found := _SIDE.search(line)):
            logged += line
            continue
        name, op, side, listed = found.groups()
        tensors = [(tensor, _ints(shape), kind) for tensor, shape, kind in _TENSOR.findall(listed)]
        if side == "inputs":
            inputs, logged = tensors, ""
            continue
        if op == "Reshape":  # the log has no numbers, and one constant with a -1 in it may serve many shapes
            inputs[1] = (f"{name}.shape", inputs[1][1], inputs[1][2])
            constants[inputs[1][0]] = np.array(tensors[0][1])
        for tensor, shape, kind in inputs:
            if tensor not in known and tensor not in fed:
                constants.setdefault(tensor, np.zeros(shape, _type(kind)))
        known |= {each[0]: each for each in (*inputs, *tensors)}
        attributes = _attributes(op, logged, inputs[0][1], tensors[0][1])
        input_names, output_names = [each[0] for each in inputs], [each[0] for each in tensors]
        nodes.append(helper.make_node(op, input_names, output_names, name, **attributes))

    def declared(names: Any) -> list[onnx.ValueInfoProto]:
        types = {name: helper.np_dtype_to_tensor_dtype(_type(known[name][2])) for name in names}
        return [helper.make_tensor_value_info(name, types[name], known[name][1]) for name in names]

    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "logged", declared(sorted(fed)), declared(_OUTPUT.findall(log)), weights)
    graph.value_info.extend(declared([name for node in nodes for name in node.output]))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.shape_inference.infer_shapes(model, strict_mode=True)  # every shape must come out as it was logged
    return model


def _type(word: str) -> np.dtype[Any]:
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(word, word.lower()))


def agreement_of(log: Path) -> Audited:
    content = gzip.decompress(log.read_bytes()) if log.suffix == ".gz" else log.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(rebuild(content.decode()), f"{folder}/net.onnx")
        return audit_log(log, f"{folder}/net.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG")
    for log in parser.parse_args().logs:
        found = agreement_of(log)
        audit, agreement = found.audit, found.agreement
        assert agreement is not None
        print(f"{log.name}: {agreement.predicted_loadables} DLA subgraphs predicted, {audit.loadables} built")
        print(f"  {agreement.compared - len(agreement.misses)} of {agreement.compared} nodes agree")
        on_dla, missed = len(audit.dla_layers), sum(miss.actual == "dla" for miss in agreement.misses)
        print(f"  of the {on_dla} on the DLA, {on_dla - missed} were predicted there")
        for (op, device, why), times in Counter((m.op, m.actual, m.reason) for m in agreement.misses).most_common():
            print(f"  {times} {op} on the {device.upper()}: {why}")


if __name__ == "__main__":
    main()
