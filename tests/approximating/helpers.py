"""Helpers that approximate a model, and run the result as the DLA would: with every layer's result rounded to FP16."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from surgery import PassManager
from tests.models import interface, run

EVERYTHING = {"place-layers": {"dla": "*"}}  # or the cost model would leave a tiny model's nodes to the GPU


def approximated(model, samples=None, folder=None, *, target="orin-jp6", verify=False, **options):
    """Returns the lowered result, and the report of the approximate pass."""
    data = None
    if samples is not None:
        (data := folder / "samples").mkdir(exist_ok=True)
        for index, feeds in enumerate(samples):
            np.savez(data / f"{index}.npz", **feeds)
    passes = ["simplify", {"approximate": options}, "lower-for-dla", EVERYTHING]
    done = PassManager(passes, target=target, data=data, verify=verify).run(model)
    return done, done.reports[1]


def whole_on_the_dla(model, done):
    assert not done.placement.on("gpu"), (done.placement.on("gpu"), [each.declines for each in done.reports])
    assert done.placement.segments == 1
    result = ir.to_proto(done.model)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    return result


def halved(array):
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(np.float16).astype(np.float32)


def run_in_fp16(model, feeds):
    """Rounds each layer's result to FP16. ONNX Runtime's own FP16 keeps FP32 between layers, hiding overflows."""
    rounded = onnx.shape_inference.infer_shapes(model)
    graph, nodes = rounded.graph, []
    floats = {v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(halved(numpy_helper.to_array(tensor)), tensor.name))
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in floats:
                node.output[index] = f"{name}:wide"
                nodes.append(helper.make_node("Cast", [f"{name}:wide"], [f"{name}:half"], to=TensorProto.FLOAT16))
                nodes.append(helper.make_node("Cast", [f"{name}:half"], [name], to=TensorProto.FLOAT))
    graph = helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer)
    return run(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), feeds)


def error(want, got, floor):
    """Returns the largest difference, relative to max(|want|, floor)."""
    assert np.isfinite(got).all()
    return float((np.abs(got - want) / np.maximum(np.abs(want), floor)).max())
