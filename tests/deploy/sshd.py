"""A real sshd on loopback, which stands where a board would, and a cable to it that can be cut."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import threading
import time

import pytest

from tests.audit.logs import TIMING
from tests.conftest import TRTEXEC

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
NEEDS_SSH = pytest.mark.skipif(SSHD is None or shutil.which("ssh") is None, reason="OpenSSH is not installed")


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


@contextlib.contextmanager
def serving(home):
    jetson = Jetson(home)
    try:
        until(lambda: answers(jetson.port))
        yield jetson
    finally:
        jetson.server.terminate()
        jetson.server.wait()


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
