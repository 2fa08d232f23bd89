"""Estimates the latency of a model as TensorRT will build it, and of the alternatives to that build."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from surgery.dla.comparison import Latency
from surgery.dla.cost import CostModel
from surgery.dla.devices import full_precision_nodes, is_quantized
from surgery.dla.partition import Partition
from surgery.graph.nodes import label
from surgery.graph.shapes import dynamic_inputs


@dataclass(frozen=True)
class BuildFlags:
    """What the build is told, as far as it changes the time. The devices are in the partition."""

    precision: Literal["fp16", "int8"] = "fp16"
    fp16_nodes: frozenset[str] = frozenset()  # the names of the nodes that an INT8 build keeps in FP16
    gpu_fallback: bool = True
    converted: bool = False  # only the DLA's layers have INT8 scales. Left to itself, trtexec gives all a scale
    fp16_follows: bool = False  # the model's float types are still to be converted

    @classmethod
    def of_a_conversion(cls, model: ir.Model, int8_nodes: Iterable[str], *, gpu_fallback: bool) -> BuildFlags:
        """Returns the flags for a converted model in which these nodes, and no others, are in INT8."""
        in_int8 = frozenset(int8_nodes)
        others = frozenset(map(label, model.graph)) - in_int8 if in_int8 else frozenset[str]()
        return cls("int8" if in_int8 else "fp16", others, gpu_fallback, converted=True)


def latency_of(
    model: ir.Model, found: Partition, build: BuildFlags, *, original: Latency | None = None, in_int8: bool = True
) -> Latency | None:
    """Returns the estimates for a model and its partition, or None if the shape of an input is not known.

    `original` are those of the export that the model was converted from. The GPU alone would run that export, and not
    the forms that were made for the DLA.
    """
    if dynamic_inputs(model):
        return None
    target, quantized = found.target, is_quantized(model)
    precision = "int8" if quantized and (target.dla is None or target.dla.int8) else build.precision
    typed = [] if quantized or build.fp16_follows else full_precision_nodes(model, strongly_typed=target.strongly_typed)
    has_gpu_scales = not build.converted or target.dla is None or (quantized and not target.strongly_typed)
    costs = CostModel(
        target,
        precision,
        gpu_precision=precision if has_gpu_scales else "fp16",
        fp16_nodes=build.fp16_nodes,
        fp32_nodes=frozenset(map(label, typed)),
        reformats=build.gpu_fallback,
    )
    result = found.estimate(costs)
    if original is None:
        alone = found.estimate_on_the_gpu(CostModel(target, precision, precision))
    else:
        alone = result if target.dla is None else original.gpu_only
    offers_int8 = in_int8 and precision == "fp16" and target.dla is not None and target.dla.int8 and result.loadables
    faster = found.estimate(replace(costs, precision="int8")) if offers_int8 else None
    if original is None:
        return Latency(result, alone, in_int8=faster)
    # A placement that was chosen to make FP16 fast may leave more to the GPU than INT8 needs to.
    price, offers = target.rates.least_gpu_price, filter(None, (faster, original.in_int8))
    faster = min(offers, key=lambda each: each.latency_ms + price * each.gpu_ms, default=None)
    return Latency(result, alone, original.result, faster, original.result.gpu_ms)
