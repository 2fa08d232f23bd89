"""How the inputs and outputs of a model that was adapted for the DLA differ from the original's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import onnx_ir as ir

from surgery.graph.shapes import show, static_shape


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...] | None
    dtype: str  # as NumPy names it

    def __str__(self) -> str:
        return f"{self.dtype} {'of a dynamic shape' if self.shape is None else show(self.shape)}"

    @classmethod
    def of(cls, value: ir.Value) -> TensorSpec:
        return cls(static_shape(value), "" if value.dtype is None else value.dtype.numpy().name)


@dataclass(frozen=True)
class AdaptedTensor:
    name: str
    original: TensorSpec
    model: TensorSpec
    engine: TensorSpec  # a weakly typed build can make an FP32 model's I/O tensor FP16


@dataclass(frozen=True)
class IoMapping:
    inputs: tuple[AdaptedTensor, ...]
    outputs: tuple[AdaptedTensor, ...]

    @property
    def halves(self) -> tuple[str, ...]:
        return tuple(each.name for each in (*self.inputs, *self.outputs) if each.model != each.engine)

    def bound_as(self, dtypes: Mapping[str, str]) -> IoMapping:
        """Returns the mapping with the types that a build's I/O formats give the engine."""
        inputs, outputs = (
            tuple(replace(p, engine=replace(p.engine, dtype=dtypes.get(p.name, p.engine.dtype))) for p in side)
            for side in (self.inputs, self.outputs)
        )
        return IoMapping(inputs, outputs)

    def unadapted(self) -> list[str]:
        """Returns the names of the I/O tensors that could not be made FP16 and rank 4, as the DLA needs."""
        tensors = (*self.inputs, *self.outputs)
        return [each.name for each in tensors if each.engine.dtype != "float16" or len(each.engine.shape or ()) != 4]

    def lines(self) -> Iterator[str]:
        for side, tensors in (("Input", self.inputs), ("Output", self.outputs)):
            for each in tensors:
                was = "as before" if each.engine == each.original else f"in place of {each.original}"
                yield f"{side} '{each.name}' of the engine is {each.engine}, {was}."

    def summary(self) -> dict[str, Any]:
        return asdict(self)
