"""Loading by name: wrappers, rules, and accounting for every tensor on both sides."""

import numpy as np
import onnx
import pytest

from surgery import PassManager, SurgeryError
from tests.models import f32, i64, noise, ops, parse, weights
from tests.weights.nets import chain, error, export, load, loading, named, norm, saved, state, through

OLD, NEW = state(1), state(2)


def prefixed(tensors, prefix):
    return {prefix + name: array for name, array in tensors.items()}


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    ("in_the_model", "in_the_checkpoint"),
    [
        ("{}", "{}"),
        ("{}", "module.{}"),
        ("model_.{}", "{}"),
        ("model_.model_.{}", "_orig_mod.module.net.{}"),
        ("module.{}", "ema.{}"),
    ],
)
def test_wrappers_on_either_side(in_the_model, in_the_checkpoint, with_base):
    model = named(export(OLD), {name: in_the_model.format(name) for name in OLD})
    new = {in_the_checkpoint.format(name): array for name, array in NEW.items()}
    assert error(load(model, new, prefixed(OLD, "student.") if with_base else None), export(NEW)) == 0


@pytest.mark.parametrize("separator", ["_", "/"])
def test_other_separators(separator):
    model = named(export(OLD), {name: f"net.{name}".replace(".", separator) for name in OLD})
    assert error(load(model, NEW), export(NEW)) == 0


def test_a_name_that_ends_like_another_is_not_taken_for_it():
    model = chain(fc__weight=noise(4), head__fc__weight=noise(4, seed=1))
    new = {"module.fc.weight": noise(4, seed=2), "module.head.fc.weight": noise(4, seed=3)}
    assert [a.tolist() for a in weights(load(model, new)).values()] == [a.tolist() for a in new.values()]
    with pytest.raises(SurgeryError, match="not in the checkpoint"):
        load(chain(conv__weight=noise(4)), {"fc.weight": noise(4)})


def test_another_block_is_not_taken_for_a_missing_one_even_if_it_is_ignored():
    model = chain(body__0__weight=noise(4), head__0__weight=noise(4, seed=1))
    new = {"body.0.weight": noise(4, seed=2), "aux.0.weight": noise(4, seed=3)}
    with pytest.raises(SurgeryError, match=r"not in the checkpoint.*\n.*head.0.weight"):
        load(model, new, ignore="aux.*")
    with pytest.raises(SurgeryError, match=r"not in the model.*\n.*aux.0.weight"):
        load(model, {"aux.0.weight": noise(4)}, ignore="body.*")


def test_two_sets_of_weights_are_not_chosen_between():
    both = prefixed(NEW, "teacher.") | prefixed(state(3), "student.")
    with pytest.raises(SurgeryError, match=r"equally well under the prefixes '(teacher|student)\.'"):
        load(export(OLD), both)
    assert error(load(export(OLD), both, OLD, key="teacher"), export(NEW)) == 0
    assert error(load(export(OLD), both, ignore="teacher.*"), export(state(3))) == 0


def test_every_tensor_without_a_partner_is_listed():
    new = {name: array for name, array in NEW.items() if name != "fc.bias"}
    new |= {"aux.10.weight": noise(3), "aux.2.weight": noise(3, seed=1)}
    with pytest.raises(SurgeryError) as raised:
        load(export(OLD), new, ignore="axu.*")
    lines = str(raised.value).split("\n")
    assert lines[1:6] == [
        "In the model and not in the checkpoint (1):",
        "    fc.bias [5]",
        "In the checkpoint and not in the model (2):",
        "    aux.2.weight [3]",
        "    aux.10.weight [3]",
    ]
    assert "'axu.*' ignores nothing" in lines[6]
    assert error(load(export(OLD), new, ignore=["aux.*", "fc/bias"]), export(NEW | {"fc.bias": OLD["fc.bias"]})) == 0


@pytest.mark.parametrize("base", [None, prefixed(OLD, "net.")])
def test_ignoring_a_tensor_keeps_its_weight(base):
    result = load(export(OLD), prefixed(NEW, "net."), base, ignore="net.fc.*")
    assert error(result, export(NEW | {name: OLD[name] for name in ("fc.weight", "fc.bias")})) == 0


def test_a_whole_block_that_the_export_lacks_may_be_ignored_with_its_batchnorm():
    new = NEW | {"aux.0.weight": noise(4, 4, 1, 1), **norm("aux.1", 4, 9)}
    assert error(load(export(OLD), new, ignore="aux.*"), export(NEW)) == 0


def test_rules_rename_the_checkpoints_tensors():
    new = {name.replace("fc.bias", "offset").replace("bn", "norm"): array for name, array in NEW.items()}
    rules = {"map": {"offset": "fc.bias", "gone": "x"}, "regex": {r"norm(\d)": r"bn\1"}}
    result = PassManager([loading(new, **rules)], verify=False).run(export(OLD))
    assert result.reports[0].changes["loaded a weight"] == len(NEW) - 1
    assert "The rule for 'gone' matches no tensor" in result.reports[0].notes[0]
    with pytest.raises(SurgeryError, match="would rename both"):
        load(export(OLD), NEW, regex={r"bn\d": "bn"})


def test_the_graphs_own_constants_need_no_tensor():
    text = (
        "(float[2,4] x) => (float[8] y) { a = Mul(x, w)  b = Mul(a, half)  c = Add(b, val_3)  y = Reshape(c, shape) }"
    )
    model = parse(text, w=noise(4), half=f32(0.5), val_3=np.ones(4, "f"), shape=i64([-1]))
    got = weights(load(model, {"w": noise(4, seed=1)}))
    assert got.pop("w").tolist() == noise(4, seed=1).tolist()
    assert [a.tolist() for a in got.values()] == [0.5, [1, 1, 1, 1], [-1]]


def test_a_tied_tensor_is_accounted_for_while_it_is_tied():
    model, new = chain(embed__weight=noise(4)), noise(4, seed=1)
    assert weights(load(model, {"embed.weight": new, "head.weight": new}))["embed.weight"].tolist() == new.tolist()
    with pytest.raises(SurgeryError, match=r"merged them.*\n.*head.weight"):
        load(model, {"embed.weight": new, "head.weight": -new}, {"embed.weight": noise(4), "head.weight": noise(4)})


@pytest.mark.parametrize("with_base", [False, True])
def test_parameters_that_pytorch_stored_once_part_when_they_differ(with_base):
    text = """(float[2,4] x) => (float[2,4] y) {
        b = Identity(a)  c = Identity(a)  p = Mul(x, a)  q = Add(p, b)  y = Mul(q, c)
    }"""
    model = named(parse(text, a=np.ones(4, "f")), {name: f"{name}.weight" for name in "abc"})
    new = {"a.weight": noise(4), "b.weight": np.ones(4, "f"), "c.weight": noise(4)}
    result = load(model, new, dict.fromkeys(new, np.ones(4, "f")) if with_base else None)
    assert {name: a.tolist() for name, a in weights(result).items()} == {
        "a.weight": noise(4).tolist(),
        "b.weight": [1] * 4,
    }
    assert ops(result).count("Identity") == 1
    with pytest.raises(SurgeryError, match=r"not in the checkpoint.*\n.*b.weight"):
        load(model, {"a.weight": noise(4), "c.weight": noise(4)})


def test_weights_in_subgraphs_and_constant_nodes_load():
    def model(first, second):
        first, second = (",".join(map(str, each.tolist())) for each in (first, second))
        return parse(f"""(float[2] x) => (float[2] y) {{
            slope = Constant <value = float[2] {{{first}}}> ()   h = PRelu(x, slope)
            yes = Constant <value = bool {{1}}> ()
            y = If (yes) <then_branch = a () => (float[2] p) <float[2] inner = {{{second}}}> {{ p = Add(h, inner) }},
                          else_branch = b () => (float[2] q) {{ q = Neg(h) }}>
        }}""")

    new = {"slope": f32([3, 4]), "inner": f32([5, 7])}
    assert error(load(model(f32([1, 2]), f32([2, 1])), new), model(*new.values())) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (noise(4), noise(5), r"\[4\] against \[5\]"),
        (noise(2, 4), noise(4, 2), "transposed"),
        (noise(4), noise(2, 2), r"\[4\] against \[2, 2\]"),
        (noise(4), f32([1, np.nan, 2, 3]), "not finite"),
        (noise(4), np.full(4, 1e300), "not finite in float32"),
        (noise(4), np.arange(4), "int64 for float32"),
        (noise(4), np.array(list("abcd")), "does not hold real numbers"),
    ],
)
def test_a_tensor_that_does_not_fit(old, new, message):
    with pytest.raises(SurgeryError, match=message):
        load(chain(w=old), {"w": new})


def test_stale_quantization_scales_are_not_kept_in_silence():
    text = "(float[2,4] x) => (float[2,4] y) { q = QuantizeLinear(w, s)  d = DequantizeLinear(q, s)  y = Mul(x, d) }"
    with pytest.raises(SurgeryError, match=r"not in the checkpoint.*\n    s "):
        load(parse(text, w=noise(4), s=f32(0.1)), {"w": noise(4, seed=1)})


def test_a_renamed_model_loads_under_either_set_of_names():
    renamed = through(export(OLD), {"rename-initializers": {"regex": {r"^(conv|bn)(\d)": r"stage\2.\1"}}})
    assert error(load(renamed, NEW), export(NEW)) == 0
    assert (
        error(
            load(
                renamed,
                weights(through(export(NEW), {"rename-initializers": {"regex": {r"^(conv|bn)(\d)": r"stage\2.\1"}}})),
            ),
            export(NEW),
        )
        == 0
    )
    swapped = through(chain(p=noise(4), q=noise(4, seed=1)), {"rename-initializers": {"map": {"p": "q", "q": "p"}}})
    with pytest.raises(SurgeryError, match="fits either set"):
        load(swapped, {"p": noise(4), "q": noise(4, seed=2)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["new.npz", "-o", "new.npz"], "both a checkpoint and the output"),
        (["nwe.npz", "-o", "out.onnx"], "Did you mean 'new.npz'"),
        (["new.npz", "-o", "out.onnx", "--map", "w"], "not NAME=VALUE"),
        (["new.npz", "-o", "out.onnx", "--epsilon", "1e-3"], "Give 'base' too"),
        (["net.onnx", "-o", "out.onnx"], "not a checkpoint of a known kind"),
    ],
)
def test_mistakes_on_the_command_line_lose_nothing(surgery, files, flags, message):
    saved("new", weights(onnx.load("net.onnx")))
    before, done = files(), surgery("weights", "load", "net.onnx", *flags)
    assert (done.status, files()) == (2, before)
    assert message in done.err
