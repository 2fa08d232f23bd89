"""Showing a run. Names from a model or a file are printed as text, never as markup or control codes."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from surgery.dla.targets import Target
from surgery.errors import count, listing, shown
from surgery.report import Approximation, Observer, PassReport

if TYPE_CHECKING:
    from rich.status import Status

    from surgery.dla.placement import Placement
    from surgery.int8.outcome import Quantization
    from surgery.passes.base import Pass
    from surgery.pipeline.manager import Result

_MOST_REASONS = 8
_QUIET_SECONDS = 5.0  # between progress lines, where there is no terminal to redraw


def _inert(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def say(text: str, *, error: bool = False) -> None:
    """Print a line. A closed pipe or a narrow encoding does not stop the run."""
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(_inert(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Terminal(Observer):
    """Prints each pass as it ends, and progress on standard error: a spinner, or a line now and then in a log."""

    def __init__(self, *, verbose: bool = False) -> None:
        self._verbose = verbose
        self._task, self._progress, self._since = "", "", time.monotonic()
        self._status: Status | None = None
        self._done = threading.Event()

    def __enter__(self) -> Terminal:  # noqa: PYI034  (typing.Self needs Python 3.11)
        if sys.stderr.isatty():
            from rich.console import Console

            self._status = Console(stderr=True).status("")
        else:
            threading.Thread(target=self._report_long_work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._pause()

    def working(self, task: str, done: int = 0, total: int | None = None) -> None:
        if task != self._task:
            self._task, self._since = task, time.monotonic()
        self._progress = f"{task}: {done} of {total}" if total else f"{task}: {done} done" if done else task
        if self._status is not None:
            from rich.text import Text

            self._status.update(Text(_inert(self._progress)))
            self._status.start()

    def finished(self, report: PassReport) -> None:
        self._pause()
        say(f"{report.name:<20} {report.nodes_before:>5} -> {report.nodes_after:<5} nodes {report.seconds:>7.2f} s")
        for line in self._details(report):
            say(f"    {line}")

    def notice(self, sentence: str) -> None:
        self._pause()
        say(f"Notice: {sentence}")

    def _details(self, report: PassReport) -> Iterator[str]:
        yield from (f"{what}: {times}" for what, times in report.changes.items())
        yield from _approximations(report.approximations, self._verbose)
        yield from _grouped(report.declines, self._verbose)
        yield from report.notes

    def _pause(self) -> None:
        if self._status is not None:
            self._status.stop()

    def _report_long_work(self) -> None:
        stream = sys.stderr  # not the one into which a library's log may be captured later
        while not self._done.wait(_QUIET_SECONDS):
            if self._task and (seconds := time.monotonic() - self._since) >= _QUIET_SECONDS / 2:
                with contextlib.suppress(OSError, ValueError):
                    print(f"... {_inert(self._progress)} ({seconds:.0f} s)", file=stream, flush=True)


def _approximations(made: Sequence[Approximation], verbose: bool) -> Iterator[str]:
    """One line for all that share a function and a range, or with `verbose` for each."""
    groups = defaultdict(list)
    for index, each in enumerate(made):
        groups[each.function, each.range, index * verbose].append(each)
    for group in list(groups.values())[: None if verbose else _MOST_REASONS]:
        first, ends = group[0], [end for each in group for end in each.measured_range or ()]
        seen = f" (the samples reach {min(ends):.3g} to {max(ends):.3g})" if ends else ""
        yield (
            f"{first.function} at {listing((each.node for each in group), 1)}: worst error "
            f"{max(each.worst_error for each in group):.2g} in FP16, "
            f"for {first.range_of}s from {first.range[0]:.5g} to {first.range[1]:.5g}{seen}"
        )
    if not verbose and len(groups) > _MOST_REASONS:
        yield "and more: --verbose and the manifest list every approximation"


def _grouped(declines: Mapping[str, str], verbose: bool) -> Iterator[str]:
    nodes = defaultdict(list)
    for name, sentence in declines.items():
        nodes[sentence].append(name)
    groups = list(nodes.items())
    for sentence, names in groups if verbose else groups[:_MOST_REASONS]:
        yield f"{listing(names, len(names) if verbose else 3)}{': each' if len(names) > 1 else ''} {sentence}"
    if not verbose and (hidden := sum(len(names) for _, names in groups[_MOST_REASONS:])):
        yield f"and {hidden} more: --verbose and the manifest list them all"


def show_result(result: Result, target: Target, *, verbose: bool = False) -> None:
    verification, placement = result.verification, result.placement
    if verification is None or not verification.verified:
        if result.int8 is None or result.int8.simulation is None:
            say(f"Not verified: {'verification is off' if verification is None else 'there was nothing to compare'}.")
    else:
        errors = "; ".join(
            f"error {check.error:.2g} after {check.passes[-1]} (tolerance {check.tolerance:g})"
            for check in verification.checks
            if check.errors
        )
        partly = ("Partly verified" if verification.left_out else "Verified") + " before INT8" * bool(result.int8)
        say(f"{partly} on {count(verification.samples, 'sample')} of {verification.data}: {errors}.")
    if result.int8 is not None:
        say("\n".join(_int8_lines(result.int8, verbose)))
    if result.frozen is not None:
        say(result.frozen.describe())
    if target.dla is not None:
        say(f"Predicted for {target.name}: {describe_placement(placement)}.")
    if placement.advice:
        say(placement.advice)
    show_files(result.files)
    if result.engine is None:
        script = next(path for path in result.files if path.name.endswith(".build.sh"))
        say(f"To build the engine, copy them to the {'board' if target.dla else 'GPU machine'} and run {script.name}.")


def _int8_lines(int8: Quantization, verbose: bool) -> Iterator[str]:
    work = f" ({_percent(int8.mac_share)} of the multiply-adds)" if int8.mac_share else ""
    form = "as Q/DQ" if int8.explicit else "by calibration cache"
    yield f"Chosen for INT8: {count(len(int8.int8_nodes), 'node')}{work}, {form}."
    for line in _grouped({name: f"stays FP16 because {why}" for name, why in int8.reasons.items()}, verbose):
        yield f"    {line}"
    if (simulation := int8.simulation) is None:
        return
    goal = f" That meets the goal ({bounds})." if (bounds := simulation.goal.describe()) else ""
    yield f"INT8 simulation on {count(simulation.samples, 'sample')} of {simulation.data}, with no hardware.{goal}"
    yield from (f"    {line}" for line in simulation.outputs.lines())
    layers = simulation.layers
    if verbose:
        yield from (f"    {snr:6.1f} dB after {name}" for name, snr in layers.items())
    elif layers:
        worst = listing((f"{name} ({layers[name]:.1f} dB)" for name in sorted(layers, key=layers.__getitem__)), 3)
        yield f"    noisiest layers: {worst}; --verbose and the manifest list them all"


def _percent(share: float) -> str:
    return f"{math.floor(share * 1000) / 10:g}%"


def describe_placement(placement: Placement) -> str:
    unknown = f", {len(placement.on('unknown'))} unknown" if placement.on("unknown") else ""
    loadables = f" in {len(placement.loadables)} loadables" if len(placement.loadables) > placement.segments else ""
    return (
        f"{count(placement.segments, 'DLA segment')}{loadables}; "
        f"{count(len(placement.on('dla')), 'node')} on the DLA "
        f"({_percent(placement.dla_mac_share)} of the multiply-adds), "
        f"{len(placement.on('gpu'))} on the GPU{unknown}"
    )


def show_files(paths: Iterable[Path]) -> None:
    for path in paths:
        say(f"Wrote {shown(path)}")


def show_pass(kind: type[Pass], *, full: bool) -> None:
    name, text = kind.pass_name or kind.__name__, inspect.cleandoc(kind.__doc__ or "")
    if not full:
        say(f"{name:<20} {text.splitlines()[0]}")
        if kind.model_fields:
            say(f"{'':<20} Options: {', '.join(kind.model_fields)}")
        return
    say(f"{name} ({kind.effect})\n\n{text}\n\n{'Options:' if kind.model_fields else 'It has no options.'}")
    for key, option in kind.model_fields.items():
        default = json.dumps(option.get_default(call_default_factory=True), default=repr)
        say(f"  {key} ({'required' if option.is_required() else f'default: {default}'})")
        if option.description:
            say(f"      {option.description}")
