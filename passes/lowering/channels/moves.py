"""Finds the nodes that only move whole channels, and says where each channel of their results comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.constants import ints_of, is_constant, live_inputs
from surgery.graph.indexing import has_constant_parameters, slice_ranges
from surgery.graph.nodes import attribute, is_op, is_used, operand, uses_of
from surgery.graph.rewrite import MatchFailure
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.axes import CHANNELS
from surgery.passes.lowering.builder import NodeTest
from surgery.passes.lowering.rearranging import picked_channels
from surgery.passes.lowering.shuffles import SHUFFLES

MOVES = (*SHUFFLES, "Slice", "Split", "Gather", "Concat")
Pick = tuple[ir.Value, int]  # one channel of a tensor


@dataclass(frozen=True)
class Move:
    """The nodes that make a tensor from channels of their inputs, and those channels in order."""

    nodes: Sequence[ir.Node]
    parts: Sequence[tuple[ir.Value, Sequence[int]]]

    @property
    def copies_spans(self) -> bool:
        """Whether it is a Concat, a Split or a Slice with a step of 1."""
        return all(isinstance(kept, range) and kept.step == 1 for _, kept in self.parts)


@dataclass(frozen=True)
class Region:
    """Connected moves. Each tensor that leaves them (an exit) is a list of channels of the tensors that enter."""

    nodes: dict[ir.Node, None]
    results: dict[ir.Value, None]
    exits: dict[ir.Value, list[Pick]]


def channels_of(value: ir.Value) -> int:
    return sizes_of(value)[CHANNELS]


class Tracer:
    """Traces channels back through moves. It remembers its answers, so the graph must not change while it is used."""

    def __init__(self, is_free: NodeTest) -> None:
        self._is_free = is_free
        self._moves: dict[ir.Value, Move | None] = {}
        self._picks: dict[ir.Value, list[Pick]] = {}

    def move(self, value: ir.Value) -> Move | None:
        if value not in self._moves:
            self._moves[value] = _move(value, self._is_free)
        return self._moves[value]

    def picks(self, result: ir.Value) -> list[Pick]:
        pending = [result]
        while pending:
            if (value := pending.pop()) in self._picks:
                continue
            if (move := self.move(value)) is None:
                self._picks[value] = [(value, channel) for channel in range(channels_of(value))]
            elif unknown := [source for source, _ in move.parts if source not in self._picks]:
                pending += [value, *unknown]
            else:
                self._picks[value] = [self._picks[source][each] for source, kept in move.parts for each in kept]
        return self._picks[result]


def _move(value: ir.Value, is_free: NodeTest) -> Move | None:
    node = value.producer()
    if node is None or not is_op(node, *MOVES) or not is_free(node) or not is_used(value) or len(sizes_of(value)) != 4:
        return None
    if is_op(node, "Concat"):
        if attribute(node, "axis") % 4 != CHANNELS or any(map(is_constant, node.inputs)):
            return None
        return Move([node], [(each, range(channels_of(each))) for each in live_inputs(node)])
    if (kept := _kept_channels(node, value)) is not None:
        return Move([node], [(operand(node), kept)])
    try:
        found = picked_channels(value, is_free)
    except MatchFailure:  # the rule for the faulty node tells the user
        return None
    return None if found is None else Move(found[0], [(operand(found[0][0]), found[1].tolist())])


def _kept_channels(node: ir.Node, value: ir.Value) -> Sequence[int] | None:
    """Reads the common moves from their parameters, which is far quicker than running them on indices."""
    if len(shape := sizes_of(operand(node))) != 4 or not has_constant_parameters(node):
        return None
    if is_op(node, "Slice"):
        ranges = slice_ranges(node) or {}
        whole = all(axis == CHANNELS or kept == range(shape[axis]) for axis, kept in ranges.items())
        return ranges.get(CHANNELS) if whole else None
    if not is_op(node, "Split", "Gather") or attribute(node, "axis", 0) % 4 != CHANNELS:
        return None
    if is_op(node, "Split"):
        start = sum(map(channels_of, node.outputs[: value.index()]))
        return range(start, start + channels_of(value))
    index, size = ints_of(node.inputs[1]) or [], shape[CHANNELS]
    return [each % size for each in index] if all(-size <= each < size for each in index) else None


def _is_direct(move: Move, moves: Mapping[ir.Value, Move]) -> bool:
    """Returns whether it is one span of a tensor that enters the region, or joins spans of different ones."""
    if not is_op(move.nodes[0], "Concat"):
        return move.copies_spans and move.parts[0][0] not in moves
    sources = {moves[part].parts[0][0] if part in moves else part for part, _ in move.parts}
    nested = any(part in moves and is_op(part.producer(), "Concat") for part, _ in move.parts)
    return len(sources) == len(move.parts) and not nested


def regions(graph: ir.Graph, is_free: NodeTest, *, copies_too: bool) -> Iterator[Region]:
    """Yields the regions that might be built with less copying. `copies_too` adds those that only copy spans."""
    tracer = Tracer(is_free)
    moves = {value: move for node in graph for value in node.outputs if (move := tracer.move(value))}
    readers: dict[ir.Value, list[ir.Value]] = {}
    for value, move in moves.items():
        for source, _ in move.parts:
            readers.setdefault(source, []).append(value)
    position, seen = {value: index for index, value in enumerate(moves)}, set[ir.Value]()
    for first in moves:
        found, pending = list[ir.Value](), [first]
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += readers.get(value, ())
                if value in moves:
                    found.append(value)
                    pending += (source for source, _ in moves[value].parts)
        results = dict.fromkeys(sorted(found, key=position.__getitem__))
        nodes = dict.fromkeys(node for value in results for node in moves[value].nodes)
        if all(is_op(node, "Concat") for node in nodes) or all(_is_direct(moves[each], moves) for each in results):
            continue
        if not copies_too and all(moves[each].copies_spans for each in results):
            continue
        exits = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or any(reader not in nodes for reader, _ in uses_of(value))
        ]
        if all(value in results for value in exits):  # else a half-shuffled tensor is needed, and its nodes would stay
            yield Region(nodes, results, {value: tracer.picks(value) for value in exits})
