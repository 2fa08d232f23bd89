"""Lays out estimates on one time axis, each with a lane for each device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from surgery.commands.hints import BOUNDS
from surgery.commands.milliseconds import ms
from surgery.commands.report.network import WIDTH
from surgery.dla.latency import Estimate, Kind, LayerTime

_PIXEL = 100 / WIDTH  # positions are percentages of the axis, so that the timeline fits any screen
_MERGED = 3 * _PIXEL  # thin layers are merged up to this width, at which a pointer can hit them
_MOST_TICKS = 6
_NOUNS: dict[Kind, str] = {
    "layer": "layers",
    "start": "starts of loadables",
    "reformat": "reformats",
    "conversion": "changes of precision",
}


@dataclass
class Bar:
    """A layer, or neighbours of one kind that are each thinner than a pixel."""

    x: float
    width: float = 0
    layers: list[LayerTime] = field(default_factory=list)

    @property
    def style(self) -> str:
        first = self.layers[0]
        return first.device if first.kind == "layer" else first.kind

    @property
    def title(self) -> str:
        slowest = max(self.layers, key=lambda layer: layer.ms)
        fused = f" and {len(slowest.fused)} fused" if slowest.fused else ""
        own = f"{slowest.name} ({slowest.op}{fused}): {ms(slowest.ms)}, bound by {BOUNDS[slowest.bound]}"
        if len(self.layers) == 1:
            return own
        total = ms(sum(layer.ms for layer in self.layers))
        return f"{len(self.layers)} {_NOUNS[slowest.kind]}: {total}. The slowest is {own}"


@dataclass(frozen=True)
class Track:
    estimate: Estimate
    lanes: dict[str, list[Bar]]  # by device


@dataclass(frozen=True)
class Timeline:
    tracks: dict[str, Track]
    ticks: list[tuple[float, str]]
    thinnest: float = round(_PIXEL, 3)  # no bar is drawn thinner


def timeline_of(estimates: Mapping[str, Estimate]) -> Timeline | None:
    """Returns None if nothing takes any time."""
    if not (longest := max(each.latency_ms for each in estimates.values())):
        return None
    tracks = {title: Track(each, _lanes(each, 100 / longest)) for title, each in estimates.items()}
    return Timeline(tracks, list(_ticks(longest)))


def _lanes(estimate: Estimate, scale: float) -> dict[str, list[Bar]]:
    lanes: dict[str, list[Bar]] = {"dla": [], "gpu": []} if estimate.loadables else {"gpu": []}
    lanes |= {"cpu": []} if estimate.cpu_ms else {}
    filling: dict[tuple[str, Kind], Bar] = {}
    x = 0.0
    for layer in estimate.layers:
        key, width = (layer.device, layer.kind), layer.ms * scale
        bar = filling.pop(key, None)
        if bar is None or width >= _PIXEL or x + width - bar.x > _MERGED:
            lanes[layer.device].append(bar := Bar(x))
        if width < _PIXEL:
            filling[key] = bar
        bar.layers.append(layer)
        bar.width += width
        x += width
    return lanes


def _ticks(longest: float) -> Iterator[tuple[float, str]]:
    decade = 10.0 ** math.floor(math.log10(longest / _MOST_TICKS))
    step = next(decade * each for each in (1, 2, 5, 10, 20) if longest / (decade * each) <= _MOST_TICKS)
    for index in range(math.ceil(0.97 * longest / step)):  # the last label needs room
        yield round(100 * index * step / longest, 2), f"{index * step:g} ms"
