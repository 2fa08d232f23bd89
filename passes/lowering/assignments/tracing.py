"""Finds where each element of a tensor comes from, after a series of assignments to its slices."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, array_of, as_tensor, constant_value, is_constant, read
from surgery.graph.nodes import VIEWS, attribute, is_op, operand
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import sizes_of, static_shape
from surgery.passes.lowering.axes import in_range, selected
from surgery.passes.lowering.builder import LoweringBuilder
from surgery.runtime.evaluate import evaluate
from surgery.runtime.session import RunError

SCATTERS = ("ScatterND", "ScatterElements")
_MOVES = ("Slice", "Gather", "Transpose", *VIEWS)
_MAX_ELEMENTS = 2**26
_MAX_DEPTH = 16  # of the nodes that compute a constant, or that move data between two assignments
_UNTRACEABLE = "its tensors are empty, or too large to be traced"


@dataclass
class Tracer:
    """Numbers the elements of all sources consecutively from 0, and the constant fills from -1 downwards."""

    b: LoweringBuilder
    sources: list[ir.Value] = field(default_factory=list)
    starts: list[int] = field(default_factory=lambda: [0])  # the first number of each source, and of the next
    fills: list[float] = field(default_factory=list)
    folded: set[ir.Node] = field(default_factory=set)  # the nodes that were run to get constants

    def is_fixed(self, value: ir.Value | None, depth: int = _MAX_DEPTH) -> bool:
        """Returns whether the value is a constant, or is computed from constants. simplify folds no large ones."""
        if value is None or is_constant(value):
            return True
        node, shape = value.producer(), static_shape(value)
        if node is None or shape is None or math.prod(shape) > _MAX_ELEMENTS or not depth or len(node.outputs) > 1:
            return False
        builds = is_op(node, "ConstantOfShape", "Expand", "Concat", "Tile", "Range", "Add", "Cast", *_MOVES)
        return builds and all(self.is_fixed(each, depth - 1) for each in node.inputs)

    def assigns(self, node: ir.Node | None) -> bool:
        if node is None or not is_op(node, *SCATTERS) or not self._is_free(node):
            return False
        return attribute(node, "reduction", "none") == "none" and self.is_fixed(node.inputs[1])

    def moves(self, node: ir.Node | None) -> bool:
        if node is None or not is_op(node, *_MOVES) or not self._is_free(node):
            return False
        return all(each is None or is_constant(each) for each in node.inputs[1:])

    def _is_free(self, node: ir.Node) -> bool:
        sized = all(each is None or static_shape(each) is not None for each in (*node.inputs, *node.outputs))
        return sized and node.graph is self.b.root.graph and not self.b.excluded(node)

    def is_internal(self, value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
        """Returns whether the value is only moved into later assignments."""
        return (
            bool(depth)
            and not value.is_graph_output()
            and all(
                self.assigns(node) or (self.moves(node) and self.is_internal(node.outputs[0], depth - 1))
                for node in value.consumers()
            )
        )

    def steps_to(self, result: ir.Value) -> list[ir.Node]:
        """Returns the assignments that make this value, and the moves between them, in running order."""
        steps, pending = set[ir.Node](), [result]
        while pending:
            moves, node = [], pending.pop().producer()
            while node is not None and self.moves(node):
                moves.append(node)
                node = operand(node).producer()
            assigned = node is not None and self.assigns(node)
            steps.update(moves if assigned else _transposing(moves))
            if node is not None and assigned and node not in steps:
                steps.add(node)
                pending += [operand(node), operand(node, 2)]
        return [node for node in self.b.root.graph or () if node in steps]

    def traced(self, steps: list[ir.Node]) -> Array:
        """Runs the steps on the numbers of the elements, and returns the last result."""
        held: dict[ir.Value, Array] = {}
        reads = Counter(value for node in steps for value in _data(node))
        for node in steps:
            for value in (*_data(node), node.outputs[0]):
                need(0 < math.prod(sizes_of(value)) <= _MAX_ELEMENTS, _UNTRACEABLE)
            for value in (value for value in _data(node) if value not in held):
                held[value] = self._numbered(value)
            held[node.outputs[0]] = self._run(node, *(held[value] for value in _data(node)))
            reads.subtract(_data(node))
            held = {value: numbers for value, numbers in held.items() if reads[value] or value is node.outputs[0]}
        return held[steps[-1].outputs[0]]

    def _numbered(self, value: ir.Value) -> Array:
        shape = sizes_of(value)
        if self.is_fixed(value):
            array = self._array(value)
            need((array == array.flat[0]).all(), "it assigns to or from a constant whose elements differ")
            if (fill := float(array.flat[0])) not in self.fills:
                self.fills.append(fill)
            return np.broadcast_to(np.int32(-1 - self.fills.index(fill)), shape)
        self.sources.append(value)
        self.starts.append(self.starts[-1] + math.prod(shape))
        need(self.starts[-1] < 2**31, _UNTRACEABLE)
        return np.arange(*self.starts[-2:], dtype=np.int32).reshape(shape)

    def _array(self, value: ir.Value) -> Array:
        if (array := array_of(value)) is not None:
            return array
        node = known(value.producer(), "")
        self.folded.add(node)
        inputs = [
            None if each is None else constant_value(f"in{index}", as_tensor(self._array(each)))
            for index, each in enumerate(node.inputs)
        ]
        copy = ir.node(node.op_type, inputs, dict(node.attributes), outputs=[ir.Value(name="out", type=value.type)])
        try:
            return read(known(evaluate(copy, self.b.opsets)[0], ""))
        except RunError:
            raise MatchFailure("ONNX Runtime cannot compute it") from None

    def _run(self, node: ir.Node, data: Array, updates: Array | None = None) -> Array:
        if updates is not None:
            return _scattered(node, data, self._array(operand(node, 1)), updates)
        if is_op(node, "Transpose"):
            return data.transpose(attribute(node, "perm"))
        if is_op(node, "Gather", "Slice"):
            return selected(node, data)
        return data.reshape(sizes_of(node.outputs[0]))


def _transposing(moves: list[ir.Node]) -> list[ir.Node]:
    """Returns the Transposes that end these moves. An exporter may move an update's batch, which the DLA cannot do."""
    return list(itertools.takewhile(lambda node: is_op(node, "Transpose"), moves))


def _data(node: ir.Node) -> list[ir.Value]:
    return [operand(node, index) for index in ((0, 2) if is_op(node, *SCATTERS) else (0,))]


def _scattered(node: ir.Node, data: Array, index: Array, updates: Array) -> Array:
    if is_op(node, "ScatterND"):
        places = list(np.moveaxis(index, -1, 0))
        fits = 0 < len(places) <= data.ndim and updates.shape == (*index.shape[:-1], *data.shape[len(places) :])
    else:
        places, fits = (
            list(np.indices(index.shape, sparse=True)),
            index.shape == updates.shape and index.ndim == data.ndim,
        )
        places[attribute(node, "axis", 0)] = index
    need(fits, "its indices and its updates differ in shape")
    target, result = tuple(map(in_range, places, data.shape)), data.copy()
    result[target] = updates
    need((result[target] == updates).all(), "two of its updates overwrite one element, in an undefined order")
    return result
