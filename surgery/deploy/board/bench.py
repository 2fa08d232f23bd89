"""Runs one build after another on a board, within the user's limits. A fault of the board never passes as a result."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from surgery.deploy.audit.blame import Blame, blame_of, has_crashed, trouble_of
from surgery.deploy.audit.files import record_of
from surgery.deploy.audit.record import Record
from surgery.deploy.audit.verdict import Audit, judge
from surgery.deploy.board.cache import BuildCache
from surgery.deploy.board.connection import OUTPUTS, RUN_LOG, Connection, RemoteResult, TimeIsUpError
from surgery.deploy.board.jobs import STEM, TIMING_CACHE, Tensors, outputs_in, pack
from surgery.deploy.planning import BuildUnit
from surgery.deploy.script import LAYERS, LOG
from surgery.errors import RequirementError, SurgeryError, brief, count
from surgery.graph.nodes import label
from surgery.graph.scratch import scratch_folder
from surgery.report import Observer

HUNG_SECONDS = 30 * 60.0  # in which a build writes nothing to its verbose log
_LEAST_FREE_KIB = 16 * 1024
_GOES_ON = "The finished builds are kept, so the same command goes on where this one stopped."


@dataclass(frozen=True)
class Trial:
    """What a board did with one model."""

    unit: BuildUnit
    returned: RemoteResult
    record: Record  # of its log
    outputs: list[Tensors]  # for each sample
    key: str  # in the cache

    @property
    def is_built(self) -> bool:
        return self.returned.status == "0"

    @property
    def measured_ms(self) -> float | None:
        return None if self.record.timing is None else self.record.timing.median_compute_ms

    @functools.cached_property
    def blame(self) -> Blame:
        return blame_of(self.record, self.unit.model.graph)

    @functools.cached_property
    def audit(self) -> Audit:
        """That of the log, or of the layer JSON if only that shows the placement."""
        ops = {label(node): node.op_type for node in self.unit.model.graph}
        found, layers = judge(self.record, ops), self.returned.files.get(STEM + self.unit.tag + LAYERS)
        return found if found.complete or not layers else judge(record_of(layers, "The board's layer JSON"), ops)


class Bench:
    def __init__(
        self, connection: Connection, output: Path, max_builds: int, max_minutes: float, observer: Observer
    ) -> None:
        self.connection, self.observer = connection, observer
        self.cache = BuildCache(output, f"{connection.host} {connection.board}")
        self.builds = self.reused = 0
        self._max_builds, self._max_minutes = max_builds, max_minutes
        self._deadline = time.monotonic() + 60 * max_minutes

    def build(self, unit: BuildUnit, purpose: str, samples: Sequence[Tensors] = (), *, measure: bool = False) -> Trial:
        """Builds a model, and runs the samples through it. A build that TensorRT refuses is a result like any other."""
        with scratch_folder() as folder:
            self.observer.working("Packing the model")
            files = pack([unit], folder, samples)
            key = self.cache.key((path for path in files if path.name != TIMING_CACHE), measure=measure)
            if (kept := self.cache.get(key)) is not None:
                self.reused += 1
                self.observer.notice(f"Reusing an earlier build: {purpose}.")
                status = "0" if STEM + unit.tag + unit.plan.suffix in kept else "2"
                return self._trial(unit, RemoteResult(status, "", kept), len(samples), key)
            returned = self._on_the_board(files, purpose, measure=measure)
        trial = self._trial(unit, returned, len(samples), key)
        if trial.is_built or trial.blame:
            self.cache.put(key, returned.files)
        return trial

    def _on_the_board(self, files: Sequence[Path], purpose: str, *, measure: bool) -> RemoteResult:
        if self.builds >= self._max_builds:
            limit = count(self._max_builds, "build")
            raise RequirementError(f"The work needs more than the limit of {limit}. {_GOES_ON} Or raise --max-builds.")
        late = f"The work needs more than the limit of {self._max_minutes:g} minutes"
        if time.monotonic() >= self._deadline:
            raise RequirementError(f"{late}. {_GOES_ON} Or raise --max-minutes.")
        self.builds += 1
        self.observer.notice(f"Build {self.builds} of at most {self._max_builds}: {purpose}.")
        try:
            return self.connection.build(files, measure=measure, deadline=self._deadline, patience=HUNG_SECONDS)
        except TimeIsUpError as problem:
            if time.monotonic() >= self._deadline:
                stopped = f"{late}, so the build was stopped. {problem} If it has not hung, raise --max-minutes."
                raise RequirementError(f"{stopped} {_GOES_ON}") from None
            raise self._trouble(
                f"The build hung, and was stopped. {problem} Restart the board if that happens again."
            ) from None

    def _trial(self, unit: BuildUnit, returned: RemoteResult, samples: int, key: str) -> Trial:
        log, is_built = returned.files.get(STEM + unit.tag + LOG, b""), returned.status == "0"
        record = record_of(log, "The board's log") if b"TensorRT" in log or b"TRT]" in log else Record()
        said = f"{returned.stderr}\n{returned.files.get(RUN_LOG, b'').decode(errors='replace')}"
        ran = [returned.files.get(f"{number}{OUTPUTS}") for number in range(samples * is_built)]
        went_wrong = not is_built or record.passed is not True or bool(record.uncompiled) or not all(ran)
        is_full = returned.free_kib is not None and returned.free_kib < _LEAST_FREE_KIB
        if trouble := trouble_of(record, said, went_wrong=went_wrong, is_full=is_full):
            raise self._trouble(trouble)
        if not log and returned.status:
            raise self._trouble(" ".join(said.strip().splitlines()[-3:]) or "trtexec wrote no log. Run it by itself.")
        if not is_built and record.passed is None and not has_crashed(record, said):
            raise self._trouble("The build was killed, perhaps for lack of memory. Close other programs, or add swap.")
        if not all(ran):
            errors = [line for line in said.splitlines() if "[E]" in line] or said.strip().splitlines()
            raise self._trouble(f"The engine was built, and trtexec could not run it: {' '.join(errors[-2:])}")
        try:
            return Trial(unit, returned, record, [outputs_in(each or b"", unit) for each in ran], key)
        except (ValueError, KeyError, TypeError) as problem:
            raise self._trouble(
                f"The outputs that trtexec wrote cannot be read ({brief(problem)}). Check its disk."
            ) from None

    def _trouble(self, sentence: str) -> SurgeryError:
        return SurgeryError(
            f"On {self.connection.host}: {sentence}\nThat says nothing about the DLA, so nothing was learned from it, "
            f"and any earlier output is untouched. {_GOES_ON}"
        )
