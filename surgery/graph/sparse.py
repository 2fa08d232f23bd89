"""Makes sparse tensors dense, because onnx-ir would drop them and TensorRT cannot read them."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.snapshot import Snapshot, own_data, proto_parts, refer
from surgery.graph.wire import PROTOBUF_LIMIT

_MOST_IN_ALL = 2**34  # bytes


def densify(snapshot: Snapshot) -> Snapshot:
    """Replaces the sparse tensors in the snapshot's message with dense ones, which are filled in when read."""
    tensors, sizes = list(snapshot.tensors), list[int]()

    def fill(sparse: onnx.SparseTensorProto, dense: onnx.TensorProto) -> None:
        numbers, places = ((snapshot.held(half) or own_data(half)).numpy() for half in (sparse.values, sparse.indices))
        shape, name = tuple(sparse.dims), sparse.values.name
        sizes.append(math.prod(shape) * numbers.itemsize)
        if sizes[-1] > PROTOBUF_LIMIT or sum(sizes) > _MOST_IN_ALL:
            limit = "2 GiB" if sizes[-1] > PROTOBUF_LIMIT else f"{_MOST_IN_ALL >> 30} GiB, with the others,"
            raise SurgeryError(
                f"Sparse tensor '{name}' would pass {limit} when dense. Export the model with dense weights."
            )
        flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape)
        if flat.shape != numbers.shape or ((flat < 0) | (flat >= math.prod(shape))).any():
            raise SurgeryError(f"Sparse tensor '{name}' has indices that do not fit it. Export the model again.")

        def load() -> ir.TensorProtocol:
            array = np.zeros(math.prod(shape), numbers.dtype)
            array[flat] = numbers
            return ir.Tensor(array.reshape(shape))

        dense.CopyFrom(onnx.TensorProto(name=name, data_type=sparse.values.data_type, dims=shape))
        refer(dense, len(tensors))
        tensors.append(ir.LazyTensor(load, ir.DataType(dense.data_type), ir.Shape(shape), name=name))

    for part in list(proto_parts(snapshot.proto)):
        if isinstance(part, onnx.GraphProto):
            for sparse in part.sparse_initializer:
                fill(sparse, part.initializer.add())
            part.ClearField("sparse_initializer")
        elif part.HasField("sparse_tensor"):
            fill(part.sparse_tensor, part.t)
            part.ClearField("sparse_tensor")
            part.type = onnx.AttributeProto.TENSOR
            part.name = "value" if part.name == "sparse_value" else part.name
    return Snapshot(snapshot.proto, tuple(tensors))
