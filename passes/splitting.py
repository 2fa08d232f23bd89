"""A model as a chain of parts: one for each predicted DLA loadable, and what the GPU does between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import onnx_ir as ir

from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.grouping import DlaSubgraph, group_nodes
from surgery.dla.parts import Part
from surgery.dla.placement import Place
from surgery.dla.support import DLA_TYPES
from surgery.errors import SurgeryError
from surgery.graph.constants import is_constant, live_io, live_reads
from surgery.graph.cutting import cut, tensors_by_name
from surgery.graph.nodes import is_op
from surgery.graph.shapes import static_shape


def split_model(model: ir.Model, places: Mapping[ir.Node, Place], max_dim: int) -> list[Part]:
    """The parts in running order. Each reads, by name, the model's inputs and the outputs of earlier parts."""
    graph, islands = model.graph, _islands(model.graph, places, max_dim)
    readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in places:
        for value in live_reads(node):
            readers[value].append(node)
    # A GPU node runs as late as it can, which gives the fewest parts. Stage n is after the islands of that stage.
    last = max((island.stage for island in islands), default=0)
    latest = {node: island.stage - 1 for island in islands for node in island.nodes}
    waiting: dict[int, list[ir.Node]] = defaultdict(list)
    for node in reversed([node for node in places if node not in latest]):
        latest[node] = min((latest[each] for value in node.outputs for each in readers[value]), default=last)
        waiting[latest[node]].insert(0, node)

    parts, constants = [], [value for value in graph.outputs if is_constant(value)]
    for stage in range(last + 1):
        groups: list[tuple[Literal["dla", "gpu"], Sequence[ir.Node]]] = [
            ("dla", each.nodes) for each in islands if each.stage == stage
        ]
        for device, nodes in (*groups, ("gpu", waiting[stage])):
            inside = set(nodes)
            inputs = [value for node in nodes for value in live_reads(node) if _is_outside(value, inside, graph)]
            outputs = [
                value
                for node in nodes
                for value in node.outputs
                if value.is_graph_output() or not inside.issuperset(readers[value])
            ]
            outputs += constants if (device, stage) == ("gpu", last) else []
            if outputs:
                parts.append(Part(device, _between(model, inputs, outputs)))
    return parts or [Part("gpu", model)]


def _is_outside(value: ir.Value, inside: set[ir.Node], graph: ir.Graph) -> bool:
    return value.graph is graph and value.producer() not in inside  # a subgraph's own tensors are not


def _islands(graph: ir.Graph, places: Mapping[ir.Node, Place], max_dim: int) -> list[DlaSubgraph]:
    """A loadable takes the rank-4 casts and reshapes at the model's edge with it. A Gemm has no rank-4 inputs."""

    def fits(node: ir.Node) -> bool:
        live = live_io(node)
        shapes = [static_shape(value) or () for value in live]
        in_rank_4 = all(len(shape) == 4 and shape[0] == shapes[0][0] and max(shape) <= max_dim for shape in shapes)
        return in_rank_4 and all(value.dtype in DLA_TYPES for value in live) and not is_wrapped_in_shuffles(node)

    computing = {node for node, place in places.items() if place.device in ("dla", "unknown") and fits(node)}
    adapters = {
        node for node, place in places.items() if place.device == "io" and fits(node) and not is_op(node, "Identity")
    }
    idle = [each for each in group_nodes(graph, computing | adapters) if computing.isdisjoint(each.nodes)]
    return group_nodes(graph, (computing | adapters) - {node for each in idle for node in each.nodes})


def _between(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    if untyped := next((value for value in inputs if value.type is None), None):
        raise SurgeryError(
            f"The model cannot be split at '{untyped.name}', which follows a plugin op that declares no type. "
            "Export it with that type, or do not split it."
        )
    part = model.clone()
    tensors = tensors_by_name(part.graph)
    cut(part.graph, *([tensors[value.name or ""] for value in dict.fromkeys(side)] for side in (inputs, outputs)))
    return part
