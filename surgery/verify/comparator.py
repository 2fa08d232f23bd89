"""Compares two runners with Polygraphy's comparator. As in verification, each tensor is judged on its own scale."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from surgery.errors import SurgeryError, listing
from surgery.graph.constants import Array
from surgery.graph.nodes import label
from surgery.runtime.quiet import logged
from surgery.verify.accuracy import MOST_DECIBELS, Noise
from surgery.verify.metric import Difference
from surgery.verify.pairing import Pair, computed, pair_tensors
from surgery.verify.runners import ComparedRunner, ModelRunner, SavedRunner, is_reshape_of
from surgery.verify.sets import LEAST_SHARE, Overlap, as_sets

Keep = Callable[[Mapping[str, Any], Mapping[str, Any]], None]  # called with both runners' results for each sample


@dataclass(frozen=True)
class Bound:
    """An output's pass criterion: a least signal-to-noise ratio if one is set, or else a largest relative error."""

    tolerance: float
    min_snr: float | None = None
    set_share: float = LEAST_SHARE  # of the members of an output that follows a choice, the share that may differ

    def holds(self, row: Row) -> bool:
        if row.as_set is not None and row.as_set <= self.set_share:
            return True
        if self.min_snr is not None and row.snr is not None:
            return row.snr >= self.min_snr
        return row.error <= self.tolerance

    def describe(self) -> str:
        return f"tolerance {self.tolerance:g}" if self.min_snr is None else f"at least {self.min_snr:.3g} dB"


@dataclass(frozen=True)
class Row:
    name: str
    other: str  # its name in the second runner
    paired_by: str
    error: float
    snr: float | None  # in decibels, for floats
    detail: str  # a phrase such as "is off by ..."
    node: str = ""
    op: str = ""
    as_set: float | None = None  # if its values fail and it follows a choice: the share of its members that differ


@dataclass
class RunnerComparison:
    samples: int = 0
    outputs: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)  # in running order
    tensors: int = 0  # how many the first runner computes; `layers` has those that were paired
    notices: list[str] = field(default_factory=list)


class _PairStats:
    def __init__(self, pair: Pair, as_set_within: Bound | None = None) -> None:
        self.pair, self.difference, self._noise = pair, Difference(), Noise()
        self._floats, self._bound, self._overlap = True, as_set_within, Overlap()

    def add(self, want: Any, got: Any) -> None:
        arrays = isinstance(want, np.ndarray) and isinstance(got, np.ndarray)
        self._floats &= arrays and want.dtype.kind == got.dtype.kind == "f"
        self.difference.add(want, got)
        if self._bound is not None:
            tolerance = self._bound.tolerance if self._bound.min_snr is None else 10 ** (-self._bound.min_snr / 20)
            if arrays and (overlap := as_sets(want, got, tolerance)) is not None:
                self._overlap.add(overlap)
            else:
                self._bound = None
        if self._floats:
            self._noise.add(want, got)
        elif arrays and (want.dtype.kind == "f") != (got.dtype.kind == "f"):
            self.difference.mismatch = f"is {got.dtype}, not {want.dtype}"

    def row(self, node: ir.Node | None = None) -> Row:
        pair, difference, snr = self.pair, self.difference, self._noise.decibels if self._floats else None
        producer = ("", "") if node is None else (label(node), node.op_type)
        row = Row(pair.first, pair.second, pair.by, difference.worst()[0], snr, difference.describe(), *producer)
        if self._bound is None or self._bound.holds(row):
            return row
        return replace(row, detail=self._overlap.describe(), as_set=self._overlap.share)


def compare_runners(
    first: ComparedRunner, second: ComparedRunner, samples: Iterable[Mapping[str, Array]], bound: Bound, *,
    layers: bool = False, keep: Keep | None = None, progress: Callable[[int], None] = lambda _: None,
    chosen: Collection[str] = (),
) -> RunnerComparison:  # fmt: skip
    """Compares two runners on the samples. The `chosen` outputs follow a choice such as TopK, and may pass as sets."""
    judge = _Comparer(first, second, bound, chosen, layers=layers)

    def compare(*results: Any) -> OrderedDict[str, bool]:
        wants, gots = (dict(each.items()) for each in results)
        if keep is not None:
            keep(wants, gots)
        verdicts = judge.add(wants, gots)
        progress(judge.found.samples)
        return OrderedDict((f"output {index}", holds) for index, holds in enumerate(verdicts))

    _run((first, second), iter(samples), compare)
    return judge.finish()


class _Comparer:
    """Accumulates the comparison. Its constructor tells each runner which tensors to return."""

    def __init__(
        self, first: ComparedRunner, second: ComparedRunner, bound: Bound, chosen: Collection[str], *, layers: bool
    ) -> None:
        self.found, self._sides, self._bound, self._layers = RunnerComparison(), (first, second), bound, layers
        pairs = _pair_outputs(first, second, self.found)
        self._outputs = [_PairStats(pair, bound if {pair.first, pair.second} & {*chosen} else None) for pair in pairs]
        self._inner: list[_PairStats] = []
        self._nodes = [computed(side.model.graph) if isinstance(side, ModelRunner) else {} for side in self._sides]
        paired = [pair.first for pair in pairs], [pair.second for pair in pairs]
        for side, names, nodes in zip(self._sides, paired, self._nodes, strict=True):
            side.wanted = dict.fromkeys((*side.outputs, *names, *(nodes if layers else ())))

    def add(self, wants: Mapping[str, Any], gots: Mapping[str, Any]) -> list[bool]:
        """Adds one sample's results. Returns, for each output, whether it passes so far."""
        if self._layers and not self.found.samples:
            self._inner = list(map(_PairStats, _pair_layers(self._nodes[0], self._nodes[1], wants, gots)))
        self.found.samples += 1
        for stats in self._inner:
            want = wants[stats.pair.first]
            stats.add(want, stats.pair.aligned(want, gots[stats.pair.second]))
        judged = [stats for stats in self._outputs if stats.pair.first in wants and stats.pair.second in gots]
        for stats in judged:
            want, got = wants[stats.pair.first], gots[stats.pair.second]
            arrays = isinstance(want, np.ndarray) and isinstance(got, np.ndarray)
            reshaped = arrays and is_reshape_of(want.shape, got.shape, known=self._sides[0].reshapes)
            stats.add(want, got.reshape(want.shape) if reshaped else got)
        return [self._bound.holds(stats.row()) for stats in judged]

    def finish(self) -> RunnerComparison:
        found, (first, second) = self.found, self._nodes
        lost = {name for side in self._sides if isinstance(side, ModelRunner) for name in side.left_out}
        if unjudged := [each.pair.first for each in self._outputs if lost & {each.pair.first, each.pair.second}]:
            found.notices.append(f"Not compared, because a plugin op computes them: {listing(unjudged)}.")
        if not (outputs := [stats for stats in self._outputs if stats.pair.first not in unjudged]):
            raise SurgeryError("A plugin op computes every output. Cut both models before it, with extract.")
        if weak := [stats.pair.first for stats in outputs if stats.difference.proves_little]:
            found.notices.append(f"{listing(weak)} is empty, or mostly not finite, so it proves little. Give --data.")
        found.outputs[:0] = [stats.row() for stats in outputs]
        # Pairing by position is only a guess: other tools fold scales into a tensor and keep the outputs the same.
        agree = all(map(self._bound.holds, found.outputs))
        kept = (stats for stats in self._inner if not (agree and stats.pair.by == "place"))
        found.layers = [stats.row(first.get(stats.pair.first) or second.get(stats.pair.second)) for stats in kept]
        found.tensors = len(first or second)
        return found


def _run(
    sides: tuple[ComparedRunner, ComparedRunner], samples: Iterator[Mapping[str, Array]], judge: Callable[..., Any]
) -> None:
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
        if isinstance(side, SavedRunner):
            side.check_used_up()


def _pair_outputs(first: ComparedRunner, second: ComparedRunner, found: RunnerComparison) -> list[Pair]:
    """Pairs outputs by name, also with inner tensors, as for a cut model. An unpaired output is a difference."""
    # Saved results may hold every layer, so the runner that really runs says which tensors are outputs.
    swap = isinstance(first, SavedRunner) and not isinstance(second, SavedRunner)
    lead, other = (second, first) if swap else (first, second)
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
