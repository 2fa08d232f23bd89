"""The entries of a target file that say which layers a board rejects or accepts. Importing this does not import onnx.

The fields are keys of a target file, and their docstrings are its reference. `dla/traits.py` matches them to nodes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, model_serializer, model_validator

from surgery.options import Number, Options, Word

Trait = int | float | str | tuple[str, ...]  # a tuple holds several words, of which a condition must name one
Traits = Mapping[str, Trait]
Fault = Literal["unsupported", "uncompilable", "wrong"]
Only = Literal["int8", "no-gpu-fallback"]


class Span(Options):
    """The numbers from `min` to `max`. A bare number stands for both."""

    min: Number = -math.inf
    max: Number = math.inf

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        is_bare = not isinstance(given, (Mapping, Span))
        return dict.fromkeys(("min", "max"), int(given) if isinstance(given, bool) else given) if is_bare else given

    @model_validator(mode="after")
    def _has_members(self) -> Span:
        if self.min > self.max:
            raise ValueError("min is above max. Correct one of them")
        return self

    @model_serializer
    def _written(self) -> Any:
        ends = {
            key: int(end) if end == int(end) and abs(end) < 2**31 else end for key, end in self if math.isfinite(end)
        }
        return ends["min"] if self.min == self.max else ends

    def within(self, other: Span) -> Span:
        return self.model_copy(update={"min": max(self.min, other.min), "max": min(self.max, other.max)})

    def __str__(self) -> str:
        if self.min == self.max or self.max == math.inf:
            return f"{self.min:g}{' or more' * (self.max == math.inf)}"
        return f"{self.max:g} or less" if self.min == -math.inf else f"{self.min:g} to {self.max:g}"


_ENDS = {"min": {"type": "number"}, "max": {"type": "number"}}
_Numbers = Annotated[
    Span | None,
    WithJsonSchema({"type": ["number", "boolean", "object"], "properties": _ENDS, "additionalProperties": False}),
]


class Where(Options):
    """The conditions on a layer's traits. A layer must meet all that are given."""

    window: _Numbers = None
    """The larger side of the kernel of a convolution or a pool, or the size of an LRN."""
    square: _Numbers = None
    """1 if the kernel is square, and otherwise 0."""
    stride: _Numbers = None
    """The larger stride, or the largest step of a Slice."""
    padding: _Numbers = None
    """The largest padding."""
    dilation: _Numbers = None
    """The larger dilation."""
    groups: _Numbers = None
    """The groups of a convolution."""
    ceil_mode: _Numbers = None
    """That attribute of a pool."""
    count_include_pad: _Numbers = None
    """That attribute of an AveragePool."""
    mode: Annotated[str, Word] | None = None
    """The mode of a Resize."""
    grid: Annotated[str, Word] | None = None
    """The coordinate_transformation_mode of a Resize."""
    scale: _Numbers = None
    """The larger factor of a Resize."""
    axes: Annotated[str, BeforeValidator(lambda given: str(given).strip().upper())] | None = None
    """The axes that it works along, or the order that a Transpose gives them, in the letters of NCHW."""
    low: _Numbers = None
    """The lower bound of a Clip."""
    high: _Numbers = None
    """The upper bound of a Clip."""
    operand: Annotated[Literal["constant", "same", "tensor"], Word] | None = None
    """Of an op with two operands: whether one is a constant, both are the same tensor, or they are two tensors."""
    broadcast: Annotated[Literal["none", "channels", "scalar", "plane", "other"], Word] | None = None
    """The shape of the smaller operand: the result's, NC11, N111, N1HW, or another."""
    pieces: _Numbers = None
    """The number of inputs of a Concat, or of outputs of a Split."""
    rank: _Numbers = None
    """The rank of its first computed input."""
    batch: _Numbers = None
    """The size N of that input."""
    channels: _Numbers = None
    """Its size C."""
    height: _Numbers = None
    """Its size H."""
    width: _Numbers = None
    """Its size W."""
    filters: _Numbers = None
    """The size C of the first output."""
    after: str | None = None
    """The op type of a node that feeds it."""
    before: str | None = None
    """The op type of a node that it feeds."""
    name: str | None = None
    """The node's name in the converted model."""

    @model_serializer(mode="wrap")
    def _written(self, every: Any) -> dict[str, Any]:
        return {key: value for key, value in every(self).items() if value is not None}

    @property
    def conditions(self) -> dict[str, Span | str]:
        return {key: each for key, each in self if each is not None}

    def holds(self, traits: Traits) -> bool:
        return all(meets(traits.get(key), each) for key, each in self.conditions.items())


def meets(trait: Trait | None, condition: Span | str) -> bool:
    if isinstance(condition, Span):
        return isinstance(trait, (int, float)) and condition.min <= trait <= condition.max
    return condition in trait if isinstance(trait, tuple) else trait == condition


class Entry(Options):
    """A kind of layer."""

    op: str
    """The ONNX op type."""
    where: Where = Field(default_factory=Where)
    """Conditions on the layer, each a word, a number, or `{min: 5, max: 8}`. By default, every layer of that op."""
    evidence: str = ""
    """The log line or the test that showed it. Only people read this."""

    def __str__(self) -> str:
        conditions = ", ".join(f"{key} {each}" for key, each in self.where.conditions.items())
        return f"{self.op} ({conditions})" if conditions else f"every {self.op}"


class Rejection(Entry):
    """A kind of layer that must stay off the DLA."""

    fault: Annotated[Fault, Word] = "unsupported"
    """Whether TensorRT refuses the layer, fails to compile its whole subgraph, or builds it with a wrong result."""
    only: Annotated[Only, Word] | None = None
    """The builds in which the fault shows, if not in all. In others, the layer stays on the DLA."""

    def describe(self) -> str:
        """Returns a clause whose subject is the board."""
        verbs = {"unsupported": "does not support {}", "uncompilable": "cannot compile {}", "wrong": "miscomputes {}"}
        when = {None: "", "int8": " in INT8", "no-gpu-fallback": " without GPU fallback"}[self.only]
        layers = self if self.where.conditions or self.fault == "wrong" else f"any {self.op}"
        return f"the board's DLA {verbs[self.fault].format(layers)}{when}"
