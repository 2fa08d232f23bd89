"""Examines a model as it is. The model is never run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.commands.check.findings import Finding, Findings
from surgery.commands.check.fixes import try_the_passes
from surgery.commands.check.problems import inline_and_find_problems
from surgery.commands.opening import open_model
from surgery.dla.buildable import Problem, describe
from surgery.dla.comparison import Latency
from surgery.dla.int8 import QDQ_PLACEMENT
from surgery.dla.objective import Objective
from surgery.dla.partition import Policy
from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import TargetLike
from surgery.errors import SurgeryError
from surgery.graph.nodes import label, subgraphs, walk
from surgery.passes.estimating import BuildFlags, latency_of
from surgery.passes.prediction import fuses_qdq, predict
from surgery.passes.simplifying.naming import name_nodes
from surgery.reasons import Code, Reason
from surgery.report import Observer


def check_model(
    path: str | os.PathLike[str],
    *,
    target: TargetLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    data: str | None = None,
    observer: Observer | None = None,
    default_target: str = DEFAULT_TARGET,
    fixes: bool = True,
    module: str | None = None,
    dla_clock: float | None = None,
) -> Findings:
    """Predicts each node's device. The manifest next to a converted model supplies its target and constraints."""
    observer = observer or Observer()
    observer.working("Loading the model")
    found = open_model(path, target, shapes, data, module=module, dla_clock=dla_clock, default_target=default_target)
    findings = examine(found.model, found.target, observer, fixes=fixes, build=found.build, objective=found.objective)
    return replace(findings, notices=[*found.notices, *findings.notices], latency=found.completed(findings.latency))


def examine(
    model: ir.Model, target: Target, observer: Observer, *, fixes: bool = True, build: BuildFlags | None = None,
    latency: Latency | None = None, objective: Objective | None = None,
) -> Findings:  # fmt: skip
    """Returns the findings for a prepared model, whose functions it inlines and whose nodes it names in place.

    With `fixes`, it also finds the pass that helps each node, which takes most of the time. It estimates only
    with `build`. A caller that has the estimates gives them as `latency`, since the fixes depend on them.
    """
    objective = objective or Objective()
    problems = inline_and_find_problems(model, target, fixes=fixes)
    if objective.fallback == "cpu":  # the conversion has checked the DLA's parts, and TensorRT reads no others
        problems, fixes = {}, False
    notices = [*describe(problems, target), *[QDQ_PLACEMENT] * fuses_qdq(model, target)]
    observer.working("Predicting the placement")
    names = {node: label(node) for node in model.graph}
    name_nodes(model)  # names may repeat, and `try_the_passes` tracks nodes by name
    prediction = predict(model, target, Policy(caveats=True, objective=objective))
    lost = {node for each in prediction.partition.past_the_limit() for node in prediction.own(each.nodes)}
    found = {
        node: Finding(replace(place, name=names[node]), past_the_limit=node in lost, addressed_as=place.name)
        for node, place in prediction.places.items()
    }
    is_converted, converted = build is not None and build.converted, None
    latency = latency if build is None else latency_of(model, prediction.partition, build)
    if target.dla is not None and fixes:
        observer.working("Trying the passes")
        try:
            converted = try_the_passes(model, target, found, latency, predicts=build is not None)
        except SurgeryError as problem:
            notices.append(f"The passes could not be tried, so none is suggested. {problem}")
    nodes = [_with_problem(each, node, problems) for node, each in found.items()] if problems else [*found.values()]
    placement, after = prediction.placement(), converted and converted.placement
    if converted is not None and not is_converted:
        latency = converted.latency or latency
    return Findings(target, placement, nodes, after, notices, not problems, latency, is_converted)


def _with_problem(finding: Finding, node: ir.Node, problems: Mapping[ir.Node, Problem]) -> Finding:
    """Attaches the problem, if any, of the node or of a node in its body. It replaces the reason of a GPU node."""
    place, nodes = finding.place, (node, *(held for body in subgraphs(node) for held in walk(body)))
    problem = next(filter(None, map(problems.get, nodes)), None)
    if problem is not None and problem.kind == "rejected" and place.device == "gpu":
        why = Reason(Code.UNBUILDABLE, f"TensorRT cannot build it, because {problem.cause}")
        place = replace(place, reason=replace(why, evidence=place.reason.evidence if place.reason else None))
    return replace(finding, place=place, problem=problem)
