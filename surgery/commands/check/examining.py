"""Examines a model as it is. The model is never run."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.commands.check.findings import Finding, Findings
from surgery.commands.check.fixes import try_the_passes
from surgery.commands.check.problems import inline_and_find_problems
from surgery.data.preparing import prepare
from surgery.deploy.needs import BuildNeeds, read_build_needs
from surgery.dla.buildable import Problem, describe
from surgery.dla.int8 import QDQ_PLACEMENT
from surgery.dla.partition import Policy
from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import TargetLike, load_target
from surgery.errors import SurgeryError
from surgery.graph.constraints import KEEP_FP32, KEEP_ON_GPU
from surgery.graph.nodes import label, subgraphs, walk
from surgery.passes.prediction import fuses_qdq, predict
from surgery.passes.simplifying.naming import name_nodes
from surgery.reasons import Code, Reason
from surgery.report import Observer
from surgery.storage.load import load_source

_IN_MANIFEST = Reason(Code.IN_MANIFEST, "the manifest keeps it on the GPU")
_FP32_IN_MANIFEST = Reason(Code.IN_MANIFEST, "the manifest says so")


class _Notices(Observer):
    def __init__(self) -> None:
        self.sentences: list[str] = []

    def notice(self, sentence: str) -> None:
        self.sentences.append(sentence)


def check_model(
    path: str | os.PathLike[str],
    *,
    target: TargetLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    data: str | None = None,
    observer: Observer | None = None,
    default_target: str = DEFAULT_TARGET,
    fixes: bool = True,
) -> Findings:
    """Predicts each node's device. The manifest next to a converted model supplies its target and constraints."""
    observer, notices = observer or Observer(), _Notices()
    platform = None if target is None else load_target(target)
    observer.working("Loading the model")
    source, needs = load_source(path), BuildNeeds(load_target(default_target))
    try:
        needs = read_build_needs(source) or needs
    except SurgeryError as problem:
        notices.notice(f"The manifest is ignored. {problem}")
    model, platform = source.model, platform or needs.target
    prepare(model, shapes or {}, notices, data)
    constrain(model, needs.gpu_nodes, needs.fp32_nodes)
    findings = examine(model, platform, observer, fixes=fixes)
    return replace(findings, notices=[*notices.sentences, *findings.notices])


def constrain(model: ir.Model, gpu_nodes: Collection[str], fp32_nodes: Collection[str]) -> None:
    """Gives the nodes of a loaded model the constraints that a manifest or a build plan lists by name."""
    on_gpu, in_fp32 = set(gpu_nodes), set(fp32_nodes)
    for node in model.graph:
        if label(node) in in_fp32:
            KEEP_FP32.set(node, _FP32_IN_MANIFEST)
        elif label(node) in on_gpu:
            KEEP_ON_GPU.set(node, _IN_MANIFEST)


def examine(model: ir.Model, target: Target, observer: Observer, *, fixes: bool = True) -> Findings:
    """Returns the findings for a prepared model, whose functions it inlines and whose nodes it names in place.

    With `fixes`, it also finds the pass that helps each node, which takes most of the time.
    """
    problems = inline_and_find_problems(model, target, fixes=fixes)
    notices = [*describe(problems, target), *[QDQ_PLACEMENT] * fuses_qdq(model, target)]
    observer.working("Predicting the placement")
    names = {node: label(node) for node in model.graph}
    name_nodes(model)  # names may repeat, and `try_the_passes` tracks nodes by name
    prediction = predict(model, target, Policy(caveats=True))
    lost = {node for each in prediction.partition.past_the_limit() for node in prediction.own(each.nodes)}
    found = {
        node: Finding(replace(place, name=names[node]), past_the_limit=node in lost, addressed_as=place.name)
        for node, place in prediction.places.items()
    }
    converted = None
    if target.dla is not None and fixes:
        observer.working("Trying the passes")
        try:
            converted = try_the_passes(model, target, found)
        except SurgeryError as problem:
            notices.append(f"The passes could not be tried, so none is suggested. {problem}")
    nodes = [_with_problem(each, node, problems) for node, each in found.items()] if problems else [*found.values()]
    return Findings(target, prediction.placement(), nodes, converted, notices, buildable=not problems)


def _with_problem(finding: Finding, node: ir.Node, problems: Mapping[ir.Node, Problem]) -> Finding:
    """Attaches the problem, if any, of the node or of a node in its body. It replaces the reason of a GPU node."""
    place, nodes = finding.place, (node, *(held for body in subgraphs(node) for held in walk(body)))
    problem = next(filter(None, map(problems.get, nodes)), None)
    if problem is not None and problem.kind == "rejected" and place.device == "gpu":
        why = Reason(Code.UNBUILDABLE, f"TensorRT cannot build it, because {problem.cause}")
        place = replace(place, reason=replace(why, evidence=place.reason.evidence if place.reason else None))
    return replace(finding, place=place, problem=problem)
