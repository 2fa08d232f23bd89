"""Layout assignment: brings tensors to rank 4 by choosing where each op's axes go, then rebuilding each op once.

An op is rebuilt between shuffles. The shuffles between neighbours that share a layout cancel, and the rule
`shuffles_in_rank_4` removes them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.builder import Lowering, LoweringBuilder, lowering
from surgery.passes.lowering.layout.layouts import Layout, from_physical
from surgery.passes.lowering.layout.ops import DESCRIBED
from surgery.passes.lowering.layout.unsupported_ops import FOREIGN, describe_for, has_a_layout


def in_layouts(layouts: Mapping[ir.Node, Layout]) -> Lowering:
    @lowering(*dict.fromkeys((*DESCRIBED, *FOREIGN)), when="always", any_rank=True)
    def brought_to_rank_4(b: LoweringBuilder, node: ir.Node) -> list[ir.Value] | None:
        """Tensors of any other rank, and NHWC ones, get a rank-4 layout. Conv1d and 1-D pools become 2-D, and Gemm and
        MatMul with constant weights become Conv.
        """
        if not has_a_layout(node, b.dla):
            return None
        op = describe_for(node, b.dla)  # its MatchFailure tells the user why the op has no layout
        if node not in layouts or op.is_in(layouts[node]):
            return None
        layout = layouts[node]
        results = list(zip(op.emit(b, layout), node.outputs, op.outputs, strict=False))
        need(
            all(static_shape(new) == layout.physical(shape) for new, _, shape in results),
            "runtimes disagree on its shape",
        )
        return [b.reshaped(from_physical(b, new, shape, layout), sizes_of(old)) for new, old, shape in results]

    return replace(brought_to_rank_4, lifts=True)
