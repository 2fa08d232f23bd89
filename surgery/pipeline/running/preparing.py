"""A loaded model, made ready for the passes or for a look at it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.errors import count, listing
from surgery.graph.constants import Array
from surgery.graph.interface import Interface, normalize
from surgery.graph.limits import check_sizes
from surgery.graph.shapes import infer_shapes, pin_shapes
from surgery.report import Observer
from surgery.storage.dataset import Dataset
from surgery.storage.samples import inputs_of


def prepare(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], observer: Observer, data: str | None = None
) -> Interface:
    """Check the graph, pin its inputs and infer its shapes. Returns the interface that must be kept.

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
    return declared


def _first_sample(model: ir.Model, data: str) -> Mapping[str, Array]:
    with contextlib.closing(Dataset(data)) as dataset:
        return {} if dataset.holds_images else next(dataset.read(inputs_of(model)))  # images have no one size
