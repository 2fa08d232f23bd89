"""Runs a build script on another machine, over one connection of the user's own OpenSSH.

The board needs only a POSIX shell and coreutils. It works in a temporary folder, which is removed when the
connection ends. No command that it runs contains text from the user.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from surgery.deploy.script import FIND_TRTEXEC
from surgery.dla.target import release_of
from surgery.errors import SurgeryError, brief
from surgery.report import Observer

SCRIPT = "build.sh"
_SSH = "SURGERY_SSH"
_MARK = b"@surgery "
_BLOCK = 2**20
# One line in single quotes, which every login shell reads alike.
_START = """sh -c 'read -r size && eval "$(head -c "$size")"'"""
# With no terminal there is no hang-up signal, so the agent detects a dropped connection when a heartbeat write fails.
_AGENT = f"""\
say() {{ printf '\\n{_MARK.decode()}%s\\n' "$*"; }}
{FIND_TRTEXEC}
command -v "$trtexec" >/dev/null && say trtexec "$code"
say l4t "$(head -n 1 /etc/nv_tegra_release 2>/dev/null || dpkg-query -W nvidia-l4t-core 2>/dev/null)"
say model "$(cat /proc/device-tree/model 2>/dev/null | tr -d '\\000')"
work=$(mktemp -d "${{TMPDIR:-/var/tmp}}/surgery-XXXXXXXX") && cd "$work" || exit
builder=
trap '[ -z "$builder" ] || kill -s KILL -- "-$builder"; cd / && rm -rf -- "$work"' EXIT
trap 'exit 1' HUP INT TERM PIPE
say ready
while read -r size name || exit; [ "$size" != build ]; do head -c "$size" >"$name" || exit; done
MEASURE=$name TRTEXEC=$trtexec setsid sh -c 'sh ./{SCRIPT} >/dev/null 2>said; echo $? >status' </dev/null &
builder=$!
until [ -s status ] || ! kill -0 "$builder" 2>/dev/null; do
    line=$(tail -q -c 300000 ./*.build.log 2>/dev/null | grep -a '\\[[IW]\\] .' | tail -n 1 | cut -c 1-150)
    say progress "$line" || exit
    sleep 0.5
done
builder=
for name in said *.engine *.loadable *.build.log *.layers.json *.times.json *.timing.cache; do
    [ ! -f "$name" ] || {{ say file "$(wc -c <"$name")" "$(sha256sum "$name")" && cat "$name"; }} || exit
done
say done "$(cat status)"
"""
_JETPACKS = (((38, 0), "7"), ((36, 4), "6.1 or 6.2"), ((36, 0), "6.0"), ((34, 0), "5"), ((32, 0), "4"))


@dataclass(frozen=True)
class Board:
    tensorrt: str | None  # None if its trtexec does not say
    l4t: tuple[int, int] | None
    model: str

    def describe(self) -> str:
        jetpack = next((name for first, name in _JETPACKS if self.l4t and self.l4t >= first), None)
        system = f"JetPack {jetpack} (L4T {self.l4t[0]}.{self.l4t[1]})" if self.l4t and jetpack else "no JetPack"
        return ", ".join(filter(None, (self.model, system, f"TensorRT {self.tensorrt or 'of an unknown version'}")))


@dataclass(frozen=True)
class RemoteResult:
    status: str  # the script's; empty if it was killed
    stderr: str
    files: dict[str, bytes]


class Connection:
    """A connection to a board, which `connect` opens. It serves one build."""

    def __init__(self, host: str, ssh: subprocess.Popen[bytes], errors: IO[bytes], observer: Observer) -> None:
        assert ssh.stdin is not None
        assert ssh.stdout is not None
        self.host, self._ssh, self._errors, self._observer = host, ssh, errors, observer
        self._in, self._out, self._reached = ssh.stdin, ssh.stdout, False
        self._send(f"{len(_AGENT)}\n{_AGENT}".encode())
        facts = dict(iter(self._message, ("ready", "")))
        if "trtexec" not in facts:
            raise SurgeryError(
                f"{host} has no trtexec, on its PATH or in /usr/src/tensorrt/bin. Install it there with "
                "'sudo apt install nvidia-jetpack', or set TRTEXEC for its ssh sessions."
            )
        l4t = re.search(r"R(\d+) .*?REVISION: (\d+)|\s(\d+)\.(\d+)\.", facts.get("l4t", ""))
        self.board = Board(
            release_of(int(facts["trtexec"])) if facts["trtexec"].isdecimal() else None,
            l4t and (int(l4t[1] or l4t[3]), int(l4t[2] or l4t[4])),
            facts.get("model", ""),
        )

    def build(self, files: Sequence[Path], *, measure: bool) -> RemoteResult:
        """Copies the files to the board, runs the SCRIPT among them, and fetches what that produced."""
        total, sent = sum(path.stat().st_size for path in files), 0
        for path in files:
            self._send(f"{path.stat().st_size} {path.name}\n".encode())
            with path.open("rb") as file:
                while block := file.read(_BLOCK):
                    self._send(block)
                    sent += len(block)
                    self._observer.working(f"Copying MiB to {self.host}", sent >> 20, max(total >> 20, 1))
        self._send(b"build 1\n" if measure else b"build\n")
        returned: dict[str, bytes] = {}
        while (message := self._message())[0] != "done":
            word, text = message
            if word == "progress":
                line = re.sub(r"^(\[[^\]]*\] ?)+", "", text) or "starting trtexec"
                self._observer.working(f"On {self.host}: {line}")
            elif word == "file":
                size, sha256, name = text.split(None, 2)
                self._observer.working(f"Fetching {name} from {self.host}")
                returned[name] = self._out.read(int(size))
                if hashlib.sha256(returned[name]).hexdigest() != sha256:
                    raise self._lost()
        return RemoteResult(message[1], returned.pop("said", b"").decode(errors="replace"), returned)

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
        if not self._reached:
            return SurgeryError(f"Cannot reach {self.host}{cause}. Check that 'ssh {self.host}' works by itself.")
        return SurgeryError(
            f"The connection to {self.host} ended before the build did{cause}. Nothing here has changed. "
            "Check the network and the board's free space, then build again."
        )


@contextlib.contextmanager
def connect(host: str, observer: Observer) -> Iterator[Connection]:
    """Connects to anything that ssh accepts: USER@HOST, an alias from its config, or ssh://USER@HOST:PORT."""
    if not re.fullmatch(r"[\w@.:%/\[\]+=][\w@.:%/\[\]+=-]*", host):
        raise SurgeryError(f"{host!r} is not a host. Give USER@HOST, ssh://USER@HOST:PORT, or an ssh config alias.")
    observer.notice(f"Connecting to {host}.")  # which also clears the terminal for ssh's own questions
    with tempfile.TemporaryFile() as errors:
        try:
            program = shlex.split(os.environ.get(_SSH, "")) or ["ssh"]
            options = ["-T", "-o", "RemoteCommand=none", "-o", "ServerAliveInterval=30"]
            command = [*program, *options, "--", host, _START]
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
