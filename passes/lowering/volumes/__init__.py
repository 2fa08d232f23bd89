"""Lowers 3-D layers, and the ops that connect them, to 2-D layers on the planes of each volume.

Each op is rebuilt by itself, and its planes are put together again as a volume. The next op takes the planes from
before those nodes, which then die. Any op that is not rebuilt here is left to layout assignment.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container

import onnx_ir as ir

from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import is_op, operand
from surgery.graph.provenance import is_frozen
from surgery.graph.rewrite import Replacement
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.builder import Lowering, LoweringBuilder, NodeTest, lowering
from surgery.passes.lowering.channelwise import POINTWISE
from surgery.passes.lowering.layout.ops import BROADCASTING, REDUCTIONS
from surgery.passes.lowering.volumes import convolving, planewise, separable
from surgery.passes.lowering.volumes.planes import DEPTH, RANK, Planes, volume_of

_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_REBUILT: dict[str, Callable[[LoweringBuilder, ir.Node], list[Planes] | None]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), convolving.convolution),
    **dict.fromkeys(("MaxPool", "AveragePool"), separable.pool),
    "Resize": separable.resize,
    **dict.fromkeys(POINTWISE, planewise.pointwise),
    "BatchNormalization": planewise.batchnorm,
    **dict.fromkeys(BROADCASTING, planewise.elementwise),
    "Concat": planewise.concat,
    **dict.fromkeys(("Slice", "Split", "Gather"), planewise.selection),
    "Pad": planewise.pad,
}


def volume_nodes(graph: ir.Graph, may_rewrite: NodeTest) -> set[ir.Node]:
    """Returns the 3-D layers, and the nodes that are connected to them through volumes and can work on planes."""

    def takes_planes(node: ir.Node) -> bool:
        if not is_op(node, *_REBUILT, *REDUCTIONS) or not may_rewrite(node):
            return False
        data = {*node.inputs[: not is_op(node, *BROADCASTING)], *node.outputs[: not is_op(node, *REDUCTIONS)]}
        return all(len(sizes_of(value)) == RANK for value in data)

    def is_a_layer(node: ir.Node) -> bool:
        if not is_op(node, *_WINDOWED, "Resize") or len(operand(node).shape or ()) != RANK or not takes_planes(node):
            return False
        before, after = (sizes_of(value)[DEPTH:] for value in (operand(node), node.outputs[0]))
        return is_op(node, *_WINDOWED) or all(map(operator.ne, before, after))  # a layout can hold two resized axes

    found = set(filter(is_a_layer, graph))
    pending = [node for node in found if has_constant_parameters(node) and not any(map(is_frozen, node.inputs))]
    while pending:
        node = pending.pop()
        for value in (value for value in (*node.inputs, *node.outputs) if value and len(value.shape or ()) == RANK):
            for other in (value.producer(), *value.consumers()):
                if other is not None and other not in found and takes_planes(other):
                    found.add(other)
                    pending.append(other)
    return found


def in_planes(nodes: Container[ir.Node]) -> Lowering:
    @lowering(*_REBUILT, *REDUCTIONS, when="always", any_rank=True)
    def volume_as_planes(b: LoweringBuilder, node: ir.Node) -> Replacement:
        """3-D convolutions, pools and Resizes, and the ops between them, become 2-D layers on a [volume's](#volumes)
        planes, which are stacked along the channels.
        """
        if node not in nodes:
            return None
        if is_op(node, *REDUCTIONS):
            return separable.reduction(b, node)
        if (results := _REBUILT[node.op_type](b, node)) is None:
            return None
        return [volume_of(b, planes, old) for planes, old in zip(results, node.outputs, strict=False)]

    return volume_as_planes
