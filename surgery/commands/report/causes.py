"""The fallbacks in a report, each with its reason and its fix."""

from __future__ import annotations

from dataclasses import dataclass

from surgery.commands.check.findings import NO_EVIDENCE, Finding, Findings, count_ops
from surgery.commands.check.fixes import PIN_SHAPES
from surgery.dla.placement import Place
from surgery.reasons import Code

_BY_HELP = {
    PIN_SHAPES: "Pin the inputs' shapes with --shape.",
    "approximate": "The approximate pass (--approximate) can replace it with an approximation.",
}
_FORCE = "To put it on the DLA regardless of the cost, use --goal no-gpu, or the 'dla' option of place-layers."
_SMALLER = "Reduce that size, for example with a smaller input, or cut the layer off with extract or --split."
_BY_HAND = "No pass moves it. Change this layer in the model, or cut it off with extract or --split."


@dataclass(frozen=True)
class Cause:
    anchor: str
    key: str  # as `key_of` gives it for each of its nodes
    ops: str
    names: list[str]
    reason: str
    evidence: str
    fix: str


def key_of(place: Place) -> str:
    return "" if place.reason is None else place.reason.limit or place.reason.text


def causes_of(findings: Findings, prefix: str) -> list[Cause]:
    """Returns one cause for each group of nodes that is not on the DLA, the largest first."""
    groups = [group for group in findings.causes() if group[0].place.device != "dla"] if findings.target.dla else []
    return [
        Cause(
            f"{prefix}-{index}",
            key_of(group[0].place),
            count_ops(group, 4),
            [each.place.name for each in group],
            why.text,
            why.evidence or NO_EVIDENCE,
            suggested_fix(group[0]),
        )
        for index, group in enumerate(groups)
        if (why := group[0].why) is not None
    ]


def suggested_fix(finding: Finding) -> str:
    place = finding.place
    if finding.help is not None:
        return _BY_HELP.get(finding.help, f"The {finding.help} pass moves it to the DLA.")
    if place.device == "unknown":
        return "Build it, and give the log to 'surgery audit'."
    if place.is_due_to(Code.NEEDS_FP32):
        cause = f"It stays FP32 because {place.reason.cause}. " if place.reason and place.reason.cause else ""
        return f"{cause}Bring its values into FP16's range, and remove it from any keep_fp32 or frozen pattern."
    if place.is_off_by_choice:
        return "Remove that pattern from place-layers." if place.is_due_to(Code.USER_PATTERN) else _FORCE
    if (why := finding.why_not_rewritten) is None:
        return _SMALLER if place.is_due_to(Code.OVER_LIMIT) else _BY_HAND
    return f"It was not rewritten, because {why}. {_FORCE if why.code is Code.NOT_PROFITABLE else _BY_HAND}"
