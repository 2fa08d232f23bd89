"""Replaces an If whose condition is constant with the branch that it takes."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.constants import scalar_of
from surgery.graph.nodes import attribute, is_op, remove_if_dead, walk


def inline_taken_branches(model: ir.Model) -> int:
    inlined = 0
    for node in list(walk(model.graph)):
        if not is_op(node, "If") or node.graph is None or (condition := scalar_of(node.inputs[0])) is None:
            continue
        graph, branch = node.graph, attribute(node, "then_branch" if condition else "else_branch")
        results, body, weights = list(branch.outputs), list(branch), list(branch.initializers.values())
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(body)
        for weight in weights:
            graph.initializers.add(weight)
        for old, result in zip(node.outputs, results, strict=True):
            if old.name:  # through an Identity, which the rules remove wherever they can
                new = ir.Value(name=old.name, type=result.type or old.type, shape=result.shape)
                body.append(ir.node("Identity", [result], outputs=[new], name=f"{node.name}/{len(body)}"))
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_before(node, body)
        remove_if_dead(node)
        inlined += 1
    return inlined
