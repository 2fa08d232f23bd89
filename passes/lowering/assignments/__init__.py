"""Lowers assignments to slices of a tensor, as in a cost volume that is filled one disparity at a time.

Exporters write each as a ScatterND or ScatterElements of the whole tensor. They are replaced together, by joining the
blocks that end up in the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from surgery.dla.support import DLA_TYPES
from surgery.graph.annotations import propagate
from surgery.graph.constants import Array
from surgery.graph.nodes import is_op, operand
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.assignments.tracing import SCATTERS, Tracer
from surgery.passes.lowering.builder import LoweringBuilder, lowering
from surgery.passes.lowering.volumes.planes import DEPTH_FIRST, RANK

_BLOCKS_PER_ASSIGNMENT = 16
_IRREGULAR = "what it writes is not a few whole blocks"


@lowering(*SCATTERS, "Transpose", any_rank=True, any_type=True, when="always")
def assignments_as_a_concat(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
    """A series of assignments to slices, with constant indices, becomes Concats of the blocks that they leave. What is
    left of a constant fill becomes padding.
    """
    tracer, result = Tracer(b), node.outputs[0]
    last = operand(node).producer() if is_op(node, "Transpose") else node
    if result.dtype not in DLA_TYPES or not tracer.assigns(last) or tracer.is_internal(result):
        return None
    consumers = result.consumers()
    if last is node and not result.is_graph_output():
        if all(is_op(each, "Transpose") and tracer.moves(each) for each in consumers):
            return None  # an exporter moves the sliced axis to the front and back, so the Transpose is the last step
    steps = tracer.steps_to(result)
    scatters = [each.op_type for each in steps if is_op(each, *SCATTERS)]
    if scatters == ["ScatterElements"]:
        return None  # it has a rule of its own
    numbers = tracer.traced(steps)
    owners = np.where(numbers < 0, numbers, np.searchsorted(tracer.starts, numbers, "right").astype(np.int32) - 1)
    need(owners.max() >= 0, "its result is constant")
    built = _joined(tracer, numbers, owners, iter(range(_BLOCKS_PER_ASSIGNMENT * len(scatters))))
    for each in tracer.folded:  # a new Concat inherits from any that dies, but is no part of the indices
        propagate(node, each)
    return built


def _joined(tracer: Tracer, numbers: Array, owners: Array, allowance: Iterator[int]) -> ir.Value:
    """Builds the tensor with these elements. `owners` has the index of each one's source, or the number of its fill."""
    b, axes = tracer.b, DEPTH_FIRST if numbers.ndim == RANK else range(numbers.ndim)
    axis, cuts = next(((axis, cuts) for axis in axes if (cuts := _cuts(numbers, owners, axis))), (0, []))
    if not cuts:
        need(next(allowance, None) is not None, _IRREGULAR)
        return _block(tracer, numbers, int(owners.flat[0]))

    def padded(x: ir.Value, fill: Array, side: int) -> ir.Value:
        need(fill.min() == fill.max(), _IRREGULAR)
        pads = np.zeros((2, numbers.ndim), np.int64)
        pads[side, axis] = fill.shape[axis]
        return b.Pad(x, pads.ravel(), b.numbers(tracer.fills[-1 - int(fill.flat[0])], x))

    parts, leading = list[ir.Value](), list[Array]()
    for own, whose in zip(np.split(numbers, cuts, axis), np.split(owners, cuts, axis), strict=True):
        if whose.max() >= 0:
            parts.append(_joined(tracer, own, whose, allowance))
        elif parts:
            parts[-1] = padded(parts[-1], whose, 1)
        else:
            leading.append(whose)
    for fill in reversed(leading):
        parts[0] = padded(parts[0], fill, 0)
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=axis)


def _cuts(numbers: Array, owners: Array, axis: int) -> list[int]:
    """Returns the positions along an axis at which some element changes its source, or starts over in it."""
    slabs = itertools.pairwise(zip(np.moveaxis(numbers, axis, 0), np.moveaxis(owners, axis, 0), strict=True))
    return [
        position
        for position, ((before, theirs), (after, own)) in enumerate(slabs, 1)
        if (theirs != own).any() or ((after <= before) & (own >= 0)).any()
    ]


def _block(tracer: Tracer, numbers: Array, owner: int) -> ir.Value:
    """Builds elements of one source as a Slice of it."""
    source, places = tracer.sources[owner], numbers.ravel() - tracer.starts[owner]
    shape = sizes_of(source)
    first, last = (np.unravel_index(places[end], shape) for end in (0, -1))
    spans = {axis: (int(start), int(stop) + 1) for axis, (start, stop) in enumerate(zip(first, last, strict=True))}
    box = np.ravel_multi_index(np.ix_(*(np.arange(*span) for span in spans.values())), shape) if shape else 0
    need(np.array_equal(np.ravel(box), places), _IRREGULAR)
    return tracer.b.reshaped(tracer.b.cropped(source, spans), numbers.shape)
