"""Measuring how large and how small a model's tensors get."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.outline import Outline
from surgery.graph.shapes import static_shape
from surgery.runtime.runner import open_runner
from surgery.runtime.standins import Cut, StandIns

_MEASURED = FLOATS | {ir.DataType.INT64}


@dataclass
class Ranges:
    """Magnitudes by tensor name. A tensor in a subgraph, or after a plugin op, has none."""

    largest: dict[str, float] = field(default_factory=dict)  # infinite if the tensor holds NaN
    smallest: dict[str, float] = field(default_factory=dict)  # other than 0; only for the tensors asked for


def measure(model: ir.Model, samples: Iterable[Mapping[str, Array]], smallest_of: Collection[str] = ()) -> Ranges:
    """Run the samples. Tensors are reduced inside the graph, so that they are not all held at once."""

    def probe(copy: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
        wanted: dict[str, ir.Value] = {}
        for value in [*copy.graph.inputs, *(value for node in copy.graph for value in node.outputs)]:
            if (
                value.name
                and isinstance(value.type, ir.TensorType)
                and value.dtype in _MEASURED
                and value not in cut.lost
            ):
                high, low = extremes(Inserter(copy.graph, names, value), value)
                wanted |= {f"+{value.name}": high, f"-{value.name}": low}
                if value.name in smallest_of:
                    wanted[f"={value.name}"] = value
        return wanted

    ranges = Ranges()
    with open_runner(Outline.of(model), StandIns(), probe) as runner:
        for feeds in samples:
            for key, found in runner.run(feeds).items():
                name, size = key[1:], np.abs(found)
                if key[0] == "=":
                    least = float(size[size > 0].min(initial=math.inf))
                    ranges.smallest[name] = min(least, ranges.smallest.get(name, math.inf))
                else:
                    ranges.largest[name] = max(math.inf if np.isnan(size) else float(size), ranges.largest.get(name, 0))
    return ranges


def extremes(after: Inserter, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Probes for a tensor's maximum and minimum."""
    wide = after.cast(value)
    if not all(static_shape(value) or [0]):  # it may be empty, and an empty tensor has no maximum
        wide = after.add(
            "Concat", after.add("Reshape", wide, np.array([-1], np.int64)), np.zeros(1, np.float32), axis=0
        )
    return after.add("ReduceMax", wide, keepdims=0), after.add("ReduceMin", wide, keepdims=0)
