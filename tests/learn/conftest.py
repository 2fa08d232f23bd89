import os

import pytest

from tests.deploy.sshd import serving, until
from tests.learn.double import Board


@pytest.fixture
def dla(folder, tmp_path_factory, monkeypatch):
    """The double, as the trtexec of `--on local`. Its scratch folder must be empty after each test."""
    home = tmp_path_factory.mktemp("dla")
    board = Board(home)
    (home / "scratch").mkdir()
    monkeypatch.setenv("TRTEXEC", str(home / "trtexec"))
    monkeypatch.setenv("TMPDIR", str(home / "scratch"))
    yield board
    board.close()
    assert not board.problems, board.problems[0]
    until(lambda: not any(name.startswith("surgery-") for name in os.listdir(home / "scratch")))


@pytest.fixture
def jetson(dla, tmp_path_factory, monkeypatch):
    """The same double behind a real sshd, which ssh knows as `jetson`."""
    with serving(tmp_path_factory.mktemp("jetson")) as server:
        server.behave()
        (server.home / "trtexec").write_text((dla.home / "trtexec").read_text())
        (server.home / "bin/nvpmodel").write_text("#!/bin/sh\n[ $* = -q ] && printf 'NV Power Mode: MODE_30W\\n2\\n'\n")
        (server.home / "bin/nvpmodel").chmod(0o755)
        monkeypatch.setenv("SURGERY_SSH", f"ssh -F {server.home}/ssh_config")
        yield server
        until(server.is_clean)
