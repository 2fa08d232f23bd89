"""Fills in the templates. A tensor's name or a label goes through the filter for its language, and so stays text."""

from __future__ import annotations

import functools
import shlex
from typing import Any

import jinja2
from google.protobuf import text_encoding


def quoted(text: str) -> str:
    """Returns a string literal for C++ or for protobuf's text format, all in ASCII."""
    escaped = text_encoding.CEscape(text.encode(errors="surrogateescape"), as_utf8=False)
    return '"' + escaped.replace("?", r"\077") + '"'  # two question marks could start a trigraph


def _braced(numbers: Any) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("surgery.deploy.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # In a README, `repr` is used inside a fenced block, which a text with no line break cannot end.
    templates.filters |= {"quoted": quoted, "shell": shlex.quote, "repr": repr, "braced": _braced}
    return templates


def render(template: str, **values: Any) -> bytes:
    return _templates().get_template(f"{template}.jinja").render(values).encode(errors="surrogateescape")
