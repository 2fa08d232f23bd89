"""With no GPU to fall back to, the ops that Orin's DLA does not support get rank 4 too."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery.graph.constants import live_io
from tests.lowering.properties import GENERATORS, SEEDS, Net, assert_same_function, lowered
from tests.models import f32, noise, ops, parse


def other_ranks(done):
    """Returns the computed tensors between the adapters that are not rank 4. A Gather's indices cannot be."""
    adapters = {place.name for place in done.placement.on("io")}
    inner = [node for node in done.model.graph if node.name not in adapters]
    values = {value for node in inner for value in live_io(node) if not value.is_initializer()}
    indices = {node.inputs[1] for node in inner if node.op_type == "Gather"}
    return [value for value in values - indices if value.shape is None or len(value.shape) != 4]


def attention(net, x, shape):
    other = net.Transpose(net.Relu(x), perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
    return net.MatMul(net.Softmax(net.MatMul(x, other), axis=-1), x)


def layer_norm(net, x, shape):
    net.opset, axis = max(net.opset, 17), net.randrange(1, len(shape))
    return net.LayerNormalization(x, net.noise(*shape[axis:]), net.noise(*shape[axis:]), axis=axis)


def gather(net, x, shape):
    axis = net.randrange(1, len(shape))
    index = net.ArgMax(net.bare_input(1, 3, shape[axis]), axis=-1, keepdims=0)
    return net.Gather(x, index, axis=axis)


def arg_max(net, x, shape):
    picks = net.node(net.choice(["ArgMax", "ArgMin"]), x, axis=net.randrange(1, len(shape)), keepdims=net.randint(0, 1))
    return net.Sqrt(net.Cast(picks, to=1))


def top_k(net, x, shape):
    values, index = net.node("TopK", x, [2], outputs=2, axis=(axis := net.randrange(1, len(shape))))
    return net.Add(values, net.GatherElements(net.Erf(x), index, axis=axis))


def expand(net, x, shape):
    return net.Div(net.Expand(net.reduce("ReduceMax", x, [len(shape) - 1]), shape), net.Exp(x))


def reduction(net, x, shape):
    op = net.choice(["ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceProd", "ReduceSumSquare", "ReduceMean"])
    return net.Erf(
        net.reduce(op, x, net.sample(range(1, len(shape)), net.randint(1, len(shape) - 1)), net.randint(0, 1))
    )


def along_an_axis(net, x, shape):
    return net.node(net.choice(["LpNormalization", "LogSoftmax", "Hardmax"]), x, axis=net.randrange(1, len(shape)))


def choice(net, x, shape):
    return net.Where(net.Or(net.IsNaN(x), net.Less(x, net.noise(shape[-1]))), 0.0, x)


def quantizers(net, x, shape):
    axis = net.randrange(1, len(shape))
    scale, zero = np.abs(net.noise(shape[axis])) / 9 + 0.01, np.zeros(shape[axis], np.int8)
    axis -= net.choice([0, len(shape)])
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero, axis=axis), scale, zero, axis=axis)


def instance_norm(net, x, shape):
    x = x if len(shape) > 2 else net.Reshape(net.Concat(x, net.Abs(x), axis=1), [1, shape[1], 2])
    return net.InstanceNormalization(x, net.noise(shape[1]), net.noise(shape[1]))


FAMILIES = [attention, layer_norm, gather, arg_max, top_k, expand, reduction, along_an_axis, choice, quantizers]


@pytest.mark.parametrize("family", [*FAMILIES, instance_norm], ids=lambda family: family.__name__)
def test_ops_that_orin_does_not_support_get_rank_4(family, parsed):
    for seed in range(SEEDS):
        net = Net(seed)
        shape = [1, *net.sizes(1 + seed % 4, 2, 6)]
        model = net.model(net.Tanh(family(net, net.Tanh(net.bare_input(*shape)), shape)))
        done = lowered(model, "spark")
        assert_same_function(model, result := ir.to_proto(done.model))
        assert not other_ranks(done), (seed, done.reports[-1].declines)
        assert done.placement.on("unknown")
        assert not done.placement.on("dla")
        if family is not quantizers:  # TensorRT takes some axes only
            parsed(result)


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_the_models_that_orin_runs_stay_equal(generator):
    net = Net(77)
    net.batch = 1
    model = net.model(generator(net))
    assert_same_function(model, ir.to_proto(lowered(model, "spark").model))


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ("n = InstanceNormalization(a, s, s)", ["InstanceNormalization"]),
        (
            "q = QuantizeLinear <axis=-2> (a, s, z) n = DequantizeLinear <axis=-2> (q, s, z)",
            ["QuantizeLinear", "DequantizeLinear"],
        ),
    ],
)
def test_on_orin_too_these_need_no_reshape_between_convolutions(middle, expected):
    text = f"(float[1,3,9] x) => (float[1,3,9] y) {{ a = Conv(x, w) {middle} y = Conv(n, w) }}"
    model = parse(text, w=noise(3, 3, 1), s=f32([0.1, 0.2, 0.05]), z=np.zeros(3, np.int8))
    result = ir.to_proto(lowered(model, "orin-jp7").model)
    assert_same_function(model, result)
    assert ops(result) == ["Reshape", "Conv", *expected, "Conv", "Reshape"]
