"""Measures the largest and smallest magnitudes of a model's tensors."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import VIEWS, is_op
from surgery.graph.shapes import static_shape
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import Probe, Runner, open_runner
from surgery.runtime.session import AT_ONCE, RunError
from surgery.runtime.stubs import Cut, Stubs

_MEASURED = FLOATS | {ir.DataType.INT64}


@dataclass
class Ranges:
    """Magnitudes by tensor name. A tensor in a subgraph, or after a plugin op, has none."""

    largest: dict[str, float] = field(default_factory=dict)  # infinite if the tensor holds NaN
    smallest: dict[str, float] = field(default_factory=dict)  # other than 0; only for the tensors asked for
    # The tensors that may overflow FP16 on plausible inputs beyond the samples: the peak, and the input that gave it.
    plausible: dict[str, tuple[float, str]] = field(default_factory=dict)


class RangeCollector:
    """Collects ranges from runs. Tensors are reduced inside the graph, so that they are not all in memory at once.

    `variants` are extra samples, by name, whose ranges are kept separately. One that the model cannot run gets none.
    """

    def __init__(
        self, smallest_of: Collection[str] = (), variants: Mapping[str, Mapping[str, Array]] | None = None
    ) -> None:
        self.ranges, self.runs = Ranges(), 0
        self.on_variants: dict[str, Ranges] = {}
        self._smallest_of, self._variants = smallest_of, variants or {}
        self._whole: dict[str, str] = {}  # by probe key: a tensor that is read whole, for its smallest magnitude
        self._extremes: dict[str, list[list[str]]] = {}  # by probe key: the tensors that each element measures

    def beside(self, other: Probe | None = None) -> Probe:
        """Returns a probe that reads the ranges, as well as whatever the `other` probe reads."""

        def probe(model: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
            wanted, graph = {} if other is None else dict(other(model, cut, names)), model.graph
            keys, self._whole, self._extremes = Names(wanted), {}, {}
            values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
            values = [value for value in values if _is_measured(value) and value not in cut.lost]
            for value in (value for value in values if value.name in self._smallest_of):
                wanted[key := keys.fresh("whole")], self._whole[key] = value, value.name or ""
            # The probes are concatenated, because ONNX Runtime's startup time grows with outputs times nodes.
            for probes in _extremes_by_rank(graph, values, names):
                result = ir.Value(name=names.fresh("ends"), type=ir.TensorType(ir.DataType.FLOAT))
                graph.append(ir.node("Concat", list(probes), {"axis": 0}, outputs=[result]))
                wanted[key := keys.fresh("ends")], self._extremes[key] = result, list(probes.values())
            return wanted

        return probe

    def run_each(self, runner: Runner, samples: Iterable[Mapping[str, Array]]) -> Iterator[dict[str, Any]]:
        """Yields each sample's results, without the range probes. The runner must use the probe from `beside`."""
        at_once = AT_ONCE + bool(self._variants)  # a large model has two samples of noise, and a third would run alone
        started = runner.start_each(itertools.chain(self._variants.values(), samples), at_once)
        for name, run in zip(self._variants, started, strict=False):
            with contextlib.suppress(RunError):
                self._collect(run.result(), ranges := Ranges())
                self.on_variants[name] = ranges
        for run in started:
            results = self._collect(run.result(), self.ranges)
            self.runs += 1
            yield results

    def measure(self, model: ir.Model, samples: Iterable[Mapping[str, Array]]) -> Ranges:
        with open_runner(Snapshot.of(model), Stubs(), self.beside(), busy=True) as runner:
            deque(self.run_each(runner, samples), maxlen=0)
        return self.ranges

    def _collect(self, results: dict[str, Any], ranges: Ranges) -> dict[str, Any]:
        largest, smallest = ranges.largest, ranges.smallest
        for key, name in self._whole.items():
            sizes = np.abs(results.pop(key))
            smallest[name] = min(float(sizes[sizes > 0].min(initial=math.inf)), smallest.get(name, math.inf))
        for key, owners in self._extremes.items():
            for names, size in zip(owners, np.abs(results.pop(key)).ravel().tolist(), strict=True):
                for name in names:
                    largest[name] = max(math.inf if math.isnan(size) else size, largest.get(name, 0))
        return results


def _is_measured(value: ir.Value) -> bool:
    return bool(value.name) and isinstance(value.type, ir.TensorType) and value.dtype in _MEASURED


def _extremes_by_rank(graph: ir.Graph, values: Iterable[ir.Value], names: Names) -> Iterable[dict[ir.Value, list[str]]]:
    """Adds max and min probes, grouped by rank for a Concat. Each probe maps to the tensors that it measures."""
    groups: dict[int, dict[ir.Value, list[str]]] = defaultdict(dict)
    alike: dict[ir.Value | None, list[str]] = {}
    for value in values:
        node = value.producer()
        if node is not None and is_op(node, "Transpose", *VIEWS) and node.inputs[0] in alike:
            alike[value] = alike[node.inputs[0]]
        else:
            shape, alike[value] = static_shape(value), []
            probes = extremes(Inserter(graph, names, value), value, keepdims=True)
            groups[len(shape) if shape and all(shape) else 1] |= dict.fromkeys(probes, alike[value])
        alike[value].append(value.name or "")
    return groups.values()


def measure(model: ir.Model, samples: Iterable[Mapping[str, Array]], smallest_of: Collection[str] = ()) -> Ranges:
    return RangeCollector(smallest_of).measure(model, samples)


def extremes(after: Inserter, value: ir.Value, *, keepdims: bool = False) -> tuple[ir.Value, ir.Value]:
    """Adds probes for a tensor's max and min. With `keepdims`, they have rank 1 if the tensor may be empty."""
    wide = after.cast(value)
    if not all(static_shape(value) or [0]):  # it may be empty, and an empty tensor has no maximum
        flat = after.add("Reshape", wide, np.array([-1], np.int64))
        wide = after.add("Concat", flat, np.zeros(1, np.float32), axis=0)
    return after.add("ReduceMax", wide, keepdims=int(keepdims)), after.add("ReduceMin", wide, keepdims=int(keepdims))
