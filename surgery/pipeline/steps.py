"""Turns a pipeline's `passes` list into pass objects, and checks their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing, suggest
from surgery.options import MOST_MISTAKES, Location, OptionError, key_of
from surgery.passes.base import Pass, PassWithFiles
from surgery.passes.catalog import PASSES, Calibrate
from surgery.passes.sequence import order_error_of
from surgery.passes.user import as_pass, load_pass

_MOST_PASSES = 1000


def builtin_pass(name: str) -> type[Pass]:
    if (found := PASSES.get(key_of(name).replace("_", "-"))) is None:
        own = " A pass of your own is written FILE.py:NAME, with no spaces." if ".py" in name else ""
        raise SurgeryError(f"Unknown pass '{name}'.{own or ' ' + suggest(name, PASSES)}")
    return found


def resolve(entries: Sequence[Any], target: Target, folder: Path) -> list[Pass]:
    """Returns the passes. Raises one OptionError that holds every mistake, each located under the `passes` key."""
    if len(entries) > _MOST_PASSES:
        message = f"There are {len(entries)} passes, and the limit is {_MOST_PASSES}. List fewer."
        raise OptionError([(("passes",), message)])
    steps: list[Pass] = []
    mistakes: list[tuple[Location, str]] = []
    for index, entry in enumerate(entries):
        if len(mistakes) >= MOST_MISTAKES:
            break
        try:
            step = _step(entry, folder)
            if why := order_error_of(step, steps, target):
                raise SurgeryError(why)
            if isinstance(step, Calibrate):
                step.load_metric(folder)
            steps.append(step.found_from(folder) if isinstance(step, PassWithFiles) else step)
        except OptionError as problem:
            mistakes += problem.under("passes", index, *(entry if isinstance(entry, Mapping) else ())).mistakes
        except SurgeryError as problem:
            mistakes.append((("passes", index), str(problem)))
    if mistakes:
        raise OptionError(mistakes)
    return steps


def _step(entry: Any, folder: Path) -> Pass:
    if isinstance(entry, Mapping) and len(entry) > 1:
        first, *others = entry
        raise SurgeryError(
            f"This entry has '{first}' and also {listing(map(repr, others))}. "
            "Start each pass with '- ', and indent its options further than its name."
        )
    name, options = next(iter(entry.items())) if isinstance(entry, Mapping) and entry else (entry, None)
    if name is None or isinstance(name, (int, float, list, Mapping)):
        raise SurgeryError(f"This entry names no pass. Choose from: {listing(PASSES, 12)}.")
    builtin = builtin_pass(name) if isinstance(name, str) and ":" not in name else None
    title = name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
    if not isinstance(options, Mapping | None):
        keys = "" if builtin is None else f" It takes {listing(builtin.model_fields, 12) or 'none'}."
        raise SurgeryError(f"The options of {title} must be a mapping, such as {{key: value}}.{keys}")
    if builtin is not None:
        return builtin.parse(options or {}, builtin.pass_name)
    return load_pass(name, options or {}, folder) if isinstance(name, str) else as_pass(name, options or {}, title)
