"""Gives nodes names that are unique in the model and that trtexec can address."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.names import Names, addressable
from surgery.graph.nodes import graphs


def name_nodes(model: ir.Model) -> int:
    """Renames only the nodes that need it, and returns how many there were."""
    nodes = [node for graph in graphs(model.graph) for node in graph]
    names = Names(node.name for node in nodes)
    seen: set[str | None] = {None, ""}
    renamed = 0
    for index, node in enumerate(nodes):
        if node.name in seen or node.name != addressable(node.name or ""):
            node.name = names.fresh(addressable(node.name or f"{node.op_type}_{index}"))
            renamed += 1
        seen.add(node.name)
    return renamed
