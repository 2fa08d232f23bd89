"""Measures each channel of each tensor: its values, and how much an error in it changes the model's results.

A channel's sensitivity is the sum of the squared gradients of its elements. Independent errors with the variance v
then add the noise v * sensitivity. A noise of 1 is about what the default accuracy goal allows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.names import Names
from surgery.graph.nodes import attribute, is_op, operand
from surgery.graph.scales import LEVELS
from surgery.graph.shapes import sizes_of
from surgery.graph.snapshot import Snapshot
from surgery.quant.gradients import Backward, backpropagate, has_gradient
from surgery.quant.measuring import Feeds, calibrating_errors, pinned
from surgery.quant.weights import channel_axis, weights_of
from surgery.runtime.runner import open_runner
from surgery.runtime.stubs import Cut, Stubs
from surgery.verify.accuracy import USUAL_SNR, relative_weights
from surgery.verify.tasks.base import AnyTask

ROUNDING = 1 / (12 * LEVELS**2)  # the variance of the rounding error, for a range of 1
_RELATIVE = 10 ** (-USUAL_SNR / 20)  # the error that the default goal allows where there is no task
_MOST_HEADROOM = 4
# The share of an error's variance that is the same all over a channel, as where an image is flat.
_SHARED = 0.2
_FAINTEST = 1e-3  # of the mean noise of a tensor's channels. A few samples may miss what a channel is needed for


@dataclass(frozen=True)
class Channels:
    """One number for each index of a tensor's axis 1."""

    low: Array
    high: Array
    mean: Array
    power: Array  # the mean square
    sensitivity: Array
    headroom: float = 1  # the factor by which other samples may well exceed the values seen

    @property
    def variance(self) -> Array:
        variance: Array = np.maximum(self.power - self.mean**2, 1e-4 * self.power)
        return variance

    @property
    def floored_sensitivity(self) -> Array:
        power = np.maximum(self.power, max(np.median(self.power), self.power.mean() * _FAINTEST, 1e-60))
        least = _FAINTEST * max((self.sensitivity * self.power).mean(), 1e-30) / power
        floored: Array = np.maximum(self.sensitivity, least)
        return floored


Profile = dict[str, Channels]  # by tensor name


def measure_profiles(
    model: ir.Model, samples: Iterable[Feeds], task: AnyTask | None
) -> tuple[Profile, Profile, Profile]:
    """Returns the profile on all the samples, and on each half of them. It lacks tensors that are not finite."""
    model, alike = pinned(model, samples)
    sums, counts = (dict[str, Array](), dict[str, Array]()), [0, 0]
    for index, found in enumerate(_measured(model, alike, task)):
        half = sums[index % 2]
        counts[index % 2] += 1
        half.update({name: _joined(half[name], rows) if name in half else rows.astype(float) for name, rows in found})
    whole = {name: _joined(rows, sums[1][name]) for name, rows in sums[0].items()} if counts[1] else sums[0]
    every, first, second = (
        {name: Channels(*rows[:2], *rows[2:] / count) for name, rows in each.items() if np.isfinite(whole[name]).all()}
        for each, count in zip((whole, *sums), (sum(counts), *counts), strict=True)
    )
    if second:
        every = {name: replace(each, headroom=_headroom(first[name], second[name])) for name, each in every.items()}
    return every, first, second


def _headroom(first: Channels, second: Channels) -> float:
    """Peaks that differ between two halves of the samples will differ as much on further ones."""
    peaks = np.array([np.maximum(each.high, -each.low) for each in (first, second)])
    ratios = peaks.max(0) / np.maximum(peaks.min(0), peaks.max(0) / _MOST_HEADROOM + 1e-60)
    weights = (first.sensitivity + second.sensitivity) * (first.power + second.power)
    return float(np.exp(weights @ np.log(ratios.clip(1)) / weights.sum())) if weights.any() else 1


def _joined(first: Array, second: Array) -> Array:
    return np.vstack([np.minimum(first[0], second[0]), np.maximum(first[1], second[1]), first[2:] + second[2:]])


def _measured(model: ir.Model, samples: Iterable[Feeds], task: AnyTask | None) -> Iterator[Iterable[tuple[str, Array]]]:
    seeds, probes = dict[str, str](), dict[str, tuple[int, ...]]()

    def probe(copy: ir.Model, cut: Cut, names: Names) -> dict[str, ir.Value]:
        if not (nodes := list(copy.graph)):
            return {}
        b = Backward(copy, names)
        fed = {
            value: b.new_input(value) for value in copy.graph.outputs if has_gradient(value) and value not in cut.lost
        }
        pairs = backpropagate(b, nodes, fed, cut.lost, _RELATIVE)
        wanted = {value.name or "": _statistics(b, value, gradient) for value, gradient in pairs}
        seeds.update({output.name or "": seed.name or "" for output, seed in fed.items()})
        probes.clear()
        probes.update({value.name or "": sizes_of(value) for value in b.probes})
        return wanted

    random = np.random.default_rng(0)

    def signs(shape: tuple[int, ...]) -> Array:
        return np.asarray(random.integers(0, 2, shape, np.int8) * 2 - 1, np.float32)

    with (
        calibrating_errors(),
        open_runner(Snapshot.of(model), Stubs(), busy=True) as forward,
        open_runner(Snapshot.of(model), Stubs(), probe, busy=True) as backward,
    ):

        def seeded(feeds: Feeds) -> Feeds:
            weights = output_weights(forward.run(feeds), task, list(seeds))
            weighted = {seed: weights[name] * signs(weights[name].shape) for name, seed in seeds.items()}
            return {**feeds, **weighted, **{name: signs(shape) for name, shape in probes.items()}}

        yield from (found.items() for found in backward.run_each(map(seeded, samples)))


def output_weights(outputs: Mapping[str, Array], task: AnyTask | None, names: Sequence[str]) -> dict[str, Array]:
    """Returns the weight of an error in each element of these float outputs."""
    with np.errstate(all="ignore"):
        of_the_task = {} if task is None else task.importance(outputs)
        weights = {n: of_the_task[n] if n in of_the_task else relative_weights(outputs[n]) / _RELATIVE for n in names}
    return {name: np.nan_to_num(array, posinf=0, neginf=0) for name, array in weights.items()}


def _statistics(b: Backward, value: ir.Value, gradient: ir.Value) -> ir.Value:
    sizes = sizes_of(value)
    x, g = (b.reshape(each, [sizes[0], sizes[1], -1] if len(sizes) > 1 else [1, 1, -1]) for each in (value, gradient))
    axes = [2] if len(sizes) < 2 or sizes[0] == 1 else [0, 2]
    share = np.float32((sizes[1] if len(sizes) > 1 else 1) / math.prod(sizes))
    rows = [b.reduce(op_type, x, axes) for op_type in ("ReduceMin", "ReduceMax", "ReduceMean")]
    rows.append(b.add("Mul", b.reduce("ReduceSumSquare", x, axes), share))
    independent, shared = (
        b.reduce("ReduceSumSquare", g, axes),
        b.reduce("ReduceSumSquare", b.reduce("ReduceSum", g, [2]), [0]),
    )
    rows.append(
        b.add("Add", b.add("Mul", independent, np.float32(1 - _SHARED)), b.add("Mul", shared, np.float32(_SHARED)))
    )
    return b.reshape(b.add("Concat", *rows, axis=0), [len(rows), -1])


def weight_noise(node: ir.Node, profile: Profile) -> float:
    """Returns the noise that rounding a layer's weights to the nearest level adds, once its bias is corrected."""
    axis, x, y = channel_axis(node), profile.get(operand(node).name or ""), profile.get(node.outputs[0].name or "")
    if axis is None or x is None or y is None:
        return 0
    weights = np.moveaxis(weights_of(node), axis, 0)
    squares, fan_in = np.abs(weights).reshape(len(weights), -1).max(1).astype(float) ** 2, weights[0].size
    if not is_op(node, "Conv"):
        return float(ROUNDING * y.sensitivity.sum() * squares.mean() * fan_in * x.variance.mean())
    groups = attribute(node, "group", 1)
    by_group = (y.sensitivity * squares).reshape(groups, -1).sum(1)
    return float(ROUNDING * fan_in * by_group @ x.variance.reshape(groups, -1).mean(1))
