"""Finds the channels that can take a gain without changing the model's function, and those that must share one.

Each output channel of a Conv or a BatchNormalization starts a variable. Ops that commute with a positive gain pass
variables on, a sum merges them, and any other op fixes them at 1.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array, is_constant, live_inputs
from surgery.graph.indexing import has_constant_parameters, slice_ranges
from surgery.graph.nodes import attribute, is_op, is_used, operand, reads
from surgery.graph.provenance import is_frozen
from surgery.graph.shapes import rank_of, static_shape
from surgery.quant.saturation import is_gate, own_gate
from surgery.quant.weights import channel_axis

FIXED = 0  # the variable whose gain is 1
# op(g * x) = g * op(x), for a positive gain g in each channel.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize")
_JOINING = ("Add", "Sub", "Sum", "Max", "Min")


@dataclass
class Variables:
    of_tensor: dict[ir.Value, Array] = field(default_factory=dict)  # a variable for each channel
    layers: list[ir.Node] = field(default_factory=list)  # they absorb the gains of their input and their output
    sigmoids: list[ir.Node] = field(default_factory=list)  # of SiLUs. Each needs a new layer that undoes the gains
    clips: list[ir.Node] = field(default_factory=list)  # such as ReLU6. A gain passes only a channel that stays below
    _parents: list[int] = field(default_factory=lambda: [FIXED])

    @classmethod
    def of(cls, graph: ir.Graph) -> Variables:
        found = cls()
        for node in graph:
            if not found._follow(node):
                for value in reads(node):
                    found._fix(value)
        for value in graph.outputs:
            found._fix(value)
        roots = np.array(list(map(found._root, range(found.count))))
        found.of_tensor = {value: roots[own] for value, own in found.of_tensor.items()}
        return found

    @property
    def count(self) -> int:
        return len(self._parents)

    def _follow(self, node: ir.Node) -> bool:
        """Gives the node's outputs their variables. Returns False if its inputs cannot have gains."""
        inputs, result = live_inputs(node), node.outputs[0]
        if not inputs or not all(map(_channels, (*inputs, *filter(is_used, node.outputs)))) or not _channels(result):
            return False
        if _takes_gains(node):
            self.of_tensor[result] = np.arange(self.count, self.count + _channels(result))
            self._parents += self.of_tensor[result].tolist()
            self.layers.append(node)
            return True
        if is_op(node, "Sigmoid") and not result.is_graph_output() and all(map(own_gate, result.consumers())):
            self.sigmoids.append(node)
            return True
        if any(rank_of(value) != rank_of(result) for value in inputs) or (passed := self._passed(node)) is None:
            return False
        self.of_tensor.update(zip(node.outputs, passed, strict=False))
        return True

    def _passed(self, node: ir.Node) -> list[Array] | None:
        inputs, result = live_inputs(node), node.outputs[0]
        own = [self.of_tensor.get(value, np.full(_channels(value), FIXED)) for value in inputs]
        along_channels = attribute(node, "axis", 0) % (rank_of(result) or 1) == 1
        joins = is_op(node, "Concat", *_JOINING) and not any(map(is_constant, node.inputs))
        if joins and is_op(node, "Concat") and along_channels:
            return [np.concatenate(own)]
        if joins and all(len(each) == _channels(result) for each in own):
            for other in own[1:]:
                self._merge(own[0], other)
            return own[:1]
        if is_op(node, "Mul") and len(inputs) == 2 and sum(is_gate(value.producer()) for value in inputs) == 1:
            gated = int(is_gate(inputs[0].producer()))
            self._fix(inputs[1 - gated])
            return [own[gated]] if len(own[gated]) == _channels(result) else None
        if not has_constant_parameters(node) or is_constant(node.inputs[0]):
            return None
        if is_op(node, "Split") and all(map(_channels, node.outputs)):
            ends = np.cumsum(list(map(_channels, node.outputs)))
            return np.split(own[0], ends[:-1]) if along_channels else own * len(node.outputs)
        if is_op(node, "Slice") and static_shape(inputs[0]) is not None:
            return [own[0][list((slice_ranges(node) or {}).get(1, range(len(own[0]))))]]
        if is_op(node, "Clip") and is_gate(node):
            self.clips.append(node)
            return own
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        keeps = len(own[0]) == _channels(result) and not crops and not any(map(is_used, node.outputs[1:]))
        return own if keeps and is_op(node, *_HOMOGENEOUS) else None

    def _fix(self, value: ir.Value) -> None:
        if (own := self.of_tensor.get(value)) is not None:
            self._merge(own, np.full_like(own, FIXED))

    def _merge(self, some: Array, others: Array) -> None:
        for pair in zip(some.tolist(), others.tolist(), strict=True):
            first, second = sorted(map(self._root, pair))
            self._parents[second] = first

    def _root(self, variable: int) -> int:
        while (parent := self._parents[variable]) != variable:
            self._parents[variable] = variable = self._parents[parent]
        return variable


def _channels(value: ir.Value) -> int:
    """Returns the channels of an FP32 tensor with spatial axes, or 0. FP16 weights would be rounded twice by a gain."""
    size = value.shape[1] if value.shape is not None and len(value.shape) > 2 else 0
    return size if isinstance(size, int) and value.dtype == ir.DataType.FLOAT else 0


def _takes_gains(node: ir.Node) -> bool:
    if is_op(node, "BatchNormalization"):
        fits = len(node.outputs) == 1 and not attribute(node, "training_mode") and not is_constant(operand(node))
    else:
        fits = is_op(node, "Conv") and channel_axis(node) is not None
    floats = all(value is None or value.dtype == ir.DataType.FLOAT for value in node.inputs)
    return fits and floats and has_constant_parameters(node) and not any(map(is_frozen, node.inputs))
