"""Two sides through Polygraphy's comparator, judged as verification judges: each tensor on its own scale."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.nodes import label
from surgery.int8.fidelity import MOST_DECIBELS, Noise
from surgery.runtime.quiet import logged
from surgery.verify.metric import Difference
from surgery.verify.pairing import Pair, computed, pair_tensors
from surgery.verify.sides import ModelSide, SavedSide, Side, is_restated

Keep = Callable[[Mapping[str, Any], Mapping[str, Any]], None]  # given each sample's results, of both sides


@dataclass(frozen=True)
class Bound:
    """What an output is held to: a signal-to-noise if there is one, else an error over its scale."""

    tolerance: float
    min_snr: float | None = None

    def holds(self, row: Row) -> bool:
        if self.min_snr is not None and row.snr is not None:
            return row.snr >= self.min_snr
        return row.error <= self.tolerance

    def describe(self) -> str:
        return f"tolerance {self.tolerance:g}" if self.min_snr is None else f"at least {self.min_snr:.3g} dB"


@dataclass(frozen=True)
class Row:
    name: str
    other: str  # its name on the second side
    paired_by: str
    error: float
    snr: float | None  # in decibels, for floats
    detail: str  # as "is off by ..."
    node: str = ""
    op: str = ""


@dataclass
class Contrast:
    samples: int = 0
    outputs: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)  # in running order
    tensors: int = 0  # that the first side computes, of which `layers` are those that were paired
    notices: list[str] = field(default_factory=list)


class _Tally:
    def __init__(self, pair: Pair) -> None:
        self.pair, self._difference, self._noise = pair, Difference(), Noise()
        self._floats = True

    def add(self, want: Any, got: Any) -> None:
        self._floats &= all(isinstance(each, np.ndarray) and each.dtype.kind == "f" for each in (want, got))
        self._difference.add(want, got)
        if self._floats:
            self._noise.add(want, got)
        elif (
            isinstance(want, np.ndarray)
            and isinstance(got, np.ndarray)
            and (want.dtype.kind == "f") != (got.dtype.kind == "f")
        ):
            self._difference.mismatch = f"is {got.dtype}, not {want.dtype}"

    def row(self, node: ir.Node | None = None) -> Row:
        pair, difference, snr = self.pair, self._difference, self._noise.decibels if self._floats else None
        maker = ("", "") if node is None else (label(node), node.op_type)
        return Row(pair.first, pair.second, pair.by, difference.worst()[0], snr, difference.describe(), *maker)

    @property
    def proves_little(self) -> bool:
        return self._difference.not_finite * 2 > self._difference.values or not self._difference.values


def contrast(
    first: Side, second: Side, samples: Iterable[Mapping[str, Array]], bound: Bound, *,
    layers: bool = False, keep: Keep | None = None, progress: Callable[[int], None] = lambda _: None,
) -> Contrast:  # fmt: skip
    found, sides = Contrast(), (first, second)
    outputs = [_Tally(pair) for pair in _pair_outputs(first, second, found)]
    nodes = [computed(side.model.graph) if isinstance(side, ModelSide) else {} for side in sides]
    for side, own, names in zip(
        sides, nodes, zip(*((t.pair.first, t.pair.second) for t in outputs), strict=True), strict=True
    ):
        side.wanted = dict.fromkeys((*side.outputs, *names, *(own if layers else ())))
    inner: list[_Tally] = []

    def judge(wants: Any, gots: Any) -> OrderedDict[str, bool]:
        wants, gots = dict(wants.items()), dict(gots.items())
        if layers and not found.samples:
            inner.extend(map(_Tally, _pair_layers(nodes[0], nodes[1], wants, gots)))
        found.samples += 1
        progress(found.samples)
        if keep is not None:
            keep(wants, gots)
        for tally in inner:
            want = wants[tally.pair.first]
            tally.add(want, tally.pair.aligned(want, gots[tally.pair.second]))
        judged = [tally for tally in outputs if tally.pair.first in wants and tally.pair.second in gots]
        for tally in judged:
            want, got = wants[tally.pair.first], gots[tally.pair.second]
            restated = (
                hasattr(want, "shape")
                and hasattr(got, "shape")
                and is_restated(want.shape, got.shape, known=first.reshapes)
            )
            tally.add(want, got.reshape(want.shape) if restated else got)
        return OrderedDict((f"output {index}", bound.holds(tally.row())) for index, tally in enumerate(judged))

    _run(sides, iter(samples), judge)
    lost = {name for side in sides if isinstance(side, ModelSide) for name in side.left_out}
    if unjudged := [tally.pair.first for tally in outputs if lost & {tally.pair.first, tally.pair.second}]:
        found.notices.append(f"Not compared, because a plugin op computes them: {listing(unjudged)}.")
    outputs = [tally for tally in outputs if tally.pair.first not in unjudged]
    if not outputs:
        raise SurgeryError(f"A plugin op computes every output of {first.name}. Cut both before it, with extract.")
    if weak := [tally.pair.first for tally in outputs if tally.proves_little]:
        found.notices.append(f"{listing(weak)} is empty, or mostly infinity or NaN, so it proves little. Give --data.")
    found.outputs = [*(tally.row() for tally in outputs), *found.outputs]
    # A place in the graph is only a guess: other tools fold scales into a tensor and keep the outputs.
    sure = all(map(bound.holds, found.outputs))
    kept = (tally for tally in inner if not (sure and tally.pair.by == "place"))
    found.layers = [tally.row(nodes[0].get(tally.pair.first) or nodes[1].get(tally.pair.second)) for tally in kept]
    found.tensors = len(nodes[0] or nodes[1])
    return found


def _run(sides: tuple[Side, Side], samples: Iterator[Mapping[str, Array]], judge: Callable[..., Any]) -> None:
    head = dict(next(samples))
    declared = TensorMetadata()
    for name, array in head.items():
        declared.add(name, array.dtype, [-1] * array.ndim)
    for side in sides:
        side.declared = declared
    with logged("The comparison failed", "Check that both take these samples."), G_LOGGER.verbosity(G_LOGGER.ERROR):
        stream = Comparator.run(list(sides), itertools.chain([head], map(dict, samples)), streaming=True)
        Comparator.compare_accuracy(stream, compare_func=judge)
    for side in sides:
        if isinstance(side, SavedSide):
            side.check_used_up()


def _pair_outputs(first: Side, second: Side, found: Contrast) -> list[Pair]:
    """By name, inside the other too, as for a model that was cut. An output with no counterpart is a difference."""
    lead, other = (second, first) if isinstance(first, SavedSide) else (first, second)  # that may hold every layer
    pairs = [Pair(name, name, "name") for name in lead.outputs if name in other.tensors]
    missing = [name for name in lead.outputs if name not in other.tensors]
    spare = [name for name in other.outputs if name not in lead.outputs]
    cut = [name for name in spare if name in lead.tensors]
    if missing and cut:
        found.notices.append(f"{other.name} lacks {listing(missing)}, so it is compared where it ends: {listing(cut)}.")
        pairs += [Pair(name, name, "name") for name in cut]
    elif missing and len(missing) == len(spare):
        found.notices.append(f"Paired in their order, as the names differ: {listing(missing)} with {listing(spare)}.")
        pairs += [Pair(*(each if lead is first else each[::-1]), "place") for each in zip(missing, spare, strict=True)]
    else:
        lacking = f"is missing from {other.name}"
        found.outputs += [Row(name, "", "name", float("inf"), -MOST_DECIBELS, lacking) for name in missing]
        if spare and not cut:
            found.notices.append(f"Only {other.name} has {listing(spare)}, so that is not compared.")
    if not pairs:
        raise SurgeryError(
            f"{first.name} gives {listing(first.outputs)}, and {second.name} gives {listing(second.outputs)}. "
            "Compare two that have an output in common."
        )
    return pairs


def _pair_layers(
    first: Mapping[str, ir.Node], second: Mapping[str, ir.Node], wants: Mapping[str, Any], gots: Mapping[str, Any]
) -> list[Pair]:
    if first and second:
        return pair_tensors(first, second, wants, gots)
    return [Pair(name, name, "name") for name in first or second or wants if name in wants and name in gots]
