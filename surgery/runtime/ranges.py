"""Measuring how large and how small a model's tensors get."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import VIEWS, is_op
from surgery.graph.outline import Outline
from surgery.graph.shapes import static_shape
from surgery.runtime.runner import Probe, open_runner
from surgery.runtime.standins import Cut, StandIns

_MEASURED = FLOATS | {ir.DataType.INT64}


@dataclass
class Ranges:
    """Magnitudes by tensor name. A tensor in a subgraph, or after a plugin op, has none."""

    largest: dict[str, float] = field(default_factory=dict)  # infinite if the tensor holds NaN
    smallest: dict[str, float] = field(default_factory=dict)  # other than 0; only for the tensors asked for


class Gauge:
    """Gathers ranges from runs. Tensors are reduced inside the graph, so that they are not all held at once."""

    def __init__(self, smallest_of: Collection[str] = ()) -> None:
        self.ranges, self.runs = Ranges(), 0
        self._smallest_of = smallest_of
        self._keys: dict[str, tuple[str, bool]] = {}  # to a tensor's name, and whether the whole of it is read

    def beside(self, other: Probe | None = None) -> Probe:
        """A probe for what the other one reads, and for the ranges."""

        def probe(model: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
            wanted = {} if other is None else dict(other(model, cut, names))
            keys, self._keys = Names(wanted), {}
            for value, read, whole in self._probes(model.graph, cut, names):
                wanted[key := keys.fresh("range")] = read
                self._keys[key] = value.name or "", whole
            return wanted

        return probe

    def _probes(self, graph: ir.Graph, cut: Cut, names: Names) -> Iterator[tuple[ir.Value, ir.Value, bool]]:
        ends: dict[ir.Value | None, tuple[ir.Value, ir.Value]] = {}
        for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
            measured = isinstance(value.type, ir.TensorType) and value.dtype in _MEASURED
            if value.name and measured and value not in cut.lost:
                node = value.producer()
                same = ends.get(node.inputs[0]) if node is not None and is_op(node, "Transpose", *VIEWS) else None
                ends[value] = same or extremes(Inserter(graph, names, value), value)
                yield from ((value, end, False) for end in ends[value])
                if value.name in self._smallest_of:
                    yield value, value, True

    def take(self, results: dict[str, Any]) -> dict[str, Any]:
        """One run's results, less those that were for the ranges."""
        largest, smallest = self.ranges.largest, self.ranges.smallest
        for key, (name, whole) in self._keys.items():
            if (found := results.pop(key, None)) is None:
                continue
            if whole:
                sizes = np.abs(found)
                smallest[name] = min(float(sizes[sizes > 0].min(initial=math.inf)), smallest.get(name, math.inf))
            else:
                size = abs(float(found))
                largest[name] = max(math.inf if math.isnan(size) else size, largest.get(name, 0))
        self.runs += 1
        return results


def measure(model: ir.Model, samples: Iterable[Mapping[str, Array]], smallest_of: Collection[str] = ()) -> Ranges:
    gauge = Gauge(smallest_of)
    with open_runner(Outline.of(model), StandIns(), gauge.beside(), busy=True) as runner:
        for results in runner.run_each(samples):
            gauge.take(results)
    return gauge.ranges


def extremes(after: Inserter, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Probes for a tensor's maximum and minimum."""
    wide = after.cast(value)
    if not all(static_shape(value) or [0]):  # it may be empty, and an empty tensor has no maximum
        wide = after.add(
            "Concat", after.add("Reshape", wide, np.array([-1], np.int64)), np.zeros(1, np.float32), axis=0
        )
    return after.add("ReduceMax", wide, keepdims=0), after.add("ReduceMin", wide, keepdims=0)
