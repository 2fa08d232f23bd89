"""The decisions of an INT8 run. They use names, so they can be stored and applied to a copy or a part of the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from surgery.dla.target import Target
from surgery.graph.cutting import tensors_by_name
from surgery.graph.names import Names
from surgery.graph.nodes import label
from surgery.graph.shapes import infer_shapes
from surgery.graph.snapshot import Snapshot
from surgery.quant.explicit import write_qdq
from surgery.quant.layers import find_layers
from surgery.quant.scheme import Scheme
from surgery.quant.weights import correct_bias, is_correctable
from surgery.reasons import Reason
from surgery.verify.accuracy import Accuracy, Goal


@dataclass(frozen=True)
class Simulation:
    """The simulated accuracy of INT8, compared with the original model. It has not been confirmed on a DLA."""

    data: str  # "held-out data", "test data", "calibration data", "data" or "noise"
    samples: int
    goal: Goal
    outputs: Accuracy
    layers: dict[str, float]  # signal-to-noise in decibels, at each layer's result

    def summary(self) -> dict[str, Any]:
        goal = {key: bound for key, bound in asdict(self.goal).items() if bound is not None}
        about = {"simulated": True, "data": self.data, "samples": self.samples, "goal": goal}
        return about | asdict(self.outputs) | {"layers": {name: round(snr, 2) for name, snr in self.layers.items()}}


@dataclass(frozen=True)
class Quantization:
    explicit: bool  # the model holds the scales as Q/DQ. Otherwise a build needs the calibration cache
    scales: dict[str, float]  # by tensor
    int8_nodes: tuple[str, ...]
    fp16_nodes: tuple[str, ...] = ()  # the nodes that a build with the cache must keep out of INT8
    left_out: dict[str, Reason] = field(default_factory=dict)  # why a layer that might have been in INT8 is not
    mac_share: float = 0.0  # the fraction of the model's MACs that run in INT8
    simulation: Simulation | None = None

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
        """Corrects the biases of the INT8 layers, and writes the Q/DQ nodes if the target needs them."""
        names, chosen = Names.of(model.graph), set(self.int8_nodes)
        for node in model.graph:
            if label(node) in chosen and is_correctable(node):
                correct_bias(node, names)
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
