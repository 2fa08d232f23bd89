"""Infers types and shapes one node at a time, with ONNX's own functions.

Rewrites rely on these shapes, so none is taken from the file: stored ones go stale when an input is edited. The
exception is a plugin op's outputs, about which nothing else is known.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError, brief, suggest
from surgery.graph.constants import HALVES, dims, tensor_of
from surgery.graph.nodes import (
    PRODUCTS,
    QUANTIZERS,
    attribute,
    attributes_key,
    graphs,
    is_op,
    label,
    operand,
    schema_of,
    subgraphs,
    walk,
)

_SHAPE_DATA = 64  # elements; a larger constant is a weight, whose values affect no shape
_SIZE_LISTS = ("Split", "SplitToSequence")  # exceptions to that limit: they take one size for each output
_ARITHMETIC = PRODUCTS | {"BatchNormalization", "Add", "Sub", "Mul", "Div"}  # their constants affect no shape
_Inferred: TypeAlias = list[tuple[ir.TypeProtocol | None, ir.Shape | None]]
_CACHE: dict[Hashable, _Inferred] = {}
_CACHE_SIZE = 2**13


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or (shape := value.shape) is None:
        return None
    sizes: tuple[Any, ...] = shape.dims
    for size in sizes:
        if type(size) is not int:
            return None
    return sizes


def sizes_of(value: ir.Value | None) -> tuple[int, ...]:
    """Returns a shape that the caller knows to be static."""
    shape = static_shape(value)
    assert shape is not None, f"the shape of {value} is not static"
    return shape


def aligned(shape: Sequence[int], rank: int = 4) -> tuple[int, ...]:
    """Returns the shape with the leading ones that broadcasting to `rank` gives it."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def show(shape: ir.Shape | Sequence[Any] | None) -> str:
    """Formats a shape as users write it: `Nx3x224x224`."""
    if shape is None:
        return "of unknown rank"
    words = [str(dim.value or "?") if isinstance(dim, ir.SymbolicDim) else str(dim) for dim in shape]
    return "x".join(word if word.isdigit() or len(word) == 1 else f"({word})" for word in words) or "scalar"


def dynamic_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if static_shape(value) is None]


def infer_shapes(model: ir.Model) -> None:
    """Infers every value's type and shape from the graph's inputs and constants alone."""
    for graph in graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type, value.shape = ir.TensorType(value.const_value.dtype), ir.Shape(dims(value.const_value))
        if graph is not model.graph:  # a loop's state may change shape between iterations
            for value in graph.inputs:
                keep_rank_only(value)
    for node in walk(model.graph):  # a branch that is never taken at these shapes may be invalid at them
        (infer_node if node.graph is model.graph else infer_if_valid)(node, model.opset_imports)


def infer_if_valid(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Calls `infer_node`, but gives the outputs unknown shapes if the node is not valid on its inputs."""
    try:
        infer_node(node, opsets)
    except InvalidNodeError:
        for value in node.outputs:
            value.shape = None


def infer_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Sets the types and shapes of one node's outputs. Raises `InvalidNodeError` if its inputs do not fit it."""
    schema = schema_of(node, opsets)
    if schema is None:
        if any(value is not None and static_shape(value) is None for value in node.inputs):
            for value in node.outputs:
                if static_shape(value) is not None:  # recorded for one size of a dynamic input
                    keep_rank_only(value)
    elif is_op(node, "Constant") and (tensor := tensor_of(node.outputs[0])) is not None:
        node.outputs[0].type, node.outputs[0].shape = ir.TensorType(tensor.dtype), ir.Shape(dims(tensor))
    elif subgraphs(node):
        _infer_control_flow(node)
    elif any(value is not None and value.type is None for value in node.inputs):
        for value in node.outputs:
            value.shape = None
    elif is_op(node, "GroupNormalization", "MeanVarianceNormalization") and (x := node.inputs[0]) is not None:
        node.outputs[0].type = x.type  # ONNX infers nothing for these
        node.outputs[0].shape = None if x.shape is None else x.shape.copy()
    else:
        _infer_by_schema(node, schema, opsets)


def _infer_by_schema(node: ir.Node, schema: onnx.defs.OpSchema, opsets: Mapping[str, int]) -> None:
    data = {index: tensor for index in range(len(node.inputs)) if (tensor := _shape_data(node, index)) is not None}
    key = _cache_key(node, data, opsets)
    if (inferred := _CACHE.get(key)) is None:
        inferred = _ask_onnx(node, schema, data, opsets)
        if key is not None:
            if len(_CACHE) >= _CACHE_SIZE:
                _CACHE.clear()
            _CACHE[key] = inferred
    for value, (kind, sizes) in zip(node.outputs, inferred, strict=True):
        value.type, value.shape = _copied(kind) or value.type, None if sizes is None else sizes.copy()
        if (shape := static_shape(value)) is not None and min(shape, default=0) < 0:
            raise InvalidNodeError(node, f"its output would be {show(shape)}")
    if is_op(node, "PRelu") and _may_enlarge(operand(node, 1).shape, operand(node).shape):
        node.outputs[0].shape = None  # ONNX gives it the input's shape, and ONNX Runtime broadcasts both ways
    if is_op(node, "MaxPool", "AveragePool", "LpPool"):
        for axis in disputed_axes(node) if attribute(node, "ceil_mode") else outgrown_axes(node):
            for value in node.outputs:
                if value.shape is not None:
                    value.shape = ir.Shape([None if i == axis + 2 else dim for i, dim in enumerate(value.shape)])


def _may_enlarge(slope: ir.Shape | None, x: ir.Shape | None) -> bool:
    if slope is None or x is None:
        return False
    pairs = zip(reversed(slope.dims), reversed(x.dims), strict=False)
    return len(slope) > len(x) or any(size == 1 and isinstance(own, int) and own != 1 for own, size in pairs)


def _shape_data(node: ir.Node, index: int) -> ir.TensorProtocol | None:
    tensor = None if node.op_type in _ARITHMETIC else tensor_of(node.inputs[index])
    small = tensor is not None and (tensor.size <= _SHAPE_DATA or (index == 1 and is_op(node, *_SIZE_LISTS)))
    return tensor if small else None


def _cache_key(node: ir.Node, data: Mapping[int, ir.TensorProtocol], opsets: Mapping[str, int]) -> Hashable:
    """Returns all that ONNX's inference depends on, as networks repeat a few nodes. None means "do not cache"."""
    attributes = attributes_key(node)
    if attributes is None or any(tensor.dtype == ir.DataType.STRING for tensor in data.values()):
        return None
    inputs: list[Hashable] = []
    for index, value in enumerate(node.inputs):
        if value is None:
            inputs.append(None)
        elif type(kind := value.type) is ir.TensorType:
            shape, tensor = value.shape, data.get(index)
            sizes = None if shape is None else (shape.dims, *map(shape.get_denotation, range(len(shape))))
            numbers = None if tensor is None else (tensor.dtype, tensor.shape.dims, tensor.tobytes())
            inputs.append((kind.dtype, kind.denotation, sizes, numbers))
        else:
            return None
    outputs = [bool(value.name) for value in node.outputs]
    return node.domain, node.op_type, attributes, tuple(opsets.items()), tuple(inputs), tuple(outputs)


def _ask_onnx(
    node: ir.Node, schema: onnx.defs.OpSchema, data: Mapping[int, ir.TensorProtocol], opsets: Mapping[str, int]
) -> _Inferred:
    if is_op(node, "GreaterOrEqual", "LessOrEqual"):  # before opset 16, ONNX infers nothing for these
        schema = onnx.defs.get_schema("Greater", opsets[""])
    if is_op(node, *QUANTIZERS) and opsets[""] < 19 and operand(node, 1).dtype in HALVES:  # as FP16 converters write it
        schema, opsets = onnx.defs.get_schema(node.op_type, 19), {**opsets, "": 19}
    proto = onnx.NodeProto(op_type=schema.name, domain=node.domain)
    proto.output.extend(f"out{index}" if value.name else "" for index, value in enumerate(node.outputs))
    proto.attribute.extend(ir.serde.serialize_attribute(attr) for attr in node.attributes.values())
    types = {}
    for index, value in enumerate(node.inputs):
        proto.input.append("" if value is None else (name := f"in{index}"))
        if value is not None:
            types[name] = ir.serde.serialize_value(value, name=name).type
    numbers = {f"in{index}": ir.serde.serialize_tensor(tensor) for index, tensor in data.items()}
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, numbers, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as problem:
        raise InvalidNodeError(node, brief(problem)) from None
    kinds = (found.get(name, onnx.TypeProto()) for name in proto.output)
    return [(ir.serde.deserialize_type_proto_for_type(k), ir.serde.deserialize_type_proto_for_shape(k)) for k in kinds]


def _copied(kind: ir.TypeProtocol | None) -> ir.TypeProtocol | None:
    """Copies a type. Setting a value's dtype edits its type in place, so no two values may share one."""
    return ir.TensorType(kind.dtype, denotation=kind.denotation) if type(kind) is ir.TensorType else copy.deepcopy(kind)


class InvalidNodeError(SurgeryError):
    """Raised for a node whose inputs or attributes its op does not accept."""

    def __init__(self, node: ir.Node, why: str) -> None:
        given = ", ".join(f"{value.dtype} {show(value.shape)}" for value in node.inputs if value is not None)
        self.why = why
        self.summary = f"{node.op_type} node '{label(node)}' is not valid on its inputs ({given}): {why}"
        super().__init__(f"{self.summary}. Check any shapes that you pinned; otherwise export the model again.")


def _infer_control_flow(node: ir.Node) -> None:
    branches = subgraphs(node)
    for index, value in enumerate(node.outputs):
        value.shape = None
        if is_op(node, "If") and all(index < len(branch.outputs) for branch in branches):
            first, second = (branch.outputs[index] for branch in branches)
            value.type = first.type or value.type
            if static_shape(first) is not None and first.shape == second.shape:
                value.shape = first.shape
            elif (rank := rank_of(first)) is not None and rank == rank_of(second):
                value.shape = ir.Shape([None] * rank)
        elif is_op(node, "Loop", "Scan"):
            results = branches[0].outputs[1:] if node.op_type == "Loop" else branches[0].outputs[:]
            value.type = (results[index].type if index < len(results) else None) or value.type


def keep_rank_only(value: ir.Value) -> None:
    if value.shape is not None:
        value.shape = ir.Shape([None] * len(value.shape))


def disputed_axes(pool: ir.Node) -> dict[int, int]:
    """Returns the spatial axes where `ceil_mode` adds a window that starts past the input.

    ONNX Runtime and PyTorch drop that window, and ONNX before opset 22 counts it. Each axis maps to
    the end padding with which the remaining windows fit exactly; it may be negative.
    """
    disputed = {}
    for axis, (size, before, after, reach, stride) in pool_geometry(pool).items():
        last_start = -(-(size + before + after - reach) // stride) * stride
        if last_start >= size + before:
            disputed[axis] = last_start - stride + reach - size - before
    return disputed


def outgrown_axes(pool: ir.Node) -> list[int]:
    """Returns the axes where an averaging window is larger than the padded input.

    ONNX defines no window there, and ONNX Runtime's result varies by opset.
    """
    sides = {} if is_op(pool, "MaxPool") else pool_geometry(pool)
    return [axis for axis, (size, before, after, reach, _) in sides.items() if reach > size + before + after]


def pool_geometry(pool: ir.Node) -> dict[int, tuple[int, int, int, int, int]]:
    """Returns, for each static spatial axis: its size, the padding before and after, the dilated kernel, the stride."""
    shape, kernel = operand(pool).shape, attribute(pool, "kernel_shape")
    if shape is None or attribute(pool, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return {}
    rank = len(kernel)
    pads = attribute(pool, "pads", [0] * 2 * rank)
    strides, dilations = (attribute(pool, name, [1] * rank) for name in ("strides", "dilations"))
    return {
        axis: (size, pads[axis], pads[axis + rank], (kernel[axis] - 1) * dilations[axis] + 1, strides[axis])
        for axis, size in enumerate(shape[2:])
        if isinstance(size, int)
    }


def pin_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Fixes the sizes of dynamic inputs. Returns the size that each named dimension took."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise SurgeryError(f"A shape is given for '{name}', which is not an input. {suggest(name, inputs)}")
        declared = inputs[name].shape
        if not fits(declared, shape):
            raise SurgeryError(
                f"Input '{name}' is {show(declared)}, so it cannot be pinned to {show(shape)}. "
                "Only dynamic dimensions can be set; to change a fixed one, export the model again."
            )
        for dim, size in zip(declared or (), shape, strict=False):
            if isinstance(dim, ir.SymbolicDim) and dim.value and sizes.setdefault(dim.value, size) != size:
                sizes[dim.value] = -1  # some exporters give one name to unrelated dimensions
        inputs[name].shape = ir.Shape(shape)
    sizes = {name: size for name, size in sizes.items() if size >= 0}
    plugins = (node for node in walk(model.graph) if schema_of(node, model.opset_imports) is None)
    for value in (*model.graph.inputs, *(value for node in plugins for value in node.outputs)):
        if value.shape is not None:
            value.shape = bind(value.shape, sizes)
    return sizes


def bind(shape: ir.Shape, sizes: Mapping[str, int]) -> ir.Shape:
    """Returns the shape with its named dimensions replaced by their sizes."""
    return ir.Shape([dim if isinstance(dim, int) else sizes.get(dim.value or "", dim) for dim in shape])


def fits(declared: ir.Shape | None, shape: Sequence[int]) -> bool:
    """Whether concrete sizes agree with a declared shape's rank and fixed dimensions."""
    if declared is None:
        return True
    return len(declared) == len(shape) and all(
        dim == size for dim, size in zip(declared, shape, strict=True) if isinstance(dim, int)
    )
