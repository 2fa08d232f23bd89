"""Equalizes the ranges of a tensor's channels, which all share one INT8 scale.

Each channel is multiplied by a gain. The producer's weights absorb the gain at no cost, because each output channel has
its own weight scale. The consumer's weights are divided by it, so the gain is a compromise between the two.

A tensor that is multiplied by a gate from 0 to 1 shares the gate's scale on the DLA, so its range is brought to 1.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.constants import Array, derive, is_constant, live_inputs, scalar_of, tensor_of
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.names import Names
from surgery.graph.nodes import attribute, input_at, is_op, is_used, operand
from surgery.graph.provenance import is_frozen
from surgery.graph.rewrite import Builder, rewrite, rule
from surgery.graph.shapes import rank_of
from surgery.passes.affine import Affine, absorb_after, absorb_before
from surgery.quant.layers import inner_tensors
from surgery.quant.measuring import Feeds, channel_peaks
from surgery.quant.weights import channel_axis, weights_of
from surgery.report import PassReport

# op(g * x) = g * op(x), for a positive gain g in each channel.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_STRIDE, _FEWEST = 16, 8  # the largest stride through the samples, and the fewest samples, to measure gains on
_SMALL = 2**12  # elements; samples up to this size are all used
_JOINING = ("Add", "Sub", "Max", "Min")
_FAINTEST = 1 / 32  # of the strongest channel. A channel that is weak on the samples may be strong on other inputs


@dataclass
class _Group:
    """Tensors that must all take the same gains."""

    tensors: list[ir.Value]
    producers: list[ir.Node] = field(default_factory=list)
    consumers: list[ir.Node] = field(default_factory=list)
    gated: list[ir.Value] = field(default_factory=list)


def equalize(model: ir.Model, samples: Callable[[], Iterable[Feeds]], report: PassReport) -> None:
    graph = model.graph
    if not (groups := list(_groups(graph))):
        return
    inner = inner_tensors(graph)
    rounded = [[value.name or "" for value in group.tensors if value not in inner] for group in groups]
    peaks = channel_peaks(model, _subsample(samples), {name for names in rounded for name in names})
    before: dict[str | None, Array] = {}  # by the name of a layer's result
    after: dict[str | None, Array] = {}
    changed: set[str | None] = set()
    for group, names in zip(groups, rounded, strict=True):
        if names and all(name in peaks and 0 < peaks[name].max() < np.inf for name in names):
            gains = _gains([peaks[name] for name in names], group.consumers)
            if group.gated:
                gains /= statistics.geometric_mean((gains * peaks[value.name or ""]).max() for value in group.gated)
            after |= {layer.outputs[0].name: gains for layer in group.producers}
            before |= {layer.outputs[0].name: 1 / gains for layer in group.consumers}
            changed.update(value.name for value in group.tensors)

    @rule("Conv", "BatchNormalization")
    def took_gains(b: Builder, layer: ir.Node) -> ir.Value | None:
        if (gain := before.pop(layer.outputs[0].name, None)) is not None:
            return _after_a_gain(b, layer, gain)
        gain = after.pop(layer.outputs[0].name, None)
        return None if gain is None else absorb_after(b, layer, Affine(gain, np.zeros(1), ""))

    if (wanted := len(before) + len(after)) != rewrite(model, [took_gains], PassReport("")):
        raise SurgeryError(f"Not all of {wanted} gains fit their weights. Give calibrate 'equalize: false'.")
    fresh = Names.of(graph).fresh
    for value in (value for node in graph for value in node.outputs if value.name in changed):
        value.name = fresh(f"{value.name}.equalized")  # a name must mean the same values in every pass
    report.changed("equalized a tensor's channels", len(changed))


def _after_a_gain(b: Builder, layer: ir.Node, gain: Array) -> ir.Value:
    """Builds layer(x * gain) as one layer."""
    if is_op(layer, "Conv"):
        return absorb_before(b, layer, operand(layer), Affine(gain, np.zeros(1), ""))

    def times(index: int, factor: Array) -> ir.Value:
        tensor = tensor_of(old := operand(layer, index))
        assert tensor is not None
        return b.constant(derive(tensor, lambda array: array * factor), f"{old.name}.equalized", of=[old])

    x, _, shift, _, variance = layer.inputs
    return b.BatchNormalization(x, times(1, gain), shift, times(3, 1 / gain), variance, **layer.attributes)


def _subsample(samples: Callable[[], Iterable[Feeds]]) -> Iterator[Feeds]:
    """Yields the samples, or only some if they are large. Gains need not be optimal, as scales are measured later."""
    size = sum(array.size for feeds in itertools.islice(samples(), 1) for array in feeds.values())
    stride, taken = min(math.ceil(size / _SMALL), _STRIDE) or 1, 0
    for feeds in itertools.islice(samples(), 0, None, stride):
        taken += 1
        yield feeds
    others = (feeds for index, feeds in enumerate(samples()) if index % stride)
    yield from itertools.islice(others, max(_FEWEST - taken, 0))


def _gains(peaks: list[Array], consumers: list[ir.Node]) -> Array:
    strength = np.max([each / each.max() for each in peaks], axis=0)
    columns = [_column_peaks(conv) for conv in consumers if is_op(conv, "Conv")]
    weight = np.max(columns, axis=0) if columns else 1
    gains: Array = np.sqrt(np.maximum(weight, _FAINTEST) / np.maximum(strength, _FAINTEST), dtype=float)
    gains /= (gains * strength).max()  # the range stays about what it was
    return gains


def _column_peaks(conv: ir.Node) -> Array:
    """Returns, for each input channel, its largest weight as a fraction of that weight's output channel range."""
    weights, groups = weights_of(conv), attribute(conv, "group", 1)
    sizes = np.abs(weights).reshape(*weights.shape[:2], -1).max(2)
    sizes /= np.maximum(sizes.max(1, keepdims=True), np.finfo(np.float32).tiny)
    peaks: Array = sizes.reshape(groups, -1, sizes.shape[1]).max(1).ravel()
    return peaks


def _groups(graph: ir.Graph) -> Iterator[_Group]:
    """Yields the groups of tensors that only Conv and BatchNormalization nodes produce and consume."""
    seen: set[ir.Value] = set()
    for start in (node.outputs[0] for node in graph if _takes_gains(node)):
        if start in seen:
            continue
        seen.add(start)
        group, closed = _Group([start]), True
        for value in group.tensors:
            closed &= not value.is_graph_output()
            for node, layers in (
                (value.producer(), group.producers),
                *((n, group.consumers) for n in value.consumers()),
            ):
                if node is not None and node.graph is graph and _takes_gains(node):
                    layers.append(node)
                elif node is not None and node.graph is graph and _passes_gains(node):
                    group.gated += (gated := _gated(node))
                    passing = dict.fromkeys((*(gated or live_inputs(node)), node.outputs[0]))
                    group.tensors += (new := [each for each in passing if each not in seen])
                    seen.update(new)
                else:
                    closed = False
        if closed and group.consumers:
            yield group


def _takes_gains(node: ir.Node) -> bool:
    """Returns whether the node's weights can absorb gains. FP16 weights cannot, as they would be rounded twice."""
    if is_op(node, "BatchNormalization"):
        fits = len(node.outputs) == 1 and not attribute(node, "training_mode") and (rank_of(operand(node)) or 0) > 2
    else:
        fits = is_op(node, "Conv") and channel_axis(node) is not None
    floats = all(value is None or value.dtype == ir.DataType.FLOAT for value in node.inputs)
    return fits and floats and has_constant_parameters(node) and not any(map(is_frozen, node.inputs))


def _gated(node: ir.Node) -> list[ir.Value]:
    """Returns a list of the operand that a Mul multiplies by a gate from 0 to 1, or an empty list."""
    others = [value for value in live_inputs(node) if not _is_gate(value.producer())] if is_op(node, "Mul") else []
    if len(others) != 1 or len(live_inputs(node)) != 2:
        return []
    return others if others[0].shape is not None and others[0].shape == node.outputs[0].shape else []


def _is_gate(node: ir.Node | None) -> bool:
    if node is not None and is_op(node, "Clip"):
        return [scalar_of(input_at(node, index)) for index in (1, 2)] == [0, 1]
    return is_op(node, "Sigmoid", "HardSigmoid")


def _passes_gains(node: ir.Node) -> bool:
    if is_op(node, "Mul"):
        return bool(_gated(node))
    if is_op(node, *_JOINING):
        shapes = [None if value is None or is_constant(value) else value.shape for value in node.inputs]
        return all(shape is not None and shape == node.outputs[0].shape for shape in shapes)
    return is_op(node, *_HOMOGENEOUS) and has_constant_parameters(node) and not any(map(is_used, node.outputs[1:]))
