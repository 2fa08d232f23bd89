"""Prints how models share a board."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from surgery.commands.milliseconds import aligned, conditions, likely_range, ms
from surgery.commands.sharing import Device, Placed, Sharing
from surgery.commands.sharing_advice import cautions, fps, percent, remedies, verdict


def sharing_document(sharing: Sharing) -> dict[str, Any]:
    return sharing.summary() | {"cautions": list(cautions(sharing)), "help": list(remedies(sharing))}


def sharing_lines(sharing: Sharing) -> Iterator[str]:
    yield from verdict(sharing)
    yield f"\nEstimated, not measured, for {conditions(sharing.target)}:"
    yield from aligned(
        [("Model", "Device", "Flag", "Wanted", "Frame rate", "Likely range"), *map(_rate, sharing.models)]
    )
    yield ""
    header = "Model", "Precision", "Latency", "Likely range", "At worst", "GPU time"
    yield from aligned([header, *map(_latency, sharing.models)])
    yield ""
    most = sharing.target.dla.max_loadables if sharing.target.dla else 0
    titles = "Device", "Load", "Likely range", "Loadables" if most else ""
    yield from aligned([titles, *(_load(each, most) for each in sharing.devices)])
    yield ""
    if len(sharing.models) > 1:
        yield "Latency is that of a model alone. At worst, it waits once for each model that shares a device with it."
    yield from _how_to(sharing)
    yield from cautions(sharing)
    if help_lines := [f"  {sentence}" for sentence in remedies(sharing)]:
        yield from ("\nWould help, as estimated:", *help_lines)


def _device(core: int | None) -> str:
    return "GPU" if core is None else f"DLA core {core}"


def _rate(model: Placed) -> tuple[str, ...]:
    def shown(rate: float) -> str:
        """A rate that is missed never reads as the wanted one."""
        if (wanted := model.wanted_fps) is None:
            return fps(rate)
        if rate >= wanted * (1 - 1e-9):
            return f"{wanted:g}"
        return fps(rate) if float(fps(rate)) < wanted else f"<{wanted:g}"

    wanted = "any" if model.wanted_fps is None else f"{model.wanted_fps:g} fps"
    span = " to ".join(dict.fromkeys(map(shown, model.fps_range)))
    return model.name, _device(model.core), model.flag, wanted, f"{shown(model.fps)} fps", f"{span} fps"


def _latency(model: Placed) -> tuple[str, ...]:
    estimate = model.estimate
    times = ms(estimate.latency_ms), likely_range(estimate), ms(model.worst_latency_ms), ms(estimate.gpu_ms)
    return model.name, estimate.costs.precision.upper(), *times


def _load(device: Device, most: int) -> tuple[str, ...]:
    span = " to ".join(map(percent, device.load_range)) if device.load else ""
    loadables = "" if device.core is None else f"{device.loadables} of {most}"
    return _device(device.core), percent(device.load), span, loadables


def _how_to(sharing: Sharing) -> Iterator[str]:
    if any(each.core is not None for each in sharing.models):
        yield "--dla-core is a flag of 'surgery build'. Its pipeline key is build.dla_core."
    if any(each.core is None for each in sharing.models):
        yield "--target gpu is a flag of 'surgery convert', for the raw export. Its pipeline key is target."
