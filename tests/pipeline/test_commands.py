import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import Observer, Pipeline, save_onnx_model
from surgery.options import field_help
from surgery.passes import PASSES
from tests.models import conv_bn_relu, interface, noise, ops, parse, run, weights

ROOT = Path(__file__).parents[2]
DYNAMIC = "(float[N,3,H,8] x) => (float[N,3,H,8] y) { y = Relu(x) }"


def pipeline(text=""):
    Path("p.yaml").write_text(f"input: net.onnx\noutput: out/net.onnx\n{text}")
    return "p.yaml"


def manifest(path="out/net.manifest.json"):
    return json.loads(Path(path).read_text())


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_convert_writes_the_model_its_manifest_and_its_script(surgery, files):
    done = surgery("convert", "net.onnx", "-o", "out/net.onnx")
    assert done.status == 0
    assert set(files()) == {"net.onnx", "out/net.onnx", "out/net.manifest.json", "out/net.build.sh"}
    assert ops(onnx.load("out/net.onnx")) == ["Cast", "Conv", "Relu", "Cast"]
    assert interface(onnx.load("out/net.onnx")) == interface(conv_bn_relu())
    for words in ("fold-batchnorm ", "3 -> 2 ", "Verified on 8 samples of noise", "Predicted for orin-jp6: 1 DLA"):
        assert words in done.out
    record = manifest()
    assert (record["source"]["sha256"], record["output"]["sha256"]) == (sha256("net.onnx"), sha256("out/net.onnx"))
    assert record["tools"]["onnx"] == onnx.__version__
    assert [check["tolerance"] for check in record["verification"]["checks"]] == [1e-4, 0.05]
    assert (record["placement"]["predicted"], record["placement"]["segments"]) == (True, 1)


def test_the_manifests_pipeline_runs_again_to_the_same_files(surgery, files):
    surgery("convert", "net.onnx", "-o", "out/net.onnx", "--target", "xavier")
    before = files()
    Pipeline.from_dict(manifest()["pipeline"], "out").run()
    assert files() == before


@pytest.mark.parametrize("name", ["net.onnx", "a: #b {c} 'é'.onnx", "010"])
@pytest.mark.parametrize(
    "flags", [[], ["--precision", "keep", "--target", "gpu", "--shape", "x=1x3x6x6", "--no-verify"]]
)
def test_init_prints_what_convert_runs(surgery, files, name, flags):
    os.rename("net.onnx", name)
    Path("p.yaml").write_text(surgery("init", name, *flags).out)
    assert surgery("run", "p.yaml").status == 0
    by_file = files()
    shutil.rmtree("build")
    assert surgery("convert", name, "-o", f"build/{name}", *flags).status == 0
    assert files() == by_file


def test_init_lists_the_inputs_to_pin(surgery):
    onnx.save(parse(DYNAMIC), "net.onnx")
    Path("p.yaml").write_text(printed := surgery("init", "net.onnx").out)
    assert '# "x": [1, 3, 1, 8]  # declared as "Nx3xHx8"' in printed
    assert "the DLA needs static shapes. Pin 'x'" in surgery("run", "p.yaml").out


@pytest.mark.parametrize("flag", ["x=2x3x4x8", "x:2x3x4x8", "'x':2x3x4x8", "x=2,3,4,8"])
def test_shape_pins_the_inputs_and_the_outputs(surgery, flag):
    onnx.save(parse(DYNAMIC), "net.onnx")
    assert surgery("run", pipeline(), "--shape", flag).status == 0
    assert interface(onnx.load("out/net.onnx")) == interface(parse(DYNAMIC.replace("N,3,H", "2,3,4")))


def test_an_initializer_listed_as_an_input_gets_a_notice(surgery):
    onnx.save(parse("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=noise(2)), "net.onnx")
    assert "also listed as input (w) will be constant" in surgery("run", pipeline()).out
    assert [value.name for value in onnx.load("out/net.onnx").graph.input] == ["x"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--set verify.tolerance=1e-5", 1, "Verification failed in pass 'convert-dtype'"),
        ("--set require.max_segments=0", 1, "max_segments is 0, and the longest path has 1 DLA subgraph"),
        ("--set require.max_gpu_nodes=0 --set passes.place-layers.gpu=y", 1, "Not on the DLA: y"),
        ("--set require.max_segments=1 --set passes.place-layers.gpu=*", 1, "no node at all"),
        ("--set input=absent.onnx", 2, "does not exist"),
        ("--set output=p.yaml", 2, "both the pipeline file and the output"),
        ("--set output=out", 2, "it is a folder"),
        ("--set save.external_data_name=../w.bin", 2, "outside the model's folder"),
        ("--set save.external_data_name=net.build.sh", 2, "both the build script and the external data"),
        ("--set build.engine=net.onnx", 2, "both the input model and the engine"),
        ("--shape y=1x3x6x6", 2, "which is not an input"),
        ("--shape x=1x3x7x7", 2, "cannot be pinned"),
        ("--shape x", 2, "is not NAME=SIZES"),
        ("--data absent.npz", 2, "does not exist"),
        ("--target nano", 2, "There is no target"),
        ("--precison fp16", 2, "No such option"),
    ],
)
def test_a_failure_has_its_status_and_leaves_earlier_outputs(surgery, files, arguments, status, words):
    assert surgery("run", pipeline(), "--set", "passes.convert-dtype.to=keep").status == 0
    before = files()
    done = surgery("run", "p.yaml", *arguments.split())
    assert (done.status, files()) == (status, before)
    assert words in done.err


@pytest.mark.parametrize("name", ["net.manifest.json", "net.build.sh", "net.onnx"])
def test_a_model_and_its_companions_are_replaced_together_or_not_at_all(surgery, files, monkeypatch, name):
    def replace(source, target, real=os.replace):
        if target.name == name:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    surgery("run", pipeline("save: {external_data: true}"), "--target", "xavier")
    before = files()
    monkeypatch.setattr(os, "replace", replace)
    done = surgery("run", "p.yaml", "--set", "passes.convert-dtype.to=keep")
    assert (done.status, files()) == (2, before)
    assert "No space left on device" in done.err


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Relu(nothing)", "which nothing defines"),
        ("h = Relu(y)  y = Relu(h)", "has a cycle"),
        ("h = Relu(x)", "Nothing computes the output"),
        ("y = MatMul(x, x)", "is not valid on its inputs"),
    ],
)
def test_a_broken_graph_is_rejected(surgery, body, words):
    onnx.save(parse(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}"), "net.onnx")
    done = surgery("run", pipeline())
    assert done.status == 2
    assert words in done.err


def test_converting_in_place_with_a_sidecar(surgery, files):
    save_onnx_model(conv_bn_relu(), "net.onnx", True, "net.data")
    Path("p.yaml").write_text("input: net.onnx\noutput: net.onnx\npasses: [fold-batchnorm]\n")
    for _ in range(2):
        done = surgery("run", "p.yaml", "--set", "save={external_data: true, external_data_name: net.data}")
        assert "has replaced the input" in done.out
    feeds = {"x": noise(1, 3, 6, 6)}
    np.testing.assert_allclose(run(onnx.load("net.onnx"), feeds), run(conv_bn_relu(), feeds), atol=1e-4)
    assert len(files()) == 5


def test_no_verify_says_so(surgery):
    assert "Not verified" in surgery("run", pipeline(), "--no-verify").out
    assert manifest()["verification"] == {"verified": False}


def test_a_models_names_cannot_control_the_terminal(surgery):
    model = parse("(float[2] x) => (float[2] y) { y = Erf(x) }")
    model.graph.node[0].name = "[bold]\x1b[2J"
    onnx.save(model, "net.onnx")
    out = surgery("run", pipeline('passes: [{convert-dtype: {keep_fp32: "\\e[2J"}}, place-layers]')).out
    assert "[bold]" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("name", PASSES)
def test_passes_describes_every_option(surgery, name):
    assert name in surgery("passes").out
    out = surgery("passes", name).out
    assert all(f"{key} (" in out and field_help(PASSES[name])[key] in out for key in PASSES[name].model_fields)


def test_an_unknown_command_gets_the_nearest(surgery):
    done = surgery("convrt")
    assert done.status == 2
    assert "Did you mean 'convert'?" in done.err


def test_python_gets_the_result_and_the_progress(folder):
    class Log(Observer):
        def working(self, task, done=0, total=None):
            seen.append((task, done, total))

    seen = []
    result = Pipeline.from_yaml(pipeline()).run(Log())
    assert [report.nodes_after for report in result.reports] == [3, 2, 2, 4, 4]
    assert all(report.seconds > 0 for report in result.reports)
    assert result.files[0] == folder / "out" / "net.onnx"
    assert ("Verifying after lower-for-dla", 7, 8) in seen


def test_the_example_gives_the_same_bytes_in_every_process(tmp_path):
    for seed in "12":
        command = [sys.executable, "-m", "surgery", "run", "examples/pipeline.yaml"]
        command += ["--set", f"output={tmp_path}/{seed}.onnx"]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert sha256(tmp_path / "1.onnx") == sha256(tmp_path / "2.onnx")
    original, result = onnx.load(ROOT / "examples" / "digits.onnx"), onnx.load(tmp_path / "1.onnx")
    assert {"BatchNormalization", "HardSwish", "Gemm"} <= set(ops(original))
    assert not {"HardSwish", "GlobalAveragePool", "Gemm"} & set(ops(result))
    assert ops(result).count("BatchNormalization") == ops(original).count("HardSwish")  # the Scale in each
    assert [any("model_." in name for name in weights(model)) for model in (original, result)] == [True, False]


def test_json_prints_the_manifest_and_nothing_else(surgery):
    Path("loader.py").write_text(
        "import numpy\ndef load_data():\n    print('loading')\n    yield numpy.random.RandomState(0).rand(1, 3, 6, 6)"
    )
    for command in (["convert", "net.onnx", "-o", "out/net.onnx"], ["run", pipeline()]):
        done = surgery(*command, "--json", "--data", "loader.py")
        assert (done.status, done.out) == (0, Path("out/net.manifest.json").read_text())
        assert all(words in done.err for words in ("loading", "fold-batchnorm", "Wrote out/net.onnx"))


def test_init_writes_the_fp32_patterns_as_text(surgery):
    patterns = ["/head/*", 'a: [b], "c" #{d}\n- é']
    Path("p.yaml").write_text(surgery("init", "net.onnx", *(f"--keep-fp32={each}" for each in patterns)).out)
    assert [step.keep_fp32 for step in Pipeline.from_yaml("p.yaml").passes if hasattr(step, "to")] == [tuple(patterns)]


@pytest.mark.parametrize("precision", ["keep", "fp32"])
def test_keep_fp32_needs_a_narrower_precision(surgery, precision):
    done = surgery("convert", "net.onnx", "-o", "out.onnx", "--keep-fp32", "y", "--precision", precision)
    assert (done.status, "lowers no precision" in done.err) == (2, True)


def in_a_process(*arguments, **streams):
    return subprocess.run([sys.executable, "-m", "surgery", *arguments], text=True, **streams)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("arguments", ["--help", "convert net.onnx -o out.onnx --json"])
def test_output_on_a_full_disk_gives_status_2(folder, files, arguments):
    with open("/dev/full", "w") as full:
        done = in_a_process(*arguments.split(), stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, set(files())) == (2, {"net.onnx"})
    assert "output cannot be written: No space left" in done.stderr


def test_a_disk_that_fills_during_a_run_stops_it(surgery, files, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", full)
        done = surgery("convert", "net.onnx", "-o", "out.onnx")
    assert (done.status, set(files())) == (2, {"net.onnx"})


def test_a_closed_pipe_loses_no_conversion(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert in_a_process("convert", "net.onnx", "-o", "out.onnx", "--no-verify", stdout=pipe).returncode == 0
    assert ops(onnx.load("out.onnx")) == ["Cast", "Conv", "Relu", "Cast"]
