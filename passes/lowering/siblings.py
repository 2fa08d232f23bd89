"""Merges convolutions that read one tensor through the same window, with the activations after them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.annotations import is_constrained
from surgery.graph.constants import Array, array_of, derive, is_constant, live_inputs, read, scalar_of, tensor_of
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.nodes import VIEWS, attribute, attributes_key, input_at, is_op, label, operand, uses_of
from surgery.graph.origins import MERGED_FROM, former_names
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.scales import SCALE, reaches_an_output, scale_factor
from surgery.graph.shapes import sizes_of
from surgery.graph.windows import windows_of
from surgery.passes.affine import batchnorm_affine
from surgery.passes.lowering.axes import CHANNELS
from surgery.passes.lowering.builder import Lowering, LoweringBuilder, NodeTest, Scratch, lowering
from surgery.passes.lowering.channelwise import POINTWISE

_TAILS = (*POINTWISE, "BatchNormalization", "Mul")
_MAX_TAIL = 4  # nodes
_MAX_SPREAD = 2  # in INT8, the factor between the siblings' ranges, which costs the narrowest one bit
_LEAST_GAIN = 0.02  # of their time. A merged layer can no longer be pinned or left in FP16 by itself


@dataclass(frozen=True)
class Branch:
    """A Conv, and the activation after it. Only the last node's result is used elsewhere."""

    nodes: tuple[ir.Node, ...]

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def form(self) -> Hashable:
        """Returns a key that is equal for branches that differ only in their weights."""
        places = {node.outputs[0]: index for index, node in enumerate(self.nodes)}

        def key(node: ir.Node) -> Hashable:
            inputs = node.inputs[:1] if is_op(node, "BatchNormalization") else node.inputs
            operands = ((places.get(each), scalar_of(each)) if each is not None else None for each in inputs)
            return node.op_type, attributes_key(node), *operands

        return *windows_of(self.nodes[0]), *map(key, self.nodes[1:])


def _branch(conv: ir.Node, is_free: NodeTest) -> Branch:
    nodes, length = [conv], 1

    def follows(node: ir.Node) -> bool:
        if node in nodes or not is_op(node, *_TAILS) or len(node.outputs) > 1 or not is_free(node):
            return False
        own = all(value.producer() in nodes for value in live_inputs(node))
        return own and (not any(map(is_constant, node.inputs)) if is_op(node, "Mul") else has_constant_parameters(node))

    while len(nodes) <= _MAX_TAIL:
        if (found := next((each for each, _ in uses_of(nodes[-1].outputs[0]) if follows(each)), None)) is None:
            break
        nodes.append(found)
        inner = [node.outputs[0] for node in nodes[:-1]]
        if not any(value.is_graph_output() or any(each not in nodes for each, _ in uses_of(value)) for value in inner):
            length = len(nodes)
    return Branch(tuple(nodes[:length]))


def _families(graph: ir.Graph, is_free: NodeTest) -> Iterator[list[Branch]]:
    readers: dict[ir.Value, list[ir.Node]] = {}
    for node in graph:
        if is_op(node, "Conv") and attribute(node, "group", 1) == 1 and has_constant_parameters(node):
            readers.setdefault(operand(node), []).append(node)
    for x, convs in readers.items():
        families: dict[Hashable, list[Branch]] = {}
        for conv in convs if len(convs) > 1 else ():
            if is_free(conv) and len(sizes_of(x)) == 4:
                branch = _branch(conv, is_free)
                families.setdefault(branch.form(), []).append(branch)
        yield from (family for family in families.values() if len(family) > 1)


def profitable_siblings(graph: ir.Graph, is_free: NodeTest, scratch: Scratch) -> list[list[Branch]]:
    """Returns the groups to merge. Each grows for as long as one more sibling saves more time."""

    def saving(group: list[Branch]) -> float:
        old = [node for branch in group for node in branch.nodes]
        # A reader that is fused into a sibling, such as a residual Add, would become a layer of its own.
        readers = list(dict.fromkeys(node for branch in group for node, _ in uses_of(branch.result)))
        with contextlib.suppress(MatchFailure), scratch(old[0]) as b:
            reshaped = any(is_op(node, *VIEWS) for node in readers)
            need(b.dla.shuffle_beside_slice or not reshaped, "this TensorRT release rejects a Reshape after a Slice")
            merged = _merged(b, group)
            for branch in group:
                _part(b, merged, group, branch)
            unsupported, seconds = b.price(b.nodes)
            before = b.costs.dla_seconds([*old, *readers]) - b.costs.dla_seconds(readers)
            return 0 if unsupported else before * (1 - _LEAST_GAIN) - seconds
        return 0

    groups = []
    for family in list(_families(graph, lambda node: is_free(node) and not is_constrained(node))):
        while len(family) > 1:
            group, saved = family[:1], 0.0
            for branch in family[1:]:
                if (more := saving([*group, branch])) > saved:
                    group, saved = [*group, branch], more
            family = [branch for branch in family if branch not in group]
            groups += [group] * (len(group) > 1)
    return groups


def _merged(b: LoweringBuilder, group: Sequence[Branch]) -> ir.Value:
    if b.costs.precision == "int8":
        _need_similar_ranges(group)
    made: dict[ir.Value | None, ir.Value] = {}
    sizes = [sizes_of(branch.result)[CHANNELS] for branch in group]
    for nodes in zip(*(branch.nodes for branch in group), strict=True):
        first = nodes[0]
        inputs = [made.get(each, each) for each in first.inputs]
        if is_op(first, "Conv", "BatchNormalization"):
            parameters = ([input_at(node, index) for node in nodes] for index in range(1, 5))
            inputs[1:] = [_stacked(b, each, sizes) for each in parameters]
        made[first.outputs[0]] = new = b.node(first.op_type, *inputs, **first.attributes)
        MERGED_FROM.set(b.nodes[-1], tuple(name for node in nodes for name in (label(node), *former_names(node))))
        if all(scale_factor(node.outputs[0]) for node in nodes):
            SCALE.set(new, known(SCALE.get(max((node.outputs[0] for node in nodes), key=scale_factor)), ""))
    return new


def _stacked(b: LoweringBuilder, values: Sequence[ir.Value | None], sizes: Sequence[int]) -> ir.Value | None:
    """Joins the siblings' parameters along the filters. A bias that is left out is 0."""
    if (model := next((each for each in values if each is not None), None)) is None:
        return None
    tensors, rest = [*map(tensor_of, values)], sizes_of(model)[1:]

    def together(_: Array) -> Array:
        parts = zip(tensors, sizes, strict=True)
        return np.concatenate([np.zeros((size, *rest)) if each is None else read(each) for each, size in parts])

    tensor = derive(known(tensor_of(model), ""), together, shape=(sum(sizes), *rest))
    return b.constant(tensor, f"{model.name}.merged", of=values)


def _need_similar_ranges(group: Sequence[Branch]) -> None:
    """In INT8 the siblings share one scale. Before calibration, their weights are all that tells their ranges."""
    need(not any(reaches_an_output(branch.result) for branch in group), "an output would share its INT8 scale")
    if any(SCALE.get(branch.result) for branch in group):
        measures = [[scale_factor(branch.result) for branch in group]]
    else:
        measures = list(map(list, zip(*map(_magnitudes, group), strict=True)))
    need(all(0 < max(each) <= _MAX_SPREAD * min(each) for each in measures), "their INT8 scales would differ too much")


def _magnitudes(branch: Branch) -> tuple[float, float]:
    """Returns the largest gain of a filter, and its largest result for inputs that have a deviation of 1."""
    conv = branch.nodes[0]
    weight, bias = known(array_of(conv.inputs[1]), ""), array_of(input_at(conv, 2))
    gains = np.linalg.norm(weight.reshape(len(weight), -1).astype(np.float32), axis=1)
    shifts = np.zeros(len(weight)) if bias is None else bias.astype(np.float64)
    for node in itertools.takewhile(lambda node: is_op(node, "BatchNormalization"), branch.nodes[1:]):
        affine = batchnorm_affine(node)
        gains, shifts = gains * np.abs(affine.gain), shifts * affine.gain + affine.shift
    return float(gains.max()), float((3 * gains + np.abs(shifts)).max())


def _part(b: LoweringBuilder, merged: ir.Value, group: Sequence[Branch], branch: Branch) -> ir.Value:
    sizes = [sizes_of(each.result)[CHANNELS] for each in group]
    index = group.index(branch)
    return b.cropped(merged, {CHANNELS: (sum(sizes[:index]), sum(sizes[: index + 1]))})


def merging(groups: Sequence[Sequence[Branch]]) -> Lowering:
    ends = {branch.nodes[-1]: (number, branch) for number, group in enumerate(groups) for branch in group}
    merged: dict[int, ir.Value] = {}

    @lowering("Conv", *_TAILS, when="faster")
    def merged_siblings(b: LoweringBuilder, node: ir.Node) -> ir.Value | None:
        """Convs that read one tensor with the same window and activation become [one Conv](#sibling-convolutions)
        and a Slice for each.
        """
        if node not in ends:
            return None
        number, branch = ends[node]
        group = groups[number]
        if number not in merged or merged[number].graph is None:  # the first to be replaced builds the layers for all
            merged[number] = _merged(b, group)
        return _part(b, merged[number], group, branch)

    return merged_siblings
