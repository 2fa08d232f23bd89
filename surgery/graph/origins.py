"""Which node a node stands for. The rewrite driver hands the mark on; it is never saved."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.nodes import is_op, label

_KEY = "surgery.origin"


@dataclass(frozen=True)
class Origin:
    index: int  # names need not be unique
    name: str
    op_type: str


def mark_origins(graph: ir.Graph) -> None:
    """From here on, each node stands for itself."""
    for index, node in enumerate(graph):
        node.meta[_KEY] = Origin(index, label(node), node.op_type)


def origin_of(node: ir.Node) -> Origin | None:
    origin: Origin | None = node.meta.get(_KEY)
    return origin


def hand_on_origin(old: ir.Node, new: ir.Node) -> None:
    if _KEY in old.meta:
        new.meta[_KEY] = old.meta[_KEY]


def stands_for(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of these ops, or part of what one was rewritten into."""
    return is_op(node, *op_types) or ((origin := origin_of(node)) is not None and origin.op_type in op_types)
