"""Finds the smallest group of nodes that shows a fault on the board, by trying many smaller groups in each build."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from surgery.deploy.board.asking import Answer
from surgery.deploy.board.pieces import Piece
from surgery.dla.traits import producer_of

_MOST_NODES, _MOST_CUTS = 300, 8  # in a build of overlapping groups


class Ask(Protocol):
    def __call__(self, pieces: Sequence[Piece], *, every: bool = False) -> dict[Piece, Answer]:
        """Returns pieces that show the fault. It may stop at the first, unless `every` one is wanted."""


@dataclass(frozen=True)
class Cause:
    nodes: tuple[ir.Node, ...]  # without the first or the last of these, the fault does not show
    answer: Answer

    @property
    def is_a_pair(self) -> bool:
        return len(self.nodes) == 2 and _feeds(*self.nodes)


def _feeds(first: ir.Node, second: ir.Node) -> bool:
    return first in map(producer_of, second.inputs)


def causes_in(
    suspect: Piece, ask: Ask, room: int, is_explained: Callable[[ir.Node], bool], *, thorough: bool
) -> Iterator[Cause]:
    """Yields one cause at a time, and then skips each group with a node that the caller says `is_explained`.

    A build has `room` for so many groups. If no part of the suspect shows the fault, it is tried whole if `thorough`.
    """
    pending = ask(_divided(suspect, room))
    if not pending and thorough and len(suspect.nodes) > 1:
        pending = ask(suspect.components())
    while pending := {piece: answer for piece, answer in pending.items() if not any(map(is_explained, piece.nodes))}:
        piece = min(pending, key=lambda each: (each.may_be_fenced, len(each.nodes)))
        answer = pending.pop(piece)
        if len(piece.nodes) == 1:
            yield Cause(piece.nodes, answer)
        elif smaller := ask(_divided(piece, room)):
            pending |= smaller
        else:
            yield _trimmed(piece, answer, ask)


def _divided(piece: Piece, room: int) -> list[Piece]:
    """Returns as many connected parts as fit into one build, or else the parts of the two halves."""
    nodes, parts = piece.nodes, [piece]
    for number in range(min(max(room, 2), len(nodes)), 1, -1):
        ends = [len(nodes) * index // number for index in range(number + 1)]
        parts = [
            each for run in itertools.pairwise(ends) for each in Piece(piece.host, nodes[slice(*run)]).components()
        ]
        if len(parts) <= room:
            break
    return parts


def _trimmed(piece: Piece, answer: Answer, ask: Ask) -> Cause:
    """For a fault that needs several nodes together: drops nodes from the end, and then from the start."""
    host, nodes = piece.host, piece.nodes
    for from_the_end in (True, False):
        too_few = 0
        while (gap := len(nodes) - too_few) > 1:
            cuts = min(max(_MOST_NODES // len(nodes), 1), _MOST_CUTS, gap - 1)
            lengths = [too_few + gap * index // (cuts + 1) for index in range(1, cuts + 1)]
            tried = [Piece(host, nodes[:length] if from_the_end else nodes[-length:]) for length in lengths]
            if found := ask(tried, every=True):
                shortest = min(found, key=lambda each: len(each.nodes))
                nodes, answer = shortest.nodes, found[shortest]
            too_few = max([too_few, *(length for length in lengths if length < len(nodes))])
    pair = Piece(host, (nodes[0], nodes[-1]))
    if len(nodes) > 2 and _feeds(*pair.nodes) and (found := ask([pair])):
        return Cause(pair.nodes, found[pair])
    return Cause(nodes, answer)
