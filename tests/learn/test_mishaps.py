"""A fault of the board or of the connection is reported, is never learned, and changes no earlier output."""

import threading
from pathlib import Path

import pytest

from surgery.deploy.board import bench
from tests.deploy.sshd import NEEDS_SSH, Cable, until
from tests.learn.test_adapting import adapt, is_op, learned  # noqa: F401

NO_KERNEL = "[E] Error[10]: Could not find any implementation for node {ForeignNode[a...y]}."
FAILED = "echo '&&&& FAILED TensorRT.trtexec [TensorRT v100300] # trtexec'; exit 1"


def outputs(files):
    return {name: content for name, content in files().items() if name.startswith("out/net.")}


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        ("kill -KILL $$", "The build was killed"),
        ("kill -KILL 0", "The build was killed"),
        (
            f"echo '[E] Error Code 2: OutOfMemory (no further information)'; echo '{NO_KERNEL}'; {FAILED}",
            "out of memory",
        ),
        (f"echo '[E] cannot write: No space left on device'; echo '{NO_KERNEL}'; {FAILED}", "The disk is full"),
        (f"echo '[E] Cannot create DLA engine, 0 not available'; {FAILED}", "finds no such DLA core"),
        ("echo '[I] Compiling'; sleep 100", "The build hung, and was stopped. Its log had not grown for"),
    ],
    ids=["killed", "all killed", "memory", "disk", "no DLA", "hung"],
)
def test_a_mishap_in_the_middle_of_a_search(adapt, dla, files, monkeypatch, mishap, words):  # noqa: F811
    Path("out").mkdir()
    for name in ("net.onnx", "net.engine", "net.target.yaml"):
        Path("out", name).write_text("old")
    before, usual = outputs(files), bench.HUNG_SECONDS

    def second_build(number):
        return mishap if number == 2 else None

    if "sleep" in mishap:
        dla.behave(poisons=is_op("Softmax"))
        adapt("--max-builds", "1", status=1)
        monkeypatch.setattr(bench, "HUNG_SECONDS", 1)
    dla.behave(poisons=is_op("Softmax"), mishap=second_build)
    said = adapt(status=2)
    assert (words in said, "nothing was learned" in said, "Learned" in said) == (True, True, False)
    assert outputs(files) == before
    if mishap.startswith(("echo '[E] Error", "echo '[I]")):
        monkeypatch.setattr(bench, "HUNG_SECONDS", usual)
        dla.behave(poisons=is_op("Softmax"))
        assert "Reusing an earlier build: the whole model" in adapt()
        assert learned() == [("uncompilable", "every Softmax")]


def test_a_disk_with_no_room_left_is_known_without_a_message(adapt, dla, monkeypatch):  # noqa: F811
    monkeypatch.setattr(bench, "_LEAST_FREE_KIB", 2**60)
    dla.behave(poisons=is_op("Softmax"))
    assert "The disk is full" in adapt(status=2)


def test_an_error_that_is_not_about_the_dla_leaves_its_log(adapt, dla):  # noqa: F811
    dla.behave(mishap=lambda _: f"echo '[E] While parsing node number 3'; {FAILED}")
    assert "TensorRT cannot read the model" in adapt(status=2)
    assert (len(dla.builds), sorted(path.name for path in Path("out").iterdir())) == (1, ["net.failed.log"])


def test_the_limits_stop_a_run_and_the_next_goes_on(adapt, dla):  # noqa: F811
    dla.behave(refuses=is_op("Tanh"))
    assert "more than the limit of 2 builds" in adapt("--max-builds", "2", status=1)
    assert "more than the limit of 0.0001 minutes" in adapt("--max-minutes", "0.0001", status=1)
    assert (len(dla.builds), Path("out/net.onnx").exists()) == (2, False)
    assert "That took 1 build, and reused 2" in adapt("--max-builds", "2")
    first, *_ = sorted(Path("out/.net.onnx.builds").iterdir())
    first.write_bytes(first.read_bytes()[:-30])
    assert "That took 1 build, and reused 2" in adapt()


@NEEDS_SSH
def test_a_lost_connection(adapt, dla, jetson):  # noqa: F811
    cable, pid = Cable(jetson.port), dla.home / "pid"
    dla.behave(refuses=is_op("Tanh"), mishap=lambda number: f"echo $$ >{pid}; sleep 100" if number == 2 else None)
    threading.Thread(target=lambda: (until(pid.exists), cable.cut()), daemon=True).start()
    assert "ended before the build did" in adapt(status=2, on=cable.host)
    assert [path.name for path in Path("out").iterdir()] == [".net.onnx.builds"]
    status = Path(f"/proc/{pid.read_text().strip()}/status")
    until(lambda: not status.exists() or "zombie" in status.read_text())
