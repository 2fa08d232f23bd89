"""Finds normalizations: the fused ops, and any root of a mean of squares that is built from primitive ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.graph.constants import is_constant, live_inputs, scalar_of
from surgery.graph.indexing import reduced_axes
from surgery.graph.nodes import PRODUCTS, VIEWS, attribute, dead_without, input_at, is_op, is_used, operand
from surgery.graph.rewrite import need
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.approximating import deviations
from surgery.passes.approximating.curves import times_the_dividend
from surgery.passes.approximating.deviations import Spread, approximate_quotient, approximate_root, approximate_spread
from surgery.passes.approximating.sites import Approximation, Deviation, Requirements, Site
from surgery.passes.lowering.builder import LoweringBuilder

_BY_CHANNEL = ("InstanceNormalization", "GroupNormalization")
_BY_LAST_AXES = ("LayerNormalization", "RMSNormalization")
_DECOMPOSED = "normalization"
_MAX_LOOKBACK = 8  # nodes
_GUARD = 1e-5  # the largest constant that counts as an epsilon against division by 0


def fused_at(node: ir.Node) -> Site | None:
    if (spread := _fused_spread(node)) is None:
        return None
    if not is_op(node, *_BY_CHANNEL):
        spread = _with_its_channels(spread, operand(node))

    def choose(required: Requirements) -> Approximation:
        need(not any(map(is_used, node.outputs[1:])), "its mean or its inverse standard deviation output is used")
        return approximate_quotient(spread, required)

    return Site(node.op_type, [node], operand(node).name or "", choose, spread.of, _scaled_and_shifted)


def _fused_spread(node: ir.Node) -> Spread | None:
    if not is_op(node, *_BY_CHANNEL, *_BY_LAST_AXES, "MeanVarianceNormalization", "LpNormalization"):
        return None
    shape, epsilon = sizes_of(operand(node)), attribute(node, "epsilon", 1e-5)
    axis = attribute(node, "axis", -1) % len(shape)
    if is_op(node, "LpNormalization"):
        return Spread(Deviation(shape, (axis,), False), shape[axis]) if attribute(node, "p", 2) == 2 else None
    if is_op(node, "MeanVarianceNormalization"):
        axes = sorted(each % len(shape) for each in attribute(node, "axes", [0, 2, 3]))
        return Spread(Deviation(shape, tuple(axes), True), root_guard=1e-9)
    if is_op(node, "GroupNormalization"):
        groups = attribute(node, "num_groups")
        shape = (shape[0], groups, shape[1] // groups * math.prod(shape[2:3]), *shape[3:])
    axes = list(range(2 if is_op(node, *_BY_CHANNEL) else axis, len(shape)))
    return Spread(Deviation(shape, tuple(axes), not is_op(node, "RMSNormalization")), 1, epsilon) if axes else None


def _with_its_channels(spread: Spread, x: ir.Value) -> Spread:
    axis, *others = spread.of.axes
    return replace(spread, channels=axis) if not others and _holds_channels(x, axis) else spread


def _holds_channels(x: ir.Value, axis: int) -> bool:
    """Returns whether the weighted layer before x has this axis as its channels. With none, the usual axes count."""
    for _ in range(_MAX_LOOKBACK):
        node, shape = x.producer(), sizes_of(x)
        if is_op(node, *PRODUCTS):
            return axis == (len(shape) - 1 if is_op(node, "MatMul") else 1)
        inputs = [] if node is None else [each for each in live_inputs(node) if static_shape(each)]
        if node is None or not inputs:
            break
        source = max(inputs, key=lambda each: math.prod(sizes_of(each)))
        before = sizes_of(source)
        if is_op(node, "Transpose"):
            axis = attribute(node, "perm", range(len(shape))[::-1])[axis]
        elif len(before) != len(shape) and before[: axis + 1] != shape[: axis + 1]:
            if before[axis - len(shape) :] != shape[axis:]:
                return False
            axis += len(before) - len(shape)
        x = source
    return axis in (1, len(sizes_of(x)) - 1)


def _scaled_and_shifted(b: LoweringBuilder, y: ir.Value) -> ir.Value:
    shape = sizes_of(y)
    for op_type, parameter in (("Mul", input_at(b.root, 1)), ("Add", input_at(b.root, 2))):
        if parameter is None:
            continue
        if not is_op(b.root, *_BY_CHANNEL):
            y = b.node(op_type, y, parameter)
            continue
        (size,) = sizes_of(parameter)  # before opset 21, GroupNormalization has one number for each group
        view = shape if size == shape[1] else (shape[0], size, shape[1] // size, *shape[2:])
        view, _ = deviations.split_long_axes(Deviation(view, tuple(range(2, len(view))), False), b.dla.max_dim)
        along = b.reshaped(parameter, (size, *[1] * (len(view) - 2)))
        y = b.reshaped(b.node(op_type, b.reshaped(y, view), along), shape)
    return y


@dataclass(frozen=True)
class _Match:
    source: ir.Value
    spread: Spread

    def with_spread(self, **changes: float) -> _Match:
        return replace(self, spread=replace(self.spread, **changes))  # type: ignore[arg-type]


def decomposed_at(node: ir.Node) -> Site | None:
    """Returns a site if the node divides by a spread, takes its reciprocal, or computes the spread itself."""
    exponent = scalar_of(node.inputs[1]) if is_op(node, "Pow") else None
    if is_op(node, "Div", "Reciprocal"):
        divisor = operand(node, int(is_op(node, "Div")))
        if is_op(expand := divisor.producer(), "Expand") and static_shape(operand(node)) == static_shape(divisor):
            divisor = operand(expand) if expand is not None and is_op(node, "Div") else divisor
        if (found := _guarded_root(divisor)) is None:
            return None
        if is_op(node, "Div") and _divides_its_own_tensor(node, found, divisor):
            return _site(node, found, functools.partial(approximate_quotient, found.spread))
        site = _site(node, found, _inverse_of(found, divisor))
        return replace(site, finish=times_the_dividend) if is_op(node, "Div") else site
    if exponent == -0.5 and (found := _variance(operand(node))):
        return _site(node, found, _inverse_of(found, operand(node)))
    if found := _root(node):
        return replace(_site(node, found, functools.partial(approximate_root, found.spread)), function="norm")
    return None


def _divides_its_own_tensor(div: ir.Node, found: _Match, divisor: ir.Value) -> bool:
    """Returns whether the Div computes d / spread, with each row divided by its own spread."""
    of = found.spread.of
    rows = tuple(1 if axis in of.axes else size for axis, size in enumerate(of.shape))
    return operand(div) is found.source and not of.centred and static_shape(divisor) == rows


def _inverse_of(found: _Match, like: ir.Value) -> Callable[[Requirements], Approximation]:
    return functools.partial(approximate_spread, found.spread, functools.partial(deviations.inverse, sizes_of(like)))


def _site(node: ir.Node, found: _Match, choose: Callable[[Requirements], Approximation]) -> Site:
    kept = {found.source, *(node.inputs[:1] if is_op(node, "Div") else ())}
    nodes = [each for each in dead_without(node, kept) if not is_op(each, "Constant")]
    return Site(_DECOMPOSED, nodes, found.source.name or "", choose, found.spread.of)


def _with_scalar(node: ir.Node | None, *op_types: str) -> tuple[ir.Value, float] | None:
    """Returns the tensor and the scalar operand of a node of these types. In Clip and Div, the scalar is second."""
    if node is None or not is_op(node, *op_types) or len([each for each in node.inputs if each is not None]) != 2:
        return None
    side = int(is_constant(node.inputs[0]) and not is_op(node, "Div", "Clip"))
    number = scalar_of(node.inputs[1 - side])
    return None if number is None else (operand(node, side), number)


def _guarded_root(value: ir.Value) -> _Match | None:
    if (node := value.producer()) is None:
        return None
    if is_op(node, *VIEWS):
        return _guarded_root(operand(node))
    if (guard := _with_scalar(node, "Add", "Max", "Clip")) and 0 <= guard[1] <= _GUARD:
        found = _guarded_root(guard[0])
        return found and found.with_spread(root_guard=found.spread.root_guard + guard[1])
    return _root(node)


def _root(node: ir.Node) -> _Match | None:
    if is_op(node, "Sqrt") or (is_op(node, "Pow") and scalar_of(node.inputs[1]) == 0.5):
        return _variance(operand(node))
    return _reduction(node, operand(node), mean=False) if is_op(node, "ReduceL2") else None


def _variance(value: ir.Value) -> _Match | None:
    """Matches gain * mean(d^2) + epsilon."""
    if (node := value.producer()) is None:
        return None
    if is_op(node, "Relu", *VIEWS):
        return _variance(operand(node))
    if pair := _with_scalar(node, "Add", "Mul", "Div", "Max", "Clip"):
        return _adjusted(node.op_type, _variance(pair[0]), pair[1])
    if is_op(node, "ReduceSumSquare"):
        return _reduction(node, operand(node), mean=False)
    if is_op(node, "ReduceMean", "ReduceSum", "GlobalAveragePool") and (d := _squared(operand(node))):
        return _reduction(node, d, mean=not is_op(node, "ReduceSum"))
    return _difference_of_means(node) if is_op(node, "Sub") else None


def _adjusted(op_type: str, found: _Match | None, number: float) -> _Match | None:
    if found is None or not 0 <= number < math.inf:
        return None
    spread = found.spread
    if op_type == "Add":
        return found.with_spread(epsilon=spread.epsilon + number)
    if op_type in ("Max", "Clip"):  # a lower bound this small is below the approximation's own epsilon
        return found if number <= _GUARD**2 * min(spread.gain, 1) else None
    factor = number if op_type == "Mul" or not number else 1 / number
    return found.with_spread(gain=spread.gain * factor, epsilon=spread.epsilon * factor) if factor else None


def _difference_of_means(node: ir.Node) -> _Match | None:
    """Matches mean(x^2) - mean(x)^2."""
    found, mean = _variance(operand(node)), _squared(operand(node, 1))
    average = None if mean is None else mean.producer()
    if found is None or average is None or not is_op(average, "ReduceMean", "GlobalAveragePool"):
        return None
    same = found == _reduction(average, operand(average), mean=True)
    if not same or static_shape(operand(node)) != static_shape(mean):
        return None
    return replace(found, spread=Spread(replace(found.spread.of, centred=True), channels=found.spread.channels))


def _squared(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    if node is None or not live_inputs(node):
        return None
    product = is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    return operand(node) if product or (is_op(node, "Pow") and scalar_of(node.inputs[1]) == 2) else None


def _reduction(node: ir.Node, d: ir.Value, *, mean: bool) -> _Match | None:
    shape = static_shape(d)
    axes: Sequence[int] | None = None if shape is None else reduced_axes(node)
    if shape is None or not axes or shape != static_shape(operand(node)) or 0 in shape:
        return None
    gain = 1 if mean else math.prod(shape[axis] for axis in axes)
    return _Match(d, _with_its_channels(Spread(Deviation(shape, tuple(sorted(axes)), False), gain), d))
