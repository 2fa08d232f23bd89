"""Turns inputs into constants with the user's values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, count, suggest
from surgery.graph.constants import FLOATS, Array, as_tensor
from surgery.graph.limits import check_sizes
from surgery.graph.shapes import fits, infer_shapes, show, static_shape
from surgery.report import PassReport


def fix_inputs(model: ir.Model, values: Mapping[str, Any], report: PassReport) -> None:
    graph = model.graph
    inputs = {value.name or "": value for value in graph.inputs}
    if unknown := next((name for name in values if name not in inputs), None):
        raise SurgeryError(f"The constant '{unknown}' is not an input of the model. {suggest(unknown, inputs)}")
    if len(values) == len(inputs):
        raise SurgeryError("Every input is given a constant, so the model would compute nothing. Leave one free.")
    for name, given in values.items():
        value = inputs[name]
        array = _in_its_shape(value, _in_its_type(value, np.array(given)))
        graph.inputs.remove(value)
        value.const_value, value.shape = as_tensor(array), ir.Shape(array.shape)
        graph.register_initializer(value)
    infer_shapes(model)
    check_sizes(model)
    report.changed("fixed an input", len(values))


def _in_its_type(value: ir.Value, given: Array) -> Array:
    dtype = value.dtype
    if not isinstance(value.type, ir.TensorType) or dtype is None or dtype == ir.DataType.STRING:
        raise SurgeryError(f"Input '{value.name}' is not a tensor of numbers, so it cannot be fixed. Leave it free.")
    with np.errstate(all="ignore"):
        typed = given.astype(dtype.numpy())
    if not np.array_equal(*((np.isfinite(typed), np.isfinite(given)) if dtype in FLOATS else (typed, given))):
        raise SurgeryError(
            f"Input '{value.name}' is {dtype}, which cannot hold {given.tolist()}. Give values that fit."
        )
    return typed


def _in_its_shape(value: ir.Value, given: Array) -> Array:
    """One number fills the input. A list may leave out the brackets, or leading axes such as the batch."""
    if (shape := static_shape(value)) is not None:
        if given.size == math.prod(shape) and (given.ndim == 1 or given.squeeze().shape == _squeezed(shape)):
            return given.reshape(shape)
        if given.size == 1 or given.shape == shape[len(shape) - given.ndim :]:
            return np.broadcast_to(given.reshape(()) if given.size == 1 else given, shape).copy()
    elif fits(value.shape, (padded := (1,) * (len(value.shape or ()) - given.ndim) + given.shape)):
        return given.reshape(padded)
    raise SurgeryError(
        f"Input '{value.name}' is {show(value.shape)}, and its constant has {count(given.size, 'number')} as "
        f"{show(given.shape)}. Give one for each element, or pin the input with --shape and give one for all."
    )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
