"""Each limit is tested from both sides: the last case that runs, and the first that does not."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery.dla.support import cbuf_banks, unsupported_reason
from surgery.dla.targets import TARGET_NAMES
from surgery.dla.targets.loading import load_target
from surgery.errors import SurgeryError
from tests.models import batchnorm, f32, i64, parse


def ones(*shape):
    return np.ones(shape, np.float32)


def case(body, shape="1,4,8,8", *, kind="float", opset=19, **weights):
    """Returns a model whose node `y` is the one under test."""
    text = f"({kind}[{shape}] x) => () {{ {body if 'y = ' in body else 'y = ' + body} }}"
    return parse(text, opset=opset, ir_version=9, **weights)


def judge(model, target="orin-jp6"):
    loaded = ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))
    return unsupported_reason(loaded.graph.node("y"), load_target(target).dla, loaded.opset_imports)


def resize(scales, attributes='mode="nearest"'):
    return case(f"Resize <{attributes}> (x, , s)", s=f32(scales))


def sliced(step):
    return case("Slice(x, a, b, c, d)", a=i64([0]), b=i64([4]), c=i64([3]), d=i64([step]))


RUNS = {
    "relu": case("Relu(x)"),
    "fp16": case("Sigmoid(x)", kind="float16"),
    "largest batch": case("Relu(x)", "4096,1,1,1"),
    "largest dimension": case("Relu(x)", "1,8192,1,1"),
    "largest kernel": case("Conv(x, w)", "1,1,32,32", w=ones(1, 1, 32, 32)),
    "largest stride": case("Conv <strides=[8,8]> (x, w)", w=ones(1, 4, 1, 1)),
    "largest padding": case("Conv <pads=[2,2,2,2]> (x, w)", w=ones(1, 4, 3, 3)),
    "same padding": case('Conv <auto_pad="SAME_UPPER"> (x, w)', w=ones(1, 4, 3, 3)),
    "wide and flat": case("Conv(x, w)", "1,5120,1,1", w=ones(1, 5120, 1, 1)),
    "deconvolution": case("ConvTranspose <strides=[2,2]> (x, w)", w=ones(4, 4, 2, 2)),
    "long deconvolution": case("ConvTranspose (x, w)", w=ones(4, 4, 1, 64)),
    "largest window": case("AveragePool <kernel_shape=[8,8]> (x)"),
    "exclusive average": case("AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)"),
    "global maximum": case("GlobalMaxPool(x)"),
    "relu6": case("Clip(x, a, b)", a=f32(0), b=f32(6)),
    "scale": case("BatchNormalization(x, s, b, m, v)", **batchnorm(4)),
    "per channel": case("Mul(x, k)", k=ones(4, 1, 1)),
    "scalar": case("Add(x, k)", k=f32(2)),
    "channel concat": case("Concat <axis=-3> (x, x)"),
    "nearest": resize([1, 1, 32, 32]),
    "linear": resize([1, 1, 4, 4], 'mode="linear"'),
    "slice": sliced(1),
    "softmax": case("Softmax <axis=1> (x)", "1,1024,2,1"),
    "lone softmax axis": case("Softmax <axis=1> (x)", "1,8192,1,1"),
    "transpose": case("Transpose <perm=[0,2,3,1]> (x)"),
    "dense layer": case("MatMul(x, k)", "2,2048,8192", k=ones(8192, 1)),
    "slope": case("PRelu(x, k)", k=ones(4, 1, 1)),
    "lrn": case("LRN <size=9> (x)"),
}

UNSUPPORTED = [
    ("not static", case("Relu(x)", "N,4,8,8")),
    ("rank 3", case("Relu(x)", "1,4,8")),
    ("INT32", case("Abs(x)", kind="int32")),
    ("BFLOAT16", case("Relu(x)", kind="bfloat16")),
    ("empty", case("Relu(x)", "1,0,8,8")),
    ("batch of 4097", case("Relu(x)", "4097,1,1,1")),
    ("dimension of 8193", case("Relu(x)", "1,8193,1,1")),
    ("changes the batch", case("Reshape(x, s)", s=i64([4, 1, 8, 8]))),
    ("plugin", case("custom.Relu(x)")),
    ("no HardSwish layer", case("HardSwish(x)")),
    ("average Reduce", case("GlobalAveragePool(x)")),
    ("division", case("Div(x, x)")),
    ("constant weights", case("MatMul(x, x)")),
    ("not constant", case("Conv(x, x)")),
    ("kernel of 33", case("Conv(x, w)", "1,1,33,33", w=ones(1, 1, 33, 1))),
    ("stride of 9", case("Conv <strides=[1,9]> (x, w)", w=ones(1, 4, 1, 1))),
    ("dilation of 33", case("Conv <dilations=[33,1]> (x, w)", w=ones(1, 4, 1, 1))),
    ("padding of 3", case("Conv <pads=[0,0,0,3]> (x, w)", w=ones(1, 4, 3, 3))),
    ("16 banks", case("Conv <pads=[1,1,1,1]> (x, w)", "1,512,80,160", w=ones(1, 512, 3, 3))),
    ("41 banks", case("Conv(x, w)", "1,5120,1,128", w=ones(1, 5120, 1, 1))),
    ("grouped", case("ConvTranspose <group=2> (x, w)", w=ones(4, 2, 2, 2))),
    ("dilated", case("ConvTranspose <dilations=[2,2]> (x, w)", w=ones(4, 4, 2, 2))),
    ("padded", case("ConvTranspose <pads=[1,1,1,1]> (x, w)", w=ones(4, 4, 3, 3))),
    ("padded", case("ConvTranspose <strides=[2,2], output_padding=[1,1]> (x, w)", w=ones(4, 4, 2, 2))),
    ("kernel of 23", case("ConvTranspose(x, w)", w=ones(4, 1, 23, 23))),
    ("window of 9", case("MaxPool <kernel_shape=[1,9]> (x)", "1,1,9,9")),
    ("stride of 17", case("MaxPool <kernel_shape=[1,1], strides=[17,1]> (x)")),
    ("dilation of 2", case("MaxPool <kernel_shape=[2,2], dilations=[2,2]> (x)")),
    ("clips only", case("Clip(x, a, b)", a=f32(-1), b=f32(1))),
    ("clips only", case("Clip(x, a, b)", a=f32(0), b=f32(128))),
    ("clips only", case("Clip(x, a)", a=f32(0))),
    ("broadcasts", case("Mul(x, k)", k=ones(1, 1, 8, 8))),
    ("broadcasts", case("Add(x, k)", "1,4,1,1", k=ones(1, 1, 8, 8))),
    ("Identity", case("Sum(x)")),
    ("along channels", case("Concat <axis=2> (x, x)")),
    ("one input", case("Concat <axis=1> (x)")),
    ("a constant", case("Concat <axis=1> (x, k)", k=ones(1, 1, 8, 8))),
    ("constant scales", case("Resize(x, , , s)", s=i64([1, 4, 16, 16]))),
    ("whole factors", resize([1, 1, 0.5, 0.5])),
    ("whole factors", resize([1, 2, 1, 1])),
    ("scale of 33", resize([1, 1, 33, 1])),
    ("scale of 5", resize([1, 1, 5, 5], 'mode="linear"')),
    ("align_corners", resize([1, 1, 2, 2], 'mode="linear", coordinate_transformation_mode="align_corners"')),
    ("cubic", resize([1, 1, 2, 2], 'mode="cubic"')),
    ("antialiased", resize([1, 1, 2, 2], 'mode="linear", antialias=1')),
    ("step of 1", sliced(2)),
    ("along the batch", case("ReduceMax(x)")),
    ("another axis than the channels", case("PRelu(x, k)", k=ones(8))),
    ("dimension of 8193", case("Gemm(x, k)", "1,8193", k=ones(8193, 1))),
    ("batch of 4098", case("MatMul(x, k)", "2,2049,4", k=ones(4, 1))),
    ("along the batch", case("Softmax <axis=0> (x)")),
    ("axis of 1025", case("Softmax <axis=1> (x)", "1,1025,2,1")),
    ("opset 13", case("Softmax <axis=1> (x)", opset=12)),
    ("batch axis", case("Transpose <perm=[1,0,2,3]> (x)", "1,1,8,8")),
    ("3, 5, 7 or 9", case("LRN <size=11> (x)")),
]


@pytest.mark.parametrize("name", RUNS)
def test_runs_on_the_default_target(name):
    assert judge(RUNS[name]) is None


@pytest.mark.parametrize(("reason", "model"), UNSUPPORTED, ids=[reason for reason, _ in UNSUPPORTED])
def test_is_unsupported_on_the_default_target(reason, model):
    assert reason in judge(model).text


@pytest.mark.parametrize(
    ("model", "unsupported_on"),
    [
        (RUNS["softmax"], {"xavier"}),
        (RUNS["exclusive average"], {"xavier"}),
        (RUNS["global maximum"], {"xavier", "orin-jp5", "orin-jp6.0"}),
        (
            case("c = Concat <axis=1> (x, x) y = Reshape(c, s)", s=i64([1, 8, 4, 16])),
            {"xavier", "orin-jp5", "orin-jp6.0"},
        ),
    ],
)
def test_older_targets_run_less(model, unsupported_on):
    jetsons = [
        name
        for name, target in zip(TARGET_NAMES, map(load_target, TARGET_NAMES), strict=True)
        if target.dla and target.dla.ops_known
    ]
    assert {name for name in jetsons if judge(model, name)} == unsupported_on


def test_an_unpublished_op_list_gives_no_verdict_but_its_known_limits_do():
    assert judge(RUNS["relu"], "spark").evidence == "unknown"
    assert "batch of 2" in judge(case("Relu(x)", "2,4,8,8"), "spark").text


def test_banks_match_the_worked_example():
    assert cbuf_banks(512, 160, (512, 3, 3), 3) == 16


def test_targets_are_named_loosely_and_a_typo_gets_a_suggestion():
    assert load_target("orin") is load_target(" Orin_JP6 ") is load_target("orin-jp6")
    with pytest.raises(SurgeryError, match="Did you mean 'xavier'"):
        load_target("xaveir")
