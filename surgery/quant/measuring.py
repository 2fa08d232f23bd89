"""Runs samples to measure tensors. Each tensor is reduced inside the graph, so they are not all in memory at once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from surgery.errors import SurgeryError
from surgery.graph.constants import FLOATS, Array, is_constant
from surgery.graph.cutting import tensors_by_name
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.nodes import is_op
from surgery.graph.shapes import dynamic_inputs, fits, infer_shapes, pin_shapes, static_shape
from surgery.graph.snapshot import Snapshot
from surgery.quant.histogram import Histogram
from surgery.runtime.ranges import extremes
from surgery.runtime.runner import open_runner
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Cut, Stubs

Feeds = Mapping[str, Array]
_MOST_SAMPLED = 2**15  # the most elements sampled from one tensor in one run


def activations(graph: ir.Graph) -> list[ir.Value]:
    """Returns the float tensors that are graph inputs or are computed at run time."""
    every = (*graph.inputs, *(value for node in graph for value in node.outputs))
    floats = (value for value in every if isinstance(value.type, ir.TensorType) and value.dtype in FLOATS)
    return [value for value in floats if value.name and not is_constant(value)]


def stride_for(size: int) -> int:
    """Returns a sampling stride that is coprime to the tensor's size, and so visits every channel and position."""
    stride = max(math.ceil(size / _MOST_SAMPLED), 1)
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return stride


def sampled(after: Inserter, value: ir.Value, shape: tuple[int, ...] | None) -> ir.Value:
    """Builds an evenly spaced sample of a tensor's elements. For a dynamic shape, it takes all elements."""
    flat, size = after.add("Reshape", after.cast(value), np.array([-1], np.int64)), math.prod(shape or ())
    if stride_for(size) == 1:
        return flat
    return after.add("Slice", flat, *(np.array([bound], np.int64) for bound in (0, size, 0, stride_for(size))))


def pinned(model: ir.Model, samples: Iterable[Feeds]) -> tuple[ir.Model, Iterator[Feeds]]:
    """Returns the model with the shapes of the first sample, and the samples that have those shapes."""
    if all(static_shape(value) is not None for value in (*model.graph.inputs, *model.graph.outputs)):
        return model, iter(samples)
    first, copy = next(samples := iter(samples)), model.clone()
    shapes = {value.name or "": first[value.name or ""].shape for value in dynamic_inputs(copy)}
    pin_shapes(copy, shapes)
    infer_shapes(copy)
    return copy, itertools.chain([first], (feeds for feeds in samples if fits_inputs(copy, feeds)))


def fits_inputs(model: ir.Model, feeds: Feeds) -> bool:
    return all(fits(value.shape, feeds[value.name or ""].shape) for value in model.graph.inputs)


class Emphasis(NamedTuple):
    """For each channel of a tensor: the interval outside which its values are as good as the ends, and its weight."""

    low: Array
    high: Array
    sensitivity: Array
    headroom: float  # its values are counted as this many times larger


@dataclass
class Statistics:
    """The measurements, by tensor name. A tensor that follows a plugin op has none."""

    samples: int = 0
    peaks: dict[str, float] = field(default_factory=dict)  # infinite if the tensor held NaN
    histograms: dict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    smallest: dict[str, float] = field(default_factory=dict)  # the smallest nonzero magnitude


def measure_tensors(
    model: ir.Model, samples: Iterable[Feeds], histograms_of: Mapping[str, Emphasis | None],
    smallest_of: Collection[str] = (),
) -> Statistics:  # fmt: skip
    """Measures the peak of every activation, and the histograms and smallest magnitudes of those named."""
    shapes = {value.name or "": static_shape(value) for value in activations(model.graph)}

    def probes(after: Inserter, name: str, value: ir.Value) -> Iterator[tuple[str, ir.Value]]:
        yield from zip("+" if is_op(value.producer(), "Relu") else "+-", extremes(after, value), strict=False)
        if name in histograms_of:
            yield "~", after.cast(value) if shapes[name] is None else sampled(after, value, shapes[name])
        if name in smallest_of:
            yield "=", value

    found = Statistics()
    for results in _probed(model, samples, shapes, probes):
        found.samples += 1
        for name, parts in results.items():
            ends = np.array([parts["+"], parts.get("-", parts["+"])], float)
            found.peaks[name] = max(found.peaks.get(name, 0), math.inf if np.isnan(ends).any() else np.abs(ends).max())
            if "~" in parts:
                shape = parts["~"].shape if shapes[name] is None else shapes[name] or ()
                some = parts["~"].ravel()[:: stride_for(math.prod(shape)) if shapes[name] is None else 1]
                _count(found.histograms[name], ends, some, shape, histograms_of[name])
            if "=" in parts:
                sizes = np.abs(parts["="])
                found.smallest[name] = float(sizes[sizes > 0].min(initial=found.smallest.get(name, math.inf)))
    return found


def _count(histogram: Histogram, ends: Array, some: Array, shape: Sequence[int], emphasis: Emphasis | None) -> None:
    size, weights = math.prod(shape), None
    if emphasis is not None and len(some) and np.isfinite(ends).all():
        channel = _channels_sampled(tuple(shape), len(emphasis.low))
        some = some * np.float32(emphasis.headroom)
        ends = (ends * emphasis.headroom).clip(emphasis.low.min(), emphasis.high.max())
        if np.isfinite(emphasis.low).any() or np.isfinite(emphasis.high).any():
            some = np.minimum(np.maximum(some, emphasis.low[channel]), emphasis.high[channel]).astype(np.float32)
            ends = np.append(ends, np.abs(some).max())
        weights = (emphasis.sensitivity * (len(emphasis.low) / size))[channel]
    histogram.add(float(np.abs(ends).max()), some, size, weights)


@functools.lru_cache(64)
def _channels_sampled(shape: tuple[int, ...], channels: int) -> Array:
    return np.arange(0, math.prod(shape), stride_for(math.prod(shape))) // math.prod(shape[2:]) % channels


def channel_peaks(model: ir.Model, samples: Iterable[Feeds], names: Collection[str]) -> dict[str, Array]:
    """Returns the largest magnitude in each channel of the named tensors."""

    def probes(after: Inserter, _: str, value: ir.Value) -> Iterator[tuple[str, ir.Value]]:
        yield "+", after.add("GlobalMaxPool", after.add("Abs", value))

    peaks: dict[str, Array] = {}
    for results in _probed(model, samples, names, probes):
        for name, parts in results.items():
            peaks[name] = np.maximum(peaks.get(name, 0), parts["+"].max(0).ravel())
    return peaks


def _probed(
    model: ir.Model, samples: Iterable[Feeds], names: Collection[str],
    probes: Callable[[Inserter, str, ir.Value], Iterator[tuple[str, ir.Value]]],
) -> Iterator[dict[str, dict[str, Array]]]:  # fmt: skip
    """Yields, for each sample, the probes' results by tensor name and then by the probe's one-character key."""

    def probe(copy: ir.Model, cut: Cut, fresh: Names) -> dict[str, ir.Value]:
        return {
            letter + name: result
            for name, value in tensors_by_name(copy.graph).items()
            if name in names and value not in cut.lost
            for letter, result in probes(Inserter(copy.graph, fresh, value), name, value)
        }

    with calibrating_errors(), open_runner(Snapshot.of(model), Stubs(), probe, busy=True) as runner:
        for found in runner.run_each(samples):
            results: dict[str, dict[str, Array]] = defaultdict(dict)
            for key, array in found.items():
                results[key[1:]][key[0]] = array
            yield results


@contextlib.contextmanager
def calibrating_errors() -> Iterator[None]:
    try:
        yield
    except RunError as problem:
        fix = "Give samples that it accepts."
        raise SurgeryError(f"The model cannot be run to calibrate it: {problem}. {fix}") from None
