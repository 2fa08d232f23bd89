"""Layers that append themselves to the graph of their input. Only shapes matter here, so weights take no memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.shapes import infer_node

OPSETS = {"": 17}
Body = Callable[[ir.Value], ir.Value | list[ir.Value]]


def build(body: Body, shape: Sequence[int]) -> ir.Model:
    """Returns the model that `body` makes of an input of this shape."""
    x = ir.val("input", ir.DataType.FLOAT, shape)
    graph = ir.Graph([x], [], nodes=[], opset_imports=dict(OPSETS), name="measured")
    result = body(x)
    graph.outputs.extend(result if isinstance(result, list) else [result])
    return ir.Model(graph, ir_version=8)


def size(x: ir.Value, axis: int = 1) -> int:
    assert x.shape is not None
    return x.shape.numpy()[axis]


def _graph(x: ir.Value) -> ir.Graph:
    assert x.graph is not None
    return x.graph


def constant(beside: ir.Value, array: Any) -> ir.Value:
    graph, tensor = _graph(beside), ir.Tensor(array)
    value = ir.val(f"w{len(graph.initializers)}", tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def weight(beside: ir.Value, *shape: int) -> ir.Value:
    """Each weight repeats a number of its own, so that no two of them can be merged as equal."""
    return constant(beside, np.broadcast_to(np.float32((1 + len(_graph(beside).initializers)) / 65536), shape))


def floats(beside: ir.Value, values: float | Sequence[float]) -> ir.Value:
    return constant(beside, np.array(values, np.float32))


def integers(beside: ir.Value, *values: int) -> ir.Value:
    return constant(beside, np.array(values, np.int64))


def node(kind: str, x: ir.Value, *more: ir.Value | None, scope: str = "", count: int = 1, **attrs: Any) -> ir.Node:
    """The node is named `SCOPE/Kind`, as PyTorch would name it, or `kind7` without a scope."""
    graph = _graph(x)
    name = f"{scope}/{kind}" if scope else f"{kind.lower()}{len(graph)}"
    outputs = [ir.val(f"{name}_output_{index}") for index in range(count)]
    made = ir.node(kind, [x, *more], attrs, outputs=outputs, name=name, graph=graph)
    infer_node(made, OPSETS)
    return made


def op(kind: str, x: ir.Value, *more: ir.Value | None, **options: Any) -> ir.Value:
    return node(kind, x, *more, **options).outputs[0]


def _window(kernel: int, stride: int, pad: int | None) -> dict[str, Any]:
    pad = (kernel - 1) // 2 if pad is None else pad
    return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}


def conv(
    x: ir.Value,
    filters: int,
    kernel: int = 1,
    stride: int = 1,
    *,
    groups: int = 1,
    pad: int | None = None,
    bias: bool = True,
    scope: str = "",
) -> ir.Value:
    weights = [weight(x, filters, size(x) // groups, kernel, kernel), *([weight(x, filters)] if bias else [])]
    return op("Conv", x, *weights, scope=scope, group=groups, **_window(kernel, stride, pad))


def pool(kind: str, x: ir.Value, kernel: int, stride: int = 1, pad: int | None = None) -> ir.Value:
    return op(kind, x, **_window(kernel, stride, pad))


def dense(x: ir.Value, width: int, scope: str = "") -> ir.Value:
    return op("Gemm", x, weight(x, width, size(x)), weight(x, width), scope=scope, transB=1)


def relu(x: ir.Value) -> ir.Value:
    return op("Relu", x)


def upsample(x: ir.Value) -> ir.Value:
    scales = floats(x, [1, 1, 2, 2])
    return op("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def concat(*parts: ir.Value, axis: int = 1) -> ir.Value:
    return op("Concat", *parts, axis=axis)


def split(x: ir.Value, *sizes: int, axis: int = 1) -> Sequence[ir.Value]:
    return node("Split", x, integers(x, *sizes), count=len(sizes), axis=axis).outputs


def reshape(x: ir.Value, *shape: int) -> ir.Value:
    return op("Reshape", x, integers(x, *shape))


def transpose(x: ir.Value, *order: int) -> ir.Value:
    return op("Transpose", x, perm=order)
