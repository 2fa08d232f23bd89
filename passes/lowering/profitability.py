"""Finds the rewrites in a lowering trial that were unprofitable, and the reason for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from surgery.dla.devices import io_adapters, place_nodes
from surgery.dla.partition import Partition, Policy, partition
from surgery.graph.blocks import blocks_of
from surgery.graph.constants import FLOATS, is_weight, live_inputs, tensor_of
from surgery.graph.nodes import PRODUCTS, VIEWS, is_op
from surgery.graph.origins import SOURCE_NODE, Origin
from surgery.passes.lowering.builder import NodeTest
from surgery.passes.lowering.layout.unsupported_ops import LIFTED_EVERYWHERE
from surgery.passes.lowering.rules import Lowerer
from surgery.passes.lowering.shuffles import SHUFFLES, is_shuffle, steps_of
from surgery.passes.lowering.strides import shuffles_of
from surgery.reasons import Code, Reason, as_reason

_STRANDED = Reason(Code.NOT_PROFITABLE, "its neighbours are there, and by itself it is not worth a loadable")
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
    originals: Mapping[Origin, ir.Node], trial: Lowerer, untouched: Collection[ir.Node], policy: Policy
) -> dict[Origin, Reason]:
    """Returns the nodes whose rewrites end on the GPU in this trial, each with the reason why it stays there."""
    graph, target = trial.model.graph, trial.costs.target
    adapters = io_adapters(graph)
    made: dict[Origin, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if node not in untouched and not is_op(node, "Cast", *VIEWS) and (origin := SOURCE_NODE.get(node)) is not None:
            made[origin].append(node)

    for origin in [origin for origin, nodes in made.items() if _is_lifted_for_free(originals[origin], nodes, adapters)]:
        del made[origin]

    if not made:
        return {}
    places, found = place_nodes(trial.model, target, adapters, fp16_follows=True), dict[Origin, Reason]()
    # A transpose added before or after an op may be on the GPU, like its reshape.
    own = {
        node: origin
        for origin, nodes in made.items()
        for node in nodes
        if origin.op_type in SHUFFLES or not is_op(node, "Transpose")
    }
    for node, origin in own.items():
        if why := places[node].reason:
            found.setdefault(origin, trial.declines.get(node) or _as_its_new_op(why, node, origin))

    def is_excluded(node: ir.Node) -> bool:
        return trial.excluded(node) or SOURCE_NODE.get(node) in found

    def replaced(node: ir.Node) -> tuple[ir.Node, ...]:
        origin = SOURCE_NODE.get(node)
        is_new = origin is not None and origin in made and node not in untouched
        return policy.replaced(node) or ((originals[origin],) if origin and is_new else ())

    result = partition(trial.model, target, replace(policy, excluded=is_excluded, replaced=replaced), places)
    rebatched = {SOURCE_NODE.get(node) for node, place in places.items() if place.is_due_to(Code.CHANGES_BATCH)}
    for node, why in result.moved.items():
        if node in own:
            found.setdefault(own[node], _ALONG_THE_BATCH if own[node] in rebatched else why)
    if found and trial.dla.gpu_fallback and policy.objective.fallback == "gpu" and not policy.objective.has_bounds:
        found |= dict.fromkeys(_stranded(originals, result, found, policy.wanted), _STRANDED)
    return found


def _stranded(
    originals: Mapping[Origin, ir.Node], result: Partition, undone: Collection[Origin], wanted: NodeTest
) -> Iterator[Origin]:
    """Yields the light nodes that the undone rewrites had absorbed, if only GPU nodes will be around them.

    The next trial would lower them by themselves, and one more would be needed to undo that.
    """
    present = {SOURCE_NODE.get(node) for node in result.graph if not is_op(node, *SHUFFLES)}
    on_dla = {SOURCE_NODE.get(node) for each in result.subgraphs for node in each.nodes}.difference(undone)
    absorbed = {node: origin for origin, node in originals.items() if origin not in present and origin not in undone}
    unseen = set(absorbed)
    for first in absorbed:
        group = [first] if first in unseen else []
        unseen.discard(first)
        for node in group:
            beside = unseen.intersection((*node.predecessors(), *node.successors()))
            group += beside
            unseen -= beside
        around = {SOURCE_NODE.get(each) for node in group for each in (node, *node.predecessors(), *node.successors())}
        is_light = not any(is_op(node, *PRODUCTS) or wanted(node) for node in group)
        if is_light and on_dla.isdisjoint(around) and any(each in undone for each in around):
            yield from (absorbed[node] for node in group if not is_op(node, "Constant") and not _may_vanish(node))


def _may_vanish(node: ir.Node) -> bool:
    """Whether the node moves no data, or may cancel a Transpose beside it. Rewriting that helps on the GPU too."""
    if not is_op(node, "Transpose"):
        return is_op(node, "Cast", *VIEWS)
    cancels = any(is_op(each, "Transpose") for each in (*node.predecessors(), *node.successors()))
    return cancels or (is_shuffle(node) and not shuffles_of(steps_of(node)))


def _is_lifted_for_free(original: ir.Node, nodes: Sequence[ir.Node], adapters: Collection[ir.Node]) -> bool:
    """Returns whether a GPU node got rank 4 with no shuffle beside it, other than the model's I/O adapters."""
    quantized = any(is_weight(value) for value in live_inputs(original))
    if not quantized and not is_op(original, *LIFTED_EVERYWHERE):
        return False
    beside = (each for node in nodes for each in (*node.predecessors(), *node.successors()))
    return not any(is_op(each, *SHUFFLES) and each not in adapters for each in beside)


def _as_its_new_op(why: Reason, node: ir.Node, origin: Origin) -> Reason:
    return why if node.op_type == origin.op_type else as_reason(f"rewritten as {node.op_type}, {why}")
