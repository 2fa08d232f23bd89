"""The annotations that say which node of an earlier graph a node was rewritten from."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.annotations import Annotation
from surgery.graph.nodes import is_op, label


@dataclass(frozen=True)
class Origin:
    index: int  # names need not be unique
    name: str
    op_type: str


SOURCE_NODE = Annotation[ir.Node, Origin]("surgery.source_node")  # as it was before the latest lowering
EXPANDED_FROM = Annotation[ir.Node, str]("surgery.expanded_from")  # the name of the op that it is an expansion of
MERGED_FROM = Annotation[ir.Node, tuple[str, ...]]("surgery.merged_from")  # the names of the layers that it merges
APPROXIMATES = Annotation[ir.Node, str]("surgery.approximates")  # the tensor's name; it was tested in FP16
IS_UNTRAINED = Annotation[ir.Node, bool]("surgery.is_untrained")  # as a Conv, it only moves or decodes values
FROM_FP32_OP = Annotation[ir.Node, bool]("surgery.from_fp32_op")  # TensorRT would compute that op in FP32


def reset_source_nodes(graph: ir.Graph) -> None:
    """Makes each node its own source."""
    for index, node in enumerate(graph):
        SOURCE_NODE.set(node, Origin(index, label(node), node.op_type))


def former_names(node: ir.Node) -> list[str]:
    """Returns the names of the nodes that this one was lowered, expanded or merged from."""
    origin = SOURCE_NODE.get(node)
    names = (origin and origin.name, EXPANDED_FROM.get(node), *(MERGED_FROM.get(node) or ()))
    return [name for name in names if name]


def is_part_of_fp32_op(node: ir.Node) -> bool:
    """Whether the node is part of an FP32 op, such as a norm's variance. Approximations are for FP16, so are not."""
    return bool(FROM_FP32_OP.get(node)) and APPROXIMATES.get(node) is None


def stands_for(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of these ops, or part of what one was rewritten into."""
    return is_op(node, *op_types) or ((origin := SOURCE_NODE.get(node)) is not None and origin.op_type in op_types)
