"""Describes estimated latencies in a table and in sentences. Importing this does not import onnx."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from surgery.errors import listing

if TYPE_CHECKING:
    from surgery.dla.comparison import Latency
    from surgery.dla.latency import Estimate
    from surgery.dla.target import Target

Subject = Literal["model", "export", "part"]  # only the first is as good on the DLA as it can be made
NEEDS_SHAPES = "The latency is not estimated, because an input has a dynamic shape. Pin it with --shape."
_CPU_RATES = {
    "observed": "were measured on such a board",
    "derived": "are derived from its datasheet, and were not measured",
    "unknown": "are a guess",
}
_NOTICEABLY = 1.02  # times slower than the raw export
_NOTICEABLE_MS = 0.1  # of reformatting


def figure(number: float) -> str:
    """Returns a number with two significant digits, which is more than an estimate can promise, and no exponent."""
    return f"{number:.{max(1 - math.floor(math.log10(number)), 0)}f}" if (number := float(f"{number:.2g}")) > 0 else "0"


def ms(time: float) -> str:
    return f"{figure(time)} ms"


def conditions(target: Target, precision: str = "") -> str:
    clock = f", DLA at {target.module.dla_mhz:g} MHz" if target.dla else "'s GPU"
    return f"{target.module.name}{clock}{f', {precision.upper()}' if precision else ''}"


def heading(latency: Latency) -> str:
    return f"Estimated, not measured, for {conditions(latency.target, latency.result.precision)}"


def table(latency: Latency, name: str) -> list[tuple[str, ...]]:
    """Returns the header and the rows. `name` is what to call the model that the estimate is for."""
    rows: list[tuple[str, ...]] = [("", "Latency", "Likely range", "GPU time", "CPU time")]
    for title, each in titled(latency, name).items():
        rows.append((title, ms(each.latency_ms), likely_range(each), ms(each.gpu_ms), ms(each.cpu_ms)))
    return rows if latency.result.cpu_ms else [row[:-1] for row in rows]


def titled(latency: Latency, name: str) -> dict[str, Estimate]:
    alone = latency.gpu_only if latency.target.dla else None
    named = (("Raw export", latency.raw), (name, latency.result), ("GPU alone", alone))
    return {title: each for title, each in named if each}


def is_slower_than_the_export(latency: Latency) -> bool:
    return latency.raw is not None and latency.result.latency_ms > _NOTICEABLY * latency.raw.latency_ms > 0


def likely_range(estimate: Estimate) -> str:
    return f"{figure(estimate.range[0])} to {ms(estimate.range[1])}"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "".join(f"  {cell:<{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()


def latency_lines(latency: Latency | None, name: str, subject: Subject = "model") -> Iterator[str]:
    if latency is None:
        yield NEEDS_SHAPES
        return
    yield f"{heading(latency)}:"
    yield from aligned(table(latency, name))
    yield from remarks(latency, subject)


def remarks(latency: Latency, subject: Subject = "model") -> Iterator[str]:
    """Yields what a user should know about the figures, and what would be better."""
    result, raw = latency.result, latency.raw
    if caution := lack_of_evidence(latency.target):
        yield caution
    if result.uncounted:
        yield f"The time of {listing(result.uncounted, 2)} is counted only in part, so the true figures are higher."
    if result.cpu_ms:
        yield f"The CPU time is that of one core, at rates that {_CPU_RATES[latency.target.rates.cpu_evidence]}."
    if latency.cpu_dominates:
        yield _cpu_dominates(result)
    if raw is not None and is_slower_than_the_export(latency):
        yield _what_it_bought(result, raw)
    if not result.has_gpu_layers and result.loadables == 1 and result.gpu_ms > _NOTICEABLE_MS:
        yield "The GPU only reformats the inputs and outputs. A loadable from 'convert --standalone' needs no GPU time."
    if latency.dla_is_a_poor_choice and subject == "model":
        yield why_the_dla_is_a_poor_choice(latency)
        return
    if latency.target.dla is not None and result.layers and not result.loadables and subject == "model":
        yield "Nothing is on the DLA. For an engine that never uses it, --target gpu is the simpler way."
    if latency.dla_is_a_poor_choice and subject == "export":
        yield f"The export gains little from the DLA, as {_poor_use(latency)}. 'surgery check' tries a conversion."
    if latency.in_int8 is not None and latency.int8_is_much_faster:
        times, int8 = figure(result.latency_ms / latency.in_int8.latency_ms), ms(latency.in_int8.latency_ms)
        yield f"INT8 would be about {times} times as fast, at {int8}. Convert with --precision int8 and --data."


def lack_of_evidence(target: Target) -> str | None:
    if target.rates.fitted:
        return None
    return f"No measurement of {target.name} is known, so these figures and their ranges are guesses."


def _cpu_dominates(result: Estimate) -> str:
    slowest = max((layer for layer in result.layers if layer.device == "cpu"), key=lambda layer: layer.ms)
    return (
        f"Warning: the CPU dominates, with {ms(result.cpu_ms)} against the DLA's {ms(result.dla_ms)}. Its slowest step "
        f"is {slowest.op} ({slowest.name}). Try --approximate or a smaller input, or let --goal auto use the GPU."
    )


def _what_it_bought(result: Estimate, raw: Estimate) -> str:
    slower = f"The result is {ms(result.latency_ms - raw.latency_ms)} slower than the raw export"
    if result.cpu_ms:
        return f"{slower}, and needs no GPU. --goal auto trades that back."
    if result.gpu_ms < raw.gpu_ms:
        freed = f"which frees {ms(raw.gpu_ms - result.gpu_ms)} of GPU time in each inference"
        return f"{slower}, {freed}. --max-latency and --goal fastest trade that back."
    if raw.has_gpu_layers and not result.has_gpu_layers:
        return f"{slower}, which leaves no layer on the GPU. --max-latency and --goal fastest trade that back."
    if result.costs.precision == "int8":
        return f"{slower}, whose figure assumes INT8 for every layer, whatever that does to the accuracy."
    return f"{slower}, and frees no GPU time. It obeys constraints on devices and precisions that the export lacks."


def why_the_dla_is_a_poor_choice(latency: Latency) -> str:
    return f"The DLA is estimated to be a poor choice for this model, as {_poor_use(latency)}. Use --target gpu."


def _poor_use(latency: Latency) -> str:
    result, alone = latency.result, ms(latency.gpu_only.latency_ms)
    if not result.loadables:
        return "none of it runs there"
    if latency.frees_little_gpu:
        return f"the GPU would still work for {ms(result.gpu_ms)}, and alone it needs {alone}"
    return f"even in INT8 it would take {ms((latency.in_int8 or result).latency_ms)}, and the GPU alone {alone}"
