"""How estimated models share one board: their devices, their frame rates and the loads, each with its range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from surgery.commands.estimate import Estimated
from surgery.dla.assignment import Assignment, Board, Core, Stream, assign
from surgery.dla.latency import Estimate, rounded
from surgery.dla.target import Target
from surgery.errors import SurgeryError

Range = tuple[float, float]


@dataclass(frozen=True)
class Placed:
    """A model on its device."""

    name: str  # its path, and a number if that is listed several times
    estimated: Estimated
    core: Core
    wanted_fps: float | None
    is_missed: bool
    fps: float
    fps_range: Range
    worst_latency_ms: float

    @property
    def estimate(self) -> Estimate:
        latency = self.estimated.latency
        return latency.gpu_only if self.core is None else latency.result

    @property
    def flag(self) -> str:
        """The flag of `build` that puts it on its core, or that of `convert` for the GPU."""
        return "--target gpu" if self.core is None else f"--dla-core {self.core}"

    def summary(self) -> dict[str, Any]:
        place = {"name": self.name, **_device(self.core), "flag": self.flag}
        rates = {"wanted_fps": self.wanted_fps, "met": None if self.wanted_fps is None else not self.is_missed}
        expected = {"fps": rounded(self.fps), "fps_range": list(map(rounded, self.fps_range))}
        return place | rates | expected | self.estimate.summary() | {"worst_latency_ms": rounded(self.worst_latency_ms)}


@dataclass(frozen=True)
class Device:
    core: Core
    load: float  # the share of the time that it works
    load_range: Range  # above 1 where it would not keep up
    loadables: int

    def summary(self) -> dict[str, Any]:
        loads = {"load": rounded(self.load), "load_range": list(map(rounded, self.load_range))}
        return _device(self.core) | loads | {"loadables": self.loadables}


@dataclass(frozen=True)
class Sharing:
    models: Sequence[Placed]
    devices: Sequence[Device]  # the cores, and then the GPU

    @property
    def target(self) -> Target:
        return self.models[0].estimated.latency.target

    @property
    def wanting(self) -> list[Placed]:
        return [each for each in self.models if each.wanted_fps is not None]

    @property
    def is_met(self) -> bool:
        return not any(each.is_missed for each in self.models)

    @property
    def common_fps(self) -> float | None:
        """The rate of the models that have no wanted one."""
        return next((each.fps for each in self.models if each.wanted_fps is None), None)

    @property
    def objective(self) -> Literal["nearest", "least-gpu", "common-rate"]:
        return "nearest" if not self.is_met else "least-gpu" if self.common_fps is None else "common-rate"

    def summary(self) -> dict[str, Any]:
        target = self.target
        labels = {"estimated": True, "fitted": target.rates.fitted}
        board = {"target": target.name, "module": target.module.name, "dla_mhz": target.module.dla_mhz}
        verdict = {"objective": self.objective, "met": self.is_met if self.wanting else None}
        models, devices = [each.summary() for each in self.models], [each.summary() for each in self.devices]
        return labels | board | verdict | {"models": models, "devices": devices}


def board_of(target: Target) -> Board:
    cores, loadables = (target.module.dla_cores, target.dla.max_loadables) if target.dla else (0, 0)
    return Board(cores, loadables, target.rates.two_core_speedup)


def share(paths: Sequence[str], models: Sequence[Estimated], wanted: Sequence[float | None]) -> Sharing:
    """The models were estimated for one target. The ranges are those of all times being low, or all being high."""
    for path, model in zip(paths, models, strict=True):
        if not (model.latency.result.layers and model.latency.gpu_only.layers):
            raise SurgeryError(f"{path} computes nothing, so it has no frame rate and needs no device. Leave it out.")

    def streams(end: int | None) -> list[Stream]:
        return [_stream(model, rate, end) for model, rate in zip(models, wanted, strict=True)]

    best = assign(streams(None), board_of(models[0].latency.target))
    fast, slow = replace(best, streams=streams(0)), replace(best, streams=streams(1))
    rates, missed = best.frame_rates(), best.missed()
    spans = [(min(each), max(each)) for each in zip(rates, slow.frame_rates(), fast.frame_rates(), strict=True)]
    placed = [
        Placed(name, models[n], best.cores[n], wanted[n], n in missed, rates[n], spans[n], best.worst_latency_ms(n))
        for n, name in enumerate(_numbered(paths))
    ]
    low, high = fast.loads(rates), slow.loads(rates)
    devices = [Device(at, load, (low[at], high[at]), _loadables(best, at)) for at, load in best.loads(rates).items()]
    return Sharing(placed, devices)


def _stream(model: Estimated, wanted_fps: float | None, end: int | None) -> Stream:
    """`end` is 0 or 1 for the low or the high end of each time's range."""

    def time(estimate: Estimate, device: str) -> float:
        part = replace(estimate, layers=tuple(layer for layer in estimate.layers if layer.device == device))
        return part.latency_ms if end is None else part.range[end]

    result, alone = model.latency.result, time(model.latency.gpu_only, "gpu")
    loadables = 0 if model.obstacle else result.loadables
    return Stream(time(result, "dla"), time(result, "gpu"), alone, loadables, wanted_fps, time(result, "cpu"))


def _loadables(assignment: Assignment, core: Core) -> int:
    placed = zip(assignment.streams, assignment.cores, strict=True)
    return 0 if core is None else sum(stream.loadables for stream, at in placed if at == core)


def _numbered(paths: Sequence[str]) -> list[str]:
    return [f"{path} #{paths[: n + 1].count(path)}" if paths.count(path) > 1 else path for n, path in enumerate(paths)]


def _device(core: Core) -> dict[str, Any]:
    return {"device": "gpu" if core is None else "dla", "dla_core": core}
