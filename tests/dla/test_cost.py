"""The cost model: what it counts, and how it follows the target."""

import onnx_ir as ir
import pytest

from surgery.data.preparing import prepare
from surgery.dla.cost import CostModel
from surgery.dla.fusion import gpu_layers
from surgery.dla.targets.loading import load_target, on_module
from surgery.dla.work import dla_work, gpu_work
from surgery.report import Observer
from tests.models import batchnorm, i64, noise, parse

ORIN = load_target("orin-jp6")


def nodes(body, shape="1,64,16,16", **constants):
    model = ir.from_proto(parse(f"(float[{shape}] x) => (float[?,?,?,?] y) {{ {body} }}", **constants))
    prepare(model, {}, Observer())
    return list(model.graph)


def names(layers):
    return " ".join("+".join(node.name for node in layer) for layer in layers)


@pytest.mark.parametrize(
    ("shape", "kernel", "group", "precision", "macs"),
    [
        ("1,64,16,16", (32, 64, 1, 1), 1, "int8", 256 * 64 * 32),  # it fills the array
        ("1,40,16,16", (8, 40, 1, 1), 1, "int8", 256 * 64 * 32),
        ("1,40,16,16", (8, 40, 1, 1), 1, "fp16", 256 * 48 * 16),
        ("1,64,18,18", (64, 1, 3, 3), 64, "fp16", 256 * 9 * 32 * 64),
        ("1,64,1,1", (32, 64, 1, 1), 1, "fp16", 16 * 64 * 32),  # a dense layer has one position of 16
        ("1,3,22,22", (32, 3, 7, 7), 1, "int8", 256 * 7 * 64 * 32),  # a row of 7 pixels fits in 64 channels
        ("1,3,22,22", (32, 3, 7, 7), 1, "fp16", 256 * 49 * 16 * 32),
    ],
)
def test_padding_counts_as_macs(shape, kernel, group, precision, macs):
    assert dla_work(nodes(f"y = Conv <group={group}> (x, w)", shape, w=noise(*kernel)), precision).macs == macs


@pytest.mark.parametrize(
    ("body", "on_dla", "on_gpu"),
    [
        ("c = Conv(x, w) a = Add(c, x) y = Relu(a)", "c+a+y", "c+a+y"),
        ("c = Conv(x, w) n = BatchNormalization(c, s, b, m, v) y = Relu(n)", "c+n+y", "c+n+y"),
        ("c = Conv(x, w) g = Sigmoid(c) y = Mul(c, g)", "c g y", "c g+y"),
        ("c = Conv(x, w) r = Relu(c) y = Add(r, x)", "c+r y", "c+r+y"),  # the DLA activates last
        ("c = Conv(x, w) r = Relu(c) y = Concat <axis=1> (c, r)", "c r y", "c+r y"),
        ("c = Conv(x, w) d = Conv(c, w) y = Add(c, d)", "c d+y", "c d+y"),  # the Add needs the later one
    ],
)
def test_fusion(body, on_dla, on_gpu):
    found = nodes(body, w=noise(64, 64, 1, 1), **batchnorm(64))
    assert (names(CostModel(ORIN).dla_layers(found)), names(gpu_layers(found))) == (on_dla, on_gpu)


def test_the_busiest_unit_bounds_a_layer():
    def bound(body, shape="1,64,64,64", precision="fp16", **constants):
        return CostModel(ORIN, precision).dla_time(nodes(body, shape, **constants)).bound

    assert bound("y = Conv(x, w)", w=noise(64, 64, 3, 3)) == "macs"
    assert bound("y = Tanh(x)") == "elements"
    assert bound("y = Tanh(x)", "1,64,2,2") == "overhead"
    assert bound("y = Transpose <perm=[0,2,1,3]> (x)") == "shuffle"
    assert bound("y = Conv(x, w)", "1,2048,1,1", "int8", w=noise(512, 2048, 1, 1)) == "memory"


def test_a_reshape_is_free_only_if_it_keeps_the_channels():
    free, moving = (nodes("y = Reshape(x, s)", s=i64(shape)) for shape in ([1, 64, 256, 1], [1, 256, 8, 8]))
    assert CostModel(ORIN).dla_time(free).seconds == 0 < CostModel(ORIN).dla_time(moving).seconds


def test_the_clock_changes_the_time_of_macs_but_not_that_of_memory():
    conv, copy = nodes("y = Conv(x, w)", "1,64,128,128", w=noise(64, 64, 3, 3)), nodes("y = Concat <axis=1> (x, x)")
    slow, fast = CostModel(on_module(ORIN, dla_clock=800)), CostModel(ORIN)
    assert slow.dla_seconds(conv) / fast.dla_seconds(conv) == pytest.approx(2, rel=0.01)
    assert slow.dla_seconds(copy) == fast.dla_seconds(copy)


def test_what_stays_in_fp16_in_an_int8_build():
    found = nodes("c = Conv(x, w) g = Sigmoid(c) k = Mul(g, two) y = Tanh(k)", w=noise(8, 64, 1, 1), two=noise(1))
    assert list(map(CostModel(ORIN, "int8").dla_precision_of, found)) == ["int8", "int8", "fp16", "fp16"]
    kept = CostModel(ORIN, "int8", fp16_nodes=frozenset({"c"}))
    assert set(map(kept.dla_precision_of, found)) == {"fp16"}


def test_the_price_of_gpu_time_follows_the_precision():
    rates = ORIN.rates
    assert CostModel(ORIN).gpu_price == pytest.approx(rates.gpu_macs_per_second / rates.dla_macs_per_second)
    assert CostModel(ORIN, "int8").gpu_price == rates.least_gpu_price


def test_a_concat_reads_a_repeated_input_each_time():
    assert dla_work(nodes("y = Concat <axis=1> (x, x, x, x)", "1,1,8,8"), "fp16").bytes == (4 + 1) * 16 * 64 * 2


@pytest.mark.parametrize(("trips", "launches"), [(100, 201), (2**63 - 1, 3)])
def test_a_loop_launches_its_body_in_each_iteration(trips, launches):
    body = "b (int64 i, bool go, float[1,64,16,16] s) => (bool on, float[1,64,16,16] t) { on = Not(go) t = Erf(s) }"
    assert gpu_work(nodes(f"y = Loop <body={body}> (n, , x)", n=i64(trips)), "fp16").launches == launches


@pytest.mark.parametrize(("sizes", "launches"), [([16, 48], (0, 1)), ([32, 32], (0, 0)), ([10, 22, 32], (1, 1))])
def test_a_piece_that_starts_inside_an_atom_takes_a_layer(sizes, launches):
    outputs = ", ".join([*"ab"[: len(sizes) - 1], "y"])
    split = nodes(f"{outputs} = Split <axis=1> (x, sizes)", sizes=i64(sizes))
    assert tuple(dla_work(split, precision).launches for precision in ("fp16", "int8")) == launches
