"""Holds a result to what its TensorRT can build, and its predicted placement to the pipeline's `require` section."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from surgery.dla.buildable import describe, find_problems
from surgery.dla.placement import Place, Placement
from surgery.dla.target import Target
from surgery.errors import RequirementError, SurgeryError, count, listing
from surgery.pipeline.settings import Require
from surgery.report import Observer

_KEEP = "To get the model all the same, for another runtime, use --precision keep."


def check_lasting_problems(model: ir.Model, target: Target) -> None:
    """Refuse, before the long work, a node that cannot be built and that no built-in pass rewrites."""
    lasting = {node: problem for node, problem in find_problems(model, target).items() if problem.lasting}
    if lasting and target.parser.is_certain:
        raise SurgeryError("\n".join([*describe(lasting, target), f"Nothing was written. {_KEEP}"]))


def check_buildable(model: ir.Model, target: Target, observer: Observer, *, strict: bool, in_parts: bool) -> None:
    """Refuse a model that would give a wrong engine, and if `strict` one that is certain to give none.

    Every other problem gets a notice. A model that the parser rejects as a whole cannot give a wrong engine.
    """
    problems = find_problems(model, target)
    kinds, sentences = {problem.kind for problem in problems.values()}, describe(problems, target)
    if "misread" in kinds and (in_parts or "rejected" not in kinds):
        raise SurgeryError("\n".join([*sentences, "Nothing was written."]))
    if "rejected" in kinds and strict and target.parser.is_certain:
        raise SurgeryError("\n".join([*sentences, f"Nothing was written. {_KEEP}"]))
    for sentence in sentences:
        observer.notice(sentence)


def check_requirements(require: Require, placement: Placement, target: Target, observer: Observer) -> None:
    if require.max_segments is None and require.max_gpu_nodes is None:
        return
    if target.dla is None:
        observer.notice(
            f"'require' bounds the use of a DLA, and target {placement.target} has none, so it is not checked."
        )
        return
    off = [*placement.on("gpu"), *placement.on("unknown")]
    if require.max_segments is not None and placement.segments > require.max_segments:
        missed = f"max_segments is {require.max_segments}, and {count(placement.segments, 'DLA segment')} predicted"
    elif require.max_segments and not placement.segments:
        missed = f"max_segments is {require.max_segments}, and no node at all is predicted to run on the DLA"
    elif require.max_gpu_nodes is not None and len(off) > require.max_gpu_nodes:
        missed = f"max_gpu_nodes is {require.max_gpu_nodes}, and {count(len(off), 'node')} predicted off the DLA"
    else:
        return
    raise RequirementError(
        f"A requirement failed: {missed}.{f' Off the DLA: {_causes(off)}.' if off else ''} Nothing was written. "
        "Change those layers, or the bound in 'require'."
    )


def check_needs_no_gpu(placement: Placement, *, in_parts: bool) -> None:
    if not (placement.loadables or placement.on("unknown")):
        raise RequirementError(
            f"The build has no GPU fallback, and no node is predicted to run on the DLA: "
            f"{_causes(placement.on('gpu'))}. Nothing was written. Change that, or build for the GPU with --target gpu."
        )
    if not in_parts and (off := placement.on("gpu")):
        raise RequirementError(
            f"The build has no GPU fallback, and {count(len(off), 'node')} predicted off the DLA: {_causes(off)}. "
            "Nothing was written. Add --split, or 'split: true', to build the DLA's parts by themselves."
        )


def _causes(places: Iterable[Place]) -> str:
    return listing((f"{place.name} ({place.reason})" for place in places), 3)
