"""Where each weight came from, in the manifest and in `weights list`."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import yaml

from surgery import PassManager, SurgeryError
from surgery.pipeline.settings import default_passes
from surgery.weights.listing import list_weights
from tests.models import noise, parse, weights
from tests.weights.nets import chain, export, loading, named, state, through

OLD = state(1)


def origins(model, *passes, **settings):
    result = PassManager(list(passes), **{"verify": False} | settings).run(model)
    return {
        each.name: (set(each.provenance.sources), list(each.provenance.passes)) for each in list_weights(result.model)
    }


def test_the_manifest_and_the_list_name_each_weights_sources_and_passes(surgery):
    onnx.save(export(OLD), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx").status == 0
    listed = json.loads(Path("out.manifest.json").read_text())["weights"]
    assert {each["name"] for each in listed} == set(weights(onnx.load("out.onnx")))
    assert next(each for each in listed if each["name"] == "conv1.weight.folded") == {
        "name": "conv1.weight.folded",
        "path": "conv1/weight/folded",
        "shape": [4, 4, 3, 3],
        "dtype": "float16",
        "bytes": 288,
        "origin": {
            "sources": ["conv1.weight", "bn1.weight", "bn1.running_var"],
            "passes": ["fold-batchnorm", "convert-dtype"],
        },
    }
    Path("out.manifest.json").unlink()
    assert json.loads(surgery("weights", "list", "out.onnx", "--json").out) == {"weights": listed}


@pytest.mark.parametrize(("precision", "target"), [("keep", "orin-jp6"), ("fp16", "xavier"), ("int8", "orin-jp7")])
def test_a_source_is_named_wherever_changing_it_changes_a_weight(precision, target):
    np.savez("data.npz", x=noise(16, 4, 5, 5))
    passes = default_passes(
        precision,
        target,
        **{"equalize": False, "correct_bias": False, "round_weights": False} if precision == "int8" else {},
    )
    settings = {"target": target, "data": "data.npz"}
    found, before = origins(export(OLD), *passes, **settings), weights(through(export(OLD), *passes, **settings))
    for name in weights(export(OLD)):
        other = OLD[name].copy()
        other[0] *= 1.5
        after = weights(through(export(OLD | {name: other}), *passes, **settings))
        changed = {each for each in before if before[each].size > 1 and not np.array_equal(before[each], after[each])}
        assert changed
        assert changed <= {each for each, (sources, _) in found.items() if name in sources}


def test_a_folded_constant_is_named_after_its_weight():
    model = named(export(OLD), {"w": "/fc/Transpose_output_0"})
    assert origins(model, "simplify")["fc.weight.transposed"] == ({"fc.weight"}, ["simplify"])


def test_origins_reach_through_a_load_a_rename_an_opset_change_and_a_second_run():
    model = export(OLD, "torchscript")
    model.opset_import[0].version = 11
    first = through(model, loading(state(2), OLD), {"rename-initializers": {"map": {"onnx::MatMul_14": "head"}}})
    assert origins(first, "simplify", "convert-dtype")["head"] == (
        {"fc.weight"},
        ["load-weights", "rename-initializers", "convert-dtype"],
    )


def test_a_users_pass_is_followed_by_names_values_and_consumers():
    def edit(model):
        a, b, c, _ = model.graph.initializers.values()
        a.const_value, b.name = ir.tensor(noise(4, seed=7)), "moved"
        model.graph.register_initializer(new := ir.val("made", const_value=ir.tensor(noise(4, seed=8))))
        c.replace_all_uses_with(new)
        del model.graph.initializers["c"]

    model = chain(**{name: noise(4, seed=seed) for seed, name in enumerate("abcd")})
    assert origins(model, {edit: {"effect": "changes"}}) == {
        "a": ({"a"}, ["edit"]),
        "moved": ({"b"}, ["edit"]),
        "made": ({"c"}, ["edit"]),
        "d": ({"d"}, []),
    }


@pytest.mark.parametrize(("record", "message"), [('{"version": 2}', "later release"), ("{", "is damaged")])
def test_a_record_that_cannot_be_read_is_never_ignored(record, message):
    model = chain(w=noise(4))
    model.graph.metadata_props.add(key="dla-surgery.weights", value=record)
    with pytest.raises(SurgeryError, match=message):
        through(model, loading({"w": noise(4)}))


NAMES = ["tower.10.conv.weight", "tower.2.conv.weight", "tower/2.bn.bias", "onnx::MatMul_9", "a: #b\n'é'\x1b[31m"]


@pytest.fixture
def listed(surgery):
    keys = [f"w{index}" for index in range(len(NAMES))]
    model = chain(**{key: noise(4, seed=seed) for seed, key in enumerate(keys)})
    onnx.save(named(model, dict(zip(keys, NAMES, strict=True))), "net.onnx")
    return lambda *flags: surgery("weights", "list", "net.onnx", *flags)


def test_the_list_is_in_numeric_order_and_prints_names_as_text(listed):
    _, odd, *rows, total = listed().out.splitlines()
    assert [row.split()[0] for row in rows] == [
        "onnx::MatMul_9",
        "tower/2/bn/bias",
        "tower/2/conv/weight",
        "tower/10/conv/weight",
    ]
    assert rows[1].split()[1:] == ["4", "float32", "16", "B", "as", "exported"]
    assert odd.startswith("a: #b\\n'é'\\x1b[31m")
    assert total == "5 weights, 80 B"


@pytest.mark.parametrize(
    ("flags", "indices"),
    [(["tower/2/*"], [2, 1]), (["--filter", "*.weight"], [1, 0]), (["bias", "Mat"], [3, 2]), (["z"], [])],
)
def test_the_filter(listed, flags, indices):
    done = listed(*flags, "--json")
    assert [each["name"] for each in json.loads(done.out)["weights"]] == [NAMES[index] for index in indices]
    assert ("matches no weight" in done.err) == (not indices)


def test_the_stubs_paste_into_a_pipeline_file(listed, surgery):
    stubs = listed("--stubs").out
    assert yaml.safe_load(stubs) == [{"rename-initializers": {"map": {name: name for name in NAMES}}}]
    edited = stubs.replace(': "onnx::MatMul_9"', ': "head.weight"')
    Path("p.yaml").write_text(f"input: net.onnx\noutput: out.onnx\npasses:\n{edited}  - simplify\n")
    assert surgery("run", "p.yaml").status == 0
    assert set(weights(onnx.load("out.onnx"))) == {*NAMES, "head.weight"} - {"onnx::MatMul_9"}


def test_weights_of_every_type_are_listed(surgery):
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }", text=np.array(["ab", "c"], object), n=np.array(3))
    onnx.save(model, "net.onnx")
    found = json.loads(surgery("weights", "list", "net.onnx", "--json").out)["weights"]
    assert [(each["dtype"], each["shape"], each["bytes"]) for each in found] == [("int64", [], 8), ("string", [2], 3)]
