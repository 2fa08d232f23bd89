"""One of the models that a split model consists of."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from surgery.dla.placement import Processor


@dataclass(frozen=True)
class Part:
    device: Processor
    model: ir.Model

    @property
    def inputs(self) -> list[str]:
        return [value.name or "" for value in self.model.graph.inputs]

    @property
    def outputs(self) -> list[str]:
        return [value.name or "" for value in self.model.graph.outputs]
