"""Lays out each layer's error as bars on a logarithmic scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from surgery.commands.report.network import WIDTH
from surgery.verify.comparator import Row

_LEFT, _TOP, _HEIGHT = 44, 8, 150
_MOST_BARS = 340
_FLOOR = -7  # the decade of FP32's own rounding


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    height: float
    row: Row  # the worst of the rows that the bar covers


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    left: int
    bars: list[Bar]
    per_bar: int
    ticks: list[tuple[float, str]]


def chart_of(rows: Sequence[Row]) -> Chart:
    per_bar = math.ceil(len(rows) / _MOST_BARS)
    worst = [max(rows[start : start + per_bar], key=lambda row: row.error) for start in range(0, len(rows), per_bar)]
    decades = [math.log10(row.error) for row in worst if 0 < row.error < math.inf] or [_FLOOR]
    low = max(math.ceil(min(decades)) - 1, _FLOOR)
    high = max(math.ceil(max(decades)), low + 2)

    def level(error: float) -> float:
        share = (math.log10(error) - low) / (high - low) if error else 0
        return round(_TOP + _HEIGHT * (1 - min(max(share, 0), 1)), 1)

    pitch = min((WIDTH - _LEFT) / len(worst), 24)
    bars = [
        Bar(round(_LEFT + index * pitch, 1), top, round(pitch * 0.8, 1), round(_TOP + _HEIGHT + 1 - top, 1), row)
        for index, (row, top) in enumerate((row, level(row.error)) for row in worst)
    ]
    ticks = [(level(10.0**decade), f"1e{decade}") for decade in range(low, high + 1, math.ceil((high - low) / 8))]
    return Chart(WIDTH, _TOP + _HEIGHT + 10, _LEFT, bars, per_bar, ticks)
