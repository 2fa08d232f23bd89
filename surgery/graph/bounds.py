"""Interval analysis: bounds on a tensor's values that hold for any input of the model."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, array_of, is_constant
from surgery.graph.nodes import PRODUCTS, RECURRENT, VIEWS, attribute, is_op, operand
from surgery.graph.shapes import static_shape


@dataclass(frozen=True)
class Bounds:
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False  # whether every value is an integer
    nan: bool = True  # whether the tensor may hold a NaN

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return not self.nan and self.size < math.inf

    def within(self, other: Bounds) -> bool:
        return other.low <= self.low and self.high <= other.high and self.whole >= other.whole and self.nan <= other.nan


BIT = Bounds(0, 1, whole=True, nan=False)
# These ops output only values of their first input (Concat: of any input).
MOVERS = (*sorted(VIEWS), "Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "Concat")
_SELECTORS = ("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "DepthToSpace", "SpaceToDepth")
_MEANS = ("AveragePool", "GlobalAveragePool", "ReduceMean")
# The lower bound of each saturating activation. The upper bound is 1.
_SATURATING = {"Sigmoid": 0, "HardSigmoid": 0, "Softmax": 0, "Tanh": -1, "Erf": -1, "Softsign": -1}
_BINARY: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Max": max,
    "Min": min,
}
# These ops turn finite inputs into finite outputs, unless they overflow.
_KEEP_FINITE = (
    *_BINARY, *PRODUCTS, *RECURRENT, "BatchNormalization", "LayerNormalization", "InstanceNormalization", "Cast",
    "GroupNormalization", "ReduceSum", "CumSum", "Sum", "Mean", "PRelu", "LeakyRelu", "HardSwish", "Gelu", "Mish",
    "Elu", "Selu", "Softplus", "Resize",
)  # fmt: skip


def limits_of(dtype: ir.DataType | None) -> Bounds:
    """Returns the bounds of a type's finite values."""
    if dtype == ir.DataType.BOOL:
        return BIT
    if dtype is None or not (dtype in FLOATS or dtype.is_integer()):
        return Bounds()
    return Bounds(float(dtype.min), float(dtype.max), whole=dtype.is_integer(), nan=False)


class Prover:
    """Computes bounds. `assume_finite` assumes that float inputs are finite and sums and products do not overflow."""

    def __init__(self, *, assume_finite: bool = False) -> None:
        self._assume_finite = assume_finite
        self._known: dict[ir.Value, Bounds] = {}

    def declare(self, value: ir.Value, bounds: Bounds) -> ir.Value:
        """Records bounds that a rule knows by construction, and returns the value."""
        self._known[value] = bounds
        return value

    def of(self, value: ir.Value) -> Bounds:
        pending = [value]
        while pending:
            node = None if pending[-1] in self._known or is_constant(pending[-1]) else pending[-1].producer()
            sources = [] if node is None else _sources(node)
            if unknown := [each for each in sources if each not in self._known]:
                pending += unknown
            elif (last := pending.pop()) not in self._known:
                self._known[last] = self._bounds_in_type(last, node, [self._known[each] for each in sources])
        return self._known[value]

    def _bounds_in_type(self, value: ir.Value, node: ir.Node | None, sources: Sequence[Bounds]) -> Bounds:
        limits = limits_of(value.dtype)
        if (array := array_of(value)) is not None:
            return _of_numbers(array) if limits.finite else limits
        found = Bounds() if node is None or (value.index() and not is_op(node, "Split")) else _propagate(node, sources)
        if found.within(limits) or (value.dtype in FLOATS and found.size <= limits.size):
            return found
        stays_finite = value.is_graph_input() or (is_op(node, *_KEEP_FINITE) and all(each.finite for each in sources))
        return limits if limits.whole or (self._assume_finite and stays_finite) else Bounds()


def _of_numbers(array: Array) -> Bounds:
    numbers = array.astype(np.float64)
    if not numbers.size or np.isnan(numbers).any():
        return Bounds()
    return Bounds(float(numbers.min()), float(numbers.max()), bool((numbers == np.round(numbers)).all()), nan=False)


def _sources(node: ir.Node) -> list[ir.Value]:
    """Returns the inputs whose values reach the node's output."""
    inputs = node.inputs
    if (is_op(node, *MOVERS, *_SELECTORS, *_MEANS) and not is_op(node, "Concat")) or _repeats(node):
        inputs = inputs[:1]
    elif is_op(node, "Where", "Pad"):
        inputs = inputs[1:] if is_op(node, "Where") else inputs[:3:2]
    elif not is_op(node, *_KEEP_FINITE, *_SATURATING, "Concat", "Neg", "Abs", "Relu", "Clip", "Div"):
        inputs = ()
    return [value for value in inputs if value is not None]


def _repeats(node: ir.Node) -> bool:
    """Returns whether it is a Resize that outputs only values of its input."""
    extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest" and not extrapolates


def _hull(*parts: Bounds) -> Bounds:
    return Bounds(
        min(each.low for each in parts), max(each.high for each in parts),
        all(each.whole for each in parts), any(each.nan for each in parts),
    )  # fmt: skip


def _propagate(node: ir.Node, sources: Sequence[Bounds]) -> Bounds:
    if is_op(node, "ArgMax", "ArgMin") and (shape := operand(node).shape):
        length = shape[attribute(node, "axis", 0)]
        return replace(BIT, high=length - 1) if isinstance(length, int) else Bounds()
    if not sources:
        return Bounds()
    x, zero = sources[0], replace(BIT, high=0)
    if is_op(node, *MOVERS, *_SELECTORS, "Where", "Cast") or _repeats(node):
        return _hull(*sources)
    if is_op(node, "Pad", *_MEANS):
        return replace(_hull(*sources, zero), whole=False)
    if is_op(node, *_SATURATING):
        return Bounds(_SATURATING[node.op_type], 1, nan=not x.finite)
    if is_op(node, "Neg", "Abs"):
        return replace(x, low=-x.high, high=-x.low) if is_op(node, "Neg") else replace(x, low=0, high=x.size)
    if is_op(node, "Relu"):
        return _combined("Max", x, zero)
    if is_op(node, "Clip"):
        ops = [op for op, bound in zip(("Max", "Min"), node.inputs[1:], strict=False) if bound is not None]
        for op_type, bound in zip(ops, sources[1:], strict=True):
            x = _combined(op_type, x, bound)
        return Bounds() if node.attributes else x
    if is_op(node, *_BINARY) and len(sources) == 2:
        return _combined(node.op_type, *sources)
    if not all(each.finite for each in sources):
        return Bounds()
    size = math.inf
    if is_op(node, "Div") and (least := max(sources[1].low, -sources[1].high)) > 0:
        size = x.size / least
    elif is_op(node, "LeakyRelu", "HardSwish"):
        size = x.size * max(abs(attribute(node, "alpha", 1)), 1)
    elif is_op(node, "BatchNormalization") and (least := sources[4].low + attribute(node, "epsilon", 1e-5)) > 0:
        size = (x.size + sources[3].size) / math.sqrt(least) * sources[1].size + sources[2].size
        size = math.inf if attribute(node, "training_mode") else size
    elif is_op(node, *PRODUCTS) and (weights := static_shape(node.inputs[1])) is not None:
        terms = math.prod(weights[1:] if is_op(node, "Conv") else weights) * abs(attribute(node, "alpha", 1))
        bias = sum(each.size for each in sources[2:]) * abs(attribute(node, "beta", 1))
        size = x.size * sources[1].size * terms + bias
    return Bounds(-size, size, nan=size == math.inf)


def _combined(op_type: str, first: Bounds, second: Bounds) -> Bounds:
    if op_type not in ("Max", "Min") and max(first.size, second.size) == math.inf:
        return Bounds()
    corners = [_BINARY[op_type](a, b) for a in (first.low, first.high) for b in (second.low, second.high)]
    return replace(_hull(first, second), low=min(corners), high=max(corners))
