"""Rewrite rules, and the driver that applies them.

A rule is a function from a node to the values that replace its outputs. It returns None where it does not apply, and
calls `need` where it applies but would be unsafe. A rule only builds nodes. The driver splices them in, names them,
infers their shapes and removes dead nodes. It discards the work of a rule that fails to match.
"""

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.annotations import propagate, propagate_constraints
from surgery.graph.constants import FLOATS, as_tensor, constant_value
from surgery.graph.names import Names
from surgery.graph.nodes import (
    PRODUCTS,
    VIEWS,
    dead_without,
    is_op,
    is_used,
    label,
    make_node,
    remove_if_dead,
    schema_of,
    uses_of,
    values,
    walk,
)
from surgery.graph.provenance import PROVENANCE, frozen_among, has_provenance, provenance_or_own, record_derived
from surgery.graph.scales import propagate_scale
from surgery.graph.shapes import InvalidNodeError, infer_if_valid, infer_node, static_shape
from surgery.reasons import Reason, as_reason
from surgery.report import PassReport

T = TypeVar("T")
Replacement: TypeAlias = ir.Value | Sequence[ir.Value | None] | None
_REWRITES_PER_NODE = 50
_DATA_INPUTS = {"Shape": 0, "Size": 0, "CastLike": 1}  # how many of their inputs these ops read the data of


class MatchFailure(Exception):  # noqa: N818  (an answer, not an error)
    """Raised by a rule that applies to a node but cannot rewrite it safely. The reason completes "... because"."""

    def __init__(self, why: Reason | str) -> None:
        super().__init__(why)
        self.reason = as_reason(why)


def need(holds: object, otherwise: Reason | str) -> None:
    if not holds:
        raise MatchFailure(otherwise)


def known(value: T | None, otherwise: str) -> T:
    """Returns the value, or raises `MatchFailure` if it is None."""
    if value is None:
        raise MatchFailure(otherwise)
    return value


def need_unfrozen(weights: Iterable[ir.Value | None]) -> None:
    if frozen := frozen_among(weights, "that would replace"):
        raise MatchFailure(frozen)


@dataclass(frozen=True)
class Rule:
    op_types: tuple[str, ...]  # empty means every standard op
    apply: Callable[[Builder, ir.Node], Replacement]
    name: str
    domains: tuple[str, ...] = ("",)


def rule(
    *op_types: str, domains: tuple[str, ...] = ("",)
) -> Callable[[Callable[[Builder, ir.Node], Replacement]], Rule]:
    """Makes a rule for these ops, by default all standard ones. Reports count it under the function's name."""
    return lambda apply: Rule(op_types, apply, apply.__name__.replace("_", " "), domains)


class Builder:
    """Collects one replacement. `b.Conv(x, w, pads=[1, 1, 1, 1])` adds a node and returns its output."""

    def __init__(self, model: ir.Model, root: ir.Node) -> None:
        self.opsets: Mapping[str, int] = model.opset_imports
        self.root = root
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.parents: set[ir.Value | None] = set()  # the old constants that the new ones are computed from

    def constant(
        self, data: Any, name: str | None = None, dtype: ir.DataType | None = None, of: Sequence[ir.Value | None] = ()
    ) -> ir.Value:
        """Adds an initializer from a tensor, array or list. `of` lists the constants that it is computed from."""
        need_unfrozen(of)
        tensor = as_tensor(data, dtype) if isinstance(data, (np.ndarray, np.generic, list, int, float)) else data
        self.constants.append(constant_value(name or f"{self.root.outputs[0].name}.const", tensor))
        self.parents.update(of)
        return record_derived(self.constants[-1], of) if of else self.constants[-1]

    def node(self, op_type: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(op_type, 1, *inputs, **attributes)[0]

    def several(self, op_type: str, outputs: int, /, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """Adds a node with several outputs, and returns them."""
        operands = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        node = make_node(op_type, operands, attributes, num_outputs=outputs)
        self.nodes.append(node)
        need(schema_of(node, self.opsets), f"opset {self.opsets['']} has no {op_type}")
        for value in node.outputs:
            value.name = f"{self.root.outputs[0].name}.{op_type}"
        try:
            infer_node(node, self.opsets)
        except InvalidNodeError as problem:
            raise MatchFailure(f"as a {op_type} it would not be valid: {problem.why}") from None
        return list(node.outputs)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.node, op_type)

    def discard(self) -> None:
        if self.nodes or self.constants:
            self.keep_only([])

    def ancestry(self, *results: ir.Value | None, start: int = 0) -> list[ir.Node]:
        """Returns the nodes built since index `start` that these values depend on, the last one first."""
        needed, nodes = set(results), []
        for node in reversed(self.nodes[start:]):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return nodes

    def keep_only(self, results: Sequence[ir.Value | None]) -> None:
        """Drops the nodes and constants that these values do not need, such as candidates that were only tried."""
        kept = self.ancestry(*results)
        for node in set(self.nodes).difference(kept):
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        needed = {*results, *(value for node in kept for value in node.inputs)}
        self.nodes[:] = reversed(kept)
        self.constants[:] = [value for value in self.constants if value in needed]

    def absorbed(self, replacement: Replacement) -> list[ir.Value]:
        """Returns the weights that the replacement makes unused. Raises `MatchFailure` if one of them is frozen."""
        results = _listed(replacement)
        self.keep_only(results)
        kept = {*results, *(value for node in self.nodes for value in node.inputs)}
        dead = dead_without(self.root, kept)
        read = (value for node in dead for value in node.inputs[: _DATA_INPUTS.get(node.op_type)])
        lost = [value for value in dict.fromkeys(read) if value and value not in kept and has_provenance(value)]
        need_unfrozen(lost)
        return lost


def _listed(replacement: Replacement) -> list[ir.Value | None]:
    return [replacement] if isinstance(replacement, ir.Value) else list(replacement or ())


def rewrite(
    model: ir.Model,
    rules: Iterable[Rule],
    report: PassReport,
    *,
    declined: str = "stays as it is",
    progress: Callable[[int, int], None] | None = None,
) -> int:
    """Applies the rules until none applies, in subgraphs too. Returns the number of rewrites."""
    rules = list(rules)
    splicer = functools.cache(lambda: _Splicer(model))  # lazy: it collects every name, and most calls rewrite nothing
    work = deque(walk(model.graph))
    queued, total, made = set(work), len(work), 0
    declines: dict[ir.Node, Reason] = {}

    @functools.cache
    def rules_for(domain: str, op_type: str) -> list[Rule]:
        return [each for each in rules if domain in each.domains and (op_type in each.op_types or not each.op_types)]

    while work:
        node = work.popleft()
        queued.discard(node)
        if progress and len(work) % 256 == 0:
            progress(max(total - len(work), 0), total)
        if node.graph is None:
            continue
        if any(static_shape(value) is None and value.name for value in node.outputs):
            infer_if_valid(node, model.opset_imports)  # an input may have become constant
        declines.pop(node, None)
        for each in rules_for(node.domain, node.op_type):
            builder = Builder(model, node)
            try:
                replacement = each.apply(builder, node)
                if replacement is not None:
                    _record_provenance(builder, replacement)
            except MatchFailure as why:
                declines.setdefault(node, why.reason)
                replacement = None
            touched = None if replacement is None else splicer().splice(node, builder, replacement)
            if touched is None:
                builder.discard()
                continue
            report.changed(each.name)
            made += 1
            if made > _REWRITES_PER_NODE * (total + 10):
                raise SurgeryError(f"Rule '{each.name}' keeps rewriting '{label(node)}'. Make it skip its own results.")
            again = [other for other in dict.fromkeys(touched) if other not in queued]
            work.extendleft(reversed(again))
            queued.update(again)
            break
    for node, reason in declines.items():
        if node.graph is not None:
            report.declined(label(node), declined, reason)
    return made


def _record_provenance(built: Builder, replacement: Replacement) -> None:
    """Gives each new constant that names no sources the removed weights that no other constant names."""
    unclaimed = [value for value in built.absorbed(replacement) if value not in built.parents]
    for value in (value for value in built.constants if not has_provenance(value)):
        if is_op(built.root, "Constant"):
            PROVENANCE.set(value, provenance_or_own(built.root.outputs[0]))
        elif parents := [each for each in unclaimed if (each.dtype in FLOATS) == (value.dtype in FLOATS)]:
            record_derived(value, parents)


class _Splicer:
    def __init__(self, model: ir.Model) -> None:
        self._value_names = Names(value.name for value in values(model.graph))
        self._node_names = Names(node.name for node in walk(model.graph))

    def splice(self, root: ir.Node, built: Builder, replacement: Replacement) -> list[ir.Node] | None:
        """Splices a replacement in. Returns the nodes to visit again, or None if it would change nothing."""
        news = _listed(replacement)
        assert not any(map(is_used, root.outputs[len(news) :])), f"a rule dropped an output of {label(root)}"
        pairs = [(old, new) for old, new in zip(root.outputs, news, strict=False) if new is not None and is_used(old)]
        graph = root.graph
        assert graph is not None
        built.keep_only([new for _, new in pairs])
        for index, (old, new) in enumerate(pairs):
            if old.is_graph_output() and not _can_become_output(new, graph, built, [n for _, n in pairs[:index]]):
                if is_op(root, "Identity") and new is root.inputs[0]:
                    return None
                pairs[index] = old, built.node("Identity", new)

        fresh = {*built.constants, *(value for node in built.nodes for value in node.outputs)}
        names = {}
        for old, new in pairs:
            if old.is_graph_output() or (new in fresh and new.producer() is not None):
                names[new] = old.name  # the same tensor as before, so it keeps its name
            elif new in fresh and new.name == f"{root.outputs[0].name}.const":
                names[new] = old.name
        for value in (*built.constants, *(value for node in built.nodes for value in node.outputs)):
            value.name = names.get(value) or self._value_names.fresh(value.name or "value")
        for value in built.constants:
            graph.register_initializer(value)
        for node in built.nodes:
            node.name = "unnamed"  # or the graph would invent a name, unaware of other scopes
        graph.insert_before(root, built.nodes)

        consumers = [use.node for old, _ in pairs for use in old.uses()]
        for old, new in pairs:
            if old.is_graph_output():
                new.name, new.doc_string = old.name, old.doc_string
                new.metadata_props.update(old.metadata_props)
            if new in names and static_shape(new) is None:
                new.type, new.shape = new.type or old.type, old.shape if new.shape is None else new.shape
            propagate_scale(old, new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        sources = [value for value in root.inputs if value is not None and value.producer() is not None]
        gone = remove_if_dead(root)
        self._name_nodes(root, built.nodes, gone)
        propagate_constraints((root, *gone), built.nodes)
        # A value that is left with one consumer may have become fusable with it.
        alone = [consumer for value in sources if len(uses := uses_of(value)) == 1 for consumer, _ in uses]
        return [*built.nodes, *consumers, *alone]

    def _name_nodes(self, root: ir.Node, new: list[ir.Node], gone: list[ir.Node]) -> None:
        """Names the new nodes. Users address layers by name, so each takes the name of the node that it replaces."""
        free, unnamed = list(gone), Counter(map(_kind, new))
        for node in sorted(new, key=lambda node: is_op(node, "Transpose", *VIEWS)):
            # `gone` has the last node first. Several of one kind pass their names on in running order.
            alike = list(islice((old for old in free if _kind(old) == _kind(node)), unnamed[_kind(node)]))
            predecessor = alike[-1] if alike else None
            unnamed[_kind(node)] -= 1
            if predecessor is None and root in free and not any(_kind(other) == _kind(root) for other in new):
                predecessor = root
            propagate(predecessor or root, node)
            if predecessor is not None:
                free.remove(predecessor)
            if predecessor is None or not predecessor.name:
                node.name = self._node_names.fresh(f"{root.name or root.op_type}/{node.op_type}")
            else:
                node.name, node.doc_string = predecessor.name, predecessor.doc_string
                node.metadata_props.update(predecessor.metadata_props)


def _kind(node: ir.Node) -> str:
    return "Conv" if node.op_type in PRODUCTS else node.op_type


def _can_become_output(value: ir.Value, graph: ir.Graph, built: Builder, taken: list[ir.Value]) -> bool:
    producer = value.producer()
    if producer is None or value.is_graph_output() or value in taken:
        return False
    return producer.graph is graph or producer in built.nodes


def only_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Returns the value's producer if it is one of these ops. Raises `MatchFailure` if the value has other uses."""
    producer = None if value is None else value.producer()
    if value is None or producer is None or not is_op(producer, *op_types):
        return None
    need(not value.is_graph_output(), f"the {producer.op_type} before it is also a graph output")
    need(len(uses_of(value)) == 1, f"the {producer.op_type} before it has other consumers")
    need(value.consumers()[0].graph is producer.graph, f"the {producer.op_type} before it is outside its subgraph")
    return producer
