"""Counts a node's MACs (multiply-accumulate operations), and says when unknown sizes make that a lower bound."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from surgery.graph.constants import array_of, scalar_of
from surgery.graph.nodes import attribute, input_at, is_op, label, operand, schema_of, subgraphs, values, walk
from surgery.graph.shapes import infer_if_valid, static_shape

_Size = int | None  # None where it is not known
_Opsets = Mapping[str, int]


@dataclass(frozen=True)
class Macs:
    least: int = 0  # an unknown size counts as 1
    known: bool = True  # whether that is the whole count

    def __add__(self, other: Macs) -> Macs:
        return Macs(self.least + other.least, self.known and other.known)

    def times(self, number: _Size) -> Macs:
        if number is None:
            return Macs(self.least, self == Macs())
        return Macs(self.least * number, self.known)


_NONE = Macs()


def macs_of(node: ir.Node, opsets: _Opsets | None = None) -> Macs:
    """Counts the MACs of convolutions, matrix products, attention, recurrent layers, FFTs and control flow bodies.

    `opsets` are the model's. By default they are those of the node's own graph.
    """
    if not node.domain and (counter := _COUNTERS.get(node.op_type)) is not None:
        return counter(node)
    if opsets is None:
        if node.graph is None:  # a rule is still building it
            return _NONE
        opsets = node.graph.opset_imports
    if schema_of(node, opsets) is None:  # a plugin op's MACs are unknown, except that an NMS has none
        return Macs(known="nms" in node.op_type.lower())
    count_body = _CONTROL_FLOW.get(node.op_type)
    return _NONE if count_body is None else count_body(node, opsets)


def _sizes(value: ir.Value | None, rank: int = 1) -> list[_Size]:
    """Returns a tensor's sizes. If its rank is unknown or below `rank`, returns that many unknown sizes."""
    if value is None or value.shape is None or len(value.shape) < rank:
        return [None] * rank
    return [size if isinstance(size, int) else None for size in value.shape]


def _product(*sizes: _Size) -> Macs:
    return Macs(math.prod(size for size in sizes if size is not None), None not in sizes)


def _convolution(node: ir.Node, weights: int = 1) -> Macs:
    """Counts one MAC for each weight at each position."""
    batch, _, *positions = _sizes(operand(node) if is_op(node, "ConvTranspose") else node.outputs[0], 3)
    return _product(batch, *positions, *_sizes(input_at(node, weights), 3))


def _matrix_product(node: ir.Node, second: int = 1) -> Macs:
    first, other = _sizes(operand(node)), _sizes(input_at(node, second))
    inner = first[0 if attribute(node, "transA") else -1]
    if inner is None:
        inner = other[-1 if attribute(node, "transB") or len(other) == 1 else -2]
    return _product(*_sizes(node.outputs[0], int(node.outputs[0].shape is None)), inner)


def _recurrence(node: ir.Node) -> Macs:
    steps = _sizes(operand(node), 3)[:2]
    return _product(*steps, *_sizes(input_at(node, 1))) + _product(*steps, *_sizes(input_at(node, 2)))


def _einsum(node: ir.Node) -> Macs:
    """Counts products of two tensors at a time, from the left. A product that sums over no axis has no MACs."""
    terms, arrow, result = attribute(node, "equation", "").replace(" ", "").partition("->")
    if len(node.inputs) < 2:
        return _NONE
    sizes: dict[str, _Size] = {}
    operands = []
    for term, value in zip(terms.split(","), node.inputs, strict=False):
        if value is None or value.shape is None:
            return Macs(known=False)
        head, _, tail = term.partition("...")
        axes = [*head, *(f"...{n}" for n in range(len(value.shape) - len(head + tail), 0, -1)), *tail]
        for axis, size in zip(axes, _sizes(value, 0), strict=False):
            sizes[axis] = size if sizes.get(axis, 1) == 1 else sizes[axis] or size
        operands.append(set(axes))
    kept = set(re.findall(r"\w", result)) if arrow else {axis for axis in sizes if terms.count(axis) == 1}
    kept |= {axis for axis in sizes if axis.startswith("...") and (not arrow or "..." in result)}
    total, held = _NONE, operands[0]
    for index, axes_of_next in enumerate(operands[1:], 2):
        both, held = held | axes_of_next, (held | axes_of_next) & kept.union(*operands[index:])
        total += _product(*(sizes.get(axis) for axis in both)) if both != held else _NONE
    return total


def _attention(node: ir.Node) -> Macs:
    """Counts the product of each query with each key, and of each score with a value."""
    queries, keys, results = (_sizes(value, 3) for value in (operand(node), input_at(node, 1), node.outputs[0]))
    cached = 0 if input_at(node, 4) is None else _sizes(input_at(node, 4), 4)[-2]
    length = None if keys[-2] is None or cached is None else keys[-2] + cached
    return _product(*queries, length) + _product(*results, length)


def _fourier_transform(node: ir.Node) -> Macs:
    """Counts about 2 n log2(n) MACs for an FFT of n points, with the largest axis as n."""
    *sizes, _ = _sizes(node.outputs[0], 3)
    points = sizes[-1] if is_op(node, "STFT") else max(size or 1 for size in sizes)
    return _product(*sizes, 2 * (points or 1).bit_length())


def _total(nodes: Iterable[ir.Node], opsets: _Opsets) -> Macs:
    return sum((macs_of(node, opsets) for node in nodes), _NONE)


def _branches(node: ir.Node, opsets: _Opsets) -> Macs:
    """Counts the branch with the most MACs."""
    counts = [_total(branch, opsets) for branch in subgraphs(node)]
    return Macs(max((each.least for each in counts), default=0), all(each.known for each in counts))


def _loop(node: ir.Node, opsets: _Opsets) -> Macs:
    (body,), states = subgraphs(node), node.inputs[2:]
    iterations, condition = scalar_of(input_at(node, 0)), body.outputs[0]
    while (copy := condition.producer()) is not None and is_op(copy, "Identity", "Cast"):
        condition = operand(copy)
    starts = input_at(node, 1) is None or _is_true(input_at(node, 1))
    runs_to_the_end = iterations is not None and starts and (condition is body.inputs[1] or _is_true(condition))
    shapes = [(), (), *map(static_shape, states)]
    with _with_inputs_of(body, shapes, opsets):
        steady = shapes[2:] == [static_shape(value) for value in body.outputs[1 : 1 + len(states)]]
        return _total(body, opsets).times(max(int(iterations or 0), 0) if runs_to_the_end and steady else None)


def _is_true(value: ir.Value | None) -> bool:
    return (array := array_of(value)) is not None and bool(array.all())


def _scan(node: ir.Node, opsets: _Opsets) -> Macs:
    (body,), count = subgraphs(node), attribute(node, "num_scan_inputs", 1)
    shapes, iterations = [static_shape(value) for value in node.inputs], None
    axes = attribute(node, "scan_input_axes", [0] * count)
    for index, axis in enumerate(axes, len(shapes) - count):
        if shape := shapes[index]:
            iterations, shapes[index] = shape[axis], (*shape[:axis], *shape[axis:][1:])
    with _with_inputs_of(body, shapes, opsets):
        return _total(body, opsets).times(iterations)


@contextlib.contextmanager
def _with_inputs_of(body: ir.Graph, shapes: Sequence[Sequence[int] | None], opsets: _Opsets) -> Iterator[None]:
    """Temporarily gives a loop's body the shapes of its first iteration. Otherwise it has only ranks."""
    before = {value: (value.type, value.shape) for value in values(body)}
    try:
        for value, shape in zip(body.inputs, shapes, strict=False):
            value.shape = value.shape if shape is None else ir.Shape(shape)
        for inner in walk(body):
            infer_if_valid(inner, opsets)
        yield
    finally:
        for value, (kind, shape_before) in before.items():
            value.type, value.shape = kind, shape_before


_COUNTERS: dict[str, Callable[[ir.Node], Macs]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "DeformConv"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger"), _matrix_product),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrence),
    **dict.fromkeys(("DFT", "STFT"), _fourier_transform),
    "QLinearConv": partial(_convolution, weights=3),
    "QLinearMatMul": partial(_matrix_product, second=3),
    "Einsum": _einsum,
    "Attention": _attention,
}
_CONTROL_FLOW: dict[str, Callable[[ir.Node, _Opsets], Macs]] = {
    "If": _branches,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": lambda node, opsets: _branches(node, opsets).times(None),
}


def total_macs(nodes: Iterable[ir.Node]) -> int:
    """Returns a lower bound on the MACs of these nodes, in which an unknown size counts as 1."""
    return sum(macs_of(node).least for node in nodes)


def share_of_macs(nodes: Iterable[ir.Node], chosen: Collection[ir.Node]) -> tuple[float, tuple[str, ...]]:
    """Returns the chosen nodes' share of the MACs, and the names of the nodes whose MACs cannot be counted.

    Such nodes count with their lower bound, and keep the share below 1.
    """
    work = {node: macs_of(node) for node in nodes}
    uncounted = tuple(label(node) for node, macs in work.items() if not macs.known)
    if not (total := sum(macs.least for macs in work.values())):
        return float(bool(chosen) and not uncounted), uncounted
    share = sum(work[node].least for node in chosen) / total
    return min(share, 0.99) if uncounted else share, uncounted
