"""Measures the range of each site's input on the user's samples, holding some out for verification."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import Array
from surgery.graph.cutting import tensors_by_name
from surgery.graph.inserting import Inserter
from surgery.graph.names import Names
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.snapshot import Snapshot
from surgery.passes.approximating.sites import Site, Span
from surgery.passes.base import Context
from surgery.runtime.ranges import extremes
from surgery.runtime.runner import open_runner
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Cut, Stubs

_HELD_OUT_OF = 4  # one sample in this many, from the second on, as calibration holds them out by default


def _samples(context: Context) -> Iterator[Mapping[str, Array]]:
    """Returns the user's samples, less those held out. Noise would not show the range that real inputs reach."""
    draw = known(context.samples if context.real_data else None, "its range is not known. Give samples with --data")
    has_two = len(list(itertools.islice(draw(), 2))) == 2
    need(has_two, "one sample cannot both set its range and verify it. Give at least two")
    return (feeds for index, feeds in enumerate(draw()) if index % _HELD_OUT_OF != 1)


def measure_sites(
    model: ir.Model, sites: Sequence[Site], context: Context
) -> tuple[dict[Site, Span], dict[Site, float]]:
    """Returns each site's range and its tensor's largest magnitude. Fails to match without real data.

    A range leaves out deviations of 0, which are always exact.
    """

    def probe(copy: ir.Model, cut: Cut, names: Names) -> Mapping[str, ir.Value]:
        tensors, wanted = tensors_by_name(copy.graph), dict[str, ir.Value]()
        for index, site in enumerate(sites):
            if (source := tensors.get(site.source)) is not None and source not in cut.lost:
                after = Inserter(copy.graph, names, source)
                if site.deviation is not None:
                    source, wanted[f"{index} deviations"] = _deviations(after, source, site, copy)
                wanted |= {f"{index} {end}": value for end, value in enumerate(extremes(after, source))}
        return wanted

    ends, deviations = dict[Site, Span](), dict[Site, Span]()
    samples = _samples(context)
    try:
        with open_runner(Snapshot.of(model), Stubs(), probe) as runner:
            for done, feeds in enumerate(samples):
                context.progress(done, None)
                for key, found in runner.run(feeds).items():
                    site = sites[int(key.split()[0])]
                    if key.endswith("deviations"):
                        deviations[site] = _including(deviations.get(site), found[found != 0])
                    else:
                        ends[site] = _including(ends.get(site), found)
    except RunError as problem:
        raise MatchFailure(f"ONNX Runtime cannot measure its range: {problem}") from None
    spans = {site: span for site, span in (ends | deviations).items() if span[0] <= span[1]}
    return spans, {site: max(-low, high) for site, (low, high) in ends.items()}


def _including(span: Span | None, numbers: Array) -> Span:
    if np.isnan(numbers).any():
        return -math.inf, math.inf
    low, high = span or (math.inf, -math.inf)
    return float(numbers.min(initial=low)), float(numbers.max(initial=high))


def _deviations(after: Inserter, x: ir.Value, site: Site, model: ir.Model) -> tuple[ir.Value, ir.Value]:
    """Returns the deviation's tensor, and its root mean squares."""
    assert site.deviation is not None
    axes = site.deviation.axes

    def mean(y: ir.Value) -> ir.Value:
        if model.opset_imports[""] >= 18:
            return after.add("ReduceMean", y, np.array(axes, np.int64))
        return after.add("ReduceMean", y, axes=list(axes))

    d = after.add("Reshape", after.cast(x), np.array(site.deviation.shape, np.int64))
    d = after.add("Sub", d, mean(d)) if site.deviation.centred else d
    return d, after.add("Sqrt", mean(after.add("Mul", d, d)))
