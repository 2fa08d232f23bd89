"""One description of a build, which the script and the API both follow."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from surgery.dla.placement import full_precision_nodes, is_quantized
from surgery.dla.targets import Target
from surgery.graph.constants import HALVES
from surgery.graph.nodes import label
from surgery.graph.shapes import dynamic_inputs
from surgery.int8.outcome import Quantization


@dataclass(frozen=True)
class BuildPlan:
    target: Target
    use_dla: bool
    dla_core: int = 0
    gpu_nodes: tuple[str, ...] = ()  # pinned there; the rest go wherever TensorRT can put them
    fp32_nodes: tuple[str, ...] = ()  # a weakly typed build would otherwise be free to run them in FP16
    fp16: bool = False
    bf16: bool = False
    quantized: bool = False
    dynamic_inputs: tuple[str, ...] = ()
    int8: Quantization | None = None  # for a float model that is built with a calibration cache

    @property
    def precisions(self) -> dict[str, str]:
        """The layers whose type a weakly typed build must obey."""
        return dict.fromkeys(self.int8.fp16_nodes if self.int8 else (), "fp16") | dict.fromkeys(self.fp32_nodes, "fp32")

    @property
    def gpu_fallback(self) -> bool:
        return self.target.dla is not None and self.target.dla.gpu_fallback


def plan_build(
    model: ir.Model, target: Target, *, use_dla: bool, dla_core: int = 0,
    gpu_nodes: Collection[str] = (), fp32_nodes: Collection[str] = (), int8: Quantization | None = None,
) -> BuildPlan:  # fmt: skip
    int8 = None if int8 is None or int8.explicit else int8
    names = [label(node) for node in model.graph]
    fp32 = {*fp32_nodes, *map(label, full_precision_nodes(model, target))}
    types = {value.dtype for node in model.graph for value in node.outputs} & HALVES
    return BuildPlan(
        target,
        use_dla,
        dla_core,
        gpu_nodes=tuple(
            name for name in names if use_dla and (name in gpu_nodes or (name in fp32 and not target.strongly_typed))
        ),
        fp32_nodes=tuple(name for name in names if name in fp32 and not target.strongly_typed),
        fp16=use_dla or int8 is not None or ir.DataType.FLOAT16 in types,
        bf16=ir.DataType.BFLOAT16 in types,
        quantized=is_quantized(model) or int8 is not None,
        dynamic_inputs=tuple(value.name or "" for value in dynamic_inputs(model)),
        int8=int8,
    )
