"""`build --on`, through the real ssh and a real sshd on loopback. A double stands in for the board's trtexec."""

import json
import os
from pathlib import Path

import onnx
import pytest

from surgery import Observer, SurgeryError
from surgery.commands.build import build_from
from tests.audit.logs import LISTS_8, PREFER_ERROR, stamped
from tests.deploy.sshd import NEEDS_SSH, Cable, serving, until
from tests.deploy.test_options import in_parts
from tests.deploy.test_script import chain
from tests.inference.test_infer import changed, photograph, red_finder
from tests.int8.nets import classifier, quantize
from tests.models import i64, parse
from tests.test_manual import blocks

pytestmark = NEEDS_SSH


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("jetson")) as jetson:
        yield jetson


@pytest.fixture
def jetson(server, monkeypatch):
    monkeypatch.setenv("SURGERY_SSH", f"ssh -F {server.home}/ssh_config")
    server.behave()
    yield server
    until(server.is_clean)


def test_builds_times_and_audits_on_the_board(convert, surgery, jetson):
    convert(chain(), target="orin-jp6.0", passes=["simplify"])
    jetson.behave(stamped(LISTS_8.format(dla="a...b", gpu="CONVOLUTION: c + y")), CODE="8602")
    done = surgery("build", "out/net.onnx", "-o", "engines/my net.plan", "--on", "jetson", "--dla-core", "1")
    assert done.status == 0, done.err
    assert sorted(os.listdir("engines")) == [
        f"my net.{end}" for end in ("build.log", "layers.json", "plan", "plan.source.json", "times.json")
    ]
    assert Path("engines/my net.plan").read_text() == "new"
    assert {"--useDLACore=1", "--allowGPUFallback", "--verbose"} <= set(jetson.flags)
    for words in (
        "JetPack 6.1 or 6.2 (L4T 36.4), TensorRT 8.6.2",
        "1 loadable; 2 layers on the DLA, 2 on the GPU",
        "median latency 1.5 ms",
        "beside the estimate for agx-orin, DLA at 1600 MHz, FP16",
        "Measured   1.3 ms",
        "and the build has 2 nodes on another device",
        "c (Conv): predicted dla, built gpu",
    ):
        assert words in done.out


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_the_estimate_beside_a_build_is_the_manifests(folder, jetson, target):
    jetson.behave(CODE="100300" if target == "orin-jp6" else "110401")
    result = quantize(classifier(), target=target, keep_fp16="b", settings={"build": {"host": "jetson"}})
    for (audited,) in (result.audits, build_from("out.onnx", "e", host="jetson").audits):
        assert (audited.timed.measured_ms, audited.timed.estimate.precision) == (1.3, "int8")
        assert audited.timed.estimate.latency_ms == pytest.approx(result.latency.result.latency_ms)


def test_the_estimate_is_for_the_boards_module_unless_one_is_given(folder, jetson):
    jetson.behave(stamped("[I] Selected Device: Orin\n[I] Device Global Memory: 15655 MiB"))

    def conditions(**options):
        return build_from("net.onnx", "e", host="jetson", **options).audits[0].timed.conditions

    assert conditions(dla_clock=1229) == "orin-nx, DLA at 1229 MHz, FP16"
    assert conditions(module="agx-orin", device="gpu") == "agx-orin's GPU, FP32"


def test_a_model_with_no_manifest_gets_the_boards_target(surgery, jetson):
    jetson.behave(CODE="8502")
    onnx.save(chain("N"), "net.onnx")
    assert "Pin 'x'" in surgery("build", "net.onnx", "-o", "e", "--on", "jetson").err
    jetson.behave(CODE="8502", THEN='cp net.onnx "${argument#*=}"')  # the engine is the model that arrived
    assert surgery("build", "net.onnx", "-o", "e", "--on", "jetson", "--shape", "x=2x4x8x8", "--no-timing").status == 0
    assert "--buildOnly" in jetson.flags
    assert onnx.load_from_string(Path("e").read_bytes()).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert not Path("e.times.json").exists()


def test_a_pipeline_builds_each_part_there_with_its_cache_and_timings(folder, jetson):
    Path("t.cache").write_text("notes")
    with pytest.raises(SurgeryError, match="not a timing cache"):
        in_parts(script_only=False, host="jetson", timing_cache="t.cache")
    Path("t.cache").write_text("old\0")
    result = in_parts(script_only=False, host="jetson", timing_cache="t.cache")
    assert {"out.0.dla.loadable", "out.1.gpu.engine", "out.0.dla.build.log"} <= {path.name for path in result.files}
    assert Path("t.cache").read_text() == "old\0++"
    assert json.loads(Path("out.manifest.json").read_text())["engine"] == {
        "builder": "TensorRT 10.3.0",
        "device": "dla",
    }


def test_the_jetson_guide_runs(surgery, jetson):
    onnx.save(red_finder(last="Round"), "yolov8n.onnx")
    for seed in range(8):
        photograph(f"photos/{seed}.png", (255, 5 * seed, 0))
    photograph("street.jpg")
    jetson.behave(stamped(LISTS_8.format(dla="c...s", gpu="COPY: x copy")))
    lines = [line.partition("#")[0].strip() for block in blocks("jetson.md", "sh") for line in block.splitlines()]
    for line in lines:
        done = surgery(*line.split()[1:])
        assert done.status == 0, (line, done.err, done.out)
        if line.startswith("surgery infer"):  # the second runs here too, as this machine has no DLA
            assert ("street.jpg: red " in done.out, "agree with the golden outputs" in done.out) == (True, True)
    assert {"--buildDLAStandalone", "--int8", "--calib=./net.calib.cache"} <= set(jetson.flags)
    assert any(flag.startswith("--inputIOFormats") and "int8:dla_hwc4" in flag for flag in jetson.flags)
    assert sorted(path.name for path in Path("build").glob("yolo.?.*.onnx")) == ["yolo.0.dla.onnx", "yolo.1.cpu.onnx"]
    left, top, _, bottom = changed("drawn/street.drawn.jpg", "street.jpg")
    assert [left, top, bottom] == pytest.approx([160, 32, 64], abs=1)
    assert all(Path(each, "model/yolo.0.dla.loadable").read_text() == "new" for each in ("app", "native"))
    exec(blocks("jetson.md", "python")[0], names := {})  # noqa: S102
    assert names["boxes_and_scores"].shape == (1, 5, 84)


def test_another_tensorrt_is_rejected_before_anything_is_converted(convert, jetson):
    jetson.behave(CODE="8602")
    said = convert(status=2, build={"host": "jetson"})
    assert "jetson has TensorRT 8.6.2" in said
    assert "--target orin-jp6.0" in said
    assert "simplify" not in said


def test_a_failed_build_is_explained_and_changes_no_earlier_file(convert, surgery, jetson, files):
    convert(build={"host": "jetson"})
    before = files()
    jetson.behave(stamped("[E] Cannot create DLA engine, 0 not available\n[E] Engine set up failed"), STATUS="1")
    done = surgery("build", "out/net.onnx", "-o", "out/net.engine", "--on", "jetson")
    after = files()
    assert b"not available" in after.pop("out/net.failed.log")
    assert (done.status, after) == (2, before)
    assert "Orin Nano" in done.err


def test_progress_streams_and_a_dropped_connection_ends_the_build_there(folder, jetson, files):
    pid, cable = jetson.home / "pid", Cable(jetson.port)
    jetson.behave(stamped("[I] [TRT] Timing the tactics\n[V] [TRT] noise"), THEN=f"echo $$ >{pid}; sleep 100")

    class Cutter(Observer):
        def working(self, task, done=0, total=None):
            if task.endswith(": Timing the tactics") and pid.exists():
                cable.cut()

    Path("net.engine").write_text("old")
    before = files()
    with pytest.raises(SurgeryError, match="ended before the build did"):
        build_from("net.onnx", "net.engine", host=cable.host, observer=Cutter())
    assert files() == before
    status = Path(f"/proc/{pid.read_text().strip()}/status")
    until(lambda: not status.exists() or "zombie" in status.read_text())


@pytest.mark.parametrize("way", ["back", "out"])
def test_a_connection_that_drops_in_a_transfer_leaves_no_half_engine(surgery, jetson, files, way):
    model = onnx.load("net.onnx")
    model.doc_string = os.urandom(2**22).hex()
    onnx.save(model, "net.onnx")
    jetson.behave(THEN='head -c 8000000 /dev/urandom >"${argument#*=}"')
    Path("net.engine").write_text("old")
    before = files()
    done = surgery("build", "net.onnx", "-o", "net.engine", "--on", Cable(jetson.port, **{way: 2**20}).host)
    assert (done.status, files()) == (2, before)
    assert "ended before the build did" in done.err


def test_names_never_reach_the_boards_shell(convert, jetson, folder):
    model, name = chain(), "$(touch hit) `touch hit`; x"
    model.graph.node[2].name = f"n{name}"
    passes = [{"place-layers": {"gpu": ["n*"], "dla": ["y"]}}]
    jetson.behave(THEN=f"ls >{jetson.home}/listing")
    convert(model, output=f"out/{name}.onnx", passes=passes, build={"host": "jetson"})
    assert f"--layerDeviceTypes=n{name}:GPU" in jetson.flags
    assert "hit" not in (jetson.home / "listing").read_text()
    assert Path(f"out/{name}.engine").read_text() == "new"


def test_says_what_is_missing(surgery, jetson, monkeypatch):
    def error(host="jetson"):
        done = surgery("build", "net.onnx", "-o", "net.engine", "--on", host)
        assert done.status == 2
        return done.err

    assert "Permission denied" in error("no-such-user@jetson")
    (jetson.home / "bin/trtexec").rename(jetson.home / "away")
    try:
        assert "has no trtexec" in error()
    finally:
        (jetson.home / "away").rename(jetson.home / "bin/trtexec")
    monkeypatch.setenv("SURGERY_SSH", "./no-ssh")
    assert "Install OpenSSH's client" in error()


def test_a_killed_build_is_not_blamed_on_the_harmless_error(convert, surgery, jetson):
    convert()
    jetson.behave(stamped(f"[E] {PREFER_ERROR}"), STATUS="137")
    done = surgery("build", "out/net.onnx", "-o", "net.engine", "--on", "jetson")
    assert ("the build was killed" in done.err, "kPREFER" in done.err) == (True, False)


def test_an_export_that_the_boards_parser_would_misread_is_not_built(surgery, jetson):
    text = "(float[1,4,8,8] x) => (float[1,4,1,1] y) { y = ReduceMean(x, axes) }"
    onnx.save(parse(text, opset=18, axes=i64([2, 3])), "net.onnx")
    jetson.behave(CODE="8602")
    done = surgery("build", "net.onnx", "-o", "net.engine", "--on", "jetson")
    assert (done.status, "would build a wrong engine" in done.err, Path("net.engine").exists()) == (2, True, False)
