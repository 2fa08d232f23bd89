"""The lowerings that are chosen: what each costs, and what TensorRT's parser makes of it."""

import numpy as np
import pytest

from surgery import PassManager
from surgery.weights import record
from tests.models import (
    ALL_ON_THE_DLA,
    batchnorm,
    check_pass,
    f32,
    feeds_for,
    forced,
    i64,
    noise,
    ops,
    parse,
    run,
    transform,
    weights,
)

LOWER = "lower-for-dla"


@pytest.mark.parametrize(
    ("size", "pool", "expected"),
    [
        ("7,7", "GlobalAveragePool(x)", "AveragePool"),
        ("56,20", "GlobalAveragePool(x)", "AveragePool AveragePool"),
        ("14,3", "ReduceMean <axes=[-1,-2]> (x)", "Conv"),
        ("7,7", "GlobalMaxPool(x)", "GlobalMaxPool"),
    ],
)
def test_global_pooling(size, pool, expected):
    check_pass(LOWER, parse(f"(float[2,3,{size}] x) => (float[2,3,1,1] y) {{ y = {pool} }}"), expected)


@pytest.mark.parametrize("size", ["11,11", "13,4", "10,19", "65,65", "1,97"])
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pooling_over_sides_with_large_prime_factors(size, pool):
    model = parse(f"(float[2,3,{size}] x) => (float[2,3,1,1] y) {{ y = {pool}(x) }}")
    result = PassManager([LOWER], target="xavier").run(model)
    assert [place.device for place in result.placement.nodes] == ["dla"] * len(result.model.graph)
    negative = {"x": -1 - abs(feeds_for(model)["x"])}  # padding with zeros would show
    check_pass(LOWER, model, " ".join(node.op_type for node in result.model.graph), feeds=negative, target="xavier")


def test_the_target_decides_whether_a_maximum_is_lowered():
    model = parse("(float[1,3,16,16] x) => (float[1,3,1,1] y) { y = GlobalMaxPool(x) }")
    check_pass(LOWER, model, "MaxPool MaxPool", target="xavier")


@pytest.mark.parametrize(
    ("body", "w", "expected"),
    [
        (
            "p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm <transB=1> (f, w, bias)",
            (5, 4),
            "AveragePool Conv Reshape",
        ),
        ("f = ReduceMean <axes=[2,3], keepdims=0> (x)  y = MatMul(f, w)", (4, 5), "AveragePool Conv Reshape"),
        ("f = Flatten(x)  y = Gemm <alpha=2.0, beta=0.5> (f, w, bias)", (24, 5), "Conv Reshape"),
        ("f = Reshape(x, flat)  g = Gemm(f, w)  r = Relu(g)  y = Gemm(r, square)", (24, 5), "Conv Relu Conv Reshape"),
        ("f = Flatten(x)  g = Gemm(f, w)  y = Softmax(g)", (24, 5), "Conv Softmax Reshape"),
        (
            "f = Flatten(x)  g = Gemm(f, w)  y = BatchNormalization(g, s, b, m, v)",
            (24, 5),
            "Conv BatchNormalization Reshape",
        ),
    ],
)
def test_a_classifier_head_runs_whole_on_the_dla(body, w, expected):
    constants = {"w": noise(*w), "bias": noise(5), "square": noise(5, 5), "flat": i64([2, -1])} | batchnorm(5)
    result = check_pass(LOWER, parse(f"(float[2,4,3,2] x) => (float[2,5] y) {{ {body} }}", **constants), expected)
    placement = PassManager([], verify=False).run(result).placement
    assert (placement.segments, placement.on("gpu")) == (1, [])


def between_convs(body, shape="1,8,12,12", channels=8, **constants):
    """`body` makes `b` from `a`. The Tanh on each side takes nothing into its weights."""
    text = (
        f"(float[{shape}] x) => (float[?,?,?,?] y) {{ t = Conv(x, w) a = Tanh(t) {body} u = Tanh(b) y = Conv(u, v) }}"
    )
    return parse(
        text,
        opset=19,
        ir_version=9,
        w=noise(8, int(shape.split(",")[1]), 1, 1),
        v=noise(4, channels, 1, 1),
        **constants,
    )


def lowered_ops(model, **settings):
    result, _ = transform(model, "simplify", LOWER, verify=True, **settings)
    return " ".join(ops(result))


SHUFFLE = {"five": i64([1, 2, 4, 12, 12]), "four": i64([1, 8, 12, 12])}
SHUFFLED = "r = Reshape(a, five) s = Transpose <perm=[0,2,1,3,4]> (r) b = Reshape(s, four)"


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        ("b = HardSwish(a)", {}, "BatchNormalization Clip Mul"),
        (
            "p = Add(a, three) c = Clip(p, zero, six) m = Mul(a, c) b = Div(m, six)",
            {"three": f32(3), "zero": f32(0), "six": f32(6)},
            "BatchNormalization Clip Mul",
        ),
        ("m = Mul(a, k) n = Neg(m) b = Sub(k, n)", {"k": noise(8, 1, 1)}, "BatchNormalization"),
        ("b = Clip(a, zero)", {"zero": f32(0)}, "Relu"),
        ("b = Pow(a, four)", {"four": f32(4)}, "Mul Mul"),
        ("b = Resize(a, , , s)", {"s": i64([1, 8, 24, 36])}, "Resize"),
        ("b = Resize(a, , s)", {"s": f32([1, 1, 1, 64])}, "Resize Resize"),
        ('b = Resize <mode="linear"> (a, , s)', {"s": f32([1, 1, 0.5, 1])}, "AveragePool"),
        ('b = Resize <mode="linear"> (a, , s)', {"s": f32([1, 1, 1, 7])}, "Resize AveragePool"),
        ("b = MaxPool <kernel_shape=[3,3], strides=[2,2], ceil_mode=1> (a)", {}, "MaxPool"),
        ("b = AveragePool <kernel_shape=[12,12], strides=[12,12]> (a)", {}, "Conv"),
        ("m = ReduceMax(a, one) b = Mul(a, m)", {"one": i64([1])}, "ReduceMax Conv Mul"),
        ("b = Conv <dilations=[36,36], pads=[36,36,36,36]> (a, k)", {"k": noise(8, 8, 3, 3)}, "Conv"),
        ("b = ConvTranspose <strides=[2,2], pads=[1,1,1,1]> (a, k)", {"k": noise(8, 8, 4, 4)}, "ConvTranspose Slice"),
    ],
)
def test_the_cheapest_lowering_is_chosen(body, constants, expected):
    assert lowered_ops(between_convs(body, **constants)) == f"Conv Tanh {expected} Tanh Conv"


@pytest.mark.parametrize(
    ("body", "constants", "expected"),
    [
        ("c = Conv(x, w) y = HardSigmoid(c)", {}, "Conv Clip"),
        ("c = Conv(x, w) r = Relu(c) y = Div(r, k)", {"k": f32(4)}, "Conv Relu"),
        ("t = Transpose <perm=[0,1,3,2]> (x) n = Neg(t) u = Transpose <perm=[0,1,3,2]> (n) y = Conv(u, w)", {}, "Conv"),
        ("y = Conv <strides=[1,12]> (x, k)", {"k": noise(512, 8, 1, 12)}, "Conv"),
        ("n = Neg(x) y = Conv(n, w)", {}, "Conv"),
        ("s = ReduceSum(x, axes) y = Conv(s, w)", {"axes": i64([2, 3])}, "Conv Conv"),
        (f"c = Conv(x, w) a = Relu(c) {SHUFFLED} y = Tanh(b)", SHUFFLE, "Conv Relu Tanh"),
        (
            f"a = Tanh(x) {SHUFFLED} d = Conv <group=8> (b, k) y = Conv(d, w)",
            SHUFFLE | {"k": noise(8, 1, 3, 3)},
            "Tanh Conv Conv",
        ),
        (f"a = Tanh(x) {SHUFFLED} y = Tanh(b)", SHUFFLE, "Tanh Conv Tanh"),
        ("s = SpaceToDepth <blocksize=2> (x) y = Conv <pads=[1,1,1,1]> (s, k)", {"k": noise(4, 32, 3, 3)}, "Conv"),
        ("g = Gather <axis=1> (x, order) y = Conv(g, w)", {"order": i64(range(8))[::-1]}, "Conv"),
    ],
)
def test_scales_and_orders_fold_into_the_weights_beside_them(body, constants, expected):
    assert (
        lowered_ops(parse(f"(float[1,8,12,12] x) => (float[?,?,?,?] y) {{ {body} }}", w=noise(8, 8, 1, 1), **constants))
        == expected
    )


def test_each_pool_of_a_pyramid_builds_on_the_one_before():
    pools = " ".join(f"p{k} = MaxPool <kernel_shape=[{k},{k}], pads={[k // 2] * 4}> (a)" for k in (5, 9, 13))
    model = between_convs(f"{pools} b = Concat <axis=1> (p5, p9, p13)", channels=24)
    assert lowered_ops(model).count("MaxPool") == 3


def test_a_channels_last_network_keeps_only_the_transpose_at_its_input():
    model = parse(
        """(float[1,6,6,4] x) => (float[1,3] y) {
            a = Transpose <perm=[0,3,1,2]> (x)  b = Conv(a, w)  c = Transpose <perm=[0,2,3,1]> (b)
            d = Add(c, k)  e = HardSwish(d)  f = ReduceMean <axes=[1,2], keepdims=0> (e)  g = MatMul(f, m)
            h = Reshape(g, gate)  i = Mul(e, h)  j = Concat <axis=3> (i, e)  l = Flatten(j)  y = MatMul(l, n)
        }""",
        w=noise(4, 4, 1, 1), k=noise(4), m=noise(4, 4), gate=i64([1, 1, 1, 4]), n=noise(288, 3),
    )  # fmt: skip
    expected = "Transpose Conv BatchNormalization Clip Mul AveragePool Conv Mul Concat Conv Reshape"
    assert lowered_ops(model) == expected


def test_the_real_batch_stays_in_n():
    text = "(float[3,4,10] x) => (float[3,2,8] y) { a = Conv(x, w) b = Relu(a) y = Conv(b, v) }"
    result = check_pass(LOWER, parse(text, w=noise(5, 4, 3), v=noise(2, 5, 1)), "Reshape Conv Relu Conv Reshape")
    assert weights(result)[result.graph.node[0].input[1]].tolist() == [3, 4, 1, 10]


@pytest.mark.parametrize("target", ["orin-jp6", "xavier"])
def test_moves_carry_an_infinity_without_spreading_it(target):
    model = parse(
        """(float[1,6,8,8] x) => (float[1,3,12,5] y) {
            a = Gather <axis=1> (x, picks)  b = Slice(a, one, nine, three, two)
            c = Pad <mode="reflect"> (b, border)  y = Tile(c, once)
        }""",
        picks=i64([4, 0, 4]), one=i64([1]), nine=i64([9]), two=i64([2]), three=i64([3]),
        border=i64([0, 0, 2, 1, 0, 0, 2, 0]), once=i64([1, 1, 1, 1]),
    )  # fmt: skip
    feeds = feeds_for(model)
    feeds["x"][0, 4, 1, 3] = np.inf
    result, _ = transform(model, LOWER, target=target)
    assert not {"Gather", "Pad", "Tile"} & set(ops(result))
    np.testing.assert_array_equal(run(result, feeds), run(model, feeds))


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_the_parser_adds_no_helper_layers(parsed, precision):
    body = """h = HardSwish(a) m = Mul(h, k) s = Slice(m, two, six, one) p = GlobalAveragePool(s) g = Mul(s, p)
              r = Resize(g, , , size) b = Concat <axis=1> (r, r)"""
    model = between_convs(body, k=noise(8, 1, 1), one=i64([1]), two=i64([2]), six=i64([6]), size=i64([1, 4, 24, 24]))
    assert {"CONSTANT", "SHUFFLE", "REDUCE"} <= set(parsed(model))
    result, _ = transform(model, LOWER, {"convert-dtype": {"to": precision}})
    layers = {"Conv": "CONVOLUTION", "Tanh": "ACTIVATION", "Clip": "ACTIVATION", "Mul": "ELEMENTWISE",
              "AveragePool": "POOLING", "BatchNormalization": "SCALE", "Concat": "CONCATENATION"}  # fmt: skip
    assert parsed(result) == [layers.get(op, op.upper()) for op in ops(result)]


def test_a_rewrite_keeps_the_name_of_its_node_and_renames_its_weights():
    text = "(float[1,4,3,2] x) => (float[1,5] y) { f = Flatten(x) fc = Gemm(f, w) y = Relu(fc) }"
    result = check_pass(LOWER, parse(text, w=noise(24, 5)), "Conv Relu Reshape")
    assert [node.name for node in result.graph.node][:2] == ["fc", "y"]
    assert result.graph.node[0].input[1] == "w.conv"


def test_lowering_keeps_the_models_metadata():
    model = between_convs("b = HardSwish(a)")
    model.graph.doc_string, model.graph.output[0].doc_string = "the graph", "the scores"
    for holder in (model, model.graph, model.graph.node[0], model.graph.input[0]):
        holder.metadata_props.add(key="author", value="me")
    result, report = transform(model, LOWER)
    assert report.changes
    assert (result.graph.doc_string, result.graph.output[0].doc_string) == ("the graph", "the scores")
    for holder in (result, result.graph, result.graph.node[0], result.graph.input[0]):
        theirs = [(each.key, each.value) for each in holder.metadata_props if each.key != record.KEY]
        assert theirs == [("author", "me")]


def test_a_patch_embedding_is_one_convolution_over_its_phases():
    text = "(float[1,3,64,64] x) => (float[1,2048,4,4] y) { y = Conv <strides=[16,16]> (x, w) }"
    assert lowered_ops(parse(text, w=noise(2048, 3, 16, 16))).count("Conv") == 1


def test_a_transpose_does_not_come_between_a_layer_and_its_activation():
    text = '(float[1,4,8,8] x) => (float[1,4,10,8] y) { a = Conv(x, w) b = Relu(a) y = Pad <mode="edge"> (b, p) }'
    assert lowered_ops(parse(text, w=noise(4, 4, 1, 1), p=i64([0, 0, 1, 0] * 2))).startswith("Conv Relu")


@pytest.mark.parametrize("factor", [8, 16, 32])
def test_a_segmenters_last_enlargement_has_a_short_form_at_any_size(factor):
    text = '(float[1,21,40,40] x) => (float[?,?,?,?] y) { a = Conv(x, w) y = Resize <mode="linear"> (a, , s) }'
    model = parse(text, w=noise(2, 21, 1, 1), s=f32([1, 1, factor, factor]))
    assert " ".join(ops(forced(model, LOWER)[0])) == "Conv Resize Resize AveragePool Resize Slice"
    assert (lowered_ops(model) == "Conv Resize") is (factor > 8)  # 2 channels are padded to 16, so a large one is slow


@pytest.mark.parametrize(
    ("shape", "kernel", "attributes"),
    [
        ("1,1,16000", (8, 1, 512), "strides=[160]"),
        ("2,2,4000", (4, 1, 400), "strides=[161], pads=[200,200], group=2"),
        ("1,2,900,3", (4, 2, 30, 2), "strides=[47,1]"),
    ],
)
def test_a_long_stride_takes_a_few_layers(shape, kernel, attributes):
    model = parse(f"(float[{shape}] x) => (float y) {{ y = Conv <{attributes}> (x, w) }}", w=noise(*kernel))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = PassManager([LOWER, ALL_ON_THE_DLA]).run(model)
    assert (result.placement.on("gpu"), result.verification.summary()["verified"]) == ([], True)
    assert len(result.model.graph) < 30


def test_convolutions_that_one_rewrite_replaces_keep_their_own_names():
    text = """(float[1,8,6,6] x) => (float[1,4,4,4] y) {
        g = Gather <axis=1> (x, order)  first = Conv <group=8> (g, d)  y = Conv(first, w) }"""
    model = parse(text, order=i64([3, 1, 7, 0, 2, 6, 5, 4]), d=noise(8, 1, 3, 3), w=noise(4, 8, 1, 1))
    assert [node.name for node in check_pass(LOWER, model, "Conv Conv").graph.node] == ["first", "y"]


def test_a_real_batch_does_not_leave_n_to_fill_the_channels():
    text = "(float[2,70,8,70] x) => (float[2,23,8,12] y) { y = Slice(x, starts, ends, axes, steps) }"
    model = parse(text, starts=i64([-23, 2]), ends=i64([70, 70]), axes=i64([3, 1]), steps=i64([2, 3]))
    assert PassManager([LOWER, ALL_ON_THE_DLA]).run(model).placement.on("gpu") == []
