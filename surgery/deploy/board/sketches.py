"""Builds small models with seeded weights, for trying layers on a board."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.deploy.board.pieces import Host, Piece
from surgery.dla.int8 import not_in_int8
from surgery.dla.target import Target
from surgery.graph.constants import as_tensor, constant_value
from surgery.graph.nodes import QUANTIZERS, is_op, is_used, label, make_node, schema_of
from surgery.graph.rewrite import need
from surgery.graph.shapes import infer_node, sizes_of
from surgery.quant.outcome import Quantization

_NEWEST_OPSET, _IR_VERSION = 20, 9
_INT8_SCALE = 4 / 127  # the tensors have a deviation of about 1


class Sketch:
    def __init__(self, target: Target) -> None:
        self.opset, self._target = min(target.max_opset, _NEWEST_OPSET), target
        self._dtype = ir.DataType.FLOAT16 if target.strongly_typed else ir.DataType.FLOAT
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": self.opset}, name="sketch")
        self._random = np.random.RandomState(0)

    def input(self, *shape: int) -> ir.Value:
        name = f"input{len(self._graph.inputs)}"
        self._graph.inputs.append(ir.Value(name=name, type=ir.TensorType(self._dtype), shape=ir.Shape(shape)))
        return self._graph.inputs[-1]

    def floats(self, numbers: Any) -> ir.Value:
        return self._constant(as_tensor(numbers, self._dtype))

    def positive(self, *shape: int) -> ir.Value:
        return self.floats(self._random.uniform(0.5, 1, shape))

    def weights(self, *shape: int) -> ir.Value:
        return self.floats(self._random.standard_normal(shape) / math.sqrt(math.prod(shape[1:])))

    def _constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        self._graph.register_initializer(value := constant_value(f"weight{len(self._graph.initializers)}", tensor))
        return value

    def add(self, op_type: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(op_type, 1, *inputs, **attributes)[0]

    def several(self, op_type: str, outputs: int, /, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """Adds a node with several outputs. An array among its inputs keeps its type."""
        operands = [self._constant(as_tensor(each)) if isinstance(each, np.ndarray) else each for each in inputs]
        node = make_node(op_type, operands, attributes, num_outputs=outputs, name=f"{op_type}{len(self._graph)}")
        need(schema_of(node, self._graph.opset_imports), f"opset {self.opset} has no {op_type}")
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}.{index}"
        self._graph.append(node)
        infer_node(node, self._graph.opset_imports)
        return list(node.outputs)

    def conv(self, x: ir.Value, filters: int, kernel: int = 1, groups: int = 1) -> ir.Value:
        weights = self.weights(filters, sizes_of(x)[1] // groups, kernel, kernel)
        window = {"kernel_shape": [kernel] * 2, "strides": [1, 1], "pads": [kernel // 2] * 4}
        return self.add("Conv", x, weights, self.positive(filters), group=groups, **window)

    def piece(self, *, in_int8: bool = False) -> Piece:
        """Returns the whole model, whose outputs are the tensors that nothing reads."""
        graph, target = self._graph, self._target
        graph.outputs.extend([value for node in graph for value in node.outputs if not is_used(value)])
        model, int8 = ir.Model(graph, ir_version=_IR_VERSION), None
        if in_int8:
            names = (value.name or "" for value in (*graph.inputs, *(each for node in graph for each in node.outputs)))
            nodes = tuple(label(node) for node in graph if not not_in_int8(node, target))
            int8 = Quantization(target.strongly_typed, dict.fromkeys(names, _INT8_SCALE), nodes)
            int8.apply(model, target)
        host = Host(model, None if target.strongly_typed else int8)
        return Piece(host, tuple(node for node in graph if not is_op(node, *QUANTIZERS)))
