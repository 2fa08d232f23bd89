"""Choosing nodes by the user's patterns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from surgery.errors import suggest
from surgery.graph.names import matches
from surgery.graph.origins import former_names
from surgery.reasons import Code, Reason
from surgery.report import PassReport


def is_named(node: ir.Node, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the node's name, or that of the node that it was rewritten from."""
    return any(matches(name, each) for each in patterns for name in (node.name, *former_names(node)))


def select(nodes: Iterable[ir.Node], patterns: Sequence[str], report: PassReport) -> dict[ir.Node, str]:
    """The nodes whose names match, each with its pattern. A pattern that matches nothing gets a note."""
    nodes = list(nodes)
    chosen: dict[ir.Node, str] = {}
    for pattern in patterns:
        found = [node for node in nodes if is_named(node, [pattern])]
        if not found:
            report.note(
                f"The pattern '{pattern}' matches no node. {suggest(pattern, (node.name or '' for node in nodes))}"
            )
        chosen = dict.fromkeys(found, pattern) | chosen
    return chosen


def kept_by(pattern: str) -> Reason:
    return Reason(Code.USER_PATTERN, f"the pattern '{pattern}' keeps it")
