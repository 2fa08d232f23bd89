"""A classifier's head in rank 4: fully connected layers as convolutions.

Each rule reads through the flattening view before its node and leaves one after it, so the view
moves down the head until it only adapts the graph's output.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.dla.targets import Dla
from surgery.graph.constants import FLOATS, Array, array_of, derive, dims, tensor_of
from surgery.graph.nodes import VIEWS, attribute, input_at, is_op, operand
from surgery.graph.rewrite import Builder, Rule, known, need, rule
from surgery.graph.shapes import rank_of, static_shape


def _unflattened(value: ir.Value) -> ir.Value | None:
    """The rank-4 tensor of which this matrix is a view, one row for each sample."""
    shape = static_shape(value)
    if shape is None or len(shape) != 2:
        return None
    while (view := value.producer()) is not None and is_op(view, *VIEWS):
        value = operand(view)
        source = static_shape(value)
        if source is not None and len(source) == 4 and source[0] == shape[0]:
            return value
    return None


def _as_matrix(b: Builder, value: ir.Value, node: ir.Node) -> ir.Value:
    return b.Reshape(value, np.array(static_shape(node.outputs[0]), np.int64))


def rules(dla: Dla) -> list[Rule]:
    @rule("Gemm", "MatMul")
    def dense_layer_as_conv(b: Builder, node: ir.Node) -> ir.Value | None:
        """Gemm(Flatten(x), W, B) -> Reshape(Conv(x, W', B)), with a kernel that covers the map."""
        matrix, shape = operand(node), static_shape(node.inputs[0])
        if is_op(node, "MatMul") and (rank_of(matrix), rank_of(node.inputs[1])) != (2, 2):
            return None
        weight = known(tensor_of(node.inputs[1]), "its weights are not constant")
        need(weight.dtype in FLOATS, "it works on integers")
        need(not attribute(node, "transA"), "its input is transposed")
        rows, columns = known(shape, "its shapes are not static")
        x = _unflattened(matrix)
        if x is None:
            need(matrix.is_graph_input(), "its input is no view of a rank-4 tensor, so a Conv would join nothing")
            x = matrix
        source = static_shape(x) or ()
        if len(source) != 4 or max(source[2:]) > dla.max_kernel:
            source = (rows, columns, 1, 1)
            x = b.Reshape(x, np.array(source, np.int64))

        alpha, transposed = attribute(node, "alpha", 1.0), attribute(node, "transB", 0)
        filters = dims(weight)[0 if transposed else 1]

        def by_filter(array: Array) -> Array:
            array = array if transposed else array.T
            return array if alpha == 1 else array.astype(np.float64) * alpha

        kernel = b.constant(derive(weight, by_filter, shape=(filters, *source[1:])), f"{operand(node, 1).name}.conv")
        return _as_matrix(b, b.Conv(x, kernel, _bias(b, node, filters), kernel_shape=source[2:]), node)

    return [dense_layer_as_conv, moved_before_a_flatten]


def _bias(b: Builder, gemm: ir.Node, filters: int) -> ir.Value | None:
    value, beta = input_at(gemm, 2), attribute(gemm, "beta", 1.0)
    if value is None:
        return None
    bias = known(array_of(value), "its bias is not constant")
    if bias.shape == (filters,) and beta == 1:
        return value
    need(bias.ndim < 2 or len(bias) == 1, "its bias differs from row to row")
    return b.constant(
        np.broadcast_to(bias.astype(np.float64).ravel() * beta, filters), f"{value.name}.conv", value.dtype
    )


@rule("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Abs", "Clip", "BatchNormalization", "Softmax")
def moved_before_a_flatten(b: Builder, node: ir.Node) -> ir.Value | None:
    """op(Flatten(x)) -> Reshape(op(x)). An op along the columns needs them to be x's channels."""
    x = _unflattened(operand(node))
    if x is None or len(node.outputs) > 1:
        return None
    attributes: dict[str, object] = dict(node.attributes)
    if is_op(node, "BatchNormalization", "Softmax") and (static_shape(x) or ())[2:] != (1, 1):
        return None
    if is_op(node, "Softmax"):
        need(attribute(node, "axis", 1) % 2 == 1, "it runs along the batch")
        attributes["axis"] = 1
    return _as_matrix(b, b.node(node.op_type, x, *node.inputs[1:], **attributes), node)
