"""Selects nodes by the user's name patterns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from surgery.errors import suggest
from surgery.graph.constraints import KEEP_OFF_DLA
from surgery.graph.names import matches
from surgery.graph.origins import former_names
from surgery.reasons import Code, Reason
from surgery.report import PassReport


def is_named(node: ir.Node, patterns: Iterable[str]) -> bool:
    """Returns whether a pattern matches the node's name, or the name of a node that it was rewritten from."""
    return any(matches(name, each) for each in patterns for name in (node.name, *former_names(node)))


def select(nodes: Iterable[ir.Node], patterns: Sequence[str], report: PassReport) -> dict[ir.Node, str]:
    """Returns the nodes whose names match, each with its pattern. A pattern that matches nothing gets a note."""
    nodes = list(nodes)
    chosen: dict[ir.Node, str] = {}
    for pattern in patterns:
        found = [node for node in nodes if is_named(node, [pattern])]
        if not found:
            names = (node.name or "" for node in nodes)
            report.note(f"The pattern '{pattern}' matches no node. {suggest(pattern, names)}")
        chosen = dict.fromkeys(found, pattern) | chosen
    return chosen


def keep_off_dla(chosen: Mapping[ir.Node, str]) -> None:
    for node, pattern in chosen.items():
        KEEP_OFF_DLA.set(node, Reason(Code.USER_PATTERN, f"the pattern '{pattern}' puts it there"))


def kept_by(pattern: str) -> Reason:
    return Reason(Code.USER_PATTERN, f"the pattern '{pattern}' keeps it")
