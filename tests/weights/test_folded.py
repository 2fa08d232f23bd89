"""A new checkpoint for a model whose exporter folded, transposed or rearranged its weights."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from surgery import PassManager, SurgeryError
from tests.models import noise, parse, weights
from tests.weights.nets import NORM, error, export, fresh_norm, load, loading, named, norm, saved, state, through

OLD, NEW = state(1), state(2)
FOLDED = ["torchscript", "dynamo"]


def test_raw_tensors_written_by_name_corrupt_a_folded_model_and_that_is_rejected(surgery, files):
    model, wanted = export(OLD, "dynamo"), export(NEW, "plain")
    onnx.save(model, "net.onnx")
    for tensor in model.graph.initializer:
        if tensor.name in NEW:
            tensor.CopyFrom(numpy_helper.from_array(NEW[tensor.name], tensor.name))
    assert error(model, wanted) > 0.5  # valid, and garbage

    command = ["weights", "load", "net.onnx", saved("new", NEW), "-o", "out.onnx"]
    saved("old", OLD)
    for flags in ([], ["--ignore", "bn*", "--ignore", "*_bias", "--ignore", "val_7", "--ignore", "fc.weight"]):
        before, done = files(), surgery(*command, *flags)
        assert (done.status, files()) == (2, before)
        assert all(word in done.err for word in ("folded", "conv1.weight", "conv2.weight", "--base"))

    assert surgery(*command, "--base", "old.npz").status == 0
    assert error(onnx.load("out.onnx"), wanted) < 1e-5
    assert not Path("out.build.sh").exists()


@pytest.mark.parametrize("form", FOLDED)
@pytest.mark.parametrize("epsilon", [1e-5, 1e-3, 0.8, 3.7e-4, 0])
def test_the_weights_are_a_fresh_exports_whatever_the_epsilon(form, epsilon):
    got, wanted = weights(load(export(OLD, form, epsilon), NEW, OLD)), weights(export(NEW, form, epsilon))
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_allclose(got[name], array, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("form", FOLDED)
def test_an_fp16_export_takes_fp32_checkpoints(form):
    result = load(export(OLD, form, dtype=np.float16), NEW, OLD)
    assert {array.dtype for array in weights(result).values()} == {np.dtype("float16")}
    assert error(result, export(NEW, form, dtype=np.float16)) < 5e-3


@pytest.mark.parametrize("form", FOLDED)
def test_the_base_itself_changes_no_byte(form):
    model = export(OLD, form)
    assert list(load(model, OLD, OLD).graph.initializer) == list(model.graph.initializer)


@pytest.mark.parametrize("form", FOLDED)
def test_a_loaded_model_loads_again_from_its_last_checkpoint_only(form):
    once = load(export(OLD, form), NEW, OLD)
    assert error(load(once, state(3), NEW), export(state(3))) < 1e-5
    with pytest.raises(SurgeryError, match="exactly the checkpoint"):
        load(once, state(3), OLD)
    with pytest.raises(SurgeryError, match="--base"):
        load(once, state(3))


@pytest.mark.parametrize("form", [*FOLDED, "plain"])
@pytest.mark.parametrize("name", [name for name in OLD if "num_batches" not in name])
def test_a_base_that_is_off_in_one_number_is_rejected(form, name):
    base = OLD | {name: OLD[name].copy()}
    base[name].flat[2] *= 1.001
    with pytest.raises(SurgeryError, match="no derivation"):
        load(export(OLD, form), NEW, base)


def test_a_batchnorm_is_found_by_its_numbers_and_not_its_name():
    def crossed(tensors):
        return {
            name.replace("bn1", "bn_").replace("bn2", "bn1").replace("bn_", "bn2"): a for name, a in tensors.items()
        }

    assert error(load(export(OLD, "torchscript"), crossed(NEW), crossed(OLD)), export(NEW)) < 1e-5


def test_batchnorms_that_the_base_cannot_tell_apart_are_not_guessed():
    base = OLD | fresh_norm("bn1", 4) | fresh_norm("bn2", 4)
    model = export(base, "torchscript")
    with pytest.raises(SurgeryError, match=r"several possible sources.*\n.*'bn1'.* or .*'bn2'"):
        load(model, NEW, base)
    still_fresh = NEW | fresh_norm("bn1", 4) | fresh_norm("bn2", 4)
    assert error(load(model, still_fresh, base), export(still_fresh)) < 1e-5


def test_the_dynamo_exporters_scopes_tell_them_apart_and_a_bias_that_it_left_out_returns():
    base = OLD | fresh_norm("bn1", 4) | fresh_norm("bn2", 4)
    model = export(base, "dynamo")
    del model.graph.node[0].input[2], model.graph.initializer[1]
    for node, scope in ((model.graph.node[0], "bn1"), (model.graph.node[2], "bn2")):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=f"['', '{scope}', 'batch_norm']")
    assert error(load(model, NEW, base), export(NEW)) < 1e-5


def test_in_fp16_a_fresh_batchnorm_hides_in_weights_that_look_raw():
    base = OLD | fresh_norm("bn2", 4)
    model = export(base, "dynamo", dtype=np.float16)
    np.testing.assert_array_equal(weights(model)["conv2.weight"], OLD["conv2.weight"].astype(np.float16))
    with pytest.raises(SurgeryError, match="several possible sources"):
        load(model, NEW, base)


def test_an_epsilon_that_the_base_hides_is_asked_for_only_if_it_matters():
    base, small = (
        tensors | {"bn1.running_var": tensors["bn1.running_var"] * k} for tensors, k in ((OLD, 1e6), (NEW, 1e-3))
    )
    large, model = NEW | {"bn1.running_var": NEW["bn1.running_var"] * 1e6}, export(base, "torchscript", 1e-3)
    assert error(load(model, large, base), export(large, epsilon=1e-3)) < 1e-5
    with pytest.raises(SurgeryError, match="--epsilon"):
        load(model, small, base)
    assert error(load(model, small, base, epsilon="1e-3"), export(small, epsilon=1e-3)) < 1e-5


def test_an_ignored_batchnorm_is_folded_in_as_it_was():
    kept = {name: array for name, array in OLD.items() if name.startswith("bn1")}
    assert error(load(export(OLD, "dynamo"), NEW, OLD, ignore="bn1.*"), export(NEW | kept)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn1.running_var": -OLD["bn1.running_var"]}, "not finite in float32"),
        (
            {"conv2.weight": noise(4, 4, 1, 1)},
            r"changed shape.*\n.*conv2.weight \[4, 4, 3, 3\] against \[4, 4, 1, 1\]",
        ),
        ({"bn2.running_mean": None}, "not in the new checkpoint.*\n.*bn2.running_mean"),
        ({"aux.weight": noise(3)}, "not in the model.*\n.*aux.weight"),
    ],
)
def test_a_new_checkpoint_that_does_not_fit_the_base(change, message):
    with pytest.raises(SurgeryError, match=message):
        load(export(OLD, "torchscript"), {name: a for name, a in (NEW | change).items() if a is not None}, OLD)


@pytest.mark.parametrize("form", FOLDED)
def test_without_a_base_neither_rules_nor_a_stripped_checkpoint_get_raw_tensors_in(form):
    model = export(OLD, form)
    stored = list(weights(model))
    raw = {name: array for name, array in NEW.items() if not name.startswith("bn")} | {"shift": NEW["bn1.bias"]}
    pairs = dict(zip(("conv1.weight", "shift", "conv2.weight", "conv2.bias", "fc.weight"), stored, strict=False))
    if form == "dynamo":
        del pairs["shift"]
    with pytest.raises(SurgeryError, match=r"The exporter (computed|folded)") as error:
        load(model, raw, map=pairs, ignore=["shift", "*_bias"] if form == "dynamo" else [])
    assert {stored[0], stored[4]} <= set(str(error.value).split())


def test_a_folded_bias_is_not_loaded_raw_beside_a_kernel_that_is_kept():
    with pytest.raises(SurgeryError, match=r"folded into these weights \(1\):\n    conv2.bias"):
        load(export(OLD, "dynamo"), NEW, ignore=["bn*", "*weight*", "val_7"])


def test_tensors_taken_from_a_fresh_export_load_by_their_made_up_names():
    wanted = export(NEW, "torchscript")
    assert error(load(export(OLD, "torchscript"), weights(wanted)), wanted) == 0


def dense(matrix, name="fc.weight", producer=""):
    model = named(parse("(float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }", w=matrix), {"w": name})
    model.producer_name = producer
    return model


def test_a_square_weight_that_may_be_transposed_needs_the_base():
    old, new = noise(8, 8), noise(8, 8, seed=1)
    for model, tensor in ((dense(old.T, producer="pytorch"), new), (dense(old.T), old + new / 10)):
        with pytest.raises(SurgeryError, match="transposed"):
            load(model, {"fc.weight": tensor})
        assert error(load(model, {"fc.weight": tensor}, {"fc.weight": old}), dense(tensor.T)) == 0
    assert error(load(dense(old), {"fc.weight": new}), dense(new)) == 0


def test_a_symmetric_base_proves_no_orientation():
    base, new = {"fc.weight": np.eye(8, dtype=np.float32)}, {"fc.weight": noise(8, 8)}
    model = dense(base["fc.weight"], producer="pytorch")
    with pytest.raises(SurgeryError, match=r"'fc.weight' or 'fc.weight' transposed"):
        load(model, new, base)
    with pytest.raises(SurgeryError, match="transposed"):
        load(load(model, base, base), new)


def test_zeros_prove_nothing_of_what_the_exporter_computed():
    """It stored tanh(gate), and the gate was 0."""
    model = named(parse("(float[4] x) => (float[4] y) { y = Add(x, g) }", g=np.zeros(4, "f")), {"g": "onnx::Add_3"})
    with pytest.raises(SurgeryError, match="one repeated number"):
        load(model, {"gate": noise(4)}, {"gate": np.zeros(4, "f")})


def test_ones_that_the_exporter_shared_with_a_constant_are_not_replaced():
    text = """(float[1,4,3] x) => (float[1,4,3] y) {
        a = InstanceNormalization(x, w, z)  y = InstanceNormalization(a, w, b)
    }"""
    base = {"norm.weight": np.ones(4, "f"), "norm.bias": noise(4)}
    model = named(
        parse(text, w=base["norm.weight"], z=np.zeros(4, "f"), b=noise(4)),
        {"w": "norm.weight", "z": "val_1", "b": "norm.bias"},
    )
    model.producer_name = "pytorch"
    for given in (base, None):
        with pytest.raises(SurgeryError, match="several consumers"):
            load(model, base | {"norm.weight": noise(4, seed=1)}, given)


@pytest.mark.parametrize(
    ("op", "shape", "gain"),
    [
        ("ConvTranspose <group=2>", (4, 3, 2, 2), lambda g: np.repeat(g.reshape(2, 3), 2, 0)[..., None, None]),
        ("ConvTranspose", (4, 6, 2, 2), lambda g: g[:, None, None]),
        ("Conv <group=2>", (6, 2, 1, 1), lambda g: g[:, None, None, None]),
        ("Gemm <transB=1>", (6, 4), lambda g: g[:, None]),
        ("Gemm", (6, 4), lambda g: g[:, None]),
    ],
)
def test_each_kind_of_layer_folds_along_its_own_channels(op, shape, gain):
    def model(tensors, folded):
        kernel, (scale, shift, mean, variance) = tensors["layer.weight"], (tensors[f"bn.{word}"] for word in NORM)
        by = scale / np.sqrt(variance + np.float32(1e-5))
        stored = {"w": kernel * gain(by), "c": shift - mean * by} if folded else {"w": kernel, "c": shift * 0}
        stored["w"] = stored["w"].T if op == "Gemm" else stored["w"]
        x, y = ("[2,4]", "[2,6]") if "Gemm" in op else ("[2,4,3,3]", "[2,6,H,W]")
        body = f"y = {op} (x, w, c)" if folded else f"h = {op} (x, w, c)  y = BatchNormalization(h, s, b, m, v)"
        stored |= {} if folded else {"s": scale, "b": shift, "m": mean, "v": variance}
        return parse(f"(float{x} x) => (float{y} y) {{ {body} }}", **stored)

    old, new = ({"layer.weight": noise(*shape, seed=seed), **norm("bn", 6, seed)} for seed in (1, 2))
    assert error(load(model(old, True), new, old), model(new, False)) < 1e-5


@pytest.mark.parametrize(
    "stored",
    [
        lambda t: t["qkv"][4:].T,  # attention's keys and values
        lambda t: np.concatenate([t["qkv"][4:8], t["qkv"][:4], t["qkv"][8:]]).reshape(1, 12, 4),  # a GRU's gates
        lambda t: t["qkv"][:5],  # the first positions
        lambda t: t["qkv"][1:],  # all but the class token's
        lambda t: t["qkv"].reshape(3, 2, 2, 4),
    ],
)
def test_a_weight_that_the_exporter_cut_or_reordered(stored):
    old, new = ({"qkv": noise(12, 4, seed=seed)} for seed in (1, 2))
    model = parse("(float[1] x) => (float[1] y) { s = ReduceSum <keepdims=0> (w)  y = Add(x, s) }", w=stored(old))
    np.testing.assert_array_equal(weights(load(model, new, old))["w"], stored(new))


def test_a_batchnorm_written_as_a_product_and_a_sum():
    def model(tensors):
        scale, shift, mean, variance = (tensors[f"bn.{word}"].reshape(1, 4, 1) for word in NORM)
        gain = scale / np.sqrt(variance + np.float32(1e-5))
        text = "(float[2,4,3] x) => (float[2,4,3] y) { h = Mul(x, g)  y = Add(h, s) }"
        return parse(text, g=gain, s=shift - mean * gain)

    assert error(load(model(norm("bn", 4, 1)), norm("bn", 4, 2), norm("bn", 4, 1)), model(norm("bn", 4, 2))) < 1e-5


def test_a_derivation_that_is_not_known_is_rejected():
    old = noise(8, 8)
    with pytest.raises(SurgeryError, match=r"no derivation from the base gives them \(1\):\n    onnx::MatMul_1"):
        load(dense(old / np.linalg.norm(old, axis=0), "onnx::MatMul_1"), {"w": noise(8, 8, seed=1)}, {"w": old})


def test_in_a_pipeline_the_loaded_model_is_the_reference(surgery):
    Path("p").mkdir()
    onnx.save(export(OLD, "torchscript"), "p/net.onnx")
    saved("p/old", OLD), saved("p/new", NEW)
    text = (
        "input: net.onnx\noutput: out.onnx\npasses:\n- load-weights: {checkpoint: new.npz, base: old.npz}\n- simplify\n"
    )
    Path("p/p.yaml").write_text(text + "- lower-for-dla\n")
    assert surgery("run", "p/p.yaml").status == 0
    assert error(onnx.load("p/out.onnx"), export(NEW)) < 1e-5
    manifest = json.loads(Path("p/out.manifest.json").read_text())
    assert (manifest["verification"]["verified"], manifest["verification"]["left_out"]) == (True, [])
    assert manifest["pipeline"]["passes"][0]["load-weights"]["base"] == "old.npz"
    assert set(manifest["checkpoints"]) == {"old.npz", "new.npz"}

    Path("p/undo.py").write_text(
        "import numpy, onnx_ir\ndef undo(model):\n"
        "    model.graph.initializers['fc.bias'].const_value = onnx_ir.tensor(numpy.load('p/old.npz')['fc.bias'])"
    )
    Path("p/p.yaml").write_text(text + "- undo.py:undo\n")
    assert surgery("run", "p/p.yaml").status == 1


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_transformed_model_takes_no_checkpoint(surgery, files, precision):
    onnx.save(export(OLD), "source.onnx")
    assert surgery("convert", "source.onnx", "-o", "b/net.onnx", "--precision", precision, "--split").status == 0
    flags = [saved("new", NEW), "--base", saved("old", OLD), "--ignore", "*", "-o", "out.onnx"]
    done = surgery("weights", "load", "b/net.onnx", *flags)
    assert done.status == 2
    assert all(word in done.err for word in ("transformed b/net.onnx", "source, source.onnx", "b/net.manifest.json"))
    for model in Path("b").glob("*.onnx"):  # parted from its manifest, and the parts too
        onnx.save(onnx.load(model), "copy.onnx")
        assert "has transformed copy.onnx" in surgery("weights", "load", "copy.onnx", *flags).err
    with pytest.raises(SurgeryError, match="has transformed this model"):
        load(through(onnx.load("b/net.onnx"), "dedupe-initializers"), NEW)
    assert "out.onnx" not in files()


def test_loading_after_a_transforming_pass_is_a_mistake_in_the_pipeline():
    with pytest.raises(SurgeryError, match="Move it before fold-batchnorm"):
        PassManager(["dedupe-initializers", "fold-batchnorm", loading(NEW)])
