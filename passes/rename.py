"""The rename-initializers pass."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from surgery.errors import SurgeryError, listing, suggest
from surgery.graph.nodes import graphs, input_at, values
from surgery.graph.provenance import PROVENANCE, provenance_or_own, record_changed
from surgery.graph.weights import own_uses, parts_of, weights
from surgery.report import PassReport
from surgery.storage.checkpoint import Checkpoint, open_checkpoint
from surgery.weights.aliases import unmerged
from surgery.weights.heuristics import is_learnt, layers_of
from surgery.weights.matching import match_weights, pair_weights
from surgery.weights.naming import Rules
from surgery.weights.recipes import Arranged, Folded, Recipe, all_sources, choices


def rename_initializers(
    model: ir.Model, report: PassReport, prefixes: Sequence[str], exact: Mapping[str, str], regex: Mapping[str, str],
    checkpoint: str | None = None, key: str | None = None, separator: str | None = None,
) -> None:  # fmt: skip
    mapped, rules = Rules(exact=exact), Rules(prefixes, regex=regex)
    with unmerged(model):
        old_names = {value: value.name or "" for value in weights(model.graph)}
        restored = {}
        if checkpoint is not None:
            with open_checkpoint(checkpoint, key) as tensors:
                restored = _restored(list(old_names), tensors, report)
        renames = {}
        for value, old in old_names.items():
            new = mapped.apply(old) if old in exact else rules.apply(restored.get(value, old))
            if separator is not None and old not in exact:
                new = separator.join(parts_of(new))
            if not new:
                raise SurgeryError(f"rename-initializers would leave '{old}' with no name. Narrow the rule.")
            if new != old and (value.is_graph_output() or value.is_graph_input()):
                report.declined(old, "keeps its name", "it is also an input or output of the graph")
            elif new != old:
                renames[value] = new
        _rename(model, renames)
    report.changed("renamed", len(renames))
    for unused in (*rules.unused(), *mapped.unused()):
        hint = f" {suggest(unused, old_names.values())}" if unused in exact else ""
        report.note(f"The rule for '{unused}' matches no initializer.{hint}")
    all_names = (*old_names.values(), *restored.values())
    if separator is not None and not any(re.search(r"[./]", name) for name in all_names):
        report.note("The separator changes no name: none has a '.' or a '/'. Use 'regex' for another character.")


def _rename(model: ir.Model, renames: Mapping[ir.Value, str]) -> None:
    owners = defaultdict(list)
    for value in values(model.graph):
        owners[renames.get(value, value.name)].append(value)
    for name in renames.values():
        if len(owners[name]) > 1:
            raise SurgeryError(
                f"rename-initializers has a collision: {listing(repr(value.name) for value in owners[name])} "
                f"would all be named '{name}'. Give one of them another name in 'map'."
            )
    held = {graph: list(graph.initializers.values()) for graph in graphs(model.graph)}
    for graph in held:  # remove all, then add all, because a new name may be another weight's old name
        graph.initializers.clear()
    for value, name in renames.items():
        record_changed(value)
        value.name = name
    for graph, initializers in held.items():
        for value in initializers:
            graph.initializers.add(value)


def _restored(present: Sequence[ir.Value], checkpoint: Checkpoint, report: PassReport) -> dict[ir.Value, str]:
    """Returns names for the weights that match checkpoint tensors. A derived weight's name also gets a suffix."""
    proved: dict[ir.Value, Recipe] = {}
    matches = match_weights(present, checkpoint, pair_weights(present, checkpoint.tensors)[0])
    for value, match in matches.items():
        if match.is_proved and len({(each.form, all_sources(each)) for each in match.recipes}) == 1:
            proved[value] = recipe = match.recipes[0]
            if isinstance(recipe, Folded) and (bias := input_at(layers_of(value)[0], 2)) is not None:
                if len(own_uses(bias)) == len(layers_of(value)):
                    proved[bias] = recipe.shift
        elif match.recipes and (match.is_proved or is_learnt(value)):
            why = "it is ambiguous" if match.is_proved else "one repeated number is ambiguous"
            report.declined(value.name or "", "is not restored", f"{why}: it may be {choices(match.recipes)}")
        elif is_learnt(value):
            report.declined(value.name or "", "is not restored", f"nothing in {checkpoint.path.name} gives its numbers")

    names: dict[str, ir.Value] = {}
    for value in sorted(proved, key=lambda v: (v not in matches or not matches[v].named, _is_transposed(proved[v]))):
        recipe = proved[value]
        provenance = provenance_or_own(value)
        changed = (provenance.sources, provenance.form) != (recipe.sources, recipe.form)
        fresh = provenance.fresh or changed
        PROVENANCE.set(value, replace(provenance, sources=recipe.sources, form=recipe.form, fresh=fresh))
        name = recipe.sources[0] + ("" if isinstance(recipe, Arranged) else f".{recipe.form}")
        name += ".transposed" if name in names and _is_transposed(recipe) else ""
        if names.setdefault(name, value) is not value:
            report.declined(value.name or "", "is not restored", f"'{names[name].name}' is made of the same tensor")
    report.changed("found in the checkpoint", len(proved))
    if not proved:
        report.note(f"No weight has the numbers of a tensor in {checkpoint.path.name}. Give the one that was exported.")
    return {value: name for name, value in names.items()}


def _is_transposed(recipe: Recipe) -> bool:
    return isinstance(recipe, Arranged) and recipe.is_transposed
