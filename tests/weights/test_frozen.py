import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from surgery import Observer, PassManager, SurgeryError, VerificationError
from surgery.graph import rewrite
from surgery.pipeline.settings import default_passes
from tests.models import f32, i64, noise, ops, parse, weights
from tests.weights.nets import chain, error, export, load, named, saved, state, through

OLD, NEW = state(1), state(2)


def same_bytes(model, source, *names):
    before, after = (
        {tensor.name: tensor.SerializeToString() for tensor in each.graph.initializer} for each in (source, model)
    )
    return all(after.get(name) == before[name] for name in names)


@pytest.mark.parametrize("precision", ["keep", "fp16", "bf16"])
@pytest.mark.parametrize("name", weights(export(OLD)))
def test_no_default_pass_changes_a_frozen_weight(name, precision):
    model = export(OLD)
    result = through(model, *default_passes(precision), frozen=name, verify=True)
    assert same_bytes(result, model, name)
    assert any(name in node.input for node in result.graph.node)
    assert name == "fc.bias" or not same_bytes(through(model, *default_passes(precision)), model, name)


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7", "gpu"])
def test_int8_leaves_its_layer_alone(target):
    np.savez("data.npz", x=noise(24, 4, 5, 5))
    model, names = export(OLD, "dynamo"), ("conv1.weight", "conv1.weight_bias")
    passes = default_passes("int8", target, min_snr=5)
    result = PassManager(passes, target=target, data="data.npz", frozen="conv1.*").run(model)
    assert same_bytes(ir.to_proto(result.model), model, *names)
    assert "e" in result.int8.int8_nodes
    assert "b" not in result.int8.int8_nodes
    assert "b" in {node for nodes in result.frozen.cost.values() for node in nodes}


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("a = Relu(x)  y = Add(a, k)", {"k": np.zeros(4, "f")}),
        ("t = Neg(k)  y = Add(x, t)", {"k": noise(4)}),
        ("a = Mul(x, j)  b = Mul(x, k)  y = Add(a, b)", {"j": noise(4), "k": noise(4)}),
        ("y = Div(x, k)", {"k": f32(3)}),
        ("y = Gather <axis=3> (x, k)", {"k": i64([3, 1, 0, 2])}),
        ("i = Identity(k)  y = Conv(x, i)", {"k": noise(4, 4, 1, 1)}),
        ("c = Conv(x, w)  y = Mul(c, k)", {"w": noise(4, 4, 1, 1), "k": noise(4, 1, 1)}),
        ("c = Conv(x, k)  d = Conv(x, k)  e = Mul(d, g)  y = Add(c, e)", {"k": noise(4, 4, 1, 1), "g": f32(2)}),
        ("p = Pad(x, n, k)  y = Conv(p, w)", {"n": i64([0, 0, 1, 1] * 2), "k": f32(0), "w": noise(4, 4, 3, 3)}),
        ("c = Cast <to=1> (k)  y = Add(x, c)", {"k": noise(4).astype(np.float16)}),
    ],
)
@pytest.mark.parametrize("opset", [11, 17])
def test_each_way_to_lose_a_constant(body, constants, opset):
    model = parse(f"(float[1,4,4,4] x) => (float[1,4,4,4] y) {{ {body} }}", opset=opset, **constants)
    result = through(model, *default_passes(), frozen="k", verify=True)
    assert same_bytes(result, model, "k")
    assert any("k" in node.input for node in result.graph.node)


def test_only_the_shape_of_a_frozen_weight_may_be_folded():
    model = parse("(float[4] x) => (float[4] y) { s = Shape(k)  r = Reshape(x, s)  y = Add(r, k) }", k=noise(4))
    assert ops(through(model, "simplify", frozen="k")) == ["Add"]


@pytest.mark.parametrize("pattern", ["net.conv1.*", "stem.*", "stem/weight"])
def test_a_pattern_matches_the_original_name_or_one_that_a_later_pass_gives(pattern):
    model = named(export(OLD), {name: f"net.{name}" for name in OLD})
    renames = [{"rename-initializers": rule} for rule in ({"strip_prefix": "net."}, {"regex": {"^conv1": "stem"}})]
    result = through(model, "fold-batchnorm", *renames, "convert-dtype", frozen=pattern)
    assert weights(result)["stem.weight"].tobytes() == OLD["conv1.weight"].tobytes()
    assert ops(result).count("BatchNormalization") == 1


def test_the_original_name_still_matches_in_a_later_run():
    renamed = through(export(OLD), {"rename-initializers": {"regex": {"^conv1": "stem"}}})
    assert same_bytes(through(renamed, "fold-batchnorm", frozen="conv1.*"), renamed, "stem.weight")


@pytest.mark.parametrize("base", [None, OLD])
def test_no_load_replaces_it(base):
    kept = {name: array for name, array in OLD.items() if name.startswith("bn1")}
    assert error(load(export(OLD), NEW, base, frozen="bn1.*"), export(NEW | kept)) == 0
    lacking = {name: array for name, array in NEW.items() if name not in kept}
    assert error(load(export(OLD), lacking, base, frozen="bn1.*"), export(NEW | kept)) == 0


def test_weights_load_says_what_it_left(surgery):
    onnx.save(export(OLD), "net.onnx")
    done = surgery("weights", "load", "net.onnx", saved("new", NEW), "-o", "out.onnx", "--frozen", "fc/*")
    assert "fc.bias is not loaded because" in done.out
    assert "Changes that this prevented: 2 in load-weights" in done.out
    assert same_bytes(onnx.load("out.onnx"), export(OLD), "fc.weight", "fc.bias")


def test_a_folded_layer_is_frozen_whole_by_its_tensors_names():
    model, kept = (
        export(OLD, "torchscript"),
        {name: a for name, a in OLD.items() if name[:5] in ("conv1", "bn1.w", "bn1.b", "bn1.r")},
    )
    for patterns in (["conv1.*", "bn1.*"], ["onnx::Conv_9", "onnx::Conv_10"]):
        result = load(model, NEW, OLD, frozen=patterns)
        assert same_bytes(result, model, "onnx::Conv_9", "onnx::Conv_10")
        assert error(result, export(NEW | kept)) < 1e-5
    for half in ("conv1.*", "bn1.*", "onnx::Conv_10"):
        with pytest.raises(SurgeryError, match="only some are frozen"):
            load(model, NEW, OLD, frozen=half)


def test_an_identity_copy_is_frozen_separately_from_its_source():
    text = "(float[2,4] x) => (float[2,4] y) { b = Identity(a)  p = Mul(x, a)  y = Add(p, b) }"
    model = named(parse(text, a=np.ones(4, "f")), {"a": "a.weight", "b": "b.weight"})
    for frozen, other in (("a.weight", "b.weight"), ("b.weight", "a.weight")):
        result = weights(load(model, {"a.weight": noise(4), "b.weight": noise(4)}, frozen=frozen))
        assert (result[frozen].tolist(), result[other].tolist()) == ([1] * 4, noise(4).tolist())


def nudge(model):
    value = model.graph.initializers["w"]
    value.const_value = ir.tensor(np.nextafter(value.const_value.numpy(), np.float32(9)))


def bypass(model):
    old = model.graph.initializers["w"]
    model.graph.register_initializer(new := ir.val("other", const_value=ir.tensor(old.const_value.numpy() + 1e-7)))
    old.replace_all_uses_with(new)


@pytest.mark.parametrize(("edit", "message"), [(nudge, "changed"), (bypass, "took")])
@pytest.mark.parametrize("effect", ["exact", "changes"])
def test_a_users_pass_that_changes_one_fails_the_run(edit, message, effect):
    with pytest.raises(VerificationError, match=f"Pass '{edit.__name__}' {message} the frozen weight 'w'"):
        through(chain(w=noise(4)), {edit: {"effect": effect}}, frozen="w")


def test_a_users_pass_may_rename_one_and_rebuild_the_graph():
    pytest.importorskip("onnx_graphsurgeon")

    def rename(graph):
        graph.tensors()["conv1.weight"].name = "kernel"

    result = through(export(OLD), rename, *default_passes(), frozen="conv1.weight")
    assert weights(result)["kernel"].tobytes() == OLD["conv1.weight"].tobytes()


@pytest.mark.parametrize("step", ["simplify", "fold-batchnorm"])
def test_the_check_does_not_rely_on_the_rules(step, monkeypatch):
    monkeypatch.setattr(rewrite, "frozen_among", lambda *_: None)
    with pytest.raises(VerificationError, match=f"Pass '{step}' took the frozen weight"):
        through(export(OLD), step, frozen=["fc.weight", "conv1.weight"])


def test_the_bytes_are_read_again_at_the_end():
    array = noise(4, 1024)
    model = ir.from_proto(parse("(float[4,1024] x) => (float[4,1024] y) { y = Add(x, w) }", w=array))
    model.graph.initializers["w"].const_value = ir.tensor(array)

    class Meddler(Observer):
        def finished(self, report):
            array[0, 0] += 1

    with pytest.raises(VerificationError, match="The run changed the frozen weight 'w'"):
        PassManager(["simplify"], frozen="w", verify=False).run(model, Meddler())


def test_extract_may_cut_one_off():
    assert "fc.bias" not in weights(through(export(OLD), {"extract": {"outputs": "c"}}, frozen="fc.*"))


def test_the_run_reports_the_cost_and_a_pattern_that_matches_nothing(surgery):
    onnx.save(export(OLD), "net.onnx")
    Path("p.yaml").write_text('input: net.onnx\noutput: out.onnx\nfrozen: ["conv1.*", "cnov2.*"]\n')
    done = surgery("run", "p.yaml")
    assert "'cnov2.*' matches no weight, so it protects nothing. The nearest: 'conv2." in done.out
    assert (
        "Frozen: 1 weight, checked byte for byte. Changes that this prevented: 1 in fold-batchnorm, 1 in convert"
        in done.out
    )
    frozen = json.loads(Path("out.manifest.json").read_text())["frozen"]
    assert (list(frozen["weights"]), frozen["gpu_nodes"]) == (["conv1.weight"], ["a", "b"])  # the two fuse
    assert {name: list(nodes) for name, nodes in frozen["cost"].items()} == {
        "fold-batchnorm": ["b"],
        "convert-dtype": ["a"],
    }
    assert frozen["mac_share"] == pytest.approx(3600 / 7700, abs=1e-3)
