"""test_hardware.py runs these. NVIDIA's real bindings of CUDA and cuDLA call the double, which replays a frame only if
its inputs arrive byte for byte."""

import ctypes
import gc
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorrt

from surgery import Session, SurgeryError
from surgery.commands.infer.checking import golden_inputs
from surgery.deploy.companions import INPUTS, beside
from surgery.deploy.converted import Converted
from tests.inference.cases import CASES, assert_same, converted
from tests.inference.recording import record, write_engine
from tests.models import f32, parse

MODEL = "out/net.onnx"


def count(what):
    return ctypes.CDLL("libcuda.so.1").double_count(what.encode())


@pytest.fixture(autouse=True)
def _nothing_leaks():
    yield
    assert count("live") == 0


@pytest.fixture(params=["NVIDIA's bindings", "ctypes"])
def cudla(request, monkeypatch):
    if request.param == "ctypes":
        monkeypatch.setitem(sys.modules, "cuda.bindings.cudla", None)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_simulations_results_and_allocates_once(folder, case):
    frames, _ = converted(case)
    wanted = record(MODEL, frames)
    with Session(MODEL) as session:
        allocations = count("allocations")
        assert (session.backend, "The hardware runs" in str(session)) == ("hardware", True)
        for index in (0, 1, 0):
            assert_same(wanted[index], session.run(frames[index]))
        assert count("allocations") == allocations


def test_frames_alternate_between_the_cores(folder, cudla):
    frames, _ = converted("cpu-parts")
    wanted, before = record(MODEL, frames), (count("core 0"), count("core 1"))
    with Session(MODEL, dla_cores=(0, 1)) as session:
        assert "net.0.dla.onnx in cuDLA on DLA cores 0 and 1, then net.1.cpu.onnx in ONNX Runtime" in str(session)
        for index, frame in enumerate([session.submit(frames[index % 2]) for index in range(10)]):
            assert_same(wanted[index % 2], session.wait(frame))
    gained = count("core 0") - before[0], count("core 1") - before[1]
    assert (sum(gained), min(gained) > 0) == (20, True)


def test_an_engine_is_loaded_on_its_core_and_buffers_are_handed_on(folder):
    frames, _ = converted("whole")
    record(MODEL, frames)
    tensorrt.runs.clear()
    Session(MODEL, dla_cores=1).run(frames[0])
    gc.collect()  # which frees a session that was not closed
    assert tensorrt.runs == {1: 1}
    frames, _ = converted("gpu-parts")
    record(MODEL, frames)
    with Session(MODEL) as session:
        before = count("uploads"), count("downloads")
        session.run(frames[0])
    assert (count("uploads") - before[0], count("downloads") - before[1]) == (1, 3)


def test_a_state_stays_on_the_device(folder):
    frames = [{"x": each["x"]} for each in converted("state")[0]]
    wanted = record(MODEL, frames, states={"h": "next_h"})
    with Session(MODEL, states={"h": "next_h"}) as session:
        assert_same(wanted[0], session.run(frames[0]))
        before = count("uploads"), count("downloads")
        assert_same(wanted[1], session.run(frames[1]))
    assert (count("uploads") - before[0], count("downloads") - before[1]) == (1, 1)


def test_dynamic_inputs_and_outputs(convert):
    model = parse("(float[N] x) => (float[K] y) { g = Greater(x, z) y = Compress(x, g) }", z=f32(0))
    convert(model, target="gpu", verify=False, passes=["simplify"])
    write_engine(Path("out/net.engine"), tensorrt.POSITIVES, Converted.open(MODEL).deployment.stages[0].conversion)
    with Session(MODEL) as session:
        for values in ([1, -1, 2], [-3], range(-5, 11), [7, 8]):
            assert session.run({"x": f32(values)})["y"].tolist() == [each for each in values if each > 0]
        with pytest.raises(SurgeryError, match=r"from \(1,\) to \(16,\), and not \(17,\)"):
            session.run({"x": f32(range(17))})


def test_a_failed_frame_is_reported_and_the_next_one_runs(folder, cudla):
    frames, _ = converted("loadable")
    wanted = record(MODEL, frames[:1])
    with Session(MODEL) as session:
        with pytest.raises(SurgeryError, match=r"The DLA failed to run net\.loadable, with cuDLA's status 0x40000007"):
            session.wait(session.submit(frames[1]))
        assert_same(wanted[0], session.run(frames[0]))


@pytest.mark.parametrize("case", ["cpu-parts", "engines-and-cpu"])
def test_an_engine_with_other_tensors_is_rejected(folder, case):
    frames, _ = converted(case)
    for change, message in (
        (lambda t: replace(t, name=t.name.upper()), "takes 'X', but its model takes 'x'"),
        (lambda t: replace(t, dtype="int8"), "should be float16 .* in chw16, but in .* it is int8"),
        (lambda t: replace(t, shape=(1, 3, 47, 33)), "but in .* it is float16 1x3x47x33"),
        (lambda t: replace(t, format="dla_linear"), r"but in .* it is (\d+ bytes|.* in dla_linear)"),
    ):
        record(MODEL, frames, change)
        with pytest.raises(SurgeryError, match=message):
            Session(MODEL)


def test_rows_that_are_padded_for_another_chip_are_rejected(convert):
    convert(verify=False, target="xavier", build={"input_format": "fp16:dla_hwc4", "script_only": True},
            model=CASES["whole"][0]())  # fmt: skip
    record(MODEL, [{"x": np.zeros((2, 3, 5, 10), np.float32)}], lambda tensor: replace(tensor, row_alignment=64))
    with pytest.raises(SurgeryError, match="it is 1280 bytes, not 960"):
        Session(MODEL)


@pytest.mark.parametrize(("case", "name"), [("whole", "out/net.engine"), ("loadable", "out/net.loadable")])
def test_an_engine_of_another_conversion_is_rejected(folder, case, name):
    frames, _ = converted(case)
    wanted, engine, source = record(MODEL, frames), Path(name), Path(f"{name}.source.json")
    content, conversion = engine.read_bytes(), Converted.open(MODEL).deployment.stages[0].conversion
    for damage, message in (
        (lambda: write_engine(engine, content, "another"), "built from another conversion"),
        (lambda: engine.write_bytes(content[:-1]), "is damaged"),
        (lambda: source.write_text(source.read_text().replace("{", '{"overrides": ["device"],')), "another device"),
        (lambda: write_engine(engine, b"for another board", conversion), "cannot load|must be built with this board"),
        (engine.unlink, "Cannot read .*Build it on the board"),
        (source.unlink, "has no readable"),
    ):
        write_engine(engine, content, conversion)
        damage()
        with pytest.raises(SurgeryError, match=message):
            Session(MODEL, backend="hardware")
    with Session(MODEL, engines=engine.rename("by-hand")) as session:
        assert_same(wanted[0], session.run(frames[0]))


def test_a_core_that_is_not_there(folder, cudla, monkeypatch):
    record(MODEL, converted("loadable")[0])
    with pytest.raises(SurgeryError, match="no DLA core 2: this board has 2"):
        Session(MODEL, dla_cores=2)
    monkeypatch.setenv("DOUBLE_CORES", "0")
    assert "cuDLA finds no DLA" in str(Session(MODEL))
    with pytest.raises(SurgeryError, match="cuDLA finds no DLA"):
        Session(MODEL, backend="hardware")


def test_infer_calls_its_time_measured(surgery):
    converted("camera-floats")
    record(MODEL, golden_inputs(beside(Path(MODEL), INPUTS), Converted.open(MODEL)))
    done = surgery("infer", MODEL, "--runs", "2")
    assert (done.status, "Measured on this machine" in done.out, "agree with the golden" in done.out) == (0, True, True)
