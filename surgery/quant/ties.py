"""Finds the layers whose tied scales would ruin a tensor, from the scales alone.

Tensors that an INT8 layer ties all take the largest scale among them. One whose own scale is a hundred times smaller
then keeps hardly a level. A simulation on real samples would notice that; this is for runs that have none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from surgery.graph.nodes import is_op
from surgery.graph.scales import SCALE
from surgery.quant.layers import Layer

MOST_WIDENING = 4  # of a tensor's scale, which costs it two of its eight bits


def harmful_ties(layers: Iterable[Layer]) -> Iterator[Layer]:
    """The layers that must stay in FP16. Ties add up along a chain of layers, so each is judged with those before."""
    groups: dict[ir.Value, set[ir.Value]] = {}
    for layer in layers:
        group = {member for value in layer.tied for member in groups.get(value, [value])}
        widest = max(map(_step, group), default=0)
        if any(widest > MOST_WIDENING * _step(member) and not _is_only_added(member) for member in group):
            yield layer
        else:
            groups |= dict.fromkeys(group, group)


def _step(value: ir.Value) -> float:
    scale = SCALE.get(value)
    return (scale and scale.step) or 0.0


def _is_only_added(value: ir.Value) -> bool:
    """A sum carries the rounding of its larger term anyway, so the smaller one loses little by sharing that scale."""
    readers = value.consumers()
    return len(readers) == 1 and is_op(readers[0], "Add", "Sub", "Sum")
