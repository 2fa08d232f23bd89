"""Finds, from the scales alone, the layers whose shared (tied) scales would ruin a tensor.

Tensors that share a scale in an INT8 layer all get the largest of their scales. A tensor whose own scale is a hundred
times smaller then keeps hardly a level. A simulation on real samples would notice; this is for runs without any.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from surgery.graph.nodes import is_op
from surgery.graph.scales import scale_factor
from surgery.quant.layers import Layer

MOST_WIDENING = 4  # the factor by which a tensor's scale may grow, which costs two of its eight bits


def harmful_ties(layers: Iterable[Layer]) -> Iterator[Layer]:
    """Yields the layers that must stay in FP16. Sharing is transitive, so each is checked with the layers before it."""
    groups: dict[ir.Value, set[ir.Value]] = {}
    for layer in layers:
        group = {member for value in layer.tied for member in groups.get(value, [value])}
        widest = max(map(scale_factor, group), default=0)
        if any(widest > MOST_WIDENING * scale_factor(member) and not _is_only_added(member) for member in group):
            yield layer
        else:
            groups |= dict.fromkeys(group, group)


def _is_only_added(value: ir.Value) -> bool:
    """Returns whether only a sum consumes it. A sum has its larger term's rounding anyway, so little is lost."""
    consumers = value.consumers()
    return len(consumers) == 1 and is_op(consumers[0], "Add", "Sub", "Sum")
