"""The errors that users see. Each message names the cause and the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path


class SurgeryError(Exception):
    """An error in the user's input, usage or environment."""

    exit_status = 2


class VerificationError(SurgeryError):
    """The result does not compute what the original does."""

    exit_status = 1


class RequirementError(SurgeryError):
    """The result does not meet a limit in the pipeline's `require` section."""

    exit_status = 1


def suggest(word: str, valid: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest valid word, or lists the choices if none is near."""
    choices = {choice.lower(): choice for choice in valid}
    if near := difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.55):
        return f"Did you mean '{choices[near[0]]}'?"
    return f"Choose from: {listing(choices.values(), 12)}." if choices else "There are none to choose from."


def nearest(word: str, names: Iterable[str]) -> str:
    """Returns a sentence with the three names most like `word`. It suits long names that are too many to list."""
    choices = sorted(names)
    holding = [name for name in choices if word and word.lower() in name.lower()]
    near = holding[:3] or difflib.get_close_matches(word, choices, n=3, cutoff=0)
    return f"The nearest: {', '.join(map(repr, near))}." if near else "There are none."


def shown(path: Path) -> Path:
    """Returns the path for display: relative to the working folder if it is inside that folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def listing(names: Iterable[object], most: int = 4) -> str:
    """Joins the first few names, and says how many more there are."""
    names = list(names)
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def brief(problem: BaseException) -> str:
    """Returns an exception's message as one line that fits into a sentence."""
    if isinstance(problem, OSError) and problem.strerror:
        return problem.strerror
    text = " ".join(str(problem).split()).rstrip(".") or type(problem).__name__
    return text if len(text) <= 500 else f"{text[:250]} ... {text[-250:]}"
