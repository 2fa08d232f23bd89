"""How INT8 is judged in a model that ends in a choice, such as TopK or NonMaxSuppression.

Any rounding swaps near ties, and so reorders the rows of the outputs. Their signal-to-noise then says nothing. It is
measured on the tensors that enter the choice instead: its scores, and the boxes that it picks from.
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


@dataclass(frozen=True)
class FinalChoices:
    reordered: tuple[str, ...] = ()  # the float outputs that depend on a choice
    entering: tuple[str, ...] = ()  # the tensors that are judged in their place

    @classmethod
    def of(cls, graph: ir.Graph, in_int8: Collection[ir.Node]) -> FinalChoices:
        """Empty if an INT8 layer follows a choice, because only the outputs show that layer's error."""
        after = after_choices(graph)
        reordered = tuple(value.name or "" for value in graph.outputs if value in after and value.dtype in FLOATS)
        if not reordered or any(node.outputs[0] in after for node in in_int8):
            return cls()
        scores = (value for node in graph if is_choice(node) for value in operands(node) if value not in after)
        floats = (value for value in (*scores, *chosen_from(graph)) if value.dtype in FLOATS and not is_constant(value))
        return cls(reordered, tuple(dict.fromkeys(value.name or "" for value in floats)))

    def before(self, model: ir.Model, _cut: Cut, _names: Names) -> Mapping[str, ir.Value]:
        """A probe for the tensors that enter the choices."""
        tensors = tensors_by_name(model.graph)
        return {f"{name}, before the choice": tensors[name] for name in self.entering if name in tensors}

    def with_outputs(self, model: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
        """A probe for those tensors and for the outputs."""
        return {**outputs(model, cut, names), **self.before(model, cut, names)}
