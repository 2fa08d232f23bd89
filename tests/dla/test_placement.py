import itertools

import numpy as np
import pytest

from surgery import PassManager, RequirementError
from surgery.commands.summary import describe_placement
from tests.models import ALL_ON_THE_DLA, f32, i64, noise, parse, transform

FOUR = "(float[1,4,8,8] x) => (float[1,4,8,8] y)"


def place(model, *passes, **settings):
    return PassManager(list(passes or ["place-layers"]), verify=False, **settings).run(model).placement


def devices(placement):
    return " ".join(place.device for place in placement.nodes)


@pytest.mark.parametrize(
    ("body", "expected", "segments"),
    [
        ("a = Relu(x) y = Tanh(a)", "dla dla", 1),
        ("a = Erf(x) y = Exp(a)", "gpu gpu", 0),
        ("a = Relu(x) b = Erf(a) y = Tanh(b)", "dla gpu dla", 2),
        ("a = Relu(x) b = Erf(a) y = Add(a, b)", "dla gpu dla", 2),  # a skip over the GPU does not join the two
        ("a = Erf(x) b = Relu(x) y = Add(a, b)", "gpu dla dla", 1),
    ],
)
def test_segments(body, expected, segments):
    placement = place(parse(f"{FOUR} {{ {body} }}"))
    assert (devices(placement), placement.segments) == (expected, segments)


def test_only_casts_and_reshapes_at_the_edge_are_io():
    model = parse(
        """(uint8[256] x) => (float[256] y) {
            a = Cast <to=1> (x)  b = Reshape(a, four)  c = Relu(b)
            d = Reshape(c, flat) e = Reshape(d, four)  f = Relu(e)  y = Reshape(f, flat)
        }""",
        four=i64([1, 4, 8, 8]),
        flat=i64([256]),
    )
    assert devices(place(model)) == "io io dla gpu gpu dla io"


def test_share_counts_macs():
    model = parse(f"{FOUR} {{ a = Conv(x, w) y = MatMul(a, x) }}", w=noise(4, 4, 1, 1))
    assert place(model).dla_mac_share == pytest.approx(4 / (4 + 8))


def test_a_pattern_keeps_nodes_on_the_gpu():
    model = parse(f"{FOUR} {{ a = Relu(x) head1 = Tanh(a) head2 = Abs(head1) y = Relu(head2) }}")
    placement = place(model, {"place-layers": {"gpu": ["head*"]}})
    assert (devices(placement), placement.segments) == ("dla gpu gpu dla", 2)
    assert [place.name for place in placement.nodes if place.pinned] == ["head1", "head2"]
    _, report = transform(model, {"place-layers": {"gpu": ["haed1"]}})
    assert report.notes == ["The pattern 'haed1' matches no node. Did you mean 'head1'?"]


def test_a_node_kept_in_fp32_leaves_the_dla():
    model = parse(f"{FOUR} {{ a = Conv(x, w) b = Tanh(a) y = Conv(b, w) }}", w=noise(4, 4, 1, 1))
    placement = place(model, {"convert-dtype": {"to": "fp16", "keep_fp32": ["b"]}}, "place-layers")
    found = {place.name: (place.device, str(place.reason or "")) for place in placement.nodes}
    assert (found["a"], found["b"]) == (("dla", ""), ("gpu", "it computes in FP32"))


@pytest.mark.parametrize(("target", "expected"), [("orin-jp6", "dla"), ("orin-jp7", "gpu"), ("gpu", "gpu")])
def test_an_fp32_model_reaches_the_dla_only_in_a_weakly_typed_build(target, expected):
    assert devices(place(parse(f"{FOUR} {{ y = Relu(x) }}"), target=target)) == expected


def test_explicit_quantization_keeps_the_whole_model_off_the_dla():
    text = f"{FOUR} {{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Relu(d) }}"
    assert devices(place(parse(text, s=f32(0.1), z=np.int8(0)))) == "gpu gpu gpu"


def test_the_summary_says_that_it_is_a_prediction():
    summary = place(parse(f"{FOUR} {{ a = Relu(x) y = Erf(a) }}")).summary()
    assert summary == {
        "predicted": True,
        "target": "orin-jp6",
        "segments": 1,
        "dla_mac_share": 1.0,
        "loadables": 1,
        "nodes": [
            {"name": "a", "op": "Relu", "device": "dla"},
            {"name": "y", "op": "Erf", "device": "gpu", "reason": "the DLA has no Erf layer", "evidence": "observed"},
        ],
    }


def separated_convs(*filters):
    """Returns a model with one Conv for each number of filters, and an Erf after each Conv."""
    weights = {
        f"w{i}": noise(count, before, 1, 1) for i, (before, count) in enumerate(itertools.pairwise((4, *filters)))
    }
    body = " ".join(f"c{i} = Conv(e{i}, w{i}) e{i + 1} = Erf(c{i})" for i in range(len(filters)))
    return parse(f"(float[1,4,8,8] e0) => (float[1,{filters[-1]},8,8] e{len(filters)}) {{ {body} }}", **weights)


def pinned(placement):
    return [place.name for place in placement.nodes if place.pinned]


BETWEEN = parse(f"{FOUR} {{ a = Conv(x, w) b = Erf(a) c = Relu(b) d = Exp(c) y = Conv(d, w) }}", w=noise(4, 4, 1, 1))


def test_a_dla_subgraph_with_no_work_goes_to_the_gpu():
    placement = place(BETWEEN)
    assert (devices(placement), placement.segments, pinned(placement)) == ("dla gpu gpu gpu dla", 2, ["c"])
    assert "by the estimate" in placement.nodes[2].reason.text
    assert pinned(place(parse(f"{FOUR} {{ a = Erf(x) b = Relu(a) y = Exp(b) }}"))) == ["b"]


def test_a_small_share_of_the_work_stays_if_it_saves_the_gpu_more_than_its_reformatting():
    def model(layers):
        small = " ".join(f"a{i + 1} = Conv(a{i}, small)" for i in range(layers))
        text = f"(float[1,16,8,8] a0) => (float[1,2048,8,8] y) {{ {small} b = Erf(a{layers}) y = Conv(b, large) }}"
        return parse(text, small=noise(16, 16, 1, 1), large=noise(2048, 16, 1, 1))

    assert (pinned(place(model(1))), pinned(place(model(6)))) == (["a1"], [])


def test_the_user_can_keep_a_dla_subgraph():
    assert place(BETWEEN, {"place-layers": {"dla": "c"}}).segments == 3
    assert pinned(place(BETWEEN, {"place-layers": {"dla": "*", "gpu": "c"}})) == ["c"]
    assert transform(BETWEEN, {"place-layers": {"dla": "b"}})[1].notes == [
        "'dla' names b, which the DLA does not support."
    ]


def test_a_bound_on_gpu_nodes_outranks_the_cost_model():
    assert (
        pinned(place(BETWEEN, require={"max_gpu_nodes": 2})),
        pinned(place(BETWEEN, require={"max_gpu_nodes": 3})),
    ) == ([], ["c"])
    with pytest.raises(RequirementError, match="max_gpu_nodes is 1"):
        place(BETWEEN, require={"max_gpu_nodes": 1})


def test_past_16_loadables_those_that_gain_most_stay():
    """A wide 1x1 convolution has large tensors to reformat, and few MACs for them."""
    filters = [16] * 20
    filters[3] = filters[11] = 1024  # each slows two layers
    placement = place(separated_convs(*filters), ALL_ON_THE_DLA)
    assert (placement.segments, len(placement.loadables)) == (16, 16)
    assert pinned(placement) == ["c3", "c4", "c11", "c12"]
    assert "c12" not in pinned(place(separated_convs(*filters), {"place-layers": {"dla": "c1?"}}))


def test_parallel_branches_are_two_subgraphs_with_one_on_each_path():
    model = parse(
        f"{FOUR} {{ a = Erf(x) b = Exp(x) c = Conv(a, w) d = Conv(b, w) y = Div(c, d) }}", w=noise(4, 4, 1, 1)
    )
    assert (place(model).segments, place(model).loadables) == (1, (("c",), ("d",)))


def test_a_branch_that_is_ready_early_joins_the_subgraph_that_consumes_it():
    text = "(float[1,4,8,8] x, float[1,4,8,8] z) => (float[1,4,8,8] y)"
    model = parse(
        f"{text} {{ a = Conv(x, w) b = Erf(a) r = Relu(z) c = Add(b, r) y = Conv(c, w) }}", w=noise(4, 4, 1, 1)
    )
    assert place(model, ALL_ON_THE_DLA).loadables == (("a",), ("r", "c", "y"))


BODY = "(int64 i, bool go, float[1,4,8,8] s) => (bool on, float[1,4,8,8] t) { on = Identity(go) t = Conv(s, w) }"
BRANCH = "() => (float[1,4,8,8] t) { t = Conv(a, w) }"


def after_a_conv(body):
    """The Conv has 1024 MACs, and is on the DLA."""
    constants = {"w": noise(4, 4, 1, 1), "three": i64(3), "yes": np.array(True)}
    text = f"(float[1,4,8,8] x, int64 n, bool b) => (float[1,4,8,8] y) {{ a = Conv(x, w) {body} }}"
    return place(parse(text, opset=23, ir_version=10, **constants))


@pytest.mark.parametrize(
    ("body", "macs"),
    [
        ('y = Einsum <equation="bhqk,bhkd->bhqd"> (a, x)', 2048),
        ('y = Einsum <equation="...ij,...jk,...kl"> (a, x, x)', 4096),
        ('y = Einsum <equation="bhij,bhij->bhij"> (a, x)', 0),
        ("y = Attention(a, x, x)", 4096),
        (f"y = Loop <body = g {BODY}> (three, yes, a)", 3072),
        (f"y = If <then_branch = g {BRANCH}, else_branch = h {BRANCH.replace('Conv(a, w)', 'Relu(a)')}> (b)", 1024),
        ("y = Scan <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], "
         "body = g (float[1,8,8] s) => (float[1,8,8] t) { t = MatMul(s, s) }> (a)", 2048),
    ],
)  # fmt: skip
def test_share_counts_other_products_and_subgraphs(body, macs):
    placement = after_a_conv(body)
    assert (placement.dla_mac_share, placement.uncounted) == (pytest.approx(1024 / (1024 + macs)), ())


@pytest.mark.parametrize(
    "body", [f"y = Loop <body = g {BODY}> (n, yes, a)", "y = custom.Deform(a)", "p = custom.NMS(a) y = Conv(p, w)"]
)
def test_work_that_cannot_be_counted_is_said_to_be_unknown(body):
    placement = after_a_conv(body)
    assert (placement.summary()["uncounted_nodes"], placement.summary()["dla_mac_share"] < 1) == (["y"], True)
    assert "an unknown share of the MACs" in describe_placement(placement)
