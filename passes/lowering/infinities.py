"""Decides where a form may multiply by 0.

0 times an infinity is NaN. A depth camera reports "too far" as infinity, and its model clips that. If a Pad before the
Clip became a Conv, the zeros in the kernel would turn the neighbours of each infinity into NaN, which no Clip removes.

So such a form is allowed only where no infinity can arrive, or where the original spreads it too. One dense layer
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

# These pass an infinity on, and make none from finite numbers unless they overflow.
_CARRYING = (
    *MOVERS, *PRODUCTS, "Add", "Sub", "Mul", "Sum", "Mean", "Neg", "Abs", "Sqrt", "Relu", "LeakyRelu", "PRelu", "Elu",
    "Selu", "Celu", "Gelu", "Mish", "Softplus", "HardSwish", "BatchNormalization", "Pad", "Resize", "CumSum",
    "DepthToSpace", "SpaceToDepth", "ScatterElements", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool",
    "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum",
)  # fmt: skip
# Those among them that may leave out a lone infinity, or one of a certain sign.
_DROPPING = (
    "Slice", "Split", "Gather", "GatherElements", "ScatterElements", "Relu", "Elu", "Selu", "Celu", "Softplus",
    "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin",
)  # fmt: skip
# These make none either, but may remove one.
_CHOOSING = (
    "Clip", "Min", "Max", "Where", "Cast", "Exp", "Floor", "Ceil", "Round", "Sign", "Softsign", "Einsum", "GridSample",
    "TopK", "GatherND", "ScatterND",
)  # fmt: skip
_BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softmax", "Sin", "Cos", "Atan", *QUANTIZERS, *RECURRENT)
# These make NaN of an infinity.
_NORMALIZING = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization", "LRN")
_FP16_MAX = float(np.finfo(np.float16).max)
_TESTS = ("IsInf", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class _Reach(enum.IntEnum):
    """What has become of an infinity by the time that it arrives at a tensor."""

    ALONE = 0  # it may stand among ordinary numbers
    SPREAD = 1  # a dense layer has copied it to all channels
    GONE = 2  # there is none, or the original has made NaN of it


class Infinities:
    """Follows infinities through the graph as it was before lowering. Sums and products are taken not to overflow.

    It is asked about the nodes of a lowered copy, and answers for the original nodes from which those were made.
    """

    def __init__(self, graph: ir.Graph, originals: Mapping[Origin, ir.Node]) -> None:
        self._graph, self._originals = graph, originals

    def survives(self, lowered: ir.Node, *, dropped: bool = False) -> bool:
        """Whether the original may give a usable result when an infinity arrives at this node.

        `dropped` says that the node, or a move just before it, leaves some of the numbers out.
        """
        if (node := self._original_of(lowered)) is None or node in self._before_isnan:
            return True
        if dropped and self._arrivals[node] is _Reach.ALONE:
            return True
        return any(_removes(reader, reach) for reader, reach in self._readers(node))

    def is_tested_later(self, lowered: ir.Node) -> bool:
        """Whether the original may look for NaN in this node's result, and replace it."""
        if (node := self._original_of(lowered)) is None or node in self._before_isnan:
            return True
        return any(is_op(reader, *_TESTS) for reader, _ in self._readers(node))

    def _original_of(self, lowered: ir.Node) -> ir.Node | None:
        return None if (origin := SOURCE_NODE.get(lowered)) is None else self._originals.get(origin)

    def _readers(self, start: ir.Node) -> Iterator[tuple[ir.Node | None, _Reach]]:
        """The nodes that an infinity reaches from this one on. None stands for whoever reads the graph's outputs."""
        pending, seen = [(start, self._arrivals[start])], set()
        while pending:
            node, reach = pending.pop()
            if (reach := _after(node, reach)) is _Reach.GONE or (node, reach) in seen:
                continue
            seen.add((node, reach))
            for value in node.outputs:
                if value.is_graph_output():
                    yield None, reach
                for reader in value.consumers():
                    yield reader, reach
                    pending.append((reader, reach))

    @functools.cached_property
    def _arrivals(self) -> dict[ir.Node, _Reach]:
        arrivals: dict[ir.Node, _Reach] = {}

        def held_by(value: ir.Value) -> _Reach:
            if value.dtype is not None and value.dtype not in FLOATS:
                return _Reach.GONE
            if (tensor := tensor_of(value)) is not None:  # an attention mask, for one
                infinite = any(np.isinf(block).any() for block in blocks_of(tensor, any_order=True))
                return _Reach.ALONE if infinite else _Reach.GONE
            source = value.producer()
            return _Reach.ALONE if source is None or _may_make_one(source) else _after(source, arrivals[source])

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


def _may_make_one(node: ir.Node) -> bool:
    """From finite numbers, as Log does of 0."""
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
    """Exporters write FP32's extremes for "no bound", and FP16 makes infinities of those."""
    bounds = (scalar_of(input_at(clip, index)) for index in (1, 2))
    return all(bound is not None and abs(bound) <= _FP16_MAX for bound in bounds)


def _channels_of_a_group(layer: ir.Node) -> tuple[int, int]:
    """How many channels one group of the layer reads, and how many it writes."""
    shape = static_shape(operand(layer, 1)) or ()
    if len(shape) < 2 or not (is_weight(operand(layer, 1)) or is_weight(operand(layer))):
        return 1, 1
    if is_op(layer, "Gemm", "MatMul"):
        return (shape[-1], shape[-2]) if attribute(layer, "transB") else (shape[-2], shape[-1])
    grouped = shape[0] // attribute(layer, "group", 1)
    return (shape[1], grouped) if is_op(layer, "Conv") else (grouped, shape[1])


def _removes(reader: ir.Node | None, reach: _Reach) -> bool:
    """Whether this reader may leave a usable result where an infinity was."""
    if reader is None or is_op(reader, *_DROPPING):
        return reach is _Reach.ALONE
    return not (_carries(reader) or is_op(reader, *_NORMALIZING) or _is_its_own_gate(reader))


def _is_its_own_gate(node: ir.Node) -> bool:
    """The Sigmoid of x * Sigmoid(x). That product keeps the infinity."""
    if not is_op(node, "Sigmoid", "HardSigmoid") or node.outputs[0].is_graph_output():
        return False
    return all(is_op(reader, "Mul") and node.inputs[0] in reader.inputs for reader in node.outputs[0].consumers())
