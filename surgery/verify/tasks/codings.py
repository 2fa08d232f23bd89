"""The ways in which a detector's four numbers stand for a box. They are plain data, so a parser can be generated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from surgery.graph.constants import Array
from surgery.verify.tasks.scores import sigmoid

RAW = 16.0  # the offsets and logarithms of boxes that are still to be decoded are smaller than this


class Grid(NamedTuple):
    """The cells of one scale, with one candidate box in each, row by row."""

    rows: int
    columns: int
    stride: tuple[float, float]  # a cell's width and height in the input's pixels
    anchor: tuple[float, float] = (1, 1)  # the width and height that a box's size is relative to


@dataclass(frozen=True)
class BoxCoding:
    """Calling it turns boxes into the corners x1, y1, x2, y2, in the input's pixels.

    corners, centres:  finished boxes, as corners or as a centre and a size, which are multiplied by `gain`
    cells:             an offset from the cell and the logarithm of a size, as YOLOX gives them
    anchors:           YOLOv5's, after the Sigmoid. With `anchor_logits`, before it
    shares:            the tanh of an offset from the cell, and the logit of a share of the input, as FastestDet's
    """

    kind: Literal["corners", "centres", "cells", "anchors", "anchor_logits", "shares"]
    gain: tuple[int, int] = (1, 1)
    grids: tuple[Grid, ...] = ()

    @cached_property
    def _columns(self) -> Array:
        """For each candidate: its cell, its stride and its anchor."""
        tables = []
        for grid in self.grids:
            cells = np.indices((grid.rows, grid.columns))[::-1].reshape(2, -1).T
            tables.append(np.hstack([cells, np.tile([*grid.stride, *grid.anchor], (len(cells), 1))]))
        return np.concatenate(tables)

    def __call__(self, box: Array) -> Array:
        if not self.grids:
            corners = box if self.kind == "corners" else _corners(box[..., :2], box[..., 2:])
            return corners if self.gain == (1, 1) else corners * np.tile(self.gain, 2)
        cells, strides, anchors = np.split(self._columns.reshape(*box.shape[:-1], 6), 3, -1)
        if self.kind == "cells":
            offsets, sizes = box[..., :2], np.exp(box[..., 2:].clip(max=RAW))
        elif self.kind == "shares":
            offsets, sizes = np.tanh(box[..., :2]), sigmoid(box[..., 2:])
        else:
            twice = 2 * (box if self.kind == "anchors" else sigmoid(box))
            offsets, sizes = twice[..., :2] - 0.5, twice[..., 2:] ** 2
        return _corners((cells + offsets) * strides, sizes * anchors)


def _corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
