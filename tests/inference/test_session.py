"""On a laptop, a session takes and gives the original's tensors through the board's buffers and rounding."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import Session, SurgeryError
from surgery.deploy.converted import Converted
from surgery.inference import session as portable
from surgery.inference.onnx_runtime import OnnxModel
from surgery.pipeline.settings import default_passes
from tests.inference.cases import CASES, STANDALONE, assert_same, converted, decibels
from tests.int8.nets import kernel
from tests.models import f32, feeds_for, i64, noise, parse, run

MODEL = "out/net.onnx"
STORED = Path(__file__).parents[1] / "pipeline/stored"


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_the_original_gives(folder, case):
    frames, expected = converted(case)
    for rounding in (True, False):
        with Session(MODEL, rounding=rounding) as session:
            found = [session.run(feeds) for feeds in frames]  # the second must not change the first
        for wants, gots in zip(expected, found, strict=True):
            assert list(gots) == list(wants) == list(session.outputs)
            worst = min(decibels(wants[name], gots[name]) for name in wants)
            assert worst > (30 if "int8" in case else 55)
            assert not rounding or worst < (50 if "int8" in case else 80)


def test_the_cases_have_the_parts_that_they_are_named_for(folder):
    def stages(case):
        converted(case)
        return [each.engine or each.model for each in Converted.open(MODEL).deployment.stages]

    assert stages("camera-on-the-cpu") == ["net.0.cpu.onnx", "net.1.dla.loadable"]
    assert stages("split") == ["net.engine"]
    assert stages("gpu-parts") == ["net.0.dla.loadable", "net.1.gpu.engine", "net.2.dla.loadable", "net.3.gpu.engine"]
    assert stages("cpu-parts") == ["net.0.dla.loadable", "net.1.cpu.onnx", "net.2.dla.loadable", "net.3.cpu.onnx"]


@pytest.mark.parametrize("precision", ["fp16", "keep"])
def test_an_overflow_on_the_dla_shows_unless_rounding_is_off(convert, precision):
    model = parse("(float[1,4,2,2] x) => (float[1,4,2,2] y) { a = Conv(x, k) r = Relu(a) y = Conv(r, v) }",
                  k=f32(np.eye(4).reshape(4, 4, 1, 1) * 100), v=f32(np.full((4, 4, 1, 1), 1 / 400)))  # fmt: skip
    convert(model, passes=default_passes(precision))
    feeds = {"x": np.full((1, 4, 2, 2), 1000, np.float32)}
    assert np.isinf(Session(MODEL).run(feeds)["y"]).all()
    assert np.allclose(Session(MODEL, rounding=False).run(feeds)["y"], 1000, rtol=1e-2)


def test_dynamic_shapes_and_scalars(convert):
    body = "m = Mul(x, s) i = NonZero(m) y = ReduceSum <keepdims=0> (m)"
    convert(parse(f"(float[N,2] x, float s) => (float y, int64[2,K] i) {{ {body} }}"), target="gpu", verify=False)
    with Session(MODEL) as session:
        assert str(session.inputs["x"]) == "float32 ?x2"
        for rows in (3, 0, 50, 1):
            found = session.run({"x": np.ones((rows, 2), np.float32), "s": np.float32(2)})
            assert (found["y"].shape, found["y"], found["i"].shape) == ((), 4 * rows, (2, 2 * rows))


@pytest.mark.parametrize("name", sorted(each.parent.name for each in STORED.glob("*/net.manifest.json")))
def test_what_an_earlier_release_converted_runs_and_is_exported(surgery, name):
    shutil.copytree(STORED / name, "stored")
    assert surgery("infer", "stored/net.onnx", "--runs", "1").status == 0
    assert surgery("export", "stored/net.onnx", "--for", "python", "-o", "export").status == 0


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"X": noise(1, 3, 6, 6)}, "no input 'X'. Did you mean 'x'"),
        ({}, r"also takes 'x' \(float32 1x3x6x6\)"),
        (noise(1, 3, 6, 6), r"by name, and not as ndarray. Write {'x': array}"),
        ({"x": noise(3, 6, 6)}, "but is float32 3x6x6. Add the batch axis"),
        ({"x": noise(1, 6, 6, 3)}, "Transpose it"),
        ({"x": noise(1, 3, 4, 9)}, "must be float32 1x3x6x6, but is float32 1x3x4x9"),
        ({"x": np.zeros((1, 3, 6, 6), np.uint8)}, "but is uint8 1x3x6x6.*numpy.float32"),
        ({"x": np.zeros((1, 3, 6, 6))}, "but is float64"),
        ({"x": [[1], [2, 3]]}, "is not an array"),
    ],
)
def test_wrong_inputs_are_named(convert, feeds, message):
    convert(verify=False, build=STANDALONE)
    with Session(MODEL) as session:
        for call in (session.run, session.submit):
            with pytest.raises(SurgeryError, match=message):
                call(feeds)


def test_wrong_arguments_and_files_are_named(folder):
    converted("cpu-parts")
    for options, message in (
        ({"backend": "onnx-runtime"}, "Did you mean 'onnxruntime'"),
        ({"dla_cores": (0, 0)}, "does not name DLA cores"),
        ({"dla_cores": "1"}, "does not name DLA cores"),
        ({"engines": "a.loadable"}, "runs as net.0.dla.loadable, net.2.dla.loadable, but 1 are named"),
        ({"engines": ["a", "b"], "backend": "onnxruntime"}, "Leave one of the two out"),
        ({"states": {"h": "y"}}, "'h' is not an input"),
        ({"states": {"x": "z"}}, "it is no output"),
        ({"states": {"x": "y"}}, "cannot be fed back"),
    ):
        with pytest.raises(SurgeryError, match=message):
            Session(MODEL, **options)
    shutil.copy("out/net.0.dla.onnx", "out/net.2.dla.onnx")
    for path, message in (
        ("net.onnx", "has no net.manifest.json beside it"),
        ("out/net.0.dla.onnx", "is only a part. Name the whole model, net.onnx"),
        (MODEL, "another version of net.2.dla.onnx"),
    ):
        with pytest.raises(SurgeryError, match=message):
            Session(path)


@pytest.mark.parametrize("change", [{"format": "chw7"}, {"dtype": "fp7"}, {"extra": 1}])
def test_a_damaged_binding_in_the_manifest_is_named(folder, change):
    converted("loadable")
    manifest = json.loads((path := Path("out/net.manifest.json")).read_text())
    manifest["build"]["engines"][0]["inputs"][0] |= change
    path.write_text(json.dumps(manifest))
    with pytest.raises(SurgeryError, match="Cannot read the manifest"):
        Session(MODEL)


def test_a_plugin_op_is_not_simulated(convert):
    convert(parse("(float[1,4] x) => (float[1,4] y) { y = custom.Head(x) }"), verify=False)
    with pytest.raises(SurgeryError, match="plugin op, which only TensorRT can run"):
        Session(MODEL)


def test_it_says_its_back_end_and_never_leaves_the_one_that_was_meant(convert, monkeypatch):
    def no_gpu():
        raise portable.NoHardwareError("CUDA finds no GPU.")

    monkeypatch.setattr("surgery.inference.hardware.Cuda", no_gpu)
    convert(verify=False)
    assert (Session(MODEL).backend, "net.engine is not built" in str(Session(MODEL))) == ("onnxruntime", True)
    Path("out/net.engine").write_text("from the board")
    assert "cannot run the engines: CUDA finds no GPU." in str(Session(MODEL))
    for options in ({"backend": "hardware"}, {"engines": "out/net.engine"}):
        with pytest.raises(SurgeryError, match=r"no GPU\. To simulate the model instead"):
            Session(MODEL, **options)
    monkeypatch.setattr("platform.release", lambda: "5.15.148-tegra")
    with pytest.raises(SurgeryError, match="no GPU"):
        Session(MODEL)
    assert Session(MODEL, backend="onnxruntime").backend == "onnxruntime"


def test_submitted_frames_overlap_on_both_cores_and_the_cpu(folder, monkeypatch):
    frames, _ = converted("cpu-parts")
    with Session(MODEL, dla_cores=(0, 1)) as session:
        wanted, original = [session.run(feeds) for feeds in frames], OnnxModel.run
        together, gate, waiting = threading.Barrier(3, timeout=30), threading.Event(), ["net.1.cpu.onnx"]

        def meet(model, values):
            """One frame waits in the CPU part until two others are in the first DLA part."""
            if model._stage.model in waiting:
                waiting.remove(model._stage.model)
                gate.set()
                together.wait()
            return original(model, values)

        monkeypatch.setattr(OnnxModel, "run", meet)
        array = frames[0]["x"].copy()
        pending = [session.submit({"x": array})]
        array[:] = 0  # the camera reuses its buffer
        assert gate.wait(30)
        waiting += ["net.0.dla.onnx"] * 2
        pending += [session.submit(frames[index % 2]) for index in range(1, 20)]
        for index, frame in enumerate(pending):
            assert_same(wanted[index % 2], session.wait(frame))


def test_closing_finishes_the_frames_and_ends_the_threads(folder):
    frames, _ = converted("cpu-parts")
    session = Session(MODEL)
    pending = [session.submit(frames[0]) for _ in range(4)]
    session.close()
    session.close()
    assert all(frame.done() and frame.exception() is None for frame in pending)
    assert not [each for each in threading.enumerate() if each.name.startswith("session")]
    for call in (session.run, session.submit):
        with pytest.raises(SurgeryError, match="is closed"):
            call(frames[0])


@pytest.mark.parametrize("formats", [{}, {"output_format": "dla_linear"}], ids=["in its buffer", "through the host"])
def test_a_state_is_fed_back_in_order_and_can_be_set(convert, formats):
    model = CASES["state"][0]()
    convert(model, split=True, build=STANDALONE | formats, verify=False)
    xs, state, wanted = [noise(1, 4, 4, 4, seed=seed) for seed in range(4)], np.zeros((1, 32), np.float32), []
    states = [state]
    for x in xs:
        y, state = run(model, {"x": x, "h": state})
        wanted.append(y), states.append(state)
    with Session(MODEL, states={"h": "next_h"}) as session:
        assert bool(session._on_device) != bool(formats)
        for _ in range(2):
            found = [session.wait(frame) for frame in [session.submit({"x": x}) for x in xs]]
            assert [list(each) for each in found] == [["y"]] * 4
            assert min(decibels(want, got["y"]) for want, got in zip(wanted, found, strict=True)) > 50
            session.reset()
        assert decibels(wanted[2], session.run({"x": xs[2], "h": states[2]})["y"]) > 50
        assert decibels(wanted[3], session.run({"x": xs[3]})["y"]) > 50
    with pytest.raises(SurgeryError, match="Give one DLA core"):
        Session(MODEL, states={"h": "next_h"}, dla_cores=[0, 1])


LSTM = "y, hn, cn = LSTM <hidden_size=16> (x, w, r, , , h, c)"
STATES = "float[1,2,16] h, float[1,2,16] c) => (float[3,1,2,16] y, float[1,2,16] hn, float[1,2,16] cn"


@pytest.mark.parametrize(
    ("model", "alike"),
    [
        (parse(f"(float[3,2,8] x, {STATES}) {{ {LSTM} }}", w=noise(1, 64, 8), r=noise(1, 64, 16) / 4), True),
        (
            parse(
                "(float[1,4,4,4] x, float[2,16] h) => (float[2,5] y, float[2,16] hn)"
                "{ y = MatMul(h, w) c = Conv(x, k) hn = Reshape(c, s) }",
                w=noise(16, 5), k=kernel(2, 4), s=i64([2, 16]),
            ),
            False,
        ),
    ],
    ids=["an LSTM's", "the DLA cannot change the batch"],
)  # fmt: skip
def test_a_state_leaves_in_its_inputs_shape_if_the_dla_can_give_it_that(convert, model, alike):
    convert(model, split=True, build=STANDALONE)
    stages = Converted.open(MODEL).deployment.stages
    tensors = {each.name: str(each) for stage in stages for each in (*stage.inputs, *stage.outputs)}
    assert ({stage.device for stage in stages}, tensors["h"] == tensors["hn"]) == ({"dla"}, alike)
    feeds = feeds_for(onnx.load("net.onnx"))
    assert decibels(run(model, feeds)[1], Session(MODEL).run(feeds)["hn"]) > 50
