"""Finds the tensors whose channels can be reordered together by reordering weights."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.graph.constants import live_inputs
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import attribute, is_op, uses_of
from surgery.graph.provenance import frozen_among
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.builder import NodeTest
from surgery.passes.lowering.channels.moves import Region, channels_of
from surgery.passes.lowering.channelwise import keeps_channels_apart


@dataclass(eq=False)
class Web:
    """Tensors that are connected by channelwise layers, and so must have their channels in one order."""

    channels: int
    values: dict[ir.Value, None] = field(default_factory=dict)
    layers: dict[ir.Node, None] = field(default_factory=dict)
    writers: list[ir.Node] = field(default_factory=list)  # convolutions, whose filters follow the order
    readers: list[ir.Node] = field(default_factory=list)  # convolutions, whose input channels follow it

    @property
    def grouped(self) -> list[ir.Node]:
        return [conv for conv in (*self.writers, *self.readers) if attribute(conv, "group", 1) > 1]

    def groups_of(self, channel: int) -> tuple[int, ...]:
        """Returns the channel's group in each convolution."""
        return tuple(channel * attribute(conv, "group") // self.channels for conv in self.grouped)


def web_of(start: ir.Value, region: Region, is_free: NodeTest) -> Web | None:
    """Returns the web of a tensor that enters or leaves the region, or None if anything else depends on its order."""
    web, pending = Web(channels_of(start)), [start]

    def joins(node: ir.Node | None, ends: list[ir.Node]) -> bool:
        if node is None or not is_free(node) or frozen_among(node.inputs):
            return False
        if keeps_channels_apart(node):
            web.layers[node] = None
            pending.extend(each for each in (*live_inputs(node), node.outputs[0]) if channels_of(each) > 1)
            return True
        ends.append(node)
        return is_op(node, "Conv") and has_constant_parameters(node) and len(sizes_of(node.outputs[0])) == 4

    leaves = start in region.results
    while pending:
        if (value := pending.pop()) in web.values:
            continue
        web.values[value] = None
        if value.is_graph_output() or web.channels == 1:
            return None
        if not (leaves and value is start) and not joins(value.producer(), web.writers):
            return None
        for reader, _ in uses_of(value):
            if not (value is start or not leaves if reader in region.nodes else joins(reader, web.readers)):
                return None
    return web
