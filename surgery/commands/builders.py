"""The two places where an engine is made: this machine's TensorRT, and a board's trtexec."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from surgery.commands.audit import against
from surgery.commands.check.examining import constrain, examine
from surgery.deploy.audit.agreement import Audited
from surgery.deploy.audit.files import record_of
from surgery.deploy.audit.verdict import judge
from surgery.deploy.board import SCRIPT, Connection, Returned, connect
from surgery.deploy.cache import CACHE_SUFFIX, encode_cache
from surgery.deploy.engine import TensorRT, build_with_cache, check_can_build, find_tensorrt, is_typed
from surgery.deploy.plan import BuildPlan, check_read_rightly, check_release, check_static
from surgery.deploy.planning import FAILED, Piece, with_suffix
from surgery.deploy.script import LAYERS, LOG, TIMES, Job, script_for
from surgery.dla.target import Target, chip_of
from surgery.dla.targets.loading import target_for
from surgery.errors import SurgeryError, brief, shown
from surgery.graph.scratch import scratch_folder
from surgery.graph.snapshot import Snapshot
from surgery.report import Observer
from surgery.storage.save import Companion, Hashes, save_with_companions
from surgery.storage.transaction import write_files

_STEM, _TIMING_CACHE = "net", "net.timing.cache"  # on the board


@dataclass(frozen=True)
class Made:
    """Not yet written."""

    files: list[Companion]  # the engines first
    audits: list[Audited] = field(default_factory=list)


def ready_tensorrt(*, use_dla: bool, dla_core: int, observer: Observer) -> TensorRT:
    """The installed TensorRT, if it can make this kind of engine here."""
    observer.working("Starting TensorRT")
    tensorrt = find_tensorrt()
    check_can_build(tensorrt, use_dla=use_dla, dla_core=dla_core)
    return tensorrt


@dataclass(frozen=True)
class Here:
    tensorrt: TensorRT
    observer: Observer

    @property
    def name(self) -> str:
        return self.tensorrt.name

    def build(self, pieces: Sequence[Piece], engines: Sequence[Path]) -> Made:
        tensorrt, notice = self.tensorrt, self.observer.notice
        path = pieces[0].plan.timing_cache
        if path is not None and tensorrt.is_rtx:
            notice(f"{tensorrt.name} keeps no timings, so the timing cache is left as it is.")
        cache = None if tensorrt.is_rtx else _timing_cache(pieces[0].plan)
        files = []
        for piece, engine in zip(pieces, engines, strict=True):
            plan = piece.plan
            check_read_rightly(piece.model, None if tensorrt.is_rtx else target_for(tensorrt.trt.__version__))
            self.observer.working(f"Building the engine with {tensorrt.name}")
            built = build_with_cache(Snapshot.of(piece.model), plan, tensorrt, cache)
            files.append(Companion(engine, built.engine))
            if cache is not None and built.timing_cache is None:
                notice(f"The timing cache {path} is from another device or release. It is not used, and stays.")
            cache = built.timing_cache
            kind = "standalone DLA loadable" if plan.standalone else "DLA engine" if plan.use_dla else "GPU engine"
            notice(f"{tensorrt.name} built a {kind}{', for RTX cards: it does not run on a Jetson' * tensorrt.is_rtx}.")
            if plan.int8 is not None and is_typed(plan, tensorrt):
                notice("It reads no calibration cache, so it was given the same scales and INT8 layers as Q/DQ.")
        return Made([*files, *([Companion(Path(path), cache)] if path and cache else [])])


@dataclass(frozen=True)
class OnBoard:
    connection: Connection
    observer: Observer
    measure: bool = True

    @property
    def name(self) -> str:
        return f"TensorRT {self.connection.board.tensorrt or '(version unknown)'}"

    def check(self, target: Target) -> None:
        host, board = self.connection.host, self.connection.board
        if board.tensorrt is not None:
            check_release(target, board.tensorrt, host, board.model)
        if target.chip and chip_of(board.model) not in ("", target.chip):
            self.observer.notice(f"The model is for {target.summary}, so its prediction may not hold on {host}.")

    def build(self, pieces: Sequence[Piece], engines: Sequence[Path]) -> Made:
        for piece in pieces:
            check_static(piece.plan)
            check_read_rightly(piece.model, piece.plan.target)
        with scratch_folder() as folder:
            self.observer.working("Packing the model")
            returned = self.connection.build(_pack(pieces, folder), measure=self.measure)
        if returned.status != "0":
            raise self._failure(returned, pieces, engines)
        for line in returned.said.splitlines():
            self.observer.notice(line)
        files, logs, audits = [], [], []
        for piece, engine in zip(pieces, engines, strict=True):
            own = {suffix: returned.files.get(_STEM + piece.tag + suffix) for suffix in (LOG, LAYERS, TIMES)}
            files.append(Companion(engine, returned.files[_STEM + piece.tag + piece.plan.suffix]))
            logs += [Companion(with_suffix(engine, suffix), content) for suffix, content in own.items() if content]
            audits += self._audit(piece, own[LOG], own[LAYERS])
            if self.measure and piece.plan.standalone:
                self.observer.notice("trtexec cannot run a standalone loadable, so it was not timed.")
        if (path := pieces[0].plan.timing_cache) and (cache := returned.files.get(_TIMING_CACHE)):
            logs.append(Companion(Path(path), cache))
        return Made([*files, *logs], audits)

    def _audit(self, piece: Piece, *accounts: bytes | None) -> list[Audited]:
        """By the log, or by the exported layers if only those show the placement. No verdict costs the engine."""
        plan, found = piece.plan, []
        for content in filter(None, accounts):
            try:
                record = record_of(content, "The board's log")
                if not plan.use_dla:
                    return [Audited(judge(record))]
                constrain(model := piece.model.clone(), plan.gpu_nodes, plan.fp32_nodes)
                found.append(against(record, examine(model, plan.target, self.observer, fixes=False)))
            except SurgeryError as problem:
                self.observer.notice(f"The build could not be audited. {problem}")
            if found and found[-1].audit.complete:
                return found[-1:]
        return found[:1]

    def _failure(self, returned: Returned, pieces: Sequence[Piece], engines: Sequence[Path]) -> SurgeryError:
        logs = [
            (returned.files.get(_STEM + piece.tag + LOG), engine) for piece, engine in zip(pieces, engines, strict=True)
        ]
        lines = [f"The build failed on {self.connection.host}, and any earlier engine is untouched."]
        log, engine = next(((log, engine) for log, engine in reversed(logs) if log), (None, engines[0]))
        if log is None:
            return SurgeryError("\n".join([*lines, *returned.said.splitlines()[-3:]]))
        causes: list[str] = []
        with contextlib.suppress(SurgeryError):
            audit = judge(record_of(log, "The log"))
            explained = [line for each in audit.errors[:4] for line in (each.text, each.meaning) if line]
            causes = explained or audit.notices[:1]
        kept = with_suffix(engine, FAILED)
        write_files({kept: log})
        ending = log.decode(errors="replace").splitlines()[-3:]
        return SurgeryError("\n".join([*lines, *(causes or ending), f"The whole log is {shown(kept)}."]))


def _pack(pieces: Sequence[Piece], folder: Path) -> list[Path]:
    """The files that the board needs, under names of our own."""
    plans = [replace(each.plan, timing_cache=each.plan.timing_cache and _TIMING_CACHE) for each in pieces]
    first, *others = paths = [folder / f"{_STEM}{piece.tag}.onnx" for piece in pieces]

    def companions(*hashes: Hashes) -> list[Companion]:
        jobs = [Job(path.stem, plan, own) for path, plan, own in zip(paths, plans, hashes, strict=True)]
        made = [Companion(folder / SCRIPT, script_for(jobs, _STEM + CACHE_SUFFIX).encode(errors="surrogateescape"))]
        if (int8 := next((plan.int8 for plan in plans if plan.int8), None)) is not None:
            made.append(Companion(folder / (_STEM + CACHE_SUFFIX), encode_cache(int8.scales, plans[0].target)))
        return [
            *made,
            *([Companion(folder / _TIMING_CACHE, cache)] if (cache := _timing_cache(pieces[0].plan)) else []),
        ]

    rest = {path: piece.model for path, piece in zip(others, pieces[1:], strict=True)}
    return save_with_companions(pieces[0].model, first, None, None, companions, rest)


def _timing_cache(plan: BuildPlan) -> bytes | None:
    """Empty if the plan names one that is not there yet."""
    if plan.timing_cache is None:
        return None
    try:
        content = Path(plan.timing_cache).read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as problem:
        raise SurgeryError(
            f"Cannot read the timing cache {plan.timing_cache}: {brief(problem)}. Name another."
        ) from None
    if content and b"\0" not in content:  # TensorRT would start a new cache, which would replace this file
        raise SurgeryError(f"{plan.timing_cache} is text, and not a timing cache. Name another file.")
    return content


@contextlib.contextmanager
def on_board(host: str, observer: Observer, *, measure: bool = True) -> Iterator[OnBoard]:
    with connect(host, observer) as connection:
        observer.notice(f"{host}: {connection.board.describe()}.")
        yield OnBoard(connection, observer, measure)
