"""The rename-initializers pass."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from surgery.errors import SurgeryError, listing, suggest
from surgery.graph.nodes import graphs, values
from surgery.report import PassReport


def rename_initializers(
    model: ir.Model, report: PassReport, prefixes: Sequence[str], exact: Mapping[str, str], regex: Mapping[str, str]
) -> None:
    weights = [value for graph in graphs(model.graph) for value in graph.initializers.values()]
    old_names = [value.name or "" for value in weights]
    used: set[str] = set()
    renames = {}
    for value, old in zip(weights, old_names, strict=True):
        new = _new_name(old, prefixes, exact, regex, used)
        if not new:
            raise SurgeryError(f"rename-initializers would leave '{old}' with no name. Narrow the rule.")
        if new != old and (value.is_graph_output() or value.is_graph_input()):
            report.declined(old, "keeps its name because it is also an input or output of the graph")
        elif new != old:
            renames[value] = new

    owners = defaultdict(list)
    for value in values(model.graph):
        owners[renames.get(value, value.name)].append(value)
    for name in renames.values():
        if len(owners[name]) > 1:
            raise SurgeryError(
                f"rename-initializers has a collision: {listing(repr(value.name) for value in owners[name])} "
                f"would all be named '{name}'. Give one of them another name in 'map'."
            )

    for graph in graphs(model.graph):  # all out, then all in: a new name may be another's old one
        held = list(graph.initializers.values())
        graph.initializers.clear()
        for value in held:
            value.name = renames.get(value, value.name)
            graph.initializers.add(value)
    report.changed("renamed", len(renames))
    for unused in (each for each in (*prefixes, *exact, *regex) if each not in used):
        hint = f" {suggest(unused, old_names)}" if unused in exact else ""
        report.note(f"The rule for '{unused}' matches no initializer.{hint}")


def _new_name(
    name: str, prefixes: Sequence[str], exact: Mapping[str, str], regex: Mapping[str, str], used: set[str]
) -> str:
    if name in exact:
        used.add(name)
        return exact[name]
    while prefix := next((each for each in prefixes if name.startswith(each)), None):
        used.add(prefix)
        name = name.removeprefix(prefix)
    for pattern, replacement in regex.items():
        name, matched = re.subn(pattern, replacement, name)
        if matched:
            used.add(pattern)
    return name
