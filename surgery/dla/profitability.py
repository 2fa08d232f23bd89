"""Decides, by the estimated time and the user's objective, which of the nodes that the DLA supports stay on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from surgery.dla.cost import CostModel
from surgery.dla.grouping import group_nodes, in_running_order
from surgery.dla.latency import edges_of, estimate
from surgery.dla.macs import total_macs
from surgery.dla.objective import Objective
from surgery.dla.placement import Subgraph
from surgery.dla.search import cheapest_runs, peel
from surgery.dla.units import Price, Replaced, Unit, Units
from surgery.reasons import Code, Reason

_MAJOR_SHARE = 0.1  # of the model's MACs. Under `auto`, the convolutions of a subgraph this large stay on the DLA
_PRICES = 1e-2, 1e4  # of GPU time, between which the one that meets a latency is sought
_BISECTIONS = 14
_SLOWER = {
    "auto": "the DLA would add more latency than the GPU time that it saves is worth, by the estimate",
    "fastest": "it is estimated to be faster there",
    "max_latency": "that is estimated to meet the bound on the latency with the least GPU time",
}
FOR_SEGMENTS = Reason(Code.NOT_PROFITABLE, "max_segments allows no further DLA subgraph")


def too_many_loadables(most: int) -> Reason:
    full = f"a DLA core holds {most} loadables, and other DLA subgraphs gain more than this node's"
    return Reason(Code.TOO_MANY_LOADABLES, full)


@dataclass(frozen=True)
class Choice:
    subgraphs: Sequence[Subgraph]  # those that stay on the DLA
    moved: dict[ir.Node, Reason]  # the nodes that go to the GPU
    overruled: bool = False  # a bound of the user's has kept nodes on the DLA against the estimate


@dataclass
class _Plan:
    homes: dict[Unit, int]
    subgraphs: Sequence[Subgraph]
    reasons: dict[Unit, Reason] = field(default_factory=dict)  # where it is not simply the estimate


class _Total(NamedTuple):
    gpu: float
    latency: float


def _even(price: float) -> Price:
    return Price(price, price)


class Chooser:
    def __init__(
        self, graph: ir.Graph, nodes: Sequence[ir.Node], subgraphs: Sequence[Subgraph], costs: CostModel,
        objective: Objective, wanted: Callable[[ir.Node], bool], replaced: Replaced,
    ) -> None:  # fmt: skip
        """`nodes` are all but the I/O adapters. `subgraphs` hold all those that the DLA may run."""
        self._graph, self._nodes, self._subgraphs = graph, nodes, subgraphs
        self._costs, self._objective = costs, objective
        homes = {node: number for number, each in enumerate(subgraphs) for node in each.nodes}
        self._units = Units(nodes, homes, costs, replaced)
        self._chains = self._units.by_subgraph(self._units.homes)
        self._wanted = {unit for unit in self._units.homes if any(map(wanted, unit.nodes))}

    def choose(self) -> Choice:
        objective, every = self._objective, set(self._units.homes)
        price = _even(0.0 if objective.goal == "fastest" else self._costs.gpu_price)
        anchors = self._wanted | set(self._anchors(price))
        seeks_latency = objective.goal == "auto" and objective.max_latency is not None
        if seeks_latency:
            best = self._within_the_latency(anchors)
        elif objective.goal == "auto":
            best = self._or_whole(self._plan(anchors, price, self._costs.target.rates.gpu_error), price)
        else:
            best = self._plan(self._wanted, price)
        plan = best
        if not self._is_allowed(best):
            forced = self._plan(every, price)
            others = (each for first in (best, forced) for each in self._with_fewer_subgraphs(first, anchors, price))
            plan = next(filter(self._is_allowed, others), best)
        usual = Reason(Code.NOT_PROFITABLE, _SLOWER["max_latency" if seeks_latency else objective.goal])
        gone = (unit for unit in self._units.homes if unit not in plan.homes)
        moved = {node: plan.reasons.get(unit, usual) for unit in gone for node in unit.nodes}
        return Choice(plan.subgraphs, moved, overruled=not plan.homes.keys() <= best.homes.keys())

    def _anchors(self, price: Price) -> Iterator[Unit]:
        """Yields what keeps the major subgraphs on the DLA: their weighted layers, or else their best unit."""
        total = total_macs(self._nodes)

        def gain(unit: Unit) -> float:
            parts = (unit, *(each for each in unit.guests if each.is_inserted))
            return -math.inf if unit.is_inserted else unit.on_gpu.at(price) - sum(each.on_dla.latency for each in parts)

        for chain in self._chains:
            nodes = [node for unit in chain for node in unit.nodes]
            if (total_macs(nodes) / total if total else len(nodes) / len(self._nodes)) < _MAJOR_SHARE:
                continue
            if weighted := [unit for unit in chain if unit.is_one_weighted_layer]:
                yield from weighted
            elif (total or self._touches_the_io(nodes)) and gain(best := max(chain, key=gain)) >= 0:
                yield best

    def _touches_the_io(self, nodes: Sequence[ir.Node]) -> bool:
        inputs, outputs = edges_of(nodes)
        reads_an_input = any(value.producer() not in self._units.of for value in inputs)
        return reads_an_input or any(None in self._units.consumers(value) for value in outputs)

    def _or_whole(self, plan: _Plan, price: Price) -> _Plan:
        """Returns the whole model on the DLA instead, if that is possible and its layers cost no more than the plan.

        Such a model can be built to need no GPU at all, so the reformatting of its inputs and outputs is not held
        against it. Nor is its one start, which any use of the DLA takes.
        """
        units = self._units
        if len(plan.homes) == len(units.all) or len(units.homes) < len(units.all) or len(self._subgraphs) > 1:
            return plan
        whole = sum(unit.cost(units.homes).latency for unit in units.all)
        starts = max(len(plan.subgraphs) - 1, 0) * self._costs.start_seconds
        is_cheaper = whole <= units.cost_around(units.all, plan.homes).at(price) + starts
        return self._regrouped(units.homes) if is_cheaper else plan

    def _plan(self, kept: Collection[Unit], price: Price, caution: float = 1) -> _Plan:
        """Returns the cheapest plan that is found at this price of GPU time, with the `kept` units on the DLA.

        A part of a subgraph leaves it only if that would still pay with the GPU's layers `caution` times as slow.
        """
        homes, cautious = dict(self._units.homes), price._replace(layers=price.layers * caution)
        if len(kept) < len(homes):
            for chain in self._chains:
                for unit in cheapest_runs(self._units, chain, kept, cautious):
                    del homes[unit]
            peel(self._units, homes, kept, cautious)
        plan = self._regrouped(homes)
        ranked = self._ranked(plan, kept, price)
        staying = [chain for is_kept, gain, chain in ranked if is_kept or gain >= 0]
        return self._with_only(plan, staying)

    def _with_only(self, plan: _Plan, staying: Sequence[Sequence[Unit]]) -> _Plan:
        """Returns the plan with only these subgraphs on the DLA, or the first of them that a core can hold."""
        assert self._costs.target.dla is not None
        most = self._costs.target.dla.max_loadables
        reasons = {unit: too_many_loadables(most) for chain in staying[most:] for unit in chain}
        if len(staying) == len(plan.subgraphs) <= most:
            return plan
        return self._regrouped([unit for chain in staying[:most] for unit in chain], plan.reasons | reasons)

    def _regrouped(self, on_dla: Collection[Unit], reasons: dict[Unit, Reason] | None = None) -> _Plan:
        subgraphs = self._subgraphs
        if len(on_dla) < len(self._units.homes):
            subgraphs = group_nodes(self._graph, {node for unit in on_dla for node in unit.nodes})
        homes = {self._units.of[node]: number for number, each in enumerate(subgraphs) for node in each.nodes}
        return _Plan(homes, subgraphs, reasons or {})

    def _ranked(self, plan: _Plan, kept: Collection[Unit], price: Price) -> list[tuple[bool, float, list[Unit]]]:
        """Returns each subgraph, whether it has a kept unit, and what it gains over the GPU. The best come first."""
        chains, found = self._units.by_subgraph(plan.homes), []
        for chain in chains:
            is_kept, gain = any(unit in kept for unit in chain), 0.0
            if len(chains) > 1 or not is_kept:
                homes, home = plan.homes, plan.homes[chain[0]]
                gain -= self._units.cost_around(chain, homes).at(price) + self._costs.start_seconds
                for unit in chain:
                    del homes[unit]
                gain += self._units.cost_around(chain, homes).at(price)
                homes.update(dict.fromkeys(chain, home))
            found.append((is_kept, gain, chain))
        return sorted(found, key=lambda each: (self._wanted.isdisjoint(each[2]), not each[0], -each[1]))

    def _is_allowed(self, plan: _Plan) -> bool:
        on_gpu = len(self._nodes) - sum(len(each.nodes) for each in plan.subgraphs)
        return self._objective.allows(on_gpu, max((each.stage for each in plan.subgraphs), default=0))

    def _with_fewer_subgraphs(self, plan: _Plan, anchors: Collection[Unit], price: Price) -> Iterator[_Plan]:
        """Yields the plan, and then the plan without more and more of the minor subgraphs that gain least."""
        yield plan
        ranked = self._ranked(plan, anchors, price)
        while self._objective.max_segments is not None and ranked and not ranked[-1][0]:
            reasons = plan.reasons | dict.fromkeys(ranked.pop()[2], FOR_SEGMENTS)
            yield (plan := self._regrouped([unit for _, _, chain in ranked for unit in chain], reasons))

    def _within_the_latency(self, anchors: Collection[Unit]) -> _Plan:
        """Returns the plan with the least GPU time that is found within the bound, or else the fastest plan."""
        assert self._objective.max_latency is not None
        bound, (low, high) = self._objective.max_latency / 1e3, _PRICES
        if self._total(slow := self._plan(anchors, _even(high))).latency <= bound:
            return slow
        fast = self._plan(self._wanted, _even(0.0))
        found = [(self._total(fast), fast)]
        if found[0][0].latency > bound:
            return fast
        for _ in range(_BISECTIONS):
            price = math.sqrt(low * high)
            if (cost := self._total(plan := self._plan(self._wanted, _even(price)))).latency <= bound:
                low, fast = price, plan
                found.append((cost, plan))
            else:
                high, slow = price, plan
        # Many layers change device at nearly the same price, so the two plans may be far apart. Try those between them.
        differing = [unit for unit in self._units.homes if (unit in fast.homes) != (unit in slow.homes)]
        for order in (differing, differing[::-1]):
            fewest, most = 0, len(order)
            while most - fewest > 1:
                middle = (fewest + most) // 2
                plan = self._regrouped(fast.homes.keys() ^ order[:middle])
                plan = self._with_only(plan, [chain for _, _, chain in self._ranked(plan, self._wanted, _even(low))])
                if (cost := self._total(plan)).latency <= bound:
                    fewest = middle
                    found.append((cost, plan))
                else:
                    most = middle
        return min(found, key=lambda each: each[0])[1]

    def _total(self, plan: _Plan) -> _Total:
        """Returns a plan's cost. Without rewrites to undo, its latency is the very figure that the user will see."""
        off = [unit for unit in self._units.all if unit not in plan.homes]
        if any(unit.nodes != unit.gpu_nodes for unit in off):
            cost = self._units.cost_around(self._units.all, plan.homes)
            return _Total(cost.layers + cost.reformats, cost.latency + len(plan.subgraphs) * self._costs.start_seconds)
        found = estimate(in_running_order(self._nodes, plan.subgraphs, "gpu"), self._costs)
        return _Total(found.gpu_ms / 1e3, found.latency_ms / 1e3)
