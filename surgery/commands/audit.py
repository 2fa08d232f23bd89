"""The `audit` command, which finds a real build's placement and time, and where our prediction was wrong."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from surgery.commands.milliseconds import NEEDS_SHAPES
from surgery.deploy.audit.agreement import Agreement, Audited, Miss
from surgery.deploy.audit.files import read_record
from surgery.deploy.audit.invocation import invocation_in, module_of
from surgery.deploy.audit.record import Record
from surgery.deploy.audit.verdict import judge
from surgery.dla.target import runs_on
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import target_for
from surgery.errors import SurgeryError, count, listing
from surgery.pipeline.settings import parse_shapes
from surgery.report import Observer
from surgery.storage.paths import as_path

if TYPE_CHECKING:
    from surgery.commands.check.findings import Finding, Findings

_PAST_THE_LIMIT = "it was predicted to exceed the limit on loadables"


def audit_log(
    log: str | os.PathLike[str], model: str | os.PathLike[str] | None = None, *, target: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None, data: str | None = None, observer: Observer | None = None,
    module: str | None = None, dla_clock: float | None = None,
) -> Audited:  # fmt: skip
    """Audits a build log. The prediction is for `target`, else the manifest's target, else the one in the log."""
    record = read_record(as_path(log))
    if model is None:
        return Audited(judge(record))
    from surgery.commands.check.examining import examine
    from surgery.commands.measured import as_told, beside_the_estimate, on_the_seen_module
    from surgery.commands.opening import open_model

    observer = observer or Observer()
    observer.working("Loading the model")
    logged = record.tensorrt and target_for(record.tensorrt, record.device or "")
    default, shapes = logged.name if logged else DEFAULT_TARGET, shapes or _shapes_of(record)
    opened = open_model(model, target, shapes, data, module=module, dla_clock=dla_clock, default_target=default)
    seen, told = module_of(record.device, record.memory_mib), invocation_in(record)
    platform = on_the_seen_module(opened.target, seen, module, dla_clock)
    build = opened.build if told is None else as_told(opened.model, opened.build, told)
    findings = examine(opened.model, platform, observer, fixes=False)
    found = audit_against(record, replace(findings, notices=[*opened.notices, *findings.notices]))
    found = beside_the_estimate(found, opened.model, platform, build, told, seen)
    if found.timed is None and record.timing is not None and record.timing.median_compute_ms is not None:
        return replace(found, audit=replace(found.audit, notices=[*found.audit.notices, NEEDS_SHAPES]))
    return found


def _shapes_of(record: Record) -> dict[str, tuple[int, ...]]:
    """Returns the shapes that trtexec was given with --shapes."""
    return parse_shapes(re.findall(r"--shapes=(\S+)", record.command or "")[:1])


def audit_against(record: Record, findings: Findings) -> Audited:
    nodes = {_layer_name(each): each for each in findings.nodes}
    mismatches = _check_same_model(record, nodes)
    ops = {name: each.place.op for name, each in nodes.items()}
    audit = judge(record, ops, (name for name, each in nodes.items() if each.place.folded))
    notices, target = [*audit.notices, *findings.notices, *mismatches], findings.target
    if record.tensorrt and not runs_on(target, record.tensorrt):
        notices.append(f"The prediction is for {target.name}, which does not have TensorRT {record.tensorrt}.")

    actual = dict.fromkeys(audit.dla_layers, "dla") | dict.fromkeys(audit.gpu_layers, "gpu")
    compared = {name: each for name, each in nodes.items() if name in actual and each.place.device != "io"}
    misses, constraints = [], {"gpu": list[str](), "dla": list[str]()}
    for name, each in compared.items():
        place = each.place
        predicted = "gpu" if each.past_the_limit else place.device
        if predicted != actual[name]:
            reason = audit.gpu_layers.get(name) or str(place.reason or "") or _PAST_THE_LIMIT
            misses.append(Miss(name, place.op, predicted, actual[name], reason))
            # `dla` cannot overrule a support check.
            if actual[name] == "gpu" or place.is_off_by_choice or each.past_the_limit:
                constraints[actual[name]].append(glob.escape(each.addressed_as))
    most = target.dla.max_loadables if target.dla else 0
    loadables = min(len(findings.placement.loadables), most)
    return Audited(
        replace(audit, notices=notices), Agreement(target.name, len(compared), loadables, misses, constraints)
    )


def _layer_name(finding: Finding) -> str:
    """Returns the node's name in TensorRT, which names an unnamed node after its first output."""
    place = finding.place
    unnamed = re.fullmatch(rf"{re.escape(place.op)}\((.*)\)", place.name, re.DOTALL)
    return f"node_of_{unnamed[1]}" if unnamed else place.name


def _check_same_model(record: Record, nodes: Iterable[str]) -> list[str]:
    """Raises if the log is for another model. A few unknown layers may be nested or helpers, so they get a notice."""
    bare, known = judge(record), set(nodes)
    named = [*bare.dla_layers, *bare.gpu_layers]
    unknown = [name for name in named if name not in known and name.rpartition("_")[0] not in known]
    sentence = (
        f"The log names {count(len(unknown), 'layer')} that the model lacks, such as {listing(unknown, 2)}. "
        "Give --model the exact file that was built."
    )
    if len(unknown) > min(len(named) / 2, max(len(named) / 10, 2)):
        raise SurgeryError(sentence)
    return [sentence] if unknown else []
