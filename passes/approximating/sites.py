"""The types of the approximate pass: a site that could be approximated, and the approximation that replaces it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.passes.lowering.builder import LoweringBuilder

Span = tuple[float, float]
Build = Callable[[LoweringBuilder, ir.Value], ir.Value]


@dataclass(frozen=True)
class Approximation:
    """Layers that the DLA supports, with the range over which they hold and their error there."""

    build: Build
    made_of: str
    range: Span
    error: float  # in FP16, over every FP16 number in the range, as a share of max(|exact result|, floor)
    floor: float


@dataclass(frozen=True)
class Requirements:
    """What an approximation must achieve, and what the samples showed."""

    tolerance: float
    margin: float
    measured: Span | None
    unmeasured: str  # why there is no measurement, if there is none, and how to get one
    proven: Callable[[], Span]  # the bounds that the site's source keeps for every input. They may be infinite
    precision: str  # in which the DLA's layers will be built: "fp16" or "int8"
    peak: float  # the largest magnitude that the samples gave the source, or the deviation's tensor. 0 if unmeasured

    @property
    def needs_a_range(self) -> str:
        return f"its approximation holds only over a range, and {self.unmeasured}"


@dataclass(frozen=True)
class Deviation:
    """The root mean square along some axes of a view of a tensor."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    centred: bool  # the mean is subtracted first


@dataclass(frozen=True, eq=False)
class Site:
    """Nodes that one approximation can replace. It refers to tensors by name, as it is applied to graph copies."""

    function: str
    nodes: Sequence[ir.Node]  # the first one produces the result
    source: str  # the approximation's input
    choose: Callable[[Requirements], Approximation]  # may raise MatchFailure
    deviation: Deviation | None = None  # if set, the range is that of this deviation, and not of the source
    finish: Build = lambda _, y: y  # exact layers that follow, and read the first node's other inputs

    @property
    def result(self) -> str:
        return self.nodes[0].outputs[0].name or ""
