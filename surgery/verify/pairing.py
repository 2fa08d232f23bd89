"""Pairs the tensors of two models, where passes or other tools may have renamed them.

Tensors are paired by name first. A renamed tensor is recognized by its values, in any order of axes. The rest are
paired by their position in the graph, which is how a renamed tensor with wrong values is found.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.nodes import QUANTIZERS, VIEWS, is_op, operand, reads

_ALIKE = 0.1  # the largest relative RMS error between two tensors that count as the same
_CANDIDATES = 3  # how many of the tensors with the nearest statistics have their values compared
_PROBES = 512  # how many elements are compared
_MOST_AXES = 5  # up to this many axes longer than 1, every axis order is tried
_RESCALED = ".equalized"  # in the name of a tensor whose channels calibration has scaled


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    by: Literal["name", "numbers", "place"]
    # To be read as the first tensor, the second is reshaped to `through` and then transposed by `order`.
    through: tuple[int, ...] | None = None
    order: tuple[int, ...] = ()

    def aligned(self, want: Any, got: Any) -> Any:
        if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)) or want.size != got.size:
            return got
        if self.through is not None and math.prod(self.through) == got.size:
            got = got.reshape(self.through).transpose(self.order)
        return got.reshape(want.shape)


def computed(graph: ir.Graph) -> dict[str, ir.Node]:
    """Returns the tensors that depend on an input, in order, each with its producer."""
    live, found = set(graph.inputs), dict[str, ir.Node]()
    for node in graph:
        if not live.isdisjoint(reads(node)):
            live.update(node.outputs)
            found |= {value.name: node for value in node.outputs if value.name}
    return found


def pair_tensors(
    first: Mapping[str, ir.Node], second: Mapping[str, ir.Node], wants: Mapping[str, Any], gots: Mapping[str, Any]
) -> list[Pair]:
    """Pairs the computed tensors of two graphs, given their values on one sample. The order is the first graph's."""
    first, second = (
        {k: n for k, n in nodes.items() if _is_float(got.get(k))} for nodes, got in ((first, wants), (second, gots))
    )
    pairs = {name: Pair(name, name, "name") for name in first if name in second and wants[name].size == gots[name].size}
    for name in [name for name in pairs if wants[name].shape != gots[name].shape]:
        pairs[name] = _best_layout(name, name, "name", wants[name], gots[name])[1]
    loose = [name for name, node in second.items() if name not in pairs and not _moves(node) and _RESCALED not in name]
    found = _by_numbers([name for name, node in first.items() if not _moves(node)], loose, wants, gots)
    pairs = found | pairs
    pairs |= _by_place(first, {name: second[name] for name in loose}, pairs, wants, gots)
    return [pairs[name] for name in first if name in pairs]


def _is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size > 0


def _moves(node: ir.Node | None) -> bool:
    """Whether the node only passes its input's values on, so that its output could be mistaken for its input."""
    return is_op(node, "Cast", "Transpose", *VIEWS, *QUANTIZERS)


def _by_numbers(
    firsts: list[str], seconds: list[str], wants: Mapping[str, Array], gots: Mapping[str, Array]
) -> dict[str, Pair]:
    """Pairs each of `seconds` with the nearest of `firsts`. Where several pick the same one, the nearest wins."""
    sizes, by_size = {gots[name].size for name in seconds}, defaultdict(list)
    for name in firsts:
        if wants[name].size in sizes:
            by_size[wants[name].size].append(name)
    statistics = {size: np.array([_statistics(wants[name]) for name in names]) for size, names in by_size.items()}
    best: dict[str, tuple[float, Pair]] = {}
    for name in (name for name in seconds if gots[name].size in by_size):
        got = gots[name]
        nearest = np.argsort(np.abs(statistics[got.size] - _statistics(got)).sum(1), kind="stable")[:_CANDIDATES]
        candidates = [by_size[got.size][index] for index in nearest]
        tried = (_best_layout(other, name, "numbers", wants[other], got) for other in candidates)
        error, pair = min(tried, key=lambda each: each[0])
        if error < best.get(pair.first, (_ALIKE,))[0]:
            best[pair.first] = error, pair
    return {name: pair for name, (_, pair) in best.items()}


def _statistics(array: Array) -> Array:
    """Returns statistics that do not depend on the order of the elements."""
    finite = np.nan_to_num(array, nan=0, posinf=0, neginf=0).astype(float)
    return np.array([finite.mean(), np.abs(finite).mean(), finite.std(), finite.min() / 4, finite.max() / 4])


def _best_layout(first: str, second: str, by: Any, want: Array, got: Array) -> tuple[float, Pair]:
    places = np.random.RandomState(0).randint(0, want.size, _PROBES) if want.size > _PROBES else np.arange(want.size)
    expected = np.nan_to_num(want.flat[places].astype(float), posinf=0, neginf=0)

    def error(layout: tuple[tuple[int, ...], tuple[int, ...]]) -> float:
        sampled = got.reshape(layout[0]).transpose(layout[1]).flat[places]
        actual = np.nan_to_num(sampled.astype(float), posinf=0, neginf=0)
        return float(np.linalg.norm(actual - expected) / size) if (size := np.linalg.norm(expected)) else math.inf

    layout = min(_layouts(want.shape, got.shape), key=error)
    return error(layout), Pair(first, second, by, *(layout if sorted(layout[1]) != list(layout[1]) else ()))


def _layouts(wanted: tuple[int, ...], given: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yields (shape, axis order) pairs: the given axes in every order, then the wanted axes stored in every order."""
    wanted, given = (tuple(size for size in shape if size > 1) for shape in (wanted, given))
    for order in itertools.permutations(range(len(given))) if len(given) <= _MOST_AXES else [tuple(range(len(given)))]:
        yield given, order
    for stored in itertools.permutations(range(len(wanted))) if len(wanted) <= _MOST_AXES and wanted != given else ():
        yield tuple(wanted[axis] for axis in stored), tuple(map(int, np.argsort(stored)))


def _by_place(
    first: Mapping[str, ir.Node], loose: Mapping[str, ir.Node], pairs: Mapping[str, Pair],
    wants: Mapping[str, Array], gots: Mapping[str, Array],
) -> dict[str, Pair]:  # fmt: skip
    """Pairs a tensor if exactly one unpaired node of the first graph has the same op, shape and paired inputs."""
    to_first, found = {pair.second: name for name, pair in pairs.items()}, {}
    unpaired = defaultdict(list)
    for name, node in first.items():
        if name not in pairs:
            unpaired[_place(name, node, {}), wants[name].shape].append(name)
    for name, node in loose.items():
        if name not in to_first and len(others := unpaired[_place(name, node, to_first), gots[name].shape]) == 1:
            to_first[name] = other = others.pop()
            found[other] = Pair(other, name, "place")
    return found


def _place(name: str, node: ir.Node, renamed: Mapping[str, str]) -> tuple[object, ...]:
    sources = []
    for value in node.inputs:
        while value is not None and value.name not in renamed and is_op(source := value.producer(), "Cast", "Identity"):
            assert source is not None
            value = operand(source)
        if value is not None and not value.is_initializer() and not is_op(value.producer(), "Constant"):
            sources.append(renamed.get(value.name or "", value.name))
    return node.op_type, [value.name for value in node.outputs].index(name), *sources
