"""Finds, from shapes alone, the input sizes that a model declares but cannot run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from surgery.graph.nodes import is_op, label, operand
from surgery.graph.shapes import InvalidNodeError, dynamic_inputs, infer_shapes, pin_shapes, show, static_shape
from surgery.graph.snapshot import Snapshot

FREE_SIZE = 64  # for a dynamic dimension other than the batch: strided networks need a multiple of 32


def default_sizes(shape: ir.Shape, batch: int, free: int = FREE_SIZE) -> tuple[int, ...]:
    return tuple(dim if isinstance(dim, int) else free if axis else batch for axis, dim in enumerate(shape))


def impossible_reshape(graph: ir.Graph) -> str | None:
    """Describes the first Reshape that would change the number of elements, which ONNX's shape inference accepts."""
    for node in graph:
        if is_op(node, "Reshape"):
            given, wanted = static_shape(operand(node)), static_shape(node.outputs[0])
            if given is not None and wanted is not None and math.prod(given) != math.prod(wanted):
                return f"Reshape node '{label(node)}' cannot turn {show(given)} into {show(wanted)}"
    return None


def lost_batch(graph: ir.Graph, declared: Mapping[str, ir.Shape], sizes: Mapping[str, int]) -> str | None:
    """Describes an output that declares an input's batch size but has a batch of 1, as after a Reshape to [1, -1]."""
    for value in graph.outputs:
        if (shape := declared.get(value.name or "")) and value.shape and not isinstance(batch := shape[0], int):
            if value.shape[0] == 1 < (size := sizes.get(batch.value or "", 1)):
                return f"output '{value.name}' declares a batch of {size}, and is computed as {show(value.shape)}"
    return None


def obstacle_at(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], declared: Mapping[str, ir.Shape] | None = None
) -> str | None:
    """Says why the model cannot run at these input shapes or loses its `declared` batch, if shapes show it."""
    pinned = Snapshot.of(model).model()
    sizes = pin_shapes(pinned, shapes)
    try:
        infer_shapes(pinned)
    except InvalidNodeError as problem:
        return problem.summary
    return impossible_reshape(pinned.graph) or lost_batch(pinned.graph, declared or {}, sizes)


def false_batch(model: ir.Model, declared: Mapping[str, ir.Shape]) -> str | None:
    """Says why a model with a dynamic batch works at a batch of 1 but not at 2, or returns None."""
    shapes = {value.name or "": value.shape for value in dynamic_inputs(model) if value.shape is not None}
    if all(isinstance(shape[0], int) for shape in shapes.values()):
        return None
    one, two = ({name: default_sizes(shape, batch) for name, shape in shapes.items()} for batch in (1, 2))
    why = obstacle_at(model, two, declared)
    return f"at a batch of 2, {why}" if why and obstacle_at(model, one) is None else None
