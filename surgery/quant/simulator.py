"""Runs a float model as an INT8 build would compute it. The results have not been confirmed on a DLA.

One session serves every scheme, because the scales, the weights, and whether each consumer gets a tensor in INT8 are
all inputs of the instrumented model.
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
from surgery.quant.measuring import Feeds, activations, sampled
from surgery.quant.scheme import Scheme, consumers_of
from surgery.runtime.runner import Probe, Runner, open_runner
from surgery.runtime.stubs import Cut, Stubs

Run = Callable[[Iterable[Feeds]], Iterator[dict[str, Any]]]
LAYER = "layer\n"  # the prefix of the key for the values sampled from a layer's result
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_AWAY = 1 - 2.0**-20  # QuantizeLinear rounds halves to even. A scale this much smaller rounds them away from 0


class Simulator:
    """Simulates any scheme whose layers are all in `widest`. `probe` chooses the tensors that are compared.

    `fp32` names the nodes that stay in FP32. It is None if the model's own types say which nodes are FP16.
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
        """Returns a function that yields, for each sample, the outputs and sampled values of each layer's result."""
        runner, settings = self._runner, {name: setting(scheme) for name, setting in self._inputs.items()}
        assert runner is not None
        return lambda samples: runner.run_each({**feeds, **settings} for feeds in samples)

    def _instrument(self, copy: ir.Model, cut: Cut, names: Names) -> dict[str, ir.Value]:
        self._inputs.clear()
        clones, wanted = tensors_by_name(copy.graph), dict(self._probe(copy, cut, names))
        inner = {value for layer in self._widest.layers for value in layer.inner}
        results = {layer.nodes[-1].outputs[0]: layer for layer in self._widest.layers}
        for value in activations(self._model.graph):
            cloned = clones.get(value.name or "")
            if cloned is None or cloned in cut.lost or value in inner:
                continue
            after, uses = Inserter(copy.graph, names, cloned), list(cloned.uses())
            seen = self._as_consumed(copy.graph, names, after, value, cloned)
            by_result = {node.outputs[0].name: each for node, each in seen.items() if node is not None}
            for node, index in uses:
                node.replace_input_with(index, by_result.get(node.outputs[0].name, seen[None]))
            wanted |= {key: seen[None] for key, read in wanted.items() if read is cloned}
            if value in results:
                wanted[LAYER + results[value].name] = sampled(after, seen[None], static_shape(value))
        for layer in self._widest.layers:
            cloned = clones.get(layer.nodes[0].outputs[0].name or "")
            producer = None if cloned is None else cloned.producer()
            if producer and weights.channel_axis(layer.nodes[0]) is not None:
                self._feed_weights(copy.graph, names, layer.nodes[0], producer)
        return wanted

    def _as_consumed(
        self, graph: ir.Graph, names: Names, after: Inserter, value: ir.Value, cloned: ir.Value
    ) -> dict[ir.Node | None, ir.Value]:
        """Returns a version of the tensor for each consumer that may round it, and under None one for the others."""
        plain, producer = cloned, value.producer()
        neighbours = [producer] if producer is not None else value.consumers()
        if self._fp32 is not None and cloned.dtype == _FLOAT and all(label(n) not in self._fp32 for n in neighbours):
            plain = after.cast(after.cast(cloned, _HALF))
        seen: dict[ir.Node | None, ir.Value] = {None: plain}
        if value not in self._widest.scales:
            return seen
        scale = self._input(graph, names, _FLOAT, lambda s: s.scales.get(value, self._widest.scales[value]))
        x, smaller = after.cast(cloned), after.add("Mul", scale, np.float32(_AWAY))
        levels = after.add("QuantizeLinear", x, smaller, np.int8(0), dtype=ir.DataType.INT8)
        rounded = after.cast(after.add("DequantizeLinear", levels, scale, np.int8(0)), cloned.dtype or _FLOAT)
        for consumer in dict.fromkeys([None, *consumers_of(value)]):
            if self._widest.rounds(value, consumer) and (consumer is None or consumer in self._widest.nodes):
                on = self._input(graph, names, ir.DataType.BOOL, lambda s, node=consumer: s.rounds(value, node))  # type: ignore[misc]
                branches = {"then_branch": _passing(rounded, names), "else_branch": _passing(plain, names)}
                seen[consumer] = after.add("If", on, dtype=cloned.dtype or _FLOAT, **branches)
        return seen

    def _feed_weights(self, graph: ir.Graph, names: Names, node: ir.Node, cloned: ir.Node) -> None:
        def either(in_int8: Callable[[ir.Node], Array], in_fp16: Callable[[ir.Node], Array]) -> ir.Value:
            return self._input(
                graph, names, _FLOAT, lambda s: self._array(in_int8 if node in s.nodes else in_fp16, node)
            )

        cloned.replace_input_with(1, either(_rounded_weights, weights.weights_of))
        if weights.is_correctable(node):
            cloned.resize_inputs(3)
            cloned.replace_input_with(2, either(weights.corrected_bias, weights.bias_of))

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
    levels, scales = weights.quantized(node)
    levels *= scales
    return levels


def _passing(value: ir.Value, names: Names) -> ir.Graph:
    result = ir.Value(name=names.fresh("@branch"), type=value.type)
    return ir.Graph([], [result], nodes=[ir.node("Identity", [value], outputs=[result])], name=result.name)
