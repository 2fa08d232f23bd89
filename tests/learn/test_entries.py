"""A target's entries: how they are found from examples, written, read, and followed with no board."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import SurgeryError
from surgery.commands.learn.induction import separating
from surgery.deploy.board.identity import Board
from surgery.deploy.board.jobs import outputs_in
from surgery.deploy.options import EngineOptions
from surgery.deploy.plan import plan_build
from surgery.deploy.planning import BuildUnit
from surgery.dla.entries import Entry, Rejection, Where
from surgery.dla.targets import TARGET_NAMES
from surgery.dla.targets.loading import load_target, nearest_target, on_module, target_from
from surgery.dla.targets.writing import target_text
from surgery.quant.outcome import Quantization
from surgery.storage.load import load_onnx_model
from tests.learn.test_adapting import network


def conditions(seed, rejected, accepted):
    return str(Entry(op="Op", where=separating(seed, rejected, accepted)))


def test_only_the_traits_that_matter_become_conditions():
    layers = [{"window": w, "groups": g, "channels": c} for w in (1, 3, 5, 7) for g in (1, 16) for c in (16, 240)]
    rejected = [each for each in layers if each["window"] > 3 and each["groups"] > 1]
    accepted = [each for each in layers if each not in rejected]
    found = separating(rejected[-1], rejected, accepted).model_dump()
    assert found == {"window": {"min": 4}, "groups": {"min": 2}}  # 4 was not tried, so it counts as rejected
    assert conditions({"window": 5}, [], [{"window": 4}, {"window": 6}]) == "Op (window 5)"
    assert conditions({"window": 5}, [], []) == "every Op"


def test_neighbours_and_names_are_the_last_resort():
    seed = {"window": 3, "after": ("Relu",), "before": ("Add", "Concat"), "name": "a"}
    assert conditions(seed, [], [seed | {"window": 1, "after": (), "name": "b"}]) == "Op (window 2 or more)"
    assert conditions(seed, [], [seed | {"before": ("Add",), "name": "b"}]) == "Op (before Concat)"
    assert conditions(seed, [], [seed | {"window": 1}, seed | {"name": "b"}]).endswith("name a)")


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_a_written_target_reads_back_the_same(folder, name):
    text = "a: 'b' # \"c\"\n  - {d}\\ \u00e9 \x1b"
    entries = (
        Rejection(
            op="Clip", where=Where(low={"max": -0.5}, high=3e38, name=text), fault="wrong", only="int8", evidence=text
        ),
        Rejection(op="Conv", where=Where(name="no", axes="N", padding=0), evidence="1e3"),
    )
    base = load_target(name)
    target = on_module(base, dla_clock=1369.6).with_dla(rejects=entries, accepts=(Entry(op="Gelu"),), softmax=False)
    parser = base.parser.model_copy(update={"lacks": base.parser.lacks - {"Det"} | {"Erf"}})
    target = target.model_copy(update={"name": "board", "summary": "yes", "parser": parser})
    Path("board.yaml").write_bytes(target_text(target, [text], {"dla.softmax": text}, [text]))
    assert load_target("board.yaml") == target


def test_a_file_adds_to_the_entries_of_its_base(folder):
    Path("a.yaml").write_text("base: orin-jp6\ndla:\n  rejects:\n  - {op: Tanh, fault: Wrong}\n")
    Path("b.yaml").write_text("base: a.yaml\ndla:\n  rejects: {op: Conv, where: {Window: 7, ceil-mode: false}}\n")
    assert list(map(str, load_target("b.yaml").dla.rejects)) == ["Conv (window 7, ceil_mode 0)", "every Tanh"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{op: maxpool}", "Did you mean 'MaxPool'"),
        ("{op: MaxPool.pads}", "Did you mean 'MaxPool'"),
        ("{op: Add, where: {after: Rleu}}", "Did you mean 'Relu'"),
        ("{op: Conv, where: {windw: 3}}", "Did you mean 'window'"),
        ("{op: Conv, where: {window: {min: 5, max: 3}}}", "min is above max"),
        ("{op: Conv, where: {window: large}}", "must be a valid number"),
        ("{op: Conv, fault: bad}", "Choose from: unsupported"),
    ],
)
def test_a_mistake_in_an_entry_is_named_with_its_line(folder, entry, words):
    Path("b.yaml").write_text(f"base: orin-jp6\ndla:\n  rejects:\n  - {entry}\n")
    with pytest.raises(SurgeryError, match=f"line 4: .*{words}"):
        load_target("b.yaml")


def test_check_and_the_report_give_the_entry_as_the_reason(surgery):
    onnx.save(network(), "net.onnx")
    Path("b.yaml").write_text("base: orin-jp6\ndla: {rejects: [{op: Softmax, fault: wrong}, {op: Tanh}]}")
    said = " ".join(surgery("check", "net.onnx", "--target", "b.yaml", "--json").out.split())
    assert ("DLA miscomputes every Softmax" in said, "DLA does not support any Tanh" in said) == (True, True)
    assert "lower-for-dla" in surgery("check", "net.onnx", "--target", "b.yaml").out
    assert surgery("convert", "net.onnx", "-o", "o/net.onnx", "--target", "b.yaml", "--report").status == 0
    page = Path("o/net.report.html").read_text()
    assert re.search(r"miscomputes every Softmax((?!regardless).)*?(No pass moves it|not rewritten)", page, re.S)
    assert "k" in json.loads(Path("o/net.manifest.json").read_text())["build"]["gpu_nodes"]


@pytest.mark.parametrize(
    ("version", "base", "cache"),
    [("10.3.0", "orin-jp6", "100300"), ("10.16.2", "orin-jp6", "101602"), ("12.0.1", "orin-jp7", "")],
)
def test_a_later_release_starts_from_the_nearest_target(version, base, cache):
    target = nearest_target(version, "NVIDIA Jetson AGX Orin").for_release(version)
    assert (target.name, target.cache_version, version.startswith(target.last_release[:3])) == (base, cache, True)
    assert target_from(target.model_dump(mode="json") | {"version": 2}, base) == target


def test_the_power_mode_gives_the_clock():
    board = Board.of({"trtexec": "100300", "power": "MODE_30W", "clock": "1369600000"})
    assert (board.dla_mhz, Board.of({"trtexec": "", "clock": str(2**63 - 1)}).dla_mhz) == (1369.6, None)


def test_trtexecs_outputs_may_hold_words_and_int8_levels(folder):
    model, target = load_onnx_model("net.onnx"), load_target("orin-jp6")
    text = b'[\n  { "name" : "y"\n  , "dimensions" : "1x5"\n  , "values" : [ nan, -nan, inf,-inf, 1e+02 ]\n  }\n]\n'
    plain = BuildUnit("", model, plan_build(model, target, use_dla=True))
    np.testing.assert_equal(outputs_in(text, plain)["y"], [[np.nan, np.nan, np.inf, -np.inf, 100]])
    int8, options = Quantization(False, {"y": 0.5}, ("y",)), EngineOptions(output_format="int8:chw32")
    scaled = BuildUnit("", model, plan_build(model, target, use_dla=True, int8=int8, options=options))
    assert outputs_in(text, scaled)["y"][0, -1] == 50


def test_audit_does_not_advise_putting_a_wrong_layer_back(surgery, dla):
    onnx.save(network(), "net.onnx")
    assert surgery("build", "net.onnx", "-o", "net.engine", "--on", "local").status == 0
    Path("b.yaml").write_text("base: orin-jp6\ndla: {rejects: [{op: Softmax, fault: wrong}]}")
    found = json.loads(surgery("audit", "net.build.log", "--model", "net.onnx", "--target", "b.yaml", "--json").out)
    assert "miscomputes every Softmax" in str(found["prediction"]["misses"])
    assert not found["prediction"]["place_layers"].get("dla")
