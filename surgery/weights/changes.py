"""Computes and checks the new value of each weight in a load, then writes them all into the model at once."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, as_tensor, constant_value, dims, read, same_numbers
from surgery.graph.names import Names
from surgery.graph.nodes import attribute, input_at
from surgery.graph.provenance import PROVENANCE, Provenance, provenance_or_own
from surgery.graph.weights import aliased_initializer, own_uses, set_weight, store, stored, weights
from surgery.report import PassReport
from surgery.weights.checkpoints import Checkpoints
from surgery.weights.heuristics import filters_of, layers_of
from surgery.weights.problems import BASE, EXPORT, REPAIR, RULES, Problems, show_shapes
from surgery.weights.recipes import Arranged, Folded, Recipe


@dataclass(frozen=True)
class Change:
    tensor: ir.TensorProtocol
    recipe: Recipe


@dataclass
class Changes:
    checkpoints: Checkpoints
    problems: Problems
    weights: dict[ir.Value, Change] = field(default_factory=dict)
    biases: dict[ir.Node, Change] = field(default_factory=dict)  # by layer, as an exporter may share or omit one
    copies: set[ir.Value] = field(default_factory=set)  # Identity copies that keep following their source
    ambiguous: set[ir.Value] = field(default_factory=set)  # several forms matched, so none is recorded for a later load

    def keep(self, weight: ir.Value, recipe: Recipe) -> None:
        """Keeps a weight's bytes as they are, because its source tensors have not changed."""
        self.weights[weight] = Change(stored(weight), recipe)
        if isinstance(recipe, Folded):
            for layer in layers_of(weight):
                if (bias := input_at(layer, 2)) is not None:
                    self.biases[layer] = Change(stored(bias), recipe.shift)

    def derive(self, weight: ir.Value, recipe: Recipe) -> None:
        if change := self._computed(weight.name, stored(weight), recipe):
            self.weights[weight] = change
        if isinstance(recipe, Folded):
            for layer in layers_of(weight):
                self.derive_bias(layer, weight, recipe.shift)

    def derive_bias(self, layer: ir.Node, kernel: ir.Value, recipe: Recipe) -> None:
        bias, channels = input_at(layer, 2), filters_of(layer, dims(stored(kernel))).count
        old = as_tensor(np.zeros(channels), stored(kernel).dtype) if bias is None else stored(bias)
        change = self._computed(f"the bias of {kernel.name}" if bias is None else bias.name, old, recipe)
        if change is not None and (bias is not None or read(change.tensor).any()):
            self.biases[layer] = change
            if attribute(layer, "beta", 1.0) != 1:
                self.problems.add("These layers scale their bias, so it cannot be derived", layer.name, "", EXPORT)

    def _computed(self, name: str | None, old: ir.TensorProtocol, recipe: Recipe) -> Change | None:
        made, shape = recipe.compute(self.checkpoints.read), dims(old)
        if self.checkpoints.base is None and [n for n in made.shape if n != 1] != [n for n in shape if n != 1]:
            fix = BASE if made.size == old.size else RULES
            detail = show_shapes(shape, made.shape)
            self.problems.add("These weights have another shape in the checkpoint", name, detail, fix, EXPORT)
            return None
        made, floats = made.reshape(shape), made.dtype.kind not in "iub"
        with np.errstate(all="ignore"):
            new = made.astype(old.dtype.numpy(), order="C")
        if old.dtype in FLOATS and floats:
            why = None if (np.isfinite(new) | (new == read(old))).all() else f"(not finite in {new.dtype})"
        else:
            fits = old.dtype.is_floating_point() == floats and np.array_equal(new, made)
            why = None if fits else f"({made.dtype} for {new.dtype})"
        if why is not None:
            self.problems.add("The new values of these weights do not fit their type", name, why, REPAIR)
            return None
        props = dict(old.metadata_props)
        return Change(ir.Tensor(new, old.dtype, doc_string=old.doc_string, metadata_props=props), recipe)

    def write(self, model: ir.Model, report: PassReport) -> None:
        names = Names.of(model.graph)
        for layer, change in self.biases.items():
            bias = input_at(layer, 2)
            if bias is None or not all(self._gets_same_bias(node, index, change) for node, index in own_uses(bias)):
                bias = _add_own_bias(layer, change, names)
                report.changed("gave a layer a bias of its own")
            self.weights[bias] = change
        final = {
            value: self.weights[value].tensor if value in self.weights else stored(value)
            for value in weights(model.graph)
        }
        for value, change in self.weights.items():
            provenance = provenance_or_own(value)
            sources = tuple(self.checkpoints.in_new.get(name, name) for name in change.recipe.sources)
            form = provenance.form if self.checkpoints.base is None else change.recipe.form
            form = None if value in self.ambiguous else form
            PROVENANCE.set(value, replace(provenance, sources=sources, form=form, fresh=True))
            report.changed(_change_key(change.recipe))
        for value, tensor in final.items():
            if (source := aliased_initializer(value)) is None:
                if value in self.weights:
                    store(value, tensor)
            elif value not in self.copies and not same_numbers(tensor, final[source]):
                store(value, tensor)

    def _gets_same_bias(self, node: ir.Node, index: int, change: Change) -> bool:
        return index == 2 and node in self.biases and self.biases[node].recipe == change.recipe


def _add_own_bias(layer: ir.Node, change: Change, names: Names) -> ir.Value:
    suffix = ".folded" if change.recipe.form == "folded" else ""
    bias = constant_value(names.fresh(change.recipe.sources[0] + suffix), change.tensor)
    PROVENANCE.set(bias, Provenance(exported_as=bias.name))
    set_weight(layer, 2, bias)
    return bias


def _change_key(recipe: Recipe) -> str:
    if isinstance(recipe, Arranged):
        return "loaded a weight transposed" if recipe.is_transposed else "loaded a weight"
    return "folded a weight anew" if recipe.form == "folded" else "pieced a weight together anew"
