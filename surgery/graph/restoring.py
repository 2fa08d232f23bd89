"""Restores annotations after code that rebuilds a graph, or that replaces nodes without the rewrite driver."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from surgery.graph.annotations import is_constrained, propagate, propagate_constraints
from surgery.graph.constants import live_reads
from surgery.graph.nodes import values


class _Names(NamedTuple):
    node: str | None
    inputs: list[str | None]
    outputs: list[str | None]


class NamedTensors:
    """The tensors of a graph by their present names. A later tensor of the same name is the same tensor."""

    def __init__(self, graph: ir.Graph) -> None:
        self._tensors = {value.name: value for value in values(graph) if value.name}

    def restore(self, graph: ir.Graph) -> None:
        for value in values(graph):
            if (old := self._tensors.get(value.name or "", value)) is not value:
                propagate(old, value, overwrite=False)


class NamedNodes(NamedTensors):
    """The same for the nodes too. A later node of the same op is the same node if it has its name or its result."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self._nodes = {
            node: _Names(node.name, [v.name for v in live_reads(node)], [v.name for v in node.outputs if v.name])
            for node in graph
        }
        self._structure = _structure(graph) if any(map(is_constrained, graph)) else {}

    def restore(self, graph: ir.Graph) -> None:
        super().restore(graph)
        gone = {node: names for node, names in self._nodes.items() if node.graph is not graph}
        uses = Counter(names.node for names in self._nodes.values())
        by_name = {(node.op_type, names.node): node for node, names in gone.items() if uses[names.node] == 1}
        by_result = {name: node for node, names in gone.items() for name in names.outputs[:1]}
        added, lost = dict[ir.Node, None](), set(gone)
        for node in (node for node in graph if node not in self._nodes):
            matches = by_result.get(node.outputs[0].name), by_name.get((node.op_type, node.name or ""))
            for old in filter(None, matches):
                propagate(old, node, overwrite=False)
            if same := [old for old in matches if old is not None and old.op_type == node.op_type]:
                lost.difference_update(same)
            else:
                added[node] = None
        if not (self._structure and (added or lost)):
            return
        structure = _structure(graph)
        if Counter(structure.values()) != Counter(self._structure.values()):
            self._constrain(graph, added, lost)
            return
        alike = defaultdict(list)  # only names have changed, so a node's place in the graph tells which it was
        for old in filter(is_constrained, gone):
            alike[self._structure[old]].append(old)
        for node in added:
            propagate_constraints(alike[structure[node]], [node])

    def _constrain(self, graph: ir.Graph, added: Collection[ir.Node], lost: Collection[ir.Node]) -> None:
        """Gives each constraint to every node that may stand for its owner, even where that is unsure.

        Those are the nodes that compute the owner's result. If that name is gone, they are the added nodes that read
        its inputs, or else the neighbours that it may have been fused into. If no name is left, all added nodes are.
        """
        groups = [*self._groups(added), *([node] for node in graph if node not in added)]
        producers = {value.name: index for index, group in enumerate(groups) for n in group for value in n.outputs}
        consumers: dict[str | None, set[int]] = defaultdict(set)
        for index, group in enumerate(groups):
            for value in (value for node in group for value in live_reads(node)):
                consumers[value.name].add(index)
        sources, unplaced = [list[ir.Node]() for _ in groups], []
        for node, names in ((node, names) for node, names in self._nodes.items() if is_constrained(node)):
            found = {producers[name] for name in names.outputs if name in producers}
            if not found and node in lost:
                after = {index for name in names.inputs for index in consumers[name]}
                before = {producers[name] for name in names.inputs if name in producers}
                found = {index for index in after if groups[index][0] in added} or after | before
                unplaced += [] if found else [node]
            for index in found:
                sources[index].append(node)
        for group, own in zip(groups, sources, strict=True):
            propagate_constraints(own, group)
        propagate_constraints(unplaced, added)

    def _groups(self, added: Iterable[ir.Node]) -> Iterator[list[ir.Node]]:
        """Yields the groups of added nodes that tensors with new names connect."""
        unseen, visited = dict.fromkeys(added), set[ir.Value]()
        while unseen:
            group = [unseen.popitem()[0]]
            for node in group:
                for value in (*live_reads(node), *node.outputs):
                    if value.name not in self._tensors and value not in visited:
                        visited.add(value)
                        for other in (value.producer(), *value.consumers()):
                            if other is not None and other in unseen:
                                del unseen[other]
                                group.append(other)
            yield group


def _structure(graph: ir.Graph) -> dict[ir.Node, int]:
    """Hashes each node by its op and by the ops that lead to it, but by no name."""
    tensors, nodes = {value: index for index, value in enumerate(graph.inputs)}, {}
    for node in graph:
        nodes[node] = hash((node.op_type, *map(tensors.get, live_reads(node))))
        tensors |= {value: hash((nodes[node], index)) for index, value in enumerate(node.outputs)}
    return nodes
