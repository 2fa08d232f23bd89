"""Runs a pipeline with `on`: converts, builds on the board, and converts again until the two agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from surgery.commands.builders import BoardBuilder, BuildFiles, check_units, on_board
from surgery.commands.learn.describing import board_record, learned_file, target_on
from surgery.commands.learn.lessons import Lesson
from surgery.commands.learn.samples import samples_for
from surgery.commands.run.destinations import LEARNED, Destinations
from surgery.commands.run.execution import RunOutputs, convert, manager_of
from surgery.deploy.board.asking import Asker
from surgery.deploy.board.bench import Bench, Trial
from surgery.deploy.board.checking import Deviation, deviations
from surgery.deploy.board.connection import RemoteResult
from surgery.deploy.planning import BuildUnit
from surgery.dla.entries import Rejection
from surgery.dla.target import Target
from surgery.dla.targets.loading import name_of
from surgery.errors import SurgeryError, VerificationError, count, listing
from surgery.graph.nodes import label
from surgery.pipeline.definition import Definition
from surgery.pipeline.result import Result
from surgery.report import Observer, PassReport


class _Held(Observer):
    """Holds back what a conversion reports, as only the last one is worth showing."""

    def __init__(self, shown: Observer) -> None:
        self._shown, self._events = shown, list[PassReport | str]()

    def working(self, task: str, done: int = 0, total: int | None = None) -> None:
        self._shown.working(task, done, total)

    def finished(self, report: PassReport) -> None:
        self._events.append(report)

    def notice(self, sentence: str) -> None:
        self._events.append(sentence)

    def release(self) -> None:
        for event in self._events:
            self._shown.notice(event) if isinstance(event, str) else self._shown.finished(event)
        self._events.clear()


@dataclass(frozen=True)
class _Checked:
    """A build that has nothing more to teach."""

    trial: Trial
    timed: Trial  # the same, unless that is a loadable
    deviations: Sequence[Deviation]
    lost: Sequence[str]  # the nodes that are off the DLA against the plan


@dataclass(frozen=True)
class _Prebuilt:
    board: BoardBuilder
    trials: Sequence[Trial]

    @property
    def name(self) -> str:
        return self.board.name

    def build(self, units: Sequence[BuildUnit], engines: Sequence[Path]) -> BuildFiles:
        files = {name: content for each in self.trials for name, content in each.returned.files.items()}
        return self.board.files_of(RemoteResult("0", "", files), units, engines)


def adapt(pipeline: Definition, observer: Observer) -> Result:
    settings, on = pipeline.settings, pipeline.settings.on
    assert on is not None
    places = Destinations(pipeline, manager_of(pipeline).data_files)
    with on_board(on.host, observer, module=settings.module, dla_clock=settings.dla_clock, measure=False) as board:
        start = target_on(board.connection.board, pipeline)
        board.check(start)
        bench, target = Bench(board.connection, places.output, on.max_builds, on.max_minutes, observer), start
        while True:
            held, attempt = _Held(observer), replace(pipeline, target=target)
            try:
                run = convert(attempt, manager_of(attempt), places, held)
            except SurgeryError:
                held.release()
                raise
            found = _Attempt(bench, board, run, attempt).judged()
            if not isinstance(found, Target):
                break
            target = found.model_copy(update={"name": name_of(places[LEARNED])})
    run.complete()
    run.build(_Prebuilt(board, [each.trial for each in found]))
    held.release()
    record = board_record(
        bench.connection.board, run.result, [each.timed for each in found], [each.trial for each in found],
        [deviation for each in found for deviation in each.deviations], [name for each in found for name in each.lost],
    )  # fmt: skip
    run.add_lessons(record, learned_file(pipeline, places[LEARNED], target, record), has_learned=target != start)
    result = run.save(script=True)
    held.release()
    bench.cache.prune(keep_used=True)
    observer.notice(
        f"That took {count(bench.builds, 'build')}" + f", and reused {bench.reused}" * bool(bench.reused) + "."
    )
    return result


@dataclass(frozen=True)
class _Attempt:
    """One conversion, and its builds."""

    bench: Bench
    board: BoardBuilder
    run: RunOutputs
    pipeline: Definition

    def judged(self) -> list[_Checked] | Target:
        """Returns the builds if they are final, and otherwise the target with what they have taught."""
        check_units(self.run.units)
        checked = []
        for unit in self.run.units:
            if isinstance(found := self._judged(unit), Target):
                return found
            checked.append(found)
        return checked

    def _judged(self, unit: BuildUnit) -> _Checked | Target:
        result, bench, plan = self.run.result, self.bench, unit.plan
        samples = samples_for(unit, result) if self.pipeline.settings.verify.enabled else []
        what = f"part {unit.tag[1:]}" if unit.tag else "the whole model"
        trial = timed = bench.build(unit, what, [] if plan.standalone else samples, measure=True)
        planned = [
            place.name for place in result.placement.nodes if place.device in ("dla", "unknown") and not place.folded
        ]
        asker = Asker(bench, plan.target, self.pipeline.settings.build_options) if plan.use_dla else None
        lesson = asker and Lesson(asker, trial, planned)
        if lesson:
            lesson.from_the_placement()
            if taught := self._taught(lesson):
                return taught
            if trial.blame.subgraphs:  # it did not fail again in parts, so it may not fail the next time
                bench.cache.forget(trial.key)
        self._need_an_engine(trial)
        if plan.standalone:
            timed = bench.build(
                _as_an_engine(unit), f"{what} as an engine, which trtexec can run", samples, measure=True
            )
            self._need_an_engine(timed)
        bench.observer.working("Comparing the engine with the simulation")
        found = list(deviations(timed.unit, samples, timed.outputs).values()) if samples else []
        worst = max(found, key=lambda each: (each.is_wrong, each.excess), default=None)
        if worst is not None and worst.is_suspect:
            if lesson:
                lesson.from_the_outputs(worst, samples[worst.sample])
                if taught := self._taught(lesson):
                    return taught
            _check_is_tolerable(worst, bench)
        return _Checked(trial, timed, found, list(map(label, lesson.lost)) if lesson else [])

    def _need_an_engine(self, trial: Trial) -> None:
        if not trial.is_built:
            raise self.board.failure(trial.returned, [trial.unit], self.run.claim_engines([trial.unit]))

    def _taught(self, lesson: Lesson) -> Target | None:
        """Returns the target with what is new in the lesson, or None if nothing is."""
        target, notice, cap = self.pipeline.target, self.bench.observer.notice, lesson.trial.record.cap
        assert target.dla is not None
        known = set(map(_without_evidence, target.dla.rejects))
        new = [each for each in lesson.entries if _without_evidence(each) not in known]
        for entry in new:
            notice(f"Learned: {entry.describe()}.")
        taught = target.with_dla(rejects=(*target.dla.rejects, *new))
        if cap and cap < target.dla.max_loadables:
            notice(f"Learned: a core of the board's DLA holds {count(cap, 'loadable')}.")
            taught = taught.with_dla(max_loadables=cap)
        return None if taught == target else taught


def _without_evidence(entry: Rejection) -> Rejection:
    return entry.model_copy(update={"evidence": ""})


def _as_an_engine(unit: BuildUnit) -> BuildUnit:
    """trtexec cannot run a loadable. The engine has the same layers, and plain tensors if the GPU can reformat them."""
    plan = replace(unit.plan, standalone=False)
    if plan.target.dla is not None and plan.target.dla.gpu_fallback:
        plan = replace(plan, no_fallback=False, inputs=(), outputs=(), retypes=False)
    return replace(unit, plan=plan)


def _check_is_tolerable(deviation: Deviation, bench: Bench) -> None:
    host = bench.connection.host
    if deviation.is_wrong:
        raise VerificationError(
            f"On {host}, the engine's output {listing([repr(deviation.output)])} {deviation.describe()}, and no layer "
            "was found that can be moved to correct it. Nothing was written. A layer on the GPU may need FP32: find it "
            "with 'surgery compare --layers', and name it with --keep-fp32."
        )
    if not deviation.is_certain:
        bench.observer.notice(
            f"The output '{deviation.output}' could not be confirmed, as it follows a choice, a plugin or a random op. "
            "No layer on the DLA differs from the simulation."
        )
