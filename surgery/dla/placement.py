"""The records of a predicted placement: each node's device, and the subgraphs that follow from those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from surgery.reasons import Code, Reason

Processor = Literal["dla", "gpu", "cpu"]
Device = Literal[Processor, "io", "unknown"]  # an "io" node is a cast or reshape that only adapts an input or output


@dataclass(frozen=True)
class Place:
    name: str
    op: str
    device: Device
    reason: Reason | None = None  # why it is not on the DLA
    pinned: bool = False  # the build needs a device constraint for it, or TensorRT might choose the DLA
    caveat: Reason | None = None  # a known risk for a node that is on the DLA

    @property
    def folded(self) -> bool:
        return self.is_due_to(Code.FOLDED)

    @property
    def is_off_by_choice(self) -> bool:
        """Whether the DLA could run the node, and the user or the estimate has kept it off."""
        return self.pinned and not self.is_due_to(Code.REJECTED)

    @property
    def falls_back(self) -> bool:
        return self.device in ("gpu", "cpu")

    def is_due_to(self, *codes: Code) -> bool:
        return self.reason is not None and self.reason.code in codes


@dataclass(frozen=True)
class Subgraph:
    """Nodes that one device runs without waiting for another. TensorRT compiles a DLA subgraph into a loadable."""

    device: Processor
    nodes: tuple[ir.Node, ...]
    stage: int  # the number of DLA subgraphs on the longest path to it, itself included


@dataclass(frozen=True)
class Placement:
    """A partition that refers to nodes by name, so it outlives the graph. It is predicted, not confirmed on a DLA."""

    target: str
    nodes: tuple[Place, ...]  # a node that TensorRT folds away has its consumer's device
    segments: int  # the most DLA subgraphs on any path from an input to an output
    dla_mac_share: float  # of the MACs that can be counted
    loadables: tuple[tuple[str, ...], ...] = ()  # the names of the nodes in each DLA subgraph
    uncounted: tuple[str, ...] = ()  # the names of the nodes whose MACs are not known

    def on(self, device: Device) -> list[Place]:
        return [place for place in self.nodes if place.device == device and not place.folded]

    def off_the_dla(self) -> list[Place]:
        return [*self.on("gpu"), *self.on("cpu")]

    def summary(self) -> dict[str, Any]:
        nodes = [
            {"name": place.name, "op": place.op, "device": place.device}
            | ({"reason": place.reason.text, "evidence": place.reason.evidence} if place.reason else {})
            for place in self.nodes
        ]
        share = min(round(self.dla_mac_share, 4), 0.9999) if self.dla_mac_share < 1 else 1.0
        figures: dict[str, Any] = {"segments": self.segments, "dla_mac_share": share}
        figures |= {"uncounted_nodes": list(self.uncounted)} if self.uncounted else {}
        return {"predicted": True, "target": self.target, **figures, "nodes": nodes, "loadables": len(self.loadables)}
