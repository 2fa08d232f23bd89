"""A decision about a node follows it through the passes after the one that made it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from surgery import PassManager
from tests.models import f32, noise, parse, run

SHAPE = 1, 3, 8, 8


def samples():
    return ({"x": np.abs(noise(*SHAPE, seed=seed))} for seed in range(8))


def overflowing():
    """`p` reaches 1e12."""
    text = """(float[1,3,8,8] x) => (float[1,8,8,8] y) {
        a = Conv <auto_pad="SAME_UPPER"> (x, w) large = Conv(a, big) p = Pow(large, four) b = Conv(p, small)
        c = Conv(b, v) y = Conv(c, v)
    }"""
    v = noise(8, 8, 1, 1)
    return parse(text, w=noise(8, 3, 3, 3), big=v * 50, four=f32(4), small=v * 1e-10, v=v)


def two_convs():
    text = """(float[1,3,8,8] x) => (float[1,8,8,8] y) {
        a = Conv <auto_pad="SAME_UPPER"> (x, w) r = Relu(a) y = Conv(r, v)
    }"""
    return parse(text, w=noise(8, 3, 3, 3), v=noise(8, 8, 1, 1))


def converted(model, *passes):
    return PassManager(list(passes), data=samples, verify=False).run(model)


def rebuilt(model):
    return ir.to_proto(model)


def renamed_in_place(model):
    for node in model.graph:
        node.name = f"my_{node.outputs[0].name}"


def rebuilt_with_new_node_names(model):
    renamed_in_place(model)
    return ir.to_proto(model)


def rebuilt_with_new_tensor_names(model):
    for node in list(model.graph)[:-1]:
        node.outputs[0].name += "_mine"
    return ir.to_proto(model)


def through_graphsurgeon(graph):
    graph.cleanup()


def squared_twice(model, rename=False):
    proto = ir.to_proto(model)
    (index,) = (index for index, node in enumerate(proto.graph.node) if node.op_type == "Pow")
    x, y = proto.graph.node.pop(index).input[0], "q" if rename else "p"
    proto.graph.node[index].input[0] = y
    proto.graph.node.insert(index, helper.make_node("Mul", ["square", "square"], [y]))
    proto.graph.node.insert(index, helper.make_node("Mul", [x, x], ["square"]))
    return proto


def squared_twice_under_a_new_name(model):
    return squared_twice(model, rename=True)


def rebuilt_with_no_old_name(model):
    renamed_in_place(model)
    return rebuilt_with_new_tensor_names(model)


HARMLESS = [
    rebuilt,
    renamed_in_place,
    rebuilt_with_new_node_names,
    rebuilt_with_new_tensor_names,
    rebuilt_with_no_old_name,
    through_graphsurgeon,
]


def overflowing_nodes(result):
    proto = ir.to_proto(result.model)
    proto.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in proto.graph.node[:-1])
    values = dict(zip((each.name for each in proto.graph.output), run(proto, next(samples())), strict=True))
    return {node.name for node in proto.graph.node if np.abs(values[node.output[0]]).max() > 65504}


@pytest.mark.parametrize(
    "later", ["lower-for-dla", "simplify", *HARMLESS, squared_twice, squared_twice_under_a_new_name]
)
def test_what_overflows_stays_in_fp32_and_no_more_than_that(later):
    result = converted(overflowing(), "calibrate", later, "place-layers")
    assert set() < overflowing_nodes(result) <= result.fp32_nodes
    assert result.int8.int8_nodes[:2] == tuple(node.name for node in result.model.graph)[:2]


def test_where_no_name_tells_the_nodes_apart_the_constraint_is_not_lost():
    def rewritten_with_no_old_name(model):
        return rebuilt_with_no_old_name(ir.from_proto(squared_twice(model)))

    passes = [{"convert-dtype": {"to": "keep"}}, rewritten_with_no_old_name]
    result = PassManager(passes, data=samples).run(overflowing())
    assert set() < overflowing_nodes(result) <= result.fp32_nodes


@pytest.mark.parametrize("later", ["lower-for-dla", *HARMLESS])
def test_keep_fp16_is_kept(later):
    result = converted(two_convs(), {"calibrate": {"keep_fp16": "a"}}, later)
    first, _, last = (node.name for node in result.model.graph)
    assert (result.int8.int8_nodes, list(result.int8.reasons)) == ((last,), [first])


@pytest.mark.parametrize("later", ["lower-for-dla", *HARMLESS])
def test_the_bias_correction_is_kept(later):
    def biases(*passes):
        model = converted(two_convs(), "calibrate", *passes).model
        return [node.inputs[2].const_value.numpy() for node in model.graph if node.op_type == "Conv"]

    for want, got in zip(biases(), biases(later), strict=True):
        assert np.abs(want).max() > 1e-4
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_gpu_constraint_reaches_the_body_of_an_inlined_function():
    model = parse(
        """(float[1,3,8,8] x) => (float[1,8,8,8] y) { a = Conv(x, w) y = custom.Head(a) }
        <domain: "custom", opset_import: ["": 17]> Head (t) => (u) { r = Relu(t) u = Sigmoid(r) }""",
        w=noise(8, 3, 1, 1),
    )
    placement = PassManager([{"place-layers": {"gpu": "y"}}]).run(model).placement
    assert [(place.op, place.pinned) for place in placement.nodes] == [
        ("Conv", False),
        ("Relu", True),
        ("Sigmoid", True),
    ]


def test_an_fp32_node_with_no_constraint_is_lowered_although_the_model_has_fp16_nodes_too():
    text = """(float16[1,8,8,8] x) => (float[1,8,8,8] y) {
        h = Relu(x) f = Cast <to=1> (h) a = Conv(f, w) s = HardSwish(a) y = Conv(s, w)
    }"""
    result = PassManager().run(parse(text, w=noise(8, 8, 1, 1)))
    assert "HardSwish" not in {node.op_type for node in result.model.graph}


@pytest.mark.parametrize("takes_the_name", [False, True])
def test_a_constraint_passes_to_the_node_that_a_users_pass_fuses_its_owner_into(takes_the_name):
    def fused(model):
        conv, mul, after = (model.graph.node(name) for name in ("a", "m", "b"))
        conv.inputs[1].const_value = ir.tensor(conv.inputs[1].const_value.numpy() * f32(1e6))
        after.replace_input_with(0, conv.outputs[0])
        model.graph.remove(mul, safe=True)
        conv.outputs[0].name = "m" if takes_the_name else "a"

    text = "(float[1,3,8,8] x) => (float[1,8,8,8] y) { a = Conv(x, w) m = Mul(a, gain) b = Conv(m, v) y = Relu(b) }"
    model = parse(text, w=noise(8, 3, 1, 1), gain=f32(1e6), v=noise(8, 8, 1, 1) * 1e-6)
    keep = {"convert-dtype": {"to": "keep"}}
    assert "a" not in PassManager([keep], data=samples).run(model).fp32_nodes
    result = PassManager([keep, fused], data=samples).run(model)
    assert {"a"} == overflowing_nodes(result) <= result.fp32_nodes
