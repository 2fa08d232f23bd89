"""Tells what a log blames on the DLA, from which a limit may be learned, from the faults of the board itself."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.deploy.audit.failures import explain_errors
from surgery.deploy.audit.names import NodeFinder
from surgery.deploy.audit.record import Record
from surgery.deploy.layers import LayerNames
from surgery.dla.target import DLA_COMPILER
from surgery.graph.nodes import label

_NAMES_A_LAYER = re.compile(
    r"Layer '(.*)' is not supported on DLA but GPU fallback is not enabled"
    r"|Default DLA is enabled but layer (.*) is not supported on DLA and falling back to GPU is not enabled"
    r"|DLA validation failed for layer: (.*?)\)?$"
)
_NAMES_NO_LAYER = re.compile(
    r"Could not find any implementation for node (\{ForeignNode\[.*\]\})|DLA Compilation failed"
    r"|Safe DLA is enabled but not all layers"
)
_NO_DLA = re.compile(rf"{re.escape(DLA_COMPILER)}|Cannot create DLA engine|Failure to submit program to DLA")
_NO_MEMORY = re.compile(r"(?i)out ?of ?memory|bad_alloc|Cannot allocate memory|NvMapMemAlloc\w* .*error 12")
_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded|Saving engine to file failed")
_CRASH = re.compile(r"Segmentation fault|Aborted")
FULL_DISK = "The disk is full. Free some space there, or set TMPDIR for its ssh sessions to a folder that has room."


@dataclass(frozen=True)
class Blame:
    """Each line of the log stands under the labels of the nodes that it names."""

    layers: dict[str, str] = field(default_factory=dict)  # those that TensorRT calls unsupported
    subgraphs: list[tuple[list[str], str]] = field(default_factory=list)  # that failed: their ends, if they are named

    def __bool__(self) -> bool:
        return bool(self.layers or self.subgraphs)


def blame_of(record: Record, graph: ir.Graph) -> Blame:
    """Of a failed build, only the errors count. Its warnings are about layers that GPU fallback has dealt with."""
    nodes, readers = LayerNames.of(graph).nodes, defaultdict[str, list[str]](list)
    finder, found = NodeFinder(nodes, record.constants), Blame()
    for name, weight in graph.initializers.items():
        readers[name] += map(label, weight.consumers())

    def find(layer: str) -> list[str]:
        return [nodes[name] for name in finder(layer)]

    if record.passed:
        found.layers.update({node: line for layer, line in record.unsupported.items() for node in find(layer)})
        found.subgraphs.extend((find(group), line) for group, line in record.uncompiled.items())
        return found
    for line in record.errors if record.passed is False and record.use_dla else ():
        if named := _NAMES_A_LAYER.search(line):
            layer = next(filter(None, named.groups()), "")
            owners = find(layer) or readers.get(layer.partition(" + ")[0]) or find(record.owners.get(layer, ""))
            found.layers.update(dict.fromkeys(owners, line))
            found.subgraphs.extend([] if owners else [([], line)])
        elif unnamed := _NAMES_NO_LAYER.search(line):
            found.subgraphs.append((find(unnamed[1] or ""), line))
    return found


def trouble_of(record: Record, said: str, *, went_wrong: bool, is_full: bool) -> str | None:
    """Returns the cause and the cure of a fault of the board itself. `said` is what else its programs printed.

    A build that passes may log that memory was too short for one tactic, so that counts only if something `went_wrong`.
    """
    lines = [*record.errors, *record.warnings, *said.splitlines()]
    if absent := next(filter(_NO_DLA.search, lines), None):
        return " ".join(f"{each.text} {each.meaning}".strip() for each in explain_errors([absent]))
    if went_wrong and (is_full or has_no_space("\n".join(lines))):
        return FULL_DISK
    if went_wrong and any(map(_NO_MEMORY.search, lines)):
        return "The board ran out of memory. Close other programs, add swap, or limit the workspace pool."
    return None


def has_no_space(text: str) -> bool:
    return _NO_SPACE.search(text) is not None


def has_crashed(record: Record, said: str) -> bool:
    """Whether trtexec ended by a fault of its own, and was not killed."""
    return any(map(_CRASH.search, (*record.errors, said)))
