"""What `check` finds: each node's predicted device in a model as it is, and the pass that would move it to the DLA."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from surgery.commands.check.problems import inline_and_find_problems
from surgery.data.preparing import prepare
from surgery.deploy.needs import BuildNeeds, read_build_needs
from surgery.dla.buildable import Problem, describe
from surgery.dla.caveats import caveat
from surgery.dla.grouping import group_nodes, is_attention, past_the_limit
from surgery.dla.int8 import QDQ_PLACEMENT
from surgery.dla.placement import (
    IN_FP32,
    MAYBE_IN_FP32,
    Place,
    Placement,
    full_precision_nodes,
    is_quantized,
    place_nodes,
    placement_of,
    predict,
)
from surgery.dla.support import Refusal
from surgery.dla.target import Target
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import load_target
from surgery.errors import SurgeryError
from surgery.graph.constants import HALVES, is_constant
from surgery.graph.nodes import VIEWS, connected, is_op, label, operand, subgraphs, walk
from surgery.graph.origins import origin_of
from surgery.graph.rewrite import Builder, rewrite, rule
from surgery.graph.shapes import dynamic_inputs
from surgery.passes.approximating.finding import find_sites
from surgery.passes.base import Context
from surgery.passes.catalog import (
    Approximate,
    ConvertDtype,
    FoldBatchnorm,
    LowerForDla,
    PlaceLayers,
    Simplify,
    StripQdq,
)
from surgery.passes.quantizing.stripping import fuse_qdq
from surgery.passes.simplifying import folding
from surgery.passes.simplifying.naming import name_nodes
from surgery.report import Observer, PassReport
from surgery.storage.load import load_source

_MOST_FOLDED = 2**28  # bytes
_PIN_SHAPES = "--shape"
_FP32 = (IN_FP32, MAYBE_IN_FP32)


@dataclass(frozen=True)
class Finding:
    place: Place
    caveat: Refusal | None = None  # against a node that is on the DLA
    help: str | None = None  # the pass, or the flag, that would cure it
    declined: str | None = None  # why no pass does
    folded: bool = False  # TensorRT computes it while it builds, and it has its reader's device
    past_the_limit: bool = False  # TensorRT is likely to give its loadable up
    addressed_as: str = ""  # its name once simplify has made that unique, and one that trtexec can address
    problem: Problem | None = None  # why TensorRT would misread or refuse it, on any device

    def summary(self) -> dict[str, Any]:
        place, why = self.place, self.caveat or self.place
        details = {
            "caveat" if self.caveat else "reason": why.reason,
            "evidence": why.evidence,
            "limit": why.limit,
            "pinned": place.pinned,
            "help": self.help,
            "declined": self.declined,
            "folded": self.folded,
            "past_the_limit": self.past_the_limit,
            "problem": self.problem and {key: getattr(self.problem, key) for key in ("kind", "cause", "cure")},
        }
        return {"name": place.name, "op": place.op, "device": place.device, "reason": ""} | {
            key: value for key, value in details.items() if value
        }


@dataclass(frozen=True)
class Findings:
    target: Target
    placement: Placement
    nodes: list[Finding]
    converted: Placement | None  # after the default passes, if no node then has to stay FP32
    notices: list[str] = field(default_factory=list)
    buildable: bool = True  # nothing is known that the target's TensorRT would misread or refuse

    def causes(self) -> list[list[Finding]]:
        """The nodes that fall back or have a caveat, grouped by cause and cure. The largest fallback is first."""
        groups = defaultdict(list)
        for each in self.nodes:
            if (why := each.caveat or each.place).reason and not each.folded:
                groups[each.place.device, why.limit or why.reason, each.help].append(each)
        return sorted(groups.values(), key=lambda group: (group[0].place.device != "gpu", -len(group)))

    def summary(self) -> dict[str, Any]:
        whole = self.placement.summary() | {"loadables": len(self.placement.loadables), "notices": self.notices}
        whole["buildable"] = self.buildable
        if (after := self.converted) is not None:
            whole["converted"] = {"segments": after.segments, "gpu_nodes": len(after.on("gpu"))}
            whole |= {"recommended_target": "gpu", "advice": after.advice} if after.advice else {}
        del whole["nodes"]
        return whole | {"nodes": [each.summary() for each in self.nodes]}


class _Notices(Observer):
    def __init__(self) -> None:
        self.sentences: list[str] = []

    def notice(self, sentence: str) -> None:
        self.sentences.append(sentence)


def check_model(
    path: str | os.PathLike[str], *, target: str | None = None, shapes: Mapping[str, Sequence[int]] | None = None,
    data: str | None = None, observer: Observer | None = None, default_target: str = DEFAULT_TARGET, cures: bool = True,
) -> Findings:  # fmt: skip
    """The manifest beside a converted model gives its target and its pins. The model is never run."""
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
    findings = examine(model, platform, needs, observer, cures=cures)
    return replace(findings, notices=[*notices.sentences, *findings.notices])


def examine(
    model: ir.Model, platform: Target, needs: BuildNeeds, observer: Observer, *, cures: bool = True,
    why_pinned: Mapping[str, str] | None = None,
) -> Findings:  # fmt: skip
    """Of a prepared model, which is left as TensorRT would see it. Finding the `cures` takes most of the time."""
    notices = _Notices()
    problems = inline_and_find_problems(model, platform, cures=cures)
    for sentence in describe(problems, platform):
        notices.notice(sentence)
    held = {
        node: next(filter(None, map(problems.get, _with_its_subgraphs(node))), None) for node in model.graph if problems
    }

    observer.working("Predicting")
    names = {node: label(node) for node in model.graph if not is_op(node, "Constant")}
    readers = {node: next((each for value in node.outputs for each in value.consumers()), None) for node in names}
    if platform.strongly_typed and platform.dla is not None and platform.dla.int8 and is_quantized(model):
        fuse_qdq(model)
        notices.notice(QDQ_PLACEMENT)
    rewrite(model, [_passed_a_weight_on, *folding.rules(model, _MOST_FOLDED)], PassReport(""))
    name_nodes(model)  # names may repeat, and the trial follows nodes by theirs
    reasons = dict.fromkeys(needs.gpu_nodes, "the manifest pins it there") | dict(why_pinned or {})
    pinned = {label(node): reasons[name] for node, name in names.items() if name in reasons}
    pinned = {name: why for name, why in pinned.items() if name not in needs.fp32_nodes}
    places = place_nodes(model, platform, pinned, needs.fp32_nodes)
    found = {node: Finding(place, _caveat(node, place, platform)) for node, place in places.items()}

    converted = None
    if platform.dla is not None:
        islands = group_nodes(model.graph, {node for node, place in places.items() if place.device == "dla"})
        for node in (node for island in past_the_limit(islands, platform.dla) for node in island.nodes):
            found[node] = replace(found[node], past_the_limit=True)
        observer.working("Trying the passes")
        try:
            converted = _try_the_passes(model, platform, found) if cures else None
        except SurgeryError as problem:
            notices.notice(f"The passes could not be tried, so none is suggested. {problem}")
    nodes = [
        _with_problem(each, held.get(node))
        for node, each in zip(names, _in_file_order(names, readers, found), strict=True)
    ]
    placement = placement_of(model.graph, platform, places)
    return Findings(platform, placement, nodes, converted, notices.sentences, buildable=not problems)


def _with_its_subgraphs(node: ir.Node) -> list[ir.Node]:
    return [node, *(held for inner in subgraphs(node) for held in walk(inner))]


def _with_problem(finding: Finding, problem: Problem | None) -> Finding:
    """A node that cannot be built is not just said to run on the GPU."""
    place = finding.place
    if problem is not None and problem.kind == "rejected" and place.device == "gpu":
        place = replace(place, reason=f"TensorRT cannot build it, because {problem.cause}", limit="")
    return replace(finding, place=place, problem=problem)


def _caveat(node: ir.Node, place: Place, target: Target) -> Refusal | None:
    return caveat(node, target.dla) if target.dla is not None and place.device == "dla" else None


@rule("Identity")
def _passed_a_weight_on(_: Builder, node: ir.Node) -> ir.Value | None:
    return operand(node) if is_constant(operand(node)) else None


def _in_file_order(
    names: Mapping[ir.Node, str], readers: Mapping[ir.Node, ir.Node | None], found: Mapping[ir.Node, Finding]
) -> Iterator[Finding]:
    every = dict(found)
    for node in reversed([node for node in names if node not in found]):
        reader = readers[node]
        device = every[reader].place.device if reader is not None and reader in every else "io"
        every[node] = Finding(Place("", node.op_type, device, "TensorRT folds it into a constant"), folded=True)
    for node, name in names.items():
        yield replace(every[node], place=replace(every[node].place, name=name), addressed_as=every[node].place.name)


def _try_the_passes(model: ir.Model, target: Target, found: dict[ir.Node, Finding]) -> Placement | None:
    """Run the exact passes on a copy, and note in `found` which of them cures each node."""
    ailing = {
        label(node): node
        for node, each in found.items()
        if each.caveat or each.place.reason in _FP32 or (each.place.device == "gpu" and not each.place.pinned)
    }

    def cured(names: Sequence[str], by: str) -> None:
        for name in names:
            node = ailing.pop(name)
            found[node] = replace(found[node], help=by)

    if dynamic_inputs(model):
        cured(list(ailing), _PIN_SHAPES)
        return None
    # In a model that already mixes types, each FP32 node is there on purpose.
    types = {value.dtype for node in model.graph for value in node.outputs}
    kept = set(map(label, full_precision_nodes(model, target))) if types & HALVES else set()
    retyped = [
        name
        for name, node in ailing.items()
        if found[node].place.reason in _FP32 or any(_is_another_float(value) for value in connected(node))
    ]
    cured([name for name in retyped if name not in kept], ConvertDtype.pass_name)
    ailing = {name: node for name, node in ailing.items() if name not in kept}

    trial, untyped = (
        model.clone(),
        target.model_copy(update={"strongly_typed": False}) if not types & HALVES else target,
    )
    pins = tuple(label(node) for node, each in found.items() if each.place.pinned and each.place.reason != IN_FP32)
    context = Context(target, PassReport(""), off_dla=(*pins, *kept))
    strips = [StripQdq()] if is_quantized(model) and not target.strongly_typed else []
    approximable: set[str] = set()
    for step in (*strips, Simplify(keep_fused=True), FoldBatchnorm(), LowerForDla()):
        context = replace(context, report=PassReport(step.pass_name))
        if step.unmet_precondition(trial, context) is None:
            if isinstance(step, LowerForDla):
                approximable = {label(node) for site in find_sites(trial.graph) for node in site.nodes}
            step.run(trial, context)
        still = set(_ailing(trial, untyped))
        cured([name for name in ailing if name not in still], step.pass_name)
    for name, node in ailing.items():
        found[node] = replace(found[node], declined=context.report.declines.get(name))
    if types & {ir.DataType.DOUBLE, ir.DataType.BFLOAT16}:
        return None
    context = replace(context, target=untyped)
    PlaceLayers(gpu=tuple(set(pins).intersection(map(label, trial.graph)))).run(trial, context)
    converted = predict(trial, untyped, context.gpu_nodes)
    if not (converted.advice and any(map(is_attention, trial.graph))):  # attention would still cut it up
        cured([name for name in ailing if name in approximable], Approximate.pass_name)
    return converted


def _is_another_float(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.DOUBLE, ir.DataType.BFLOAT16)


def _ailing(model: ir.Model, target: Target) -> Iterator[str]:
    """The names of the nodes that still fall back or have a caveat, or of those that they were rewritten from."""
    for node, place in place_nodes(model, target).items():
        origin = origin_of(node)
        leads_to_an_op = origin is not None and is_op(node, *VIEWS) and origin.op_type not in (*VIEWS, "Transpose")
        if (place.device == "gpu" and not leads_to_an_op) or _caveat(node, place, target):
            yield label(node) if origin is None else origin.name
