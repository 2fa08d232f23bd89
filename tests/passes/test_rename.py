import pytest

from surgery import SurgeryError
from tests.models import check_pass, noise, parse, transform, weights


def named(*names):
    model = parse("(float[2] x) => (float[2] y) { h = Mul(x, a)  y = Add(h, b) }", a=noise(2), b=noise(2, seed=1))
    for node, tensor, name in zip(model.graph.node, model.graph.initializer, names, strict=True):
        node.input[1] = tensor.name = name
    return model


@pytest.mark.parametrize(
    ("old", "options", "new"),
    [
        (["model_.model_.w", "head.model_.w"], {"strip_prefix": "model_."}, ["w", "head.model_.w"]),
        (["a.b.a.w", "b.v"], {"strip_prefix": ["a.", "b."]}, ["w", "v"]),
        (["m.w", "m.v"], {"strip_prefix": "m.", "map": {"m.w": "kernel"}}, ["kernel", "v"]),
        (["layer1.w", "layer22.w"], {"regex": {r"layer(\d+)": r"block.\1"}}, ["block.1.w", "block.22.w"]),
    ],
)
def test_renames(old, options, new):
    assert list(weights(check_pass({"rename-initializers": options}, named(*old), "Mul Add"))) == new


def test_two_names_can_swap():
    result, _ = transform(named("p", "q"), {"rename-initializers": {"map": {"p": "q", "q": "p"}}}, verify=True)
    assert weights(result)["q"].tolist() == noise(2).tolist()


@pytest.mark.parametrize("names", [("m.w", "w"), ("m.w", "m.m.w"), ("m.h", "v"), ("m.x", "v"), ("m.y", "v")])
def test_a_collision_is_an_error(names):
    with pytest.raises(SurgeryError, match=f"collision.*'{names[0]}'"):
        transform(named(*names), {"rename-initializers": {"strip_prefix": "m."}})


def test_an_empty_name_is_an_error():
    with pytest.raises(SurgeryError, match="no name"):
        transform(named("m.", "v"), {"rename-initializers": {"strip_prefix": "m."}})


def test_a_rule_that_matches_nothing_is_reported():
    _, report = transform(named("weight", "v"), {"rename-initializers": {"map": {"wieght": "w"}}})
    assert "Did you mean 'weight'?" in report.notes[0]


def test_reaches_subgraphs_and_spares_outputs():
    model = parse(
        """(float[2] x, bool flag) => (float[2] y, float[2] m_out) {
            y = If(flag) <then_branch = t () => (float[2] a) <float[2] m_inner = {1, 2}> { a = Mul(x, m_inner) },
                          else_branch = e () => (float[2] b) { b = Sub(x, m_w) }>
        }""",
        m_w=noise(2),
        m_out=noise(2),
    )
    result = check_pass({"rename-initializers": {"strip_prefix": "m_"}}, model, "If", declines="output of the graph")
    assert [list(branch.g.node[0].input) for branch in result.graph.node[0].attribute] == [["x", "inner"], ["x", "w"]]
