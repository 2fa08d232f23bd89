"""Nothing of an earlier model passes for the new one's, and nothing of the user's is lost."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import Pipeline, load_onnx_model, save_onnx_model
from surgery.deploy.engine_record import read_engine_record
from surgery.storage.save import save_with_companions
from surgery.storage.transaction import file_sha256
from tests.models import noise, parse, weights
from tests.storage.test_failures import Steps, in_a_child

QUICK = {"verify": False, "passes": [{"place-layers": {"dla": "c*"}}]}
IN_PARTS = QUICK | {"split": True, "build": {"standalone": True, "script_only": True}}


def chain(convs, seed=0):
    """With an Erf between each two Convs, it splits into 2 * convs - 1 parts."""
    body = " ".join(f"e{i} = Erf(c{i}) c{i + 1} = Conv(e{i}, w)" for i in range(convs - 1))
    text = f"(float[1,16,4,4] x) => (float[1,16,4,4] c{convs - 1}) {{ c0 = Conv(x, w) {body} }}"
    return parse(text, w=noise(16, 16, 1, 1, seed=seed) / 4)


def engines(folder="out"):
    names = (path for path in Path(folder).iterdir() if not path.name.endswith(".json"))
    return {path.name: path.read_text() for path in names if ".engine" in path.name or ".loadable" in path.name}


def test_an_engine_stays_while_it_is_right_and_is_then_moved_aside(convert, board):
    convert(chain(1), **QUICK)
    board("out/net.build.sh", ENGINE="first")
    assert read_engine_record(Path("out/net.engine")).model_sha256 == file_sha256(Path("out/net.onnx"))
    assert "moved aside" not in convert(**QUICK, report=True)
    assert engines() == {"net.engine": "first"}
    assert "out/net.engine is now net.engine.stale-1" in convert(chain(1, seed=1), **QUICK)
    board("out/net.build.sh", ENGINE="second")
    convert(**QUICK, build={"script_only": True, "dla_core": 1})  # the same model, with other options
    assert engines() == {"net.engine.stale-1": "first", "net.engine.stale-2": "second"}
    assert read_engine_record(Path("out/net.engine.stale-2")).model == "net.onnx"
    assert not Path("out/net.build.log").exists()


def test_an_engine_with_no_record_is_of_the_model_that_was_there(convert):
    convert(chain(1), **QUICK)
    for name in ("net.engine", "net.1.dla.loadable", "other.engine", "net.big.engine"):
        Path("out", name).write_text(name)
    convert(**QUICK)
    assert all(name == text for name, text in engines().items())
    convert(chain(2), **QUICK)
    assert set(engines()) == {"net.engine.stale-1", "net.1.dla.loadable.stale-1", "other.engine", "net.big.engine"}


def test_engines_under_any_name_are_found_by_their_records(convert, surgery, tensorrt):
    settings = QUICK | {"target": "gpu", "passes": []}
    convert(chain(1), **settings, build={"engine": "elsewhere/model.bin"})
    assert surgery("build", "out/net.onnx", "-o", "out/fast.plan").status == 0
    assert surgery("build", "net.onnx", "-o", "out/raw.plan", "--target", "gpu").status == 0
    first = Path("elsewhere/model.bin").read_bytes()
    assert "moved aside" not in convert(**settings)
    convert(**settings, build={"engine": "elsewhere/model.bin"})
    assert sorted(os.listdir("elsewhere")) == ["model.bin", "model.bin.source.json"]
    convert(chain(1, seed=1), **settings)
    assert [Path(name).exists() for name in ("out/fast.plan", "out/raw.plan", "elsewhere/model.bin")] == [0, 1, 0]
    assert len(Path("elsewhere/model.bin.stale-1").read_bytes()) == len(first)


def test_a_failed_save_puts_the_engine_back(convert, board, files, monkeypatch):
    convert(chain(2), **IN_PARTS)
    board("out/net.build.sh")
    before, replace = {name: own for name, own in files().items() if name.startswith("out/")}, os.replace

    def failing(source, target):
        if Path(target).name == "net.onnx":
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    convert(chain(1), 2, **IN_PARTS)
    assert {name: own for name, own in files().items() if name.startswith("out/")} == before


def test_on_the_board_the_script_moves_an_earlier_models_engines_aside(convert, board):
    convert(chain(2), **IN_PARTS)
    shutil.copytree("out", "jetson")
    board("jetson/net.build.sh", ENGINE="old")
    convert(chain(1), **IN_PARTS)
    shutil.copytree("out", "jetson", dirs_exist_ok=True)
    for part in ("net.2.dla.onnx", "net.1.gpu.onnx"):
        done = board("jetson/net.build.sh")
        assert (done.returncode, "is a part of another model" in done.stderr) == (2, True)
        Path("jetson", part).unlink()
    assert [board("jetson/net.build.sh").returncode for _ in range(2)] == [0, 0]
    stale = [f"net.{name}.stale-1" for name in ("0.dla.loadable", "1.gpu.engine", "2.dla.loadable")]
    assert engines("jetson") == {"net.0.dla.loadable": "new"} | dict.fromkeys(stale, "old")


def test_the_script_notices_every_file_of_another_run(convert, board):
    settings = IN_PARTS | {"golden": True, "save": {"external_data": True, "external_data_name": "w.bin"}}
    for name, seed in (("old", 0), ("out", 1)):
        np.save("d.npy", noise(1, 16, 4, 4, seed=seed))
        convert(chain(1, seed), **settings, data="d.npy", output=f"{name}/net.onnx")
    others = [name for name in os.listdir("old") if name in os.listdir("out") and name != "net.build.sh"]
    differing = [name for name in others if Path("old", name).read_bytes() != Path("out", name).read_bytes()]
    assert {"w.bin", "net.manifest.json", "net.0.dla.onnx", "net.inputs.json", "net.outputs.json"} <= set(differing)
    for name in differing:
        own = Path("out", name).read_bytes()
        shutil.copy(f"old/{name}", "out")
        done = board("out/net.build.sh")
        assert (done.returncode, f"{name} is not the file" in done.stderr, done.flags) == (2, True, None)
        Path("out", name).write_bytes(own)
    Path("out/net.calib.cache").write_text("TRT-100300-EntropyCalibration2\n")
    assert "net.calib.cache was not written with this script" in board("out/net.build.sh").stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("first", "killed"), [(2, 1), (1, 2)])
def test_after_a_kill_at_any_step_and_a_rerun_only_the_new_models_files_remain(folder, monkeypatch, first, killed):
    saves = []
    monkeypatch.setattr(
        "surgery.commands.run.execution.save_with_companions",
        lambda *arguments: saves.append(arguments) or save_with_companions(*arguments),
    )
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for seed, convs in enumerate((first, killed, 1)):
        onnx.save(chain(convs, seed), "net.onnx")
        settings = {"input": "net.onnx", "output": "out/net.onnx", "split": True, "save": {"external_data": True}}
        Pipeline.from_dict(settings | QUICK).run()
    Path("out/net.7.gpu.onnx").write_text("mine")
    wanted = sorted(os.listdir("out"))

    def save_until_killed():
        steps = Steps(pytest.MonkeyPatch(), 0, None)
        changes = itertools.count(1)
        steps.take = lambda name: name in ("replace", "unlink") and next(changes) == at and os.kill(os.getpid(), kill)
        save_with_companions(*saves[1])

    kill = signal.SIGKILL
    for at in itertools.count(1):
        save_with_companions(*saves[0])
        status = in_a_child(save_until_killed)
        save_with_companions(*saves[2])
        assert sorted(os.listdir("out")) == wanted, at
        if status == 0:
            break
    assert at > 10


def test_a_version_1_record_and_journal_are_read(convert):
    shutil.copytree(Path(__file__).parent / "stored/v1-engine", "out")
    record = json.loads(Path("out/fast.plan.source.json").read_text())
    assert read_engine_record(Path("out/fast.plan")).conversion == record["conversion"]
    convert(**QUICK)
    assert {name for name in os.listdir("out") if not name.startswith("net.")} == {
        "fast.plan.stale-1",
        "fast.plan.stale-1.source.json",
    }
    assert not Path("out/net.3.gpu.onnx").exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("convert net.onnx -o ./sub/../net.onnx", "convert-dtype cannot be undone"),
        ("convert link.onnx -o net.onnx", "convert-dtype cannot be undone"),
        ("convert net.onnx -o here/net.onnx --precision int8 --data d.npy", "cannot be undone"),
        ("convert net.onnx -o net.onnx --precision keep --no-verify", "nothing would verify it"),
        ("convert net.onnx -o net.onnx --precision keep --shape x=1x4", "different shapes or types"),
        ("weights load net.onnx new.npz -o net.onnx", "load-weights cannot be undone"),
        ("convert out/net.onnx -o net.onnx", "is the original that out/net.onnx was made from"),
        ("build out/net.onnx -o net.onnx", "both the original model and the engine"),
        ("build net.onnx -o out/net.onnx", "is a model, and the engine would replace it"),
    ],
)
def test_no_command_replaces_the_only_copy_of_a_model(surgery, convert, files, command, words):
    model = parse("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=noise(4, 4))
    convert(model, verify=False, passes=[])
    np.savez("new.npz", **weights(model))
    np.save("d.npy", noise(8, 4))
    os.mkdir("sub")
    os.symlink("net.onnx", "link.onnx")
    os.symlink(".", "here")
    before = files()
    done = surgery(*command.split())
    assert (done.status, words in done.err, files()) == (2, True, before), done.err


def test_the_inputs_sidecar_is_not_taken_for_an_earlier_one_of_the_output(convert):
    save_onnx_model(chain(1), "net.onnx", True)
    os.rename("net.onnx", "original.model")
    convert(input="original.model", output="net.onnx", **QUICK)
    assert load_onnx_model("original.model").graph.initializers["w"].const_value.numpy().any()
