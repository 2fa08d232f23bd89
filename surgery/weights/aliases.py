"""Merges equal weights reversibly. The weight that is kept records each merged copy and its consumers as an alias."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from surgery.graph.constants import constant_value, same_numbers
from surgery.graph.nodes import drop_if_unused, remove_if_dead, values
from surgery.graph.provenance import PROVENANCE, Consumer, is_frozen, provenance_or_own
from surgery.graph.weights import stored, weights


def merge(keeper: ir.Value, copy: ir.Value) -> None:
    own, provenance = provenance_or_own(keeper), provenance_or_own(copy)
    alias_uses = {use for alias in provenance.aliases.values() for use in alias.readers}
    consumers = tuple(use for node, index in copy.uses() if (use := _use_key(node, index)) not in alias_uses)
    alias = replace(provenance, aliases={}, readers=consumers, fresh=False)
    PROVENANCE.set(keeper, replace(own, aliases={**own.aliases, copy.name or "": alias, **provenance.aliases}))
    copy.replace_all_uses_with(keeper)
    if (node := copy.producer()) is None:
        drop_if_unused(copy)
    else:
        node.replace_input_with(0, None)  # keeps the Identity's source, even if nothing else uses it
        remove_if_dead(node)


def _unmerge(keeper: ir.Value, taken: set[str | None]) -> list[ir.Value]:
    """Restores the weights that were merged into this one, unless the graph has since changed around any of them."""
    provenance, graph = provenance_or_own(keeper), keeper.graph
    assert graph is not None
    uses = {_use_key(node, index): node for node, index in keeper.uses()}
    if any(name in taken or not uses.keys() >= set(alias.readers) for name, alias in provenance.aliases.items()):
        return []
    copies = []
    for name, alias in provenance.aliases.items():
        graph.register_initializer(copy := constant_value(name, stored(keeper)))
        PROVENANCE.set(copy, replace(alias, readers=()))
        for use in alias.readers:
            uses[use].replace_input_with(use[1], copy)
        copies.append(copy)
    PROVENANCE.set(keeper, replace(provenance, aliases={}))
    return copies


def unmerge_all(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Undoes the merges. Returns a pair of the kept weight and the restored copy for each one."""
    keepers = [value for value in weights(model.graph) if provenance_or_own(value).aliases and not is_frozen(value)]
    taken = {value.name for value in values(model.graph)} if keepers else set()
    return [(keeper, copy) for keeper in keepers for copy in _unmerge(keeper, taken)]


@contextlib.contextmanager
def unmerged(model: ir.Model) -> Iterator[None]:
    """Undoes the merges for the duration of the block, then merges again the weights that are still equal."""
    pairs = unmerge_all(model)
    yield
    for keeper, copy in pairs:
        mergeable = all(each.is_initializer() and not is_frozen(each) for each in (keeper, copy))
        if mergeable and same_numbers(stored(keeper), stored(copy)):
            merge(keeper, copy)


def _use_key(node: ir.Node, index: int) -> Consumer:
    return next((value.name for value in node.outputs if value.name), ""), index
