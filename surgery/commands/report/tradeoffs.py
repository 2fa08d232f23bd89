"""Lays out the simulated accuracy against the estimated latency, for each choice of FP16 layers that was tried."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from surgery.quant.outcome import Simulation, Tradeoff

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 1080, 240, 52, 24


@dataclass(frozen=True)
class Point:
    tradeoff: Tradeoff
    figure: str
    flag: str
    chosen: bool
    x: float
    y: float
    ends: tuple[float, float]  # the y of each end of its confidence interval


@dataclass(frozen=True)
class Plot:
    measure: str
    points: list[Point]
    has_latencies: bool  # otherwise the x axis counts the layers in FP16
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT


def plot_of(simulation: Simulation) -> Plot | None:
    tradeoffs = [each for each in simulation.tradeoffs if _figures(each) is not None]
    if not tradeoffs:
        return None
    figures = [found for each in tradeoffs if (found := _figures(each))]
    has_latencies = all(each.latency_ms for each in tradeoffs)
    # All-FP16 can take ten times as long as the other points, which would crowd them on a linear axis.
    places = [math.log(each.latency_ms or 1) if has_latencies else each.fp16_layers for each in tradeoffs]
    x = _scale(places, _LEFT + _MARGIN, _WIDTH - _MARGIN)
    values = [value for *_, own in figures for value in own]
    y = _scale(values, _HEIGHT - 1.5 * _MARGIN, _MARGIN / 2)
    points = [
        Point(
            each, text, "--precision fp16" if each.all_fp16 else f"--fp16-layers {each.fp16_layers}",
            each.fp16_layers == simulation.fp16_layers, x(place), y(value), (y(low), y(high)),
        )
        for each, place, (_, text, (value, low, high)) in zip(tradeoffs, places, figures, strict=True)
    ]  # fmt: skip
    x_ticks = [(x(at), f"{math.exp(at):.3g} ms" if has_latencies else f"{at:.0f} layers") for at in _ticks(places)]
    return Plot(figures[0][0], points, has_latencies, x_ticks, [(y(at), f"{at:.3g}") for at in _ticks(values)])


def _figures(tradeoff: Tradeoff) -> tuple[str, str, tuple[float, float, float]] | None:
    """Returns the main measure's name, its figure as text, and its value with the ends of its interval."""
    accuracy = tradeoff.accuracy
    for each in accuracy.measures[:1]:
        return each.name, each.figure(), (each.value, each.low, each.high)
    if accuracy.metric is not None:
        return "your metric", f"{accuracy.metric:.4g}", (accuracy.metric,) * 3
    if accuracy.snr:
        return "signal-to-noise ratio", f"{(least := min(accuracy.snr.values())):.1f} dB", (least,) * 3
    if accuracy.top1:
        return "top-1 agreement", f"{(least := 100 * min(accuracy.top1.values())):.1f}%", (least,) * 3
    return None


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, span = min(values), max(values) - min(values)
    return lambda value: round(start + (end - start) * ((value - low) / span if span else 0.5), 1)


def _ticks(values: Sequence[float]) -> list[float]:
    return list(dict.fromkeys(min(values) + (max(values) - min(values)) * step / 4 for step in range(5)))
