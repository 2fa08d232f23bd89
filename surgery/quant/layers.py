"""Groups a graph's nodes into fused layers, each of which runs in INT8 or in FP16 as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from surgery.dla import int8
from surgery.dla.target import Target
from surgery.graph.constants import FLOATS, live_inputs
from surgery.graph.nodes import is_op, is_used, label
from surgery.quant.weights import channel_axis


@dataclass(frozen=True)
class Layer:
    """A fused layer, and the tensors that it rounds in INT8. The tensors between its nodes are never rounded."""

    nodes: tuple[ir.Node, ...]
    reads: tuple[ir.Value, ...]  # the inputs that it consumes in INT8
    writes: tuple[ir.Value, ...]  # the outputs that it rounds to INT8
    tied: tuple[ir.Value, ...] = ()  # the tensors that must share one scale

    @property
    def name(self) -> str:
        return label(self.nodes[0])

    @property
    def copies(self) -> tuple[ir.Value, ...]:
        """The outputs whose numbers are on their grid already, so that rounding them adds no noise."""
        return self.writes if self.tied and int8.only_selects(self.nodes[0]) else ()

    @property
    def inner(self) -> list[ir.Value]:
        return [node.outputs[0] for node in self.nodes[:-1]]


def find_layers(graph: ir.Graph, target: Target, eligible: Callable[[ir.Node], bool]) -> list[Layer]:
    """Returns the layers that the candidate nodes form, in execution order."""
    return list(_on_the_gpu(graph, eligible) if target.dla is None else _on_the_dla(graph, eligible))


def tie_groups(layers: Iterable[Layer]) -> list[list[ir.Value]]:
    """Returns the tensors that these layers round, in the groups that must share a scale."""
    groups: dict[ir.Value, list[ir.Value]] = {}
    for layer in layers:
        for value in (*layer.reads, *layer.writes):
            groups.setdefault(value, [value])
        for value in layer.tied:
            small, large = sorted((groups.setdefault(value, [value]), groups[layer.tied[0]]), key=len)
            if small is not large:
                large += small
                groups |= dict.fromkeys(small, large)
    return list({id(group): group for group in groups.values()}.values())


def _on_the_dla(graph: ir.Graph, eligible: Callable[[ir.Node], bool]) -> Iterator[Layer]:
    for nodes in fused_chains(graph, eligible):
        results = tuple(filter(is_used, nodes[-1].outputs))
        yield Layer(nodes, tuple(dict.fromkeys(live_inputs(nodes[0]))), results, tuple(int8.tied(nodes[0])))


def fused_chains(graph: ir.Graph, eligible: Callable[[ir.Node], bool]) -> Iterator[tuple[ir.Node, ...]]:
    taken: set[ir.Node] = set()
    for node in graph:
        if node not in taken and eligible(node):
            chain = [node]
            while (after := _only_consumer(chain[-1].outputs[0])) and eligible(after) and int8.fuses(chain[-1], after):
                chain.append(after)
            taken.update(chain)
            yield tuple(chain)


def inner_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Returns the tensors inside fused layers, which are not rounded if every node is in INT8."""
    return {node.outputs[0] for chain in fused_chains(graph, lambda _: True) for node in chain[:-1]}


def _on_the_gpu(graph: ir.Graph, eligible: Callable[[ir.Node], bool]) -> Iterator[Layer]:
    """Yields the weighted layers and residual Adds. Only inputs are rounded, as a GPU kernel can write any type."""
    for node in filter(eligible, graph):
        inputs = live_inputs(node)
        if channel_axis(node) is not None:
            yield Layer((node,), (inputs[0],), ())
        elif is_op(node, "Add") and len(set(inputs)) == 2 and node.outputs[0].dtype in FLOATS:
            for fused, residual in (inputs, inputs[::-1]):
                if is_op(fused.producer(), "Conv") and _only_consumer(fused) and fused.shape == residual.shape:
                    yield Layer((node,), (residual,), ())
                    break


def _only_consumer(value: ir.Value) -> ir.Node | None:
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None
