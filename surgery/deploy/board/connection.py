"""Runs build scripts on a board, over one connection of the user's own OpenSSH, or on this machine.

The board needs only a POSIX shell and coreutils. It works in a temporary folder, which is removed when the
connection ends. No command that it runs contains text from the user.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from surgery.deploy.audit.blame import FULL_DISK, has_no_space
from surgery.deploy.board.identity import QUESTIONS, Board
from surgery.deploy.script import FIND_TRTEXEC
from surgery.errors import SurgeryError, brief
from surgery.report import Observer

SCRIPT, RUN_LOG, OUTPUTS = "build.sh", "run.log", ".outputs.json"
LOCAL = "local"
_SSH = "SURGERY_SSH"
_MARK = b"@surgery "
_BLOCK = 2**20
# One line in single quotes, which every login shell reads alike.
_START = """sh -c 'read -r size && eval "$(head -c "$size")"'"""
# With no terminal there is no hang-up signal, so the agent detects a dropped connection when a heartbeat write fails.
_AGENT = f"""\
say() {{ printf '\\n{_MARK.decode()}%s\\n' "$*"; }}
{FIND_TRTEXEC}
case $trtexec in /*) ;; */*) trtexec=$PWD/$trtexec ;; esac
{QUESTIONS}
work=$(mktemp -d "${{TMPDIR:-/var/tmp}}/surgery-XXXXXXXX") && cd "$work" && work=$PWD || exit
builder=
stop() {{ [ -z "$builder" ] || kill -s KILL -- "-$builder" 2>/dev/null; builder=; }}
trap 'stop; cd / && rm -rf -- "$work"' EXIT
trap 'exit 1' HUP INT TERM PIPE
say ready
while rm -rf -- ./* ./.[!.]*; do
    while read -r size name || exit; [ "$size" != build ]; do head -c "$size" >"$name" || exit; done
    MEASURE=$name TRTEXEC=$trtexec setsid sh -c 'sh ./{SCRIPT} >/dev/null 2>said; echo $? >status' </dev/null &
    builder=$! beats=0
    until [ -s status ] || ! kill -0 "$builder" 2>/dev/null; do
        line=$(tail -q -c 300000 ./*.build.log 2>/dev/null | grep -a '\\[[IW]\\] .' | tail -n 1 | cut -c 1-150)
        say progress "$(wc -c ./*.log 2>/dev/null | tail -n 1 | tr -d -c 0-9)0" "$line" || exit
        if [ $((beats += 1)) -lt 20 ]; then sleep 0.05; else sleep 0.5; fi
    done
    stop
    for name in said *.engine *.loadable *.log *.layers.json *.times.json *.timing.cache *{OUTPUTS}; do
        [ ! -f "$name" ] || {{ say file "$(wc -c <"$name")" "$(sha256sum "$name")" && cat "$name"; }} || exit
    done
    say free "$(df -P -k . | tail -n 1)"
    say done "$(cat status 2>/dev/null)"
done
"""


class TimeIsUpError(SurgeryError):
    """A build was stopped from here. The message says what its log last showed."""


@dataclass(frozen=True)
class RemoteResult:
    status: str  # the script's; empty if it was killed
    stderr: str
    files: dict[str, bytes]
    free_kib: int | None = None  # on the board's disk, afterwards


class _Watchdog(threading.Thread):
    """Calls `bite` at the deadline, or once nothing has changed for `patience` seconds."""

    def __init__(self, deadline: float, patience: float, bite: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._deadline, self._patience, self._bite, self._done = deadline, patience, bite, threading.Event()
        self._state: object = None
        self.changed, self.has_bitten = time.monotonic(), False

    def see(self, state: object) -> None:
        if state != self._state:
            self._state, self.changed = state, time.monotonic()

    def run(self) -> None:
        while (left := min(self._deadline, self.changed + self._patience) - time.monotonic()) > 0:
            if self._done.wait(min(left, threading.TIMEOUT_MAX)):
                return
        self.has_bitten = True
        self._bite()

    def stop(self) -> None:
        self._done.set()


class Connection:
    """A connection to a board, which `connect` opens. It serves one build at a time."""

    def __init__(self, host: str, ssh: subprocess.Popen[bytes], errors: IO[bytes], observer: Observer) -> None:
        assert ssh.stdin is not None
        assert ssh.stdout is not None
        self.host, self._ssh, self._errors, self._observer = host, ssh, errors, observer
        self._in, self._out, self._reached, self._last_line = ssh.stdin, ssh.stdout, False, ""
        self._send(f"{len(_AGENT)}\n{_AGENT}".encode())
        facts = dict(iter(self._message, ("ready", "")))
        if "trtexec" not in facts:
            where = "" if host == LOCAL else " for its ssh sessions"
            raise SurgeryError(
                f"{'This machine' if host == LOCAL else host} has no trtexec, on its PATH or in /usr/src/tensorrt/bin. "
                f"Install it there with 'sudo apt install nvidia-jetpack', or set TRTEXEC{where}."
            )
        self.board = Board.of(facts)

    def build(
        self, files: Sequence[Path], *, measure: bool, deadline: float = math.inf, patience: float = math.inf
    ) -> RemoteResult:
        """Copies the files to the board, runs the SCRIPT among them, and fetches what that produced.

        It ends the connection at the `deadline` of the monotonic clock, or after `patience` seconds with no progress.
        """
        watchdog, self._last_line = _Watchdog(deadline, patience, self._ssh.terminate), ""
        watchdog.start()
        try:
            self._copy(files, watchdog)
            self._send(b"build 1\n" if measure else b"build\n")
            return self._result(watchdog)
        except SurgeryError:
            if not watchdog.has_bitten:
                raise
            last = f" Its last message was: {self._last_line.rstrip('.')}." if self._last_line else ""
            raise TimeIsUpError(
                f"Its log had not grown for {time.monotonic() - watchdog.changed:.0f} s.{last}"
            ) from None
        finally:
            watchdog.stop()

    def _copy(self, files: Sequence[Path], watchdog: _Watchdog) -> None:
        total, sent = sum(path.stat().st_size for path in files), 0
        for path in files:
            self._send(f"{path.stat().st_size} {path.name}\n".encode())
            with path.open("rb") as file:
                while block := file.read(_BLOCK):
                    self._send(block)
                    watchdog.see(sent := sent + len(block))
                    self._observer.working(f"Copying MiB to {self.host}", sent >> 20, max(total >> 20, 1))

    def _result(self, watchdog: _Watchdog) -> RemoteResult:
        returned, free = dict[str, bytes](), None
        while (message := self._message())[0] != "done":
            word, text = message
            watchdog.see(message)
            if word == "progress":
                self._last_line = re.sub(r"^\d+ ?(\[[^\]]*\] ?)*", "", text)
                self._observer.working(f"On {self.host}: {self._last_line or 'starting trtexec'}")
            elif word == "file":
                size, sha256, name = text.split(None, 2)
                self._observer.working(f"Fetching {name} from {self.host}")
                returned[name] = self._out.read(int(size))
                if hashlib.sha256(returned[name]).hexdigest() != sha256:
                    raise self._lost()
            elif word == "free" and (found := re.search(r"\s(\d+)\s+\d+%\s", text)):
                free = int(found[1])
        return RemoteResult(message[1], returned.pop("said", b"").decode(errors="replace"), returned, free)

    def _send(self, content: bytes) -> None:
        try:
            self._in.write(content)
            self._in.flush()
        except OSError:
            raise self._lost() from None

    def _message(self) -> tuple[str, str]:
        """Returns the agent's next message, skipping other lines such as those of a login script."""
        while line := self._out.readline(_BLOCK):
            if line.startswith(_MARK) and line.endswith(b"\n"):
                self._reached = True
                word, _, text = line[len(_MARK) :].decode(errors="replace").strip().partition(" ")
                return word, text
        raise self._lost()

    def _lost(self) -> SurgeryError:
        _end(self._ssh)
        self._errors.seek(0)
        stderr = " ".join(self._errors.read().decode(errors="replace").strip().splitlines()[-3:]).rstrip(".")
        cause = f": {brief(RuntimeError(stderr))}" if stderr else ""
        if has_no_space(stderr):
            return SurgeryError(f"On {self.host}: {FULL_DISK} Nothing here has changed.")
        if not self._reached:
            return SurgeryError(f"Cannot reach {self.host}{cause}. Check that 'ssh {self.host}' works by itself.")
        return SurgeryError(
            f"The connection to {self.host} ended before the build did{cause}. Nothing here has changed. "
            "Check the network and the board's free space, then build again."
        )


@contextlib.contextmanager
def connect(host: str, observer: Observer) -> Iterator[Connection]:
    """Connects to anything that ssh accepts: USER@HOST, an alias from its config, or ssh://USER@HOST:PORT.

    The word `local` means this machine, with no ssh.
    """
    if not re.fullmatch(r"[\w@.:%/\[\]+=][\w@.:%/\[\]+=-]*", host):
        raise SurgeryError(
            f"{host!r} is not a host. Give USER@HOST, ssh://USER@HOST:PORT, an ssh config alias, or local."
        )
    if host != LOCAL:
        observer.notice(f"Connecting to {host}.")  # which also clears the terminal for ssh's own questions
    with tempfile.TemporaryFile() as errors:
        try:
            program = shlex.split(os.environ.get(_SSH, "")) or ["ssh"]
            options = ["-T", "-o", "RemoteCommand=none", "-o", "ServerAliveInterval=30"]
            command = shlex.split(_START) if host == LOCAL else [*program, *options, "--", host, _START]
            ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
        except (OSError, ValueError) as problem:
            raise SurgeryError(
                f"Cannot start ssh: {brief(problem)}. Install OpenSSH's client, or set {_SSH} to its command."
            ) from None
        try:
            yield Connection(host, ssh, errors, observer)
        finally:
            _end(ssh)


def _end(ssh: subprocess.Popen[bytes]) -> None:
    """Closes the pipes, which makes the agent clean up and exit."""
    for pipe in filter(None, (ssh.stdin, ssh.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()
    try:
        ssh.wait(3)
    except subprocess.TimeoutExpired:
        ssh.kill()
        ssh.wait()
