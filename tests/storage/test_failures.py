"""A save is stopped at each of its steps in turn: by an error, by Ctrl-C, and by SIGKILL."""

import errno
import itertools
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from surgery import SurgeryError, load_onnx_model, save_onnx_model
from surgery.storage import transaction
from surgery.storage.save import check_output
from tests.storage.versions import version, version_at


class Steps:
    """Calls `fault` just before one operation on the file system."""

    def __init__(self, patch, at, fault):
        self.taken, self._at, self._fault = [], at, fault
        for name in ("replace", "fsync", "unlink", "mkdir"):
            patch.setattr(os, name, self.counted(name, getattr(os, name)))
        patch.setattr(transaction, "open", self.counted("open", lambda *a, **k: File(self, *a, **k)), raising=False)

    def take(self, name):
        self.taken.append(name)
        if len(self.taken) == self._at:
            self._fault()

    def counted(self, name, call):
        return lambda *arguments, **keywords: self.take(name) or call(*arguments, **keywords)


class File:
    def __init__(self, steps, *arguments, **keywords):
        self._steps, self._file = steps, open(*arguments, **keywords)  # noqa: SIM115
        self.write, self.flush = steps.counted("write", self._file.write), steps.counted("flush", self._file.flush)
        self.fileno = self._file.fileno

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self._steps.take("close")


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_step_leaves_the_old_files(path, layout, files, error):
    def fault():
        raise error

    save_onnx_model(version(1), path, **layout)
    old, failed = files(), set()
    for at in itertools.count(1):
        with pytest.MonkeyPatch.context() as patch:
            steps, stopped = Steps(patch, at, fault), None
            try:
                save_onnx_model(version(2), path, **layout)
            except (SurgeryError, KeyboardInterrupt) as problem:
                stopped = problem
        if version_at(path) == 1:
            assert stopped is not None
            assert files() == old
            failed.add(steps.taken[at - 1])
        else:  # past the commit, only tidying was left
            assert not isinstance(stopped, SurgeryError)
        save_onnx_model(version(2), path, **layout)
        assert (version_at(path), len(files())) == (2, len(old))
        save_onnx_model(version(1), path, **layout)
        if len(steps.taken) < at:
            break
    assert failed >= {"open", "write", "flush", "fsync", "close", "replace"}


def in_a_child(work):
    """The exit code of a fork that does the work."""
    if (child := os.fork()) == 0:
        status = 99
        try:
            status = work() or 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(path, layout, files):
    def save_until_killed():
        Steps(pytest.MonkeyPatch(), at, lambda: os.kill(os.getpid(), signal.SIGKILL))
        save_onnx_model(version(2), path, **layout)

    save_onnx_model(version(1), path, **layout)
    old, found = files(), set()
    for at in itertools.count(1):  # noqa: B007  (read by save_until_killed)
        if (status := in_a_child(save_until_killed)) == 0:
            break
        assert status == -signal.SIGKILL
        if path.exists():
            found.add(version_at(path))
        else:
            assert "external_data_name" in layout
            with pytest.raises(SurgeryError, match="does not exist"):
                load_onnx_model(path)
        save_onnx_model(version(1), path, **layout)
        assert files() == old
    assert found == {1, 2}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_system_rejecting_a_write_part_way(path, layout, files):
    def save_with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        with pytest.raises(SurgeryError, match="free space"):
            save_onnx_model(version(2), path, **layout)

    save_onnx_model(version(1), path, **layout)
    old = files()
    assert in_a_child(save_with_no_room) == 0
    assert files() == old


def test_every_file_is_synced_before_the_commit_and_the_folder_after(path, layout, monkeypatch):
    steps = Steps(monkeypatch, 0, None)
    save_onnx_model(version(1), path, **layout)
    taken = " ".join(step for step in steps.taken if step != "unlink")
    assert taken.count("flush fsync close") == taken.count("open") == (2 if layout else 1)
    assert taken.endswith("replace fsync")


def test_saves_at_the_same_time_take_turns(path, layout, files):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save_onnx_model(version(number), path, **layout), range(1, 17)))
    assert version_at(path) in range(1, 17)
    assert len(files()) == (2 if layout else 1)


@pytest.mark.parametrize("moved", ["net.onnx", "net.data"])
def test_the_checks_before_the_lock_allow_for_a_file_that_another_save_moves_aside(path, moved, monkeypatch):
    moved, real = path.with_name(moved), os.stat

    def stat(file, **options):
        found = real(file, **options)
        if file == moved and next(looks_left) == 0:
            os.unlink(moved)
        return found

    for at in itertools.count():
        save_onnx_model(version(1), path, True, "net.data")
        looks_left = itertools.count(at, -1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", stat)
            assert check_output(path, "net.data") == path.with_name("net.data")
        if moved.exists():
            break
    assert at > 0
