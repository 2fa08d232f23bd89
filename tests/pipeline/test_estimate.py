"""The estimate command, for one model and for several."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import f32, i64, noise, parse

CONV = "Conv<pads=[3,3,3,3]>"
W = noise(64, 64, 7, 7) / 56


def save(path, body=f"a = {CONV}(x, w) y = Relu(a)", shape="1,64,56,56", names=None, **more):
    """The default takes about 2 ms on the DLA in FP16, and far less on the GPU."""
    model = parse(f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}", w=W, **more)
    for node in model.graph.node:
        node.name = names or f"{Path(path).stem}/{node.output[0]}"
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path)


@pytest.fixture
def estimate(surgery):
    """Gives the JSON document. The folder has a.onnx, b.onnx, and broken.onnx, whose Erf needs the GPU."""
    save("a.onnx")
    save("b.onnx")
    save("broken.onnx", f"a = {CONV}(x, w) e = Erf(a) y = {CONV}(e, w)")

    def call(line):
        done = surgery("estimate", *line.split(), "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return call


@pytest.fixture
def said(surgery, estimate):
    """Gives all that was printed, on one line."""

    def call(line, status=0):
        done = surgery("estimate", *line.split())
        assert done.status == status, done.err
        return " ".join((done.out + done.err).split())

    return call


@pytest.fixture
def converted(surgery, estimate):
    def call(output, *flags, model="a.onnx"):
        assert surgery("convert", model, "-o", output, "--no-verify", *flags).status == 0

    return call


def column(document, key):
    return [each[key] for each in document["models"]]


def test_one_model_adds_up_and_writes_nothing(estimate, files):
    before, found = files(), estimate("broken.onnx")
    assert found["latency_ms"] == pytest.approx(sum(each["ms"] for each in found["layers"]), rel=1e-3)
    on_gpu = sum(each["ms"] for each in found["layers"] if each["device"] == "gpu")
    assert found["gpu_ms"] == pytest.approx(on_gpu, rel=1e-3)
    assert found["range"][0] < found["latency_ms"] < found["range"][1]
    assert (found["estimated"], found["loadables"], "assignment" in found, files()) == (True, 2, False, before)


@pytest.mark.parametrize(
    ("flags", "key", "change"),
    [
        ("--precision int8", "latency_ms", -1),
        ("--dla-clock 800", "latency_ms", 1),
        ("--module orin-nx", "gpu_only_ms", 1),
        ("--gpu a/*", "loadables", -1),
        ("--no-gpu-fallback", "gpu_ms", -1),
    ],
)
def test_each_flag_moves_the_estimate(estimate, flags, key, change):
    assert np.sign(estimate(f"a.onnx {flags}")[key] - estimate("a.onnx")[key]) == change


def test_the_table_fits_the_terminal(surgery, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    onnx.save(parse("(float[1,3,224,224] x) => (float[1,8,?,?] y) { y = Conv(x, w) }", w=noise(8, 3, 7, 7)), "c.onnx")
    table = surgery("estimate", "c.onnx").out.partition("The slowest layers")[2]
    assert max(map(len, table.splitlines())) <= 100
    assert "of the MACs idle" in " ".join(table.split())


def test_nodes_of_one_name_get_their_own_hints(estimate):
    save("same.onnx", f"a = {CONV}(x, w) e = Erf(a) y = {CONV}(e, w)", names="same")
    (erf,) = (each for each in estimate("same.onnx")["layers"] if each["op"] == "Erf")
    assert "no Erf layer" in erf["help"]
    assert estimate("same.onnx --gpu same")["loadables"] == 0


def test_odd_models_are_explained(said):
    save("views.onnx", "y = Identity(x)")
    assert "computes nothing" in said("views.onnx")
    assert "views.onnx computes nothing" in said("a.onnx views.onnx", 2)
    body = "b (int64 i, bool c, float[4] s) => (bool d, float[4] t) { d = Identity(c) t = Relu(s) }"
    save("loop.onnx", f"y = Loop(n, , x) <body = {body}>", "4", n=i64(100))
    assert "loop/y is counted only in part" in said("loop.onnx")
    assert "The export gains little from the DLA" in said("a.onnx --target orin-jp7")


def test_a_part_is_not_judged_as_a_model(said, converted):
    converted("out/m.onnx", "--split", "--goal", "no-gpu", model="broken.onnx")
    text = said(str(next(Path("out").glob("m.1.*.onnx"))))
    assert "one part of m.onnx" in text
    assert "poor choice" not in text


def test_one_model_takes_a_rate(estimate, said):
    found = estimate("a.onnx --fps 30")
    assert column(found.pop("assignment"), "flag") == ["--dla-core 0"]
    assert found == estimate("a.onnx")
    assert said("a.onnx --fps 30").startswith(said("a.onnx"))
    assert column(estimate("a.onnx --fps 1000")["assignment"], "flag") == ["--target gpu"]


def test_wanted_rates_are_met_with_the_least_gpu(estimate, said):
    found, alone = estimate("a.onnx b.onnx --fps 30 --fps b=60"), estimate("a.onnx")
    assert (found["objective"], found["met"], found["estimated"]) == ("least-gpu", True, True)
    assert (column(found, "dla_core"), column(found, "fps")) == ([0, 1], [30, 60])
    assert found["devices"][-1]["load"] == pytest.approx(90 * alone["gpu_ms"] / 1e3, rel=1e-2)
    assert found["models"][0]["estimate"] == alone
    assert found["models"][0]["worst_latency_ms"] > found["models"][0]["latency_ms"] == alone["latency_ms"]
    text = said("a.onnx b.onnx --fps 30 -v")
    assert "b.onnx DLA core 1 --dla-core 1 30 fps 30 fps" in text
    assert "b.onnx, by itself" in text


def test_models_with_no_rate_share_the_highest(estimate, said):
    found = estimate("a.onnx b.onnx")
    assert (found["objective"], found["met"], len(set(column(found, "fps")))) == ("common-rate", None, 1)
    assert found["models"][0]["fps_range"][0] < found["models"][0]["fps"] < found["models"][0]["fps_range"][1]
    assert column(estimate("a.onnx b.onnx --fps a.onnx=30"), "met") == [True, None]
    assert "give the rest the highest common frame rate" in said("a.onnx b.onnx --fps a=30")


def test_rates_out_of_reach_get_the_nearest_and_advice(estimate, said):
    line = "a.onnx broken.onnx --fps a=100000 --fps broken=1000"
    found = estimate(line)
    assert (found["objective"], found["met"], column(found, "met")) == ("nearest", False, [False, False])
    for advice in (
        "No assignment",
        "even the GPU alone",
        "--max-latency 1 ",
        "'surgery convert' may",
        "No time is left",
    ):
        assert advice in said(line)
    assert "off the GPU for broken.onnx." in said("a.onnx broken.onnx --fps 300")
    assert "in INT8 on the DLA, the GPU's load would fall" in said("a.onnx b.onnx --fps 1000")


def test_risks_are_named(said):
    save("many.onnx", " ".join(f"c{n} = {CONV}(x{n or ''}, w) x{n + 1} = Erf(c{n})" for n in range(4)) + " y = Neg(x4)")
    assert "only 1.03 times" in said("many.onnx a.onnx --fps 10")
    assert "1.03" not in said("a.onnx b.onnx --fps 10")
    assert "At the slow end" in said("a.onnx b.onnx --fps 300")
    Path("one.yaml").write_text("base: orin-jp6\nmodule: {dla_cores: 1}")
    assert "longer than a frame for a.onnx." in said("a.onnx b.onnx --fps a=300 --fps b=10 --target one.yaml")


def test_one_file_serves_two_cameras(estimate):
    found = estimate("a.onnx a.onnx --fps a=30 --fps a=15")
    assert (column(found, "name"), column(found, "fps")) == (["a.onnx #1", "a.onnx #2"], [30, 15])
    assert column(estimate("a.onnx ./a.onnx b.onnx --fps a=30"), "wanted_fps") == [30, 30, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--fps {rate}", "does not give a frame rate") for rate in ("0", "-3", "nan", "inf", "a=", "a", "a=fast")),
        ("--fps brokn=30", "Did you mean 'broken'?"),
        ("--fps =30", "names none of the models"),
        ("--fps 30 --fps 60", "several rates for all"),
        ("--fps a=30 --fps a.onnx=60", "gives a.onnx 2 rates. Keep one"),
        ("a.onnx a.onnx --fps a=30 --fps a=60", "one for each time"),
        ("other/a.onnx --fps a=30", "Give the whole path"),
        ("a.onnx " * 11, "at most 12 models, not 13"),
        ("--shape z=1x2", "fits no model"),
        ("--keep-fp16 a/*", "none of the models is INT8"),
        ("missing.onnx", "missing.onnx"),
    ],
)
def test_a_mistake_is_explained(said, flags, message):
    assert message in said(f"a.onnx broken.onnx {flags}", 2)


def test_shapes_and_data_go_to_the_models_that_they_fit(estimate, said):
    save("any.onnx", shape="N,64,H,W")
    save("flat.onnx", "y = Erf(x)", "N,10")
    np.savez("samples.npz", x=noise(1, 64, 16, 16))
    assert "any.onnx: The time depends" in said("a.onnx any.onnx", 2)
    found = column(estimate("a.onnx any.onnx flat.onnx --shape x=1x64x16x16 --shape x=2x10"), "estimate")
    assert found[:2] == [estimate("a.onnx"), estimate("any.onnx --shape x=1x64x16x16")]
    assert column(estimate("a.onnx any.onnx --data samples.npz"), "estimate") == found[:2]
    assert "two shapes that fit" in said("a.onnx any.onnx --shape x=1x64x8x8 --shape x=2x64x8x8", 2)
    assert "--data is not used" in said("a.onnx b.onnx --data samples.npz")


def test_patterns_go_to_the_models_that_they_fit(estimate):
    found = estimate("a.onnx b.onnx --fps 30 --gpu b/* --gpu c/*")
    assert (column(found, "device"), found["notices"]) == (
        ["dla", "gpu"], ["The pattern 'c/*' matches no node of any model."],
    )  # fmt: skip
    found = estimate("a.onnx b.onnx --fps 30 --precision int8 --keep-fp16 b/*")
    assert (found["notices"], np.argmax(column(found, "latency_ms"))) == ([], 1)
    save("q.onnx", f"q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = {CONV}(d, w)", s=f32(0.1))
    assert estimate("a.onnx q.onnx --keep-fp16 q/y")["notices"] == []


def test_converted_models_choose_the_board(estimate, said, converted):
    converted("nx.onnx", "--module", "orin-nx")
    converted("agx.onnx")
    converted("old.onnx", "--target", "orin-jp5")
    converted("gpu.onnx", "--target", "gpu")
    assert estimate("b.onnx nx.onnx")["module"] == "orin-nx"
    assert "estimate for with --module." in said("agx.onnx nx.onnx", 2)
    assert "nx.onnx was converted for orin-nx" in said("agx.onnx nx.onnx --module agx-orin")
    assert "estimate for with --target." in said("agx.onnx old.onnx", 2)
    assert "old.onnx: The model was converted for target orin-jp5" in said("agx.onnx old.onnx --target orin")
    found = estimate("gpu.onnx agx.onnx --fps 30")
    assert (column(found, "device"), found["notices"]) == (["gpu", "dla"], [])


def test_targets_with_fewer_devices(estimate, said):
    assert column(estimate("a.onnx b.onnx --fps 30 --target gpu"), "device") == ["gpu", "gpu"]
    assert "DLA" not in said("a.onnx b.onnx --target gpu")
    body = f"h = Cast<to=10>(x) c = {CONV}(h, v) e = Erf(c) d = {CONV}(e, v) y = Cast<to=1>(d)"
    save("half.onnx", body, v=W.astype(np.float16))
    found = estimate("half.onnx broken.onnx --fps 30 --target spark --gpu broken/e")
    assert (column(found, "dla_core"), len(found["devices"]), found["fitted"]) == ([0, None], 2, False)
    assert [each.partition(" is predicted")[0] for each in found["notices"]] == [
        "broken.onnx: A build without GPU fallback"
    ]
    assert "broken.onnx cannot go to a DLA core, because its build" in said("a.onnx broken.onnx --no-gpu-fallback")
