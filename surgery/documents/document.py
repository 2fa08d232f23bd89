"""Reads a pipeline file or a target file into plain data, and records the line of each value."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from surgery.documents.syntax import MOST_DEPTH, MOST_VALUES, TOO_LARGE, compose, read_text
from surgery.errors import SurgeryError, suggest
from surgery.options import Location, OptionError, key_of

_MAX_CHARACTERS = 2**26
_KEYED_BY_NAME = (
    "constants",
    "shapes",
    "map",
    "regex",
    "profile",
    "input_format",
    "output_format",
)  # with case-sensitive keys
# What a plain value stands for in a section.
_SHORT_FOR = {"data": "path", "test_data": "path", "camera": "order", "on": "host"}
_TAG = "tag:yaml.org,2002:"
_CORE_TAGS = {_TAG + kind for kind in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}


class _Decimal(float):
    """A float that remembers its source text, so that a text option reads 1.10 as "1.10" and not as "1.1"."""

    text = ""

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


@dataclass
class Document:
    name: str
    data: Any = None
    _origins: dict[Location, str] = field(default_factory=dict)
    _values: int = 0
    _characters: int = 0

    @classmethod
    def read(cls, path: Path, kind: str, hint: str) -> Document:
        """Reads a YAML file. In error messages, `kind` names the type of file and `hint` says how to create one."""
        document = cls(str(path))
        document.data = document._parse(read_text(path, kind, hint), (), None)
        if document.data is None:
            raise SurgeryError(f"{path} is empty. {hint}")
        return document

    def explain(self, problem: OptionError) -> SurgeryError:
        """Returns an error that lists the mistakes in file order, each with its line."""
        located = []
        for where, sentence in problem.mistakes:
            known = (_canonical(where[:length]) for length in range(len(where), 0, -1))
            origin = next((self._origins[keys] for keys in known if keys in self._origins), self.name)
            located.append((origin, sentence))
        order = {origin: index for index, origin in enumerate(self._origins.values())}
        located.sort(key=lambda mistake: order.get(mistake[0], -1))
        return SurgeryError("\n".join(f"{origin}: {sentence}" for origin, sentence in located))

    def assign(self, assignment: str, default_passes: Sequence[Any]) -> None:
        """Applies a `--set`, such as `target=gpu`, `verify.each_pass=true` or `passes.convert-dtype.to=bf16`."""
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise SurgeryError(f"--set {assignment} is not KEY=VALUE. Write it like --set verify.each_pass=true.")
        origin, (section, _, rest) = f"--set {key}", key.strip().partition(".")
        keys: list[str | int] = [key_of(section)]
        if rest and keys == ["passes"] and isinstance(self.data, dict):
            keys += self._pass_keys(rest, default_passes, origin)
        elif rest:
            is_an_input = keys[0] in ("shapes", "constants")  # whose name may have dots
            keys += [rest] if is_an_input else rest.split(".", 1)
        structured = text.lstrip().startswith(("[", "{", "'", '"'))
        self.put(keys, self._parse(text, tuple(keys), origin) if structured else _unquoted(text), origin)

    def keys_in(self, section: str) -> set[str] | None:
        """Returns a section's keys, which a plain value has none of, or None if the file lacks the section."""
        items = self.data.items() if isinstance(self.data, dict) else ()
        value = next((value for key, value in items if key_of(key) == section), None)
        return None if value is None else set(map(key_of, value)) if isinstance(value, dict) else set()

    def put(self, keys: Sequence[str | int], value: Any, origin: str) -> None:
        """Sets a value, and creates the sections that lead to it."""
        parent = self.data
        if not isinstance(parent, dict):
            return  # validation says what is wrong with the file
        for depth, key in enumerate(keys, start=1):
            is_name = depth > 1 and keys[depth - 2] in _KEYED_BY_NAME
            if isinstance(parent, dict) and not is_name:
                key = next((other for other in parent if key_of(other) == key_of(key)), key)
            present = parent.get(key) if isinstance(parent, dict) else parent[key]
            if depth == len(keys):
                parent[key] = value
            elif isinstance(present, str) and key_of(key) in _SHORT_FOR:
                parent[key] = {_SHORT_FOR[key_of(key)]: present}
            elif not isinstance(present, list if isinstance(keys[depth], int) else dict):
                parent[key] = {}
            self._origins.setdefault(_canonical(keys[:depth]), origin)
            parent = parent[key]
        replaced = _canonical(keys)
        self._origins |= {where: origin for where in self._origins if where[: len(replaced)] == replaced}

    def _pass_keys(self, path: str, default_passes: Sequence[Any], origin: str) -> list[str | int]:
        section = next((key for key in self.data if key_of(key) == "passes"), "passes")
        if not isinstance(self.data.get(section), list):
            self.data[section] = copy.deepcopy(list(default_passes))
        entries = self.data[section]
        names = [str(next(iter(entry), "") if isinstance(entry, dict) else entry) for entry in entries]
        found = {
            index: path[len(word) + 1 :]
            for index, name in enumerate(names)
            for word in (str(index), name, name.rpartition(":")[2])
            if key_of(path).startswith(f"{key_of(word)}.")
        }
        if len(found) > 1:
            raise SurgeryError(f"{origin}: that pass is listed twice. Use its index, as in passes.{min(found)}.OPTION.")
        if not found:
            fix = suggest(path.partition(".")[0], names)
            raise SurgeryError(f"{origin}: write passes.NAME.OPTION, for a pass of this pipeline. {fix}")
        ((index, option),) = found.items()
        if not isinstance(entries[index], dict):
            entries[index] = {names[index]: {}}
        return [index, names[index], *option.split(".", 1)]

    def _parse(self, text: str, where: Location, origin: str | None) -> Any:
        root = compose(text, origin or self.name, by_line=origin is None)
        return None if root is None else self._construct(root, where, origin)

    def _construct(self, node: yaml.Node, where: Location, origin: str | None) -> Any:
        def place(of: yaml.Node) -> str:
            return origin or f"{self.name}, line {of.start_mark.line + 1}"

        self._values += 1
        self._characters += len(node.value)
        if self._values > MOST_VALUES or self._characters > _MAX_CHARACTERS or len(where) > MOST_DEPTH:  # via aliases
            raise SurgeryError(f"{place(node)}: {TOO_LARGE}")
        if node.tag not in _CORE_TAGS:
            raise SurgeryError(f"{place(node)}: the tag {node.tag} is not supported. Remove it, or quote the text.")
        if isinstance(node, yaml.ScalarNode):
            typed = _unquoted(node.value)
            explicit_text = node.tag == _TAG + "str" and node.end_mark.index - node.start_mark.index > len(node.value)
            return node.value if node.style or explicit_text else typed
        if isinstance(node, yaml.SequenceNode):
            self._origins |= {_canonical((*where, index)): place(item) for index, item in enumerate(node.value)}
            return [self._construct(item, (*where, index), origin) for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in _rejoin_shapes(node.value) if {"shapes", "profile"} & {*_canonical(where)} else node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SurgeryError(f"{place(key)}: a key must be text. Put it in quotes.")
            self._characters += len(key.value)
            self._origins[_canonical((*where, key.value))] = place(key)
            item = self._construct(value, (*where, key.value), origin)
            if key.tag != _TAG + "merge":
                if repr(own.setdefault(key.value, item)) != repr(item):
                    raise SurgeryError(f"{place(key)}: '{key.value}' is given twice, with two values. Keep one.")
                continue
            for part in item if isinstance(item, list) else [item]:
                if not isinstance(part, dict):
                    raise SurgeryError(f"{place(key)}: '<<' takes a mapping. Give it one, or remove it.")
                merged = part | merged
        return merged | own


def _rejoin_shapes(pairs: Sequence[tuple[yaml.Node, yaml.Node]]) -> list[tuple[yaml.Node, yaml.Node]]:
    """Rejoins a shape such as {x: 1,3,8,8}, in which YAML reads each size after the first as a key with no value."""
    joined: list[tuple[yaml.Node, yaml.Node]] = []
    for key, value in pairs:
        last = joined[-1][1] if joined else None
        if last and value.value == "" and re.fullmatch(r"[0-9,]+ [0-9]+", f"{_scalar(last)} {_scalar(key)}"):
            whole = yaml.ScalarNode(last.tag, f"{last.value},{key.value}", last.start_mark, key.end_mark)
            joined[-1] = joined[-1][0], whole
        else:
            joined.append((key, value))
    return joined


def _scalar(node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else ""


def _unquoted(text: str) -> Any:
    """Parses an unquoted value. What YAML 1.1 would convert (no, 010, 1:30, dates) stays text, as it may be a name."""
    if text.lower() in ("", "~", "null", "true", "false"):
        return {"true": True, "false": False}.get(text.lower())
    if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?", text):
        number = _Decimal(text)
        number.text = text
        return number
    return text


def _canonical(where: Sequence[str | int]) -> Location:
    return tuple(map(key_of, where))
