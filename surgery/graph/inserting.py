"""Inserts nodes directly after a tensor, outside the rewrite driver. Probes and simulated rounding use this."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import as_tensor, constant_value
from surgery.graph.names import Names, addressable


def replace_output(graph: ir.Graph, output: ir.Value, new: ir.Value, new_name: str) -> None:
    """Makes `new` that graph output, under the same name. The old tensor is renamed and keeps its consumers."""
    new.name, new.doc_string, output.name = output.name, output.doc_string, new_name
    new.metadata_props.update(output.metadata_props)
    for index in [index for index, value in enumerate(graph.outputs) if value is output]:
        graph.outputs[index] = new


class Inserter:
    """Inserts a sequence of nodes, of which the first follows the producer of the tensor `after`."""

    def __init__(self, graph: ir.Graph, names: Names, after: ir.Value | None, stem: str | None = None) -> None:
        self._graph, self._names = graph, names
        self._last = None if after is None else after.producer()
        self._stem = stem or (after and after.name) or "value"

    def constant(self, data: Any, role: str = "const") -> ir.Value:
        tensor = as_tensor(data) if isinstance(data, (np.ndarray, np.generic, list, tuple, int, float)) else data
        self._graph.register_initializer(value := constant_value(self._names.fresh(f"{self._stem}.{role}"), tensor))
        return value

    def add(self, op_type: str, *inputs: Any, dtype: ir.DataType = ir.DataType.FLOAT, **attributes: Any) -> ir.Value:
        """Adds a node with one output of type `dtype`. An input that is not an `ir.Value` becomes a constant."""
        operands = [item if isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        result = ir.Value(name=self._names.fresh(f"{self._stem}.{op_type}"), type=ir.TensorType(dtype))
        name = self._names.fresh(addressable(f"{self._stem}/{op_type}"))
        node = ir.node(op_type, operands, attributes, outputs=[result], name=name)
        if self._last is not None:
            self._graph.insert_after(self._last, node)
        elif len(self._graph):
            self._graph.insert_before(self._graph[0], node)
        else:
            self._graph.append(node)
        self._last = node
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return value if value.dtype == dtype else self.add("Cast", value, dtype=dtype, to=int(dtype))
