"""The fallbacks in a report, each with its reason and its cure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from surgery.commands.check.findings import Finding, Findings
from surgery.dla.placement import IN_FP32, Place
from surgery.errors import listing
from surgery.report import PassReport

_BY_HELP = {
    "--shape": "Pin the inputs' shapes with --shape.",
    "approximate": "The approximate pass (--approximate) has a close form for it.",
}
_INSIST = "To have it on the DLA whatever that costs, name it in the 'dla' of place-layers."
_COSTS = ("round trip", "would join nothing")  # in the declines that the cost model makes
_SMALLER = "Bring that size down, as with a smaller input, or cut the layer off with extract or --split."
_BY_HAND = "No pass moves it. Change this layer in the model, or cut it off with extract or --split."


@dataclass(frozen=True)
class Cause:
    anchor: str
    key: str  # as `key_of` gives it for each of its nodes
    ops: str
    names: list[str]
    reason: str
    evidence: str
    cure: str


def key_of(place: Place) -> str:
    return place.limit or place.reason


def causes_of(findings: Findings, prefix: str, reports: Sequence[PassReport]) -> list[Cause]:
    """The largest first. `reports` are those of the passes that the model has been through."""
    groups = [group for group in findings.causes() if group[0].place.device != "dla"] if findings.target.dla else []
    declines = {
        name: sentence for report in reports[::-1] for name, sentence in report.declines.items() if "FP32" in sentence
    }
    return [
        Cause(
            f"{prefix}-{index}",
            key_of(group[0].place),
            listing((f"{times} {op}" for op, times in Counter(each.place.op for each in group).most_common()), 4),
            [each.place.name for each in group],
            group[0].place.reason,
            group[0].place.evidence or "a choice",
            _cure(group[0], declines),
        )
        for index, group in enumerate(groups)
    ]


def _cure(finding: Finding, declines: dict[str, str]) -> str:
    place = finding.place
    if finding.help is not None:
        return _BY_HELP.get(finding.help, f"The {finding.help} pass moves it to the DLA.")
    if place.device == "unknown":
        return "Build it, and give the log to 'surgery audit'."
    if place.reason == IN_FP32:
        why = f"It {declines[place.name]}. " if place.name in declines else ""
        return f"{why}Bring its numbers into FP16's range, and take it out of any keep_fp32 or frozen pattern."
    if place.pinned:
        return "Take that pattern out of place-layers." if place.reason.startswith("the pattern") else _INSIST
    why = (finding.declined or "").partition(" because ")[2]
    if not why or place.reason in why:
        return _SMALLER if "over the limit" in place.reason else _BY_HAND
    return f"It was not rewritten, because {why}. {_INSIST if any(words in why for words in _COSTS) else _BY_HAND}"
