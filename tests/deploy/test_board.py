"""`build --on`, through the real ssh and a real sshd on loopback. A double stands in for the board's trtexec."""

import contextlib
import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import onnx
import pytest

from surgery import Observer, SurgeryError
from surgery.commands.build import build_from
from tests.audit.logs import LISTS_8, PREFER_ERROR, TIMING, stamped
from tests.conftest import TRTEXEC
from tests.deploy.test_options import in_parts
from tests.deploy.test_script import chain
from tests.inference.test_infer import changed, photograph, red_finder
from tests.int8.nets import classifier, quantize
from tests.models import i64, parse
from tests.test_manual import blocks

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(SSHD is None or shutil.which("ssh") is None, reason="OpenSSH is not installed")


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


class Jetson:
    """An sshd of our own, with throwaway keys. The client's config knows it as `jetson`, and reads nothing else."""

    def __init__(self, home):
        self.home, self.work = home, home / "work"
        for name in ("work", "bin"):
            (home / name).mkdir()
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
        wrapper = f'#!/bin/sh\nset -a\n. {home}/variables\nexec sh {home}/trtexec "$@"\n'
        for name, text in (
            ("trtexec", wrapper),
            ("dpkg-query", "#!/bin/sh\nprintf 'nvidia-l4t-core\\t36.4.3-2025\\n'"),
        ):
            (home / "bin" / name).write_text(text)
            (home / "bin" / name).chmod(0o755)
        (home / "trtexec").write_text(TRTEXEC)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (home / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nPermitUserRC no\n"
            f"SetEnv TRTEXEC={home}/bin/trtexec TMPDIR={self.work} HOME={home} PATH={home}/bin:/usr/bin:/bin\n"
        )
        (home / ".bashrc").write_text("echo Welcome to the board; printf 'no newline'\n")
        (home / "known").write_text(f"board {(home / 'host.pub').read_text()}")
        (home / "ssh_config").write_text(
            f"Host jetson\nPort {self.port}\nUser {getpass.getuser()}\nHost *\nHostName 127.0.0.1\nHostKeyAlias board\n"
            f"IdentityFile {home}/user\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
            f"UserKnownHostsFile {home}/known\nGlobalKnownHostsFile /dev/null\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # where it drops its privileges
        self.server = subprocess.Popen([SSHD, "-D", "-E", home / "sshd.log", "-f", home / "sshd_config"])

    def behave(self, log="", **variables):
        (self.home / "log").write_text(log)
        (self.home / "timing").write_text(TIMING)
        files = {"ARGUMENTS": "arguments", "LOG": "log", "RUN_LOG": "timing"}
        every = {"CODE": "100300"} | {key: str(self.home / name) for key, name in files.items()} | variables
        (self.home / "variables").write_text("".join(f"{key}={shlex.quote(text)}\n" for key, text in every.items()))

    @property
    def flags(self):
        return (self.home / "arguments").read_text().splitlines()

    def is_clean(self):
        return not any(self.work.iterdir())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    jetson = Jetson(tmp_path_factory.mktemp("jetson"))
    try:
        until(lambda: answers(jetson.port))
        yield jetson
    finally:
        jetson.server.terminate()
        jetson.server.wait()


@pytest.fixture
def jetson(server, monkeypatch):
    monkeypatch.setenv("SURGERY_SSH", f"ssh -F {server.home}/ssh_config")
    server.behave()
    yield server
    until(server.is_clean)


class Cable:
    """Carries one connection to the sshd, until it is cut, or until so many bytes have come back or gone out."""

    def __init__(self, port, back=float("inf"), out=float("inf")):
        self._listener, self._ends = socket.create_server(("127.0.0.1", 0)), []
        self.host = f"ssh://{getpass.getuser()}@jetson:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, args=(port, back, out), daemon=True).start()

    def _serve(self, port, back, out):
        with self._listener:
            near, far = self._ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))]
        threading.Thread(target=self._carry, args=(near, far, out), daemon=True).start()
        self._carry(far, near, back)

    def _carry(self, source, sink, most):
        with contextlib.suppress(OSError):
            while (most := most - len(block := source.recv(2**16))) > 0 and block:
                sink.sendall(block)
        self.cut()

    def cut(self):
        for end in self._ends:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)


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
