"""Assigns several models to the DLA cores and the GPU, which they share in time. Every assignment is tried."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NEAR_TIE = 0.05  # the share of the common frame rate that is given up for less GPU load
_ROUNDING = 1e-9

Core = int | None  # None is the GPU alone
_Floats = NDArray[np.float64]
_Choices = NDArray[np.int8]  # a row for each assignment, with each stream's core, or -1 for the GPU alone


@dataclass(frozen=True)
class Stream:
    """The frames that one model works on, one after the other. Its times are those of one inference."""

    dla_ms: float
    gpu_ms: float  # beside `dla_ms`, if it is on a core
    gpu_only_ms: float
    loadables: int  # 0 if it cannot go to a core
    wanted_fps: float | None = None
    cpu_ms: float = 0  # of its CPU parts, which are taken to have a CPU core to themselves

    def latency_ms(self, core: Core) -> float:
        return self.gpu_only_ms if core is None else self.dla_ms + self.gpu_ms + self.cpu_ms

    def gpu_ms_on(self, core: Core) -> float:
        return self.gpu_only_ms if core is None else self.gpu_ms


@dataclass(frozen=True)
class Board:
    cores: int
    max_loadables: int  # on one core
    two_core_speedup: float

    @property
    def interference(self) -> float:
        """The time that a core loses for each millisecond that another one works beside it."""
        return 2 / self.two_core_speedup - 1

    @property
    def most_streams(self) -> int:
        """The most streams whose assignments can all be tried in about a second."""
        return 12 if self.cores <= 2 else 8


@dataclass(frozen=True)
class Assignment:
    streams: Sequence[Stream]
    board: Board
    cores: Sequence[Core]  # of each stream

    def frame_rates(self) -> list[float]:
        """Returns each stream's rate. The wanted rates come first, and the other streams share one in what is left."""
        trial = _Trials(self.streams, self.board, self._choices())
        rates, cost = trial.rates(trial.common_fps)[0], trial.cost[0]
        for index in np.flatnonzero(trial.aims):  # a stream that avoids the full device need not slow down with it
            left = _ratio(np.maximum(1 - rates @ cost, 0), cost[index]).min()
            rates[index] = min(rates[index] + left, trial.aims[index], trial.ceilings[0, index])
        return [float(rate) if rate > _ROUNDING else 0.0 for rate in rates]

    def missed(self) -> list[int]:
        """Returns the indices of the streams that do not reach their wanted rates."""
        pairs = enumerate(zip(self.streams, self.frame_rates(), strict=True))
        return [index for index, (each, rate) in pairs if rate < (each.wanted_fps or 0) * (1 - _ROUNDING)]

    def loads(self, rates: Sequence[float]) -> dict[Core, float]:
        """Returns the share of the time that each core and the GPU would work at these rates."""
        running = list(zip(self.streams, self.cores, rates, strict=True))
        own = [sum(each.dla_ms * fps for each, at, fps in running if at == core) for core in range(self.board.cores)]
        beside = [sum(min(ms, other) for other in own) - ms for ms in own]
        loads: dict[Core, float] = {n: (ms + self.board.interference * beside[n]) / 1e3 for n, ms in enumerate(own)}
        return loads | {None: sum(each.gpu_ms_on(at) * fps for each, at, fps in running) / 1e3}

    def worst_latency_ms(self, index: int) -> float:
        """Returns a stream's latency if it waits once for every other stream, on each device that it uses."""
        core, placed = self.cores[index], list(zip(self.streams, self.cores, strict=True))
        on_gpu = sum(each.gpu_ms_on(at) for each, at in placed) if self.streams[index].gpu_ms_on(core) else 0
        if core is None:
            return on_gpu
        slowdown = 1 + self.board.interference * len(set(self.cores) - {core, None})
        on_dla = slowdown * sum(each.dla_ms for each, at in placed if at == core)
        return on_gpu + on_dla + self.streams[index].cpu_ms

    def _choices(self) -> _Choices:
        return np.array([[-1 if core is None else core for core in self.cores]], np.int8)


def assign(streams: Sequence[Stream], board: Board) -> Assignment:
    """Returns the best assignment. Every stream must take some time. In order of importance, it has:

    1. the largest share of the wanted rates, up to all of them;
    2. the highest common rate of the streams with no wanted one, within NEAR_TIE;
    3. the least GPU load;
    4. the most headroom, which is the factor by which all the rates could rise.
    """
    trials = _Trials(streams, board, _every_choice(streams, board))
    best = trials.share >= trials.share.max() * (1 - _ROUNDING)
    common = trials.common_fps[best].max()
    best &= trials.common_fps >= common * (1 - NEAR_TIE)
    rates = trials.rates(np.full_like(trials.common_fps, common))  # the same for all, so that their loads compare
    gpu_load = trials.loads(rates)[:, -1]
    best &= gpu_load <= gpu_load[best].min() + _ROUNDING
    chosen = trials.choices[np.where(best, trials.headroom(rates), -1).argmax()]
    return Assignment(streams, board, [None if core < 0 else int(core) for core in chosen])


def _every_choice(streams: Sequence[Stream], board: Board) -> _Choices:
    """Returns those within the limit on loadables. The cores are alike, so they are taken into use in order."""
    choices = np.empty((1, 0), np.int8)
    loadables = np.array([each.loadables for each in streams])
    for index, stream in enumerate(streams):
        grown = []
        for core in range(board.cores if stream.loadables else 0):
            has_room = (choices == core) @ loadables[:index] + stream.loadables <= board.max_loadables
            is_next = choices.max(axis=1, initial=-1) >= core - 1
            grown.append(np.insert(choices[has_room & is_next], index, core, axis=1))
        choices = np.concatenate([*grown, np.insert(choices, index, -1, axis=1)])
    return choices


class _Trials:
    """The rates that many assignments allow. The arrays' axes are the assignment, the stream and the device."""

    def __init__(self, streams: Sequence[Stream], board: Board, choices: _Choices) -> None:
        dla, gpu, alone = np.array([(each.dla_ms, each.gpu_ms, each.gpu_only_ms) for each in streams]).T / 1e3
        self.choices, on_dla = choices, choices >= 0
        # A frame takes its time from its own core, and a little from each of the others. The GPU is the last device.
        self.cost = np.empty((*choices.shape, board.cores + 1))
        for core in range(board.cores):
            self.cost[..., core] = np.where(choices == core, dla, on_dla * dla * board.interference)
        self.cost[..., -1] = np.where(on_dla, gpu, alone)
        self.ceilings = 1e3 / np.where(on_dla, [each.latency_ms(0) for each in streams], alone * 1e3)
        # A rate that no device reaches counts as the best one's, so that it does not hold back all the others.
        self.aims = np.array([min(each.wanted_fps or 0, _fastest_fps(each, board)) for each in streams])
        self.is_free = self.aims == 0
        self.share = np.minimum(self.headroom(np.broadcast_to(self.aims, choices.shape)), 1)
        self.common_fps = np.zeros(len(choices))
        if self.is_free.any():
            left = np.maximum(1 - self.loads(self.rates(self.common_fps)), 0)
            by_device = _ratio(left, self.cost[:, self.is_free].sum(axis=1)).min(axis=1)
            self.common_fps = np.minimum(by_device, self.ceilings[:, self.is_free].min(axis=1))

    def rates(self, common_fps: _Floats) -> _Floats:
        return np.where(self.is_free, common_fps[:, None], self.share[:, None] * self.aims)

    def loads(self, rates: _Floats) -> _Floats:
        loads: _Floats = np.einsum("as,asd->ad", rates, self.cost)
        return loads

    def headroom(self, rates: _Floats) -> _Floats:
        fullest = np.maximum(self.loads(rates).max(axis=1), (rates / self.ceilings).max(axis=1))
        return _ratio(np.ones_like(fullest), fullest)


def _fastest_fps(stream: Stream, board: Board) -> float:
    fits = board.cores and 0 < stream.loadables <= board.max_loadables
    return 1e3 / min(stream.gpu_only_ms, stream.latency_ms(0 if fits else None))


def _ratio(have: _Floats, need: _Floats) -> _Floats:
    ratio: _Floats = np.divide(have, need, out=np.full_like(have, np.inf), where=need > 0)
    return ratio
