"""Silences Polygraphy, which prints as it runs."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator

from surgery.errors import SurgeryError, brief


@contextlib.contextmanager
def logged(failure: str, fix: str) -> Iterator[None]:
    """Keeps Polygraphy's log off the terminal, and quotes its last error if it fails."""
    log = io.StringIO()
    try:
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            yield
    except SurgeryError:
        raise
    except Exception as problem:  # Polygraphy's own, or whatever the bindings raise
        errors = re.findall(r"^\[E\] (.*)", re.sub(r"\x1b\[[0-9;]*m", "", log.getvalue()), re.MULTILINE)
        raise SurgeryError(f"{failure}: {brief(RuntimeError(errors[-1]) if errors else problem)}. {fix}") from None
