import pytest

from surgery import PassManager
from tests.models import f32, i64, noise, parse, transform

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


def test_share_counts_multiply_adds():
    model = parse(f"{FOUR} {{ a = Conv(x, w) y = MatMul(a, m) }}", w=noise(4, 4, 1, 1), m=noise(8, 8))
    assert place(model).dla_mac_share == pytest.approx(4 / (4 + 8))


def test_a_pattern_pins_nodes_to_the_gpu():
    model = parse(f"{FOUR} {{ a = Relu(x) head1 = Tanh(a) head2 = Abs(head1) y = Relu(head2) }}")
    placement = place(model, {"place-layers": {"gpu": ["head*"]}})
    assert (devices(placement), placement.segments) == ("dla gpu gpu dla", 2)
    assert [place.name for place in placement.nodes if place.pinned] == ["head1", "head2"]
    _, report = transform(model, {"place-layers": {"gpu": ["haed1"]}})
    assert report.notes == ["The pattern 'haed1' matches no node. Did you mean 'head1'?"]


def test_a_node_kept_in_fp32_leaves_the_dla():
    model = parse(f"{FOUR} {{ a = Conv(x, w) b = Tanh(a) y = Conv(b, w) }}", w=noise(4, 4, 1, 1))
    placement = place(model, {"convert-dtype": {"to": "fp16", "keep_fp32": ["b"]}}, "place-layers")
    found = {place.name: (place.device, place.reason) for place in placement.nodes}
    assert (found["a"], found["b"]) == (("dla", ""), ("gpu", "it computes in FP32"))


@pytest.mark.parametrize(("target", "expected"), [("orin-jp6", "dla"), ("orin-jp7", "gpu"), ("gpu", "gpu")])
def test_an_fp32_model_reaches_the_dla_only_in_a_weakly_typed_build(target, expected):
    assert devices(place(parse(f"{FOUR} {{ y = Relu(x) }}"), target=target)) == expected


def test_explicit_quantization_keeps_the_whole_model_off_the_dla():
    text = f"{FOUR} {{ q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Relu(d) }}"
    assert devices(place(parse(text, s=f32(0.1)))) == "gpu gpu gpu"


def test_the_summary_says_that_it_is_a_prediction():
    summary = place(parse(f"{FOUR} {{ a = Relu(x) y = Erf(a) }}")).summary()
    assert summary == {
        "predicted": True,
        "target": "orin-jp6",
        "segments": 1,
        "dla_mac_share": 1.0,
        "nodes": [
            {"name": "a", "op": "Relu", "device": "dla"},
            {"name": "y", "op": "Erf", "device": "gpu", "reason": "the DLA has no Erf layer", "evidence": "documented"},
        ],
    }
