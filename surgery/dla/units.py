"""Divides a graph into the units that can change device, and prices any assignment of them to the devices.

A `Cost` holds the latency and the GPU time apart, so that any `Price` of GPU time can be tried on it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.fusion import POINTWISE, fuses_on_the_gpu, gpu_layers
from surgery.dla.latency import edges_of
from surgery.graph.nodes import PRODUCTS, VIEWS, is_op, uses_of

# For a node that a rewrite has made: the nodes that it replaces, which the GPU would run instead. Else nothing.
Replaced = Callable[[ir.Node], tuple[ir.Node, ...]]
Homes = Mapping["Unit", int]  # the number of each unit's DLA subgraph. A unit that is not listed is on the GPU
_SHUFFLES = ("Transpose", *VIEWS)


class Price(NamedTuple):
    """The latency that a second of GPU time is worth."""

    layers: float
    reformats: float


class Cost(NamedTuple):
    latency: float = 0.0
    layers: float = 0.0  # the GPU time of layers, without that in which they only wait
    reformats: float = 0.0

    def at(self, price: Price) -> float:
        return self.latency + price.layers * self.layers + price.reformats * self.reformats


@dataclass(eq=False)
class Unit:
    """A node, or the nodes of one rewrite, which would be undone as a whole."""

    costs: CostModel
    nodes: tuple[ir.Node, ...]
    gpu_nodes: tuple[ir.Node, ...]  # what the GPU would run
    is_inserted: bool = False  # a shuffle around a rewrite, or a later part of one, which goes when that is undone
    # The unit that takes this one's work in, if both are on that device.
    dla_host: Unit | None = None
    gpu_host: Unit | None = None
    guests: list[Unit] = field(default_factory=list)  # the units that have this one as a host

    @functools.cached_property
    def on_dla(self) -> Cost:
        return Cost(self.costs.dla_seconds(self.nodes))

    @functools.cached_property
    def on_gpu(self) -> Cost:
        times = [self.costs.gpu_time(layer) for layer in gpu_layers(self.gpu_nodes)]
        return Cost(sum(time.seconds for time in times), sum(time.seconds - time.waiting for time in times))

    @functools.cached_property
    def edges(self) -> tuple[list[ir.Value], list[ir.Value]]:
        return edges_of(self.nodes)

    @property
    def is_one_weighted_layer(self) -> bool:
        """Whether it is a convolution or a dense layer on both devices."""
        counts = {sum(is_op(node, *PRODUCTS) for node in each) for each in (self.nodes, self.gpu_nodes)}
        return counts == {1} and not self.is_inserted

    def cost(self, homes: Homes) -> Cost:
        if self in homes:
            return Cost() if self.dla_host in homes else self.on_dla
        return Cost() if self.gpu_host is not None and self.gpu_host not in homes else self.on_gpu


class Units:
    def __init__(self, nodes: Sequence[ir.Node], homes: Mapping[ir.Node, int], costs: CostModel, replaced: Replaced):
        """`nodes` are all but the I/O adapters, in running order. `homes` numbers the subgraphs of those on the DLA."""
        self.costs, self.all, self.of = costs, list[Unit](), dict[ir.Node | None, Unit]()
        rewrites: dict[tuple[ir.Node, ...], Unit] = {}
        inserted: list[tuple[Unit, tuple[ir.Node, ...]]] = []

        def key(node: ir.Node) -> tuple[object, ...]:
            originals = replaced(node)
            is_added_shuffle = bool(originals) and is_op(node, *_SHUFFLES) and not is_op(originals[0], *_SHUFFLES)
            return originals, homes.get(node), node if is_added_shuffle or not originals else None

        for (_, _, alone), run in groupby(nodes, key):
            members = tuple(run)
            originals = replaced(members[0])
            unit = Unit(costs, members, members if alone or originals in rewrites else originals)
            if originals and (alone or rewrites.setdefault(originals, unit) is not unit):
                unit.is_inserted = True
                inserted.append((unit, originals))
            self.all.append(unit)
            self.of |= dict.fromkeys(members, unit)
        for unit, originals in inserted:
            unit.gpu_host = rewrites.get(originals)
        self._find_hosts([node for node in nodes if node in homes])
        self.homes = {unit: homes[unit.nodes[0]] for unit in self.all if unit.nodes[0] in homes}
        self.reformat = functools.cache(self._reformat)

    def _find_hosts(self, on_dla: Sequence[ir.Node]) -> None:
        for first, *tail in self.costs.dla_layers(on_dla):
            for unit in (self.of[node] for node in tail):
                if len(unit.nodes) == 1:
                    unit.dla_host = self.of[first]
        for unit in self.all:
            if unit.gpu_host is None and all(node.op_type in POINTWISE for node in unit.gpu_nodes):
                sources = filter(None, (self.of.get(value.producer()) for value in reversed(unit.edges[0])))
                hosts = (each for each in sources if fuses_on_the_gpu(each.gpu_nodes[-1], unit.gpu_nodes[0]))
                unit.gpu_host = next(hosts, None)
            for host in {unit.dla_host, unit.gpu_host}:
                if host is not None:
                    host.guests.append(unit)

    def _reformat(self, value: ir.Value) -> Cost:
        seconds = self.costs.reformat_time(value).seconds if self.costs.reformats else 0.0
        return Cost(seconds, reformats=seconds)

    def consumers(self, value: ir.Value) -> list[Unit | None]:
        """None stands for a graph output or an I/O adapter."""
        return [*(self.of.get(node) for node, _ in uses_of(value)), *[None] * value.is_graph_output()]

    def cost_around(self, units: Collection[Unit], homes: Homes) -> Cost:
        """Returns all of the cost that depends on where these units are, apart from the starts of loadables."""
        parts = [unit.cost(homes) for unit in dict.fromkeys(each for unit in units for each in (unit, *unit.guests))]
        for value in dict.fromkeys(value for unit in units for side in unit.edges for value in side):
            source = homes.get(producer) if (producer := self.of.get(value.producer())) else None
            others = {unit and homes.get(unit) for unit in self.consumers(value)} - {source}
            parts += [self.reformat(value)] * (len(others - {None}) + (source is not None and bool(others)))
        return Cost(*map(sum, zip(*parts, strict=True)))

    def by_subgraph(self, homes: Homes) -> list[list[Unit]]:
        groups = defaultdict(list)
        for unit in self.all:
            if unit in homes:
                groups[homes[unit]].append(unit)
        return list(groups.values())
