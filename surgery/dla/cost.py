"""The one cost model: the estimated time of a layer on each device. Every choice and every figure comes from it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from surgery.dla.fusion import Layer, dla_layers
from surgery.dla.int8 import not_in_int8
from surgery.dla.target import Target
from surgery.dla.work import (
    BYTES,
    Precision,
    Work,
    cpu_work,
    dla_work,
    elements,
    gpu_work,
    padded_elements,
    reformat_work,
)
from surgery.graph.constraints import KEEP_FP16, KEEP_FP32
from surgery.graph.nodes import PRODUCTS, is_op, label, operand
from surgery.graph.shapes import static_shape

Bound = Literal["macs", "elements", "shuffle", "memory", "overhead", "steps"]
_NODE_SECONDS = 1e-12  # only so that fewer nodes win a tie
BY_TABLE = ("Sigmoid", "Tanh")
_GPU_INT8 = frozenset({*PRODUCTS, "MaxPool", "AveragePool", "Concat", "Split", "Resize"})


class Time(NamedTuple):
    seconds: float
    bound: Bound  # what takes the largest part of it
    work: Work
    waiting: float = 0.0  # the part in which the GPU only waits, so that other work can use it


@dataclass(frozen=True)
class CostModel:
    """The times of a build for this target at this precision. A node's own precision follows from its constraints."""

    target: Target
    precision: Literal["fp16", "int8"] = "fp16"
    gpu_precision: Precision = "fp16"  # of the layers on the GPU, which a conversion for the DLA leaves in FP16
    fp16_nodes: frozenset[str] = frozenset()  # the names of further nodes that stay out of INT8
    fp32_nodes: frozenset[str] = frozenset()  # and of those whose type keeps them in FP32
    reformats: bool = True  # with GPU fallback, the GPU converts each tensor that enters or leaves a loadable

    def dla_precision_of(self, node: ir.Node) -> Precision:
        if self.precision == "fp16":
            return "fp16"
        # Sigmoid and Tanh compute in FP16, but on an INT8 tensor the measurements fit the INT8 rates better.
        if is_op(node, *BY_TABLE) and not KEEP_FP16.get(node):
            if (producer := operand(node).producer()) is None or is_op(producer, *BY_TABLE):
                return "int8"
            node = producer
        return "fp16" if self._stays_fp16(node) or not_in_int8(node, self.target) else "int8"

    def gpu_precision_of(self, node: ir.Node) -> Precision:
        if KEEP_FP32.get(node) or label(node) in self.fp32_nodes:
            return "fp32"
        if self.gpu_precision == "int8" and (node.op_type not in _GPU_INT8 or self._stays_fp16(node)):
            return "fp16"
        return self.gpu_precision

    def _stays_fp16(self, node: ir.Node) -> bool:
        return KEEP_FP16.get(node) is not None or label(node) in self.fp16_nodes

    def dla_layers(self, nodes: Iterable[ir.Node]) -> list[Layer]:
        return dla_layers(list(nodes), self.dla_precision_of)

    def dla_time(self, layer: Sequence[ir.Node]) -> Time:
        precision = self.dla_precision_of(layer[0])
        return self.dla_time_of(dla_work(layer, precision), precision)

    def gpu_time(self, layer: Sequence[ir.Node]) -> Time:
        precision = self.gpu_precision_of(layer[0])
        return self.gpu_time_of(gpu_work(layer, precision), precision)

    def cpu_time(self, node: ir.Node) -> Time:
        return self._cpu_time_of(cpu_work(node))

    def packing_time(self, value: ir.Value) -> Time:
        """The CPU converts a tensor between a loadable's packed format and the plain one of a CPU part."""
        return self._cpu_time_of(Work(elements=elements(value)))

    def _cpu_time_of(self, work: Work) -> Time:
        rates = self.target.rates
        parts: dict[Bound, float] = {
            "memory": work.bytes / rates.cpu_bytes_per_second,
            "macs": work.macs / rates.cpu_macs_per_second,
            "elements": work.elements / rates.cpu_elements_per_second,
        }
        return _longest(parts, work, rates.cpu_node_seconds)

    def dla_time_of(self, work: Work, precision: Precision) -> Time:
        """The DLA's units work at the same time, so the busiest one sets a layer's time."""
        rates, (mac_rate, element_rate) = self.target.rates, self._dla_rates[precision]
        parts: dict[Bound, float] = {
            "memory": work.bytes / (rates.dla_bytes_per_second * self.target.module.dla_memory_factor),
            "macs": work.macs / mac_rate,
            "elements": work.elements / element_rate,
            "shuffle": self.shuffle_seconds(work.shuffled),
        }
        return _longest(parts, work, rates.dla_layer_seconds)

    def gpu_time_of(self, work: Work, precision: Precision) -> Time:
        rates, factor = self.target.rates, self.target.module.gpu_factor
        parts: dict[Bound, float] = {
            "memory": work.bytes / (rates.gpu_bytes_per_second * factor),
            "macs": work.macs / self._gpu_mac_rate(precision),
        }
        busy = _longest(parts, work, rates.gpu_launch_seconds)
        waiting = work.steps * rates.gpu_launch_seconds
        return Time(busy.seconds + waiting, "steps" if waiting > busy.seconds else busy.bound, work, waiting)

    def dla_seconds(self, nodes: Iterable[ir.Node]) -> float:
        """Returns the time of these nodes inside a DLA subgraph. They must be in an order in which they can run."""
        return sum(self.dla_time(layer).seconds + _NODE_SECONDS * len(layer) for layer in self.dla_layers(nodes))

    def shuffle_seconds(self, elements: int) -> float:
        """Returns the DLA's time for a Transpose that writes this many elements, padding included."""
        return elements / (self.target.rates.dla_shuffled_elements_per_second * self._clock)

    def elementwise_seconds(self, shape: Sequence[int]) -> float:
        """Returns the DLA's time for one pass over a tensor of this shape, without the layer's own overhead."""
        size = padded_elements(shape, self.precision)
        return self.dla_time_of(Work(0, size, 0, 2 * size * BYTES[self.precision], 0), self.precision).seconds

    def conversion_time(self, value: ir.Value) -> Time:
        """Converting a tensor between INT8 and FP16 on the DLA is taken to be a layer that only moves its bytes."""
        size = sum(padded_elements(static_shape(value) or (), each) * BYTES[each] for each in ("fp16", "int8"))
        return self.dla_time_of(Work(0, 0, 0, size, 1), "int8")

    def reformat_time(self, value: ir.Value) -> Time:
        return self.reformat_time_of(reformat_work(value))

    def reformat_time_of(self, work: Work) -> Time:
        rates = self.target.rates
        moving = work.bytes / (rates.transfer_bytes_per_second * self.target.module.gpu_factor)
        return _longest({"memory": moving}, work, rates.gpu_launch_seconds)

    @property
    def start_seconds(self) -> float:
        """The time that a loadable adds, apart from its layers and from reformatting."""
        return self.target.rates.round_trip_seconds

    @property
    def gpu_price(self) -> float:
        """The latency that is worth as much as the same GPU time: how many times faster the GPU convolves."""
        ratio = self._gpu_mac_rate(self.gpu_precision) / self._dla_rates[self.precision][0]
        return max(ratio, self.target.rates.least_gpu_price)

    @functools.cached_property
    def _clock(self) -> float:
        return self.target.module.dla_mhz / self.target.rates.dla_mhz

    @functools.cached_property
    def _dla_rates(self) -> dict[Precision, tuple[float, float]]:
        """The MACs and the elements in a second, for each precision."""
        rates, clock = self.target.rates, self._clock
        fp16_macs = rates.dla_macs_per_second * self.target.module.dla_fp16_factor
        return {
            "fp16": (fp16_macs * clock, rates.dla_elements_per_second * clock),
            "int8": (rates.dla_int8_macs_per_second * clock, rates.dla_int8_elements_per_second * clock),
        }

    def _gpu_mac_rate(self, precision: Precision) -> float:
        return self.target.rates.gpu_macs_per_second * self.target.module.gpu_factor * BYTES["fp16"] / BYTES[precision]


def _longest(parts: dict[Bound, float], work: Work, launch_seconds: float) -> Time:
    bound, overhead = max(parts, key=parts.__getitem__), work.launches * launch_seconds
    return Time(parts[bound] + overhead, bound if parts[bound] >= overhead else "overhead", work)
