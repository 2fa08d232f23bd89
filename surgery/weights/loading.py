"""Decides each weight's value under a new checkpoint. Nothing is changed until every tensor is accounted for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from surgery.errors import listing
from surgery.graph.constants import dims, read
from surgery.graph.nodes import input_at
from surgery.graph.provenance import frozen_among, is_frozen, provenance_or_own
from surgery.graph.weights import aliased_initializer, is_made_up, is_parameter_name, own_uses, stored, weights
from surgery.report import PassReport
from surgery.weights.by_name import raw_recipe, unsafe_to_load
from surgery.weights.changes import Changes
from surgery.weights.checkpoints import Checkpoints
from surgery.weights.freezing import Freezer
from surgery.weights.heuristics import filters_of, is_distinctive, is_learnt, is_private_to_module, layers_of
from surgery.weights.matching import Match, is_counter, match_weights, pair_weights
from surgery.weights.problems import BASE, EPSILON, EXPORT, FROZEN, RULES, SAME_BASE, TRAINED, Problems, show_shapes
from surgery.weights.recipes import Arranged, Folded, Recipe, all_sources, choices, folding_ulps
from surgery.weights.search import bias_beside

_SAME_ULPS = 2**10  # in FP32, about 1e-4: two folds that differ by less are the same to verification
_PARTLY_KEPT = "These weights are made of several tensors, of which only some are frozen or ignored"
_OTHER_NUMBERS = "The base has these names, but no derivation from it gives the model's values"
_UNEXPLAINED = "These weights are in the model, but no derivation from the base gives them"
_UNIFORM = "These weights hold one repeated number, so their source cannot be identified"
_AMBIGUOUS = "These weights have several possible sources in the base, which differ in the new checkpoint"
_SHARED = "These weights hold one repeated number and have several consumers, so the exporter may have merged them"
_MERGED = "These tensors equal another tensor in the base, so the exporter may have merged them"


class Load:
    def __init__(
        self, model: ir.Model, checkpoints: Checkpoints, problems: Problems, freezer: Freezer, report: PassReport
    ) -> None:
        self._model, self._checkpoints, self._problems = model, checkpoints, problems
        self._freezer, self._report = freezer, report
        self._weights, self._changes = list(weights(model.graph)), Changes(checkpoints, problems)
        self._named, pairing = pair_weights(self._weights, checkpoints.wanted)
        checkpoints.note_prefixes(pairing, "the model", checkpoints.reference.path.name)
        others = [value for value in self._weights if value not in self._named]
        self._left_out = pair_weights(others, checkpoints.ignored, pairing.prefixes if self._named else None)[0]
        self._used: set[str] = set()
        self._kept: list[ir.Value] = []
        self._constants: list[ir.Value] = []  # graph constants, which need no checkpoint tensor
        self._freezing: list[ir.Value] = []  # weights whose source tensors match a frozen pattern

    def by_name(self, verbatim: Collection[str]) -> dict[ir.Value, Match]:
        """Matches weights to tensors by name alone. `verbatim` holds the checkpoint's names that no rule changed."""
        new, matches = self._checkpoints.new, dict.fromkeys(self._weights, Match())
        matches |= {value: Match([raw_recipe(value, name, new)], named=True) for value, name in self._named.items()}
        from_pytorch = (self._model.producer_name or "").startswith("pytorch")
        for value, heading in unsafe_to_load(self._named, new, verbatim, from_pytorch=from_pytorch):
            if not (self._is_kept(value) or self._freezer.covers([self._named[value]])):
                self._problems.add(heading, value.name, "", BASE, EXPORT)
                self._used.add(self._named[value])
                del matches[value]
        return matches

    def by_value(self, epsilons: Sequence[float], progress: Callable[[int, int], None]) -> dict[ir.Value, Match]:
        base, ignored = self._checkpoints.reference, self._checkpoints.ignored
        named = self._left_out | self._named
        return match_weights(self._weights, base, named, unwanted=ignored, epsilons=epsilons, progress=progress)

    def run(self, matches: dict[ir.Value, Match]) -> None:
        for value, match in matches.items():
            (self._decide if match.is_proved else self._decide_unproved)(value, match)
        if self._checkpoints.base is not None:
            self._restore_biases()
        self._check_unused_tensors()
        self._checkpoints.note_unmatched_patterns(value.name or "" for value in self._weights)
        self._problems.raise_if_any(f"{self._checkpoints.new.path.name} cannot be loaded. Nothing was written.")
        frozen = {value: self._freezer.freeze(value) for value in self._freezing}
        for value in self._kept:
            if why := frozen_among([frozen.get(value, value)], "that would replace"):
                self._report.declined(value.name or "", "is not loaded", why)
            else:
                self._report.changed("kept an ignored weight")
        self._changes.write(self._model, self._report)
        self._report.notes += self._problems.notes
        if constants := sorted((value.name or "" for value in self._constants), key=is_made_up):
            self._report.note(f"Kept as constants of the graph: {listing(constants)}.")

    def _is_kept(self, value: ir.Value) -> bool:
        ignored = self._checkpoints.ignores(value.name, provenance_or_own(value).exported_as)
        return ignored or is_frozen(value) or (self._checkpoints.base is None and value in self._left_out)

    def _decide(self, value: ir.Value, match: Match) -> None:
        """Keeps or recomputes a matched weight. A folded kernel and its bias go together, as a mix would be wrong."""
        recipe, sources = match.recipes[0], {name for each in match.recipes for name in all_sources(each)}
        self._used |= sources
        if any(each.form != recipe.form for each in match.recipes):
            self._changes.ambiguous.add(value)
        layers = layers_of(value) if isinstance(recipe, Folded) else []
        parts = list(dict.fromkeys([value, *filter(None, (input_at(layer, 2) for layer in layers))]))
        frozen = [name for name in all_sources(recipe) if self._freezer.covers([name])]
        kept = [part for part in parts if self._is_kept(part) or len(frozen) == len(all_sources(recipe))]
        whole = len(kept) == len(parts)
        if not whole and not self._checkpoints.are_loadable(sources):
            return
        unchanged = whole or self._checkpoints.are_unchanged(sources)
        if unchanged and (kept or frozen):
            self._freezing += parts if frozen else []
            self._kept += parts
        elif kept or frozen:
            names = listing([*(part.name for part in kept), *frozen])
            self._problems.add(_PARTLY_KEPT, value.name, f"({names})", FROZEN)
        elif unchanged:
            self._changes.keep(value, recipe)
        elif self._recipes_agree(value, match.recipes):
            self._check_sharing(value, recipe)
            self._changes.derive(value, recipe)

    def _decide_unproved(self, value: ir.Value, match: Match) -> None:
        name, shape, add = self._named.get(value), dims(stored(value)), self._problems.add
        unchanged = [recipe for recipe in match.recipes if self._checkpoints.are_unchanged(recipe.sources)]
        self._used.update(filter(None, [name]), *(recipe.sources for recipe in unchanged))
        frozen = name is not None and self._freezer.covers([name])
        if frozen or self._is_kept(value):
            self._freezing += [value] if frozen else []
            self._kept += [value] if is_learnt(value) else []
        elif name is not None:
            detail = show_shapes(shape, self._checkpoints.reference.shape(name))
            add(_OTHER_NUMBERS, value.name, detail, SAME_BASE, EXPORT)
        elif (
            aliased_initializer(value)
            and not is_parameter_name(value.name or "")
            and is_distinctive(read(stored(value)))
        ):
            self._changes.copies.add(value)
        elif not is_learnt(value) or (unchanged and len(unchanged) == len(match.recipes)):
            self._constants.append(value)
        elif match.recipes:
            add(_UNIFORM, value.name, f"(perhaps {choices(match.recipes)})", TRAINED)
        elif self._checkpoints.base is None:
            add("In the model and not in the checkpoint", value.name, show_shapes(shape), BASE, RULES)
        else:
            add(_UNEXPLAINED, value.name, show_shapes(shape), SAME_BASE, RULES, EXPORT)

    def _recipes_agree(self, value: ir.Value, recipes: Sequence[Recipe]) -> bool:
        """Checks that the recipes which all fit the base also give the same values from the new checkpoint."""
        (first, *others), dtype, new = recipes, stored(value).dtype, self._checkpoints.read

        def same(one: Recipe, other: Recipe) -> bool:
            if "folded" not in (one.form, other.form):
                return other.gives(one.compute(new), dtype, new)
            if isinstance(one, Folded) and isinstance(other, Folded):
                if not same(one.shift, other.shift):
                    return False
            elif isinstance(one, Folded) or isinstance(other, Folded):  # only one of them would change the bias
                if not self._checkpoints.are_unchanged({*all_sources(one)} ^ {*all_sources(other)}):
                    return False
            ulps = _SAME_ULPS if dtype == ir.DataType.FLOAT else folding_ulps(dtype)
            return other.gives(one.compute(new), dtype, new, ulps)

        if all(same(first, other) for other in others):
            return True
        only_epsilon = first.form == "folded" and len(set(map(all_sources, recipes))) == 1
        fixes = (EPSILON, EXPORT) if only_epsilon else (TRAINED,)
        self._problems.add(_AMBIGUOUS, value.name, f"(from {choices(recipes)})", *fixes)
        return False

    def _check_sharing(self, value: ir.Value, recipe: Recipe) -> None:
        """Rejects changing a shared uniform weight: exporters merge equal constants, so a consumer may mean another."""
        if len(own_uses(value)) > 1 and self._model.producer_name and not is_distinctive(old := read(stored(value))):
            changes = not recipe.gives(old, stored(value).dtype, self._checkpoints.read)
            if changes and not is_private_to_module(value, recipe.sources[0]):
                self._problems.add(_SHARED, value.name, "", TRAINED)

    def _restore_biases(self) -> None:
        """Adds back the biases that the dynamo exporter omitted as all zeros, if training has since changed them."""
        base = self._checkpoints.reference
        for value, change in self._changes.weights.items():
            layers = layers_of(value)
            if layers and isinstance(change.recipe, Arranged) and all(input_at(each, 2) is None for each in layers):
                name = bias_beside(change.recipe.source, base, filters_of(layers[0], dims(change.tensor)).count)
                if name is None or name in self._named.values() or base.read(name).any():
                    continue
                self._used.add(name)
                if not self._freezer.covers([name]) and self._checkpoints.are_loadable([name]):
                    for layer in layers:
                        self._changes.derive_bias(layer, value, Arranged(name, (0,)))

    def _check_unused_tensors(self) -> None:
        """Records a problem for each new tensor that no weight uses, unless it is tied to a used one."""
        checkpoints, base = self._checkpoints, self._checkpoints.base
        in_base = {name: old for old, name in checkpoints.in_new.items()}
        taken = defaultdict(list)
        for name in sorted(self._used & checkpoints.in_new.keys()):
            taken[checkpoints.reference.shape(name)].append(name)
        for name in checkpoints.wanted_new:
            if (old := in_base.get(name)) in self._used or is_counter(name):
                continue
            array = checkpoints.new.read(name)
            equals = [] if old is None else taken[array.shape]
            if base is not None and old is not None:
                before = base.read(old)
                equals = [other for other in equals if np.array_equal(before, base.read(other))]
            if is_distinctive(array) and any(np.array_equal(array, checkpoints.read(other)) for other in equals):
                self._report.changed("found a tied tensor")
            elif base is not None and equals:
                self._problems.add(_MERGED, name, f"(like {equals[0]})", RULES, TRAINED)
            else:
                fixes = (BASE, RULES) if base is None else (RULES,)
                self._problems.add("In the checkpoint and not in the model", name, show_shapes(array.shape), *fixes)
        self._report.changed("ignored a tensor", len(checkpoints.new.tensors) - len(checkpoints.wanted_new))
