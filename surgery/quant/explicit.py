"""Writes a scheme into the model as QuantizeLinear and DequantizeLinear nodes, for a strongly typed TensorRT."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.constants import HALVES, as_tensor, derive, tensor_of
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.graph.nodes import operand, remove_dead
from surgery.graph.opsets import change_opset
from surgery.graph.provenance import record_derived
from surgery.graph.rewrite import MatchFailure
from surgery.quant.scheme import Scheme, consumers_of
from surgery.quant.weights import channel_axis, quantized, storable

PER_CHANNEL_OPSET, HALF_OPSET = 13, 19  # the first in which Q/DQ has a scale for each channel, and FP16 scales
_INT8 = ir.DataType.INT8


def write_qdq(model: ir.Model, scheme: Scheme) -> None:
    """Inserts symmetric INT8 Q/DQ for activations and weights. Biases stay float, as TensorRT requires."""
    graph, names = model.graph, Names.of(model.graph)
    needed = HALF_OPSET if any(value.dtype in HALVES for value in scheme.scales) else PER_CHANNEL_OPSET
    for value, factor in scheme.scales.items():
        if consumers := [consumer for consumer in consumers_of(value) if scheme.rounds(value, consumer)]:
            _insert_pair(graph, names, value, factor, consumers)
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


def _insert_pair(
    graph: ir.Graph, names: Names, value: ir.Value, factor: float, consumers: list[ir.Node | None]
) -> None:
    dtype, uses, after = value.dtype, list(value.uses()), Inserter(graph, names, value)
    assert dtype is not None
    scale = after.constant(as_tensor(storable(factor, dtype), dtype), "scale")
    zero = after.constant(np.int8(0), "zero")
    integers = after.add("QuantizeLinear", value, scale, zero, dtype=_INT8)
    rounded = after.add("DequantizeLinear", integers, scale, zero, dtype=dtype)
    integers.shape = rounded.shape = value.shape
    for node, index in uses:
        if node in consumers:
            node.replace_input_with(index, rounded)
    if None in consumers:
        replace_output(graph, value, rounded, names.fresh(f"{value.name}.float"))


def _dequantized(graph: ir.Graph, names: Names, node: ir.Node, axis: int) -> ir.Value:
    weights = operand(node, 1)
    tensor, scales, after = tensor_of(weights), quantized(node)[1], Inserter(graph, names, None, weights.name)
    assert tensor is not None
    integers = derive(tensor, lambda array: np.clip(np.rint(array.astype(np.float32) / scales), -127, 127), dtype=_INT8)
    constants = (
        record_derived(after.constant(integers, "int8"), [weights]),
        record_derived(after.constant(as_tensor(scales.ravel(), tensor.dtype), "scale"), [weights]),
        after.constant(np.zeros(scales.size, np.int8), "zero"),
    )
    result = after.add("DequantizeLinear", *constants, dtype=tensor.dtype, axis=axis)
    result.shape = weights.shape
    return result
