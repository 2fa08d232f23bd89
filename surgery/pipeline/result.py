"""The result of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from surgery.dla.comparison import Latency
from surgery.dla.io import IoMapping
from surgery.dla.parts import Part
from surgery.dla.placement import Placement
from surgery.graph.constants import Array
from surgery.graph.snapshot import Snapshot
from surgery.quant.outcome import Quantization
from surgery.report import PassReport
from surgery.verify.record import Verification
from surgery.weights.freezing import Freezing

if TYPE_CHECKING:  # most runs need not load the code that reads images or logs
    from surgery.data.frames import CameraInput
    from surgery.deploy.audit.agreement import Audited
    from surgery.deploy.manifest import BoardRecord


@dataclass(frozen=True)
class Trace:
    """What is kept so that a result can be compared with its original after the run."""

    original: Snapshot  # with its shapes pinned
    reference: Snapshot  # what the result must compute: the original, unless a pass changed that on purpose
    samples: list[Mapping[str, Array]]  # the first few, for the reference


@dataclass(frozen=True)
class Result:
    model: ir.Model
    reports: list[PassReport]
    verification: Verification | None  # None if it was turned off
    placement: Placement  # predicted
    fp32_nodes: frozenset[str]  # those that the build must keep in FP32
    files: list[Path] = field(default_factory=list)  # what a pipeline wrote, the model first
    engine: Path | None = None
    parts: list[Part] = field(default_factory=list)  # the model as a chain, if it was split
    int8: Quantization | None = None
    frozen: Freezing | None = None  # if the run had `frozen` patterns
    ports: IoMapping | None = None  # if the inputs and outputs were adapted for the DLA
    trace: Trace | None = None
    audits: list[Audited] = field(default_factory=list)  # of a build on a board
    check_command: str | None = None  # checks the engine against the golden files
    latency: Latency | None = None  # estimated, unless an input has a dynamic shape
    cameras: list[CameraInput] = field(default_factory=list)  # the inputs that take frames
    board: BoardRecord | None = None  # what the board has shown, in a run with `on`
    learned_target: Path | None = None  # the target file of such a run

    @property
    def gpu_nodes(self) -> frozenset[str]:
        """The nodes that the build must keep on the GPU."""
        return frozenset(place.name for place in self.placement.nodes if place.pinned)

    @property
    def cpu_nodes(self) -> frozenset[str]:
        """The nodes of the CPU parts, under the goal no-gpu."""
        return frozenset(place.name for place in self.placement.on("cpu"))
