"""Parses a pipeline or target file into YAML nodes. Handles encodings, tabs, size limits and syntax errors."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import yaml

from surgery.errors import SurgeryError, brief

_MAX_BYTES, MOST_VALUES, MOST_DEPTH = 2**24, 200_000, 32
TOO_LARGE = (
    f"this is nested too deeply, or expands too far: the limits are {MOST_DEPTH} levels and {MOST_VALUES:,} values. "
    "Use less nesting and fewer aliases."
)
_INDENT = re.compile(r"^[ \t\xa0]+", re.MULTILINE)
_TAB_OR_QUOTED = re.compile(r"""((?<![^\s\[{,])(?:"(?:\\.|[^"\\\n])*"|'(?:''|[^'\n])*'))|\t""")
_FIXES = {
    "'`'": "Remove the Markdown fence around the file.",
    "alias": "Put a pattern that starts with * in quotes.",
    "escape": "Put text with backslashes in 'single quotes'.",
    "single document": "Keep one YAML document in a file.",
}


class _TooLargeError(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    """A YAML loader that stops as soon as a limit is exceeded, instead of parsing megabytes first."""

    _values = _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._values += index is not None  # mapping keys have no index, and are not counted
        if self._values > MOST_VALUES or self._depth > MOST_DEPTH:
            raise _TooLargeError(problem_mark=self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def read_text(path: Path, kind: str, hint: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise SurgeryError(f"The {kind} {path} does not exist. {hint}") from None
    except (OSError, ValueError) as problem:
        raise SurgeryError(f"Cannot read the {kind} {path}: {brief(problem)}. Name a YAML file.") from None
    if content.startswith(b"\x08") or len(content) > _MAX_BYTES:
        why = "" if content.startswith(b"\x08") else f": the limit is {_MAX_BYTES >> 20} MiB"
        raise SurgeryError(f"{path} is not a {kind}{why}. A model goes to 'surgery convert MODEL -o OUT'. {hint}")
    try:
        return content.decode(json.detect_encoding(content))  # as for JSON; PowerShell's > writes UTF-16
    except UnicodeDecodeError as problem:
        line = content.count(b"\n", 0, problem.start) + 1
        raise SurgeryError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def compose(text: str, name: str, *, by_line: bool) -> yaml.Node | None:
    """Parses the text into YAML nodes. Error messages call the text `name`, and add a line number if `by_line`."""

    def place(line: int) -> str:
        return f"{name}, line {line}" if by_line else name

    text = _INDENT.sub(lambda found: found[0].replace("\xa0", " "), text)  # pasted from a web page
    try:
        try:
            return _composed(text)
        except yaml.scanner.ScannerError as problem:
            if "'\\t'" not in str(problem.problem):
                raise
        return _with_tabs(text, place)
    except _TooLargeError as problem:
        line = problem.problem_mark.line + 1 if problem.problem_mark else 1
        raise SurgeryError(f"{place(line)}: {TOO_LARGE}") from None
    except yaml.MarkedYAMLError as problem:
        marks = [mark.line + 1 for mark in (problem.context_mark, problem.problem_mark) if mark is not None]
        why = ", ".join(filter(None, (problem.context, problem.problem)))
        unclosed = "flow" in why or "quoted scalar" in why or "simple key" in why
        fix = next((fix for word, fix in _FIXES.items() if word in why), None)
        if fix is None and "\xa0" in text:
            line = _line_at(text, text.index("\xa0"))
            fix = f"Line {line} has a non-breaking space. Replace each with a plain one."
        fix = fix or "Check the indentation, colons, brackets and quotes there."
        raise SurgeryError(f"{place(marks[0 if unclosed else -1])}: this is not valid YAML ({why}). {fix}") from None
    except yaml.reader.ReaderError as problem:
        line = _line_at(text, problem.position)
        raise SurgeryError(f"{place(line)}: there is a control character. Remove it.") from None
    except (RecursionError, ValueError, OverflowError) as problem:
        raise SurgeryError(f"{name} is not valid YAML ({brief(problem)}). Simplify it.") from None


def _composed(text: str) -> yaml.Node | None:
    root: yaml.Node | None = yaml.compose(text, Loader=_Loader)
    return root


def _with_tabs(text: str, place: Callable[[int], str]) -> yaml.Node | None:
    """Parses text with tabs, which YAML forbids, as spaces. All the usual tab widths that parse must agree."""
    indents = [found for found in _INDENT.finditer(text) if text[found.end() : found.end() + 1] not in "#\r\n"]
    tabbed = [found for found in indents if "\t" in found[0]]
    # If only tabs indent, a width of 4 makes one tab deeper than the "- " of a list item.
    widths = (2, 4, 8) if tabbed and len(tabbed) < len(indents) else (4,)
    texts = [_TAB_OR_QUOTED.sub(lambda found: found[1] or " ", _expanded(text, width)) for width in widths]
    readings: dict[str, str] = {}
    for each in texts:
        with contextlib.suppress(yaml.YAMLError):
            _composed(each)
            readings.setdefault(repr(list(yaml.parse(each, Loader=yaml.SafeLoader))), each)
    if len(readings) > 1:
        raise SurgeryError(
            f"{place(_line_at(text, tabbed[0].start()))}: tabs and spaces are mixed, so the meaning depends on a tab's "
            "width. Indent with spaces, not tabs."
        )
    return _composed(next(iter(readings.values()), texts[0]))


def _expanded(text: str, width: int) -> str:
    return _INDENT.sub(lambda found: found[0].expandtabs(width), text)


def _line_at(text: str, position: int) -> int:
    return len(text[: position + 1].splitlines())


def quoted(text: object) -> str:
    """Returns the text as one quoted line of ASCII that YAML reads back unchanged."""
    return yaml.safe_dump(str(text), default_style='"', width=math.inf).strip()
