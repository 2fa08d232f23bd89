"""Describes a run in sentences, for both the terminal and the report. Importing this does not import onnx."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from surgery.commands.int8_summary import simulation_lines
from surgery.commands.verdict import verification_lines
from surgery.errors import count, listing
from surgery.report import Approximation, PassReport

if TYPE_CHECKING:
    from surgery.dla.placement import Placement
    from surgery.dla.target import Target
    from surgery.pipeline.result import Result
    from surgery.quant.outcome import Quantization

_MAX_REASONS = 8
# The manifest stores these keys of `changes`, so they keep their wording there and are reworded only for display.
_LABELS = {"pinned to the GPU": "kept on the GPU", "pinned to the CPU": "kept on the CPU"}


def printable(text: str) -> str:
    """Returns the text with its control characters escaped. In a name, one could hide or reorder the text around it."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def pass_lines(report: PassReport, *, verbose: bool) -> Iterator[str]:
    yield from (f"{_LABELS.get(what, what)}: {times}" for what, times in report.changes.items())
    yield from _approximations(report.approximations, verbose)
    yield from _grouped(report.declines, verbose)
    yield from report.notes


def _approximations(made: Sequence[Approximation], verbose: bool) -> Iterator[str]:
    """Yields one line for the approximations that share a function and a range, or with `verbose` one for each."""
    groups = defaultdict(list)
    for index, each in enumerate(made):
        groups[each.function, each.range, index * verbose].append(each)
    for group in list(groups.values())[: None if verbose else _MAX_REASONS]:
        first, bounds = group[0], [end for each in group for end in each.measured_range or ()]
        seen = f" (the samples range from {min(bounds):.3g} to {max(bounds):.3g})" if bounds else ""
        yield (
            f"{first.function} at {listing((each.node for each in group), 1)}: worst error "
            f"{max(each.worst_error for each in group):.2g} in FP16, "
            f"for {first.range_of}s from {first.range[0]:.5g} to {first.range[1]:.5g}{seen}"
        )
    if not verbose and len(groups) > _MAX_REASONS:
        yield "and more: --verbose and the manifest list every approximation"


def _grouped(declines: Mapping[str, str], verbose: bool) -> Iterator[str]:
    nodes = defaultdict(list)
    for name, sentence in declines.items():
        nodes[sentence].append(name)
    groups = list(nodes.items())
    for sentence, names in groups if verbose else groups[:_MAX_REASONS]:
        yield f"{listing(names, len(names) if verbose else 3)}{': each' if len(names) > 1 else ''} {sentence}"
    if not verbose and (hidden := sum(len(names) for _, names in groups[_MAX_REASONS:])):
        yield f"and {hidden} more: --verbose and the manifest list them all"


def result_lines(result: Result, target: Target, *, verbose: bool) -> Iterator[str]:
    yield from verification_lines(result)
    if result.int8 is not None:
        yield from _int8_lines(result.int8, result.placement.uncounted, verbose)
    if result.ports is not None:
        yield from result.ports.lines()
    if result.cameras:
        from surgery.commands.camera import camera_lines

        yield from (line for camera in result.cameras for line in camera_lines(camera, target))
    if result.frozen is not None:
        yield result.frozen.describe()
    if target.dla is not None:
        yield f"Predicted for {result.placement.target}: {describe_placement(result.placement)}."


def _int8_lines(int8: Quantization, uncounted: Sequence[str], verbose: bool) -> Iterator[str]:
    work = f" ({_share(int8.mac_share, uncounted)})" if int8.mac_share else ""
    form = "as Q/DQ" if int8.explicit else "with a calibration cache"
    yield f"Chosen for INT8: {count(len(int8.int8_nodes), 'node')}{work}, {form}."
    for line in _grouped({name: f"stays FP16 because {why}" for name, why in int8.reasons.items()}, verbose):
        yield f"    {line}"
    if int8.simulation is not None:
        yield from simulation_lines(int8.simulation, verbose=verbose)


def _share(share: float, uncounted: Sequence[str]) -> str:
    if uncounted:
        return f"an unknown share of the MACs, as those of {listing(uncounted, 1)} cannot be counted"
    return f"{math.floor(share * 1000) / 10:g}% of the MACs"


def describe_placement(placement: Placement) -> str:
    unknown = f", {len(placement.on('unknown'))} unknown" if placement.on("unknown") else ""
    cpu = f", {len(placement.on('cpu'))} on the CPU" if placement.on("cpu") else ""
    subgraphs = len(placement.loadables)
    longest = f" ({placement.segments} on the longest path)" if placement.segments < subgraphs else ""
    return (
        f"{count(subgraphs, 'DLA subgraph')}{longest}; {count(len(placement.on('dla')), 'node')} on the DLA "
        f"({_share(placement.dla_mac_share, placement.uncounted)}), {len(placement.on('gpu'))} on the GPU{cpu}{unknown}"
    )
