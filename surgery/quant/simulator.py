"""Running a float model as an INT8 build would compute it. No DLA has confirmed the result.

One session serves every scheme: the scales, the weights, and whether each reader of a tensor gets it in
8 bits are all inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.cutting import tensors_by_name
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import label
from surgery.graph.shapes import static_shape
from surgery.graph.snapshot import Snapshot
from surgery.quant import weights
from surgery.quant.measuring import Feeds, activations, drawn
from surgery.quant.scheme import Scheme, readers_of
from surgery.runtime.runner import Probe, Runner, open_runner
from surgery.runtime.stubs import Cut, Stubs

Run = Callable[[Iterable[Feeds]], Iterator[dict[str, Any]]]
LAYER = "layer\n"  # begins the key of a draw from a layer's result
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_AWAY = 1 - 2.0**-20  # QuantizeLinear rounds a tie to even. Against a scale this much smaller, it goes away from 0


class Simulator:
    """`widest` has every layer that any scheme will. `fp32` is None if the model's own types say what is FP16.

    `probe` chooses the tensors that are judged.
    """

    def __init__(self, model: ir.Model, widest: Scheme, fp32: Collection[str] | None, probe: Probe) -> None:
        self._model, self._widest, self._fp32, self._probe = model, widest, fp32, probe
        self._inputs: dict[str, Callable[[Scheme], Any]] = {}
        self._arrays: dict[tuple[Callable[[ir.Node], Array], ir.Node], Array] = {}
        self._runner: Runner | None = None

    @contextlib.contextmanager
    def open(self, stubs: Stubs) -> Iterator[Simulator]:
        with open_runner(Snapshot.of(self._model), stubs, self._instrument, busy=True) as self._runner:
            yield self

    def under(self, scheme: Scheme) -> Run:
        """A function that gives, for each sample, the outputs and a draw from each layer's result."""
        runner, settings = self._runner, {name: setting(scheme) for name, setting in self._inputs.items()}
        assert runner is not None
        return lambda samples: runner.run_each({**feeds, **settings} for feeds in samples)

    def _instrument(self, copy: ir.Model, cut: Cut, names: Names) -> dict[str, ir.Value]:
        self._inputs.clear()
        twins, wanted = tensors_by_name(copy.graph), dict(self._probe(copy, cut, names))
        inner = {value for layer in self._widest.layers for value in layer.inner}
        results = {layer.nodes[-1].outputs[0]: layer for layer in self._widest.layers}
        for value in activations(self._model.graph):
            twin = twins.get(value.name or "")
            if twin is None or twin in cut.lost or value in inner:
                continue
            after, uses = Inserter(copy.graph, names, twin), list(twin.uses())
            seen = self._as_read(copy.graph, names, after, value, twin)
            by_result = {node.outputs[0].name: each for node, each in seen.items() if node is not None}
            for node, index in uses:
                node.replace_input_with(index, by_result.get(node.outputs[0].name, seen[None]))
            wanted |= {key: seen[None] for key, read in wanted.items() if read is twin}
            if value in results:
                wanted[LAYER + results[value].name] = drawn(after, seen[None], static_shape(value))
        for layer in self._widest.layers:
            twin = twins.get(layer.nodes[0].outputs[0].name or "")
            if twin is not None and (maker := twin.producer()) and weights.channel_axis(layer.nodes[0]) is not None:
                self._feed_weights(copy.graph, names, layer.nodes[0], maker)
        return wanted

    def _as_read(
        self, graph: ir.Graph, names: Names, after: Inserter, value: ir.Value, twin: ir.Value
    ) -> dict[ir.Node | None, ir.Value]:
        """The tensor for each layer that may round it, and under None for every other reader."""
        plain, writer = twin, value.producer()
        neighbours = [writer] if writer is not None else value.consumers()
        if self._fp32 is not None and twin.dtype == _FLOAT and all(label(n) not in self._fp32 for n in neighbours):
            plain = after.cast(after.cast(twin, _HALF))
        seen: dict[ir.Node | None, ir.Value] = {None: plain}
        if value not in self._widest.steps:
            return seen
        step = self._input(graph, names, _FLOAT, lambda scheme: scheme.steps.get(value, self._widest.steps[value]))
        whole = after.add(
            "QuantizeLinear", after.cast(twin), after.add("Mul", step, np.float32(_AWAY)), np.int8(0),
            dtype=ir.DataType.INT8,
        )  # fmt: skip
        rounded = after.cast(after.add("DequantizeLinear", whole, step, np.int8(0)), twin.dtype or _FLOAT)
        for reader in dict.fromkeys([None, *readers_of(value)]):
            if self._widest.rounds(value, reader) and (reader is None or reader in self._widest.nodes):
                on = self._input(graph, names, ir.DataType.BOOL, lambda s, reader=reader: s.rounds(value, reader))  # type: ignore[misc]
                branches = {"then_branch": _passing(rounded, names), "else_branch": _passing(plain, names)}
                seen[reader] = after.add("If", on, dtype=twin.dtype or _FLOAT, **branches)
        return seen

    def _feed_weights(self, graph: ir.Graph, names: Names, node: ir.Node, twin: ir.Node) -> None:
        def either(in_int8: Callable[[ir.Node], Array], in_fp16: Callable[[ir.Node], Array]) -> ir.Value:
            return self._input(
                graph, names, _FLOAT, lambda s: self._array(in_int8 if node in s.nodes else in_fp16, node)
            )

        twin.replace_input_with(1, either(_rounded_weights, weights.weights_of))
        if weights.is_correctable(node):
            twin.resize_inputs(3)
            twin.replace_input_with(2, either(weights.corrected_bias, weights.bias_of))

    def _array(self, how: Callable[[ir.Node], Array], node: ir.Node) -> Array:
        if (how, node) not in self._arrays:
            self._arrays[how, node] = how(node)
        return self._arrays[how, node]

    def _input(self, graph: ir.Graph, names: Names, dtype: ir.DataType, setting: Callable[[Scheme], Any]) -> ir.Value:
        name = names.fresh("@setting")
        graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(dtype)))
        self._inputs[name] = setting
        return value


def only_outputs(results: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in results.items() if not key.startswith(LAYER)}


def _rounded_weights(node: ir.Node) -> Array:
    whole, steps = weights.quantized(node)
    whole *= steps
    return whole


def _passing(value: ir.Value, names: Names) -> ir.Graph:
    result = ir.Value(name=names.fresh("@branch"), type=value.type)
    return ir.Graph([], [result], nodes=[ir.node("Identity", [value], outputs=[result])], name=result.name)
