"""Finds the first tensor at which two versions of a model diverge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from surgery.graph.names import Names
from surgery.graph.nodes import label
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import open_runner, runnable
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Cut
from surgery.verify.metric import Difference
from surgery.verify.reference import Reference


def first_divergence(before: Snapshot, after: Snapshot, reference: Reference, tolerance: float) -> str | None:
    """Describes the first tensor that differs between the models. They are paired by name, which passes keep."""
    earlier = {value.name for node in runnable(before).graph for value in node.outputs}
    producers = {
        value.name: f"{node.op_type} node '{label(node)}'"
        for node in runnable(after).graph
        for value in node.outputs
        if value.name and value.name in earlier
    }

    def shared(model: ir.Model, _cut: Cut, _names: Names) -> Mapping[str, ir.Value]:
        produced = (value for node in model.graph for value in node.outputs)
        return {value.name: value for value in produced if value.name and value.name in producers}

    differences: dict[str, Difference] = defaultdict(Difference)
    try:
        with open_runner(before, reference.stubs, shared) as old, open_runner(after, reference.stubs, shared) as new:
            for feeds in reference.samples():
                expected, actual = old.run(feeds), new.run(feeds)
                for name in expected.keys() & actual.keys():
                    want, got = expected[name], actual[name]
                    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray) and want.size == got.size:
                        got = got.reshape(want.shape)
                    differences[name].add(want, got)
    except RunError:
        return None
    for name, producer in producers.items():
        if name in differences and differences[name].worst()[0] > tolerance:
            return f"The first tensor that diverges is '{name}', from {producer}: it {differences[name].describe()}."
    return None
