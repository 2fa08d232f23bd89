"""Replaces sequences and optionals with plain tensors, where their contents are known at conversion time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import array_of, scalar_of
from surgery.graph.nodes import attribute, input_at, is_op, operand
from surgery.graph.rewrite import Builder, MatchFailure, known, need, rule
from surgery.passes.legalizing.helpers import size_of, sliced, with_axes

_Element = Callable[[], ir.Value]  # builds the tensor lazily, as most consumers need only one of many


def _position(value: ir.Value | None, default: int = 0) -> int:
    return default if value is None else int(known(scalar_of(value), "an index into its sequence is computed"))


def _itself(value: ir.Value) -> _Element:
    return lambda: value


def _elements(b: Builder, sequence: ir.Value) -> list[_Element]:
    edits = []
    while (source := sequence.producer()) is not None and is_op(source, "SequenceInsert", "SequenceErase", "Identity"):
        edits.append(source)
        sequence = operand(source)
    if source is not None and is_op(source, "SplitToSequence"):
        elements = _pieces(b, source)
    elif source is not None and is_op(source, "SequenceConstruct", "SequenceEmpty"):
        elements = [_itself(value) for value in source.inputs if value is not None]
    else:
        raise MatchFailure("its sequence is an input, or comes from a loop")
    for edit in reversed(edits):
        if is_op(edit, "SequenceInsert"):
            elements.insert(_position(input_at(edit, 2), len(elements)), _itself(operand(edit, 1)))
        elif is_op(edit, "SequenceErase"):
            del elements[_within(_position(input_at(edit, 1), -1), elements)]
    return elements


def _within(index: int, elements: list[_Element]) -> int:
    need(-len(elements) <= index < len(elements), "it reads past the end of its sequence")
    return index


def _split_sizes(split: ir.Node) -> np.ndarray:
    given = input_at(split, 1)
    return np.array(1) if given is None else known(array_of(given), "the sizes of its pieces are computed")


def _piece(b: Builder, split: ir.Node, start: int, end: int) -> ir.Value:
    axis = attribute(split, "axis", 0)
    piece = sliced(b, operand(split), axis, start, end)
    keeps_the_axis = input_at(split, 1) is not None or attribute(split, "keepdims", 1)
    return piece if keeps_the_axis else with_axes(b, "Squeeze", piece, axis)


def _pieces(b: Builder, split: ir.Node) -> list[_Element]:
    if (sizes := _split_sizes(split)).ndim:
        bounds = [0, *itertools.accumulate(sizes.tolist())]
    else:
        size = known(size_of(operand(split), attribute(split, "axis", 0)), "the number of its pieces is not static")
        bounds = [*range(0, size, int(sizes)), size]
    return [functools.partial(_piece, b, split, start, end) for start, end in itertools.pairwise(bounds)]


@rule("SequenceAt")
def read_a_sequence_at_a_constant(b: Builder, node: ir.Node) -> ir.Value:
    """SequenceAt(sequence, constant) -> that tensor, or that Slice."""
    index, source = _position(node.inputs[1]), operand(node).producer()
    if source is not None and is_op(source, "SplitToSequence") and index >= 0:
        if not (size := _split_sizes(source)).ndim:  # the number of pieces does not matter then
            return _piece(b, source, index * int(size), (index + 1) * int(size))
    elements = _elements(b, operand(node))
    return elements[_within(index, elements)]()


@rule("SequenceLength")
def counted_a_sequence(b: Builder, node: ir.Node) -> ir.Value:
    """SequenceLength(sequence) -> a constant."""
    return b.constant(np.int64(len(_elements(b, operand(node)))))


@rule("ConcatFromSequence")
def joined_a_sequence(b: Builder, node: ir.Node) -> ir.Value:
    """ConcatFromSequence(sequence) -> Concat of its tensors."""
    tensors, axis = [element() for element in _elements(b, operand(node))], attribute(node, "axis")
    if attribute(node, "new_axis"):
        tensors = [with_axes(b, "Unsqueeze", each, axis) for each in tensors]
    return b.Concat(*tensors, axis=axis)


@rule("OptionalGetElement", "OptionalHasElement")
def opened_an_optional(b: Builder, node: ir.Node) -> ir.Value:
    """OptionalGetElement(Optional(x)) -> x, and OptionalHasElement of it -> a constant."""
    content = input_at(node, 0)
    if content is not None and (source := content.producer()) is not None and is_op(source, "Optional"):
        content = input_at(source, 0)
    elif content is not None:
        need(isinstance(content.type, (ir.TensorType, ir.SequenceType)), "its optional is an input or is computed")
    if is_op(node, "OptionalHasElement"):
        return b.constant(np.array(content is not None))
    return known(content, "its optional is empty")


RULES = [read_a_sequence_at_a_constant, counted_a_sequence, joined_a_sequence, opened_an_optional]
