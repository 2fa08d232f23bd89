"""Forces half-precision rounding, whatever the execution provider would do.

ONNX Runtime's CPU provider computes FP16 graphs in FP32 from end to end, so `x * x / x` at 300 gives
300 where hardware gives infinity. It has few BF16 kernels at all. Here each node computes in FP32
and its result is cast to its real type, as on hardware that accumulates in FP32.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from surgery.graph.constants import HALVES, as_tensor, constant_value, derive
from surgery.graph.names import Names
from surgery.graph.nodes import PRODUCTS, VIEWS, connected, is_op, remove_if_dead, subgraphs, walk

_FLOAT = ir.DataType.FLOAT
_TYPED_BY_ATTRIBUTE = ("Cast", "CastLike", "BitCast", "Constant", "Shape", "Size", "QuantizeLinear", "DequantizeLinear")
# These ops output only values of their inputs, or 0, and those are already rounded.
_DATA_MOVERS = (*VIEWS, "Transpose", "Concat", "Split", "Slice", "Gather", "Relu", "MaxPool")
_Wide = dict[tuple[ir.Graph, ir.Value], ir.Value]  # a tensor's FP32 copy, shared by its consumers in one graph


def cast(value: ir.Value, dtype: ir.DataType, names: Names) -> ir.Node:
    """Returns a Cast node that is in no graph yet."""
    name = names.fresh(f"{value.name}@{dtype.short_name()}")
    output = ir.Value(name=name, type=ir.TensorType(dtype))
    return ir.node("Cast", [value], {"to": int(dtype)}, name=name, outputs=[output])


def force_rounding(model: ir.Model, names: Names, types: Collection[ir.DataType] = HALVES) -> None:
    """Makes every node on these types compute in FP32 and round its result. Half-precision inputs become FP32."""
    wide: _Wide = {}
    for node in list(walk(model.graph)):
        tensors = connected(node)
        tensors_only = all(value.type is None or isinstance(value.type, ir.TensorType) for value in tensors)
        if any(value.dtype in types for value in tensors) and tensors_only and not subgraphs(node):
            if node.domain == "" and not is_op(node, *_TYPED_BY_ATTRIBUTE):
                _widen(node, names, types, wide)
            elif is_op(node, "QuantizeLinear"):
                _quantize_in_fp32(node, names)
    for _, value in wide:
        if is_op(rounding := value.producer(), "Cast") and rounding is not None:
            remove_if_dead(rounding)
    take_halves_as_fp32(model.graph, names)


def take_halves_as_fp32(graph: ir.Graph, names: Names) -> None:
    """Makes each half-precision input an FP32 one, which the graph rounds by itself."""
    for index, value in enumerate(graph.inputs):
        if isinstance(value.type, ir.TensorType) and value.dtype in HALVES:
            fed = ir.Value(name=value.name, type=ir.TensorType(_FLOAT), shape=value.shape)
            graph.inputs[index] = fed
            value.name = names.fresh(f"{value.name}@rounded")
            rounding = ir.node("Cast", [fed], {"to": int(value.type.dtype)}, name=value.name, outputs=[value])
            if len(graph):
                graph.insert_before(graph[0], rounding)
            else:
                graph.append(rounding)


def _quantize_in_fp32(node: ir.Node, names: Names) -> None:
    """Casts a QuantizeLinear's inputs to FP32, because on FP16, ONNX Runtime 1.23 truncates instead of rounding."""
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in HALVES:
            node.prepend(wide := cast(value, _FLOAT, names))
            node.replace_input_with(index, wide.outputs[0])


def sharpen_sigmoids(model: ir.Model, names: Names) -> None:
    """Expands the Sigmoids near the outputs into 1 / (1 + exp(-x)).

    ONNX Runtime's Sigmoid has a resolution of 6e-8 near 0. Where every score is tiny, as a detector's are on noise, a
    difference of that size would look like an error. Further from the outputs it does no harm.
    """
    graph, early = model.graph, set[ir.Node]()
    for node in reversed(graph):
        if any(is_op(each, *PRODUCTS) or each in early for value in node.outputs for each in value.consumers()):
            early.add(node)
        elif is_op(node, "Sigmoid") and node.outputs[0].dtype == _FLOAT and model.opset_imports[""] >= 7:
            graph.register_initializer(one := constant_value(names.fresh("one"), as_tensor(1, _FLOAT)))
            value = node.inputs[0]
            for op_type in ("Neg", "Exp", "Add", "Reciprocal"):
                result = ir.Value(name=names.fresh(f"{node.outputs[0].name}@{op_type}"), type=ir.TensorType(_FLOAT))
                graph.insert_before(node, ir.node(op_type, [value, one][: 1 + (op_type == "Add")], outputs=[result]))
                value = result
            node.op_type = "Identity"
            node.replace_input_with(0, value)


def _widen(node: ir.Node, names: Names, types: Collection[ir.DataType], wide: _Wide) -> None:
    graph = node.graph
    assert graph is not None
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in types:
            if (graph, value) not in wide:
                graph.insert_before(node, widening := cast(value, _FLOAT, names))
                wide[graph, value] = widening.outputs[0]
            node.replace_input_with(index, wide[graph, value])
    if node.attributes.get_int("dtype") in types:
        node.attributes.add(ir.AttrInt64("dtype", int(_FLOAT)))
    if is_op(node, "ConstantOfShape") and (fill := node.attributes.get_tensor("value")) is not None:
        node.attributes.add(ir.AttrTensor("value", derive(fill, dtype=_FLOAT)))
    for value in node.outputs:
        if value.name and value.dtype is not None and value.dtype in types:
            rounding = cast(value, value.dtype, names)
            rounded = rounding.outputs[0]
            value.replace_all_uses_with(rounded, replace_graph_outputs=True)
            rounding.replace_input_with(0, value)
            rounded.name, value.name, value.type = value.name, rounded.name, ir.TensorType(_FLOAT)
            graph.insert_after(node, rounding)
            if is_op(node, *_DATA_MOVERS) and rounded.dtype in HALVES:
                wide[graph, rounded] = value
