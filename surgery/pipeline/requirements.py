"""The final passes that hold a result to what its TensorRT can build, and its placement to the `require` section."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from surgery.data.preparing import check_profile
from surgery.data.profile import Range
from surgery.dla.buildable import describe, find_problems
from surgery.dla.partition import Policy
from surgery.dla.placement import Place, Placement
from surgery.dla.target import Target
from surgery.errors import RequirementError, SurgeryError, count, listing
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.nodes import label
from surgery.passes.final import FinalPass, RunContext
from surgery.passes.prediction import predict
from surgery.pipeline.settings import Require
from surgery.report import Observer

KEEP_HINT = "To get the model all the same, for another runtime, use --precision keep."


@dataclass
class CheckBuildable(FinalPass):
    """Rejects a model that would give a wrong engine, and if `strict` one that is certain to give none.

    Every other problem gets a notice. A model that the parser rejects as a whole cannot give a wrong engine.
    """

    follows_verification = False
    strict: bool
    in_parts: bool

    def run(self, model: ir.Model, context: RunContext) -> None:
        problems = find_problems(model, context.target)
        if problems and context.objective.fallback == "cpu":  # TensorRT never reads the CPU's parts
            places = predict(model, context.target, Policy(objective=context.objective)).places
            problems = {n: each for n, each in problems.items() if n in places and places[n].device != "cpu"}
        kinds, sentences = {problem.kind for problem in problems.values()}, describe(problems, context.target)
        if "misread" in kinds and (self.in_parts or "rejected" not in kinds):
            raise SurgeryError("\n".join([*sentences, "Nothing was written."]))
        if "rejected" in kinds and self.strict and context.target.parser.is_certain:
            raise SurgeryError("\n".join([*sentences, f"Nothing was written. {KEEP_HINT}"]))
        for sentence in sentences:
            context.observer.notice(sentence)


@dataclass
class CheckProfile(FinalPass):
    """Checks again that the model can run the profile's shapes, as folding has shown more of its sizes."""

    follows_verification = False
    profile: dict[str, Range]

    def run(self, model: ir.Model, context: RunContext) -> None:
        check_profile(model, self.profile)


@dataclass
class CheckPlacement(FinalPass):
    """Predicts the placement and holds it to the user's bounds. The outputs then get their declared shapes back."""

    checks_validity = True
    require: Require
    gpu_fallback: bool
    in_parts: bool

    def run(self, model: ir.Model, context: RunContext) -> None:
        context.observer.working("Checking the result")
        context.record_placement(model)
        context.fp32_nodes = frozenset(label(node) for node in model.graph if KEEP_FP32.get(node))
        context.interface.declare_outputs(model)
        assert context.placement is not None
        _check_requirements(self.require, context.placement, context.target, context.observer)
        if not self.gpu_fallback:
            _check_needs_no_gpu(context.placement, in_parts=self.in_parts)


def _check_requirements(require: Require, placement: Placement, target: Target, observer: Observer) -> None:
    if require.max_segments is None and require.max_gpu_nodes is None:
        return
    if target.dla is None:
        observer.notice(
            f"'require' bounds the use of a DLA, and target {placement.target} has none, so it is not checked."
        )
        return
    off, subgraphs = [*placement.off_the_dla(), *placement.on("unknown")], count(placement.segments, "DLA subgraph")
    device = "CPU" if placement.on("cpu") else "GPU"
    if require.max_segments is not None and placement.segments > require.max_segments:
        missed = f"max_segments is {require.max_segments}, and the longest path has {subgraphs}"
    elif require.max_segments and not placement.segments:
        missed = f"max_segments is {require.max_segments}, and no node at all is on the DLA"
    elif require.max_gpu_nodes is not None and len(off) > require.max_gpu_nodes:
        missed = f"max_gpu_nodes is {require.max_gpu_nodes}, and the {device} has {count(len(off), 'node')}"
    else:
        return
    raise RequirementError(
        f"The predicted placement misses a requirement: {missed}.{f' Not on the DLA: {_causes(off)}.' if off else ''} "
        "Nothing was written. Change those layers, or the bound in 'require'."
    )


def _check_needs_no_gpu(placement: Placement, *, in_parts: bool) -> None:
    if not (placement.loadables or placement.on("unknown")):
        raise RequirementError(
            f"The build has no GPU fallback, and no node is predicted to run on the DLA: "
            f"{_causes(placement.off_the_dla())}. Nothing was written. Change that, or use the GPU with --target gpu."
        )
    if not in_parts and (off := placement.on("gpu")):
        raise RequirementError(
            f"The build has no GPU fallback, and the DLA is predicted not to run {count(len(off), 'node')}: "
            f"{_causes(off)}. "
            "Nothing was written. Add --split, or 'split: true', to build the DLA's parts by themselves."
        )


def _causes(places: Iterable[Place]) -> str:
    return listing((f"{place.name} ({place.reason})" for place in places), 3)
