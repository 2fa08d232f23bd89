"""What a conversion optimizes for, and the user's bounds on it. Importing this does not import onnx."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

GoalName = Literal["auto", "fastest", "no-gpu"]
Fallback = Literal["gpu", "cpu"]  # the device that runs what the DLA does not


@dataclass(frozen=True)
class Objective:
    goal: GoalName = "auto"
    max_latency: float | None = None  # in milliseconds. Under `auto`, the least GPU time within it is sought
    max_gpu_nodes: int | None = None  # this bound and the next outrank the estimate
    max_segments: int | None = None

    @property
    def fallback(self) -> Fallback:
        return "cpu" if self.goal == "no-gpu" else "gpu"

    @property
    def has_bounds(self) -> bool:
        return self.max_gpu_nodes is not None or self.max_segments is not None

    def allows(self, gpu_nodes: int, segments: int) -> bool:
        """Whether a placement is within the bounds. A bound on the segments also asks for at least one."""
        few_nodes = self.max_gpu_nodes is None or gpu_nodes <= self.max_gpu_nodes
        return few_nodes and (self.max_segments is None or min(self.max_segments, 1) <= segments <= self.max_segments)
