"""Chooses where to measure INT8 accuracy in a model that ends in a selection op, such as TopK or NonMaxSuppression.

Any rounding swaps nearly equal scores and so reorders the output rows, which makes their signal-to-noise ratio
meaningless. It is measured on the inputs of the selection instead: the scores, and the boxes that are selected from.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from surgery.graph.choices import after_choices, chosen_from, is_choice, operands
from surgery.graph.constants import FLOATS, is_constant
from surgery.graph.cutting import tensors_by_name
from surgery.graph.names import Names
from surgery.runtime.runner import outputs
from surgery.runtime.stubs import Cut
from surgery.verify.accuracy import BEFORE_THE_CHOICE


@dataclass(frozen=True)
class FinalChoices:
    reordered: tuple[str, ...] = ()  # the float outputs that depend on a selection op
    entering: tuple[str, ...] = ()  # the tensors that are compared instead

    @classmethod
    def of(cls, graph: ir.Graph, in_int8: Collection[ir.Node]) -> FinalChoices:
        """Returns an empty record if an INT8 layer follows a selection op, as only the outputs show its error."""
        after = after_choices(graph)
        reordered = tuple(value.name or "" for value in graph.outputs if value in after and value.dtype in FLOATS)
        if not reordered or any(node.outputs[0] in after for node in in_int8):
            return cls()
        scores = (value for node in graph if is_choice(node) for value in operands(node) if value not in after)
        floats = (value for value in (*scores, *chosen_from(graph)) if value.dtype in FLOATS and not is_constant(value))
        return cls(reordered, tuple(dict.fromkeys(value.name or "" for value in floats)))

    def before(self, model: ir.Model, _cut: Cut, _names: Names) -> Mapping[str, ir.Value]:
        """A probe that returns the inputs of the selection ops."""
        tensors = tensors_by_name(model.graph)
        return {name + BEFORE_THE_CHOICE: tensors[name] for name in self.entering if name in tensors}

    def with_outputs(self, model: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
        """A probe that returns the inputs of the selection ops and the model's outputs."""
        return {**outputs(model, cut, names), **self.before(model, cut, names)}
