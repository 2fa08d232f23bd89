"""Reading a pipeline file into plain data that remembers its lines."""

from __future__ import annotations

import codecs
import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from surgery.errors import SurgeryError, brief, suggest
from surgery.options import Location, OptionError, key_of

_MOST_BYTES = 2**24
_MOST_VALUES = 200_000  # aliases can make a few lines stand for billions
_MOST_DEPTH = 32
_HOLD_NAMES = ("shapes", "map", "regex", "profile", "input_format", "output_format")  # their keys keep their case
_TAG = "tag:yaml.org,2002:"
_CORE_TAGS = {_TAG + kind for kind in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}
_CURES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the Markdown fence around the file.",
    "alias": "Put a pattern that starts with * in quotes.",
    "escape": "Put text with backslashes in 'single quotes'.",
    "single document": "Keep one pipeline in a file.",
}


class _Decimal(float):
    """A number that an option which takes text still reads as written: 1.10 is not 1.1 in a name."""

    text = ""

    def __str__(self) -> str:
        return self.text


@dataclass
class Document:
    name: str
    data: Any = None
    _origins: dict[Location, str] = field(default_factory=dict)
    _values: int = 0

    @classmethod
    def read(cls, path: Path) -> Document:
        document = cls(str(path))
        document.data = document._parse(_text(path), (), None)
        if document.data is None:
            raise SurgeryError(f"{path} is empty. 'surgery init MODEL' prints a pipeline file to start from.")
        return document

    def explain(self, problem: OptionError) -> SurgeryError:
        """The mistakes in the file's order, each with its line."""
        lines = []
        for where, sentence in problem.mistakes:
            known = (_folded(where[:length]) for length in range(len(where), 0, -1))
            origin = next((self._origins[keys] for keys in known if keys in self._origins), self.name)
            lines.append(f"{origin}: {sentence}")
        order = {origin: index for index, origin in enumerate(self._origins.values())}
        return SurgeryError("\n".join(sorted(lines, key=lambda line: order.get(line.partition(": ")[0], -1))))

    def assign(self, assignment: str, default_passes: Sequence[Any]) -> None:
        """Apply a `--set`: `target=gpu`, `verify.each_pass=true` or `passes.convert-dtype.to=bf16`."""
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise SurgeryError(f"--set {assignment} is not KEY=VALUE. Write it like --set verify.each_pass=true.")
        origin, (section, _, rest) = f"--set {key}", key.strip().partition(".")
        keys: list[str | int] = [key_of(section)]
        if rest and keys == ["passes"] and isinstance(self.data, dict):
            keys += self._pass_keys(rest, default_passes, origin)
        elif rest:
            keys += [rest] if keys == ["shapes"] else rest.split(".", 1)  # an input's name may have dots
        structured = text.lstrip().startswith(("[", "{", "'", '"'))
        self.put(keys, self._parse(text, tuple(keys), origin) if structured else _plain(text), origin)

    def has_section(self, name: str) -> bool:
        keys = self.data.items() if isinstance(self.data, dict) else ()
        return any(key_of(key) == name and isinstance(value, dict) for key, value in keys)

    def put(self, keys: Sequence[str | int], value: Any, origin: str) -> None:
        """Set a value, making the sections that lead to it."""
        holder = self.data
        if not isinstance(holder, dict):
            return  # validation says what is wrong with the file
        for depth, key in enumerate(keys, start=1):
            is_name = depth > 1 and keys[depth - 2] in _HOLD_NAMES
            if isinstance(holder, dict) and not is_name:
                key = next((other for other in holder if key_of(other) == key_of(key)), key)
            present = holder.get(key) if isinstance(holder, dict) else holder[key]
            if depth == len(keys):
                holder[key] = value
            elif isinstance(present, str) and key_of(key) in ("data", "test_data"):
                holder[key] = {"path": present}
            elif not isinstance(present, list if isinstance(keys[depth], int) else dict):
                holder[key] = {}
            self._origins.setdefault(_folded(keys[:depth]), origin)
            holder = holder[key]
        replaced = _folded(keys)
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
            raise SurgeryError(f"{origin}: that pass is listed twice. Use its place, as in passes.{min(found)}.OPTION.")
        if not found:
            cure = suggest(path.partition(".")[0], names)
            raise SurgeryError(f"{origin}: write passes.NAME.OPTION, for a pass of this pipeline. {cure}")
        ((index, option),) = found.items()
        if not isinstance(entries[index], dict):
            entries[index] = {names[index]: {}}
        return [index, names[index], *option.split(".", 1)]

    def _parse(self, text: str, where: Location, origin: str | None) -> Any:
        try:
            root = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as problem:
            marks = [mark.line + 1 for mark in (problem.context_mark, problem.problem_mark) if mark is not None]
            why = ", ".join(filter(None, (problem.context, problem.problem)))
            unclosed = "flow" in why or "quoted scalar" in why or "simple key" in why
            cure = next((cure for word, cure in _CURES.items() if word in why), None)
            if cure is None and "\xa0" in text:  # pasted from a web page
                line = len(text[: text.index("\xa0") + 1].splitlines())
                cure = f"Line {line} has a non-breaking space. Replace each with a plain one."
            cure = cure or "Check the indentation, colons, brackets and quotes there."
            place = origin or f"{self.name}, line {marks[0 if unclosed else -1]}"
            raise SurgeryError(f"{place}: this is not valid YAML ({why}). {cure}") from None
        except yaml.reader.ReaderError as problem:
            place = origin or f"{self.name}, line {len(text[: problem.position + 1].splitlines())}"
            raise SurgeryError(f"{place}: there is a control character. Remove it.") from None
        except (RecursionError, ValueError, OverflowError) as problem:
            raise SurgeryError(f"{origin or self.name} is not valid YAML ({brief(problem)}). Simplify it.") from None
        return None if root is None else self._construct(root, where, origin)

    def _construct(self, node: yaml.Node, where: Location, origin: str | None) -> Any:
        def place(of: yaml.Node) -> str:
            return origin or f"{self.name}, line {of.start_mark.line + 1}"

        self._values += 1
        if self._values > _MOST_VALUES or len(where) > _MOST_DEPTH:
            raise SurgeryError(f"{place(node)}: this is nested too deeply, or expands too far. Write it out plainly.")
        if node.tag not in _CORE_TAGS:
            raise SurgeryError(f"{place(node)}: the tag {node.tag} is not supported. Remove it, or quote the text.")
        if isinstance(node, yaml.ScalarNode):
            typed = _plain(node.value)
            explicit_text = node.tag == _TAG + "str" and node.end_mark.index - node.start_mark.index > len(node.value)
            return node.value if node.style or explicit_text else typed
        if isinstance(node, yaml.SequenceNode):
            self._origins |= {_folded((*where, index)): place(item) for index, item in enumerate(node.value)}
            return [self._construct(item, (*where, index), origin) for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SurgeryError(f"{place(key)}: a key must be text. Put it in quotes.")
            if key.value in own:
                raise SurgeryError(f"{place(key)}: '{key.value}' is given twice. Keep one.")
            self._origins[_folded((*where, key.value))] = place(key)
            item = self._construct(value, (*where, key.value), origin)
            if key.tag != _TAG + "merge":
                own[key.value] = item
                continue
            for part in item if isinstance(item, list) else [item]:
                if not isinstance(part, dict):
                    raise SurgeryError(f"{place(key)}: '<<' takes a mapping. Give it one, or remove it.")
                merged = part | merged
        return merged | own


def _plain(text: str) -> Any:
    """An unquoted value. YAML 1.1's guesses (no, 010, 1:30, dates) would change names, so those stay text."""
    if text.lower() in ("", "~", "null", "true", "false"):
        return {"true": True, "false": False}.get(text.lower())
    if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?", text):
        number = _Decimal(text)
        number.text = text
        return number
    return text


def _folded(where: Sequence[str | int]) -> Location:
    return tuple(map(key_of, where))


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise SurgeryError(f"The pipeline file {path} does not exist. 'surgery init MODEL' prints one.") from None
    except (OSError, ValueError) as problem:
        raise SurgeryError(f"Cannot read the pipeline file {path}: {brief(problem)}. Name a YAML file.") from None
    if content.startswith(b"\x08") or len(content) > _MOST_BYTES:
        raise SurgeryError(f"{path} is not a pipeline file. If it is a model, use: surgery convert MODEL -o OUT")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what PowerShell's > writes
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as problem:
        line = content.count(b"\n", 0, problem.start) + 1
        raise SurgeryError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
