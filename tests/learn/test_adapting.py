"""`convert --on` against a double whose faults the product does not know."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

from surgery import Pipeline
from surgery.dla.targets.loading import load_target
from tests.deploy.sshd import NEEDS_SSH
from tests.int8.nets import classifier, kernel, samples
from tests.models import f32, i64, noise, parse
from tests.pipeline.test_golden import detector

ALL_THERE = "every node that was planned for the DLA is there"


def network():
    """It is large enough for the DLA to be worth its start."""
    return parse(
        """(float[1,16,28,28] x) => (float[1,16,4,4] y) {
            a = Conv <pads=[1,1,1,1]> (x, u)  r = Relu(a)
            m = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r)
            b = Conv <pads=[1,1,1,1]> (m, v)  s = Sigmoid(b)  p = Mul(b, s)
            z = Resize <coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (p, , two)
            j = Add(z, r)  t = Tanh(j)
            c = Conv <pads=[1,1,1,1]> (t, w)  k = Softmax <axis=1> (c)
            y = AveragePool <kernel_shape=[7,7], strides=[7,7]> (k)
        }""",
        u=kernel(64, 16, 3), v=kernel(64, 64, 3, seed=1), w=kernel(16, 64, 3, seed=2), two=f32([1, 1, 2, 2]),
    )  # fmt: skip


@pytest.fixture
def adapt(surgery, dla):
    def run(*flags, model=None, status=0, on="local"):
        onnx.save(model or network(), "net.onnx")
        done = surgery("convert", "net.onnx", "-o", "out/net.onnx", "--on", on, *flags)
        assert done.status == status, done.out + done.err
        return " ".join((done.out + done.err).split())

    return run


def learned():
    rejects = load_target("out/net.target.yaml").dla.rejects
    return [(each.fault, str(each), *filter(None, [each.only])) for each in rejects]


def manifest():
    return json.loads(Path("out/net.manifest.json").read_text())


def is_op(*ops):
    return lambda layer: layer.op in ops


def test_a_board_that_agrees_costs_one_build(adapt, dla):
    said = adapt()
    assert (len(dla.builds), learned(), ALL_THERE in said) == (1, [], True)
    board = manifest()["board"]
    assert board["measured_ms"] == pytest.approx(dla.ms, rel=1e-3)
    assert board["estimated_ms"] == manifest()["latency"]["latency_ms"]
    assert 0 < board["error"] < 0.01
    assert f"{board['measured_ms']:.4g} ms measured" in said
    assert (manifest()["pipeline"]["target"], "target" in manifest()) == ("orin-jp6", False)


@NEEDS_SSH
def test_a_refused_layer_gets_another_form_and_the_files_need_no_board(adapt, surgery, dla, jetson):
    dla.behave(refuses=lambda layer: layer.op == "AveragePool" and layer["kernel_shape"] > 3)
    said = adapt(on="jetson")
    assert (len(dla.builds), dla.loadables, dla.on_gpu) == (3, 1, [])
    assert learned() == [("unsupported", "AveragePool (window 4 or more)")]
    assert "Layer 'y' (AVERAGEPOOL): Unsupported on DLA" in Path("out/net.target.yaml").read_text()
    assert "JetPack 6.1 or 6.2 (L4T 36.4), TensorRT 10.3.0, power mode MODE_30W. Placement" in said
    assert (jetson.home / "sshd.log").read_text().count("Accepted publickey") == 1

    assert surgery("convert", "net.onnx", "-o", "again/net.onnx", "--target", "out/net.target.yaml").status == 0
    assert Path("again/net.onnx").read_bytes() == Path("out/net.onnx").read_bytes()
    built = json.loads(Path("out/net.engine").read_text())
    subprocess.run(["sh", "out/net.build.sh"], check=True, capture_output=True)
    assert json.loads(Path("out/net.engine").read_text())["model"] == built["model"]
    assert not list(Path("out").glob("*stale*"))


@pytest.mark.parametrize(
    ("behaviour", "most_builds"), [({}, 4), ({"fatal": True}, 7), ({"joins": True}, 5), ({"code": 8602}, 4)]
)
def test_the_cause_of_a_failed_subgraph_is_found(adapt, dla, behaviour, most_builds):
    dla.behave(poisons=is_op("Softmax"), **behaviour)
    adapt()
    assert learned() == [("uncompilable", "Softmax (axes C)" if "fatal" in behaviour else "every Softmax")]
    assert {layer.op for layer in dla.on_gpu} <= {"Softmax", "AveragePool"}
    assert len(dla.builds) <= most_builds


def test_two_layers_that_fail_only_together_are_parted(adapt, dla):
    dla.behave(poisons=lambda layer: layer.op == "Tanh" and any(each.op == "Add" for each in layer.feeders))
    adapt()
    assert learned() == [("uncompilable", "Tanh (after Add)")]
    assert (dla.loadables, dla.on_gpu) == (1, [])


def test_a_subgraph_that_is_too_large_is_cut_in_two(adapt, dla):
    dla.behave(is_too_large=lambda group: sum(layer.op == "Conv" for layer in group) > 2)
    said = adapt()
    assert (learned(), ALL_THERE in said) == ([("uncompilable", "Tanh (name t)")], True)
    assert sum(layer.op == "Conv" for layer in dla.on_dla) == 3


def test_each_layer_that_computes_wrongly_is_rewritten(adapt, dla):
    dla.behave(miscomputes=is_op("MaxPool", "Resize"))
    adapt()
    assert sorted(learned()) == [("wrong", "every MaxPool"), ("wrong", "every Resize")]
    assert (dla.wrong, dla.on_gpu) == ([], [])


@pytest.mark.parametrize("code", [100300, 8502])
def test_a_wrong_layer_with_no_other_form_is_pinned_for_every_model(adapt, surgery, dla, code):
    dla.behave(miscomputes=is_op("Softmax"), code=code)
    adapt()
    assert (dla.wrong, "Softmax" in {layer.op for layer in dla.on_gpu}) == ([], True)
    assert load_target("out/net.target.yaml").tensorrt == {100300: "10.3", 8502: "8.5"}[code]
    raw = surgery("build", "net.onnx", "-o", "raw.engine", "--target", "out/net.target.yaml", "--on", "local")
    assert (raw.status, dla.wrong) == (0, [])


def test_a_fault_that_no_layer_explains_fails_the_run(adapt, dla):
    dla.behave(miscomputes=lambda layer: layer.op == "Tanh" and len(dla.builds) == 1)
    assert "no layer was found" in adapt(status=1)
    assert not Path("out/net.onnx").exists()


def test_a_failure_that_does_not_come_back_is_not_learned(adapt, dla):
    dla.behave(poisons=lambda layer: layer.op == "Tanh" and len(dla.builds) == 1)
    assert "against the plan, and no cause was found" in adapt()
    assert (learned(), "t" in manifest()["board"]["lost_nodes"]) == ([], True)
    assert ALL_THERE in adapt()


def test_a_lower_limit_on_loadables_is_learned(adapt, dla):
    body = "a = Conv <pads=[1,1,1,1]> (x, v) e = Erf(a) y = Conv <pads=[1,1,1,1]> (e, v)"
    dla.behave(cap=1)
    said = adapt(model=parse(f"(float[1,64,40,40] x) => (float[1,64,40,40] y) {{ {body} }}", v=kernel(64, 64, 3)))
    assert (load_target("out/net.target.yaml").dla.max_loadables, ALL_THERE in said) == (1, True)


def test_without_the_gpu_a_refused_layer_goes_to_the_cpu(adapt, dla):
    dla.behave(refuses=is_op("Softmax"))
    said = adapt("--goal", "no-gpu")
    assert [part["device"] for part in manifest()["parts"]][:2] == ["dla", "cpu"]
    assert (Path("out/net.0.dla.loadable").exists(), "an engine of the same layers" in said) == (True, True)
    assert manifest()["board"]["error"] < 0.01


def test_a_constant_that_needs_gpu_fallback_is_learned_only_for_such_builds(adapt, surgery, dla):
    body = "a = Conv <pads=[1,1,1,1]> (x, v) y = Add(a, k)"
    model = parse(
        f"(float[1,64,20,20] x) => (float[1,64,20,20] y) {{ {body} }}", v=kernel(64, 64, 3), k=noise(1, 64, 20, 20)
    )
    dla.behave(needs_fallback=lambda layer: layer.op in ("Add", "Sub") and layer.constants)
    adapt("--goal", "no-gpu", model=model)
    assert {entry[::2] for entry in learned()} == {("unsupported", "no-gpu-fallback")}
    assert [part["device"] for part in manifest()["parts"]] == ["dla", "cpu"]
    checked = json.loads(surgery("check", "net.onnx", "--target", "out/net.target.yaml", "--json").out)
    assert {node["device"] for node in checked["nodes"]} == {"dla"}


def test_an_engine_in_the_dlas_own_format_gets_packed_inputs(convert, dla):
    dla.behave(miscomputes=is_op("MaxPool"))
    convert(network(), on={"host": "local"}, build={"gpu_fallback": False})
    assert (dla.builds[-1]["--inputIOFormats"], learned()) == ("fp16:chw16", [("wrong", "every MaxPool")])


@pytest.mark.parametrize("code", [100300, 110401])
def test_a_layer_that_is_wrong_only_in_int8_leaves_int8(adapt, dla, code):
    np.save("x.npy", samples())
    dla.behave(miscomputes=lambda layer: layer.op == "MaxPool" and layer.in_int8, code=code)
    target = "orin-jp6" if code < 110000 else "orin-jp7"
    adapt("--precision", "int8", "--data", "x.npy", "--min-snr", "5", "--target", target, model=classifier())
    assert (learned()[0], dla.wrong) == (("wrong", "every MaxPool", "int8"), [])
    pools = [layer.in_int8 for layer in dla.on_dla if layer.op == "MaxPool"]
    # Between the Q/DQ of its neighbours, a pool is in INT8 whatever it was meant to be.
    assert (pools, learned()[1:]) == (([False], []) if code < 110000 else ([], [("wrong", "every MaxPool")]))


def test_a_cameras_packed_pixels_reach_the_part(adapt, dla):
    body = "a = Conv <pads=[1,1,1,1]> (x, u) r = Relu(a) y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r)"
    dla.behave(miscomputes=is_op("MaxPool"))
    model = parse(f"(float[1,3,32,32] x) => (float[1,16,16,16] y) {{ {body} }}", u=kernel(16, 3, 3))
    adapt("--goal", "no-gpu", "--camera", "bgr", "--preprocess", "yolo", model=model)
    assert (learned(), dla.wrong) == ([("wrong", "every MaxPool")], [])


def test_a_model_that_ends_in_a_choice_agrees(adapt, dla):
    body = "a = Conv <pads=[1,1,1,1]> (x, v) f = Reshape(a, flat) y, at = TopK(f, k)"
    text = f"(float[1,64,20,20] x) => (float[1,50] y, int64[1,50] at) {{ {body} }}"
    adapt(model=parse(text, v=kernel(64, 64, 3), flat=i64([1, -1]), k=i64([50])))
    assert (learned(), len(dla.builds)) == ([], 1)


def test_a_gpu_target_is_built_and_checked(adapt, dla):
    adapt("--target", "gpu", "--golden", "--report", model=detector())
    assert ("--useDLACore" in dla.builds[0], manifest()["board"]["error"] < 0.01) == (False, True)


def test_without_verification_nothing_is_compared(adapt, dla):
    dla.behave(miscomputes=is_op("Tanh"))
    assert "Outputs: not compared" in adapt("--no-verify")


def test_a_later_run_adds_to_the_file_that_it_was_given(adapt, dla):
    Path("out").mkdir()
    Path("out/net.target.yaml").write_text(own := "# mine\nbase: orin-jp6\ndla: {max_kernel: 16}\n")
    adapt("--target", "out/net.target.yaml")
    assert Path("out/net.target.yaml").read_text() == own
    dla.behave(refuses=is_op("Tanh"))
    adapt("--target", "out/net.target.yaml", "--keep-fp32", "y")
    assert (load_target("out/net.target.yaml").dla.max_kernel, learned()) == (16, [("unsupported", "every Tanh")])
    assert Path("out/net.target.yaml.stale-1").read_text() == own


def test_a_target_file_that_a_run_replaces_is_kept(adapt):
    Path("out").mkdir()
    Path("out/net.target.yaml").write_text(own := "base: orin-jp6\ndla: {rejects: [{op: Tanh}]}\n")
    assert "is kept as net.target.yaml.stale-1" in adapt()
    assert "is kept as" not in adapt()
    assert ([path.read_text() for path in Path("out").glob("*stale*")], learned()) == ([own], [])


def test_the_pipeline_key(surgery, dla):
    onnx.save(network(), "net.onnx")
    dla.behave(code=8602)
    Path("p.yaml").write_text(surgery("init", "net.onnx", "-o", "out/net.onnx", "--on", "local").out)
    assert not dla.builds
    assert (
        json.loads(surgery("run", "p.yaml", "--json", "--max-builds", "1").out)["placement"]["target"] == "orin-jp6.0"
    )
    assert Pipeline.from_dict(yaml.safe_load(Path("p.yaml").read_text())).run().board.tensorrt == "8.6.2"
    assert len(dla.builds) == 1
    Path("dumped.yaml").write_text(yaml.safe_dump(yaml.safe_load("{input: a.onnx, output: b.onnx, on: local}")))
    assert Pipeline.from_yaml("dumped.yaml").settings.on.host == "local"
    assert "two boards" in surgery("run", "p.yaml", "--set", "build.host=other").err
    assert "--target orin-jp6.0" in surgery("run", "p.yaml", "--target", "orin-jp6").err
    assert "Name one with --on" in surgery("convert", "net.onnx", "-o", "o.onnx", "--max-builds", "3").err
