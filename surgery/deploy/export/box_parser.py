"""Describes a detector's head as tables of offsets and strides, from which DeepStream's box parser is generated."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surgery.graph.constants import Array
from surgery.inference.deployment import Tensor
from surgery.verify.tasks.codings import BoxCoding, Grid
from surgery.verify.tasks.heads import Head

_APART = 2**40  # between the positions of two outputs


class Field(NamedTuple):
    """Where a value of each candidate box is: at `start + row * row_stride + column * column_stride` of an output."""

    output: int
    start: int
    row_stride: int
    column_stride: int
    columns: int


class Candidates(NamedTuple):
    rows: int
    coding: BoxCoding
    grid: Grid
    box: Field
    scores: Field
    objectness: Field | None
    classes: Field | None


def candidates_of(head: Head, outputs: Sequence[Tensor]) -> Iterator[Candidates]:
    """The head is given each element's position in place of its value, so its views show where it reads."""
    positions = {
        each.name: np.arange(math.prod(each.shape or ())).reshape(each.shape or ()) + index * _APART
        for index, each in enumerate(outputs)
        if each.name in head.outputs
    }
    for level in head.levels(positions, 0):
        total, start = level.box.size // 4, 0
        for grid in level.decode.grids or [Grid(1, total, (1, 1))]:
            rows = slice(start, start := start + grid.rows * grid.columns)
            box, scores = (_field(each.reshape(total, -1)[rows]) for each in (level.box, level.scores))
            objectness, classes = (
                None if each is None else _field(each.reshape(total, -1)[rows])
                for each in (level.objectness, level.classes)
            )
            yield Candidates(grid.rows * grid.columns, level.decode, grid, box, scores, objectness, classes)


def _field(positions: Array) -> Field:
    first, (rows, columns) = int(positions[0, 0]), positions.shape
    by_row, by_column = int(positions[min(1, rows - 1), 0]) - first, int(positions[0, min(1, columns - 1)]) - first
    assert (positions == first + by_row * np.arange(rows)[:, np.newaxis] + by_column * np.arange(columns)).all()
    return Field(*divmod(first, _APART), by_row, by_column, columns)
