"""Prints what `check` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from surgery.cli.printing import say
from surgery.cli.tables import wrapped
from surgery.commands.check.findings import NO_EVIDENCE, Finding, Findings, count_ops
from surgery.commands.milliseconds import latency_lines
from surgery.commands.summary import describe_placement
from surgery.errors import count, listing

_MAX_CAUSES = 12
_TITLES = {
    "gpu": "Not on the DLA",
    "cpu": "On the CPU",
    "unknown": "Device unknown",
    "dla": "On the DLA, with a caveat",
}
_HEADER = ("Nodes", "Cause", "Evidence", "Would help")


def show_findings(findings: Findings, *, verbose: bool) -> None:
    for sentence in findings.notices:
        say(f"Notice: {sentence}")
    dla, placement = findings.target.dla, findings.placement
    latency = findings.latency
    name = "After convert" if latency and latency.raw else "This model" if findings.is_converted else "Raw export"
    say("\n".join(latency_lines(latency, name)))
    if dla is None:
        say(f"Target {findings.target.name} has no DLA, so every node runs on the GPU.")
        return
    say(f"Predicted for {placement.target}: {describe_placement(placement)}.")
    causes = findings.causes()
    shown = causes if verbose else causes[:_MAX_CAUSES]
    for device, title in _TITLES.items():
        if rows := [_row(group, verbose) for group in shown if group[0].place.device == device]:
            say(f"\n{title}:\n" + "\n".join(wrapped([_HEADER, *rows], 1, {0: 24})))
    if remarks := list(_remarks(findings, len(causes) - len(shown))):
        say("\n" + "\n".join(remarks))


def _remarks(findings: Findings, hidden: int) -> Iterator[str]:
    dla, placement, after = findings.target.dla, findings.placement, findings.converted
    assert dla is not None
    if hidden:
        yield f"--verbose shows {count(hidden, 'more cause')}, and names every node."
    if lost := sum(each.past_the_limit for each in findings.nodes):
        yield (
            f"There are {len(placement.loadables)} DLA subgraphs, but a DLA core holds {dla.max_loadables} loadables: "
            f"TensorRT is likely to move {count(lost, 'more node')} to the GPU."
        )
    if placement.on("gpu") and not dla.gpu_fallback:
        yield f"Target {placement.target} has no GPU fallback, so any node that is not on the DLA fails the build."
    helps = {each.help for each in findings.nodes} - {None}
    if after is not None and (helps - {"approximate"} or after.segments != placement.segments):
        flags = " --precision int8" if "strip-qdq" in helps else ""
        yield f"Predicted after 'surgery convert{flags}', if no node has to stay FP32: {describe_placement(after)}."
    if "approximate" in helps:
        yield "'surgery convert --approximate' may move more nodes to the DLA, by approximating them."


def _row(group: Sequence[Finding], verbose: bool) -> tuple[str, ...]:
    first = group[0]
    why = first.why
    assert why is not None
    names = listing((each.place.name for each in group), len(group)) if verbose else first.place.name
    cause = why.text + (f". Not rewritten, because {first.why_not_rewritten}" if first.why_not_rewritten else "")
    cause += f" ({'such as ' if len(group) > 1 and not verbose else ''}{names})"
    return count_ops(group, 99 if verbose else 3), cause, why.evidence or NO_EVIDENCE, first.help or "none"
