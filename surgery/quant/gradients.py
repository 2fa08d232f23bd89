"""Appends a backward pass to a model with static shapes, so that ONNX Runtime computes gradients without PyTorch.

The gradients only rank tensors and channels by how much their errors matter. So a rule may be approximate, and an op
with no rule is taken to pass a relative error on unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, array_of, fed_values, ints_of
from surgery.graph.indexing import has_constant_parameters, pad_sizes, reduced_axes, slice_ranges
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import QUANTIZERS, VIEWS, attribute, connected, input_at, is_op, is_used, operand
from surgery.graph.shapes import aligned, sizes_of, static_shape
from surgery.graph.windows import windows_of

_AXES_AS_INPUT = 18  # the opset from which every reduction takes its axes as an input, as ReduceSum does from 13
_TINY = np.float32(1e-20)
_STEP = np.float32(0.01)  # of a finite difference, relative to the value
_SMOOTH = (
    "Abs", "Atan", "Celu", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Mish",
    "Neg", "Pow", "PRelu", "Reciprocal", "Selu", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh",
)  # fmt: skip


class Backward:
    """Builds FP32 nodes at the end of a graph. Each of its `probes` is a new input, to be fed with random signs."""

    def __init__(self, model: ir.Model, names: Names) -> None:
        self._graph, self._names, self._opset = model.graph, names, model.opset_imports[""]
        self._after = Inserter(model.graph, names, model.graph[-1].outputs[0], "@")
        self.probes: list[ir.Value] = []

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        wide = (self._after.cast(x) if isinstance(x, ir.Value) and x.dtype in FLOATS else x for x in inputs)
        return self._after.add(op_type, *wide, **attributes)

    def new_input(self, like: ir.Value) -> ir.Value:
        value = ir.Value(name=self._names.fresh("@fed"), type=ir.TensorType(ir.DataType.FLOAT), shape=like.shape)
        self._graph.inputs.append(value)
        return value

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.add("Reshape", x, np.array(shape, np.int64))

    def reduce(self, op_type: str, x: ir.Value, axes: Sequence[int] = ()) -> ir.Value:
        """Reduces these axes, or all of them, and keeps the rank."""
        if not axes:
            return self.add(op_type, x)
        if op_type == "ReduceSum" or self._opset >= _AXES_AS_INPUT:
            return self.add(op_type, x, np.array(axes, np.int64))
        return self.add(op_type, x, axes=list(axes))

    def where(self, comparison: str, a: Any, b: Any, gradient: Any) -> ir.Value:
        holds = self.add(comparison, a, b, dtype=ir.DataType.BOOL)
        return self.add("Mul", gradient, self._after.cast(holds))

    def relative_noise(self, x: ir.Value, power: Any) -> ir.Value:
        """Returns a random gradient under which an error of a share s of x's norm has the effect s * sqrt(power)."""
        self.probes.append(signs := self.new_input(x))
        norm = self.add("Add", self.reduce("ReduceSumSquare", x), _TINY)
        return self.add("Mul", signs, self.add("Sqrt", self.add("Div", power, norm)))


Rule = Callable[[Backward, ir.Node, int, ir.Value], ir.Value | None]  # from the output's gradient to one input's
_RULES: dict[str, Rule] = {}


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def has_gradient(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in FLOATS and all(static_shape(value) or [0])


def backpropagate(
    b: Backward, nodes: Sequence[ir.Node], seeds: Mapping[ir.Value, ir.Value], lost: Collection[ir.Value], blind: float
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yields each tensor with its gradient, the last first. `seeds` are the gradients of the outputs.

    Where gradients end, as before an ArgMax or a plugin op, a relative error of `blind` is given the effect 1.
    """
    graph, parts = nodes[0].graph, {value: [seed] for value, seed in seeds.items()}
    assert graph is not None
    live = {value for value in fed_values(graph) if has_gradient(value) and value not in lost}

    def total(value: ir.Value) -> ir.Value:
        terms = parts.pop(value)
        return terms[0] if len(terms) == 1 else b.add("Sum", *terms)

    for node in reversed(nodes):
        gradients = {value: total(value) for value in node.outputs if value in parts}
        yield from gradients.items()
        ends = any(is_used(value) and value not in live for value in node.outputs) and not is_op(node, "Shape", "Size")
        for index, x in enumerate(node.inputs):
            if x is not None and x in live and (gradients or ends):
                found = _through(b, node, index, gradients) if gradients else None
                parts.setdefault(x, []).append(found or b.relative_noise(x, _power(b, gradients, blind)))
    yield from [(value, total(value)) for value in list(parts)]


def _through(b: Backward, node: ir.Node, index: int, gradients: Mapping[ir.Value, ir.Value]) -> ir.Value | None:
    if node.domain or any(static_shape(value) is None for value in connected(node)):
        return None
    if is_op(node, "Split"):
        pieces = (gradients.get(value) or b.add("Mul", value, np.float32(0)) for value in node.outputs)
        return b.add("Concat", *pieces, axis=attribute(node, "axis", 0))
    rule, gradient = _RULES.get(node.op_type), gradients.get(node.outputs[0])
    return rule(b, node, index, gradient) if rule and gradient else None


def _power(b: Backward, gradients: Mapping[ir.Value, ir.Value], blind: float) -> Any:
    """Returns the squared effect of an error in a node's outputs that is as large as they are."""
    terms = [
        b.add("Mul", b.reduce("ReduceSumSquare", gradient), b.reduce("ReduceMean", b.add("Mul", value, value)))
        for value, gradient in gradients.items()
    ]
    return b.reshape(b.add("Sum", *(b.reshape(term, [1]) for term in terms)), []) if terms else np.float32(blind**-2)


def _summed_to(b: Backward, gradient: ir.Value, full: Sequence[int], x: ir.Value) -> ir.Value:
    """Undoes the broadcast of x to the shape `full`."""
    own = aligned(sizes_of(x), len(full))
    axes = [axis for axis, size in enumerate(full) if own[axis] != size]
    gradient = b.reduce("ReduceSum", gradient, axes) if axes else gradient
    return gradient if len(sizes_of(x)) == len(full) else b.reshape(gradient, sizes_of(x))


@_rule(*VIEWS, *QUANTIZERS, "Cast", "Dropout")
def _view(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value:
    return b.reshape(g, sizes_of(operand(node, index)))


@_rule("Transpose")
def _transpose(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value:
    order = attribute(node, "perm") or range(len(sizes_of(operand(node))))[::-1]
    return b.add("Transpose", g, perm=np.argsort(order).tolist())


@_rule("Concat")
def _concat(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value:
    axis = attribute(node, "axis")
    ends = np.cumsum([0, *(sizes_of(value)[axis] for value in node.inputs[: index + 1])])
    return b.add("Slice", g, *(np.array([bound], np.int64) for bound in (ends[-2], ends[-1], axis)))


@_rule("Slice", "Gather")
def _selection(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value | None:
    """Gathers each input position from the gradient, or from a slice of zeros that is padded onto it."""
    sizes, axis = sizes_of(operand(node)), attribute(node, "axis", 0)
    taken: Mapping[int, Sequence[int]] | None = slice_ranges(node) if is_op(node, "Slice") else None
    if is_op(node, "Gather") and (indices := ints_of(node.inputs[1])) is not None:
        taken = {axis % len(sizes): indices}
        g = b.reshape(g, [len(indices) if each in taken else size for each, size in enumerate(sizes)])
    for axis, positions in (taken or {}).items():
        sources, pads = np.full(sizes[axis], len(positions)), np.zeros(2 * len(sizes), np.int64)
        sources[list(positions)], pads[len(sizes) + axis] = range(len(positions)), 1
        g = b.add("Gather", b.add("Pad", g, pads), sources, axis=axis)
    return None if taken is None else g


@_rule("Pad")
def _pad(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value | None:
    found = pad_sizes(node)
    return found and b.add("Pad", g, -np.array(found[0], np.int64).T.ravel())


@_rule("Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", "Expand")
def _arithmetic(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value:
    x, y = operand(node, index), node.outputs[0]
    if is_op(node, "Mul"):
        g = b.add("Mul", g, node.inputs[1 - index])
    elif is_op(node, "Div"):
        g = b.add("Div", b.add("Mul", g, y) if index else g, node.inputs[1])
    elif is_op(node, "Max", "Min"):
        g = b.where("Equal", x, y, g)
    return _summed_to(b, b.add("Neg", g) if index and is_op(node, "Sub", "Div") else g, sizes_of(y), x)


@_rule("Relu")
def _relu(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value:
    return b.where("Greater", node.outputs[0], np.float32(0), g)


@_rule("Clip")
def _clip(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    return None if index else b.where("Equal", operand(node), node.outputs[0], g)


@_rule("Sigmoid")
def _sigmoid(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value:
    y = node.outputs[0]
    return b.add("Mul", b.add("Mul", g, y), b.add("Sub", np.float32(1), y))


@_rule(*_SMOOTH)
def _by_finite_difference(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    if index or not has_constant_parameters(node) or sizes_of(operand(node)) != sizes_of(node.outputs[0]):
        return None
    step = b.add("Mul", b.add("Add", b.add("Abs", operand(node)), _STEP), _STEP)
    moved = b.add(node.op_type, b.add("Add", operand(node), step), *node.inputs[1:], **node.attributes)
    exact = b.add(node.op_type, *node.inputs, **node.attributes)  # the node's own result may be rounded to FP16
    return b.add("Mul", g, b.add("Div", b.add("Sub", moved, exact), step))


@_rule("Softmax")
def _softmax(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value:
    y = node.outputs[0]
    return b.add("Mul", y, b.add("Sub", g, b.reduce("ReduceSum", b.add("Mul", g, y), [attribute(node, "axis", -1)])))


@_rule("BatchNormalization")
def _batchnorm(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    scale, variance = array_of(node.inputs[1]), array_of(node.inputs[4])
    if index or scale is None or variance is None:
        return None
    gain = scale.astype(np.float32) / np.sqrt(
        variance.astype(np.float32) + np.float32(attribute(node, "epsilon", 1e-5))
    )
    return b.add("Mul", g, gain.reshape(-1, *[1] * (len(sizes_of(operand(node))) - 2)))


@_rule("ReduceMean", "ReduceSum", "ReduceMax", "GlobalAveragePool", "GlobalMaxPool")
def _reduction(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value | None:
    if (axes := reduced_axes(node)) is None:
        return None
    sizes = sizes_of(x := operand(node))
    kept = [1 if axis in axes else size for axis, size in enumerate(sizes)]
    if "Max" in node.op_type:
        return b.where("Equal", x, b.reshape(node.outputs[0], kept), b.reshape(g, kept))
    share = 1 if is_op(node, "ReduceSum") else math.prod(kept) / math.prod(sizes)
    return b.add("Expand", b.add("Mul", b.reshape(g, kept), np.float32(share)), np.array(sizes, np.int64))


def _steps(node: ir.Node) -> dict[str, list[int]]:
    windows = windows_of(node)
    return {"strides": [each.stride for each in windows], "dilations": [each.dilation for each in windows]}


def _padding(node: ir.Node) -> Array:
    """Returns the pads with which the node's windows cover its input exactly. An unread end has a negative one."""
    windows, sizes, results = windows_of(node), sizes_of(operand(node))[2:], sizes_of(node.outputs[0])[2:]
    after = [each.overhang(*pair) for each, *pair in zip(windows, sizes, results, strict=True)]
    return np.array([0, 0, *(each.before for each in windows), 0, 0, *after], np.int64)


def _spread(b: Backward, node: ir.Node, g: Any, weights: Any, groups: int) -> ir.Value:
    """Builds the transpose of the node's sliding window."""
    whole, pads = b.add("ConvTranspose", g, weights, group=groups, **_steps(node)), _padding(node)
    return b.add("Pad", whole, -pads) if pads.any() else whole


@_rule("Conv")
def _conv(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    return None if index else _spread(b, node, g, node.inputs[1], attribute(node, "group", 1))


@_rule("AveragePool", "MaxPool")
def _pool(b: Backward, node: ir.Node, _: int, g: ir.Value) -> ir.Value:
    """For a MaxPool, an element wins if it reaches the mean result of the windows that hold it. Winners share."""
    x, kernel, y = operand(node), attribute(node, "kernel_shape"), node.outputs[0]
    ones = np.ones((channels := sizes_of(x)[1], 1, *kernel), np.float32)
    if is_op(node, "AveragePool"):
        return _spread(b, node, g, ones / math.prod(kernel), channels)
    results, windows = (_spread(b, node, each, ones, channels) for each in (y, np.ones(sizes_of(y), np.float32)))
    least = b.add("Sub", results, b.add("Mul", b.add("Abs", results), np.float32(1e-5)))
    wins = b.where("GreaterOrEqual", b.add("Mul", x, windows), least, np.float32(1))
    winners = b.add("Conv", b.add("Pad", wins, _padding(node)), ones, group=channels, **_steps(node))
    return b.add("Mul", wins, _spread(b, node, b.add("Div", g, b.add("Max", winners, np.float32(1))), ones, channels))


@_rule("ConvTranspose")
def _conv_transpose(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    windows = windows_of(node)
    padded = b.add(
        "Pad", g, np.array([0, 0, *(w.before for w in windows), 0, 0, *(w.after for w in windows)], np.int64)
    )
    return None if index else b.add("Conv", padded, node.inputs[1], group=attribute(node, "group", 1), **_steps(node))


@_rule("Resize")
def _upsampling(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    """Treats any enlargement by whole factors as a nearest one."""
    before, after = sizes_of(operand(node)), sizes_of(node.outputs[0])
    if index or len(before) < 3 or before[:2] != after[:2] or np.mod(after, before).any():
        return None
    factors = np.floor_divide(after, before)[2:].tolist()
    return b.add("Mul", b.add("AveragePool", g, kernel_shape=factors, strides=factors), np.float32(math.prod(factors)))


@_rule("Gemm")
def _gemm(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    if index or attribute(node, "transA"):
        return None
    alpha = attribute(node, "alpha", 1.0)
    return b.add("Gemm", g, input_at(node, 1), alpha=alpha, transB=1 - attribute(node, "transB", 0))


@_rule("MatMul")
def _matmul(b: Backward, node: ir.Node, index: int, g: ir.Value) -> ir.Value | None:
    x, other = operand(node, index), operand(node, 1 - index)
    if min(len(sizes_of(x)), rank := len(sizes_of(other))) < 2:
        return None
    flipped = b.add("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
    product = b.add("MatMul", flipped, g) if index else b.add("MatMul", g, flipped)
    return _summed_to(b, product, (*sizes_of(node.outputs[0])[:-2], *sizes_of(x)[-2:]), x)
