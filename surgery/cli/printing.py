"""Prints a run. Names from a model or a file are printed as plain text, never as markup or control codes."""

from __future__ import annotations

import contextlib
import errno
import inspect
import io
import json
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from surgery.commands.board_summary import board_lines
from surgery.commands.milliseconds import latency_lines
from surgery.commands.summary import pass_lines, printable, result_lines
from surgery.errors import SurgeryError, brief, shown
from surgery.report import Observer, PassReport

if TYPE_CHECKING:
    from rich.status import Status

    from surgery.dla.target import Target
    from surgery.passes.base import Pass
    from surgery.pipeline.result import Result


_BAR_WIDTH = 24
_QUIET_SECONDS = 5.0  # between progress lines, where there is no terminal to redraw


def say(text: str, *, error: bool = False) -> None:
    """Prints a line. A closed pipe or a narrow encoding does not stop the run, but any other write error does."""
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with _writing(stream):
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def discard(stream: TextIO) -> None:
    """Sends the stream's buffered and future output to the null device."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def _writing(stream: TextIO | None) -> Iterator[None]:
    try:
        if stream is None:  # Python's value for a stream that was closed before it started
            raise OSError(errno.EBADF, "The stream is closed")
        yield
    except BrokenPipeError:  # the reader has seen all that it wanted, as with `| head`
        assert stream is not None
        discard(stream)
    except OSError as problem:
        raise SurgeryError(
            f"The command's output cannot be written: {brief(problem)}. Free some space, or send it somewhere else."
        ) from None


def check_output() -> None:
    """Raises if standard output is already unwritable, so that a command fails before it replaces any file."""
    with _writing(sys.stdout), contextlib.suppress(io.UnsupportedOperation):
        os.write(sys.stdout.fileno(), b"")


def only_json(as_json: bool) -> contextlib.AbstractContextManager[object]:
    """Returns a context that, with --json, sends all printing to standard error, even that of a user's code."""
    return contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()


class Terminal(Observer):
    """Prints each pass as it ends. Progress goes to standard error, as a bar or (in a log) as occasional lines."""

    def __init__(self, *, verbose: bool = False) -> None:
        self._verbose = verbose
        self._task, self._progress, self._since = "", "", time.monotonic()
        self._status: Status | None = None
        self._done = threading.Event()

    def __enter__(self) -> Terminal:  # noqa: PYI034  (typing.Self needs Python 3.11)
        if sys.stderr.isatty():
            from rich.console import Console

            self._status = Console(stderr=True).status("")
        else:
            threading.Thread(target=self._report_long_work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._pause()

    def working(self, task: str, done: int = 0, total: int | None = None) -> None:
        if task != self._task:
            self._task, self._since = task, time.monotonic()
        self._progress = f"{task}: {done} of {total}" if total else f"{task}: {done} done" if done else task
        if self._status is not None:
            from rich.progress_bar import ProgressBar
            from rich.table import Table
            from rich.text import Text

            line = Table.grid(padding=(0, 1))
            line.add_row(*[ProgressBar(total, done, width=_BAR_WIDTH)] * bool(total), Text(printable(self._progress)))
            self._status.update(line)
            self._status.start()

    def finished(self, report: PassReport) -> None:
        self._pause()
        say(f"{report.name:<20} {report.nodes_before:>5} -> {report.nodes_after:<5} nodes {report.seconds:>7.2f} s")
        for line in pass_lines(report, verbose=self._verbose):
            say(f"    {line}")

    def notice(self, sentence: str) -> None:
        self._pause()
        say(f"Notice: {sentence}")

    def _pause(self) -> None:
        if self._status is not None:
            self._status.stop()

    def _report_long_work(self) -> None:
        stream = sys.stderr  # saved, because sys.stderr may later be replaced to capture a library's log
        while not self._done.wait(_QUIET_SECONDS):
            if self._task and (seconds := time.monotonic() - self._since) >= _QUIET_SECONDS / 2:
                with contextlib.suppress(OSError, ValueError):
                    print(f"... {printable(self._progress)} ({seconds:.0f} s)", file=stream, flush=True)


def show_result(result: Result, target: Target, *, verbose: bool = False) -> None:
    say("\n".join(latency_lines(result.latency, "This result")))
    say("\n".join(result_lines(result, target, verbose=verbose)))
    if result.board is not None:
        say("\n".join(board_lines(result.board)))
    show_files(result.files)
    if result.learned_target is not None:
        say(f"For the next model on this board, give --target {shown(result.learned_target)}.")
    if result.engine is None:
        script = next(path for path in result.files if path.name.endswith(".build.sh"))
        machine = "board" if target.dla else "GPU machine"
        say(f"To build the engine, copy these files to the {machine} and run {script.name}.")
    if result.check_command is not None:
        say(f"To check the engine against the original, run this in its folder:\n  {result.check_command}")


def show_files(paths: Iterable[Path]) -> None:
    for path in paths:
        say(f"Wrote {shown(path)}")


def show_pass(kind: type[Pass], *, full: bool) -> None:
    from surgery.options import field_help

    name, text = kind.pass_name or kind.__name__, inspect.cleandoc(kind.__doc__ or "")
    if not full:
        say(f"{name:<20} {text.splitlines()[0]}")
        if kind.model_fields:
            say(f"{'':<20} Options: {', '.join(kind.model_fields)}")
        return
    say(f"{name} ({kind.effect})\n\n{text}\n\n{'Options:' if kind.model_fields else 'It has no options.'}")
    meanings = field_help(kind)
    for key, option in kind.model_fields.items():
        default = json.dumps(option.get_default(call_default_factory=True), default=repr)
        say(f"  {key} ({'required' if option.is_required() else f'default: {default}'})")
        if key in meanings:
            say(f"      {meanings[key]}")
