"""Typed option records, and the translation of their validation errors into plain sentences."""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import os
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from surgery.errors import SurgeryError, suggest

MOST_MISTAKES = 50  # the maximum number reported in one error
_TYPE_WORDS = {"float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32", "bfloat16": "bf16"}
Location = tuple[str | int, ...]
M = TypeVar("M", bound="Options")


def one_or_several(*types: str) -> WithJsonSchema:
    """Returns a JSON schema that accepts one value or a list, for a field whose validator takes both."""
    return WithJsonSchema({"type": [*types, "array"], "items": {"type": list(types)}})


Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, (str, int, float)) else value),
    one_or_several("string", "number"),
]


def sizes_from(given: Any) -> tuple[int, ...]:
    """Parses a shape from a list, `1x3x224x224` or `1,3,224,224`."""
    listed = isinstance(given, Iterable) and not isinstance(given, (str, dict))
    words = [str(size) for size in given] if listed else re.split(r"\s*[xX\u00d7,]\s*", str(given).strip(" []()"))
    if not all(re.fullmatch(r"[0-9]{1,10}", word) and 0 < int(word) < 2**31 for word in words):
        raise ValueError(f"{given} is not a shape. Give whole sizes of 1 or more, as in 1x3x224x224")
    return tuple(map(int, words))


Shape = Annotated[tuple[int, ...], BeforeValidator(sizes_from), one_or_several("integer", "string")]


def path_text(given: Any) -> Any:
    text = os.fsdecode(given) if isinstance(given, os.PathLike) else given
    if isinstance(text, str) and (not text.strip() or "\0" in text):
        raise ValueError(f"{text!r} is not a path. Name a file")
    return text


def _reject_bool(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"{str(given).lower()} is not a number. Give one")
    return given


PathText = Annotated[str, BeforeValidator(path_text)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_reject_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_bool)]


def type_word(word: str) -> str:
    """Returns the canonical name of a float type, such as "fp16" for "half"."""
    return _TYPE_WORDS.get(word.strip().lower(), word)


def key_of(word: object) -> str:
    """Returns the canonical form of a key: in lower case, with '_' for '-'."""
    return str(word).strip().lower().replace("-", "_")


class OptionError(SurgeryError):
    """Mistakes in options, each with the path of keys that leads to it."""

    def __init__(self, mistakes: list[tuple[Location, str]]) -> None:
        super().__init__("\n".join(sentence for _, sentence in mistakes))
        self.mistakes = mistakes

    def under(self, *keys: str | int) -> OptionError:
        return OptionError([((*keys, *where), sentence) for where, sentence in self.mistakes])


class Options(BaseModel):
    """An immutable record of options. A field's docstring is its help text, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = {key_of(name): name for name in cls.model_fields}
        normalized = {
            key if key in cls.model_fields else fields.get(key_of(key), str(key)): value for key, value in given.items()
        }
        if len(normalized) != len(given):
            raise ValueError("one key is given twice, in two spellings. Keep one")
        # A key with an empty value counts as absent.
        return {key: value for key, value in normalized.items() if value is not None or key not in cls.model_fields}

    @classmethod
    def parse(cls: type[M], given: Any, owner: str) -> M:  # noqa: PYI019  (typing.Self needs Python 3.11)
        """Validates what a user wrote. `owner` is the record's name in error messages."""
        try:
            return cls.model_validate(given)
        except ValidationError as problem:
            raise OptionError(list(itertools.islice(_mistakes(cls, problem, owner), MOST_MISTAKES))) from None


def _mistakes(record: type[BaseModel], problem: ValidationError, owner: str) -> Iterator[tuple[Location, str]]:
    errors = problem.errors()
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    for error in errors:
        where, given = error["loc"], error["input"]
        path = ".".join(str(key) for key in where if isinstance(key, str))
        subject = f"'{path}' in {owner}" if path else owner[0].upper() + owner[1:]
        if error["type"] == "extra_forbidden":
            keys = _record_at(record, where[:-1]).model_fields
            inside = f"'{path.rpartition('.')[0]}'" if len(where) > 1 else owner
            fix = suggest(key_of(where[-1]), keys) if keys else "It takes none."
            yield where, f"Unknown key '{where[-1]}' in {inside}. {fix}"
        elif error["type"] == "missing":
            if where[:-1] not in misspelt:
                yield where, f"{subject} is missing. Add it."
        elif error["type"] == "literal_error":
            choices = [word.strip("'") for word in error["ctx"]["expected"].replace(" or ", ", ").split(", ")]
            yield where, f"{subject} cannot be {_short(given)}. {suggest(str(given), choices)}"
        elif error["type"] == "value_error":
            yield where, f"{subject}: {str(error['ctx']['error']).rstrip('.')}.".replace("?.", "?")
        else:
            wanted = _WANTED.get(error["type"]) or error["msg"].removeprefix("Input should be ").partition(", ")[0]
            yield where, f"{subject} must be {wanted}, not {_short(given)}."


_WANTED = {
    "model_type": "a mapping of keys to values, such as {key: value}",
    "dict_type": "a mapping of keys to values, such as {key: value}",
    "tuple_type": "a list",
    "list_type": "a list",
    "string_type": "text",
    "string_too_short": "some text",
    "path_type": "a path",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def _record_at(record: type[BaseModel], where: Location) -> type[BaseModel]:
    for key in where:
        if isinstance(key, str) and key in record.model_fields:
            pending = [record.model_fields[key].annotation]
            while pending:
                kind = pending.pop()
                if typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
                    record = kind
                pending += typing.get_args(kind)
    return record


def _short(value: object) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def field_help(record: type[BaseModel]) -> dict[str, str]:
    """Returns the docstring of each field that has one.

    pydantic's `use_attribute_docstrings` would read them on import, which would slow the start of every run.
    """
    found = {}
    for base in reversed(record.__mro__[: record.__mro__.index(BaseModel)]):
        with contextlib.suppress(OSError, TypeError, SyntaxError):  # a class that was made at run time has no source
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for statements in itertools.pairwise(ast.iter_child_nodes(definition)):
                match statements:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    texts = {name: field.description or found.get(name) for name, field in record.model_fields.items()}
    return {name: text for name, text in texts.items() if text}
