"""Asks a board what its DLA does with each of several pieces, in as few builds as can tell the answers apart."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Literal

from surgery.deploy.board.bench import Bench, Trial
from surgery.deploy.board.checking import deviations
from surgery.deploy.board.pieces import FENCES, Assembly, Copy, Piece
from surgery.deploy.options import EngineOptions
from surgery.deploy.plan import plan_build
from surgery.deploy.planning import BuildUnit
from surgery.dla.entries import Fault
from surgery.dla.target import Target
from surgery.errors import count

# How far each piece is followed. TensorRT checks any number of layers, but compiles only so many loadables.
Depth = Literal["checked", "compiled", "run"]
_MOST_CHECKED = 96
NO_REASON = "TensorRT moved it to the GPU, and gave no reason"


@dataclass(frozen=True)
class Answer:
    verdict: Literal["accepted", "unknown", Fault]
    evidence: str = ""


_ACCEPTED = Answer("accepted")


class Asker:
    def __init__(self, bench: Bench, target: Target, options: EngineOptions) -> None:
        """The builds keep the core and the memory pools of these `options`."""
        assert target.dla is not None
        self.bench, self.target, self._most = (
            bench,
            target.with_dla(rejects=(), ops_known=True),
            target.dla.max_loadables,
        )
        self.cap: int | None = None  # on the loadables of a core, if a log has stated it
        self.fence = next((op for op in FENCES if all(each.op != op for each in target.dla.rejects)), FENCES[0])
        self._options = EngineOptions.model_construct(dla_core=options.dla_core, memory=options.memory)
        self._has_fallback, self._chains = target.dla.gpu_fallback, False

    @property
    def room(self) -> int:
        """The number of DLA subgraphs that one build compiles."""
        return min(self._most, self.cap or self._most)

    def ask(
        self,
        pieces: Sequence[Piece],
        depth: Depth,
        purpose: str,
        *,
        strict: bool = False,
        spare_builds: float = math.inf,
        is_enough: Callable[[Piece, Answer], bool] = lambda *_: False,
    ) -> dict[Piece, Answer]:
        """A `strict` build has no GPU fallback. Pieces that a build leaves open go into one of the `spare_builds`.

        No further build is made once an answer `is_enough`.
        """
        answers, batches = dict[Piece, Answer](), deque(self._batches(pieces, depth))
        builds = len(batches) + spare_builds
        while batches and builds > 0 and not any(starmap(is_enough, answers.items())):
            batch, was_chained, builds = batches.popleft(), self._chains, builds - 1
            told = self._build(batch, depth, purpose, strict=strict)
            rest = [piece for piece in batch if piece not in told]
            answers |= told
            if len(rest) < len(batch) or self._chains != was_chained:
                batches.extendleft(self._batches(rest, depth))
            else:
                batches.extendleft((rest[len(rest) // 2 :], rest[: len(rest) // 2]))
        return {piece: answers.get(piece, Answer("unknown", "it was not tried")) for piece in pieces}

    def _batches(self, pieces: Sequence[Piece], depth: Depth) -> Iterator[list[Piece]]:
        room, batch, taken = _MOST_CHECKED if depth == "checked" else self.room, list[Piece](), 0
        for piece in pieces:
            if taken + (size := len(piece.components())) > room and batch:
                yield batch
                batch, taken = [], 0
            batch.append(piece)
            taken += size
        yield from [batch] if batch else []

    def unit_of(self, assembly: Assembly, *, strict: bool = False, use_dla: bool = True) -> BuildUnit:
        options = self._options.model_copy(update={"gpu_fallback": self._has_fallback and not strict})
        plan = plan_build(
            assembly.model, self.target, use_dla=use_dla, int8=assembly.int8, options=options if use_dla else None
        )
        return BuildUnit("", assembly.model, replace(plan, fp16=True))

    def _build(self, pieces: Sequence[Piece], depth: Depth, purpose: str, *, strict: bool) -> dict[Piece, Answer]:
        """Returns the answers that this build makes certain. A piece that is alone always gets one."""
        has_gpu = self._has_fallback and not strict
        assembly = Assembly(pieces, self.fence, chained=self._chains and has_gpu and depth != "checked")
        unit, samples = self.unit_of(assembly, strict=strict), [assembly.sample()] if depth == "run" else []
        trial = self.bench.build(unit, f"{purpose} ({count(len(pieces), 'small model')})", samples)
        self.cap = trial.record.cap or self.cap
        told = _placed(trial, assembly.copies, depth) if trial.is_built else _blamed(trial, assembly.copies)
        owners = {name: copy.piece for copy in assembly.copies for name in copy.layers}
        if has_gpu and any(len({owners.get(name) for name in ends}) > 1 for ends, _ in trial.blame.subgraphs):
            self._chains = True
        if trial.outputs:
            found = deviations(unit, samples, trial.outputs)
            for copy in (each for each in assembly.copies if told.get(each.piece) is _ACCEPTED):
                if suspect := next((found[name] for name in copy.outputs if found[name].is_suspect), None):
                    told[copy.piece] = Answer("wrong", f"its result {suspect.describe()}")
        if len(pieces) == 1 and not told:
            errors = trial.audit.errors
            told[pieces[0]] = Answer("unknown", errors[0].text if errors else "the log does not tell")
        return told


def _unsupported(trial: Trial, copy: Copy, among: Sequence[str] | None = None) -> Answer | None:
    lines = ((name, trial.blame.layers.get(name)) for name in copy.nodes.values() if among is None or name in among)
    return next((Answer("unsupported", _as_in_the_host(line, copy)) for _, line in lines if line), None)


def _as_in_the_host(line: str, copy: Copy) -> str:
    for node, name in copy.nodes.items():
        line = line.replace(name, node.name or node.op_type)
    return line


def _own_failure(trial: Trial, copy: Copy) -> Answer | None:
    """Returns the failure of a subgraph whose first and last layers are both this piece's."""
    lines = (line for ends, line in trial.blame.subgraphs if ends and set(ends) <= set(copy.layers))
    return next((Answer("uncompilable", _as_in_the_host(line, copy)) for line in lines), None)


def _blamed(trial: Trial, copies: Sequence[Copy]) -> dict[Piece, Answer]:
    """A failed build tells only of the piece that ended it."""
    told = {each.piece: found for each in copies if (found := _unsupported(trial, each) or _own_failure(trial, each))}
    if len(copies) == 1 and not told and trial.blame:
        line = next(iter([*trial.blame.layers.values(), *(line for _, line in trial.blame.subgraphs)]))
        told[copies[0].piece] = Answer("uncompilable", _as_in_the_host(line, copies[0]))
    return told


def _placed(trial: Trial, copies: Sequence[Copy], depth: Depth) -> dict[Piece, Answer]:
    audit, told, dropped = trial.audit, dict[Piece, Answer](), list[Copy]()
    on_gpu, on_dla = [*audit.gpu_layers, *([] if audit.complete else trial.blame.layers)], set(audit.dla_layers)
    for copy in copies:
        if refusal := _unsupported(trial, copy, on_gpu):
            told[copy.piece] = refusal
        elif depth == "checked":
            told[copy.piece] = _own_failure(trial, copy) or _ACCEPTED
        elif not set(copy.nodes.values()).isdisjoint(on_gpu):
            dropped.append(copy)
        else:
            is_seen = audit.complete and not on_dla.isdisjoint(copy.layers)
            told[copy.piece] = _ACCEPTED if is_seen else Answer("unknown", "the log does not show its device")
    # TensorRT may have joined pieces in one subgraph, so that a single one has made them all fail.
    failures = [_own_failure(trial, each) for each in dropped]
    if all(failures) or (len(dropped) == 1 and trial.record.cap is None):
        silent = Answer("uncompilable", NO_REASON)
        told |= {each.piece: failure or silent for each, failure in zip(dropped, failures, strict=True)}
    return told
