"""Works out where each node really ran from the best evidence in a record, without guessing beyond it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from surgery.deploy.audit.failures import Failure, explain_errors, explain_warnings
from surgery.deploy.audit.files import GET_A_LOG
from surgery.deploy.audit.log import over_the_cap
from surgery.deploy.audit.names import NodeFinder, is_group
from surgery.deploy.audit.record import Record, Timing
from surgery.errors import count

# TensorRT can optimize these ops away on the GPU too, and then no list names them.
_ELIDABLE = frozenset((
    "Concat", "Slice", "Split", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Cast", "Dropout"
))  # fmt: skip


@dataclass(frozen=True)
class Loadable:
    name: str
    layers: tuple[str, ...]  # all of them, or only the first and the last
    precisions: dict[str, int] = field(default_factory=dict)  # the number of layers in each, where it names them all


@dataclass(frozen=True)
class Audit:
    """What a build did. Layers are named after their ONNX nodes, and TensorRT's helpers and constants are left out."""

    tensorrt: str | None
    device: str | None
    passed: bool | None
    loadables: int | None  # None if the record cannot tell
    complete: bool  # whether it shows where the nodes ended up, and not only the unsupported ones
    groups: list[Loadable]
    dla_layers: list[str]
    gpu_layers: dict[str, str]  # each with the reason
    removed: list[str]  # TensorRT made no layer of them
    undetermined: list[str]
    reformats: int | None
    errors: list[Failure]
    notices: list[str]
    timing: Timing | None

    def fallbacks(self) -> list[tuple[str, list[str]]]:
        """Returns the nodes on the GPU grouped by reason, the most common first."""
        nodes = defaultdict(list)
        for name, reason in self.gpu_layers.items():
            nodes[reason].append(name)
        return sorted(nodes.items(), key=lambda group: -len(group[1]))

    def summary(self) -> dict[str, Any]:
        return asdict(self) | {"gpu_layers": list(self.gpu_layers), "reasons": self.gpu_layers}


def judge(record: Record, ops: Mapping[str, str] | None = None, weights: Iterable[str] = ()) -> Audit:
    """Returns the audit of a record. `ops` maps node names to op types, and `weights` only compute constants."""
    ops = record.ops or ops or {}
    idle = {*weights, *(name for name, op in ops.items() if op == "Constant")}
    find = NodeFinder(ops, record.constants)
    groups, loadables, complete = _loadables(record, find)
    on_dla = dict.fromkeys(name for group in groups for name in group.layers)
    on_gpu, erased = _on_the_gpu(record, find, on_dla, complete)
    rest = [name for name in ops if name not in on_dla and name not in on_gpu and name not in idle]
    removed: list[str] = []
    if complete and not record.exported and all(group.precisions for group in groups):  # every DLA layer is named
        # With each layer listed by itself, a node that is in no list was erased. Else a group on the GPU may hold it.
        listed = any(not is_group(layer) for layer in record.listed_on_dla)
        removed = [name for name in rest if name in erased or (listed and ops[name] in _ELIDABLE)]
    elif complete:
        on_dla |= dict.fromkeys(_by_elimination(record, rest, ops, bool(groups)))
    elif record.use_dla is False:
        on_gpu |= dict.fromkeys(rest, "")
    if record.use_dla is False:
        on_gpu = dict.fromkeys(on_gpu, "the build did not ask for the DLA")

    order, placed = {name: index for index, name in enumerate(ops)}, {*on_dla, *on_gpu, *removed}

    def ordered(names: Iterable[str]) -> list[str]:
        return sorted((name for name in names if name not in idle), key=lambda name: order.get(name, len(order)))

    detailed = record.engine and all(layer.kind for layer in record.engine)
    return Audit(
        tensorrt=record.tensorrt,
        device=record.device,
        passed=record.passed,
        loadables=loadables,
        complete=complete,
        groups=groups,
        dla_layers=ordered(on_dla),
        gpu_layers={name: on_gpu[name] for name in ordered(on_gpu)},
        removed=removed,
        undetermined=[name for name in rest if name not in placed],
        reformats=sum(layer.kind == "Reformat" for layer in record.engine) if detailed else None,
        errors=explain_errors(record.errors),
        notices=[*_limits(record, groups, complete, bool(ops)), *explain_warnings(record.warnings)],
        timing=record.timing,
    )


def _loadables(record: Record, find: NodeFinder) -> tuple[list[Loadable], int | None, bool]:
    """Returns the loadables that are named, how many there are, and whether that is the final placement."""
    members = {layer.name: layer.nodes for layer in record.engine if layer.kind == "DLA"}
    final_lists = record.has_lists and all(map(is_group, record.listed_on_dla)) and not _is_cut_in_the_lists(record)
    dumped = bool(record.engine) and all(layer.kind or not is_group(layer.name) for layer in record.engine)
    names = list(record.offloaded or (record.listed_on_dla if final_lists else members))
    groups = []
    for name in names:
        layers = record.offloaded.get(name, {})
        nodes = (node for layer in layers or members.get(name) or [name] for node in find(layer))
        groups.append(Loadable(name, tuple(dict.fromkeys(nodes)), dict(Counter(layers.values()))))
    listed_whole = bool(groups) and record.kept == len(groups) and all(group.precisions for group in groups)
    if dumped or final_lists or listed_whole:
        return groups, len(groups), True
    if record.use_dla is False:
        return [], 0, False
    return groups, record.cap if record.kept is None else record.kept, False


def _is_cut_in_the_lists(record: Record) -> bool:
    """Returns whether both lists are empty. A complete log has layers in at least one of them."""
    return not (record.listed_on_dla or record.listed_on_gpu)


def _on_the_gpu(
    record: Record, find: NodeFinder, on_dla: Mapping[str, None], complete: bool
) -> tuple[dict[str, str], set[str]]:
    """Returns the nodes seen on the GPU with their reasons, and the unsupported nodes that were optimized away."""
    reasons = {node: why for layer, why in reversed(record.gpu_reasons.items()) for node in find(layer)}
    reasons = dict(reversed(reasons.items()))
    candidates = [layer for layer in record.listed_on_dla if not is_group(layer)]
    dropped = {node for layer in candidates for node in find(layer)} if complete else set()
    dumped = [layer for layer in record.engine if layer.kind != "DLA" and (layer.kind or not is_group(layer.name))]
    seen = [
        *map(find, record.listed_on_gpu),
        *([node for name in layer.nodes for node in find(name)] or find(layer.name) for layer in dumped),
        *([node] for node in dropped),
    ]
    found: dict[str, str] = {}
    for nodes in seen:
        unsupported = next((node for node in nodes if node in reasons), None)
        for node in nodes:
            if node in reasons:
                found[node] = reasons[node]
            elif node in dropped:
                found[node] = over_the_cap(record.cap) if record.cap else "its subgraph was not offloaded"
            elif not found.get(node):
                found[node] = "TensorRT merged it with an unsupported layer" if unsupported else ""
    # Where each layer is listed by itself, one that is unsupported and then in no list was erased.
    erased = reasons.keys() - found.keys() if candidates and complete else set()
    found |= {node: why for node, why in reasons.items() if node not in erased}
    return {node: why or "the log gives no reason" for node, why in found.items() if node not in on_dla}, erased


def _by_elimination(record: Record, rest: list[str], ops: Mapping[str, str], any_loadable: bool) -> list[str]:
    """Returns the nodes that must be in a loadable because they are not on the GPU, unless a GPU kernel hides some."""
    others = [layer for layer in record.engine if layer.kind not in ("DLA", "Reformat") and not layer.nodes]
    on_gpu = [*record.listed_on_gpu, *(layer.name for layer in others if not layer.name.startswith("Reformat"))]
    hides = any(is_group(name) or "_myl" in name for name in on_gpu)
    lost_unnamed = record.exported or record.cap is not None or any(map(is_group, record.gpu_reasons))
    if not any_loadable or (hides and lost_unnamed):
        return []
    return [name for name in rest if not (on_gpu and ops[name] in _ELIDABLE)]


def _limits(record: Record, groups: list[Loadable], complete: bool, knows_nodes: bool) -> Iterable[str]:
    """Yields notices on what this record cannot tell, and how to get one that can."""
    if record.earlier_builds:
        yield f"The log holds {count(record.earlier_builds + 1, 'build')}, and this is the last."
    if record.command is not None and record.passed is None:
        yield "The log ends before trtexec did: it was cut short, or the build was killed, perhaps for lack of memory."
    if record.use_dla is False:
        yield "This build did not ask for the DLA: trtexec had no --useDLACore."
    elif record.exported and not complete:
        yield f"These layers have no types, so a loadable cannot be told from a group of GPU layers. {GET_A_LOG}"
    elif not complete and (record.verbose or record.passed is False):
        yield "The log does not reach the final placement. Any list of DLA layers in it shows only candidates."
    elif not complete:
        quiet = "" if record.gpu_reasons or record.warnings else " It has no warnings either, which a plain '>' loses."
        yield (
            "The log is not verbose, so it does not say what ran on the DLA. It names only the unsupported layers, "
            f"and not those that were merged or dropped with them.{quiet} {GET_A_LOG}"
        )
    elif not knows_nodes and any(not group.precisions and "..." in group.name for group in groups):
        yield "Only the first and last layers of a loadable may be named here. Give --model to infer the others."
    if record.exported and complete:
        yield "The layer JSON does not say why a layer fell back. The verbose log does."
