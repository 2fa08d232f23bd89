import numpy as np
import onnx
import pytest

from tests.models import all_nodes, check_pass, f32, i64, noise, ops, parse, run, transform, weights


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("h = Identity(x)  y = Relu(h)", "Relu"),
        ("h = Relu(x)  y = Identity(h)", "Relu"),
        ("y = Identity(x)", "Identity"),
        ("h = Dropout(x)  y = Relu(h)", "Relu"),
        ("h = Cast <to=1> (x)  y = Relu(h)", "Relu"),
        ("h = Cast <to=6> (x)  y = Cast <to=1> (h)", "Cast Cast"),
        ("h = Concat <axis=0> (x)  y = Relu(h)", "Relu"),
        ("h = Add(x, zero)  g = Mul(one, h)  y = Relu(g)", "Relu"),
        ("h = Sub(zero, x)  g = Div(one, h)  y = Relu(g)", "Sub Div Relu"),
        ("y = Add(x, guard)", "Add"),
        ("h = Transpose(x)  g = Transpose(h)  y = Relu(g)", "Relu"),
        ("h = Flatten <axis=0> (x)  g = Reshape(h, size)  y = Relu(g)", "Relu"),
        ("h = Slice(x, first, end, first)  y = Relu(h)", "Relu"),
        ("y = Slice(x, last, start, first, last)", "Slice"),
        ("dead = Neg(x)  y = Relu(x)", "Relu"),
        ("h = Relu(x)  g = Relu(x)  y = Add(h, g)", "Relu Add"),
        ("h = Elu <alpha=0.1> (x)  g = Elu <alpha=0.2> (x)  y = Add(h, g)", "Elu Elu Add"),
        ("c = Constant <value_float=3.0> ()  r = Sqrt(c)  y = Mul(x, r)", "Mul"),
        ("c = CastLike(last, x)  y = Mul(x, c)", "Mul"),
        ("n = Size(x)  c = Cast <to=1> (n)  y = Div(x, c)", "Div"),
    ],
)
def test_identities_duplicates_and_constants(body, expected):
    constants = {"zero": f32(0), "one": f32(1), "guard": f32(1e-12), "size": i64([2, 3])}
    constants |= {"first": i64([0]), "last": i64([-1]), "start": i64([-99]), "end": i64([99])}
    check_pass("simplify", parse(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}", **constants), expected)


def test_adding_zeros_that_broadcast_is_no_identity():
    check_pass(
        "simplify", parse("(float[1,3] x) => (float[2,3] y) { y = Add(x, z) }", z=np.zeros((2, 3), np.float32)), "Add"
    )


def test_a_merged_reshape_writes_out_a_copied_dimension():
    text = "(float[1,2,3,4] x) => (float[1,6,2,2] y) { h = Reshape(x, a)  y = Reshape(h, b) }"
    check_pass("simplify", parse(text, a=i64([1, 6, 4, 1]), b=i64([0, 0, -1, 2])), "Reshape")


FLATTEN = """(float[N,2,3] x) => (float[N,6] y) <float[1,2,3] h> {
    h = Relu(x)  s = Shape(h)  n = Gather(s, first)  to = Concat <axis=0> (n, rest)  y = Reshape(h, to)
}"""


def test_a_dynamic_batch_stays_dynamic_whatever_stored_shapes_say():
    check_pass("simplify", parse(FLATTEN, first=i64([0]), rest=i64([-1])), "Relu Shape Gather Concat Reshape")


def test_a_pinned_shape_folds_the_arithmetic_and_reaches_the_output():
    result, _ = transform(
        parse(FLATTEN, first=i64([0]), rest=i64([-1])), "simplify", shapes={"x": "4x2x3"}, verify=True
    )
    assert ops(result) == ["Relu", "Reshape"]
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [4, 6]


@pytest.mark.parametrize("pick", ["Gather(s, one)", "Slice(s, one, two)"])
def test_static_sizes_of_a_dynamic_tensor_fold(pick):
    text = f"(float[N,5] x) => (float[N,5] y) {{ s = Shape(x)  n = {pick}  c = Cast <to=1> (n)  y = Div(x, c) }}"
    check_pass("simplify", parse(text, one=i64([1]), two=i64([2])), "Div")


def test_folding_does_not_blow_the_file_up():
    model = parse(
        "(float[1,512] x) => (float[512,512] y) { e = Expand(row, to)  y = Mul(x, e) }",
        row=noise(512),
        to=i64([512, 512]),
    )
    assert check_pass("simplify", model, "Expand Mul", declines="would add 1,022 KiB").ByteSize() < 4096
    check_pass({"simplify": {"max_growth": 2**21}}, model, "Mul")


def test_many_small_folds_share_one_allowance():
    body = " ".join(f"e{i} = Expand(c{i}, to)  h{i + 1} = Add(h{i}, e{i})" for i in range(20))
    constants = {f"c{i}": f32(i + 1) for i in range(20)}
    result, _ = transform(
        parse(f"(float[4096] h0) => (float[4096] h20) {{ {body} }}", to=i64([4096]), **constants), "simplify"
    )
    assert 0 < ops(result).count("Expand") < 20
    assert result.ByteSize() < 80_000


def test_a_constant_that_cannot_be_computed_stays():
    text = "(float[1] x) => (float[1] y) { g = Gather(w, beyond)  y = Add(x, g) }"
    result, report = transform(parse(text, w=noise(3), beyond=i64([7])), "simplify")
    assert ops(result) == ["Gather", "Add"]
    assert "cannot compute it" in report.declines["g"]


def test_random_ops_are_neither_folded_nor_merged():
    text = "(float[2] x) => (float[2] y) { a = RandomNormalLike(w)  b = RandomNormalLike(w)  y = Sum(x, a, b) }"
    result, _ = transform(parse(text, w=noise(2)), "simplify", verify=True)
    assert ops(result) == ["RandomNormalLike", "RandomNormalLike", "Sum"]


def test_quantized_weights_stay_quantized():
    text = "(float[1,4] x) => (float[1,4] y) { w = DequantizeLinear(q, scale)  y = MatMul(x, w) }"
    check_pass("simplify", parse(text, q=np.eye(4, dtype=np.int8), scale=f32(0.1)), "DequantizeLinear MatMul")


def test_a_local_function_is_inlined_and_not_taken_for_its_namesake():
    model = parse(
        """(float[2,3] x) => (float[2,3] y) { y = custom.Relu <slope=0.5> (x) }
        <domain: "custom", opset_import: ["": 17]>
        Relu <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    )
    assert not check_pass("simplify", model, "LeakyRelu").functions


BRANCHES = """y = If(flag) <then_branch = t () => (float[2] a) { k = Neg(w)  a = Mul(alias, k) },
                            else_branch = e () => (float[2] b) { b = Sub(alias, w) }>"""


def test_a_constant_if_becomes_its_branch():
    text = f"(float[2] x) => (float[2] y) {{ alias = Identity(x)  {BRANCHES} }}"
    check_pass("simplify", parse(text, w=noise(2), flag=np.array(False)), "Sub")


@pytest.mark.parametrize("flag", [True, False])
def test_subgraphs_keep_what_they_capture(flag):
    model = parse(f"(float[2] x, bool flag) => (float[2] y) {{ alias = Identity(x)  {BRANCHES} }}", w=noise(2))
    result = check_pass("simplify", model, "If", feeds={"x": noise(2), "flag": np.array(flag)})
    assert [node.op_type for node in all_nodes(result.graph)] == ["If", "Mul", "Sub"]


def test_a_loop_state_that_grows_is_not_taken_as_static():
    model = parse(
        """(float[1] x) => (float[M] y) {
            y = Loop(trips, go, x) <body = body (int64 i, bool more, float[1] state) => (bool again, float[K] out) {
                again = Identity(more)  s = Shape(state)  n = Cast <to=1> (s)  out = Concat <axis=0> (state, n)
            }>
        }""",
        trips=i64(3),
        go=np.array(True),
    )
    result, _ = transform(model, "simplify")
    assert run(result, {"x": f32([9])})[0].tolist() == [9, 1, 2, 3]


def test_node_names_become_unique_and_addressable():
    model = parse("(float[2] x) => (float[2] y) { a = Relu(x)  b = Neg(a)  c = Abs(b)  d = Exp(c)  y = Tanh(d) }")
    for node, name in zip(model.graph.node, ["", "same", "same", "a,b'*", "/kept:0"], strict=True):
        node.name = name
    assert [node.name for node in transform(model, "simplify")[0].graph.node] == [
        "Relu_0",
        "same",
        "same_1",
        "a_b__",
        "/kept:0",
    ]


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("op", ["custom.Warp", "Warp_TRT"])
def test_plugin_ops_and_metadata_survive(op, opset):
    text = f"(float[2] x) => (float[2] y) {{ k = Neg(w)  h = {op} <taps=[1,2], gain=0.5> (x, k)  y = Relu(h) }}"
    model = parse(text, opset=opset, w=noise(2))
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    model.doc_string, model.model_version, model.graph.doc_string = "RGB", 7, "the graph"
    model.graph.node[2].metadata_props.add(key="scope", value="head")
    result, _ = transform(model, "simplify", verify=True)
    assert onnx.printer.to_text(result.graph.node[0]) == onnx.printer.to_text(model.graph.node[1])
    assert result.graph.node[1].metadata_props == model.graph.node[2].metadata_props
    assert {each.domain: each.version for each in result.opset_import}[""] == max(opset, 13)
    assert (result.metadata_props, result.doc_string, result.model_version) == (model.metadata_props, "RGB", 7)
    assert result.graph.doc_string == "the graph"
    np.testing.assert_array_equal(weights(result)["k"], -noise(2))


@pytest.mark.parametrize(
    ("opset", "body", "y", "expected"),
    [
        (11, "y = Softmax <axis=1> (x)", "1,2,4,4", "Flatten Softmax Reshape"),
        (9, "y = Clip <min=0.0, max=0.5> (x)", "1,2,4,4", "Clip"),
        (9, 'y = Upsample <mode="linear"> (x, up)', "1,2,12,12", "Resize"),
        (10, 'y = Resize <mode="nearest"> (x, up)', "1,2,12,12", "Resize"),
        (10, 'y = Resize <mode="nearest"> (x, down)', "1,2,2,2", "Resize"),
        (7, "y = Conv(x, w)", "1,64,2,2", "Conv"),
    ],
)
def test_old_opsets_are_raised(opset, body, y, expected):
    constants = {"up": f32([1, 1, 3, 3]), "down": f32([1, 1, 0.6, 0.6]), "w": noise(64, 2, 3, 3)}
    model = parse(f"(float[1,2,4,4] x) => (float[{y}] y) {{ {body} }}", opset=opset, ir_version=4, **constants)
    assert check_pass("simplify", model, expected).opset_import[0].version == 13


def test_an_opset_is_raised_although_an_outputs_rank_cannot_be_inferred():
    model = parse("(float[N,2] x, int64[K] to) => (float[A,B] y) { y = Reshape(x, to) }", opset=11)
    assert transform(model, "simplify")[0].opset_import[0].version == 13


@pytest.mark.parametrize(
    ("opset", "body", "y", "reason"),
    [
        (11, "y = Hardmax <axis=1> (x)", "1,2,4,4", "would change its meaning"),
        (10, "y = Resize(x, mixed)", "1,2,2,8", "both shrinks and enlarges"),
    ],
)
def test_an_opset_that_cannot_be_raised_exactly_stays(opset, body, y, reason):
    model = parse(f"(float[1,2,4,4] x) => (float[{y}] y) {{ {body} }}", opset=opset, mixed=f32([1, 1, 0.5, 2]))
    result, report = transform(model, "simplify", verify=True)
    assert result.opset_import[0].version == opset
    assert reason in report.notes[0]


def test_a_new_opset_is_lowered_for_an_old_target():
    model = parse("(float[2,3] x) => (float[2,1] y) { y = ReduceMean(x, axes) }", opset=18, axes=i64([1]))
    assert check_pass("simplify", model, "ReduceMean", target="orin-jp5").opset_import[0].version == 17


def test_a_branch_need_not_fit_shapes_that_never_take_it():
    model = parse(
        """(float[N,3] x) => (float[A,B] y) {
            n = Size(x)  single = Equal(n, three)
            y = If(single) <then_branch = t () => (float[A,B] r) { v = Squeeze(x, zero)  r = Unsqueeze(v, zero) },
                            else_branch = e () => (float[A,B] m) { m = Neg(x) }>
        }""",
        three=i64(3),
        zero=i64([0]),
    )
    assert ops(transform(model, "simplify", shapes={"x": [2, 3]}, verify=True)[0]) == ["Neg"]


def test_a_range_over_one_element_vectors_stays_loadable_once_its_shapes_are_known():
    model = parse(
        """(float[3] x) => (float[3] y) {
            end = Abs(one)  to = Slice(ones, zero, end)  n = Reshape(three, to)
            r = Range(start, n, step)  y = Add(x, r)
        }""",
        ones=i64([1, 1]),
        zero=i64([0]),
        one=i64([1]),
        three=f32(3),
        start=f32(0),
        step=f32(1),
    )
    check_pass("simplify", model, "Add")


@pytest.mark.parametrize(
    ("copies", "expected"),
    [
        ("t = Tile(u, repeats)", "ReduceMax TopK Reshape Gather"),
        ("t = Expand(u, full)", "ReduceMax TopK Reshape Gather"),
        ("c = Tile(u, repeats)  t = Mod(c, three)", "ReduceMax TopK Unsqueeze Tile Mod GatherElements"),
    ],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_detectors_best_rows_are_one_gather(copies, expected, batch):
    text = f"""(float[{batch},9,4] x) => (float[{batch},3,4] y) {{
        s = ReduceMax <axes=[2], keepdims=0> (x)  v, i = TopK(s, three)  u = Unsqueeze(i, last)
        {copies}  y = GatherElements <axis=1> (x, t)
    }}"""
    model = parse(text, three=i64([3]), last=i64([-1]), repeats=i64([1, 1, 4]), full=i64([batch, 3, 4]))
    check_pass("simplify", model, expected if batch == 1 else " ".join(ops(model)))  # each sample has rows of its own
