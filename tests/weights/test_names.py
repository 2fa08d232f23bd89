"""Restoring names from a checkpoint, and merging copies."""

import numpy as np
import onnx
import pytest

from surgery import SurgeryError
from tests.models import check_pass, noise, parse, transform, weights
from tests.weights.nets import chain, error, export, load, loading, named, saved, state, through

OLD, NEW = state(1), state(2)


def restoring(tensors, **options):
    return {"rename-initializers": {"checkpoint": saved("old", tensors), **options}}


def test_mangled_and_made_up_names_become_the_checkpoints_exactly():
    tensors = {"layer1.0/conv.weight": noise(4, 4), "tower/2.fc_a.weight": noise(4, 4, seed=1), "b": noise(4)}
    text = "(float[2,4] x) => (float[2,4] y) { p = MatMul(x, layer1_0_conv_weight)  q = MatMul(p, m)  y = Add(q, c) }"
    first, second, bias = tensors.values()
    model = named(parse(text, layer1_0_conv_weight=first, m=second.T, c=bias[None]), {"m": "onnx::MatMul_123"})
    result, _ = transform(model, restoring(tensors), verify=True)
    assert list(weights(result)) == list(tensors)
    assert error(result, model) == 0


def test_a_restored_name_remembers_that_its_weight_is_transposed():
    def model(tensors):
        return named(chain("MatMul", w=tensors["fc.weight"].T), {"w": "onnx::MatMul_1"})

    old, new = {"fc.weight": noise(4, 4)}, {"fc.weight": noise(4, 4, seed=1)}
    renamed = through(model(old), restoring(old))
    assert error(load(renamed, new), model(new)) == 0
    by_rule = through(model(old), {"rename-initializers": {"map": {"onnx::MatMul_1": "fc.weight"}}})
    with pytest.raises(SurgeryError, match="transposed"):
        load(by_rule, new)


@pytest.mark.parametrize("form", ["torchscript", "dynamo"])
def test_a_folded_weight_never_has_the_raw_tensors_name(form):
    renamed = through(export(OLD, form), restoring(OLD))
    folded = [f"{name}.folded" for name in ("conv1.weight", "bn1.bias", "conv2.weight", "conv2.bias")]
    assert list(weights(renamed)) == [*folded, "fc.weight", "fc.bias"]
    assert error(load(renamed, NEW, OLD), export(NEW)) < 1e-5


def test_ambiguous_matches_are_reported_and_a_mangled_name_settles_one():
    tensors = dict.fromkeys(("a.weight", "b.weight", "c.weight"), noise(4)) | {"d.bias": np.zeros(4, "f")}
    model = chain(p=noise(4), b_weight=noise(4), z=np.zeros(4, "f"), other=noise(4, seed=1))
    result, report = transform(model, restoring(tensors))
    assert list(weights(result)) == ["p", "b.weight", "z", "other"]
    assert "ambiguous: it may be 'a.weight' or 'b.weight', or 1 more" in report.declines["p"]
    assert "one repeated number" in report.declines["z"]
    assert "nothing in old.npz gives its numbers" in report.declines["other"]


def test_two_copies_of_one_tensor_do_not_collide():
    matrix = noise(4, 4)
    result, report = transform(chain("MatMul", p=matrix.T, q=matrix, r=matrix), restoring({"tied.weight": matrix}))
    assert list(weights(result)) == ["tied.weight.transposed", "tied.weight", "r"]
    assert "made of the same tensor" in report.declines["r"]


def test_the_wrong_checkpoint_renames_nothing_and_says_so():
    result, report = transform(export(OLD, "torchscript"), restoring(NEW))
    assert list(weights(result)) == list(weights(export(OLD, "torchscript")))
    assert "No weight has the numbers of a tensor in old.npz" in report.notes[0]


def test_rules_and_the_separator_follow_the_restored_names_into_subgraphs():
    model = parse("""(float[2] x, bool c) => (float[2] y) {
        y = If (c) <then_branch = a () => (float[2] p) <float[2] val_1 = {1.5, 2.5}> { p = Add(x, val_1) },
                    else_branch = b () => (float[2] q) { q = Mul(x, w) }>
    }""", w=noise(2))  # fmt: skip
    tensors = {"net.block.0.bias": np.array([1.5, 2.5], "f"), "net.block.0/gain": noise(2)}
    result, _ = transform(model, restoring(tensors, strip_prefix="net.", separator="/"), verify=True)
    then, otherwise = (attribute.g for attribute in result.graph.node[0].attribute)
    assert (then.initializer[0].name, otherwise.node[0].input[1]) == ("block/0/bias", "block/0/gain")


def test_a_separator_that_changes_nothing_is_reported():
    assert "changes no name" in transform(chain(a_b=noise(4)), {"rename-initializers": {"separator": "/"}})[1].notes[0]


def test_copies_merge_under_the_best_name():
    model = named(chain(a=noise(4), w_1=noise(4), w=noise(4), v=noise(4, seed=1)), {"a": "onnx::Add_7"})
    assert list(weights(check_pass("dedupe-initializers", model, "Add Add Add Add"))) == ["w", "v"]


def test_zeros_merge_only_where_a_name_says_that_they_are_copies():
    zeros = np.zeros(4, "f")
    result, report = transform(chain(a__bias=zeros, b__bias=zeros, a__bias_1=zeros), "dedupe-initializers")
    assert list(weights(result)) == ["a.bias", "b.bias"]
    assert "only by chance" in report.declines["b.bias"]


def test_the_same_bytes_in_another_type_or_shape_are_no_copy():
    text = "(float[4] x) => (float[1,4] y) { c = Cast <to=1> (i)  p = Add(x, c)  q = Add(p, f)  y = Add(q, r) }"
    model = parse(text, i=noise(4).view(np.int32), f=noise(4), r=noise(4)[None])
    assert len(weights(check_pass("dedupe-initializers", model, "Cast Add Add Add"))) == 3


def model_of(first, second, third):
    text = "(float[2,4] x) => (float[2,4] y) { p = Mul(x, a)  q = Add(p, b)  r = Mul(q, c)  y = Sub(r, b) }"
    return named(parse(text, a=first, b=second, c=third), {name: f"net.{name}.weight" for name in "abc"})


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("rename", [False, True])
def test_parameters_that_are_equal_today_load_separately_tomorrow(with_base, rename):
    names = [f"net.{name}.weight" for name in "abc"]
    old, new = dict.fromkeys(names, noise(4)), dict(zip(names, (noise(4, seed=n) for n in (1, 2, 1)), strict=True))
    passes = ["dedupe-initializers", *[{"rename-initializers": {"strip_prefix": "net."}}] * rename]
    onnx.save(through(model_of(*old.values()), *passes), "merged.onnx")
    assert len(weights(onnx.load("merged.onnx"))) == 1
    step = loading(new, old if with_base else None)
    for result in (through("merged.onnx", step), through(model_of(*old.values()), *passes, step)):
        assert error(result, model_of(*new.values())) == 0
        assert len(weights(result)) == 2  # those that are still equal stay merged


def test_pytorchs_identity_copies_merge_and_unmerge():
    text = "(float[2,4] x) => (float[2,4] y) { b = Identity(a)  p = Mul(x, a)  y = Add(p, b) }"
    model = named(parse(text, a=np.ones(4, "f")), {"a": "a.weight", "b": "b.weight"})
    merged, new = (
        check_pass("dedupe-initializers", model, "Mul Add"),
        {"a.weight": noise(4), "b.weight": noise(4, seed=1)},
    )
    assert {name: a.tolist() for name, a in weights(load(merged, new)).items()} == {
        n: a.tolist() for n, a in new.items()
    }


def test_an_alias_is_frozen_alone():
    model, new = model_of(*[noise(4)] * 3), {f"net.{name}.weight": noise(4, seed=1) for name in "abc"}
    assert list(weights(through(model, "dedupe-initializers", frozen="*.b.*"))) == ["net.a.weight", "net.b.weight"]
    result = load(through(model, "dedupe-initializers"), new, frozen="*.b.*")
    assert error(result, model_of(noise(4, seed=1), noise(4), noise(4, seed=1))) == 0


def test_aliases_whose_consumers_have_been_edited_since_are_not_guessed_at():
    merged = named(through(model_of(*[noise(4)] * 3), "dedupe-initializers"), {"q": "edited"})
    with pytest.raises(SurgeryError, match="cannot be separated again"):
        load(merged, {f"net.{name}.weight": noise(4, seed=1) for name in "abc"})


def test_a_branchs_copy_merges_into_the_outer_weight_but_not_into_another_branchs():
    def model(**outer):
        return parse("""(float[2] x, bool c) => (float[2] y) {
            h = Add(x, k)
            y = If (c) <then_branch = a () => (float[2] p) <float[2] u = {1.5, 2.5}> { p = Add(h, u) },
                        else_branch = b () => (float[2] q) <float[2] v = {1.5, 2.5}> { q = Mul(h, v) }>
        }""", **outer)  # fmt: skip

    for outer, left in (([1.5, 2.5], 0), ([1, 2], 1)):
        result = check_pass("dedupe-initializers", model(k=np.array(outer, "f")), "Add If")
        assert [len(each.g.initializer) for each in result.graph.node[1].attribute] == [left, left]
