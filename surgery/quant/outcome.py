"""The decisions of an INT8 run. They use names, so they can be stored and applied to a copy or a part of the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from surgery.dla.latency import rounded
from surgery.dla.target import Target
from surgery.graph.cutting import tensors_by_name
from surgery.graph.names import Names
from surgery.graph.nodes import label
from surgery.graph.shapes import infer_shapes
from surgery.graph.snapshot import Snapshot
from surgery.quant.explicit import write_qdq
from surgery.quant.layers import find_layers
from surgery.quant.scheme import Scheme
from surgery.quant.weights import Fitted
from surgery.reasons import Reason
from surgery.verify.accuracy import Accuracy, Goal


@dataclass(frozen=True)
class Tradeoff:
    """The simulated accuracy and the estimated latency with this many layers from the top of the ranking in FP16."""

    fp16_layers: int
    latency_ms: float | None
    accuracy: Accuracy
    all_fp16: bool = False

    def summary(self) -> dict[str, Any]:
        figures = {each.name: round(each.value, 3) for each in self.accuracy.measures}
        figures |= {"snr": round(min(self.accuracy.snr.values()), 2)} if self.accuracy.snr else {}
        return {"fp16_layers": self.fp16_layers, "latency_ms": self.latency_ms and rounded(self.latency_ms)} | figures


@dataclass(frozen=True)
class Simulation:
    """The simulated accuracy of INT8, compared with the original model. It has not been confirmed on a DLA."""

    data: str  # "held-out data", "test data", "calibration data", "data" or "noise"
    samples: int
    goal: Goal
    outputs: Accuracy
    layers: dict[str, float]  # signal-to-noise in decibels, at each layer's result
    fp16_layers: int = 0  # which of the tradeoffs was chosen
    tradeoffs: Sequence[Tradeoff] = ()
    at_fault: Sequence[str] = ()  # the layers that add the most noise, if INT8 alone misses the goal

    def summary(self) -> dict[str, Any]:
        about = {"simulated": True, "data": self.data, "samples": self.samples, "goal": self.goal.bounds}
        about |= self.outputs.summary() | {"layers": {name: round(snr, 2) for name, snr in self.layers.items()}}
        about |= {"at_fault": list(self.at_fault)} if self.at_fault else {}
        return about | {"fp16_layers": self.fp16_layers, "tradeoffs": [each.summary() for each in self.tradeoffs]}


@dataclass(frozen=True)
class Quantization:
    explicit: bool  # the model holds the scales as Q/DQ. Otherwise a build needs the calibration cache
    scales: dict[str, float]  # by tensor
    int8_nodes: tuple[str, ...]
    fp16_nodes: tuple[str, ...] = ()  # the nodes that a build with the cache must keep out of INT8
    left_out: dict[str, Reason] = field(default_factory=dict)  # why a layer that might have been in INT8 is not
    mac_share: float = 0.0  # the fraction of the model's MACs that run in INT8
    simulation: Simulation | None = None
    fitted: Mapping[str, Fitted] = field(default_factory=dict, repr=False, compare=False)  # by layer

    @property
    def reasons(self) -> dict[str, str]:
        return {name: reason.text for name, reason in self.left_out.items()}

    def summary(self) -> dict[str, Any]:
        return {
            "explicit": self.explicit,
            "mac_share": round(self.mac_share, 4),
            "fp16": self.reasons,
            "simulation": None if self.simulation is None else self.simulation.summary(),
        }

    def apply(self, model: ir.Model, target: Target) -> None:
        """Writes the fitted weights and biases of the INT8 layers, and the Q/DQ nodes if the target needs them."""
        names, chosen = Names.of(model.graph), set(self.int8_nodes)
        for node in model.graph:
            if (fitted := self.fitted.get(label(node))) is not None:
                fitted.apply(node, names)
        if self.explicit:
            write_qdq(model, named_scheme(model.graph, target, chosen, self.scales))


def with_qdq(snapshot: Snapshot, int8: Quantization, target: Target) -> Snapshot:
    """Returns a model made for a calibration cache with its scales and INT8 layers written as Q/DQ nodes instead."""
    model = snapshot.model()
    infer_shapes(model)
    write_qdq(model, named_scheme(model.graph, target, int8.int8_nodes, int8.scales))
    return Snapshot.of(model)


def named_scheme(graph: ir.Graph, target: Target, nodes: Collection[str], scales: Mapping[str, float]) -> Scheme:
    tensors, chosen = tensors_by_name(graph), set(nodes)
    layers = tuple(find_layers(graph, target, lambda node: label(node) in chosen))
    return Scheme(layers, {tensors[name]: scale for name, scale in scales.items() if name in tensors})
