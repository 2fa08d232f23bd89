"""Writes the parts of the manual that come from the code: the options, the JSON Schemas and the table of rules."""

from __future__ import annotations

import argparse
import functools
import inspect
import json
import re
import sys
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from surgery.cli.commands import program
from surgery.data.declaration import Camera, Data
from surgery.deploy.options import Memory
from surgery.dla.entries import Rejection, Where
from surgery.dla.target import Dla, Module, Parser, Rates, Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import load_target, target_document
from surgery.options import field_help
from surgery.passes.catalog import PASSES
from surgery.passes.lowering.rules import RULES
from surgery.pipeline.schema import json_schema, target_schema
from surgery.pipeline.settings import Build, On, Require, Save, Settings, Verify

DOCS = Path(__file__).parents[1] / "docs"
_SECTIONS: dict[str, type[BaseModel]] = {
    "data": Data,
    "camera": Camera,
    "require": Require,
    "verify": Verify,
    "save": Save,
    "build": Build,
    "build.memory": Memory,
    "on": On,
}
_TARGET_SECTIONS: dict[str, type[BaseModel]] = {"dla": Dla, "parser": Parser, "rates": Rates, "module": Module}
_CONDITIONS = {"unsupported": "unsupported", "cheaper": "no slower", "faster": "faster", "always": "simpler"}
_MOST_OPS = 16
_HEAD = """\
# Options

This page lists every key of a [pipeline file](#pipeline-file) and a [target file](#target-file), the options of every
[pass](#passes), and the flags of every [command](#commands). `tools/reference.py` generates it from the code.
[Commands, pipeline file and passes](pipeline.md) explains how they behave.
"""
_TARGET_HEAD = f"""\
## Target file

A [target file](../guides/targets.md#describing-your-own-board) takes every key that it does not give from its `base`.
The tables show the values of `{DEFAULT_TARGET}`.
"""
_ENTRY_HEAD = (
    "`dla.rejects` and `dla.accepts` are lists of [entries](../guides/targets.md#entries). Only those of `rejects` "
    "have `fault` and `only`."
)


def _text(text: str) -> str:
    """Escapes the characters that Markdown would take for markup, except inside `code`."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.replace("\b", "").split()))
    return "".join(piece if piece.startswith("`") else re.sub(r"([*<\\])", r"\\\1", piece) for piece in pieces)


def _table(head: str, rows: Iterable[Iterable[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows]
    return f"| {head} |\n|{'---|' * (head.count('|') + 1)}\n{''.join(lines)}" if lines else ""


def _commands(group: click.Group, prefix: str = "") -> Iterator[str]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from _commands(command, f"{name} ")
            continue
        context = click.Context(command)
        usage = " ".join(command.collect_usage_pieces(context)[1:])
        flags = filter(
            None, (each.get_help_record(context) for each in command.params if isinstance(each, click.Option))
        )
        yield f"### `{prefix}{name}{usage and ' '}{usage}`\n\n{_text(command.help or '')}\n"
        yield _table("Flag | Meaning", ((f"`{flag}`", _text(meaning)) for flag, meaning in flags))


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is Literal:
        return [f"`{each or repr(each)}`" for each in typing.get_args(annotation)]
    return [choice for each in typing.get_args(annotation) for choice in _choices(each)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return (
        ""
        if field.default_factory or field.default in (None, (), "")
        else f"`{json.dumps(field.default).strip(chr(34))}`"
    )


_field_help = functools.cache(field_help)


def _meaning(record: type[BaseModel], key: str) -> str:
    field = record.model_fields[key]
    if (meaning := _field_help(record).get(key)) is None:
        sys.exit(f"{record.__name__}.{key} has no docstring. Give it one.")
    choices = ", ".join(_choices(field.annotation))
    return _text(meaning) + (choices and f" One of {choices}.")


def _keys(record: type[BaseModel]) -> str:
    fields = sorted(record.model_fields.items(), key=lambda item: not item[1].is_required())
    return _table("Key | Default | Meaning", ((f"`{key}`", _default(f), _meaning(record, key)) for key, f in fields))


def _target_value(value: object) -> str:
    if value is None or isinstance(value, dict):
        return ""
    if isinstance(value, list) and value:
        return f"{len(value)} entries"
    return f"`{value:g}`" if isinstance(value, float) else f"`{json.dumps(value)}`"


def _target_keys() -> Iterator[str]:
    """Yields a table for the top level of a target file, and one for each of its sections."""
    values, schema = target_document(load_target(DEFAULT_TARGET)), target_schema()["properties"]

    def table(meanings: dict[str, str], values: dict[str, Any]) -> str:
        rows = ((f"`{key}`", _target_value(values.get(key)), meaning) for key, meaning in meanings.items())
        return _table(f"Key | In `{DEFAULT_TARGET}` | Meaning", rows)

    file_keys = {key: schema[key]["description"] for key in ("version", "base")}
    yield table(file_keys | {key: _meaning(Target, key) for key in Target.model_fields}, values)
    for name, record in _TARGET_SECTIONS.items():
        yield f"### `{name}`\n\n" + table({key: _meaning(record, key) for key in record.model_fields}, values[name])
    yield f"### An entry\n\n{_ENTRY_HEAD}\n\n{_keys(Rejection)}"
    traits = ((f"`{key}`", _meaning(Where, key)) for key in Where.model_fields)
    yield f"### `where`\n\n{_text(Where.__doc__ or '')}\n\n{_table('Trait | Meaning', traits)}"


def reference() -> str:
    parts = [_HEAD, "## Pipeline file\n", _keys(Settings)]
    parts += [f"### `{name}`\n\n{_keys(record)}" for name, record in _SECTIONS.items()]
    parts.append("## Passes\n")
    for name, kind in PASSES.items():
        paragraphs = map(_text, inspect.cleandoc(kind.__doc__ or "").split("\n\n"))
        parts += [f"### `{name}`\n", *(f"{each}\n" for each in paragraphs), f"Effect: `{kind.effect}`.\n", _keys(kind)]
    return "\n".join(filter(None, [*parts, "## Commands\n", *_commands(program), _TARGET_HEAD, *_target_keys()]))


def with_the_rules(page: str) -> str:
    rows = []
    for rule in RULES:
        ops = ", ".join(rule.op_types) if len(rule.op_types) <= _MOST_OPS else f"{len(rule.op_types)} types"
        rows.append((rule.name, ops, _CONDITIONS[rule.when], _text(rule.summary)))
    table = _table("Rule | Ops | Condition | Rewrite", rows)
    new, found = re.subn(r"^\| Rule \|.*\n(?:\|.*\n)*", lambda _: table, page, flags=re.MULTILINE)
    if found != 1:
        sys.exit("lowering.md must have one table that begins with '| Rule |'.")
    return new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is out of date")
    check = parser.parse_args().check
    lowering = DOCS / "how-it-works/lowering.md"
    pages = {
        DOCS / "reference/options.md": reference(),
        DOCS / "pipeline.schema.json": json.dumps(json_schema(), indent=1, sort_keys=True) + "\n",
        DOCS / "target.schema.json": json.dumps(target_schema(), indent=1, sort_keys=True) + "\n",
        lowering: with_the_rules(lowering.read_text("utf-8")),
    }
    for path, text in pages.items():
        if not check:
            path.write_text(text, "utf-8")
        elif not path.exists() or path.read_text("utf-8") != text:
            sys.exit(f"{path} is out of date. Run: python tools/reference.py")


if __name__ == "__main__":
    main()
