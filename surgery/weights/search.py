"""Searches a checkpoint, by value alone, for every recipe that reproduces a stored weight."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.weights import Filters
from surgery.storage.checkpoint import Checkpoint
from surgery.weights.heuristics import is_distinctive
from surgery.weights.recipes import Arranged, Folded, Gain, Norm, Pieced, Recipe, Shift, folding_ulps, is_near, vector

T = TypeVar("T")
_USUAL_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 2e-5)
_MAX_PARTS, _MAX_PIECES = 4, 16  # an LSTM has four gates, and its bias joins four such tensors
_MAX_AXES, _PROBES = 4, 24
# Each framework's suffixes for a BatchNorm's mean, variance, scale and shift.
_NORMS = (
    ("running_mean", "running_var", "weight", "bias"),
    ("moving_mean", "moving_variance", "gamma", "beta"),
    ("_mean", "_variance", "weight", "bias"),
    ("mean", "var", "scale", "bias"),
)
_LAST_WORD = re.compile(r"(weight|kernel)(?=(:0)?$)")


def norms_in(checkpoint: Checkpoint) -> list[Norm]:
    found = {}
    for name, words in itertools.product(checkpoint.tensors, _NORMS):
        if match := re.fullmatch(rf"(|.*[./_]){words[1]}(:0)?", name):
            shape, names = checkpoint.shape(name), (f"{match[1]}{word}{match[2] or ''}" for word in words)
            mean, _, scale, shift = (
                each if each in checkpoint.tensors and checkpoint.shape(each) == shape else None for each in names
            )
            if mean is not None and len(shape) == 1 and name not in found:
                found[name] = Norm(match[1][:-1], mean, name, scale, shift)
    return list(found.values())


def bias_beside(kernel: str, checkpoint: Checkpoint, channels: int) -> str | None:
    name = _LAST_WORD.sub("bias", kernel)
    return name if name != kernel and name in checkpoint.tensors and checkpoint.shape(name) == (channels,) else None


def _where(items: Sequence[T], rows: Array) -> list[T]:
    """Returns the items whose row is all true."""
    return [items[index] for index in np.flatnonzero(rows.all(axis=1)).tolist()]


@dataclass(frozen=True)
class _Slice:
    name: str
    start: int
    stop: int
    whole: bool


class Finder:
    """Finds recipes. It indexes tensors by their first and last values, which no transpose moves, so few are read."""

    def __init__(self, checkpoint: Checkpoint, names: Iterable[str], epsilons: Sequence[float] = ()) -> None:
        self.checkpoint, self._epsilons = checkpoint, tuple(epsilons)
        self.read = functools.lru_cache(maxsize=8)(checkpoint.read)
        self._read_cached = functools.cache(checkpoint.read)  # the search for folds reads the same tensors many times
        self._gain = functools.cache(lambda norm: norm.gain(self._read_cached))
        self._slices: dict[int, list[_Slice]] = defaultdict(list)
        ends: dict[int, list[tuple[float, float]]] = defaultdict(list)
        self._wholes: dict[str, tuple[int, float, float]] = {}  # each tensor's size, first value and last value
        for name in names:
            flat = checkpoint.read(name).ravel()
            for parts in (parts for parts in range(1, _MAX_PARTS + 1) if flat.size and not flat.size % parts):
                size = flat.size // parts
                for start in range(0, flat.size, size):
                    self._slices[size].append(_Slice(name, start, start + size, parts == 1))
                    ends[size].append((float(flat[start]), float(flat[start + size - 1])))
                self._wholes[name] = flat.size, float(flat[0]), float(flat[-1])
        self._ends = {size: np.array(pairs) for size, pairs in ends.items()}

    def _slices_like(self, array: Array, dtype: ir.DataType) -> list[_Slice]:
        if array.size not in self._ends:
            return []
        ends = np.array([float(array.flat[0]), float(array.flat[-1])])
        return _where(self._slices[array.size], is_near(ends, self._ends[array.size], dtype))

    def _arrangements(self, name: str, shape: Sequence[int]) -> list[Arranged]:
        """Returns the identity order and every other axis order that gives this shape. Axes of size 1 are ignored."""
        own, wanted = self.checkpoint.shape(name), [size for size in shape if size != 1]
        long, short = ([axis for axis, size in enumerate(own) if (size != 1) == kind] for kind in (True, False))
        orders = itertools.islice(itertools.permutations(long), 1, None) if len(long) <= _MAX_AXES else ()
        transposed = [(*order, *short) for order in orders if [own[axis] for axis in order] == wanted]
        return [Arranged(name, order) for order in (tuple(range(len(own))), *transposed)]

    def arranged(self, array: Array, dtype: ir.DataType) -> list[Recipe]:
        found: list[Recipe] = []
        for name in (part.name for part in self._slices_like(array, dtype) if part.whole):
            for recipe in self._arrangements(name, array.shape):
                if recipe.gives(array, dtype, self.read):
                    found.append(recipe)
                    if array.ndim > 2:  # for a kernel, the first axis order that matches is enough
                        break
        return found

    def pieced(self, array: Array, dtype: ir.DataType) -> list[Recipe]:
        views = [(array.ravel(), 0), *([(array.T.ravel(), len(array))] if array.ndim == 2 else [])]
        for pieces, (flat, columns) in itertools.product(range(1, _MAX_PIECES + 1), views):
            if flat.size % pieces == 0 and flat.size > pieces:
                blocks = (self._places(block, dtype, alone=pieces == 1) for block in np.split(flat, pieces))
                if len(places := list(itertools.takewhile(bool, blocks))) == pieces:
                    choices = range(max(map(len, places)))  # every candidate for every piece is in some recipe
                    return [Pieced(tuple(each[i % len(each)] for each in places), columns) for i in choices]
        return []

    def _places(self, block: Array, dtype: ir.DataType, *, alone: bool) -> list[tuple[str, int, int]]:
        if not is_distinctive(block):
            return []
        places = {(part.name, part.start, part.stop): None for part in self._slices_like(block, dtype)}
        if alone:  # it may be the first or last rows of a position embedding
            for name, (size, *ends) in self._wholes.items():
                if size > block.size:
                    first, last = is_near(block[[0, -1]], np.array(ends), dtype)
                    places |= dict.fromkeys([(name, 0, block.size)] * int(first))
                    places |= dict.fromkeys([(name, size - block.size, size)] * int(last))
        return [place for place in places if Pieced((place,)).gives(block, dtype, self.read)]

    def folded(
        self, array: Array, dtype: ir.DataType, filters: Filters, bias: Array, norms: Sequence[Norm], *, is_raw: bool
    ) -> list[Recipe]:
        """Returns the BatchNorm folds that reproduce both the weight and the bias. An unusual epsilon is solved for.

        A weight that equals a tensor (`is_raw`) may still hide a fold, such as that of an untrained BatchNorm in FP16.
        """
        norms = self._of_size(norms, filters.count)
        usual = self._with_usual_epsilons(norms)
        if is_raw and array.any():
            usual = [norm for norm in usual if is_near(self._gain(norm), np.ones(1), dtype).all()]
        if not usual:
            return []
        at = np.unravel_index(np.linspace(0, array.size - 1, _PROBES).astype(int), array.shape)
        channels = np.broadcast_to(filters.spread(np.arange(filters.count)), array.shape)[at]
        kernels = [
            (each, each.compute(self._read_cached).reshape(array.shape)[at].astype(np.float64))
            for part in self._slices[array.size]
            if part.whole
            for each in self._arrangements(part.name, array.shape)
        ]

        def proved(kernel: Arranged, probes: Array, tried: Sequence[Norm]) -> Iterator[Recipe]:
            gains = np.array([self._gain(norm)[channels] for norm in tried]).reshape(-1, _PROBES)
            for norm in _where(tried, is_near(array[at], probes * gains, dtype, folding_ulps(dtype))):
                shift = Shift(norm, bias_beside(kernel.source, self.checkpoint, filters.count))
                recipe = Folded(kernel, filters, shift)
                if shift.gives(bias, dtype, self._read_cached) and recipe.gives(array, dtype, self._read_cached):
                    yield recipe

        found = [recipe for kernel, probes in kernels for recipe in proved(kernel, probes, usual)]
        for (kernel, probes), norm in itertools.product(kernels, norms) if not (is_raw or found) else ():
            with np.errstate(all="ignore"):
                tried = self._with_solved_epsilons(norm, array[at].astype(np.float64) / probes, channels)
            found += itertools.islice(proved(kernel, probes, tried), 1)
        return found

    def affine(self, array: Array, dtype: ir.DataType, norms: Sequence[Norm]) -> list[Recipe]:
        """Returns the recipes for a BatchNorm that was exported as a Mul and an Add."""
        tried = self._with_usual_epsilons(self._of_size(norms, array.size))
        recipes = (kind(norm) for norm in tried for kind in (Gain, Shift))
        return [recipe for recipe in recipes if recipe.gives(array, dtype, self._read_cached)]

    def _of_size(self, norms: Sequence[Norm], channels: int) -> list[Norm]:
        return [norm for norm in norms if self.checkpoint.shape(norm.variance) == (channels,)]

    def _with_usual_epsilons(self, norms: Sequence[Norm]) -> list[Norm]:
        return [replace(norm, epsilon=epsilon) for epsilon in self._epsilons or _USUAL_EPSILONS for norm in norms]

    def _with_solved_epsilons(self, norm: Norm, gains: Array, channels: Array) -> list[Norm]:
        """Solves for epsilon at the smallest variance, where it matters most. Returns a norm per rounding of it."""
        variances = vector(self._read_cached, norm.variance, 1)
        scales = np.broadcast_to(vector(self._read_cached, norm.scale, 1), variances.shape)
        wanted = (scales[channels] / gains) ** 2 - variances[channels]
        usable = np.flatnonzero(np.isfinite(wanted))
        if self._epsilons or not usable.size:
            return []
        epsilon = max(float(wanted[usable[variances[channels][usable].argmin()]]), 0)
        guesses = dict.fromkeys((0.0, *(float(f"{epsilon:.{digits}g}") for digits in range(1, 5))))
        return [replace(norm, epsilon=guess) for guess in guesses if guess <= 1 and math.isfinite(guess)]
