"""The `probe` command, which tries and times small models on a board, and writes a target file for it."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surgery.commands.builders import on_board
from surgery.commands.learn.describing import as_seen
from surgery.commands.learn.generalizing import Culprit, entries_for
from surgery.commands.learn.questions import Question, questions_for
from surgery.commands.learn.timings import Network, Timing, fitted, networks_for
from surgery.commands.measured import on_the_seen_module
from surgery.deploy.board.asking import Answer, Asker
from surgery.deploy.board.bench import Bench, Trial
from surgery.deploy.board.identity import Board
from surgery.deploy.board.layers import Specimen, specimen
from surgery.deploy.board.pieces import FENCES, Assembly
from surgery.deploy.board.sketches import Sketch
from surgery.deploy.options import EngineOptions
from surgery.deploy.plan import check_release
from surgery.dla.buildable import find_problems
from surgery.dla.cost import CostModel
from surgery.dla.entries import Entry, Fault, Rejection, Where
from surgery.dla.support import unsupported_reason
from surgery.dla.target import Target
from surgery.dla.targets.loading import is_file_name, load_target, name_of, nearest_target, on_module
from surgery.dla.targets.writing import target_text
from surgery.dla.traits import form_of
from surgery.errors import SurgeryError, count
from surgery.passes.prediction import predict
from surgery.report import Observer
from surgery.storage.paths import as_path
from surgery.storage.transaction import check_destination, write_files

_SECONDS_A_BUILD = 30  # an assumption: nobody has timed such builds on a board
_FAULTS: tuple[Fault, ...] = ("unsupported", "uncompilable", "wrong")


@dataclass
class Probed:
    board: Board
    target: Target
    answers: list[tuple[Question, Answer]] = field(default_factory=list)
    remarks: dict[str, str] = field(default_factory=dict)  # the evidence for each limit that differs from the base's
    timings: list[Timing] = field(default_factory=list)
    path: Path = Path()
    builds: int = 0


def probe(
    host: str, output: str | os.PathLike[str], *, full: bool, target: str | None, module: str | None,
    dla_clock: float | None, dla_core: int, max_builds: int, max_minutes: float, observer: Observer,
) -> Probed:  # fmt: skip
    """`target` is the one to start from. By default, that is the packaged one for the board's TensorRT and chip."""
    path, given = as_path(output), None if target is None else load_target(target)
    if not is_file_name(path.name) or path.suffix.lower() == ".json":
        raise SurgeryError(f"{path.name} is not the name of a target file. Give one that ends in .yaml.")
    check_destination(path)
    with on_board(host, observer, module=module, dla_clock=dla_clock) as builder:
        bench, board = Bench(builder.connection, path, max_builds, max_minutes, observer), builder.connection.board
        base = on_module(_base_for(board, given, host), module, dla_clock)
        prober = _Prober(bench, base, EngineOptions(dla_core=dla_core), full=full)
        prober.announce()
        first = prober.start()
        seen = board.module(first.record)
        found = Probed(as_seen(board, first), on_the_seen_module(base, seen, module, dla_clock or board.dla_mhz))
        prober.ask(found)
        prober.time(found)
    found.target = found.target.model_copy(update={"name": name_of(path), "summary": found.board.describe()[:200]})
    found.path, found.builds = path, bench.builds
    write_files({path: _text(found)})
    bench.cache.prune(keep_used=False)
    return found


def _base_for(board: Board, given: Target | None, host: str) -> Target:
    if given is None and board.tensorrt is None:
        raise SurgeryError(f"The trtexec of {host} does not say its version. Name the nearest target with --target.")
    base = given or nearest_target(board.tensorrt or "", board.model)
    if base.dla is None:
        raise SurgeryError(f"Target {base.name} has no DLA, so there is nothing to probe. Name another, or none.")
    if board.tensorrt is not None:
        base = base if given else base.for_release(board.tensorrt)
        check_release(base, board.tensorrt, host, board.model)
    return base


class _Prober:
    def __init__(self, bench: Bench, base: Target, options: EngineOptions, *, full: bool) -> None:
        assert base.dla is not None
        self._bench, self._base, self._dla, self._full = bench, base.with_dla(ops_known=True), base.dla, full
        self._asker, self._networks = Asker(bench, self._base, options), networks_for(base, full=full)
        self._first = self._specimens([Question("Conv", {"padding": 1}), *map(Question, FENCES)])
        self._further = self._specimens(questions_for(base.dla, full=full))
        self._answers: dict[Specimen, Answer] = {}

    def _specimens(self, questions: Sequence[Question]) -> dict[Specimen, Question]:
        """Leaves out the layers that the target's parser would not read."""
        made = ((specimen(each.op, each.traits, self._base, in_int8=each.in_int8), each) for each in questions)
        return {one: each for one, each in made if one and not find_problems(one.piece.host.model, self._base)}

    def announce(self) -> None:
        groups = [sum(each.strict is strict for each in self._further.values()) for strict in (False, True)]
        builds = 2 + sum(math.ceil(size / self._asker.room) for size in groups) + len(self._networks) + self._full
        if not self._dla.gpu_fallback:  # each layer that is refused ends its build
            builds += sum(not self._is_expected(each) for each in self._further)
        self._bench.observer.notice(
            f"This tries {len(self._first) + len(self._further)} layers and times {len(self._networks)} networks, in "
            f"{builds} builds and a few more for each surprise. If a build takes {_SECONDS_A_BUILD} s, that is about "
            f"{count(math.ceil(builds * _SECONDS_A_BUILD / 60), 'minute')}. Leave the board idle meanwhile."
        )

    def _is_expected(self, layer: Specimen) -> bool:
        assert self._base.dla is not None
        return unsupported_reason(layer.node, self._base.dla, layer.piece.host.model.opset_imports) is None

    def start(self) -> Trial:
        """Checks that the board has a DLA at all, so that a broken one is not described as rejecting everything."""
        convolution = next(iter(self._first))
        trial = self._bench.build(
            self._asker.unit_of(Assembly([convolution.piece], fence=None)), "whether the DLA works"
        )
        if not (trial.is_built and trial.audit.dla_layers):
            why = "".join(f" {each.text} {each.meaning}".rstrip() for each in trial.audit.errors[:2])
            raise SurgeryError(
                f"The log of {self._bench.connection.host} does not show even a plain Conv on the DLA.{why} Check that "
                "the board has a DLA, and that its TensorRT supports it."
            )
        self._ask(self._first, "the layers that the other questions rely on")
        usable = (each.node.op_type for each in self._first if self._answers[each].verdict == "accepted")
        self._asker.fence = next((op for op in usable if op in FENCES), FENCES[0])
        return trial

    def _ask(self, layers: Mapping[Specimen, Question], purpose: str) -> None:
        for strict in (False, True):
            chosen = [each for each, question in layers.items() if question.strict is strict]
            pieces, more = [each.piece for each in chosen], " without GPU fallback" * strict
            answers = self._asker.ask(pieces, "compiled" if strict else "run", purpose + more, strict=strict)
            self._answers |= {each: answers[each.piece] for each in chosen}

    def ask(self, found: Probed) -> None:
        self._ask(self._further, "which layers the DLA runs")
        asked = self._first | self._further
        found.answers = [(question, self._answers[each]) for each, question in asked.items()]
        limits = dict(self._limits(found))
        if self._full:
            extra = [
                each.piece for _ in range(2 * self._dla.max_loadables) if (each := specimen("Conv", {}, self._base))
            ]
            trial = self._bench.build(
                self._asker.unit_of(Assembly(extra, fence=None)), "how many loadables a core holds"
            )
            self._asker.cap = trial.record.cap or self._asker.cap
        if (cap := self._asker.cap) and cap != self._dla.max_loadables:
            limits["max_loadables"], found.remarks["dla.max_loadables"] = cap, f"the log says that a core holds {cap}"
        accepts = (
            Entry(
                op=question.op,
                where=Where.model_validate(form_of(each.traits)),
                evidence=f"{question} ran on the DLA, and was right.",
            )
            for each, question in asked.items()
            if self._answers[each].verdict == "accepted"
            and not (question.needs or question.in_int8 or self._is_expected(each))
        )
        entries = {
            "accepts": (*self._dla.accepts, *accepts),
            "rejects": (*self._dla.rejects, *self._rejections(asked, limits)),
        }
        found.target = found.target.with_dla(ops_known=True, **limits, **entries)

    def _limits(self, found: Probed) -> Iterator[tuple[str, int | bool]]:
        """A limit rises if the board takes every layer that needs more. A switch goes off if it refuses each one."""
        by_need = defaultdict(list)
        for question, answer in found.answers:
            if question.needs is not None:
                by_need[question.needs].append((question, answer))
        for (key, value), asked in by_need.items():
            verdicts, layers = {answer.verdict for _, answer in asked}, " and ".join(str(each) for each, _ in asked)
            if value > getattr(self._dla, key) and verdicts == {"accepted"}:
                found.remarks[f"dla.{key}"] = f"it took {layers}"
                yield key, value
            elif value is getattr(self._dla, key) is True and verdicts == {"unsupported"}:
                found.remarks[f"dla.{key}"] = f"it refused {layers}"
                yield key, False

    def _rejections(self, asked: Mapping[Specimen, Question], limits: Mapping[str, int]) -> Iterator[Rejection]:
        def is_a_surprise(layer: Specimen) -> bool:
            """Unless TensorRT refuses it, a layer that the documents rule out could still end up on the DLA."""
            needs, is_refused = asked[layer].needs, self._answers[layer].verdict == "unsupported"
            is_allowed = self._is_expected(layer) and not (
                needs and needs[1] > limits.get(needs[0], getattr(self._dla, needs[0]))
            )
            return is_allowed or not (is_refused or asked[layer].strict)

        for fault in _FAULTS:
            for strict in (False, True):
                alike = {each: self._answers[each] for each, question in asked.items() if question.strict is strict}
                culprits = [
                    Culprit(each.node.op_type, each.traits, f"{asked[each]}: {answer.evidence}", asked[each].in_int8)
                    for each, answer in alike.items()
                    if answer.verdict == fault and is_a_surprise(each)
                ]
                good = [
                    each for each, answer in alike.items() if answer.verdict == "accepted" and not asked[each].in_int8
                ]
                for in_int8 in (False, True):
                    own = [each for each in culprits if each.in_int8 is in_int8]
                    accepted = [] if in_int8 else [(each.node.op_type, each.traits) for each in good]
                    entries = entries_for(self._asker, fault, own, accepted, strict=strict)
                    yield from (each for each in entries if not each.where.name)

    def time(self, found: Probed) -> None:
        timed = (self._timing(network, found.target) for network in self._networks)
        found.timings = [each for each in timed if each is not None]
        found.target = fitted(found.target, found.timings)

    def _timing(self, network: Network, target: Target) -> Timing | None:
        """Returns None for a network that the board would not run where it is meant to."""
        network.draw(sketch := Sketch(target))
        assembly = Assembly([sketch.piece(in_int8=network.in_int8)], fence=None)
        partition = predict(assembly.model, target).partition
        if network.on_dla and any(place.falls_back for place in partition.places.values()):
            return None
        unit = self._asker.unit_of(assembly, use_dla=network.on_dla)
        trial = self._bench.build(unit, f"the time of {network.title}", measure=True)
        if not trial.measured_ms or (network.on_dla and (trial.audit.gpu_layers or trial.audit.loadables != 1)):
            return None
        costs = CostModel(target, "int8" if network.in_int8 else "fp16", reformats=not unit.plan.no_fallback)
        estimate = partition.estimate(costs) if network.on_dla else partition.estimate_on_the_gpu(costs)
        return Timing(network, estimate.layers, trial.measured_ms)


def _text(found: Probed) -> bytes:
    heading = (
        f"What 'surgery probe' has measured on this board: {found.board.describe()}.",
        "Give this file with --target to check, estimate or convert. That needs no board.",
    )
    ending = ["", "The networks that were timed, in ms: measured, and estimated with the rates above."]
    ending += (
        f"  {each.network.title}: {each.measured_ms:.3g}, {each.estimated_ms(found.target):.3g}"
        for each in found.timings
    )
    ending += ["", "The layers that were tried."]
    ending += (f"  {question}: {answer.verdict}" for question, answer in found.answers)
    remarks = found.remarks | {"rates": "fitted to the times below", "dla.ops_known": "as far as the layers below show"}
    return target_text(found.target, heading, remarks, ending)
