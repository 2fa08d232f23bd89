"""A model snapshot: a small protobuf message, plus references to the model's weights.

A snapshot copies no weights, and no pass can change it. Verification compares snapshots, models are copied through
them, and ONNX's own tools are given their messages.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import cast

import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.nodes import graphs

LARGE = 1024  # bytes; smaller tensors stay in the message, where shape inference can read them
_HELD = "#held"  # ONNX's checker takes a location that starts with '#' to be in memory
_TENSORS = frozenset({ir.AttributeType.TENSOR, ir.AttributeType.TENSORS})

Swap = Callable[[ir.TensorProtocol], ir.TensorProtocol]


@dataclass(slots=True)
class _Small:
    """A small tensor's data, with only the attributes that onnx-ir's serializer reads."""

    name: str | None
    doc_string: str | None
    dtype: ir.DataType
    shape: ir.ShapeProtocol
    metadata_props: dict[str, str]
    data: bytes

    def tobytes(self) -> bytes:
        return self.data


@dataclass(frozen=True)
class Snapshot:
    proto: onnx.ModelProto
    tensors: tuple[ir.TensorProtocol, ...] = ()

    @classmethod
    def of(cls, model: ir.Model | onnx.ModelProto) -> Snapshot:
        """Takes a snapshot of a model without changing it. A ModelProto is used as it is, without a copy."""
        if isinstance(model, onnx.ModelProto):
            for tensor in proto_tensors(model):
                if tensor.data_location == onnx.TensorProto.EXTERNAL and not has_data(tensor):
                    raise SurgeryError(
                        f"Tensor '{tensor.name}' is in an external file that was not loaded. "
                        "Load the model with load_onnx_model(path), or with onnx.load(path) and its external data."
                    )
            return cls(model)
        if not isinstance(model, ir.Model):
            raise SurgeryError(f"Expected an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}.")
        held: list[ir.TensorProtocol] = []

        def stub(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            # Small tensors get a stub too: the serializer renames what it is given, and repeats its metadata.
            if (dtype := tensor.dtype) == ir.DataType.STRING:
                return tensor
            name, text, shape, props = tensor.name, tensor.doc_string, tensor.shape, dict(tensor.metadata_props)
            if math.prod(sizes := cast("tuple[int, ...]", shape.dims)) * dtype.itemsize <= LARGE - 1:
                return cast("ir.TensorProtocol", _Small(name, text, dtype, shape, props, bytes_of(tensor)))
            held.append(tensor)
            return ir.ExternalTensor(
                _HELD, len(held) - 1, None, dtype, shape=ir.Shape(sizes),
                name=name or "", doc_string=text, metadata_props=props,
            )  # fmt: skip

        with contextlib.ExitStack() as undo:
            swap_tensors(model, stub, undo)
            return cls(ir.serde.serialize_model(model), tuple(held))

    def model(self) -> ir.Model:
        """Returns a new model that shares only the weights, which nothing edits in place."""
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        return Snapshot(copy, self.tensors).into_model()

    def into_model(self) -> ir.Model:
        """Returns a model as `model` does, but takes over this snapshot's message instead of copying it."""
        for tensor in proto_tensors(self.proto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL and has_data(tensor):
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
        model = ir.serde.deserialize_model(self.proto)
        swap_tensors(model, lambda t: self.tensors[t.offset or 0] if isinstance(t, ir.ExternalTensor) else t)
        return model

    def is_same(self, other: Snapshot) -> bool:
        """Whether both snapshots have equal graphs and the very same weight objects."""
        return list(map(id, self.tensors)) == list(map(id, other.tensors)) and self.proto == other.proto

    def held(self, tensor: onnx.TensorProto) -> ir.TensorProtocol | None:
        """Returns the weight that a tensor in the message refers to, or None if the tensor is not a reference."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return self.tensors[int(entries["offset"])] if self.tensors and entries.get("location") == _HELD else None


def refer(tensor: onnx.TensorProto, index: int) -> None:
    """Turns a tensor in a message into a reference to the snapshot's weight at `index`."""
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=_HELD)
    tensor.external_data.add(key="offset", value=str(index))


def has_data(tensor: onnx.TensorProto) -> bool:
    """Whether the message itself holds the tensor's data, whatever its `data_location` says."""
    typed = (tensor.float_data, tensor.int32_data, tensor.int64_data, tensor.double_data, tensor.uint64_data)
    return 0 in tensor.dims or any(typed) or bool(tensor.string_data) or bool(tensor.raw_data)


def own_data(tensor: onnx.TensorProto) -> ir.TensorProtocol:
    """Wraps the data inside a message without reading it, even if the message still says that it is external."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return ir.serde.TensorProtoTensor(tensor)

    def load() -> ir.TensorProtocol:
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        copy.ClearField("data_location")
        return ir.serde.TensorProtoTensor(copy)

    return ir.LazyTensor(load, ir.DataType(tensor.data_type), ir.Shape(tensor.dims), name=tensor.name)


def bytes_of(tensor: ir.TensorProtocol) -> bytes:
    """Returns a tensor's raw bytes, after checking their length against its shape."""
    data = tensor.tobytes() if (wanted := tensor.nbytes) else b""
    if len(data) != wanted:
        raise SurgeryError(
            f"Tensor '{tensor.name}' holds {len(data)} bytes where its shape needs {wanted}: "
            "its data is truncated or damaged. Load the model again from a whole copy."
        )
    return data


def swap_tensors(model: ir.Model, swap: Swap, undo: contextlib.ExitStack | None = None) -> None:
    """Replaces each tensor in initializers and attributes with `swap(tensor)`, in subgraphs and functions too."""
    holders: list[MutableMapping[str, ir.Attr]] = [function.attributes for function in model.functions.values()]
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in graphs(root):
            holders += [node.attributes.data for node in graph]
            for value in graph.initializers.values():
                if value.const_value is None:
                    raise SurgeryError(f"Initializer '{value.name}' has no data. Set its const_value.")
                if undo is not None:
                    undo.callback(setattr, value, "const_value", value.const_value)
                value.const_value = swap(value.const_value)
    for attributes in holders:
        for name, attr in list(attributes.items()):
            if attr.type in _TENSORS and attr.value is not None:
                if undo is not None:
                    undo.callback(attributes.__setitem__, name, attr)
                new = swap(attr.value) if attr.type == ir.AttributeType.TENSOR else [swap(t) for t in attr.value]
                attributes[name] = ir.Attr(name, attr.type, new, doc_string=attr.doc_string)


def proto_parts(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.AttributeProto]:
    """Yields every graph and attribute in a message, at any depth."""
    pending: list[onnx.GraphProto | onnx.AttributeProto] = [model.graph]
    pending += [graph for info in model.training_info for graph in (info.initialization, info.algorithm)]
    for function in model.functions:
        pending += [*function.attribute_proto, *(attr for node in function.node for attr in node.attribute)]
    while pending:
        part = pending.pop()
        yield part
        if isinstance(part, onnx.GraphProto):
            pending += [attr for node in part.node for attr in node.attribute]
        else:
            pending += [part.g] if part.HasField("g") else part.graphs


def proto_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields every tensor in a message, including the values and indices of sparse tensors."""
    for part in proto_parts(model):
        if isinstance(part, onnx.GraphProto):
            yield from part.initializer
            sparse = list(part.sparse_initializer)
        else:
            yield from [part.t] if part.HasField("t") else part.tensors
            sparse = [part.sparse_tensor] if part.HasField("sparse_tensor") else list(part.sparse_tensors)
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)
