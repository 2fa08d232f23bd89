"""Evaluates schemes in simulation, on samples whose reference outputs are kept on disk."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from surgery.graph.scratch import DiskList
from surgery.graph.snapshot import Snapshot
from surgery.quant.choices import FinalChoices
from surgery.quant.layers import Layer
from surgery.quant.measuring import Feeds
from surgery.quant.scheme import Scheme
from surgery.quant.simulator import LAYER, Run, Simulator, only_outputs
from surgery.runtime.runner import open_runner
from surgery.runtime.stubs import Stubs
from surgery.verify.accuracy import Accuracy, Case, Noise, compare

_RANKED_ON = 2**18  # input elements; layers are ranked on about this many, or on _MOST_SAMPLES if that is less
_MOST_SAMPLES = 16
_ALL_FP16 = Scheme.of(())


@contextlib.contextmanager
def reference_cases(
    original: Snapshot, result: ir.Model, choices: FinalChoices, stubs: Stubs, samples: Iterable[tuple[int, Feeds]]
) -> Iterator[DiskList[Case]]:
    """Yields the reference outputs. A selection op's inputs come from the float `result`: `original` may lack them."""
    with contextlib.closing(DiskList[Case]()) as cases:
        with contextlib.ExitStack() as stack:
            runner, inner = stack.enter_context(open_runner(original, stubs, busy=True)), None
            if choices.entering:
                inner = stack.enter_context(open_runner(Snapshot.of(result), stubs, choices.before))
            numbered, ahead = itertools.tee(samples)
            for (index, feeds), answer in zip(numbered, runner.run_each(feeds for _, feeds in ahead), strict=True):
                cases.append(Case(index, dict(feeds), answer | (inner.run(feeds) if inner else {})))
        yield cases


@dataclass(frozen=True)
class Evaluator:
    cases: DiskList[Case]
    class_axis: int | None
    metric: Any
    choices: FinalChoices

    def accuracy(self, run: Run, progress: Callable[[int, int], None]) -> Accuracy:
        def results() -> Iterator[tuple[Case, dict[str, Any]]]:
            for done, found in enumerate(run(case.inputs for case in self.cases)):
                progress(done, len(self.cases))
                yield self.cases[done], only_outputs(found)

        return compare(results(), self.class_axis, self.metric, self.choices.reordered)


def layer_noise(simulator: Simulator, scheme: Scheme, samples: Iterable[Feeds]) -> dict[str, float]:
    """Returns the signal-to-noise ratio against FP16 at each layer's result, including the error of earlier layers."""
    plain, rounded = simulator.under(_ALL_FP16), simulator.under(scheme)
    noises: dict[str, Noise] = defaultdict(Noise)
    few = list(_a_few(samples))
    for expected, actual in zip(list(plain(few)), rounded(few), strict=True):
        for key in (key for key in expected if key.startswith(LAYER)):
            noises[key.removeprefix(LAYER)].add(expected[key], actual[key])
    return {name: noise.decibels for name, noise in noises.items()}


def layer_sensitivity(
    simulator: Simulator,
    layers: Sequence[Layer],
    choices: FinalChoices,
    samples: Iterable[Feeds],
    progress: Callable[[int, int], None],
) -> dict[Layer, float]:
    """Returns, for each layer, the outputs' noise power over their signal power when only that layer is in INT8."""
    few, sensitivity = list(_a_few(samples)), {}
    cases = [Case(0, *pair) for pair in zip(few, simulator.under(_ALL_FP16)(few), strict=True)]
    # Integer outputs say too little on a few samples, so without float outputs the last layer's result is used.
    keys = [key for key, value in only_outputs(cases[0].expected).items() if getattr(value, "dtype", "") == "float32"]
    keys = [key for key in keys if key not in choices.reordered]
    keys = keys or [key for key in cases[0].expected if key.startswith(LAYER)][-1:]
    cases = [Case(0, case.inputs, {key: case.expected[key] for key in keys}) for case in cases]
    for done, layer in enumerate(layers):
        progress(done, len(layers))
        alone = simulator.under(Scheme.of([layer]))
        found = compare(zip(cases, alone(few), strict=True))
        sensitivity[layer] = sum(10 ** (-decibels / 10) for decibels in found.snr.values())
    return sensitivity


def _a_few(samples: Iterable[Feeds]) -> Iterator[Feeds]:
    numbers = 0
    for taken, feeds in enumerate(itertools.islice(samples, _MOST_SAMPLES)):
        if taken >= 2 and numbers >= _RANKED_ON:
            return
        numbers += sum(array.size for array in feeds.values())
        yield feeds
