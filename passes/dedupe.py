"""The dedupe-initializers pass."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import onnx_ir as ir

from surgery.graph.constants import digest, dims, read
from surgery.graph.nodes import QUANTIZERS, is_used
from surgery.graph.provenance import frozen_among, is_frozen, record_changed
from surgery.graph.weights import aliased_initializer, is_made_up, stored, weights
from surgery.report import PassReport
from surgery.weights.aliases import merge
from surgery.weights.heuristics import is_distinctive, is_learnt

_COPY = re.compile(r"([._]+(\d+|copy\d*|dup\d*|clone))+$")


def dedupe_initializers(model: ir.Model, report: PassReport) -> None:
    saved = 0
    for value in list(weights(model.graph)):
        if (source := aliased_initializer(value)) is not None:
            _merge(source, value, report)
    for group in _equal(value for value in weights(model.graph) if _is_mergeable(value)):
        keepers: list[ir.Value] = []
        distinctive = is_distinctive(read(stored(group[0]))) and stored(group[0]).size > 1
        for value in sorted(group, key=lambda each: _preference(each, model.graph)):
            seen = [keeper for keeper in keepers if keeper.graph in (value.graph, model.graph)]
            keeper = next((each for each in seen if distinctive or _is_copy(value, each)), None)
            if keeper is not None and _merge(keeper, value, report):
                saved += stored(keeper).nbytes
                continue
            keepers.append(value)
            if seen and keeper is None:
                report.declined(
                    value.name or "", "stays apart", "it is one repeated number, so it is equal only by chance"
                )
    if saved:
        report.note(f"That saves {saved:,} bytes.")


def _merge(keeper: ir.Value, copy: ir.Value, report: PassReport) -> bool:
    if frozen := frozen_among((copy, keeper), "merging would tie it to or replace"):
        report.declined(copy.name or "", "stays apart", frozen)
        return False
    merge(keeper, copy)
    record_changed(keeper)
    report.changed("merged a copy")
    return True


def _is_mergeable(value: ir.Value) -> bool:
    """Excludes Q/DQ scales and zero points, among others, because tools identify each pair by its own ones."""
    quantizes = any(node.op_type in QUANTIZERS and index for node, index in value.uses())
    return (
        value.is_initializer()
        and is_used(value)
        and not (value.is_graph_output() or value.is_graph_input() or quantizes)
    )


def _equal(values: Iterable[ir.Value]) -> Iterator[list[ir.Value]]:
    """Yields each group of two or more weights with the same bytes. A weight with a unique shape is not read."""
    alike: dict[Hashable, list[ir.Value]] = defaultdict(list)
    for value in values:
        alike[stored(value).dtype, dims(stored(value))].append(value)
    for candidates in (each for each in alike.values() if len(each) > 1):
        groups = defaultdict(list)
        for value in candidates:
            groups[digest(stored(value))].append(value)
        yield from (group for group in groups.values() if len(group) > 1)


def _preference(value: ir.Value, main: ir.Graph) -> tuple[bool, ...]:
    name = value.name or ""
    return is_frozen(value), value.graph is not main, is_made_up(name), _COPY.search(name) is not None


def _is_copy(value: ir.Value, keeper: ir.Value) -> bool:
    """Decides for weights of one repeated number: a copy is named like one, or neither is a learnt parameter."""
    return _COPY.sub("", value.name or "") == keeper.name or not (is_learnt(value) or is_learnt(keeper))
