"""Finds a small set of nodes to keep in FP32 when a half-precision model misses the tolerance.

Sets are tried from the likeliest and cheapest to the largest. The first set that passes is then shrunk by leaving out
ever smaller pieces of it. Convolutions are tried last, and a set with all of them does not count as a solution.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from surgery.graph.nodes import is_op
from surgery.graph.shapes import static_shape
from surgery.passes.precision.digits import computation_of, is_convolution, is_layer, sensitive_input

Group = Mapping[ir.Node, str]  # nodes that are tried together, each with what it computes
Trial = Callable[[Group], float]  # the error with these nodes in FP32, as a multiple of the tolerance

_NEAR = 4  # times the tolerance. Rounding errors can cancel, so below this a subset may do better than the whole set
# The search is bounded in trials, not in seconds, so that every run gives the same model.
_MOST_ADDITIONS = 10
_MOST_REMOVALS, _REMOVAL_ELEMENTS = 48, 2**27  # a model with larger tensors gets fewer removals
_LAYER_REMOVALS = 16  # the minimum number of removals if the set holds layers


class _Trials:
    def __init__(self, trial: Trial, first_error: float) -> None:
        self._trial, self._found = trial, {frozenset[ir.Node](): first_error}

    def __len__(self) -> int:
        return len(self._found)

    def excess(self, groups: Sequence[Group]) -> float:
        if (key := frozenset(joined := _joined(groups))) not in self._found:
            self._found[key] = self._trial(joined)
        return self._found[key]


def find_fp32_nodes(nodes: Sequence[ir.Node], trial: Trial, first_error: float) -> Group | None:
    """Returns a subset of the nodes with which the trial passes. It is the set of the last trial that passed.

    `first_error` is the trial's result with no node in FP32.
    """
    trials = _Trials(trial, first_error)
    passing = next((groups for groups in _candidates(nodes, trials) if trials.excess(groups) <= 1), None)
    if passing is None:
        return None
    layers = [group for group in passing if any(map(is_layer, group))]
    others = [group for group in passing if not any(map(is_layer, group))]
    elements = sum(math.prod(static_shape(value) or (2**16,)) for node in nodes for value in node.outputs)
    least = _LAYER_REMOVALS if layers else 0
    last = len(trials) + max(min(_MOST_REMOVALS, _REMOVAL_ELEMENTS // max(elements, 1)), least)

    def passes(groups: Sequence[Group]) -> bool:
        return len(trials) < last and trials.excess(groups) <= 1

    layers = _smaller(layers, lambda some: passes([*others, *some]))  # these cost the most, so they go first
    if (convolutions := set(filter(is_convolution, nodes))) and convolutions <= _joined(layers).keys():
        return None
    groups = [*_smaller(others, lambda some: passes([*some, *layers])), *layers]
    # A group that is known to need precision stays whole, because a part of it may pass on these samples only.
    known = [group for group in groups if all(group.values())]
    singles = [{node: what} for group in groups if not all(group.values()) for node, what in group.items()]
    return _joined([*known, *_smaller(singles, lambda some: passes([*known, *some]))])


def _joined(groups: Sequence[Group]) -> Group:
    return {node: what for group in reversed(groups) for node, what in group.items()}


def _candidates(nodes: Sequence[ir.Node], trials: _Trials) -> Iterator[Sequence[Group]]:
    """Yields ever larger sets: precision-sensitive nodes, nodes without weights, other layers, then convolutions."""
    suspects = _suspects(nodes)
    yield from suspects.values()
    yield (every_suspect := [group for groups in suspects.values() for group in groups])
    light = _regions([node for node in nodes if not is_layer(node)])
    layers: list[Group] = [{node: ""} for node in nodes if is_layer(node) and not is_convolution(node)]
    yield from _additions(every_suspect, light, trials)
    yield from _additions([], [*every_suspect, *light], trials) if every_suspect else ()
    yield from _additions([*every_suspect, *light], layers, trials)
    yield [*every_suspect, *light, *layers, *({node: ""} for node in nodes if is_convolution(node))]


def _additions(start: Sequence[Group], more: Sequence[Group], trials: _Trials) -> Iterator[Sequence[Group]]:
    """Yields `start` plus all of `more`. If either set nearly passes, also adds each piece of `more` that helps."""
    whole = [*start, *more]
    if trials.excess(start) >= _NEAR:
        yield whole
    if trials.excess(start) < _NEAR or trials.excess(whole) < _NEAR:
        best, last = start, len(trials) + _MOST_ADDITIONS
        for first, end in _pieces(len(more)):
            if len(trials) < last:
                yield (larger := [*best, *more[first:end]])
                best = min(best, larger, key=trials.excess)
    yield whole


def _pieces(length: int) -> Iterator[tuple[int, int]]:
    """Yields the bounds of a list's halves, then of its quarters and so on, each time starting from the end."""
    size = length
    while size > 1:
        size = (size + 1) // 2
        yield from ((max(end - size, 0), end) for end in range(length, 0, -size))


def _suspects(nodes: Sequence[ir.Node]) -> dict[str, list[Group]]:
    """Returns, by op type, each node that is sensitive to its input's absolute error, with that input's producers."""
    found, seen, free = defaultdict[str, list[Group]](list), defaultdict[str, set[ir.Node]](set), set(nodes)
    for node in nodes:
        if (sensitive := sensitive_input(node)) is not None:
            kind = "Sin" if is_op(node, "Cos", "Tan") else node.op_type
            members = (each for each in (node, *computation_of(sensitive[0], seen[kind])) if each in free)
            found[kind].append(dict.fromkeys((each for each in members if not is_convolution(each)), sensitive[1]))
    return dict(sorted(found.items(), key=lambda item: sum(map(len, item[1]))))


def _regions(nodes: Sequence[ir.Node]) -> list[Group]:
    """Returns the connected components of the nodes, in execution order."""
    unseen, regions = set(nodes), list[Group]()
    for start in nodes:
        if start in unseen:
            unseen.remove(start)
            region = [start]
            for node in region:
                neighbours = [each for each in (*node.predecessors(), *node.successors()) if each in unseen]
                region += dict.fromkeys(neighbours)
                unseen.difference_update(neighbours)
            regions.append(dict.fromkeys(region, ""))
    return regions


def _smaller(groups: Sequence[Group], passes: Callable[[Sequence[Group]], bool]) -> list[Group]:
    """Returns the groups without each piece that the rest can pass without."""
    kept = dict(enumerate(groups))
    for first, end in _pieces(len(groups)):
        if not kept.keys().isdisjoint(range(first, end)):
            fewer = {index: group for index, group in kept.items() if not first <= index < end}
            kept = fewer if passes(list(fewer.values())) else kept
    return list(kept.values())
