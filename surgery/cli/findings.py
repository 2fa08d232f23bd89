"""Showing what `check` found."""

from __future__ import annotations

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from surgery.cli.printing import say
from surgery.commands.summary import describe_placement
from surgery.errors import count, listing

if TYPE_CHECKING:
    from surgery.commands.check.findings import Finding, Findings

_MOST_CAUSES = 12
_TITLES = {"gpu": "Off the DLA", "unknown": "Not known", "dla": "On the DLA, with a caveat"}
_HEADER = ("Nodes", "Cause", "Evidence", "Would help")


def show_findings(findings: Findings, *, verbose: bool) -> None:
    for sentence in findings.notices:
        say(f"Notice: {sentence}")
    dla, placement = findings.target.dla, findings.placement
    if dla is None:
        say(f"Target {findings.target.name} has no DLA, so every node runs on the GPU.")
        return
    say(f"Predicted for {placement.target}: {describe_placement(placement)}.")
    causes = findings.causes()
    shown = causes if verbose else causes[:_MOST_CAUSES]
    for device, title in _TITLES.items():
        if rows := [_row(group, verbose) for group in shown if group[0].place.device == device]:
            say(f"\n{title}:\n" + "\n".join(_table([_HEADER, *rows])))
    remarks = list(_remarks(findings, len(causes) - len(shown)))
    if remarks:
        say("\n" + "\n".join(remarks))


def _remarks(findings: Findings, hidden: int) -> Iterator[str]:
    dla, placement, after = findings.target.dla, findings.placement, findings.converted
    assert dla is not None
    if hidden:
        yield f"--verbose shows {count(hidden, 'more cause')}, and names every node."
    if lost := sum(each.past_the_limit for each in findings.nodes):
        yield (
            f"That is {len(placement.loadables)} loadables, and a DLA core holds {dla.max_loadables}: "
            f"TensorRT is likely to move {count(lost, 'more node')} to the GPU."
        )
    if placement.on("gpu") and not dla.gpu_fallback:
        yield f"Target {placement.target} has no GPU fallback, so a node that is off the DLA fails the build."
    helps = {each.help for each in findings.nodes} - {None}
    if after is not None and (helps - {"approximate"} or after.segments != placement.segments):
        flags = " --precision int8" if "strip-qdq" in helps else ""
        yield f"Predicted after 'surgery convert{flags}', if no node has to stay FP32: {describe_placement(after)}."
    if "approximate" in helps:
        yield "'surgery convert --approximate' may move more to the DLA, in forms that are close but not exact."
    if after is not None and after.advice:
        yield f"Without that: {after.advice}" if "approximate" in helps else after.advice


def _row(group: Sequence[Finding], verbose: bool) -> tuple[str, ...]:
    first = group[0]
    why = first.why
    assert why is not None
    ops = listing(
        (f"{times} {op}" for op, times in Counter(each.place.op for each in group).most_common()), 99 if verbose else 3
    )
    names = listing((each.place.name for each in group), len(group)) if verbose else first.place.name
    cause = why.text + (f". Not rewritten, because {first.why_not_rewritten}" if first.why_not_rewritten else "")
    cause += f" ({'as at ' if len(group) > 1 and not verbose else ''}{names})"
    return ops, cause, why.evidence or "a choice", first.help or "none"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns. The first two wrap, to fit the terminal."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADER))]
    widths[0] = min(widths[0], 24)
    room = shutil.get_terminal_size((120, 24)).columns - sum(widths) + widths[1] - 2 * len(widths)
    widths[1] = min(widths[1], max(room, 30))
    for row in rows:
        cells = [
            textwrap.wrap(cell, width, break_on_hyphens=False, break_long_words=False)
            for cell, width in zip(row, widths, strict=True)
        ]
        for line in range(max(map(len, cells))):
            texts = (cell[line] if line < len(cell) else "" for cell in cells)
            yield "".join(f"  {text:<{width}}" for text, width in zip(texts, widths, strict=True)).rstrip()
