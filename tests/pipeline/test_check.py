import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery.commands.summary import describe_placement, pass_lines
from surgery.dla.placement import Placement
from surgery.dla.targets import TARGET_NAMES
from surgery.report import PassReport
from tests.detectors import detector
from tests.models import f32, i64, noise, parse

SHAPE = "float[1,4,20,20]"
MODEL = parse(
    f"""({SHAPE} x) => ({SHAPE} y) {{
        a = Conv(x, w)  copy = Identity(a)  swish = HardSwish(copy)
        nine = MaxPool <kernel_shape=[9,9], pads=[4,4,4,4]> (swish)
        more = MaxPool <kernel_shape=[13,13], pads=[6,6,6,6]> (nine)
        size = Shape(more)  same = Reshape(more, size)  half = Mul(same, k)
        b = Conv(half, w)  y = Erf(b)
    }}""",
    w=noise(4, 4, 1, 1),
    k=f32(0.5),
)


@pytest.fixture
def check(surgery):
    def run(model, *flags):
        if not isinstance(model, str):
            onnx.save(model, "net.onnx")
        done = surgery("check", model if isinstance(model, str) else "net.onnx", "--json", *flags)
        assert done.status == 0, done.err
        found = json.loads(done.out)
        return found | {"nodes": {node["name"]: node for node in found["nodes"]}}

    return run


def test_each_node_has_its_device_its_reason_and_the_pass_that_helps(check):
    found = check(MODEL)
    assert (found["target"], found["segments"], found["dla_mac_share"]) == ("orin-jp6", 2, 1.0)
    assert found["converted"] == {"segments": 1, "gpu_nodes": 1}
    assert {name: (node["device"], node.get("help")) for name, node in found["nodes"].items()} == {
        "a": ("dla", None),
        "copy": ("gpu", "simplify"),
        "swish": ("gpu", "lower-for-dla"),
        "nine": ("gpu", "lower-for-dla"),
        "more": ("gpu", "lower-for-dla"),
        "size": ("dla", None),
        "same": ("dla", None),
        "half": ("dla", "simplify"),
        "b": ("dla", None),
        "y": ("gpu", "approximate"),
    }
    more = found["nodes"]["more"]
    assert (more["reason"], more["limit"]) == ("its window of 13 is over the limit of 8", "window to 8")
    assert (more["evidence"], found["nodes"]["size"]["folded"]) == ("documented", True)
    assert "Shuffle" in found["nodes"]["half"]["caveat"]


def test_the_table_groups_by_cause_and_nothing_is_written(surgery, files, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    onnx.save(MODEL, "net.onnx")
    before, done = files(), surgery("check", "net.onnx")
    assert (done.status, files()) == (0, before)
    rows = [" ".join(line.split()) for line in done.out.splitlines()]
    assert any(row.startswith("Predicted for orin-jp6: 2 DLA subgraphs") for row in rows)
    assert "2 MaxPool its window of 9 is over the limit of 8 (such as nine) documented lower-for-dla" in rows
    assert "1 Erf the DLA has no Erf layer (y) observed approximate" in rows
    assert "(nine, more)" in surgery("check", "net.onnx", "-v").out


def test_parallel_subgraphs_are_counted_apart_from_the_longest_path():
    placement = Placement("orin-jp6", (), segments=2, dla_mac_share=1.0, loadables=(("a",), ("b",), ("c",)))
    assert describe_placement(placement).startswith("3 DLA subgraphs (2 on the longest path); ")


def test_a_stored_key_of_the_changes_is_shown_in_plain_words():
    report = PassReport("place-layers")
    report.changed("pinned to the GPU")
    assert list(pass_lines(report, verbose=False)) == ["kept on the GPU: 1"]


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_every_target_before_and_after_converting(surgery, check, target):
    assert check(MODEL, "--target", target)["target"] == target
    assert surgery("check", "net.onnx", "--target", target).status == 0
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--target", target).status == 0
    written, found = json.loads(Path("out.manifest.json").read_text())["placement"], check("out.onnx")
    assert (found["target"], found["segments"]) == (target, written["segments"])
    assert [node["device"] for node in found["nodes"].values()] == [node["device"] for node in written["nodes"]]
    assert {node.get("help") for node in found["nodes"].values()} <= {None, "approximate"}


def test_a_strongly_typed_target_needs_fp16(check):
    assert check(MODEL, "--target", "orin-jp7")["nodes"]["a"]["help"] == "convert-dtype"


def test_dynamic_inputs_are_pinned_by_a_flag_or_by_samples(check):
    model = parse("(float[N,4,8,8] x) => (float[N,4,8,8] y) { y = Relu(x) }")
    assert check(model)["nodes"]["y"]["help"] == "--shape"
    np.save("x.npy", noise(2, 4, 8, 8))
    assert [check(model, *flags)["segments"] for flags in (("--shape", "x=1x4x8x8"), ("--data", "x.npy"))] == [1, 1]


def test_a_node_that_reaches_the_dla_with_a_caveat_is_helped(check):
    assert check(detector())["nodes"]["p2"]["help"] == "lower-for-dla"


def test_a_rewrite_that_would_not_be_made_is_not_promised(check):
    model = parse(f"({SHAPE} x) => ({SHAPE} y) {{ a = Conv(x, w) b = HardSwish(a) y = Erf(b) }}", w=noise(4, 4, 1, 1))
    node = check(model)["nodes"]["b"]
    assert "help" not in node
    assert "by the estimate" in node["declined"]


def test_the_manifest_gives_the_constraints_and_a_stale_one_is_set_aside(surgery, check):
    Path("p.yaml").write_text("{input: net.onnx, output: out.onnx, passes: [{place-layers: {gpu: c}}]}")
    assert surgery("run", "p.yaml").status == 0
    assert check("out.onnx")["nodes"]["c"]["pinned"]
    onnx.save(MODEL, "out.onnx")
    assert "The manifest is ignored" in check("out.onnx")["notices"][0]


def test_plugins_subgraphs_and_nodes_with_no_name(surgery):
    model = parse(
        f"""({SHAPE} x, bool c) => ({SHAPE} y) {{
            p = custom.Warp(x)  r = Relu(x)  s = Slice(r, one, two, one)
            y = If(c) <then_branch = a () => ({SHAPE} t) {{ t = HardSwish(p) }},
                       else_branch = b () => ({SHAPE} e) {{ e = Add(r, s) }}>
        }}""",
        one=i64([1]),
        two=i64([2]),
    )
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, "net.onnx")
    nodes = json.loads(surgery("check", "net.onnx", "--json").out)["nodes"]
    assert [(node["name"], node["device"]) for node in nodes] == [
        ("Warp(p)", "gpu"), ("Relu(r)", "dla"), ("Slice(s)", "dla"), ("If(y)", "gpu"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["net.onnx", "--target", "xaveir"], "Did you mean"),
        (["net.onnx", "--shape", "z=1"], "not an input"),
    ],
)
def test_bad_input_leaves_standard_output_empty(surgery, arguments, message):
    done = surgery("check", *arguments, "--json")
    assert (done.status, done.out) == (2, "")
    assert message in done.err
