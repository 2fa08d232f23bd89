"""Finds the rewrites in a lowering trial that were unprofitable, and the reason for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from surgery.dla.caveats import is_wrapped_in_shuffles
from surgery.dla.devices import io_adapters, place_nodes
from surgery.dla.partition import Mode, Policy, partition
from surgery.dla.placement import Subgraph
from surgery.dla.support import unsupported_reason
from surgery.graph.blocks import blocks_of
from surgery.graph.constants import FLOATS, is_weight, live_inputs, tensor_of
from surgery.graph.nodes import PRODUCTS, RECURRENT, VIEWS, is_op
from surgery.graph.origins import SOURCE_NODE, Origin
from surgery.passes.lowering.builder import NodeTest
from surgery.passes.lowering.layout.unsupported_ops import LIFTED_EVERYWHERE
from surgery.passes.lowering.rules import Lowerer
from surgery.passes.lowering.shuffles import SHUFFLES
from surgery.reasons import Code, Reason, as_reason

_LAYERS = PRODUCTS | RECURRENT
_TOO_COSTLY = Reason(Code.NOT_PROFITABLE, "its DLA lowering would cost more than the round trip to the GPU it saves")
_SAVES_NO_TRANSFER = Reason(Code.NOT_PROFITABLE, "lowering it would not save a transfer between the DLA and the GPU")
_ALONG_THE_BATCH = as_reason("it works along the batch")
_MASKS = ("Add", "Sub", "Mul", "Where", "Concat", "Pad")
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "Exp", "Relu", "Clip", "MaxPool", "ReduceMax", "Max")


def reached_by_masks(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields the nodes that may read a mask's infinities. A lowering that multiplied those by 0 would give NaN."""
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


def unprofitable_rewrites(
    originals: Mapping[Origin, ir.Node], trial: Lowerer, untouched: Collection[ir.Node], wanted: NodeTest
) -> dict[Origin, Reason]:
    """Returns the nodes whose rewrites gained nothing in this trial, each with the reason why it stays on the GPU."""
    graph, opsets, dla, costs = trial.model.graph, trial.model.opset_imports, trial.dla, trial.costs
    adapters = io_adapters(graph)
    made: dict[Origin, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if node not in untouched and not is_op(node, "Cast", *VIEWS) and (origin := SOURCE_NODE.get(node)) is not None:
            made[origin].append(node)

    for origin in [origin for origin, nodes in made.items() if _is_lifted_for_free(originals[origin], nodes, adapters)]:
        del made[origin]

    if not made:
        return {}
    places, found = place_nodes(trial.model, costs.target, adapters, fp16_follows=True), dict[Origin, Reason]()
    for origin, nodes in made.items():
        for node in nodes:  # a transpose added before or after an op may be on the GPU, like its reshape
            why = places[node].reason
            if why and (origin.op_type in SHUFFLES or not is_op(node, "Transpose")):
                found.setdefault(origin, trial.declines.get(node) or _as_its_new_op(why, node, origin))
        if dla.gpu_fallback and not wanted(nodes[0]):
            if costs.dla_seconds(nodes) > costs.budget_seconds(originals[origin]):
                found.setdefault(origin, _TOO_COSTLY)
    if not dla.gpu_fallback:
        return found

    def is_excluded(node: ir.Node) -> bool:
        return trial.excluded(node) or SOURCE_NODE.get(node) in found

    result = partition(trial.model, costs.target, Policy(Mode.PROFITABLE, excluded=is_excluded, wanted=wanted), places)
    rebatched = {SOURCE_NODE.get(node) for node, place in places.items() if place.is_due_to(Code.CHANGES_BATCH)}
    subgraphs = [*result.subgraphs, *(each for each, _ in result.moved)]
    connecting = {node for each in subgraphs for node in _connecting(each, adapters)}
    for origin, nodes in made.items():
        original = originals[origin]
        unsupported = unsupported_reason(original, dla, opsets) is not None
        adds_macs = unsupported and origin.op_type in _LAYERS
        if (unsupported or is_wrapped_in_shuffles(original)) and not (adds_macs or wanted(original)):
            if connecting.isdisjoint(nodes):
                found.setdefault(origin, _ALONG_THE_BATCH if origin in rebatched else _SAVES_NO_TRANSFER)
    for subgraph, reason in result.moved:
        for origin in map(SOURCE_NODE.get, subgraph.nodes):
            if origin is not None and origin in made:
                found.setdefault(origin, reason)
    return found


def _is_lifted_for_free(original: ir.Node, nodes: Sequence[ir.Node], adapters: Collection[ir.Node]) -> bool:
    """Returns whether a GPU node got rank 4 with no shuffle beside it, other than the model's I/O adapters."""
    quantized = any(is_weight(value) for value in live_inputs(original))
    if not quantized and not is_op(original, *LIFTED_EVERYWHERE):
        return False
    beside = (each for node in nodes for each in (*node.predecessors(), *node.successors()))
    return not any(is_op(each, *SHUFFLES) and each not in adapters for each in beside)


def _as_its_new_op(why: Reason, node: ir.Node, origin: Origin) -> Reason:
    return why if node.op_type == origin.op_type else as_reason(f"rewritten as {node.op_type}, {why}")


def _connecting(subgraph: Subgraph, adapters: Collection[ir.Node]) -> set[ir.Node]:
    """Returns the subgraph's nodes that lie between any two of the model's weighted layers, inputs and outputs."""
    products = (node for node in subgraph.nodes if is_op(node, *PRODUCTS))
    layers = {node for node in products if (origin := SOURCE_NODE.get(node)) and origin.op_type in _LAYERS}

    def reached(nodes: Sequence[ir.Node], neighbours: Callable[[ir.Node], list[ir.Node | None]]) -> set[ir.Node]:
        found: set[ir.Node] = set()
        for node in nodes:
            if any(each is None or each in adapters or each in layers or each in found for each in neighbours(node)):
                found.add(node)
        return found

    def consumers(node: ir.Node) -> list[ir.Node | None]:
        return [each for value in node.outputs for each in (*value.consumers(), *[None] * value.is_graph_output())]

    after = reached(subgraph.nodes, lambda node: [value.producer() for value in live_inputs(node)])
    before = reached(subgraph.nodes[::-1], consumers)
    return (after & before) | (layers & (after | before))
