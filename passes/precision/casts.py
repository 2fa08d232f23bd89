"""Leaves cheap nodes in FP32 where converting them would only add casts."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from surgery.graph.constants import is_constant
from surgery.graph.nodes import VIEWS, connected, is_op, uses_of
from surgery.passes.precision.plan import Plan

_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN", "Attention")
_MOVERS = (*VIEWS, "Transpose", "Concat", "Split", "Slice", "Expand", "Tile", "Pad", "Gather", "ConstantOfShape")
_LARGE_WEIGHT = 2**14  # elements; a node with more is worth converting for the memory alone


def avoid_casts(plan: Plan, narrow: ir.DataType, wide: Collection[ir.Node]) -> list[ir.Node]:
    """Moves groups of nodes next to the `wide` (FP32) ones back to FP32 if that saves casts. Returns the moved nodes.

    A group is a connected set of light nodes, a connected set of data movement nodes, or one light node.
    """
    wide, beside_wide = set(wide), {value for node in wide for value in connected(node)}
    light = [node for node, choice in plan.choices.items() if choice.dtype == narrow and _is_light(plan, node)]
    movers = [node for node in light if is_op(node, *_MOVERS)]
    moved: list[ir.Node] = []
    for group in (*_groups(plan, light), *_groups(plan, movers), *([node] for node in (*light, *reversed(light)))):
        if not wide.isdisjoint(group):
            continue
        live = {value for node in group for value in plan.choices[node].io.values(node) if not is_constant(value)}
        inside = {None, *group}
        only_moves = all(is_op(node, *_MOVERS) for node in group) and all(  # from an input to an output
            value.producer() in inside and all(consumer in inside for consumer, _ in uses_of(value)) for value in live
        )
        if not only_moves and beside_wide.isdisjoint(live):
            continue
        before = sum(map(plan.casts, live))
        for node in group:
            plan.retype(node, ir.DataType.FLOAT)
        if sum(map(plan.casts, live)) < before:
            moved += group
            wide.update(group)
            beside_wide.update(value for node in group for value in connected(node))
        else:
            for node in group:
                plan.retype(node, narrow)
    return moved


def _is_light(plan: Plan, node: ir.Node) -> bool:
    weights = (value.const_value for value in plan.choices[node].io.values(node))
    return not is_op(node, *_HEAVY) and all(weight is None or weight.size <= _LARGE_WEIGHT for weight in weights)


def _groups(plan: Plan, nodes: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """Yields the groups of nodes that are connected by non-constant float tensors."""
    unseen, visited = set(nodes), set[ir.Value]()
    for start in nodes:
        if start in unseen:
            unseen.remove(start)
            group = [start]
            for node in group:
                for value in plan.choices[node].io.values(node):
                    if value in visited or is_constant(value):
                        continue
                    visited.add(value)
                    for other in (value.producer(), *value.consumers()):
                        if other is not None and other in unseen:
                            unseen.remove(other)
                            group.append(other)
            yield group
