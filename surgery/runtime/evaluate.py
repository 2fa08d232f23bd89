"""Computing one node on constant inputs."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from surgery.graph.constants import HALVES, as_tensor, constant_value, tensor_of
from surgery.graph.names import Names
from surgery.graph.outline import Outline
from surgery.runtime.rounding import cast, force_rounding
from surgery.runtime.session import RunError, open_session


def evaluate(node: ir.Node, opsets: Mapping[str, int]) -> list[ir.TensorProtocol | None]:
    """The node's outputs, by the runtime that verification uses. Raises RunError if it cannot."""
    tensors = [tensor_of(value) for value in node.inputs]
    inputs = [None if tensor is None else constant_value(f"in{i}", tensor) for i, tensor in enumerate(tensors)]
    outputs = [ir.Value(name=f"out{i}" if value.name else "", type=value.type) for i, value in enumerate(node.outputs)]
    nodes = [ir.node(node.op_type, inputs, node.attributes, outputs=outputs)]
    names = Names()
    widenings = {
        value: cast(value, ir.DataType.FLOAT, names) for value in outputs if value.name and value.dtype in HALVES
    }
    read = [widenings[value].outputs[0] if value in widenings else value for value in outputs if value.name]
    graph = ir.Graph(
        [], read, nodes=[*nodes, *widenings.values()], initializers=[value for value in inputs if value is not None],
        opset_imports={"": opsets[""]}, name="constant",
    )  # fmt: skip
    model = ir.Model(graph, ir_version=10)
    force_rounding(model, names)
    with open_session(Outline.of(model), tiny=True) as session:
        results = iter(session.run({}).values())
    try:
        return [as_tensor(next(results), value.dtype) if value.name else None for value in node.outputs]
    except (TypeError, ValueError) as problem:
        raise RunError(str(problem)) from None
