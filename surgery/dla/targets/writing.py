"""Writes a target as a file that names a packaged base, and gives only the keys that differ from it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml

from surgery.dla.target import Target
from surgery.dla.targets import TARGET_NAMES
from surgery.dla.targets.loading import FORMAT_VERSION, load_target
from surgery.documents.syntax import quoted

_PLAIN = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)


def target_text(
    target: Target, heading: Iterable[str], remarks: Mapping[str, str] | None = None, ending: Iterable[str] = ()
) -> bytes:
    """`heading` and `ending` are lines of comments. `remarks` are comments on single keys, such as `dla.softmax`."""
    bases = [each for each in map(load_target, TARGET_NAMES) if each.dla is not None or target.dla is None]
    own = target.model_dump(mode="json", exclude={"name"})
    edits = {base.name: _differences(own, base.model_dump(mode="json"), "") for base in bases}
    base = min(edits, key=lambda name: len(_flow(edits[name])))
    keys = {"version": FORMAT_VERSION, "base": base, **edits[base]}
    lines = [*map(_comment, heading), *_lines(keys, remarks or {}, ""), *map(_comment, ending)]
    return "".join(f"{line}\n" for line in lines).encode()


def _differences(own: Mapping[str, Any], base: Mapping[str, Any], section: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in own.items():
        if value == (inherited := base.get(key)):
            continue
        if key == "module":  # a packaged module's name brings that one's keys, whatever the base has
            found[key] = value
        elif isinstance(value, dict) and isinstance(inherited, dict):
            found[key] = _differences(value, inherited, key)
        elif isinstance(value, list) and section == "parser":
            found[key] = {"add": sorted({*value} - {*base[key]}), "remove": sorted({*base[key]} - {*value})}
        else:
            found[key] = False if value is None else value
    return found


def _lines(keys: Mapping[str, Any], remarks: Mapping[str, str], section: str) -> Iterator[str]:
    indent = "  " * bool(section)
    for key, value in keys.items():
        remark = remarks.get(f"{section}.{key}" if section else key)
        remark = f"  {_comment(remark)}" if remark else ""
        if isinstance(value, dict) and not section:
            yield f"{key}:{remark}"
            yield from _lines(value, remarks, key)
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{key}:{remark}"
            for entry in value:
                given = sorted((pair for pair in entry.items() if pair[1]), key=lambda pair: pair[0] == "evidence")
                yield from (f"    {' ' if at else '-'} {name}: {_flow(each)}" for at, (name, each) in enumerate(given))
        else:
            yield f"{indent}{key}: {_flow(value)}{remark}"


def _flow(value: Any) -> str:
    """Returns a value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) and yaml.safe_load(value) == value else quoted(value)
    if isinstance(value, float) and not 0.01 <= abs(value) < 1e4 and float(f"{value:.2e}") == value:
        return f"{value:.2e}"
    return json.dumps(value)


def _comment(text: str) -> str:
    return f"# {''.join(char if char.isprintable() else ' ' for char in text)}".rstrip()
