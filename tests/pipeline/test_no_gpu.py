"""The goal no-gpu gives standalone loadables and parts for the CPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import PassManager
from surgery.dla.assignment import Board, Stream, assign
from tests.detectors import detector
from tests.models import feeds_for, i64, noise, parse, run

IMAGE = "float[1,64,32,32]"
HEAVY = "Conv <pads=[1,1,1,1]>"


def net(body, outputs=f"{IMAGE} y", **constants):
    return parse(f"({IMAGE} x) => ({outputs}) {{ {body} }}", w=noise(64, 64, 3, 3) / 24, **constants)


def attention():
    body = f"""a = {HEAVY} (x, w)  q = Reshape(a, heads)  k = Transpose <perm=[0,1,3,2]> (q)  s = MatMul(q, k)
        p = Softmax <axis=3> (s)  v = MatMul(p, q)  b = Reshape(v, back)  c = Add(a, b)  y = {HEAVY} (c, w)"""
    return net(body, heads=i64([1, 16, 4, 1024]), back=i64([1, 64, 32, 32]))


def manifest():
    return json.loads(Path("out/net.manifest.json").read_text())


def devices(model, **settings):
    return [part.device for part in PassManager(goal="no-gpu", verify=False, **settings).run(model).parts]


def chained(feeds):
    """Runs the written parts in plain ONNX Runtime."""
    for record in manifest()["parts"]:
        part = onnx.load(Path("out", record["path"]))
        types = {v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in part.graph.input}
        results = run(part, {name: feeds[name].astype(dtype) for name, dtype in types.items()})
        feeds = feeds | dict(zip(record["outputs"], results, strict=True))
    return feeds


def test_a_detector_is_one_loadable_and_a_join(convert, surgery, board):
    model = detector()
    text, feeds = convert(model, goal="no-gpu", golden=True, report=True), feeds_for(model)
    found = manifest()
    assert [part["path"] for part in found["parts"]] == ["net.0.dla.onnx", "net.1.cpu.onnx"]
    assert ([each["path"] for each in found["build"]["engines"]], found["build"]["gpu_nodes"]) == (
        ["net.0.dla.loadable"],
        [],
    )
    got, (want,) = chained(feeds)["y"], run(model, feeds)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, atol=0.2)
    assert "its Constant layer may need GPU fallback" in text
    assert "0 on the GPU, 7 on the CPU" in text
    assert "derived from its datasheet, and were not measured" in text
    assert 'class="cpu"' in Path("out/net.report.html").read_text()

    flags = board("out/net.build.sh").flags
    assert ("--buildDLAStandalone" in flags, "--allowGPUFallback" in flags) == (True, False)
    assert [flag for flag in flags if flag.startswith("--onnx")] == ["--onnx=./net.0.dla.onnx"]

    estimate, check = (json.loads(surgery(name, "out/net.onnx", "--json").out) for name in ("estimate", "check"))
    assert (estimate["gpu_ms"], estimate["cpu_ms"] > 0) == (0, True)
    assert (estimate["latency_ms"], estimate["cpu_ms"]) == (found["latency"]["latency_ms"], found["latency"]["cpu_ms"])
    assert [node["device"] for node in check["nodes"]] == [node["device"] for node in found["placement"]["nodes"]]
    alone = json.loads(surgery("estimate", "out/net.1.cpu.onnx", "--json").out)
    assert {layer["device"] for layer in alone["layers"]} == {"cpu"}
    assert "is a CPU part" in surgery("build", "out/net.1.cpu.onnx", "-o", "e.engine").err


def test_attention_is_one_cpu_part_in_fp32(convert):
    convert(attention(), goal="no-gpu")
    assert [part["device"] for part in manifest()["parts"]] == ["dla", "cpu", "dla"]
    graph = onnx.shape_inference.infer_shapes(onnx.load("out/net.1.cpu.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert [types[n.output[0]] for n in graph.node if n.op_type in ("MatMul", "Softmax")] == [
        onnx.TensorProto.FLOAT
    ] * 3


def test_only_a_subgraph_with_enough_work_gets_another_loadable():
    light, heavy = (net(f"a = {HEAVY} (x, w)  e = Erf(a)  y = {last}") for last in ("Relu(e)", f"{HEAVY} (e, w)"))
    assert (devices(light), devices(heavy)) == (["dla", "cpu"], ["dla", "cpu", "dla"])
    assert devices(heavy, require={"max_segments": 1}).count("dla") == 1
    assert devices(light, passes=[{"place-layers": {"dla": "y"}}]) == ["dla", "cpu", "dla"]


def test_a_core_holds_only_so_many_loadables(folder):
    (folder / "t.yaml").write_text("base: orin-jp6\ndla: {max_loadables: 2}")
    body = f"a = {HEAVY} (x, w)  b = Erf(a)  c = {HEAVY} (b, w)  d = Erf(c)  y = {HEAVY} (d, w)"
    assert devices(net(body), target="t.yaml").count("dla") == 2


def test_the_summary_warns_if_the_cpu_dominates(convert):
    assert "the CPU dominates" not in convert(net(f"a = {HEAVY} (x, w)  y = Erf(a)"), goal="no-gpu", verify=False)
    Path("t.yaml").write_text("base: orin-jp6\nrates: {cpu_elements_per_second: 1e6, cpu_evidence: observed}")
    text = convert(goal="no-gpu", verify=False, target="t.yaml")
    assert ("the CPU dominates" in text, "were measured on such a board" in text) == (True, True)


def test_cpu_time_lowers_the_frame_rate():
    stream = Stream(dla_ms=4, gpu_ms=0, gpu_only_ms=50, loadables=1, cpu_ms=6)
    best = assign([stream], Board(cores=1, max_loadables=16, two_core_speedup=2))
    assert (best.frame_rates(), best.worst_latency_ms(0)) == ([pytest.approx(100)], 10)


def test_an_op_that_tensorrt_lacks_is_no_obstacle(convert):
    model = net(f"a = {HEAVY} (x, w)  y = Det(a)", "float[1,64] y")
    assert "cannot build the Det node" in convert(model, verify=False)
    assert "Notice" not in convert(goal="no-gpu", verify=False)


def plugin(name, attributes=""):
    model = parse(
        f"""(float[1,4,8,8] x) => (int32[1,1] n, float[1,5,4] b, float[1,5] s, int32[1,5] c) {{
            a = Conv(x, w)  t = Transpose <perm=[0,2,3,1]> (a)  r = Reshape(t, rows)  p = Sigmoid(r)
            n, b, s, c = TRT.{name} <max_output_boxes=5, score_threshold=0.5, iou_threshold=0.5{attributes}> (r, p)
        }}""",
        w=noise(4, 4, 1, 1),
        rows=i64([1, 64, 4]),
    )
    model.opset_import.add(domain="TRT", version=1)
    return model


def test_an_nms_plugin_becomes_standard_ops(convert):
    convert(plugin("EfficientNMS_TRT"), goal="no-gpu")
    assert [part["device"] for part in manifest()["parts"]] == ["dla", "cpu"]
    assert chained({"x": noise(1, 4, 8, 8)})["n"].tolist() == [[5]]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (plugin("Warp"), {}, "(Warp) to the CPU, where ONNX Runtime has no such op"),
        (plugin("EfficientNMS_TRT", ", novel=1"), {}, "stays a plugin because"),
        (attention(), {"build": {"device": "gpu"}}, "builds nothing for the GPU"),
        (attention(), {"build": {"gpu_fallback": True}}, "Remove it, or 'gpu_fallback'"),
        (attention(), {"build": {"engine": "a.engine"}}, "Each part gets an engine of its own"),
    ],
)
def test_what_cannot_work_is_refused(convert, model, settings, message):
    assert message in convert(model, status=2, goal="no-gpu", **settings)
    assert not Path("out").exists()


def test_a_part_that_onnx_runtime_cannot_load_is_refused(convert):
    model = net(f"a = {HEAVY} (x, w)  i = Cast <to=5> (a)  y = Relu(i)", "int16[1,64,32,32] y")
    assert "ONNX Runtime cannot load part 1" in convert(model, status=2, goal="no-gpu", verify=False)


def test_a_later_run_removes_the_cpu_parts(convert):
    convert(attention(), goal="no-gpu", verify=False)
    convert(verify=False)
    assert sorted(path.name for path in Path("out").iterdir()) == ["net.build.sh", "net.manifest.json", "net.onnx"]
