"""Merging equal weights such that they can be parted again: the one that stays knows who read each other one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from surgery.graph.constants import constant_value, same_numbers
from surgery.graph.nodes import drop_if_unused, remove_if_dead, values
from surgery.graph.provenance import PROVENANCE, Reader, is_frozen, provenance_or_own
from surgery.graph.weights import stored, weights


def merge(keeper: ir.Value, copy: ir.Value) -> None:
    own, provenance = provenance_or_own(keeper), provenance_or_own(copy)
    theirs = {reader for alias in provenance.aliases.values() for reader in alias.readers}
    readers = tuple(reader for node, index in copy.uses() if (reader := _reader(node, index)) not in theirs)
    alias = replace(provenance, aliases={}, readers=readers, fresh=False)
    PROVENANCE.set(keeper, replace(own, aliases={**own.aliases, copy.name or "": alias, **provenance.aliases}))
    copy.replace_all_uses_with(keeper)
    if (node := copy.producer()) is None:
        drop_if_unused(copy)
    else:
        node.replace_input_with(0, None)  # so that what it stood for stays, read or not
        remove_if_dead(node)


def _part(keeper: ir.Value, taken: set[str | None]) -> list[ir.Value]:
    """Bring back the weights that were merged into this one, unless the graph has since changed around any."""
    provenance, graph = provenance_or_own(keeper), keeper.graph
    assert graph is not None
    uses = {_reader(node, index): node for node, index in keeper.uses()}
    if any(name in taken or not uses.keys() >= set(alias.readers) for name, alias in provenance.aliases.items()):
        return []
    copies = []
    for name, alias in provenance.aliases.items():
        graph.register_initializer(copy := constant_value(name, stored(keeper)))
        PROVENANCE.set(copy, replace(alias, readers=()))
        for reader in alias.readers:
            uses[reader].replace_input_with(reader[1], copy)
        copies.append(copy)
    PROVENANCE.set(keeper, replace(provenance, aliases={}))
    return copies


def part_all(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Each weight that came back, after the one that it was merged into."""
    keepers = [value for value in weights(model.graph) if provenance_or_own(value).aliases and not is_frozen(value)]
    taken = {value.name for value in values(model.graph)} if keepers else set()
    return [(keeper, copy) for keeper in keepers for copy in _part(keeper, taken)]


@contextlib.contextmanager
def parted(model: ir.Model) -> Iterator[None]:
    """Meanwhile every weight stands alone. Those that are still equal afterwards are merged again."""
    pairs = part_all(model)
    yield
    for keeper, copy in pairs:
        if all(each.is_initializer() and not is_frozen(each) for each in (keeper, copy)) and same_numbers(
            stored(keeper), stored(copy)
        ):
            merge(keeper, copy)


def _reader(node: ir.Node, index: int) -> Reader:
    return next((value.name for value in node.outputs if value.name), ""), index
