"""Moves a Concat of flattened feature maps past the work that follows it, so that each scale is decoded on its own.

A detection head joins the anchors of all its scales along one axis, which is soon longer than the DLA allows. What it
does next treats each anchor by itself, so it can be done before the join, on tensors of rank 4.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import onnx_ir as ir

from surgery.dla.support import DLA_TYPES
from surgery.dla.target import Dla
from surgery.graph.constants import live_inputs
from surgery.graph.nodes import connected, is_op, is_used, label
from surgery.graph.origins import MERGED_FROM
from surgery.graph.provenance import frozen_among
from surgery.graph.rewrite import Builder, MatchFailure, Replacement, rewrite, rule
from surgery.graph.scales import SCALE
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.builder import LoweringBuilder, NodeTest
from surgery.passes.lowering.heads.anchors import Joined, join, joined_maps
from surgery.passes.lowering.heads.ops import MOVES, by_scale
from surgery.passes.lowering.shuffles import chain_to
from surgery.passes.simplifying.duplicates import merge_duplicates
from surgery.report import PassReport


class Heads:
    """The nodes of a graph that can be computed for each scale. A node that `is_fixed` stays where it is."""

    def __init__(self, graph: ir.Graph, dla: Dla, is_fixed: NodeTest) -> None:
        self._tensors: dict[ir.Value, Joined] = {}
        self._is_fixed, self._concats = is_fixed, set[ir.Node]()
        follows: dict[ir.Node, bool] = {}  # whether each node is arithmetic, or comes after some
        for node in graph:
            inputs = [None if value is None else self._tensors.get(value) for value in node.inputs]
            if (any(inputs) or is_op(node, "Concat")) and _is_plain(node) and not is_fixed(node):
                with contextlib.suppress(MatchFailure):
                    found = by_scale(node, inputs, dla) if any(inputs) else [joined_maps(node, is_fixed, self._tensors)]
                    self._tensors.update(zip(node.outputs, found, strict=True))
                    self._concats.update([node] * (not any(inputs)))
                    follows[node] = not is_op(node, "Concat", *MOVES) or any(map(follows.get, node.predecessors()))
        self.nodes = set[ir.Node]()  # moves at the end gain nothing, so they stay after the join
        for node in reversed(follows):
            if (follows[node] and not is_op(node, *MOVES)) or not self.nodes.isdisjoint(node.successors()):
                self.nodes.add(node)
        self._order = [node for node in follows if node in self.nodes]

    def rewrite(self, model: ir.Model, builder: Callable[[Builder], LoweringBuilder], report: PassReport) -> None:
        names: dict[ir.Node | None, tuple[str, ...]] = {}  # of each node and of those before it
        for node in self._order:
            before = (name for each in node.predecessors() for name in names.get(each, ()))
            names[node] = tuple(dict.fromkeys((*before, label(node))))
        leaving = {
            value
            for node in self.nodes - self._concats
            for value in node.outputs
            if value.is_graph_output() or not self.nodes.issuperset(value.consumers())
        }
        for concat in self._concats & self.nodes:
            self._hand_scale_back(concat)

        @rule()
        def decoded_each_scale_on_its_own(given: Builder, node: ir.Node) -> Replacement:
            if leaving.isdisjoint(node.outputs):
                return None
            b = builder(given)
            results = [join(b, self._tensors[v], sizes_of(v)) if v in leaving else None for v in node.outputs]
            for new in b.nodes:
                MERGED_FROM.set(new, names[node])
            leaving.difference_update(node.outputs)
            return results

        rewrite(model, [decoded_each_scale_on_its_own], report, declined="is not done for each scale")
        merge_duplicates(model, lambda node: MERGED_FROM.get(node) is not None and not self._is_fixed(node))

    def _hand_scale_back(self, concat: ir.Node) -> None:
        """An imported INT8 scale may be known only for the joined tensor, or for its flattened pieces."""
        for piece in live_inputs(concat):
            source = chain_to(piece, self._is_fixed)[0]
            if scale := SCALE.get(source) or SCALE.get(piece) or SCALE.get(concat.outputs[0]):
                SCALE.set(source, scale)


def _is_plain(node: ir.Node) -> bool:
    shapes = [static_shape(value) for value in connected(node)]
    is_typed = all(value.dtype in DLA_TYPES for value in node.outputs) and any(map(is_used, node.outputs))
    return is_typed and all(shape is not None and 0 not in shape for shape in shapes) and not frozen_among(node.inputs)
