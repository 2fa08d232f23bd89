"""A graph as fused layers, each of which is in INT8 or in FP16 as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from surgery.dla import int8
from surgery.dla.target import Target
from surgery.graph.constants import FLOATS, live_inputs
from surgery.graph.nodes import is_op, is_used, label
from surgery.quant.weights import channel_axis


@dataclass(frozen=True)
class Layer:
    """What holds for it in INT8. Tensors between its nodes are never rounded."""

    nodes: tuple[ir.Node, ...]
    reads: tuple[ir.Value, ...]  # the inputs that it takes rounded
    writes: tuple[ir.Value, ...]  # the results that it rounds
    tied: tuple[ir.Value, ...] = ()  # those that must share a scale

    @property
    def name(self) -> str:
        return label(self.nodes[0])

    @property
    def ports(self) -> tuple[ir.Value, ...]:
        return (*self.reads, *self.writes)

    @property
    def inner(self) -> list[ir.Value]:
        return [node.outputs[0] for node in self.nodes[:-1]]


def find_layers(graph: ir.Graph, target: Target, offered: Callable[[ir.Node], bool]) -> list[Layer]:
    """The layers that the offered nodes make, in running order."""
    return list(_on_the_gpu(graph, offered) if target.dla is None else _on_the_dla(graph, offered))


def _on_the_dla(graph: ir.Graph, offered: Callable[[ir.Node], bool]) -> Iterator[Layer]:
    for nodes in fused_chains(graph, offered):
        results = tuple(filter(is_used, nodes[-1].outputs))
        yield Layer(nodes, tuple(dict.fromkeys(live_inputs(nodes[0]))), results, tuple(int8.tied(nodes[0])))


def fused_chains(graph: ir.Graph, offered: Callable[[ir.Node], bool]) -> Iterator[tuple[ir.Node, ...]]:
    taken: set[ir.Node] = set()
    for node in graph:
        if node not in taken and offered(node):
            chain = [node]
            while (reader := _only_reader(chain[-1].outputs[0])) and offered(reader) and int8.fuses(chain[-1], reader):
                chain.append(reader)
            taken.update(chain)
            yield tuple(chain)


def inner_tensors(graph: ir.Graph) -> set[ir.Value]:
    """Those that no layer rounds if every node is in INT8."""
    return {node.outputs[0] for chain in fused_chains(graph, lambda _: True) for node in chain[:-1]}


def _on_the_gpu(graph: ir.Graph, offered: Callable[[ir.Node], bool]) -> Iterator[Layer]:
    """A GPU kernel writes any type, so only inputs are rounded: those of weighted layers, and a residual."""
    for node in filter(offered, graph):
        inputs = live_inputs(node)
        if channel_axis(node) is not None:
            yield Layer((node,), (inputs[0],), ())
        elif is_op(node, "Add") and len(set(inputs)) == 2 and node.outputs[0].dtype in FLOATS:
            for fused, residual in (inputs, inputs[::-1]):
                if is_op(fused.producer(), "Conv") and _only_reader(fused) and fused.shape == residual.shape:
                    yield Layer((node,), (residual,), ())
                    break


def _only_reader(value: ir.Value) -> ir.Node | None:
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None
