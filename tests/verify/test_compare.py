"""`compare` and the golden files, with the real `polygraphy` command on the other side."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.json import load_json

from tests.int8.nets import classifier, kernel, net, quantize, samples
from tests.models import f32, i64, noise, parse, run

BODY = "a = Conv(x, u) r = Relu(a) b = Conv(r, v) t = Tanh(b) y = Conv(t, w)"


@pytest.fixture
def compare(surgery):
    def call(first, second, *flags):
        names = []
        for name, side in (("a.onnx", first), ("b.onnx", second)):
            names.append(side if isinstance(side, str) else name)
            if not isinstance(side, str):
                onnx.save(side, name)
        done, shown = (surgery("compare", *names, *flags, *more) for more in (["--json"], []))
        assert done.status == shown.status != 2, done.err
        found = json.loads(done.out, parse_constant=pytest.fail)
        assert found["passed"] == (done.status == 0)
        return found | {"text": shown.out}

    return call


def polygraphy(*arguments):
    program = Path(sys.executable).with_name("polygraphy")
    environment = os.environ | {"POLYGRAPHY_AUTOINSTALL_DEPS": "0"}
    return subprocess.run([program, *arguments], capture_output=True, text=True, env=environment)


def anonymous(model):
    """Returns the model with every inner name changed, as another tool would leave it."""
    kept = {value.name for value in (*model.graph.input, *model.graph.output, *model.graph.initializer)}
    for node in model.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"_{ord(name[0])}" for name in names]
    return model


def test_a_model_agrees_with_its_conversion_and_not_with_other_weights(compare, surgery):
    assert surgery("convert", "net.onnx", "-o", "out.onnx").status == 0
    found = compare("net.onnx", "out.onnx")
    assert (found["passed"], found["tolerance"]) == (True, 0.05)
    assert 0 < found["outputs"][0]["error"] < 2e-3
    assert not compare("net.onnx", "out.onnx", "--tolerance", "1e-6")["passed"]
    wrong = compare(net(BODY), net(BODY, w=kernel(8, 8, seed=2) * f32(1.001)))
    assert (wrong["passed"], wrong["tolerance"], "Add --layers to find" in wrong["text"]) == (False, 1e-4, True)


def test_fp16_overflow_is_not_hidden(compare):
    text = "(float[1,4] x) => (float[1,4] y) {{ h = Cast <to={}> (x) s = Mul(h, h) d = Div(s, h) y = Cast <to=1> (d) }}"
    np.save("d.npy", np.full((1, 4), 300, np.float32))
    found = compare(parse(text.format(1)), parse(text.format(10)), "--data", "d.npy", "--layers")
    assert (found["passed"], found["first_divergence"], found["outputs"][0]["error"]) == (False, "s", None)


@pytest.mark.parametrize("rename", [lambda model: model, anonymous])
def test_finds_the_first_layer_that_diverges_under_any_names(compare, rename):
    found = compare(net(BODY), rename(net(BODY, v=kernel(8, 8, seed=9))), "--layers")
    assert [(row["name"], row["passed"]) for row in found["layers"]] == list(
        zip("arbty", [True] * 2 + [False] * 3, strict=True)
    )
    assert "diverges is 'b', from Conv node 'b'" in found["text"]


def test_follows_tensors_into_other_layouts(compare, surgery):
    body = "a = MatMul(x, k) r = Relu(a) b = MatMul(r, m) t = Tanh(b) y = MatMul(t, m)"
    onnx.save(parse(f"(float[1,5,4] x) => (float[1,5,6] y) {{ {body} }}", k=noise(4, 6), m=noise(6, 6)), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--precision", "keep").status == 0
    rows = compare("net.onnx", "out.onnx", "--layers")["layers"]
    assert [row["name"] for row in rows] == list("arbty")
    assert {row["paired_by"] for row in rows[:-1]} == {"numbers"}
    assert max(row["error"] for row in rows) < 1e-5


def test_a_tensor_that_was_rescaled_on_purpose_is_no_alarm(compare):
    moved = anonymous(net(BODY, u=kernel(8, 4) * 4, v=kernel(8, 8, seed=1) / 4))
    found = compare(net(BODY), moved, "--layers")
    assert [(row["name"], row["passed"]) for row in found["layers"]] == [(name, True) for name in "bty"]


def test_interfaces_that_differ(compare, surgery):
    onnx.save(classifier(), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--dla-io").status == 0
    assert compare("net.onnx", "out.onnx")["passed"]
    assert compare("out.onnx", "net.onnx")["passed"]
    one = "(float[2,3] {0}) => (float[{2}] {1}) {{ r = Relu({0}) {1} = {3} }}"
    plain = parse(one.format("x", "y", "2,3", "Neg(r)"))
    assert "Paired in their order" in compare(plain, parse(one.format("in", "out", "2,3", "Neg(r)")))["text"]
    cut = compare(plain, parse("(float[2,3] x) => (float[2,3] r) { r = Relu(x) }"))
    assert (cut["passed"], [row["name"] for row in cut["outputs"]]) == (True, ["r"])
    reshaped = compare(plain, parse(one.format("x", "y", "3,2", "Reshape(r, s)"), s=i64([3, 2])))
    assert "has shape 3x2, not 2x3" in reshaped["text"]
    lost = compare(parse("(float[2,3] x) => (float[2,3] y, float[2,3] z) { r = Relu(x) y = Neg(r) z = Abs(x) }"), plain)
    assert (lost["passed"], "'z' is missing from b.onnx" in lost["text"]) == (False, True)


def test_a_dynamic_side_takes_the_others_shape_and_other_types_pass_through(compare):
    text = "(float[{0},3] x, int64[2] i, bool[1] c) => (int64[{0},1] y, bool[1] d, float[0] e) "
    text += "{{ g = Gather <axis=1> (x, i) y = ArgMax <axis=1> (g) d = Not(c) e = Identity(none) }}"
    found = compare(*(parse(text.format(batch), none=noise(0)) for batch in ("N", 5)), "--layers")
    assert (found["passed"], "proves little" in found["text"]) == (True, True)


def test_int8_is_simulated_and_judged_by_signal_to_noise(compare):
    simulated = quantize(classifier()).int8.simulation.outputs.snr["y"]
    np.save("new.npy", samples(16, seed=5))
    found = compare("in.onnx", "out.onnx", "--data", "new.npy")
    assert (found["passed"], found["min_snr"]) == (True, 20)
    assert found["outputs"][0]["snr"] == pytest.approx(simulated, abs=3)
    assert not compare("in.onnx", "out.onnx", "--data", "new.npy", "--min-snr", "80")["passed"]


def test_polygraphy_reads_what_compare_saves(compare):
    compare(net(BODY), net(BODY), "--save-inputs", "in.json", "--save-outputs", "out.json")
    onnx.save(net(BODY, w=kernel(8, 8, seed=9)), "wrong.onnx")
    flags = "--onnxrt", "--load-inputs", "in.json", "--load-outputs", "out.json"
    assert [polygraphy("run", name, *flags).returncode for name in ("a.onnx", "wrong.onnx")] == [0, 1]


@pytest.mark.parametrize("suffix", [".json", ""], ids=["files", "folders"])
def test_compare_reads_what_polygraphy_saves(compare, surgery, suffix):
    onnx.save(net(BODY), "a.onnx")
    inputs, outputs = f"in{suffix}", f"out{suffix}"
    flags = "--iterations", "3", "--onnx-outputs", "mark", "all", "--save-inputs", inputs, "--save-outputs", outputs
    assert polygraphy("run", "a.onnx", "--onnxrt", *flags).returncode == 0
    found = compare(outputs, "a.onnx", "--load-inputs", inputs)
    assert (found["passed"], found["samples"]) == (True, 3)
    assert compare(outputs, net(BODY, v=kernel(8, 8, seed=9)), "--data", inputs, "--layers")["first_divergence"] == "b"
    assert compare(outputs, outputs)["passed"]
    compare("a.onnx", "a.onnx", "--data", inputs, "--save-outputs", "only_y.json")
    assert "'a' is missing" in compare(outputs, "only_y.json")["text"]
    np.save("two.npy", samples(2))
    assert "of 3 samples, and there are only 2" in surgery("compare", outputs, "a.onnx", "--data", "two.npy").err
    assert "not a list of inputs" in surgery("compare", "a.onnx", "a.onnx", "--data", outputs).err
    assert "Give the inputs" in surgery("compare", outputs, "a.onnx").err
    assert "A file of inputs goes after --data" in surgery("compare", inputs, "a.onnx").err


def golden_check(model):
    """Runs the manifest's check command, with ONNX Runtime on a model in place of TensorRT on the engine."""
    program, verb, *rest = shlex.split(json.loads(Path("out.manifest.json").read_text())["golden"]["command"])
    assert [program, *rest[:4]] == ["polygraphy", "./out.engine", "--model-type", "engine", "--trt"]
    return polygraphy(verb, model, "--onnxrt", *rest[4:])


@pytest.mark.parametrize("flags", ["", "--dla-io", "--precision int8 --data d.npy", "--no-verify"])
def test_the_golden_command_passes_the_result_and_fails_another(surgery, flags):
    model, other = classifier(), classifier()
    for each in (model, other):
        each.graph.node[-1].output[0] = each.graph.output[0].name = "the: $(scores)"
    other.graph.initializer[-1].raw_data = noise(10, seed=1).tobytes()
    np.save("d.npy", samples())
    for name, each in (("wrong", other), ("out", model)):
        onnx.save(each, "net.onnx")
        done = surgery("convert", "net.onnx", "-o", f"{name}.onnx", "--golden", *flags.split())
        assert "polygraphy run" in done.out, done.err
    right, wrong = golden_check("out.onnx"), golden_check("wrong.onnx")
    assert (right.returncode, wrong.returncode) == (0, 1), right.stdout + right.stderr
    assert "Difference exceeds tolerance" in wrong.stdout + wrong.stderr
    feeds, (_, (saved, *_)) = load_json("out.inputs.json")[0], load_json("out.outputs.json")[0]
    original = run(model, {"x": feeds["x"].astype(np.float32)})[0]
    np.testing.assert_allclose(saved["the: $(scores)"].ravel(), original.ravel(), atol=2e-3)
    assert surgery("compare", "out.outputs.json", "out.onnx", "--data", "out.inputs.json").status == 0


def test_the_golden_command_is_one_that_polygraphy_takes_for_an_engine(surgery):
    surgery("convert", "net.onnx", "-o", "out.onnx", "--golden")
    _, *line = shlex.split(json.loads(Path("out.manifest.json").read_text())["golden"]["command"])
    assert polygraphy(*line, "--gen-script", "check.py").returncode == 0
    assert all(words in Path("check.py").read_text() for words in ("TrtRunner", "out.engine", "out.outputs.json"))


def test_a_later_run_removes_golden_files_and_a_report_that_would_pass_for_its_own(convert):
    convert(golden=True, report=True)
    Path("out/net.inputs.json").write_text("mine")
    convert()
    assert sorted(os.listdir("out")) == ["net.build.sh", "net.inputs.json", "net.manifest.json", "net.onnx"]


def test_a_real_engine_is_compared_or_rejected_without_a_gpu(surgery, tensorrt):
    assert surgery("build", "net.onnx", "-o", "net.bin", "--device", "gpu").status == 0
    done = surgery("compare", "net.onnx", "net.bin")
    if done.status == 2:
        assert "cannot load net.bin on this machine" in done.err
        assert "--golden" in done.err
    else:
        assert (done.status, "agrees with" in done.out) == (0, True)


@pytest.fixture
def gpu(tensorrt, monkeypatch):
    """No engine loads without a GPU. This one holds a model, which Polygraphy's runner for ONNX Runtime runs."""
    trt, formats = tensorrt.trt, {}

    def deserialize(content):
        graph = onnx.load_from_string(content).graph
        tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
        return SimpleNamespace(
            content=content,
            num_io_tensors=len(tensors),
            get_tensor_name=list(tensors).__getitem__,
            get_tensor_format=lambda name: formats.get(name, trt.TensorFormat.LINEAR),
            get_tensor_mode=lambda name: trt.TensorIOMode.INPUT if name == "x" else trt.TensorIOMode.OUTPUT,
            get_tensor_dtype=lambda name: {1: trt.float32, 10: trt.float16}[tensors[name].elem_type],
            get_tensor_shape=lambda name: trt.Dims([dim.dim_value or -1 for dim in tensors[name].shape.dim]),
            get_tensor_profile_shape=lambda *_: [trt.Dims([batch, 4]) for batch in (3, 5, 8)],
        )

    monkeypatch.setattr(tensorrt.backend, "engine_from_bytes", deserialize)
    monkeypatch.setattr(tensorrt.backend, "TrtRunner", lambda engine: OnnxrtRunner(SessionFromOnnx(engine.content)))
    return formats


def test_an_engine_gets_its_own_types_and_shapes(compare, surgery, gpu, tensorrt):
    onnx.save(classifier(), "net.onnx")
    assert surgery("convert", "net.onnx", "-o", "out.onnx", "--dla-io").status == 0
    Path("out.onnx").rename("out.engine")
    found = compare("net.onnx", "out.engine")
    assert (found["passed"], found["tolerance"]) == (True, 0.05)
    assert found["outputs"][0]["error"] > 0
    gpu["y"] = tensorrt.trt.TensorFormat.DLA_LINEAR
    assert "Polygraphy cannot reorder" in surgery("compare", "net.onnx", "out.engine").err


def test_noise_for_a_dynamic_engine_is_within_its_profile(compare, gpu):
    model = parse("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
    Path("e.plan").write_bytes(model.SerializeToString())
    for flags, batch in (((), 5), (("--shape", "x=7x4"), 7)):
        assert compare(model, "e.plan", "--save-inputs", "in.json", *flags)["passed"]
        assert {feeds["x"].shape for feeds in load_json("in.json")} == {(batch, 4)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("net.onnx absent.onnx", "does not exist"),
        ("net.onnx absent.json", "does not exist"),
        ("net.onnx absent.engine", "Cannot read the engine"),
        ("net.onnx x.loadable", "only cuDLA"),
        ("net.onnx other.onnx", "takes 'x' as 1x4x8x8"),
        ("net.onnx net.onnx --shape z=1x3", "not an input"),
        ("net.onnx net.onnx --save-outputs net.onnx", "would be both"),
        ("net.onnx net.onnx --save-outputs a.json --save-inputs a.json", "would be both"),
        ("net.onnx net.onnx --target nano", "There is no target"),
        ("net.onnx net.onnx --tolerance nan", "finite number"),
        ("net.onnx net.onnx --preprocess yolo", "Name their folder"),
    ],
)
def test_mistakes(surgery, files, arguments, words):
    onnx.save(net(BODY), "other.onnx")
    before = files()
    done = surgery("compare", *arguments.split())
    assert (done.status, words in done.err, files()) == (2, True, before), done.err
