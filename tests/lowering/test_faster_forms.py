"""The rewrites of nodes that the DLA supports: what each leaves, and when it must leave the model alone."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery import PassManager
from surgery.dla.targets.loading import load_target
from surgery.graph.nodes import values
from surgery.graph.scales import SCALE, Scale, scale_factor
from surgery.passes.base import Context
from surgery.passes.lowering import lower_for_dla
from surgery.passes.selection import is_named
from surgery.report import PassReport
from tests.lowering.properties import Net, assert_same_function
from tests.models import feeds_for, ops, run, transform

LOWER = "lower-for-dla"


@pytest.fixture
def net():
    made = Net(0)
    made.batch, made.opset = 2, 17
    return made


def lowered(model, precision="fp16", scales=None, off_dla=(), target="orin-jp6"):
    """Returns the lowered graph and the rules that were applied. `scales` gives a tensor's INT8 scale by its name."""
    inferred = PassManager(["simplify"], verify=False, for_tensorrt=False).run(model).model
    for value in values(inferred.graph) if scales else ():
        if value.producer() or value.is_graph_input():
            SCALE.set(value, Scale(scales(value.name), given=True))
    context = Context(load_target(target), PassReport(""), precision=precision, off_dla=off_dla, on_dla=("*",))
    lower_for_dla(inferred, context)
    assert_same_function(model, ir.to_proto(inferred))
    return inferred.graph, context.report.changes


def kinds(graph):
    return [node.op_type for node in graph]


def stem(net, channels, side=14):
    return net.Relu(net.conv(net.Tanh(net.input(3, side, side)), 3, channels))


def shuffle(net, x, groups, side=14):
    turned = net.Transpose(net.Reshape(x, [0, groups, -1, side, side]), perm=[0, 2, 1, 3, 4])
    return net.Reshape(turned, [0, -1, side, side])


def split_after_a_shuffle(net, x, half):
    return net.Split(shuffle(net, x, 2), [half, half], axis=1, outputs=2)


def split_by_parity(net, x, half):
    """ShuffleNet V2 as its authors wrote it, which passes through the batch axis."""
    pairs = net.Reshape(net.Transpose(net.Reshape(x, [-1, 2, 14 * 14]), perm=[1, 0, 2]), [2, -1, half, 14, 14])
    return [net.Gather(pairs, np.array(index), axis=0) for index in (0, 1)]


def shufflenet_v2(net, half, split=split_after_a_shuffle):
    x = net.Concat(stem(net, half), stem(net, half), axis=1)
    for _ in range(4):
        kept, y = split(net, x, half)
        x = net.Concat(
            kept, net.Sigmoid(net.Conv(net.Relu(net.conv(y, half, half)), net.noise(half, half, 1, 1) / half)), axis=1
        )
    return net.model(net.conv(shuffle(net, x, 2), 2 * half, 4))


@pytest.mark.parametrize("split", [split_after_a_shuffle, split_by_parity])
@pytest.mark.parametrize(("half", "precision"), [(58, "fp16"), (58, "int8")])
def test_shufflenet_v2_keeps_only_slices_and_one_concat_for_each_unit(net, split, half, precision):
    model = shufflenet_v2(net, half, split)
    graph, _ = lowered(model, precision)
    assert set(kinds(graph)) == {"Conv", "Relu", "Tanh", "Sigmoid", "Slice", "Concat"}
    assert kinds(graph).count("Concat") <= 5
    convs = [node.name for node in model.graph.node if node.op_type == "Conv"]
    assert [node.name for node in graph if node.op_type == "Conv"] == convs


def shufflenet_v1(net, groups, channels, x=None):
    x = net.Relu(net.conv(x or stem(net, channels), channels, channels, group=groups))
    x = net.conv(shuffle(net, x, groups), channels, channels, (3, 3), channels, pads=[1] * 4)
    return net.conv(x, channels, channels, group=groups)


def groups_of(graph):
    return [node.attributes.get_int("group", 1) for node in graph if node.op_type == "Conv"]


def test_a_narrow_grouped_convolution_becomes_dense_and_takes_the_whole_shuffle(net):
    graph, _ = lowered(net.model(shufflenet_v1(net, 3, 24)))
    assert kinds(graph) == ["Tanh", "Conv", "Relu", "Conv", "Relu", "Conv", "Conv"]
    assert sorted(groups_of(graph)) == [1, 1, 3, 24]


def test_wide_grouped_convolutions_keep_their_groups(net):
    graph, _ = lowered(net.model(shufflenet_v1(net, 2, 256)))
    assert kinds(graph)[5:] == [*["Slice"] * 4, "Concat", "Conv", "Conv"]
    assert groups_of(graph) == [1, 2, 256, 2]


def test_no_zeros_are_added_where_an_infinity_is_clipped_later(net):
    x = net.conv(shuffle(net, net.Relu(net.input(24, 56, 56)), 3, 56), 24, 24, group=3)
    model = net.model(net.Clip(x, 0.0, 6.0))
    result, _ = transform(model, "simplify", LOWER)
    feeds = feeds_for(model)
    feeds["x0"][0, 5, 1, 1] = np.inf
    assert "Transpose" not in ops(result)
    np.testing.assert_allclose(run(result, feeds)[0], run(model, feeds)[0], atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("groups", "channels"), [(2, 16), (8, 128)])
def test_a_shuffle_that_no_weight_can_take_becomes_a_matrix(net, groups, channels):
    graph, _ = lowered(net.model(shuffle(net, net.Tanh(net.input(channels, 14, 14)), groups)))
    assert kinds(graph) == ["Tanh", "Conv"]


def test_a_shuffle_stays_if_it_needs_too_many_slices_and_zeros_are_not_safe(net):
    graph, _ = lowered(net.model(shuffle(net, net.Relu(net.input(64, 14, 14)), 2)))
    assert "Transpose" in kinds(graph)


def test_halves_that_are_joined_again_are_not_copied(net):
    first, second = net.Split(stem(net, 64), [32, 32], axis=1, outputs=2)
    joined = net.Concat(second, net.Tanh(net.conv(second, 32, 32)), first, axis=1)
    graph, _ = lowered(net.model(net.conv(joined, 96, 8)))
    assert kinds(graph)[3:] == ["Slice", "Conv", "Tanh", "Concat", "Conv"]


def test_a_ghost_module_shares_one_order_between_its_halves(net):
    x = stem(net, 16)
    ghost = net.Relu(net.conv(x, 16, 16, (3, 3), 16, pads=[1] * 4))
    kept, used = net.Split(shuffle(net, net.Concat(x, ghost, axis=1), 4), [16, 16], axis=1, outputs=2)
    graph, _ = lowered(net.model([net.conv(kept, 16, 4), net.conv(used, 16, 4)]))
    assert kinds(graph).count("Slice") == 4
    assert "Transpose" not in kinds(graph)


def test_a_half_shuffled_tensor_that_is_needed_keeps_its_nodes(net):
    turned = net.Transpose(net.Reshape(stem(net, 8), [0, 2, 4, 196]), perm=[0, 2, 1, 3])
    _, changes = lowered(net.model([net.Tanh(net.Reshape(turned, [0, 8, 14, 14])), turned]))
    assert "folded channel moves" not in changes


def test_frozen_weights_keep_their_order(net):
    model = shufflenet_v2(net, 8)
    frozen = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    result, _ = transform(model, "simplify", LOWER, frozen=sorted(frozen))
    assert frozen <= {tensor.name for tensor in result.graph.initializer}
    assert_same_function(model, result)


def test_a_shuffle_that_is_kept_off_the_dla_stays(net):
    model = shufflenet_v2(net, 8)
    name = next(node.name for node in model.graph.node if node.op_type == "Transpose")
    graph, _ = lowered(model, off_dla=(name,))
    assert [node.name for node in graph if node.op_type == "Transpose"] == [name]


def test_every_new_tensor_of_a_folded_shuffle_has_an_int8_scale(net):
    graph, _ = lowered(shufflenet_v2(net, 8), "int8", lambda _: 0.1)
    assert {scale_factor(value) for node in graph for value in node.outputs} == {0.1}


def siblings(net, gain=1.0, shift=0.0, tail=None, **attributes):
    x, weight = net.Tanh(net.input(8, 4, 4)), net.noise(32, 8, 1, 1)
    first = net.Relu(net.Conv(x, weight))
    second = (tail or net.Relu)(net.Conv(x, weight[::-1] * gain, np.full(32, shift), **attributes))
    return net.model([net.GlobalMaxPool(first), net.GlobalMaxPool(second)])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_merged_siblings_answer_to_both_names(net, precision):
    model = siblings(net, shift=0.5)
    graph, _ = lowered(model, precision)
    assert kinds(graph) == ["Tanh", "Conv", "Relu", "Slice", "Slice", "GlobalMaxPool", "GlobalMaxPool"]
    assert all(is_named(graph[1], [node.name]) for node in model.graph.node if node.op_type == "Conv")


@pytest.mark.parametrize("change", [{"gain": 3.0}, {"shift": 100.0}])
def test_siblings_with_different_ranges_are_merged_only_in_fp16(net, change):
    model = siblings(net, **change)
    assert ["merged siblings" in lowered(model, precision)[1] for precision in ("fp16", "int8")] == [True, False]


@pytest.mark.parametrize(("other", "merged"), [(0.15, True), (0.5, False)])
def test_given_int8_scales_decide_whether_siblings_can_share_one(net, other, merged):
    graph, changes = lowered(siblings(net), "int8", lambda name: other if name == "t4_0" else 0.1)
    assert ("merged siblings" in changes) == merged
    assert scale_factor(graph[2].outputs[0]) == (other if merged else 0.1)


def test_outputs_share_no_int8_scale(net):
    x, weight = net.Tanh(net.input(8, 4, 4)), net.noise(32, 8, 1, 1)
    model = net.model([net.Conv(x, weight), net.Conv(x, -weight)])
    assert ["merged siblings" in lowered(model, precision)[1] for precision in ("fp16", "int8")] == [True, False]


def test_siblings_must_have_the_same_window_and_activation(net):
    for model in (siblings(net, strides=[2, 2]), siblings(other := Net(1), tail=other.Tanh)):
        assert not lowered(model)[1]


def test_a_sibling_that_is_frozen_or_kept_off_the_dla_stays(net):
    model = siblings(net)
    assert not lowered(model, off_dla=("t3_0",))[1]
    assert not transform(model, LOWER, frozen=["w0"])[1].changes


def test_no_slice_is_put_before_a_reshape_where_tensorrt_rejects_that(net):
    x = net.Tanh(net.input(8, 4, 4))
    model = net.model([net.Tanh(net.Reshape(net.conv(x, 8, 32), [0, 32, 2, 8])) for _ in range(2)])
    assert ["merged siblings" in lowered(model, target=each)[1] for each in ("orin-jp6", "xavier")] == [True, False]


def test_large_siblings_stay_apart_because_slicing_them_takes_longer(net):
    x = net.Tanh(net.input(16, 64, 64))
    assert not lowered(net.model([net.Relu(net.conv(x, 16, 32)) for _ in range(2)]))[1]


def atrous(net, channels, pad=10):
    x = net.conv(net.Tanh(net.input(2, 13, 13)), 2, channels)
    weight = net.noise(channels, channels, 3, 3)
    return net.model(net.Conv(x, weight, net.noise(channels), dilations=[10, 10], pads=[pad] * 4))


@pytest.mark.parametrize(("channels", "pad", "apart"), [(128, 10, True), (4, 10, False), (128, 11, False)])
def test_dilated_taps_run_apart_if_that_is_faster_and_one_can_take_the_bias(net, channels, pad, apart):
    assert ("dilated taps apart" in lowered(atrous(net, channels, pad))[1]) == apart


def pyramid(net, kernel=(1, 1), filters=32):
    large = net.Resize(net.input(128, 10, 10), None, [1.0, 1.0, 2.0, 2.0])
    return net.model(net.conv(net.Concat(net.input(32, 20, 20), large, axis=1), 160, filters, kernel))


def test_a_feature_pyramid_is_convolved_before_it_is_enlarged(net):
    assert kinds(lowered(pyramid(net))[0]) == ["Conv", "Resize", "Conv", "Add"]


def test_a_wider_kernel_stays_after_the_resize(net):
    assert not lowered(pyramid(net, (3, 3)))[1]


def test_a_convolution_with_given_int8_scales_gets_no_partial_sums(net):
    for model in (pyramid(net), atrous(Net(1), 128)):
        assert lowered(model)[1]
        assert not lowered(model, scales=lambda _: 0.1)[1]
