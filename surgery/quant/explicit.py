"""Writing a scheme into the model as QuantizeLinear and DequantizeLinear, for a strongly typed TensorRT."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.constants import HALVES, as_tensor, derive, tensor_of
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.graph.nodes import operand, remove_dead
from surgery.graph.opsets import change_opset
from surgery.graph.provenance import descend
from surgery.graph.rewrite import MatchFailure
from surgery.quant.scheme import Scheme, readers_of
from surgery.quant.weights import channel_axis, quantized, storable

PER_CHANNEL_OPSET, HALF_OPSET = 13, 19  # the first in which Q/DQ has a scale for each channel, and FP16 scales
_INT8 = ir.DataType.INT8


def write_qdq(model: ir.Model, scheme: Scheme) -> None:
    """Symmetric INT8 for activations and weights. Biases stay float, as TensorRT wants them."""
    graph, names = model.graph, Names.of(model.graph)
    needed = HALF_OPSET if any(value.dtype in HALVES for value in scheme.steps) else PER_CHANNEL_OPSET
    for value, step in scheme.steps.items():
        if readers := [reader for reader in readers_of(value) if scheme.rounds(value, reader)]:
            _round(graph, names, value, step, readers)
    for layer in scheme.layers:
        if (axis := channel_axis(layer.nodes[0])) is not None:
            layer.nodes[0].replace_input_with(1, _dequantized(graph, names, layer.nodes[0], axis))
    remove_dead(graph)
    if scheme.layers and model.opset_imports[""] < needed:
        try:
            change_opset(model, needed)
        except MatchFailure as why:
            raise SurgeryError(
                f"This model's Q/DQ needs opset {needed}, which it cannot be given because {why}. Export it with that."
            ) from None


def _round(graph: ir.Graph, names: Names, value: ir.Value, step: float, readers: list[ir.Node | None]) -> None:
    dtype, uses, after = value.dtype, list(value.uses()), Inserter(graph, names, value)
    assert dtype is not None
    scale = after.constant(as_tensor(storable(step, dtype), dtype), "scale")
    zero = after.constant(np.int8(0), "zero")
    whole = after.add("QuantizeLinear", value, scale, zero, dtype=_INT8)
    rounded = after.add("DequantizeLinear", whole, scale, zero, dtype=dtype)
    whole.shape = rounded.shape = value.shape
    for node, index in uses:
        if node in readers:
            node.replace_input_with(index, rounded)
    if None in readers:
        replace_output(graph, value, rounded, names.fresh(f"{value.name}.float"))


def _dequantized(graph: ir.Graph, names: Names, node: ir.Node, axis: int) -> ir.Value:
    weights = operand(node, 1)
    tensor, steps, after = tensor_of(weights), quantized(node)[1], Inserter(graph, names, None, weights.name)
    assert tensor is not None
    whole = derive(tensor, lambda array: np.clip(np.rint(array.astype(np.float32) / steps), -127, 127), dtype=_INT8)
    constants = (
        descend(after.constant(whole, "int8"), [weights]),
        descend(after.constant(as_tensor(steps.ravel(), tensor.dtype), "scale"), [weights]),
        after.constant(np.zeros(steps.size, np.int8), "zero"),
    )
    result = after.add("DequantizeLinear", *constants, dtype=tensor.dtype, axis=axis)
    result.shape = weights.shape
    return result
