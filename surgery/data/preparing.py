"""Prepares a loaded model for the passes or for inspection."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.data.dataset import Dataset
from surgery.data.profile import Range
from surgery.data.samples import inputs_of
from surgery.errors import SurgeryError, count, listing
from surgery.graph.constants import Array
from surgery.graph.interface import Interface, normalize
from surgery.graph.limits import check_sizes
from surgery.graph.shapes import dynamic_inputs, fits, infer_shapes, pin_shapes, show
from surgery.graph.sizes import false_batch, impossible_reshape, lost_batch, obstacle_at
from surgery.report import Observer


def prepare(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], observer: Observer, data: str | None = None
) -> Interface:
    """Checks the graph, pins its inputs and infers its shapes. Returns the interface that must be kept.

    The first sample in `data` pins the inputs that `shapes` leaves dynamic.
    """
    if listed := normalize(model):
        observer.notice(
            f"{count(len(listed), 'initializer')} also listed as input ({listing(listed, 3)}) "
            "will be constant, as in TensorRT."
        )
    declared = Interface.of(model)
    infer_shapes(model)
    sizes = pin_shapes(model, shapes) if shapes else None
    if data is not None and (sample := _first_sample(model, data)):
        sizes = {**(sizes or {}), **pin_shapes(model, {name: array.shape for name, array in sample.items()})}
    if sizes is not None:
        infer_shapes(model)
        declared = replace(declared, inputs=Interface.of(model).inputs, pinned=sizes)
    check_sizes(model)
    check_pinned_sizes(model, declared)
    outputs = {output.name or "": output.shape for output in declared.outputs if output.shape is not None}
    if why := lost_batch(model.graph, outputs, sizes or {}) or false_batch(model, outputs):
        observer.notice(
            f"The batch only looks dynamic: {why}. Pin a batch of 1 with --shape, or export the model again."
        )
    return declared


def check_pinned_sizes(model: ir.Model, interface: Interface) -> None:
    """Rejects pinned shapes that the model's inputs allow but that its graph cannot run."""
    if interface.pinned is not None and (why := impossible_reshape(model.graph)):
        raise SurgeryError(
            f"The model cannot run at the pinned shapes: {why}. A size that it declares as dynamic is fixed inside "
            "it. Pin the sizes that it was exported with, or export it again."
        )


def profile_shapes(model: ir.Model, profile: Mapping[str, Range]) -> dict[str, dict[str, Sequence[int]]]:
    """Returns the input shapes by "min", "opt" and "max". Entries that fit no input are for the build to reject."""
    inputs = {value.name: value.shape for value in dynamic_inputs(model)}
    ranges = {k: v for k, v in profile.items() if k in inputs and fits(inputs[k], v.min) and fits(inputs[k], v.max)}
    return {
        bound: {name: getattr(each, bound) for name, each in ranges.items()} for bound in Range.model_fields if ranges
    }


def check_profile(model: ir.Model, profile: Mapping[str, Range]) -> None:
    for bound, shapes in profile_shapes(model, profile).items():
        if why := obstacle_at(model, shapes):
            sizes = listing(f"'{name}' as {show(shape)}" for name, shape in shapes.items())
            raise SurgeryError(
                f"The model cannot run the profile's {bound}, {sizes}: {why}. "
                "Narrow the profile, or export the model again with those sizes dynamic."
            )


def _first_sample(model: ir.Model, data: str) -> Mapping[str, Array]:
    with contextlib.closing(Dataset(data)) as dataset:
        return {} if dataset.holds_images else next(dataset.read(inputs_of(model)))  # images differ in size
