"""Finding the first tensor at which two versions of a model part ways."""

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
    """A sentence on the first tensor that both models name and that differs. Passes keep a tensor's name."""
    earlier = {value.name for node in runnable(before).graph for value in node.outputs}
    makers = {
        value.name: f"{node.op_type} node '{label(node)}'"
        for node in runnable(after).graph
        for value in node.outputs
        if value.name and value.name in earlier
    }

    def shared(model: ir.Model, _cut: Cut, _names: Names) -> Mapping[str, ir.Value]:
        return {
            value.name: value for node in model.graph for value in node.outputs if value.name and value.name in makers
        }

    differences: dict[str, Difference] = defaultdict(Difference)
    try:
        with (
            open_runner(before, reference.stubs, shared) as old,
            open_runner(after, reference.stubs, shared) as new,
        ):
            for feeds in reference.samples():
                expected, actual = old.run(feeds), new.run(feeds)
                for name in expected.keys() & actual.keys():
                    want, got = expected[name], actual[name]
                    if isinstance(want, np.ndarray) and isinstance(got, np.ndarray) and want.size == got.size:
                        got = got.reshape(want.shape)
                    differences[name].add(want, got)
    except RunError:
        return None
    for name, maker in makers.items():
        if name in differences and differences[name].worst()[0] > tolerance:
            return f"The first tensor that diverges is '{name}', from {maker}: it {differences[name].describe()}."
    return None
