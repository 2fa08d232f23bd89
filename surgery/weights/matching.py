"""Finds the checkpoint tensors that each weight was made from. Values prove a match, and names break ties."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError, listing
from surgery.graph.constants import FLOATS, Array, read
from surgery.graph.nodes import input_at
from surgery.graph.provenance import Provenance, provenance_or_own
from surgery.graph.weights import stored
from surgery.storage.checkpoint import Checkpoint
from surgery.weights.heuristics import (
    closest_modules,
    filters_of,
    is_distinctive,
    is_right_operand,
    layers_of,
    modules_of,
    owner_of,
)
from surgery.weights.naming import Pairing, pair_up
from surgery.weights.recipes import Arranged, Folded, Norm, Recipe
from surgery.weights.search import Finder, norms_in

_MAX_SHAPE_SIZE = 8  # an integer tensor this small may be a shape, which equals a checkpoint tensor only by chance


@dataclass(frozen=True)
class Match:
    recipes: Sequence[Recipe] = ()  # each gives the stored values, and the model has no evidence for one over another
    named: bool = False  # the weight has its source's name
    distinctive: bool = True  # its values are unusual enough to prove a match

    @property
    def is_proved(self) -> bool:
        return bool(self.recipes) and (self.named or self.distinctive)


def is_counter(name: str) -> bool:
    """Returns whether this is a BatchNorm's batch counter, which no exported model uses."""
    return name.endswith("num_batches_tracked")


def pair_weights(
    weights: Sequence[ir.Value], names: Collection[str], prefixes: tuple[str, str] | None = None
) -> tuple[dict[ir.Value, str], Pairing]:
    """Pairs weights with tensor names, by their current, exported or proved source names, whichever pairs the most."""
    namings: list[Callable[[Provenance], str | None]] = [lambda _: None, lambda each: each.exported_as, _proved_name]
    tried = []
    for naming in namings:
        known = {naming(provenance_or_own(value)) or value.name or "": value for value in weights}
        pairing = pair_up(known, names, prefixes)
        tried.append(({known[left]: right for left, right in pairing.pairs.items()}, pairing))
    best, pairing = max(tried, key=lambda each: len(each[0]))
    for other, _ in tried:
        if len(other) == len(best) and (differing := [v.name for v in best if other.get(v, best[v]) != best[v]]):
            raise SurgeryError(
                f"{listing(map(repr, differing))} had other names in the export, and the checkpoint fits either set. "
                "Load it into the exported model, and rename afterwards."
            )
    return best, pairing


def _proved_name(provenance: Provenance) -> str | None:
    return provenance.sources[0] if isinstance(provenance.form, tuple) and provenance.sources else None


def match_weights(
    weights: Sequence[ir.Value], checkpoint: Checkpoint, named: Mapping[ir.Value, str], *,
    unwanted: Collection[str] = (), epsilons: Sequence[float] = (),
    progress: Callable[[int, int], None] = lambda _done, _total: None,
) -> dict[ir.Value, Match]:  # fmt: skip
    """Returns each weight's match. A folded bias is part of its kernel's. `unwanted` tensors are a last resort."""
    finder = Finder(checkpoint, (name for name in checkpoint.tensors if not is_counter(name)), epsilons)
    in_the_model, known = set(named.values()), set(weights)
    norms = [norm for norm in norms_in(checkpoint) if norm.variance not in in_the_model]
    matches: dict[ir.Value, Match] = {}
    folded: set[ir.Node] = set()
    for done, value in enumerate(sorted(weights, key=lambda value: not layers_of(value))):
        progress(done, len(weights))
        if (uses := value.uses()) and all(node in folded and index == 2 for node, index in uses):
            continue
        tensor = stored(value)
        if tensor.dtype == ir.DataType.STRING or not tensor.size:
            continue
        array, name = read(tensor), named.get(value)
        distinctive = is_distinctive(array) and (tensor.dtype in FLOATS or tensor.size > _MAX_SHAPE_SIZE)
        recipes = _narrowed(_candidates(value, array, finder, norms, known), value, name, unwanted)
        matches[value] = Match(recipes, any(recipe.sources[0] == name for recipe in recipes), distinctive)
        if recipes and all(isinstance(recipe, Folded) for recipe in recipes):
            folded.update(layers_of(value))
    return matches


def _candidates(
    value: ir.Value, array: Array, finder: Finder, norms: Sequence[Norm], known: Collection[ir.Value]
) -> list[Recipe]:
    dtype = stored(value).dtype
    found = finder.arranged(array, dtype)
    if dtype not in FLOATS:
        return found
    if norms and (layers := layers_of(value)):
        filters = filters_of(layers[0], array.shape)
        if (bias := _bias_of(layers, filters.count, known)) is not None:
            found += finder.folded(array, dtype, filters, bias, norms, is_raw=bool(found))
    if not found and is_distinctive(array):
        found = finder.pieced(array, dtype) or finder.affine(array, dtype, norms)
    return found


def _bias_of(layers: Sequence[ir.Node], channels: int, known: Collection[ir.Value]) -> Array | None:
    """Returns the bias that these layers share, or None. A missing one is zeros, which the dynamo exporter omits."""
    biases = [input_at(layer, 2) for layer in layers]
    if not all(bias is None or bias in known for bias in biases):
        return None
    first, *others = (np.zeros(channels) if bias is None else read(stored(bias)) for bias in biases)
    return first if all(np.array_equal(first, other) for other in others) else None


def _narrowed(recipes: list[Recipe], value: ir.Value, name: str | None, unwanted: Collection[str]) -> list[Recipe]:
    """Filters the recipes by name, module and layout in turn. A filter that would leave no recipe is skipped."""

    def kept(test: Callable[[Recipe], bool]) -> list[Recipe]:
        return list(filter(test, recipes)) or recipes

    recipes = kept(lambda recipe: recipe.sources[0] == name)
    recipes = kept(lambda recipe: recipe.sources[0] not in unwanted)
    if len(recipes) < 2:
        return recipes
    scopes = modules_of(value)
    owners = closest_modules({owner_of(recipe.sources[0]) for recipe in recipes}, scopes)
    recipes = kept(lambda recipe: owner_of(recipe.sources[0]) in owners)
    norms = closest_modules({recipe.shift.norm.module for recipe in recipes if isinstance(recipe, Folded)}, scopes)
    recipes = kept(lambda recipe: isinstance(recipe, Folded) and recipe.shift.norm.module in norms)
    keeps_its_order = name is not None and not is_right_operand(value)
    return kept(lambda recipe: keeps_its_order and not (isinstance(recipe, Arranged) and recipe.is_transposed))
