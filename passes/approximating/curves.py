"""Finds the elementwise functions that the DLA lacks, whether they are one node or decomposed into several."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, array_of, is_constant, live_inputs, scalar_of
from surgery.graph.nodes import attribute, dead_without, is_op, operand
from surgery.graph.rewrite import MatchFailure
from surgery.graph.shapes import static_shape
from surgery.passes.approximating.activations import Activation, match_activation
from surgery.passes.approximating.probing import fp16_numbers, run_layers
from surgery.passes.approximating.ramps import table_for
from surgery.passes.approximating.sites import Approximation, Requirements, Site
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.passes.precision.hazards import FP16_TINY

_SMOOTH = (
    "Erf", "Gelu", "Mish", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Exp", "Log", "Sqrt", "Reciprocal",
    "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh",
)  # fmt: skip
_ELEMENTWISE = (
    *_SMOOTH, "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Min", "Max", "Clip", "Relu", "LeakyRelu", "Sigmoid",
    "Tanh", "HardSigmoid", "HardSwish", "Identity", "Where", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
)  # fmt: skip
_MAX_NODES = 16


def is_unlowerable(node: ir.Node) -> bool:
    """Returns whether the node is elementwise, unsupported by the DLA, and has no exact lowering."""
    if is_op(node, "Pow"):
        exponent = scalar_of(node.inputs[1])
        return exponent is None or exponent < 1 or not exponent.is_integer()
    return is_op(node, *_SMOOTH) or (is_op(node, "Div") and not is_constant(node.inputs[1]))


@dataclass(frozen=True)
class _Expression:
    """Nodes that together compute one elementwise function of one tensor."""

    source: ir.Value
    nodes: Sequence[ir.Node]  # in reverse topological order

    def copy(self, b: LoweringBuilder, x: ir.Value) -> ir.Value:
        copies = {self.source: x}
        for node in reversed(self.nodes):
            inputs = (value and (copies.get(value) or _in_fp32(value)) for value in node.inputs)
            copies[node.outputs[0]] = b.node(node.op_type, *inputs, **node.attributes)
        return copies[self.nodes[0].outputs[0]]

    def signature(self) -> str:
        """Returns a string that is equal for two expressions only if they compute the same function."""
        labels = {node.outputs[0]: f"#{index}" for index, node in enumerate(self.nodes)} | {self.source: "x"}
        inputs = [[value and labels.get(value, scalar_of(value)) for value in node.inputs] for node in self.nodes]
        ops = [(node.op_type, {name: attribute(node, name) for name in node.attributes}) for node in self.nodes]
        return repr((ops, inputs))


def _in_fp32(constant: ir.Value) -> Array:
    array = np.asarray(array_of(constant)).reshape(())
    return array.astype(np.float32) if constant.dtype in FLOATS else array


def _is_elementwise(node: ir.Node) -> bool:
    shape = static_shape(node.outputs[0]) if is_op(node, *_ELEMENTWISE) else None
    fixed = (value for value in node.inputs if is_constant(value))
    live = [static_shape(value) == shape for value in live_inputs(node)]
    return shape is not None and bool(live) and all(live) and all(scalar_of(value) is not None for value in fixed)


def _is_guard(node: ir.Node) -> bool:
    """Returns whether the node keeps a tensor off 0 by an epsilon that FP16 would lose but a table would keep."""
    if not is_op(node, "Add", "Max", "Clip") or not _is_elementwise(node):
        return False
    return any(each is not None and 0 < each < FP16_TINY for each in map(scalar_of, node.inputs))


class Curves:
    """Recognizes a function by its curve (its value at every FP16 number), whichever nodes compute it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._opset = graph.opset_imports[""]
        self._order = {node: index for index, node in enumerate(graph)}
        self._known: dict[str, tuple[Array, Activation | None]] = {}

    def activation_at(self, root: ir.Node) -> Site | None:
        for expr in reversed(list(self._expressions(root))):
            with contextlib.suppress(MatchFailure):
                if (found := self._probed(expr)[1]) is not None:
                    return Site(found.name, expr.nodes, expr.source.name or "", found.choose)
        return None

    def ranged_at(self, root: ir.Node) -> Site | None:
        """Returns a site for a table of ramps. 1 / Sqrt(x + c) is one function, and a / b is taken as a * (1 / b)."""
        found = list(self._expressions(root)) if is_unlowerable(root) else []
        if found:
            expr = max(found, key=lambda expr: sum(is_unlowerable(node) or _is_guard(node) for node in expr.nodes))
            name = " of ".join(node.op_type for node in expr.nodes if is_unlowerable(node))
            return Site(name, expr.nodes, expr.source.name or "", lambda to: table_for(self._probed(expr)[0], to))
        if is_op(root, "Div") and is_unlowerable(root):
            divisor, guard = _Expression(operand(root, 1), ()), operand(root, 1).producer()
            if guard is not None and _is_guard(guard) and guard in dead_without(root, {operand(root)}):
                divisor = _Expression(live_inputs(guard)[0], [guard])

            def choose(required: Requirements) -> Approximation:
                with np.errstate(divide="ignore"):
                    return table_for(1 / (self._probed(divisor)[0] if divisor.nodes else fp16_numbers()), required)

            return Site("Div", [root, *divisor.nodes], divisor.source.name or "", choose, finish=times_the_dividend)
        return None

    def _expressions(self, root: ir.Node) -> Iterator[_Expression]:
        """Yields, smallest first, the expressions that end at `root` and whose inner nodes have no other consumer."""
        if not _is_elementwise(root):
            return
        nodes, open_values = [root], set(live_inputs(root))
        while len(nodes) <= _MAX_NODES:
            latest = max(open_values, key=lambda value: self._order.get(value.producer(), -1))  # type: ignore[arg-type]
            unlowerable = {node for node in nodes if is_unlowerable(node)}
            if len(open_values) == 1 and unlowerable and latest.dtype in FLOATS:
                if not unlowerable <= (dying := set(dead_without(root, {latest}))):
                    return
                if dying >= set(nodes):
                    yield _Expression(latest, tuple(nodes))
            if (node := latest.producer()) is None or not _is_elementwise(node):
                return
            nodes.append(node)
            open_values = open_values - {latest} | set(live_inputs(node))

    def _probed(self, expr: _Expression) -> tuple[Array, Activation | None]:
        if (key := expr.signature()) not in self._known:
            curve = run_layers(expr.copy, fp16_numbers(), ir.DataType.FLOAT, self._opset)
            self._known[key] = curve, match_activation(curve)
        return self._known[key]


def times_the_dividend(b: LoweringBuilder, inverse: ir.Value) -> ir.Value:
    dividend = operand(b.root)
    return inverse if scalar_of(dividend) == 1 and not static_shape(dividend) else b.Mul(dividend, inverse)
