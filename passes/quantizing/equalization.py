"""Evening out a tensor's channels, which all share one INT8 scale.

A channel's gain goes into the weights that make it, where it is free, as each output channel has a scale of
its own. The weights that read it are divided by it, so the gain is a compromise between the two.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.constants import Array, is_constant, live_inputs
from surgery.graph.indexing import has_constant_parameters
from surgery.graph.names import Names
from surgery.graph.nodes import attribute, is_op, is_used, operand
from surgery.graph.rewrite import Builder, rewrite, rule
from surgery.int8.layers import fused_chains
from surgery.int8.measuring import Feeds, channel_peaks
from surgery.int8.weights import channel_axis, weights_of
from surgery.passes.affine import Affine, absorb_after, absorb_before
from surgery.report import PassReport

# op(g * x) = g * op(x), for a positive gain g in each channel.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_STRIDE = 8
_JOINING = ("Add", "Sub", "Max", "Min")
_FAINTEST = 1 / 32  # of the strongest channel. One that the samples hardly stir may yet be strong on other inputs


@dataclass
class _Group:
    """Tensors that must all take the same gains."""

    tensors: list[ir.Value]
    makers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)


def equalize(model: ir.Model, samples: Callable[[], Iterable[Feeds]], report: PassReport) -> None:
    graph = model.graph
    if not (groups := list(_groups(graph))):
        return
    inner = {node.outputs[0] for chain in fused_chains(graph, lambda _: True) for node in chain[:-1]}
    rounded = [[value.name or "" for value in group.tensors if value not in inner] for group in groups]
    peaks = channel_peaks(model, _spread(samples), {name for names in rounded for name in names})
    before: dict[str | None, Array] = {}  # by the name of a Conv's result
    after: dict[str | None, Array] = {}
    changed: set[str | None] = set()
    for group, names in zip(groups, rounded, strict=True):
        if all(name in peaks and 0 < peaks[name].max() < np.inf for name in names):
            gains = _gains([peaks[name] for name in names], group.readers)
            after |= {conv.outputs[0].name: gains for conv in group.makers}
            before |= {conv.outputs[0].name: 1 / gains for conv in group.readers}
            changed.update(value.name for value in group.tensors)

    @rule("Conv")
    def took_gains(b: Builder, conv: ir.Node) -> ir.Value | None:
        if (gain := before.pop(conv.outputs[0].name, None)) is not None:
            return absorb_before(b, conv, operand(conv), Affine(gain, np.zeros(1), ""))
        gain = after.pop(conv.outputs[0].name, None)
        return None if gain is None else absorb_after(b, conv, Affine(gain, np.zeros(1), ""))

    if (wanted := len(before) + len(after)) != rewrite(model, [took_gains], PassReport("")):
        raise SurgeryError(f"Not all of {wanted} gains fit their weights. Give calibrate 'equalize: false'.")
    fresh = Names.of(graph).fresh
    for value in (value for node in graph for value in node.outputs if value.name in changed):
        value.name = fresh(f"{value.name}.equalized")  # a name stands for the same numbers in every pass
    report.changed("equalized a tensor's channels", len(changed))


def _spread(samples: Callable[[], Iterable[Feeds]]) -> Iterator[Feeds]:
    """Every eighth sample, and at least eight. Gains need not be the best, as the scales are measured after them."""
    taken = 0
    for taken, feeds in enumerate(itertools.islice(samples(), 0, None, _STRIDE), start=1):  # noqa: B007
        yield feeds
    others = (feeds for index, feeds in enumerate(samples()) if index % _STRIDE)
    yield from itertools.islice(others, max(_STRIDE - taken, 0))


def _gains(peaks: list[Array], readers: list[ir.Node]) -> Array:
    strength = np.max([each / each.max() for each in peaks], axis=0)
    weight = np.max([_column_peaks(conv) for conv in readers], axis=0)
    gains: Array = np.sqrt(np.maximum(weight, _FAINTEST) / np.maximum(strength, _FAINTEST), dtype=float)
    gains /= (gains * strength).max()  # the range stays about what it was
    return gains


def _column_peaks(conv: ir.Node) -> Array:
    """For each input channel, the most that a weight on it takes of its output channel's range."""
    weights, groups = weights_of(conv), attribute(conv, "group", 1)
    sizes = np.abs(weights).reshape(*weights.shape[:2], -1).max(2)
    sizes /= np.maximum(sizes.max(1, keepdims=True), np.finfo(np.float32).tiny)
    peaks: Array = sizes.reshape(groups, -1, sizes.shape[1]).max(1).ravel()
    return peaks


def _groups(graph: ir.Graph) -> Iterator[_Group]:
    """Those that only convolutions make and read."""
    seen: set[ir.Value] = set()
    for start in (node.outputs[0] for node in graph if _takes_gains(node)):
        if start in seen:
            continue
        seen.add(start)
        group, closed = _Group([start]), True
        for value in group.tensors:
            closed &= not value.is_graph_output()
            for node, side in ((value.producer(), group.makers), *((n, group.readers) for n in value.consumers())):
                if node is not None and node.graph is graph and _takes_gains(node):
                    side.append(node)
                elif node is not None and node.graph is graph and _passes_gains(node):
                    group.tensors += (
                        new := [v for v in dict.fromkeys((*live_inputs(node), node.outputs[0])) if v not in seen]
                    )
                    seen.update(new)
                else:
                    closed = False
        if closed and group.readers:
            yield group


def _takes_gains(node: ir.Node) -> bool:
    """FP16 weights would be rounded a second time."""
    is_conv = is_op(node, "Conv") and channel_axis(node) is not None and has_constant_parameters(node)
    return is_conv and node.outputs[0].dtype == ir.DataType.FLOAT


def _passes_gains(node: ir.Node) -> bool:
    if is_op(node, *_JOINING):
        shapes = [None if value is None or is_constant(value) else value.shape for value in node.inputs]
        return all(shape is not None and shape == node.outputs[0].shape for shape in shapes)
    return is_op(node, *_HOMOGENEOUS) and has_constant_parameters(node) and not any(map(is_used, node.outputs[1:]))
