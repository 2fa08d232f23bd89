"""The time in a log, beside the estimate for the same build."""

import json
from pathlib import Path

import onnx
import pytest

from surgery.commands.audit import audit_log
from surgery.commands.estimate import estimate_model
from surgery.commands.milliseconds import NEEDS_SHAPES
from surgery.deploy.audit.invocation import module_of
from tests.audit.logs import LISTS_8, TIMING, run_of, stamped
from tests.models import noise, parse

DLA = "--useDLACore=0 --allowGPUFallback"
AGX, NX = (f"[I] Selected Device: Orin\n[I] Device Global Memory: {size} MiB\n" for size in (62841, 15655))


def save(batch=1):
    tensor, body = f"float[{batch},64,64,64]", "a = Conv(x, w) b = Conv(a, w) y = Conv(b, w)"
    onnx.save(parse(f"({tensor} x) => ({tensor} y) {{ {body} }}", w=noise(64, 64, 1, 1) / 8), "net.onnx")


@pytest.fixture(autouse=True)
def _model(folder):
    save()


def timing(measured):
    return TIMING.replace("median = 1.3 ms", f"median = {measured:.6f} ms")


def audited(flags=DLA, text="", measured=1.3, model="net.onnx", **options):
    Path("build.log").write_text(run_of(f"{text}\n{timing(measured)}", flags=flags))
    return audit_log("build.log", model, **options)


def test_a_time_inside_the_range_has_no_causes(surgery):
    estimate = estimate_model("net.onnx").latency.result
    audited(measured=1.2 * estimate.latency_ms)
    found = json.loads(surgery("audit", "build.log", "--model", "net.onnx", "--json").out)["latency"]
    assert found == {
        "measured_ms": pytest.approx(1.2 * estimate.latency_ms, rel=1e-4),
        "estimate": estimate.summary() | {"module": "agx-orin", "dla_mhz": 1600, "precision": "fp16"},
        "ratio": 1.2, "in_range": True, "causes": [],
    }  # fmt: skip
    text = surgery("audit", "build.log", "--model", "net.onnx").out
    assert all(words in text for words in ("likely range", "is 1.2 times the estimate, and inside the range.\n"))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (f"{DLA} --int8 --fp16", {"precision": "int8"}),
        (f"{DLA} --best --layerPrecisions=b:fp16", {"precision": "int8", "keep_fp16": ["b"]}),
        ("--useDLACore=1 --fp16", {"gpu_fallback": False}),
        (f"{DLA} --layerDeviceTypes=*:GPU,a:DLA", {"gpu": ["b", "y"]}),
    ],
)
def test_the_estimate_is_for_the_command_line(flags, options):
    expected = estimate_model("net.onnx", **options).latency.result.latency_ms
    assert expected != estimate_model("net.onnx").latency.result.latency_ms
    assert audited(flags).timed.estimate.latency_ms == pytest.approx(expected)


def test_a_build_without_the_dla_is_estimated_on_the_gpu_at_its_precision():
    int8, fp16, fp32, typed = (audited(flags).timed for flags in ("--int8", "--fp16", "", "--stronglyTyped"))
    assert [each.conditions for each in (int8, fp16, fp32, typed)] == [
        f"agx-orin's GPU, {word}" for word in ("INT8", "FP16", "FP32", "FP32")
    ]
    assert fp16.estimate.latency_ms == estimate_model("net.onnx").latency.gpu_only.latency_ms
    assert int8.estimate.gpu_ms < fp16.estimate.gpu_ms < fp32.estimate.gpu_ms == typed.estimate.gpu_ms


def test_a_converted_model_is_estimated_as_its_manifest_says_unless_the_log_differs(convert):
    convert(verify=False, passes=["convert-dtype", {"place-layers": {"gpu": "b", "dla": ["a", "y"]}}])
    stored = json.loads(Path("out/net.manifest.json").read_text())["latency"]
    for flags, expected in ((f"{DLA} --fp16", stored), (f"{DLA} --int8", stored["int8"])):
        found = audited(flags, model="out/net.onnx").timed.estimate
        assert (found.loadables, found.latency_ms) == (2, pytest.approx(expected["latency_ms"], rel=0.02))


@pytest.mark.parametrize(
    ("device", "memory", "module"),
    [
        ("NVIDIA Jetson Orin NX Engineering Reference Developer Kit", None, "orin-nx"),
        ("NVIDIA Jetson AGX Orin Developer Kit", 15655, "agx-orin"),
        ("Orin", 7620, "orin-nx"),
        ("Orin", 30697, "agx-orin"),
        ("Orin", None, None),
        ("NVIDIA Jetson Orin Nano", 7620, None),
        ("NVIDIA Jetson Xavier NX", 7620, None),
        (None, 7620, None),
    ],
)
def test_the_module_of_a_device(device, memory, module):
    assert module_of(device, memory) == module


def test_the_logs_module_counts_unless_the_user_names_or_describes_one():
    assert audited(text=NX).timed.conditions == "orin-nx, DLA at 614 MHz, FP16"
    assert audited(text=NX, dla_clock=1229).timed.conditions == "orin-nx, DLA at 1229 MHz, FP16"
    named = audited(text=NX, module="agx-orin", measured=99).timed
    assert (named.conditions[:8], named.causes[0][-22:]) == ("agx-orin", "Give --module orin-nx.")
    Path("mine.yaml").write_text("version: 2\nbase: orin-jp6\nmodule: {name: mine}")
    assert audited(text=NX, target="mine.yaml").timed.conditions.startswith("mine,")


def test_a_time_outside_the_range_gets_the_causes_that_apply(surgery):
    def causes(*arguments, **options):
        timed = audited(*arguments, **options).timed
        assert not timed.in_range
        return " ".join(timed.causes)

    moved = causes(text=LISTS_8.format(dla="a...b", gpu="CONVOLUTION: y"), measured=99)
    assert all(words in moved for words in ("1 node on another device", "--dla-clock", "--module", "jetson_clocks"))
    assert (
        "outside the range. The likely causes:\n  The estimate is for the predicted placement"
        in surgery("audit", "build.log", "--model", "net.onnx").out
    )
    fast = causes(text=AGX + LISTS_8.format(dla="a...y", gpu="COPY: y copy"), measured=0.001)
    assert [words in fast for words in ("--dla-clock", "placement", "--module", "jetson_clocks")] == [
        True,
        *[False] * 3,
    ]
    assert "does not show all of it" in causes(measured=99)
    assert "guesses" in causes(measured=999, target="xavier")
    other = causes("--fp16", text="[I] Selected Device: NVIDIA H100", measured=0.001)
    assert other == "The log is from NVIDIA H100, and the estimate is for agx-orin."


def test_a_log_without_the_builds_command_line_says_what_is_assumed():
    for log in (stamped(timing(99)), run_of(timing(99), flags="").replace("--onnx", "--loadEngine")):
        Path("build.log").write_text(log)
        timed = audit_log("build.log", "net.onnx").timed
        assert (timed.estimate.loadables, any("are assumed" in each for each in timed.causes)) == (1, True)


def test_nothing_is_compared_without_a_time_or_without_shapes():
    Path("build.log").write_text(run_of("[I] Engine built"))
    assert "latency" not in audit_log("build.log", "net.onnx").summary()
    save("N")
    found = audited()
    assert (found.timed, NEEDS_SHAPES in found.audit.notices) == (None, True)
    assert audited(f"{DLA} --shapes=x:2x64x64x64").timed is not None
