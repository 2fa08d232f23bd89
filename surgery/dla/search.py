"""Finds the units of one DLA subgraph that are cheaper on the GPU, at a given price of GPU time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, islice

from surgery.dla.units import Homes, Price, Unit, Units

_LONGEST_PEEL = 12  # units. A longer run is contiguous in practice, so that `cheapest_runs` finds it
_NOTICEABLE = 1e-9  # seconds. A unit stays on the DLA in a tie


def cheapest_runs(units: Units, chain: Sequence[Unit], kept: Collection[Unit], price: Price) -> list[Unit]:
    """Returns the units for the GPU. The subgraph is cut, in running order, into runs for each device.

    This is a shortest path (Viterbi's). A cut reformats every tensor that is live across it, and each run on the DLA
    starts a loadable.
    """
    index, start = {unit: at for at, unit in enumerate(chain)}, units.costs.start_seconds
    dla = [0.0 if unit.dla_host in index else unit.on_dla.at(price) for unit in chain]
    gpu = [math.inf if unit in kept else 0.0 if unit.gpu_host else unit.on_gpu.at(price) for unit in chain]
    live, entered = [0.0] * (len(chain) + 1), set[object]()
    to_dla, to_gpu = [start] * len(chain), [0.0] * len(chain)  # of a cut before each unit
    for at, unit in enumerate(chain):
        for value in unit.edges[0]:
            if units.of.get(value.producer()) not in index and value not in entered:
                entered.add(value)
                dla[at] += units.reformat(value).at(price)
        for value in unit.edges[1]:
            reformat = units.reformat(value).at(price)
            reads = [None if each is None else index.get(each) for each in units.consumers(value)]
            dla[at] += reformat * (None in reads)
            live[at + 1] += reformat
            live[max((each for each in reads if each is not None), default=at) + 1] -= reformat
        # A unit that is cut off from its host does its own work.
        dla[at] += sum(
            each.on_gpu.at(price) for each in unit.guests if each.gpu_host is unit and each not in units.homes
        )
        if unit.dla_host in index:
            to_dla[at] += unit.on_dla.at(price)
        if unit not in kept and (host := unit.gpu_host) is not None:
            if host not in index:
                gpu[at] += unit.on_gpu.at(price) * (host in units.homes)
            elif index[host] < at:
                to_gpu[at] += unit.on_gpu.at(price)
            else:
                to_dla[index[host]] += unit.on_gpu.at(price)

    ends_on_dla, ends_on_gpu, cuts = math.inf, 0.0, []
    for at, crossing in zip(range(len(chain)), accumulate(live), strict=False):
        entering, leaving = ends_on_gpu + crossing + to_dla[at], ends_on_dla + crossing + to_gpu[at]
        cuts.append({True: entering < ends_on_dla - _NOTICEABLE, False: leaving <= ends_on_gpu + _NOTICEABLE})
        ends_on_dla, ends_on_gpu = min(ends_on_dla, entering) + dla[at], min(ends_on_gpu, leaving) + gpu[at]
    is_on_dla, moved = ends_on_dla <= ends_on_gpu + _NOTICEABLE, []
    for unit, cut in zip(reversed(chain), reversed(cuts), strict=True):
        if not is_on_dla:
            moved.append(unit)
        is_on_dla ^= cut[is_on_dla]
    return moved


def peel(units: Units, homes: dict[Unit, int], kept: Collection[Unit], price: Price) -> None:
    """Takes out of `homes` the units at the subgraphs' edges that are cheaper on the GPU, one branch at a time."""
    for order, forward in ((units.all[::-1], False), (units.all, True)):
        for first in order:
            if first in homes and first not in kept and not any(_beside(units, first, homes, before=forward)):
                home, gain, best, taken = homes[first], 0.0, (_NOTICEABLE, 0), list[Unit]()
                for unit in islice(_inwards(units, first, homes, kept, forward=forward), _LONGEST_PEEL):
                    gain += units.cost_around([unit], homes).at(price)
                    del homes[unit]
                    gain -= units.cost_around([unit], homes).at(price)
                    taken.append(unit)
                    if gain > best[0] + _NOTICEABLE:
                        best = gain, len(taken)
                homes.update(dict.fromkeys(taken[best[1] :], home))


def _inwards(units: Units, first: Unit, homes: Homes, kept: Collection[Unit], *, forward: bool) -> Iterator[Unit]:
    """Yields a unit at the edge, and then each one that is at the edge once the caller has removed those before it."""
    pending = [first]
    for unit in pending:
        if unit in homes and unit not in kept and not any(_beside(units, unit, homes, before=forward)):
            pending += _beside(units, unit, homes, before=not forward)
            yield unit


def _beside(units: Units, unit: Unit, homes: Homes, *, before: bool) -> Iterator[Unit]:
    """Yields the unit's producers, or its consumers, in its own subgraph."""
    inputs, outputs = unit.edges
    if before:
        others = [units.of.get(value.producer()) for value in inputs]
    else:
        others = [each for value in outputs for each in units.consumers(value)]
    return (each for each in others if each is not None and each is not unit and homes.get(each) == homes[unit])
