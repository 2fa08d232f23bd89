"""Finds the sites in a graph: the groups of nodes that could be approximated."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from surgery.dla.support import DLA_TYPES
from surgery.graph.constants import live_inputs
from surgery.graph.nodes import is_used
from surgery.graph.shapes import static_shape
from surgery.passes.approximating.curves import Curves
from surgery.passes.approximating.norms import decomposed_at, fused_at
from surgery.passes.approximating.sites import Site


def find_sites(graph: ir.Graph) -> list[Site]:
    """Returns the sites in graph order. If two overlap, a normalization wins, then an activation, then the later."""
    curves, sites = Curves(graph), dict[ir.Node, Site]()
    taken: set[ir.Node] = set()
    finders: list[Callable[[ir.Node], Site | None]] = [fused_at, decomposed_at, curves.activation_at, curves.ranged_at]
    nodes = [node for node in graph if _is_eligible(node)]
    for find in finders:
        for node in reversed(nodes):
            if node not in taken and (site := find(node)) is not None and taken.isdisjoint(site.nodes):
                taken.update(site.nodes)
                sites[node] = site
    return [sites[node] for node in nodes if node in sites]


def _is_eligible(node: ir.Node) -> bool:
    if node.domain or not node.outputs or not is_used(node.outputs[0]) or not live_inputs(node):
        return False
    shapes = [static_shape(value) for value in (*live_inputs(node), node.outputs[0])]
    return node.outputs[0].dtype in DLA_TYPES and all(shape is not None and 0 not in shape for shape in shapes)
