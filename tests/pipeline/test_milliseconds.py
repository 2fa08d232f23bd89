"""The estimate in each command's output, and the flags and keys that it depends on."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

from surgery.commands.milliseconds import figure
from tests.dla.test_objective import cnn, recognizer
from tests.dla.test_placement import separated_convs
from tests.models import noise, parse


def answer(surgery, *arguments):
    done = surgery(*arguments, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


@pytest.mark.parametrize(
    ("number", "text"), [(0, "0"), (0.00742, "0.0074"), (0.996, "1.0"), (9.96, "10"), (17.4, "17"), (1234, "1200")]
)
def test_figures_have_two_digits(number, text):
    assert figure(number) == text


@pytest.mark.parametrize("flags", [(), ("--precision", "int8", "--data", "x.npy"), ("--split", "--standalone")])
@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_convert_check_and_estimate_agree(surgery, flags, target):
    onnx.save(recognizer(), "net.onnx")
    np.save("x.npy", noise(4, 64, 3, 32))
    manifest = answer(surgery, "convert", "net.onnx", "-o", "out.onnx", "--no-verify", "--target", target, *flags)
    said, keys = manifest["latency"], ("latency_ms", "gpu_ms", "gpu_only_ms", "loadables")
    assert list(manifest)[:2] == ["format_version", "latency"]
    assert said["range"][0] < said["latency_ms"] < said["range"][1]
    for later in (answer(surgery, "estimate", "out.onnx"), answer(surgery, "check", "out.onnx")["latency"]):
        assert {key: later[key] for key in keys} == pytest.approx({key: said[key] for key in keys}, rel=0.01)
    raw = answer(surgery, "estimate", "net.onnx", "--target", target, "--precision", said["precision"])
    assert (raw["latency_ms"], raw["gpu_only_ms"]) == (said["raw"]["latency_ms"], said["gpu_only_ms"])


def test_check_predicts_what_convert_gives(surgery):
    onnx.save(recognizer(), "net.onnx")
    before = answer(surgery, "check", "net.onnx")["latency"]
    after = answer(surgery, "convert", "net.onnx", "-o", "out.onnx", "--no-verify")["latency"]
    assert (before["latency_ms"], before["converted"]["latency_ms"]) == (
        after["raw"]["latency_ms"],
        after["latency_ms"],
    )


def test_the_summary_leads_with_the_estimate_and_recommends_int8(surgery):
    onnx.save(cnn(), "net.onnx")
    assert surgery("check", "net.onnx").out.startswith("Estimated, not measured, for agx-orin, DLA at 1600 MHz, FP16:")
    text = surgery("convert", "net.onnx", "-o", "out.onnx", "--no-verify").out
    order = [text.index(words) for words in ("Raw export", "This result", "GPU alone", "INT8 would be", "Not verified")]
    assert (order, "poor choice" in text, "slower than" in text) == (sorted(order), False, False)


def test_a_slower_result_says_what_that_bought(surgery):
    onnx.save(recognizer(), "net.onnx")
    text = surgery("convert", "net.onnx", "-o", "out.onnx", "--no-verify", "--goal", "no-gpu").out
    assert "slower than the raw export, which frees 0.2" in text


def test_a_goal_that_moves_layers_to_the_gpu_does_not_make_the_dla_a_poor_choice(surgery):
    onnx.save(cnn(), "net.onnx")
    for flags, advice in (
        (("--max-latency", "2.5"), "INT8 would be"),
        (("--goal", "fastest"), "Nothing is on the DLA"),
    ):
        text = surgery("convert", "net.onnx", "-o", "out.onnx", "--no-verify", *flags).out
        assert (advice in text, "poor choice" in text + surgery("estimate", "out.onnx").out) == (True, False)


def test_the_slowest_layers_count_all_starts_as_one_row(surgery):
    onnx.save(separated_convs(8, 8, 8), "net.onnx")
    assert surgery("estimate", "net.onnx").out.count("Start: 3 loadables") == 1


def test_a_pipeline_file_may_give_the_units(surgery):
    Path("p.yaml").write_text("input: net.onnx\noutput: out.onnx\nmax_latency: 30 ms\ndla_clock: 1369 MHz")
    assert answer(surgery, "run", "p.yaml")["pipeline"].items() >= {"max_latency": 30, "dla_clock": 1369}.items()


def test_a_dynamic_model_gets_no_figure(surgery):
    onnx.save(parse("(float[N,4,8,8] x) => (float[N,4,8,8] y) { y = Relu(x) }"), "net.onnx")
    assert "latency" not in answer(surgery, "convert", "net.onnx", "-o", "out.onnx")
    assert "The latency is not estimated" in surgery("check", "net.onnx").out


@pytest.mark.parametrize(("target", "fitted"), [("orin-jp5", True), ("gpu", True), ("xavier", False), ("spark", False)])
def test_a_target_without_evidence_says_so(surgery, target, fitted):
    assert answer(surgery, "check", "net.onnx", "--target", target)["latency"]["fitted"] is fitted
    assert ("No measurement of" in surgery("check", "net.onnx", "--target", target).out) is not fitted


def test_the_raw_export_of_an_extracted_model_is_the_extract(surgery):
    onnx.save(cnn(), "net.onnx")
    Path("p.yaml").write_text("input: net.onnx\noutput: out.onnx\npasses: [{extract: {outputs: r2}}]\nverify: false")
    latency = answer(surgery, "run", "p.yaml")["latency"]
    assert (
        latency["raw"]["latency_ms"]
        == latency["latency_ms"]
        < answer(surgery, "estimate", "net.onnx")["latency_ms"] / 2
    )


def test_the_manifest_remembers_the_module_and_the_clock(surgery):
    onnx.save(cnn(), "net.onnx")
    flags = "--module", "Orin_NX", "--dla-clock", "1229MHz"
    said = answer(surgery, "convert", "net.onnx", "-o", "out.onnx", "--no-verify", *flags)["latency"]
    assert (said["module"], said["dla_mhz"]) == ("orin-nx", 1229)
    assert answer(surgery, "estimate", "out.onnx")["latency_ms"] == said["latency_ms"]
    again, plain = (
        answer(surgery, "estimate", "out.onnx", "--module", "agx-orin"),
        answer(surgery, "estimate", "net.onnx"),
    )
    assert [again[key] for key in ("latency_ms", "gpu_only_ms")] == [
        plain[key] for key in ("latency_ms", "gpu_only_ms")
    ]
    assert surgery("compare", "net.onnx", "net.onnx", *flags).status == 0


def test_init_writes_the_keys_and_run_takes_the_flags(surgery):
    flags = "--goal", "fastest", "--max-latency", "12.5", "--module", "orin-nx", "--dla-clock", "1229"
    keys = {"goal": "fastest", "max_latency": 12.5, "module": "orin-nx", "dla_clock": 1229}
    assert yaml.safe_load(surgery("init", "net.onnx", *flags).out).items() >= keys.items()
    Path("p.yaml").write_text(surgery("init", "net.onnx").out)
    assert answer(surgery, "run", "p.yaml", *flags)["pipeline"].items() >= keys.items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--module orin-nano", "There is no module 'orin-nano'"),
        ("--module orin-nx --target xavier", "has an Orin, and target xavier has not"),
        ("--dla-clock 1.6", "Give it in MHz"),
        ("--dla-clock 1600000000", "Give it in MHz"),
        ("--dla-clock fast", "not a positive number of MHz"),
        ("--max-latency 0", "not a positive number of ms"),
        ("--max-latency nan", "not a positive number of ms"),
        ("--goal no-gpu --target gpu", "Target gpu has no DLA"),
    ],
)
def test_bad_flags(surgery, flags, message):
    done = surgery("convert", "net.onnx", "-o", "out.onnx", *flags.split())
    assert (done.status, message in done.err) == (2, True), done.err
