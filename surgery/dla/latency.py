"""Estimates the latency of a partitioned model, layer by layer and in running order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import onnx_ir as ir

from surgery.dla.cost import Bound, CostModel, Time
from surgery.dla.fusion import COPIES, POINTWISE, gpu_layers
from surgery.dla.macs import macs_of
from surgery.dla.placement import Processor, Subgraph
from surgery.dla.work import Precision, Work
from surgery.graph.constants import live_reads
from surgery.graph.nodes import PRODUCTS, label, subgraphs, uses_of

Kind = Literal["layer", "start", "reformat", "conversion"]
UNMEASURED_ERROR = 3.0  # the least factor of the range, for a kind of layer whose time nobody has published
_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"})
_MEASURED = {  # alone, or as a noticeable part of a whole model
    "dla": (PRODUCTS - {"ConvTranspose"}) | POINTWISE | _POOLS | {"Softmax", "Concat", "Resize"},
    "gpu": PRODUCTS | POINTWISE | _POOLS | COPIES | {"Softmax", "Resize", "Transpose", "LayerNormalization"},
}


@dataclass(frozen=True)
class LayerTime:
    """A fused layer, the start of a loadable, or the reformatting of a tensor at its edge or to another precision."""

    name: str
    op: str
    device: Processor
    ms: float
    bound: Bound
    error: float  # the factor by which `ms` may be too high or too low
    kind: Kind = "layer"
    precision: Precision | None = None
    fused: tuple[str, ...] = ()  # the names of the further nodes in the layer
    work: Work = field(default_factory=Work)

    def seconds_at(self, costs: CostModel) -> float:
        """Returns the time of the same work on the DLA or the GPU at other rates."""
        if self.precision is None:
            return costs.start_seconds if self.kind == "start" else costs.reformat_time_of(self.work).seconds
        return (costs.dla_time_of if self.device == "dla" else costs.gpu_time_of)(self.work, self.precision).seconds

    def summary(self) -> dict[str, Any]:
        keys = {"name": self.name, "op": self.op, "device": self.device, "ms": rounded(self.ms), "bound": self.bound}
        fused = {"fused": list(self.fused)} if self.fused else {}
        return keys | ({"precision": self.precision} if self.precision else {}) | fused


@dataclass(frozen=True)
class Estimate:
    """The estimated time of one inference. The devices take turns, so the times of the layers add up."""

    costs: CostModel
    layers: tuple[LayerTime, ...]  # in running order
    uncounted: tuple[str, ...] = ()  # the nodes whose work is not known, so that only a part of it is counted

    @functools.cached_property
    def latency_ms(self) -> float:
        return sum(layer.ms for layer in self.layers)

    @functools.cached_property
    def gpu_ms(self) -> float:
        return sum(layer.ms for layer in self.layers if layer.device == "gpu")

    @property
    def dla_ms(self) -> float:
        return sum(layer.ms for layer in self.layers if layer.device == "dla")

    @property
    def cpu_ms(self) -> float:
        return sum(layer.ms for layer in self.layers if layer.device == "cpu")

    @property
    def range(self) -> tuple[float, float]:
        return sum(each.ms / each.error for each in self.layers), sum(each.ms * each.error for each in self.layers)

    @property
    def loadables(self) -> int:
        return sum(layer.kind == "start" for layer in self.layers)

    @property
    def precision(self) -> Precision:
        """That of the build, unless the model's types keep every layer in FP32."""
        return "fp32" if {layer.precision for layer in self.layers} == {"fp32"} else self.costs.precision

    @property
    def has_gpu_layers(self) -> bool:
        return any(layer.device == "gpu" and layer.kind == "layer" for layer in self.layers)

    def scaled_to(self, latency_ms: float) -> Estimate:
        factor = latency_ms / self.latency_ms if self.latency_ms else 1
        return replace(self, layers=tuple(replace(layer, ms=layer.ms * factor) for layer in self.layers))

    def summary(self) -> dict[str, Any]:
        figures = {"latency_ms": rounded(self.latency_ms), "range": list(map(rounded, self.range))}
        on_cpu = {"cpu_ms": rounded(self.cpu_ms)} if self.cpu_ms else {}
        return figures | {"gpu_ms": rounded(self.gpu_ms), **on_cpu, "loadables": self.loadables}


def rounded(ms: float) -> float:
    """Returns a time as files hold it, with four significant digits."""
    return float(f"{ms:.4g}")


def estimate(running_order: Sequence[Subgraph], costs: CostModel) -> Estimate:
    """`running_order` holds the subgraphs of all devices, without the I/O adapters, which cost nothing."""
    layers, uncounted, loadables = list[LayerTime](), list[str](), 0
    on_cpu = {node for each in running_order if each.device == "cpu" for node in each.nodes}
    for subgraph in running_order:
        if subgraph.device == "dla":
            loadables += 1
            layers += _in_a_loadable(subgraph, costs, loadables, on_cpu)
            continue
        if subgraph.device == "cpu":
            timed = (([node], costs.cpu_time(node)) for node in subgraph.nodes)
        else:
            timed = ((layer, costs.gpu_time(layer)) for layer in gpu_layers(subgraph.nodes))
        layers += (_layer(layer, subgraph.device, time, costs) for layer, time in timed if time.seconds)
        uncounted += (label(node) for node in subgraph.nodes if subgraphs(node) or not macs_of(node).known)
    return Estimate(costs, tuple(layers), tuple(uncounted))


def _in_a_loadable(subgraph: Subgraph, costs: CostModel, number: int, on_cpu: set[ir.Node]) -> Iterator[LayerTime]:
    rates = costs.target.rates

    def reformatted(values: Iterable[ir.Value], direction: str) -> Iterator[LayerTime]:
        for value in values:
            device: Processor
            if not on_cpu.isdisjoint(value.consumers() if direction == "out of" else [value.producer()]):
                device, time, error = "cpu", costs.packing_time(value), rates.cpu_error
            elif costs.reformats:
                device, time, error = "gpu", costs.reformat_time(value), rates.dla_error
            else:
                continue
            name = f"{value.name} {direction} loadable {number}"
            yield LayerTime(name, "Reformat", device, time.seconds * 1e3, time.bound, error, "reformat", work=time.work)

    inputs, outputs = edges_of(subgraph.nodes)
    yield from reformatted(inputs, "into")
    yield LayerTime(
        f"loadable {number}", "Start", "dla", costs.start_seconds * 1e3, "overhead", rates.dla_error, "start"
    )
    inside = set(subgraph.nodes)
    for layer in costs.dla_layers(subgraph.nodes):
        if (time := costs.dla_time(layer)).seconds:
            yield _layer(layer, "dla", time, costs)
        own = costs.dla_precision_of(layer[0])
        for value in layer[-1].outputs if costs.precision == "int8" else ():
            if others := {costs.dla_precision_of(node) for node in value.consumers() if node in inside} - {own}:
                time, name = costs.conversion_time(value), f"{value.name} to {others.pop().upper()}"
                ms, error = time.seconds * 1e3, max(rates.dla_error, UNMEASURED_ERROR)
                yield LayerTime(name, "Reformat", "dla", ms, time.bound, error, "conversion", "int8", work=time.work)
    yield from reformatted(outputs, "out of")


def _layer(nodes: Sequence[ir.Node], device: Processor, time: Time, costs: CostModel) -> LayerTime:
    first, rates, ms = nodes[0], costs.target.rates, time.seconds * 1e3
    if device == "cpu":
        return LayerTime(label(first), first.op_type, device, ms, time.bound, rates.cpu_error, work=time.work)
    precision = costs.dla_precision_of(first) if device == "dla" else costs.gpu_precision_of(first)
    error = rates.dla_error if device == "dla" else rates.gpu_error
    tiny_on_the_dla = device == "dla" and time.bound == "overhead"
    if first.domain or first.op_type not in _MEASURED[device] or tiny_on_the_dla or precision == "fp32":
        error = max(error, UNMEASURED_ERROR)
    fused = tuple(map(label, nodes[1:]))
    return LayerTime(label(first), first.op_type, device, ms, time.bound, error, "layer", precision, fused, time.work)


def edges_of(nodes: Sequence[ir.Node]) -> tuple[list[ir.Value], list[ir.Value]]:
    """Returns the computed tensors that enter this group of nodes, and those that leave it."""
    inside = set(nodes)
    inputs = dict.fromkeys(value for node in nodes for value in live_reads(node) if value.producer() not in inside)
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or any(consumer not in inside for consumer, _ in uses_of(value))
    ]
    return list(inputs), outputs
