"""Compares two models that make discrete choices, where rounding swaps near ties and so reorders all that follows.

The original is run again, and made to follow each choice of the other model. Three things must then hold:

- What comes before a choice agrees within the tolerance: its operands, and the tensors that it picks from.
- The choice is made by the same op with the same attributes, and its members are nearly the original's own, as a set.
- What comes after it agrees within the tolerance, value by value, since both models took the same members.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from surgery.graph.choices import chosen_from, is_choice, operands
from surgery.graph.constants import FLOATS, Array, array_of
from surgery.graph.cutting import tensors_by_name
from surgery.graph.names import Names
from surgery.graph.nodes import attribute, is_op, label, schema_of, subgraphs, walk
from surgery.graph.shapes import rank_of
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import open_runner, outputs, runnable
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Cut, Stubs
from surgery.verify.comparison import Comparison, open_chain
from surgery.verify.metric import Difference
from surgery.verify.sets import Overlap
from surgery.verify.swaps import overlap_of

Numbered = Iterable[tuple[int, Mapping[str, Array]]]


def compare_around_choices(
    original: Snapshot, chain: Sequence[Snapshot], samples: Numbered, stubs: Stubs, tolerance: float, *,
    lossy: bool,
) -> Comparison | None:  # fmt: skip
    """Returns the comparison, or None if the models share no choice or the original cannot follow the other's."""
    model = runnable(original)
    probes = _Probes(model)
    if not probes.choices:
        return None
    found = Comparison(outputs=frozenset(value.name or "" for value in model.graph.outputs))
    differences: dict[str, Difference] = defaultdict(Difference)
    try:
        with open_chain(chain, stubs, probes.of_the_other, few=True, singly=True) as other:
            if not probes.paired:
                return None
            with open_runner(original, stubs, probes.of_the_original, few=True) as follower:
                for index, feeds in samples:
                    (gots,) = other.run_each([feeds])
                    wants = follower.run({**feeds, **{fed: gots[key] for fed, key in probes.fed.items()}})
                    for key, want, got in probes.tensors(wants, gots):
                        if key not in differences and lossy and key not in found.outputs and _is_score(want):
                            differences[key].least_scale = 1.0  # as for scores beside boxes, in a head with no choice
                        error = differences[key].add(want, got)
                        found.by_sample[index] = max(found.by_sample.get(index, 0.0), error)
                    for name, overlap in probes.overlaps(wants, gots, tolerance):
                        found.choices.setdefault(name, Overlap()).add(overlap)
            found.left_out = sorted(other.left_out & found.outputs)
    except (RunError, IndexError):  # a choice of the other model does not fit the original's tensors
        return None
    found.differences = dict(differences)
    return found


def _is_score(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and bool(((array >= 0) & (array <= 1)).all())


class _Probes:
    """Reads the same tensors in both models. A choice is identified by its last output's name, which passes keep."""

    def __init__(self, original: ir.Model) -> None:
        self.choices = {node.outputs[-1].name: node for node in original.graph if is_choice(node)}
        self._opsets = original.opset_imports
        self._sources = {f"tensor '{v.name}' before the choice": v.name for v in chosen_from(original.graph)}
        self.paired: dict[str | None, ir.Node] = {}
        self.fed: dict[str, str] = {}  # the original's new inputs, each with the key of the other's result

    def of_the_other(self, model: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
        wanted = self._shared(model, cut, names)
        for node in model.graph:
            own = self.choices.get(node.outputs[-1].name)
            if own is not None and cut.lost.isdisjoint(node.outputs):
                if _signature(node, model.opset_imports) == _signature(own, self._opsets):
                    self.paired[node.outputs[-1].name] = own
                    wanted |= _io_by_key(node, own)
        return wanted

    def of_the_original(self, model: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
        nodes = {node: own for node in model.graph if (own := self.paired.get(node.outputs[-1].name)) is not None}
        followed = {}
        for node, own in nodes.items():
            for key, value in zip(_keys(own)[1], node.outputs, strict=True):
                followed[value] = fed = ir.Value(name=names.fresh(f"{value.name}@chosen"), type=value.type)
                model.graph.inputs.append(fed)
                self.fed[fed.name or ""] = key
                for use in value.uses():
                    use.node.replace_input_with(use.idx, fed)
        wanted = {key: followed.get(value, value) for key, value in self._shared(model, cut, names).items()}
        return wanted | {key: value for node, own in nodes.items() for key, value in _io_by_key(node, own).items()}

    def _shared(self, model: ir.Model, cut: Cut, names: Names) -> dict[str, ir.Value]:
        tensors = tensors_by_name(model.graph)
        return {**outputs(model, cut, names), **{k: tensors[n] for k, n in self._sources.items() if n in tensors}}

    def tensors(self, wants: Mapping[str, Any], gots: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """Yields the key, the expected value and the actual value of each tensor that must be within the tolerance."""
        results = set(self.fed.values())
        for key in (key for key in wants if key in gots and key not in results):
            if key not in self._sources or np.shape(wants[key]) == np.shape(gots[key]):  # else it has another layout
                yield key, wants[key], gots[key]
        for node in (node for node in self.paired.values() if is_op(node, "TopK")):
            (scores, *_), (best, indices) = _keys(node)
            yield best, np.take_along_axis(wants[scores], gots[indices], attribute(node, "axis", -1)), gots[best]

    def overlaps(
        self, wants: Mapping[str, Any], gots: Mapping[str, Any], tolerance: float
    ) -> Iterator[tuple[str, Overlap]]:
        for node in self.paired.values():
            given, results = _keys(node)
            own, other = ([side[key] for key in results] for side in (wants, gots))
            yield label(node), overlap_of(node, [wants[key] for key in given], own, other, tolerance)


def _keys(node: ir.Node) -> tuple[list[str], list[str]]:
    """Returns the keys of a choice's operands and of its results, which are the same in both models."""
    name = f"the {node.op_type} that makes '{node.outputs[-1].name}'"
    counts = ("input", len(operands(node))), ("result", len(node.outputs))
    given, results = ([f"{side} {index} of {name}" for index in range(number)] for side, number in counts)
    return given, results


def _io_by_key(node: ir.Node, original: ir.Node) -> dict[str, ir.Value]:
    given, results = _keys(original)
    return dict(zip((*given, *results), (*operands(node), *node.outputs), strict=True))


def _signature(node: ir.Node, opsets: Mapping[str, int]) -> Hashable:
    """Returns a key that is equal for two nodes that make the same choice from equal operands."""
    held = [each for graph in subgraphs(node) for each in walk(graph)]
    inside = [(_attributes(each, opsets), _constants(each)) for each in held]
    return repr((_attributes(node, opsets), [value is None for value in node.inputs], len(operands(node)), inside))


def _attributes(node: ir.Node, opsets: Mapping[str, int]) -> object:
    schema, found = schema_of(node, opsets), {}
    for name, formal in schema.attributes.items() if schema else ():
        if formal.default_value.type:
            found[name] = onnx.helper.get_attribute_value(formal.default_value)
    if not subgraphs(node):
        found |= {name: attribute(node, name) for name in node.attributes}
    if isinstance(found.get("axis"), int) and node.inputs and (rank := rank_of(node.inputs[0])):
        found["axis"] %= rank
    return node.domain, node.op_type, len(node.outputs), sorted(found.items())


def _constants(node: ir.Node) -> list[object]:
    """Returns a node's constants, without a Slice's axes and steps, whose defaults convert-dtype makes explicit."""
    inputs = node.inputs[:3] if is_op(node, "Slice") else node.inputs
    arrays = ((array, value) for value in inputs if value is not None and (array := array_of(value)) is not None)
    return [
        (a if v.dtype in FLOATS or a.dtype.kind != "i" else a.clip(-(2**31), 2**31 - 1)).tolist() for a, v in arrays
    ]
