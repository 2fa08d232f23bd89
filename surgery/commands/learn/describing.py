"""Chooses the target for a board, and writes down what that board has shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from surgery.commands.measured import on_the_seen_module
from surgery.deploy.audit.invocation import module_of
from surgery.deploy.board.bench import Trial
from surgery.deploy.board.checking import Deviation
from surgery.deploy.board.identity import Board
from surgery.deploy.manifest import BoardRecord
from surgery.dla.latency import rounded
from surgery.dla.target import Target
from surgery.dla.targets.loading import is_file_name, on_module, target_for
from surgery.dla.targets.writing import target_text
from surgery.passes.sequence import INT8_PASSES
from surgery.pipeline.definition import Definition
from surgery.pipeline.result import Result
from surgery.storage.paths import same_file


def target_on(board: Board, pipeline: Definition) -> Target:
    """Returns the pipeline's target. Where the user has chosen none, or no module or clock, the board's own count."""
    settings, target = pipeline.settings, pipeline.target
    if "target" not in settings.model_fields_set and (own := target_for(board.tensorrt or "0.0", board.model)):
        in_int8 = any(isinstance(step, INT8_PASSES) for step in pipeline.passes)
        if own.strongly_typed == target.strongly_typed or not in_int8:  # INT8 has other passes for such a target
            target = on_module(own, settings.module, settings.dla_clock)
    return on_the_seen_module(target, module_of(board.model), settings.module, settings.dla_clock or board.dla_mhz)


def as_seen(board: Board, trial: Trial) -> Board:
    """A container does not show the board's model, and then trtexec's name for the device has to do."""
    return replace(board, model=board.model or trial.record.device or "")


def board_record(
    board: Board,
    result: Result,
    timed: Sequence[Trial],
    built: Sequence[Trial],
    deviations: Sequence[Deviation],
    lost: Sequence[str],
) -> BoardRecord:
    board, times = as_seen(board, built[0]) if built else board, [each.measured_ms for each in timed]
    estimate = result.latency and result.latency.result
    is_timed, errors = bool(times) and None not in times, [each.error for each in deviations if each.is_certain]
    return BoardRecord(
        description=board.describe(),
        model=board.model or None,
        jetpack=board.jetpack,
        tensorrt=board.tensorrt,
        power_mode=board.power_mode or None,
        measured_ms=rounded(sum(each or 0 for each in times)) if is_timed else None,
        estimated_ms=rounded(estimate.latency_ms - estimate.cpu_ms) if estimate else None,
        timed_as_engines=any(each.unit.plan.standalone for each in built),
        placement_seen=all(each.audit.complete or not each.unit.plan.use_dla for each in built),
        lost_nodes=list(lost),
        error=rounded(max(errors)) if errors else None,
    )


def learned_file(pipeline: Definition, path: Path, target: Target, record: BoardRecord) -> bytes:
    """If the run has read its target from this very file and has nothing to add, the user's comments stay."""
    given = pipeline.settings.target
    if is_file_name(given) and same_file(Path(pipeline.path(given)), path) and target == pipeline.target:
        return path.read_bytes()
    heading = (
        f"What 'surgery convert --on' has learned from this board: {record.description}.",
        "For the next model, give this file with --target. That needs no board. With --on too, it goes on learning.",
    )
    return target_text(target, heading)
