"""Decides where a lowering may multiply by 0.

0 times an infinity is NaN. A depth camera reports "too far" as infinity, and its model clips that. If a Pad before the
Clip became a Conv, the zeros in the kernel would turn the neighbours of each infinity into NaN, which no Clip removes.

So such a lowering is allowed only where no infinity can arrive, or where the original spreads it too. One dense layer
copies an infinity to all of its channels, with both signs. A second one adds those up, which gives NaN.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from surgery.graph.blocks import blocks_of
from surgery.graph.bounds import MOVERS
from surgery.graph.constants import FLOATS, is_constant, is_weight, live_inputs, scalar_of, tensor_of
from surgery.graph.nodes import PRODUCTS, QUANTIZERS, RECURRENT, attribute, input_at, is_op, operand
from surgery.graph.origins import SOURCE_NODE, Origin
from surgery.graph.shapes import static_shape

# These ops propagate an infinity, and create none from finite values unless they overflow.
_CARRYING = (
    *MOVERS, *PRODUCTS, "Add", "Sub", "Mul", "Sum", "Mean", "Neg", "Abs", "Sqrt", "Relu", "LeakyRelu", "PRelu", "Elu",
    "Selu", "Celu", "Gelu", "Mish", "Softplus", "HardSwish", "BatchNormalization", "Pad", "Resize", "CumSum",
    "DepthToSpace", "SpaceToDepth", "ScatterElements", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool",
    "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum",
)  # fmt: skip
# These are the carrying ops that may drop a lone infinity, or one of a certain sign.
_DROPPING = (
    "Slice", "Split", "Gather", "GatherElements", "ScatterElements", "Relu", "Elu", "Selu", "Celu", "Softplus",
    "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin",
)  # fmt: skip
# These ops create no infinity either, but may remove one.
_CHOOSING = (
    "Clip", "Min", "Max", "Where", "Cast", "Exp", "Floor", "Ceil", "Round", "Sign", "Softsign", "Einsum", "GridSample",
    "TopK", "GatherND", "ScatterND",
)  # fmt: skip
_BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax", "Sin", "Cos", "Atan", *QUANTIZERS, *RECURRENT)
# These ops turn an infinity into NaN.
_NORMALIZING = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization", "LRN")
_FP16_MAX = float(np.finfo(np.float16).max)
_TESTS = ("IsInf", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class _Reach(enum.IntEnum):
    """What has become of an infinity by the time that it arrives at a tensor."""

    ALONE = 0  # it may be one element among finite ones
    SPREAD = 1  # a dense layer has copied it to all channels
    GONE = 2  # there is none, or the original has turned it into NaN


class Infinities:
    """Follows infinities through the graph as it was before lowering. It assumes that no sum or product overflows.

    Its methods take a node of a lowered copy, and answer for the original node from which that was made.
    """

    def __init__(self, graph: ir.Graph, originals: Mapping[Origin, ir.Node]) -> None:
        self._graph, self._originals = graph, originals

    def survives(self, lowered: ir.Node, *, dropped: bool = False) -> bool:
        """Returns whether the original model may give a usable result when an infinity arrives at this node.

        `dropped` says that the node, or a data movement op just before it, discards some of its input.
        """
        if (node := self._original_of(lowered)) is None or node in self._before_isnan:
            return True
        # A recurrent layer's own gates remove a lone infinity, so its unrolled form must not spread it before them.
        if (dropped or is_op(node, *RECURRENT)) and self._arrivals[node] is _Reach.ALONE:
            return True
        return any(_removes(consumer, reach) for consumer, reach in self._downstream(node))

    def is_tested_later(self, lowered: ir.Node) -> bool:
        """Returns whether the original model may look for NaN in this node's result, and replace it."""
        if (node := self._original_of(lowered)) is None or node in self._before_isnan:
            return True
        return any(is_op(consumer, *_TESTS) for consumer, _ in self._downstream(node))

    def _original_of(self, lowered: ir.Node) -> ir.Node | None:
        return None if (origin := SOURCE_NODE.get(lowered)) is None else self._originals.get(origin)

    def _downstream(self, start: ir.Node) -> Iterator[tuple[ir.Node | None, _Reach]]:
        """Yields each node that an infinity reaches from this one, and how. None stands for a graph output."""
        pending, seen = [(start, self._arrivals[start])], set()
        while pending:
            node, reach = pending.pop()
            if (reach := _after(node, reach)) is _Reach.GONE or (node, reach) in seen:
                continue
            seen.add((node, reach))
            for value in node.outputs:
                if value.is_graph_output():
                    yield None, reach
                for consumer in value.consumers():
                    yield consumer, reach
                    pending.append((consumer, reach))

    @functools.cached_property
    def _arrivals(self) -> dict[ir.Node, _Reach]:
        arrivals: dict[ir.Node, _Reach] = {}

        def held_by(value: ir.Value) -> _Reach:
            if value.dtype is not None and value.dtype not in FLOATS:
                return _Reach.GONE
            if (tensor := tensor_of(value)) is not None:  # such as an attention mask
                reached_by_masks = any(np.isinf(block).any() for block in blocks_of(tensor, any_order=True))
                return _Reach.ALONE if reached_by_masks else _Reach.GONE
            source = value.producer()
            return _Reach.ALONE if source is None or _may_create_infinity(source) else _after(source, arrivals[source])

        for node in self._graph:
            has_weights = is_op(node, "BatchNormalization", "Clip", *PRODUCTS, *RECURRENT)
            inputs = live_inputs(node) if has_weights else filter(None, node.inputs)
            arrivals[node] = min(map(held_by, inputs), default=_Reach.GONE)
        return arrivals

    @functools.cached_property
    def _before_isnan(self) -> set[ir.Node | None]:
        found: set[ir.Node | None] = set()
        for node in reversed(self._graph):
            if is_op(node, "IsNaN") or node in found:
                found.update(node.predecessors())
        return found


def _may_create_infinity(node: ir.Node) -> bool:
    """Returns whether the node may create an infinity from finite values, as Log does from 0."""
    return not (_carries(node) or is_op(node, *_CHOOSING, *_BOUNDED, *_NORMALIZING))


def _carries(node: ir.Node) -> bool:
    if is_op(node, "Pow"):
        return (scalar_of(node.inputs[1]) or 0) > 0
    return is_op(node, *_CARRYING) or (is_op(node, "Div") and is_constant(node.inputs[1]))


def _after(node: ir.Node, reach: _Reach) -> _Reach:
    if is_op(node, *_BOUNDED, *_NORMALIZING) or (is_op(node, "Clip") and _has_both_bounds(node)):
        return _Reach.GONE
    if reach is _Reach.GONE or not is_op(node, *PRODUCTS):
        return reach
    channels, filters = _channels_of_a_group(node)
    if reach is _Reach.ALONE:
        return _Reach.SPREAD if filters > 1 else reach
    return _Reach.GONE if channels > 1 else reach


def _has_both_bounds(clip: ir.Node) -> bool:
    """Returns whether both bounds fit FP16. Exporters write FP32's extremes for "no bound", and those do not."""
    bounds = (scalar_of(input_at(clip, index)) for index in (1, 2))
    return all(bound is not None and abs(bound) <= _FP16_MAX for bound in bounds)


def _channels_of_a_group(layer: ir.Node) -> tuple[int, int]:
    """Returns the numbers of input and output channels in one group of the layer."""
    shape = static_shape(operand(layer, 1)) or ()
    if len(shape) < 2 or not (is_weight(operand(layer, 1)) or is_weight(operand(layer))):
        return 1, 1
    if is_op(layer, "Gemm", "MatMul"):
        return (shape[-1], shape[-2]) if attribute(layer, "transB") else (shape[-2], shape[-1])
    grouped = shape[0] // attribute(layer, "group", 1)
    return (shape[1], grouped) if is_op(layer, "Conv") else (grouped, shape[1])


def _removes(consumer: ir.Node | None, reach: _Reach) -> bool:
    """Returns whether this consumer may leave a usable result where an infinity was."""
    if consumer is None or is_op(consumer, *_DROPPING):
        return reach is _Reach.ALONE
    return not (_carries(consumer) or is_op(consumer, *_NORMALIZING) or _is_its_own_gate(consumer))


def _is_its_own_gate(node: ir.Node) -> bool:
    """Returns whether the node is the Sigmoid in x * Sigmoid(x), a product that keeps the infinity."""
    if not is_op(node, "Sigmoid", "HardSigmoid") or node.outputs[0].is_graph_output():
        return False
    return all(is_op(consumer, "Mul") and node.inputs[0] in consumer.inputs for consumer in node.outputs[0].consumers())
