"""Generates unique names, and matches the user's patterns against names."""

from __future__ import annotations

import fnmatch
from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from surgery.graph.nodes import values, walk


class Names:
    """Generates names that have never been used in a namespace."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._tried = Counter[str]()

    @classmethod
    def of(cls, graph: ir.Graph) -> Names:
        """Returns one namespace for the values and the nodes of a graph and its subgraphs."""
        return cls([*(value.name for value in values(graph)), *(node.name for node in walk(graph))])

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tried[wanted] += 1
            name = f"{wanted}_{self._tried[wanted]}"
        self._taken.add(name)
        return name


def matches(name: str | None, pattern: str) -> bool:
    """Whether the name matches a shell-style pattern. A name always matches itself, even if it has brackets."""
    return name == pattern or fnmatch.fnmatchcase(name or "", pattern)


def addressable(name: str) -> str:
    """Replaces the characters that trtexec reads as a separator, a quote or a wildcard with underscores."""
    return "".join("_" if char in ",'*" or not char.isprintable() else char for char in name)
