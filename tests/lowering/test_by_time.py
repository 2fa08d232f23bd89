"""The pooling chains and the layouts that are chosen by their estimated time."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.shape_inference import infer_shapes

from surgery.dla.targets.loading import load_target
from surgery.passes.base import Context
from surgery.passes.lowering import lower_for_dla
from surgery.report import PassReport
from tests.lowering.properties import assert_same_function
from tests.models import f32, i64, noise, ops, parse, run


def lowered_for(model, precision="fp16", target="orin-jp6"):
    result = ir.from_proto(infer_shapes(model))
    lower_for_dla(result, Context(load_target(target), PassReport(""), precision, on_dla=("*",)))
    assert_same_function(model, ir.to_proto(result))
    return result


def lowered_ops(model, *how):
    return " ".join(ops(ir.to_proto(lowered_for(model, *how))))


def pool(channels, size, op="GlobalAveragePool(x)", **constants):
    return parse(f"(float[1,{channels},{size},{size}] x) => (float[1,{channels},1,1] y) {{ y = {op} }}", **constants)


@pytest.mark.parametrize(
    ("channels", "size", "fp16", "int8"),
    [
        (96, 14, "AveragePool AveragePool", "Conv"),
        (960, 14, "AveragePool AveragePool", "AveragePool AveragePool"),
        (32, 112, "AveragePool AveragePool AveragePool", "AveragePool Conv"),
        (32, 7, "AveragePool", "AveragePool"),
    ],
)
def test_the_precision_and_the_size_decide_whether_an_average_ends_in_a_conv(channels, size, fp16, int8):
    assert [lowered_ops(pool(channels, size), precision) for precision in ("fp16", "int8")] == [fp16, int8]


def test_the_conv_of_an_average_takes_the_factor_for_its_padding():
    assert lowered_ops(pool(16, 67)) == "AveragePool Conv"


def test_the_conv_of_an_average_does_not_overflow_fp16():
    text = "(float16[1,8,12,12] x) => (float16[1,8,1,1] y) { y = GlobalAveragePool(x) }"
    model = ir.from_proto(parse(text))
    lower_for_dla(model, Context(load_target("orin-jp6"), PassReport(""), on_dla=("*",)))
    assert ops(ir.to_proto(model)) == ["Conv"]
    (mean,) = run(ir.to_proto(model), {"x": np.full((1, 8, 12, 12), 60000, np.float16)})
    np.testing.assert_allclose(mean, 60000, rtol=1e-3)


def test_an_average_of_an_explicitly_quantized_tensor_stays_a_pool():
    text = """(float[1,8,12,12] x) => (float[1,8,1,1] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = GlobalAveragePool(d)
    }"""
    found = lowered_ops(parse(text, s=f32(0.1), z=np.array(0, np.int8)), "int8", "spark")
    assert found.endswith("DequantizeLinear AveragePool AveragePool")


@pytest.mark.parametrize(("size", "layers"), [(27, 2), (64, 2), (125, 3)])
def test_a_maximum_pads_its_windows_to_save_layers(size, layers):
    assert lowered_ops(pool(16, size, "GlobalMaxPool(x)"), "fp16", "xavier").split() == ["MaxPool"] * layers


@pytest.mark.parametrize(("precision", "channels"), [("fp16", 16), ("int8", 16 * 64)])
def test_a_layout_fills_the_channels_that_the_precision_pads(precision, channels):
    model = parse("(float[1,16,64] x) => (float[1,16,64] y) { t = Tanh(x)  y = Mul(t, x) }")
    tanh = next(node for node in lowered_for(model, precision).graph if node.op_type == "Tanh")
    assert tanh.outputs[0].shape[1] == channels


def test_ops_of_rank_4_are_not_reshaped_to_fill_their_channels():
    text = """(float[1,96,128,3] x) => (float[1,8,96,128] y) {
        s = Sub(x, mean)  m = Mul(s, gain)  t = Transpose <perm=[0,3,1,2]> (m)
        c = Conv(t, w)  r = Tanh(c)  y = Mul(r, c)
    }"""
    assert lowered_ops(parse(text, mean=noise(3), gain=noise(3), w=noise(8, 3, 1, 1))) == "Transpose Conv Tanh Mul"


def test_a_stack_is_not_computed_in_tensors_of_one_channel():
    text = """(float[1,32,24,40] x) => (float[1,2,32,24,40] y) {
        a = Tanh(x)  b = Sigmoid(x)  c = Unsqueeze(a, one)  d = Unsqueeze(b, one)  y = Concat <axis=1> (c, d)
    }"""
    graph = lowered_for(parse(text, one=i64([1]))).graph
    assert [node.outputs[0].shape[1] for node in graph if node.op_type in ("Tanh", "Sigmoid")] == [32, 32]
