"""What the pass works with: a place that could be approximated, and the form that would replace it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from surgery.passes.lowering.builder import LoweringBuilder

Span = tuple[float, float]
Build = Callable[[LoweringBuilder, ir.Value], ir.Value]


@dataclass(frozen=True)
class Form:
    """Layers that the DLA has, and how far they can be trusted."""

    build: Build
    made_of: str
    range: Span
    error: float  # in FP16, over every FP16 number in the range, as a share of max(|exact result|, floor)
    floor: float
    is_ranged: bool = False  # it is a table of ramps


@dataclass(frozen=True)
class Demands:
    """What a form must achieve, and what the samples showed."""

    tolerance: float
    margin: float
    measured: Span | None
    unmeasured: str  # why there is no measurement, if there is none, and how to get one
    proven: Callable[[], Span]  # the bounds that the site's source keeps for every input. They may be infinite


@dataclass(frozen=True)
class Deviation:
    """The root mean square along some axes of a view of a tensor."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    centred: bool  # the mean is taken off first


def _as_it_is(_: LoweringBuilder, value: ir.Value) -> ir.Value:
    return value


@dataclass(frozen=True, eq=False)
class Site:
    """Tensors go by name, as the site is applied to copies of its graph."""

    function: str
    nodes: Sequence[ir.Node]  # those that it replaces. The first makes the result
    source: str  # the tensor that its form reads
    choose: Callable[[Demands], Form]  # may decline
    deviation: Deviation | None = None  # what the range is of, if not of the source itself
    finish: Build = _as_it_is  # exact layers after the form, which read the first node's other inputs

    @property
    def result(self) -> str:
        return self.nodes[0].outputs[0].name or ""
