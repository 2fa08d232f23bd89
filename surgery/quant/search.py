"""Ranks the INT8 layers by the noise that moving them to FP16 takes away for each second that it costs.

A tensor stays rounded while its producer or a consumer is in INT8, so a move is one layer, or all the layers around one
tensor. The ranking is greedy, and each move is valued in the state that the earlier ones leave.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.dla.cost import BY_TABLE, CostModel
from surgery.graph.nodes import is_op, operand
from surgery.graph.scales import LEVELS
from surgery.quant.histogram import Histogram
from surgery.quant.layers import Layer
from surgery.quant.scheme import shared_scale

_LEAST_SECONDS = 1e-9  # no move is free, so that none is made without need


@dataclass(frozen=True)
class NoiseModel:
    histograms: Mapping[str, Histogram]  # by tensor, weighted by sensitivity
    of_weights: Mapping[str, float]  # by layer


@dataclass(frozen=True)
class Move:
    layers: tuple[Layer, ...]
    noise: float  # that is predicted to remain after it


def ranked_moves(layers: Sequence[Layer], noise: NoiseModel, costs: CostModel) -> tuple[float, list[Move]]:
    """Returns the noise with every layer in INT8, and the moves that take them all to FP16, the best first."""
    state = _State(layers, noise, costs)
    start = left = state.noise_of(state.touching) + sum(noise.of_weights.get(layer.name, 0) for layer in layers)
    heap, latest, moves = list[tuple[float, int, tuple[Layer, ...]]](), dict[tuple[Layer, ...], int](), []
    ticket = itertools.count()

    def offer(near: Iterable[Layer]) -> None:
        for move in dict.fromkeys(each for layer in near for each in state.moves_with(layer)):
            saved, seconds = state.effect_of(move)
            latest[move] = next(ticket)
            heapq.heappush(heap, (-saved / max(seconds, _LEAST_SECONDS), latest[move], move))

    offer(layers)
    while heap:
        _, number, move = heapq.heappop(heap)
        if latest[move] == number and state.in_int8.issuperset(move):
            left -= state.effect_of(move)[0]
            near = [layer for value in state.tied_to(move) for layer in state.touching[value]]
            state.in_int8.difference_update(move)
            moves.append(Move(move, max(left, 0)))
            offer(layer for layer in near if layer in state.in_int8)
    return start, moves


class _State:
    def __init__(self, layers: Sequence[Layer], noise: NoiseModel, costs: CostModel) -> None:
        self.in_int8, self._noise, self._costs = set(layers), noise, costs
        self.touching: dict[ir.Value, list[Layer]] = defaultdict(list)
        for layer in layers:
            for value in (*layer.reads, *layer.writes):
                self.touching[value].append(layer)
        self._layer_of = {node: layer for layer in layers for node in layer.nodes}
        self._slowdown = {layer: _slowdown(layer, costs) for layer in layers}
        self._by_group: dict[tuple[frozenset[ir.Value], frozenset[ir.Value]], float] = {}

    def moves_with(self, layer: Layer) -> list[tuple[Layer, ...]]:
        around = (self.touching[value] for value in (*layer.reads, *layer.writes))
        return [(layer,), *(tuple(each for each in others if each in self.in_int8) for others in around)]

    def effect_of(self, move: Collection[Layer]) -> tuple[float, float]:
        """Returns the noise that the move takes away, and the seconds that it adds."""
        tensors, own = self.tied_to(move), {value for layer in move for value in (*layer.reads, *layer.writes)}
        own = own.union(*(node.outputs for value in own for node in value.consumers() if is_op(node, *BY_TABLE)))
        noise, seconds = self.noise_of(tensors), self._conversions(own)
        self.in_int8.difference_update(move)
        saved, added = noise - self.noise_of(tensors), self._conversions(own) - seconds
        self.in_int8.update(move)
        saved += sum(self._noise.of_weights.get(layer.name, 0) for layer in move)
        return saved, added + sum(self._slowdown[layer] for layer in move)

    def tied_to(self, move: Iterable[Layer]) -> list[ir.Value]:
        own = (value for layer in move for value in (*layer.reads, *layer.writes))
        return list(dict.fromkeys(member for value in own for member in self._group(value)))

    def noise_of(self, tensors: Iterable[ir.Value]) -> float:
        total, seen = 0.0, set[ir.Value]()
        for value in tensors:
            if value not in seen and not self.in_int8.isdisjoint(self.touching[value]):
                seen.update(group := self._group(value))
                copies = frozenset(v for v in group for x in self.touching[v] if x in self.in_int8 and v in x.copies)
                if (key := (frozenset(group), copies)) not in self._by_group:
                    size, rounded = (
                        np.array([shared_scale(group, copies) * LEVELS]),
                        (v for v in group if v not in copies),
                    )
                    histograms = filter(None, (self._noise.histograms.get(each.name or "") for each in rounded))
                    self._by_group[key] = sum(float(np.nan_to_num(each.noise(size)[0])) for each in histograms)
                total += self._by_group[key]
        return total

    def _group(self, start: ir.Value) -> list[ir.Value]:
        group, seen = [start], {start}
        for value in group:
            for layer in self.touching[value]:
                if layer in self.in_int8 and value in layer.tied:
                    group += (new := [each for each in layer.tied if each not in seen])
                    seen.update(new)
        return group

    def _conversions(self, tensors: Iterable[ir.Value]) -> float:
        """Returns the time of the changes of precision at these tensors."""
        mixed = (v for v in tensors if len({self._is_int8(n) for n in (v.producer(), *v.consumers()) if n}) > 1)
        return (
            sum(sorted(self._costs.conversion_time(value).seconds for value in mixed)) if self._costs.target.dla else 0
        )

    def _is_int8(self, node: ir.Node) -> bool:
        source = operand(node).producer() if is_op(node, *BY_TABLE) else node
        return source is None or self._layer_of.get(source) in self.in_int8


def _slowdown(layer: Layer, costs: CostModel) -> float:
    """Returns the time that a layer loses in FP16, with the Sigmoids that then read FP16."""
    if costs.target.dla is None:
        slow, fast = (replace(costs, gpu_precision=each).gpu_time(layer.nodes).seconds for each in ("fp16", "int8"))
    else:
        tables = [node for value in layer.writes for node in value.consumers() if is_op(node, *BY_TABLE)]
        slow, fast = (replace(costs, precision=each).dla_seconds([*layer.nodes, *tables]) for each in ("fp16", "int8"))
    return max(slow - fast, _LEAST_SECONDS)
