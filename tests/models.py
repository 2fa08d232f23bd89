"""Tiny models from ONNX text, and the assertions that every pass is held to."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort
from onnx import numpy_helper

from surgery import PassManager

ALL_ON_THE_DLA = {"place-layers": {"dla": "*"}}  # every node that has a form there, whatever the estimate says


def noise(*shape, seed=0):
    return np.random.RandomState(seed + sum(shape)).standard_normal(shape).astype(np.float32)


def f32(value):
    return np.array(value, np.float32)


def i64(value):
    return np.array(value, np.int64)


def batchnorm(channels, seed=0):
    """Parameters s, b, m and v, far from the identity."""
    s, b, m, v = noise(4, channels, seed=seed)
    return {"s": s + np.copysign(f32(0.5), s), "b": b, "m": m, "v": v * v + f32(0.25)}


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def parse(text, /, *, opset=17, ir_version=8, **weights):
    """A model whose nodes are named after their first outputs. The domain `custom` is for plugins and functions."""
    custom = ', "custom": 1' if "custom." in text else ""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{custom}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in all_nodes(model.graph):
        node.name = node.output[0]
    return model


def conv_bn_relu():
    return parse(
        """(float[1,3,6,6] x) => (float[1,16,6,6] y) {
            c = Conv <pads=[1,1,1,1]> (x, w)
            n = BatchNormalization(c, s, b, m, v)
            y = Relu(n)
        }""",
        w=noise(16, 3, 3, 3),
        **batchnorm(16),
    )


def ops(model):
    return [node.op_type for node in model.graph.node]


def weights(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def feeds_for(model, batch=3):
    feeds = {}
    for index, value in enumerate(v for v in model.graph.input if v.name not in weights(model)):
        kind = value.type.tensor_type
        drawn = noise(*(dim.dim_value if dim.HasField("dim_value") else batch for dim in kind.shape.dim), seed=index)
        drawn = drawn > 0 if kind.elem_type == onnx.TensorProto.BOOL else drawn
        feeds[value.name] = np.asarray(drawn).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return feeds


def session(model):
    """Plain ONNX Runtime, which shares no code with the product's verification."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # further threads would spin on the other test workers' cores
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model, feeds):
    return session(model).run(None, feeds)


def interface(model):
    fed = [value for value in model.graph.input if value.name not in weights(model)]
    return [[(value.name, value.type) for value in side] for side in (fed, model.graph.output)]


def transform(model, *passes, verify=False, **settings):
    """The resulting model, and the last pass's report. Only these passes run."""
    result = PassManager(list(passes), verify=verify, for_tensorrt=False, **settings).run(model)
    return ir.to_proto(result.model), result.reports[-1]


def forced(model, *passes, **settings):
    """As `transform`, for a lowering that the estimate might reject."""
    result = PassManager([*passes, ALL_ON_THE_DLA], verify=False, for_tensorrt=False, **settings).run(model)
    return ir.to_proto(result.model), result.reports[-2]


def all_on_the_dla(passes):
    return [ALL_ON_THE_DLA if each == "place-layers" else each for each in passes]


def check_pass(step, model, expected, *, declines=None, feeds=None, **settings):
    """Asserts the ops, the checker, equal outputs, the same interface, and that a second run changes nothing."""
    result, report = transform(model, step, **settings)
    assert ops(result) == expected.split()
    if declines is not None:
        assert any(declines in sentence for sentence in report.declines.values()), report.declines
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    feeds = feeds or feeds_for(model)
    for want, got in zip(run(model, feeds), run(result, feeds), strict=True):
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * scale)
    again, report = transform(result, step, **settings)
    assert not report.changes
    assert again == result
    return result
