"""The two ways to build an engine: with this machine's TensorRT, and with a board's trtexec."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from surgery.commands.audit import audit_against
from surgery.commands.check.examining import examine
from surgery.commands.measured import beside_the_estimate, on_the_seen_module
from surgery.commands.opening import build_flags, constrain
from surgery.deploy.audit.agreement import Audited
from surgery.deploy.audit.files import record_of
from surgery.deploy.audit.invocation import Invocation
from surgery.deploy.audit.record import Record
from surgery.deploy.audit.verdict import judge
from surgery.deploy.board.connection import Connection, RemoteResult, connect
from surgery.deploy.board.jobs import STEM, TIMING_CACHE, pack, timing_cache
from surgery.deploy.engine import TensorRT, build_with_cache, check_can_build, find_tensorrt, is_typed
from surgery.deploy.needs import BuildNeeds
from surgery.deploy.plan import BuildPlan, check_not_misread, check_release, check_static
from surgery.deploy.planning import FAILED, BuildUnit, with_suffix
from surgery.deploy.script import LAYERS, LOG, TIMES
from surgery.deploy.trtexec import trtexec_flags
from surgery.dla.target import Target, chip_of
from surgery.dla.targets.loading import target_for
from surgery.errors import SurgeryError, shown
from surgery.graph.scratch import scratch_folder
from surgery.graph.snapshot import Snapshot
from surgery.passes.estimating import BuildFlags
from surgery.report import Observer
from surgery.storage.save import Companion
from surgery.storage.transaction import write_files


@dataclass(frozen=True)
class BuildFiles:
    """The files that a build produced, which are not yet written to disk."""

    files: list[Companion]  # the engines first
    audits: list[Audited] = field(default_factory=list)


class EngineBuilder(Protocol):
    @property
    def name(self) -> str: ...

    def build(self, units: Sequence[BuildUnit], engines: Sequence[Path]) -> BuildFiles: ...


def ready_tensorrt(*, use_dla: bool, dla_core: int, observer: Observer) -> TensorRT:
    """Returns the installed TensorRT, after checking that it can build this kind of engine here."""
    observer.working("Starting TensorRT")
    tensorrt = find_tensorrt()
    check_can_build(tensorrt, use_dla=use_dla, dla_core=dla_core)
    return tensorrt


@dataclass(frozen=True)
class LocalBuilder:
    tensorrt: TensorRT
    observer: Observer

    @property
    def name(self) -> str:
        return self.tensorrt.name

    def build(self, units: Sequence[BuildUnit], engines: Sequence[Path]) -> BuildFiles:
        tensorrt, notice = self.tensorrt, self.observer.notice
        path = units[0].plan.timing_cache
        if path is not None and tensorrt.is_rtx:
            notice(f"{tensorrt.name} does not use a timing cache, so that file is left unchanged.")
        cache = None if tensorrt.is_rtx else timing_cache(units[0].plan)
        files = []
        for unit, engine in zip(units, engines, strict=True):
            plan = unit.plan
            check_not_misread(unit.model, None if tensorrt.is_rtx else target_for(tensorrt.trt.__version__))
            self.observer.working(f"Building the engine with {tensorrt.name}")
            built = build_with_cache(Snapshot.of(unit.model), plan, tensorrt, cache)
            files.append(Companion(engine, built.engine))
            if cache is not None and built.timing_cache is None:
                notice(
                    f"The timing cache {path} is from another device or release, so it is ignored and left unchanged."
                )
            cache = built.timing_cache
            kind = "standalone DLA loadable" if plan.standalone else "DLA engine" if plan.use_dla else "GPU engine"
            notice(f"{tensorrt.name} built a {kind}{', for RTX cards: it does not run on a Jetson' * tensorrt.is_rtx}.")
            if plan.int8 is not None and is_typed(plan, tensorrt):
                notice("This build cannot read a calibration cache, so the same INT8 scales were passed as Q/DQ nodes.")
        return BuildFiles([*files, *([Companion(Path(path), cache)] if path and cache else [])])


@dataclass(frozen=True)
class BoardBuilder:
    connection: Connection
    observer: Observer
    measure: bool = True
    module: str | None = None  # this and the clock are the user's own choices for the estimate
    dla_clock: float | None = None

    @property
    def name(self) -> str:
        return f"TensorRT {self.connection.board.tensorrt or '(version unknown)'}"

    def check(self, target: Target) -> None:
        host, board = self.connection.host, self.connection.board
        if board.tensorrt is not None:
            check_release(target, board.tensorrt, host, board.model)
        if target.chip and chip_of(board.model) not in ("", target.chip):
            self.observer.notice(f"The model is for {target.summary}, so its prediction may not hold on {host}.")

    def build(self, units: Sequence[BuildUnit], engines: Sequence[Path]) -> BuildFiles:
        check_units(units)
        with scratch_folder() as folder:
            self.observer.working("Packing the model")
            returned = self.connection.build(pack(units, folder), measure=self.measure)
        return self.files_of(returned, units, engines)

    def files_of(self, returned: RemoteResult, units: Sequence[BuildUnit], engines: Sequence[Path]) -> BuildFiles:
        """Returns the files of a build under their names here, with its audits."""
        if returned.status != "0":
            raise self.failure(returned, units, engines)
        for line in returned.stderr.splitlines():
            self.observer.notice(line)
        files, logs, audits = [], [], []
        for unit, engine in zip(units, engines, strict=True):
            own = {suffix: returned.files.get(STEM + unit.tag + suffix) for suffix in (LOG, LAYERS, TIMES)}
            files.append(Companion(engine, returned.files[STEM + unit.tag + unit.plan.suffix]))
            logs += [Companion(with_suffix(engine, suffix), content) for suffix, content in own.items() if content]
            audits += self._audit(unit, own[LOG], own[LAYERS])
            if self.measure and unit.plan.standalone:
                self.observer.notice("trtexec cannot run a standalone loadable, so it was not timed.")
        if (path := units[0].plan.timing_cache) and (cache := returned.files.get(TIMING_CACHE)):
            logs.append(Companion(Path(path), cache))
        return BuildFiles([*files, *logs], audits)

    def _audit(self, unit: BuildUnit, *contents: bytes | None) -> list[Audited]:
        """Audits the log, or the layer JSON if only that shows the placement. A failed audit is only a notice."""
        plan, records, found = unit.plan, list[Record](), list[Audited]()
        for content in filter(None, contents):
            try:
                records.append(record := record_of(content, "The board's log"))
                constrain(model := unit.model.clone(), plan.gpu_nodes, plan.fp32_nodes)
                if plan.use_dla:
                    audited = audit_against(record, examine(model, plan.target, self.observer, fixes=False))
                else:
                    audited = Audited(judge(record))
                found.append(self._with_the_time(audited, records[0], model, plan))
            except SurgeryError as problem:
                self.observer.notice(f"The build could not be audited. {problem}")
            if found and (found[-1].audit.complete or not plan.use_dla):
                return found[-1:]
        return found[:1]

    def _with_the_time(self, found: Audited, log: Record, model: ir.Model, plan: BuildPlan) -> Audited:
        """Only the log has the time, even if the layer JSON has given the placement."""
        found = replace(found, audit=replace(found.audit, timing=log.timing))
        seen = self.connection.board.module(log)
        target = on_the_seen_module(plan.target, seen, self.module, self.dla_clock or self.connection.board.dla_mhz)
        told = Invocation.of(trtexec_flags(plan))
        return beside_the_estimate(found, model, target, _flags_of(model, plan), told, seen)

    def failure(self, returned: RemoteResult, units: Sequence[BuildUnit], engines: Sequence[Path]) -> SurgeryError:
        logs = [returned.files.get(STEM + unit.tag + LOG) for unit in units]
        lines = [f"The build failed on {self.connection.host}, and any earlier engine is untouched."]
        written = [(log, engine) for log, engine in zip(logs, engines, strict=True) if log]
        if not written:
            return SurgeryError("\n".join([*lines, *returned.stderr.splitlines()[-3:]]))
        log, engine = written[-1]
        causes: list[str] = []
        with contextlib.suppress(SurgeryError):
            audit = judge(record_of(log, "The log"))
            explained = [line for each in audit.errors[:4] for line in (each.text, each.meaning) if line]
            causes = explained or audit.notices[:1]
        kept = with_suffix(engine, FAILED)
        write_files({kept: log})
        ending = log.decode(errors="replace").splitlines()[-3:]
        return SurgeryError("\n".join([*lines, *(causes or ending), f"The full log is {shown(kept)}."]))


def check_units(units: Sequence[BuildUnit]) -> None:
    for unit in units:
        check_static(unit.plan)
        check_not_misread(unit.model, unit.plan.target)


def _flags_of(model: ir.Model, plan: BuildPlan) -> BuildFlags:
    needs = BuildNeeds(plan.target, int8_nodes=plan.int8.int8_nodes if plan.int8 else (), outside_qdq=plan.outside_qdq)
    is_converted = plan.int8 is not None or bool(plan.outside_qdq)  # otherwise, that makes no difference to the time
    return replace(build_flags(model, needs), gpu_fallback=not plan.no_fallback, converted=is_converted)


@contextlib.contextmanager
def on_board(
    host: str, observer: Observer, *, module: str | None, dla_clock: float | None, measure: bool = True
) -> Iterator[BoardBuilder]:
    with connect(host, observer) as connection:
        observer.notice(f"{host}: {connection.board.describe()}.")
        yield BoardBuilder(connection, observer, measure, module, dla_clock)
