"""Judging a trial of the lowering: which of its rewrites would better not have been made, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from surgery.dla import cost
from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.grouping import DlaSubgraph, group_nodes, unwanted
from surgery.dla.placement import io_adapters
from surgery.dla.support import ONE_BATCH, unsupported_reason
from surgery.graph.blocks import blocks_of
from surgery.graph.constants import FLOATS, is_weight, live_inputs, tensor_of
from surgery.graph.nodes import PRODUCTS, RECURRENT, VIEWS, is_op
from surgery.graph.origins import Origin, origin_of
from surgery.passes.lowering.builder import Test
from surgery.passes.lowering.layout.foreign import LIFTED_EVERYWHERE
from surgery.passes.lowering.rules import Lowerer
from surgery.passes.lowering.shuffles import SHUFFLES

_LAYERS = PRODUCTS | RECURRENT
_MASKS = ("Add", "Sub", "Mul", "Where", "Concat", "Pad")
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "Exp", "Relu", "Clip", "MaxPool", "ReduceMax", "Max")


def infinite(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that may read infinities from a mask. A form that multiplied those by 0 would give NaN."""
    carriers: set[ir.Node | None] = set()
    for node in graph:
        constants = (tensor_of(value) for value in node.inputs if value is not None and value.dtype in FLOATS)
        blocks = (block for each in constants if each is not None for block in blocks_of(each, any_order=True))
        fed = any(value.producer() in carriers for value in live_inputs(node))
        if fed and not is_op(node, *_BOUNDED):
            carriers.add(node)
            yield node
        elif is_op(node, *_MASKS) and any(np.isinf(block).any() for block in blocks):
            carriers.add(node)


def regrets(
    originals: Mapping[Origin, ir.Node], trial: Lowerer, untouched: Collection[ir.Node], wanted: Test
) -> dict[Origin, str]:
    """Each reason completes "stays on the GPU because ..."."""
    graph, opsets, dla = trial.model.graph, trial.model.opset_imports, trial.dla
    adapters = io_adapters(graph)
    made: dict[Origin, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if node not in untouched and not is_op(node, "Cast", *VIEWS) and (origin := origin_of(node)) is not None:
            made[origin].append(node)
    for origin in [origin for origin, nodes in made.items() if _is_lifted_for_free(originals[origin], nodes, adapters)]:
        del made[origin]
    refusals = {node: unsupported_reason(node, dla, opsets) for node in graph if node not in adapters}
    found: dict[Origin, str] = {}
    for origin, nodes in made.items():
        for node in nodes:  # a transpose that only leads to an op or from it may be on the GPU, as its reshape is
            if (why := refusals.get(node)) and (origin.op_type in SHUFFLES or not is_op(node, "Transpose")):
                found.setdefault(origin, trial.declines.get(node, _as(node, origin) + why.reason))
        if dla.gpu_fallback and not wanted(nodes[0]) and cost.seconds(nodes) > cost.allowance(originals[origin]):
            found.setdefault(origin, "its exact form on the DLA would cost more than the round trip that it saves")
    if not dla.gpu_fallback:
        return found

    on_dla = {
        node
        for node, why in refusals.items()
        if why is None and not trial.pinned(node) and origin_of(node) not in found
    }
    islands = group_nodes(graph, on_dla)
    rebatched = {origin_of(node) for node, why in refusals.items() if why and why.limit == ONE_BATCH}
    joining = {node for island in islands for node in _joining(island, adapters)}
    for origin, nodes in made.items():
        original = originals[origin]
        refused = unsupported_reason(original, dla, opsets) is not None
        brings_work = refused and origin.op_type in _LAYERS
        if (
            (refused or is_wrapped_in_shuffles(original))
            and not (brings_work or wanted(original))
            and joining.isdisjoint(nodes)
        ):
            reason = "it works along the batch" if origin in rebatched else "on the DLA it would join nothing"
            found.setdefault(origin, reason)
    for island, reason in unwanted(graph, islands, adapters, dla, wanted):
        for origin in map(origin_of, island.nodes):
            if origin is not None and origin in made:
                found.setdefault(origin, reason)
    return found


def _is_lifted_for_free(original: ir.Node, nodes: Sequence[ir.Node], adapters: Collection[ir.Node]) -> bool:
    """Whether a node that stays off the DLA got rank 4 with no shuffle beside it but the model's adapters."""
    quantized = any(is_weight(value) for value in live_inputs(original))
    if not quantized and not is_op(original, *LIFTED_EVERYWHERE):
        return False
    beside = (each for node in nodes for each in (*node.predecessors(), *node.successors()))
    return not any(is_op(each, *SHUFFLES) and each not in adapters for each in beside)


def _as(node: ir.Node, origin: Origin) -> str:
    return "" if node.op_type == origin.op_type else f"as {'an' if node.op_type[0] in 'AE' else 'a'} {node.op_type}, "


def _joining(island: DlaSubgraph, adapters: Collection[ir.Node]) -> set[ir.Node]:
    """The nodes on a path within the island between two of: a convolution of the model's, an input and an output."""
    inside = {*island.nodes}
    layers = {
        node for node in inside if is_op(node, *PRODUCTS) and (each := origin_of(node)) and each.op_type in _LAYERS
    }

    def reached(nodes: Sequence[ir.Node], neighbours: Callable[[ir.Node], list[ir.Node | None]]) -> set[ir.Node]:
        found: set[ir.Node] = set()
        for node in nodes:
            if any(each is None or each in adapters or each in layers or each in found for each in neighbours(node)):
                found.add(node)
        return found

    after = reached(island.nodes, lambda node: [value.producer() for value in live_inputs(node)])
    before = reached(
        island.nodes[::-1],
        lambda node: [
            each for value in node.outputs for each in (*value.consumers(), *[None] * value.is_graph_output())
        ],
    )
    return (after & before) | (layers & (after | before))
