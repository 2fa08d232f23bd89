"""A whole run is interrupted, killed, starved of disk and raced. Its files never disagree without a word."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import Pipeline, SurgeryError, load_onnx_model
from surgery.deploy.needs import read_build_needs, read_quantization
from surgery.pipeline.settings import default_passes
from surgery.storage.load import load_source
from surgery.storage.save import save_with_companions
from tests.models import i64, noise, parse
from tests.storage.test_failures import Steps, in_a_child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SURGERY = [sys.executable, "-m", "surgery"]


def in_int8(version, name="w.data"):
    """Every version has the same model bytes if its sidecar has a name. All its other files differ."""
    text = "(float[1,16,6,6] x) => (float[1,16,4,4] y) { y = Conv(x, w) }"
    onnx.save(parse(text, w=noise(16, 16, 3, 3, seed=version)), "net.onnx")
    np.save("data.npy", noise(4, 16, 6, 6) * version)
    settings = {"input": "net.onnx", "output": "out/net.onnx", "data": "data.npy", "verify": False}
    settings |= {
        "passes": default_passes("int8", correct_bias=False),
        "build": {"script_only": True, "dla_core": version},
    }
    return Pipeline.from_dict(settings | {"save": {"external_data": True, "external_data_name": name}})


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if not path.name.startswith(".")}


def as_a_build_reads_them():
    source = load_source("out/net.onnx")
    needs = read_build_needs(source)
    return needs and (needs.options.dla_core, read_quantization(source, needs).scales, source.sidecar_hashes())


@pytest.mark.parametrize("name", ["w.data", None])
def test_after_a_kill_at_any_step_a_build_gets_one_runs_files_or_is_told(board, monkeypatch, name):
    saves, whole, files = [], [], []
    monkeypatch.setattr(
        "surgery.commands.run.execution.save_with_companions",
        lambda *arguments: saves.append(arguments) or save_with_companions(*arguments),
    )
    for version in (1, 2):
        in_int8(version, name).run()
        whole.append(as_a_build_reads_them())
        files.append(contents())

    def save_until_killed():
        Steps(pytest.MonkeyPatch(), at, lambda: os.kill(os.getpid(), signal.SIGKILL))
        save_with_companions(*saves[1])

    outcomes = set()
    for at in itertools.count(1):  # noqa: B007  (read by save_until_killed)
        save_with_companions(*saves[0])
        assert contents() == files[0]
        if in_a_child(save_until_killed) == 0:
            break
        try:
            found = as_a_build_reads_them()
            outcomes.add(found and whole.index(found))  # with no manifest, a build refuses
        except SurgeryError:
            outcomes.add("refused")
        if Path("out/net.build.sh").exists():
            present = contents()
            own = next(each for each in files if each["net.build.sh"] == present["net.build.sh"])
            done = board("out/net.build.sh", CODE="100300")
            agrees = all(present.get(file) == own[file] for file in own if file != "net.manifest.json")
            agrees &= present.get("net.manifest.json") in (None, own["net.manifest.json"])
            assert done.returncode == (0 if agrees else 2)
            for product in present.keys() ^ contents().keys():
                Path("out", product).unlink()
    assert outcomes >= {0, 1, "refused"}


@pytest.mark.parametrize(
    ("stale", "words"),
    [("w.data", "does not hold the weights"), ("net.calib.cache", "is not the calibration cache")],
)
def test_a_stale_companion_stops_both_kinds_of_build(surgery, board, tensorrt, stale, words):
    in_int8(1).run()
    shutil.copy(f"out/{stale}", "old")
    in_int8(2).run()
    shutil.copy("old", f"out/{stale}")
    done = surgery("build", "out/net.onnx", "-o", "net.engine", "--device", "gpu")
    assert (done.status, words in done.err) == (2, True)
    done = board("out/net.build.sh", CODE="100300")
    assert (done.returncode, f"{stale} is not the file" in done.stderr, done.flags) == (2, True, None)


def test_a_script_rejects_another_runs_manifest(convert, board):
    convert(build={"script_only": True, "dla_core": 1})
    assert not board("out/net.build.sh", CODE="100300").stderr
    shutil.copy("out/net.build.sh", "old")
    convert()
    shutil.copy("old", "out/net.build.sh")
    done = board("out/net.build.sh", CODE="100300")
    assert (done.returncode, "net.manifest.json is not the file" in done.stderr) == (2, True)
    Path("out/net.manifest.json").unlink()
    assert not board("out/net.build.sh", CODE="100300").stderr


def test_a_build_rejects_a_converted_model_that_has_lost_its_manifest(surgery, tensorrt):
    in_int8(1).run()
    shutil.copytree(Path(__file__).parent / "stored/v1", "v1")  # from before a model had a record of its passes
    Path("v1/net.build.sh").write_text(f"check ./net.onnx {load_source('v1/net.onnx').sha256}")
    for name in ("out/net.manifest.json", "out/net.build.sh", "v1/net.manifest.json"):
        Path(name).unlink()
    for model in ("out/net.onnx", "v1/net.onnx"):
        done = surgery("build", model, "-o", "e", "--device", "gpu")
        assert (done.status, "its manifest is not beside it" in done.err, Path("e").exists()) == (2, True, False)
    assert surgery("build", "net.onnx", "-o", "e", "--device", "gpu").status == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_ends_a_run_that_would_never_end(convert, files, number, status):
    convert()
    body = "b (int64 i, bool c, float[2] a) => (bool d, float[2] z) { d = Identity(c) z = Tanh(a) }"
    onnx.save(parse(f"(float[2] x) => (float[2] y) {{ y = Loop <body = {body}> (n, , x) }}", n=i64(2**60)), "net.onnx")
    before = files()
    defaults = "import signal as s, runpy; s.signal(s.SIGINT, s.default_int_handler); s.signal(s.SIGHUP, s.SIG_DFL)"
    command = [sys.executable, "-c", f"{defaults}; runpy.run_module('surgery', run_name='__main__')", "run", "p.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Running the original" in line for line in process.stderr)
            process.send_signal(number)
            assert process.wait(60) == status
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert files() == before


def test_a_full_disk_leaves_the_earlier_run(folder):
    in_int8(1).run()
    pipeline, before = in_int8(2), contents()
    Path("p.yaml").write_text(pipeline.settings.model_dump_json(exclude_defaults=True))
    done = subprocess.run(
        [*SURGERY, "run", "p.yaml"], capture_output=True, text=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )  # fmt: skip
    assert (done.returncode, "free space" in done.stderr) == (2, True), done.stderr
    assert (contents(), len(os.listdir("out"))) == (before, len(before))


def test_a_read_only_folder_is_rejected_before_the_model_is_read(folder):
    Path("out").mkdir(0o555)
    pipeline = Pipeline.from_dict({"input": "absent.onnx", "output": "/proc/self/cwd/out/deeper/net.onnx"})
    with contextlib.suppress(SurgeryError):
        pipeline.run()  # so that the child imports nothing
    folder.chmod(0o755)

    def as_an_ordinary_user():
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(SurgeryError, match=r"the folder \S*out is read-only"):
            pipeline.run()

    assert in_a_child(as_an_ordinary_user) == 0


def test_runs_on_one_output_take_turns(folder):
    """Each waits for the folder's lock, so they all save at once when it is let go."""
    fcntl, whole = pytest.importorskip("fcntl"), []
    for version in (1, 2, 3):
        pipeline = in_int8(version)
        pipeline.run()
        whole.append(as_a_build_reads_them())
        os.rename("net.onnx", f"{version}.onnx")
        os.rename("data.npy", f"{version}.npy")
        own = pipeline.settings.model_copy(update={"input": f"{version}.onnx", "data": f"{version}.npy"})
        Path(f"{version}.yaml").write_text(own.model_dump_json(exclude_defaults=True))
    fcntl.flock(lock := os.open("out", os.O_RDONLY), fcntl.LOCK_EX)
    runs = [subprocess.Popen([*SURGERY, "run", f"{n}.yaml"], stdout=subprocess.PIPE, text=True) for n in (1, 2, 3)]
    assert all(any("place-layers" in line for line in run.stdout) for run in runs)
    time.sleep(0.5)
    assert [run.poll() for run in runs] == [None] * 3
    os.close(lock)
    assert [run.communicate() and run.returncode for run in runs] == [0] * 3
    assert as_a_build_reads_them() in whole
    assert (len(os.listdir("out")), load_onnx_model("out/net.onnx").graph.outputs[0].name) == (5, "y")


@pytest.mark.parametrize(("cause", "status"), [("KeyboardInterrupt()", 130), ("error", 2)])
def test_ctrl_c_is_told_from_an_error_that_wraps_it(convert, cause, status):
    Path("own.py").write_text(f"def fails(model):\n    error = ImportError('no')\n    raise error from {cause}")
    assert ("Interrupted" in convert(status=status, passes=["own.py:fails"])) == (status == 130)
