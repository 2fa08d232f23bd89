"""Runs a model snapshot, and reads its outputs or any other tensors."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from surgery.graph.constants import HALVES, Array
from surgery.graph.interface import inline_functions
from surgery.graph.names import Names
from surgery.graph.nodes import RECURRENT, attribute, is_op, remove_dead, subgraphs, walk
from surgery.graph.recurrence import put_time_first
from surgery.graph.rewrite import rewrite
from surgery.graph.shapes import keep_rank_only, static_shape
from surgery.graph.snapshot import Snapshot
from surgery.graph.statistics import protect_running_statistics
from surgery.report import PassReport
from surgery.runtime.rounding import cast, force_rounding, sharpen_sigmoids
from surgery.runtime.session import AT_ONCE, OrtSession, RunError, open_session
from surgery.runtime.stubs import Cut, Stubs

_LARGE = 2**26  # elements
# A probe chooses the tensors to read, under any keys. It may add nodes to the model to compute them.
Probe = Callable[[ir.Model, Cut, Names], Mapping[str, ir.Value]]


def outputs(model: ir.Model, cut: Cut, _: Names) -> Mapping[str, ir.Value]:
    return {value.name or "": value for value in model.graph.outputs} | cut.probes


def runnable(snapshot: Snapshot) -> ir.Model:
    model = snapshot.model()
    inline_functions(model)
    remove_dead(model.graph)
    protect_running_statistics(model)
    if any(is_op(node, *RECURRENT) and attribute(node, "layout") for node in walk(model.graph)):
        rewrite(model, [put_time_first], PassReport(""))
    return model


@dataclass(frozen=True)
class Runner:
    cut: Cut
    left_out: list[str]  # the keys whose tensors depend on a plugin op
    doubles_narrowed: bool
    _session: OrtSession | None
    _keys: Mapping[str, str]
    _singly: bool = False

    @property
    def provider(self) -> str | None:
        return None if self._session is None else self._session.provider

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Returns the probed tensors by key. Half-precision ones are returned as FP32."""
        results = {} if self._session is None else self._session.run(feeds)
        return {key: results[name] for key, name in self._keys.items()}

    def run_each(self, samples: Iterable[Mapping[str, Array]]) -> Iterator[dict[str, Any]]:
        """Yields the results of `run` for each sample in order, with a few runs in flight at once."""
        return (each.result() for each in self.start_each(samples))

    def start_each(
        self, samples: Iterable[Mapping[str, Array]], at_once: int = AT_ONCE
    ) -> Iterator[Future[dict[str, Any]]]:
        pool = ThreadPoolExecutor(1 if self._singly else at_once)
        try:
            pending = deque[Future[dict[str, Any]]]()
            for feeds in samples:
                pending.append(pool.submit(self.run, feeds))
                if len(pending) > at_once:
                    yield pending.popleft()
            while pending:
                yield pending.popleft()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # closing the session ends the runs in flight


@dataclass(frozen=True)
class Probed:
    """A model that rounds as hardware does, and whose outputs are the tensors that a probe chose."""

    model: ir.Model
    cut: Cut
    keys: dict[str, str]  # the name of the output for each of the probe's keys
    left_out: list[str]  # the keys whose tensors depend on a plugin op
    large: bool  # a second run at the same time would double a large model's memory


@contextlib.contextmanager
def open_runner(
    snapshot: Snapshot,
    stubs: Stubs,
    probe: Probe = outputs,
    *,
    busy: bool = False,
    few: bool = False,
    rounded: frozenset[ir.DataType] = HALVES,
) -> Iterator[Runner]:
    """A node's result is rounded if it has one of the `rounded` types. Otherwise it may keep more digits."""

    def start(widen: frozenset[ir.DataType]) -> Runner:
        found = probed(snapshot, stubs, probe, widen)
        opened = open_session(Snapshot.of(found.model), busy=busy and not found.large, few=few)
        session = stack.enter_context(opened) if found.keys else None
        singly = found.large or bool(found.cut.random)  # random ops must draw in order
        return Runner(found.cut, found.left_out, ir.DataType.DOUBLE in widen, session, found.keys, singly)

    with contextlib.ExitStack() as stack:
        try:
            runner = start(rounded)
        except RunError as problem:
            if "NOT_IMPLEMENTED" not in str(problem):
                raise
            runner = start(rounded | {ir.DataType.DOUBLE})  # ONNX Runtime has no DOUBLE kernel for Conv and many others
        yield runner


def probed(snapshot: Snapshot, stubs: Stubs, probe: Probe, widen: frozenset[ir.DataType]) -> Probed:
    """Nodes on the types in `widen` compute in FP32, and round their results."""
    model = runnable(snapshot)
    graph, cut = model.graph, stubs.apply(model)
    names = Names.of(graph)
    wanted = probe(model, cut, names)
    read: dict[ir.Value, ir.Value] = {}
    for value in dict.fromkeys(wanted.values()):
        if value in cut.lost:
            continue
        read[value] = value
        if isinstance(value.type, ir.TensorType) and value.dtype in HALVES:
            graph.append(cast(value, ir.DataType.FLOAT, names))
            read[value] = graph[-1].outputs[0]
        elif value.producer() is None:
            read[value] = ir.Value(name=names.fresh(f"{value.name}@read"), type=value.type)
            graph.append(ir.node("Identity", [value], outputs=[read[value]]))
    graph.outputs.clear()
    graph.outputs.extend(read.values())
    remove_dead(graph)
    order = {value: index for index, value in enumerate(read)}
    large = any(math.prod(static_shape(value) or ()) > _LARGE for node in graph for value in node.outputs)
    force_rounding(model, names, widen)
    sharpen_sigmoids(model, names)
    keys = {key: graph.outputs[order[value]].name or "" for key, value in wanted.items() if value in read}
    for index, node in enumerate(walk(graph)):
        node.name = f"{node.name or node.op_type} #{index}"  # ONNX Runtime rejects duplicate names
        for value in node.outputs:
            value.shape = None  # ONNX Runtime should infer the shapes itself
    if any(map(subgraphs, graph)):  # ONNX Runtime would reject an untaken branch that the pinned sizes do not fit
        for value in graph.inputs:
            keep_rank_only(value)
    return Probed(model, cut, keys, [key for key in wanted if key not in keys], large)
