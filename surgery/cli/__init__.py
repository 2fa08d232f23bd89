"""The command line: arguments and printing only."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from surgery.cli.commands import program
from surgery.cli.printing import check_output, discard, say
from surgery.errors import SurgeryError, brief

_DEBUG = "SURGERY_DEBUG"
_YOUNG_OBJECTS = 400_000


def start() -> NoReturn:
    """Runs `main` as the whole process, which makes it safe to run the garbage collector less often."""
    logging.getLogger("onnx_ir").addHandler(logging.NullHandler())  # our own errors cover what it warns of
    gc.set_threshold(_YOUNG_OBJECTS, 10, 100)
    try:
        main()
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again at exit, and replace our status with 120
                discard(stream)
        gc.freeze()  # the collection at exit would otherwise take a tenth of a small model's time


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and exits: 0 on success, 1 if a verification or a requirement failed, 2 on any other error."""
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {each: signal.getsignal(each) for each in signals if signal.getsignal(each) != signal.SIG_IGN}
    for each in previous:
        signal.signal(each, lambda number, _: sys.exit(128 + number))  # so that temporary files are removed
    try:
        sys.exit(_run(arguments))
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        check_output()
        return int(program.main(arguments, "surgery", standalone_mode=False) or 0)
    except click.ClickException as problem:
        with contextlib.suppress(OSError):
            problem.show()
        return 2
    except Exception as problem:
        if _is_interrupt(problem):
            _print_error("Interrupted.")
            return 130
        if os.environ.get(_DEBUG):
            raise
        _print_error(f"Error: {_explain(problem)}")
        return problem.exit_status if isinstance(problem, SurgeryError) else 2


def _print_error(text: str) -> None:
    """Prints to standard error. If that fails too, only the exit status reports the problem."""
    with contextlib.suppress(SurgeryError):
        say(text, error=True)


def _is_interrupt(problem: BaseException | None) -> bool:
    """Returns whether Ctrl-C caused the error. A library that it interrupts may raise an error of its own."""
    seen: list[BaseException] = []  # `raise error from error` makes a cycle
    while problem is not None and problem not in seen:
        seen.append(problem)
        problem = problem.__cause__ or problem.__context__
    return any(isinstance(each, (click.Abort, KeyboardInterrupt)) for each in seen)


def _explain(problem: Exception) -> str:
    if isinstance(problem, SurgeryError):
        return str(problem)
    if isinstance(problem, MemoryError):
        return "Out of memory. Pin smaller shapes, give smaller samples, or use a machine with more memory."
    if isinstance(problem, OSError):
        return f"{brief(problem)}{f': {problem.filename}' if problem.filename else ''}. Check the path and the disk."
    return (
        f"dla-surgery hit a case that it does not handle ({type(problem).__name__}: {brief(problem)}). "
        f"Check the model with onnx.checker. If it is valid, please report this; {_DEBUG}=1 shows the traceback."
    )
