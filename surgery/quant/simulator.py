"""Runs a float model as an INT8 build would compute it. The results have not been confirmed on a DLA."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import HALVES, derive, tensor_of
from surgery.graph.cutting import tensors_by_name
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import PRODUCTS, is_op, label
from surgery.graph.shapes import static_shape
from surgery.graph.snapshot import Snapshot
from surgery.quant.measuring import activations, sampled
from surgery.quant.scheme import Scheme, consumers_of
from surgery.quant.weights import NEAREST, Fitted, channel_axis
from surgery.runtime.runner import Probe, Runner, open_runner
from surgery.runtime.stubs import Cut, Stubs

LAYER = "layer\n"  # the prefix of the key for the values sampled from a layer's result
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_AWAY = 1 - 2.0**-20  # QuantizeLinear rounds halves to even. A scale this much smaller rounds them away from 0


def is_typed(model: ir.Model, *, strongly_typed: bool) -> bool:
    """Whether the model's own types say which layers are FP16, and not the build."""
    return strongly_typed or any(value.dtype in HALVES for value in activations(model.graph))


@dataclass(frozen=True)
class Simulator:
    model: ir.Model
    fp32: Collection[str] | None  # the nodes that stay in FP32, or None if the model's own types say which are FP16
    stubs: Stubs
    probe: Probe  # chooses the tensors that are compared

    def open(
        self, scheme: Scheme, fitted: Mapping[str, Fitted], watched: Scheme | None = None
    ) -> contextlib.AbstractContextManager[Runner]:
        """The runner also gives sampled values of the result of each layer in `watched`."""
        return open_runner(Snapshot.of(self.model), self.stubs, self.rounding(scheme, fitted, watched), busy=True)

    def rounding(self, scheme: Scheme, fitted: Mapping[str, Fitted], watched: Scheme | None = None) -> Probe:
        """Returns the probe that puts the rounding into a copy of the model."""
        results = {layer.nodes[-1].outputs[0]: layer.name for layer in (watched.layers if watched else ())}
        inner = {value for layer in scheme.layers for value in layer.inner}

        def instrument(copy: ir.Model, cut: Cut, names: Names) -> dict[str, ir.Value]:
            clones, wanted = tensors_by_name(copy.graph), dict(self.probe(copy, cut, names))
            keys = {clone: [key for key, read in wanted.items() if read is clone] for clone in wanted.values()}
            for value in activations(self.model.graph):
                if (clone := clones.get(value.name or "")) is None or clone in cut.lost:
                    continue
                if (node := value.producer()) is not None and (twin := clone.producer()) and is_op(node, *PRODUCTS):
                    self._round_weights(Inserter(copy.graph, names, None, value.name), node, twin, scheme, fitted)
                if value not in inner:
                    after = Inserter(copy.graph, names, clone)
                    seen = self._round(after, value, clone, scheme)
                    wanted |= dict.fromkeys(keys.get(clone, ()), seen)
                    if value in results:
                        wanted[LAYER + results[value]] = sampled(after, seen, static_shape(value))
            return wanted

        return instrument

    def _round(self, after: Inserter, value: ir.Value, clone: ir.Value, scheme: Scheme) -> ir.Value:
        """Gives each consumer the tensor as it would get it, and returns what the model's caller would get."""
        uses, plain, producer = list(clone.uses()), clone, value.producer()
        if all(map(self._is_fp16, [producer] if producer is not None else value.consumers())) and clone.dtype == _FLOAT:
            plain = after.cast(after.cast(clone, _HALF))
        rounded = plain
        if (scale := scheme.scales.get(value)) is not None:
            step, zero = np.float32(scale), np.int8(0)
            levels = after.add(
                "QuantizeLinear", after.cast(clone), step * np.float32(_AWAY), zero, dtype=ir.DataType.INT8
            )
            rounded = after.cast(after.add("DequantizeLinear", levels, step, zero), clone.dtype or _FLOAT)
        in_int8 = {node and node.outputs[0].name for node in consumers_of(value) if scheme.rounds(value, node)}
        for node, index in uses:
            is_rounded = scheme.rounds(value, None) or node.outputs[0].name in in_int8
            node.replace_input_with(index, rounded if is_rounded else plain)
        return rounded if scheme.rounds(value, None) else plain

    def _round_weights(
        self, inserter: Inserter, node: ir.Node, twin: ir.Node, scheme: Scheme, fitted: Mapping[str, Fitted]
    ) -> None:
        constants, weights = {}, tensor_of(node.inputs[1])
        if node in scheme.nodes and channel_axis(node) is not None:
            constants = fitted.get(label(node), NEAREST).constants(node)
        elif weights is not None and weights.dtype == _FLOAT and self._is_fp16(node):
            constants = {1: derive(derive(weights, dtype=_HALF), dtype=_FLOAT)}
        for index, tensor in constants.items():
            twin.resize_inputs(max(len(twin.inputs), index + 1))
            twin.replace_input_with(index, inserter.constant(tensor))

    def _is_fp16(self, node: ir.Node) -> bool:
        return self.fp32 is not None and label(node) not in self.fp32
