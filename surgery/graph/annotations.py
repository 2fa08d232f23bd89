"""Annotations are the decisions and facts that follow a node or a tensor through the passes. None is saved in a model.

A copy of a model has the same annotations. The rewrite driver propagates them to whatever replaces their owner, and
`graph/restoring.py` restores them by name after code that does not use the driver.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import onnx_ir as ir

T = TypeVar("T")
Owner = TypeVar("Owner", ir.Node, ir.Value)
_BY_NAME: dict[str, Annotation[Any, Any]] = {}


@dataclass(frozen=True)
class Annotation(Generic[Owner, T]):
    """A typed key into the `meta` of a node or a value."""

    name: str
    carry: Callable[[T, Owner], T | None] = lambda value, _new: value  # gives a new owner's value, or None to drop it
    is_constraint: bool = False  # every new node takes it from any node that it helps to replace

    def __post_init__(self) -> None:
        _BY_NAME[self.name] = self

    def get(self, owner: Owner) -> T | None:
        value: T | None = owner.meta.get(self.name)
        return value

    def set(self, owner: Owner, value: T) -> None:
        owner.meta[self.name] = value

    def clear(self, owner: Owner) -> None:
        owner.meta.pop(self.name, None)


def dropped(_value: object, _new: object) -> None:
    """The `carry` of an annotation that holds only for the owner that it was given to."""


def is_constrained(node: ir.Node) -> bool:
    return any(name in _BY_NAME and _BY_NAME[name].is_constraint for name in node.meta)


def propagate(old: Owner, new: Owner, *, overwrite: bool = True) -> None:
    """Gives `new` the annotations of `old`, whose place it takes."""
    for name, value in list(old.meta.items()):
        if name in _BY_NAME and (overwrite or name not in new.meta):
            if (carried := _BY_NAME[name].carry(value, new)) is not None:
                new.meta[name] = carried


def propagate_constraints(olds: Iterable[ir.Node], news: Iterable[ir.Node]) -> None:
    """Gives each of the new nodes the constraints of all the old nodes that they replace together."""
    held = {name: value for old in olds for name, value in old.meta.items() if name in _BY_NAME}
    constraints = {name: value for name, value in held.items() if _BY_NAME[name].is_constraint}
    for new in news if constraints else ():
        for name, value in constraints.items():
            if name not in new.meta and (carried := _BY_NAME[name].carry(value, new)) is not None:
                new.meta[name] = carried
