"""Holds what a head computes for each anchor as sums of the channels of feature maps, and builds those as layers.

Moving features costs nothing in this form, and a run of linear arithmetic collapses into one layer.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.nodes import is_op
from surgery.graph.origins import IS_UNTRAINED
from surgery.graph.shapes import sizes_of
from surgery.passes.lowering.axes import CHANNELS, joined, mixed_channels
from surgery.passes.lowering.builder import LoweringBuilder


class FeatureMap:
    """A tensor of rank 4 for one scale. Its nodes are built when they are first needed."""

    def __init__(self, build: Callable[[LoweringBuilder], ir.Value]) -> None:
        self._build = build
        self._built: ir.Value | None = None

    def value(self, b: LoweringBuilder) -> ir.Value:
        if self._built is None or (self._built.graph is None and self._built.producer() not in b.nodes):
            self._built = self._build(b)
        return self._built

    def features(self, channels: Array) -> Array:
        """Returns an array of the features that are these channels of the map."""
        return as_features([Feature({(self, int(each)): 1.0}) for each in channels.flat], channels.shape)


@dataclass(frozen=True, eq=False)
class Feature:
    """One number for each position of a scale: a weighted sum of channels, plus an offset."""

    weights: Mapping[tuple[FeatureMap, int], float]
    offset: Array | float = 0.0  # one for all positions, or one for each

    def __add__(self, other: Feature) -> Feature:
        sums = {key: self.weights.get(key, 0) + weight for key, weight in other.weights.items()}
        return Feature({**self.weights, **sums}, self.offset + other.offset)

    def __mul__(self, gain: float) -> Feature:
        return Feature({key: weight * gain for key, weight in self.weights.items()}, self.offset * gain)

    def shifted(self, offset: Array) -> Feature:
        return replace(self, offset=self.offset + offset)


def as_features(features: Sequence[Feature], shape: Sequence[int]) -> Array:
    return np.array(features, object).reshape(shape)


def as_a_map(b: LoweringBuilder, features: Array) -> ir.Value:
    """Builds the feature map whose channels are these features, in row-major order."""
    rows: dict[tuple[FeatureMap, ...], list[int]] = defaultdict(list)
    for row, feature in enumerate(features.flat):
        rows[tuple(dict.fromkeys(source for source, _ in feature.weights))].append(row)
    parts = [_summed(b, maps, list(features.ravel()[own])) for maps, own in rows.items()]
    return _picked(b, joined(b, parts, CHANNELS), np.argsort(np.concatenate(list(rows.values()))))


def _summed(b: LoweringBuilder, maps: Sequence[FeatureMap], features: Sequence[Feature]) -> ir.Value:
    x = functools.reduce(b.Add, (_term(b, source, features) for source in maps))
    offsets = np.stack(np.broadcast_arrays(*(np.atleast_1d(each.offset) for each in features)))
    return b.Add(x, per_position(b, offsets, x)) if offsets.any() else x


def _term(b: LoweringBuilder, source: FeatureMap, features: Sequence[Feature]) -> ir.Value:
    """Builds the part of the features that comes from one map."""
    rows = [{channel: weight for (own, channel), weight in each.weights.items() if own is source} for each in features]
    if all(len(row) == 1 for row in rows):
        channels, gains = map(np.array, zip(*(item for row in rows for item in row.items()), strict=True))
        x = _picked(b, source.value(b), channels)
        return x if (gains == 1).all() else b.Mul(x, per_position(b, gains[:, np.newaxis], x))
    used = np.array(sorted({channel for row in rows for channel in row}))
    x, start = _picked(b, source.value(b), used), len(b.nodes)
    result = mixed_channels(b, x, np.array([[row.get(channel, 0) for channel in used] for row in rows]))
    for node in b.nodes[start:]:
        IS_UNTRAINED.set(node, is_op(node, "Conv"))
    return result


def _picked(b: LoweringBuilder, x: ir.Value, channels: Array) -> ir.Value:
    if (np.diff(channels) == 1).all():
        return b.cropped(x, {CHANNELS: (int(channels[0]), int(channels[-1]) + 1)})
    result = b.Gather(x, channels.astype(np.int64), axis=CHANNELS)
    IS_UNTRAINED.set(b.nodes[-1], True)
    return result


def per_position(b: LoweringBuilder, numbers: Array, like: ir.Value) -> ir.Value:
    """Returns a constant for the map `like`, from a row for each channel. A row has one number, or one a position."""
    grid = sizes_of(like)[2:] if numbers.shape[1] > 1 else (1, 1)
    return b.numbers(numbers.reshape(1, -1, *grid), like)
