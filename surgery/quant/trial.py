"""Evaluates schemes in simulation, on samples whose reference outputs are kept on disk."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.data.labels import Label
from surgery.graph.scratch import DiskList
from surgery.graph.snapshot import Snapshot
from surgery.quant.choices import FinalChoices
from surgery.quant.measuring import Feeds
from surgery.quant.saturation import unsaturated
from surgery.quant.scheme import Scheme
from surgery.quant.simulator import LAYER, Simulator
from surgery.quant.weights import Fitted
from surgery.runtime.runner import Runner, open_runner
from surgery.runtime.stubs import Stubs
from surgery.verify.accuracy import Accuracy, Case, Noise, compare
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.scoring import Scoreboard

_WATCHED = (
    2**18
)  # input elements; the layers' noise is measured on about this many, or on _MOST_SAMPLES if that is less
_MOST_SAMPLES = 16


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
    task: AnyTask | None
    labels: Sequence[Sequence[Label | None]]  # by the sample's index, for each item of its batch

    def accuracy(self, runner: Runner, progress: Callable[[int, int], None]) -> Accuracy:
        board = None if self.task is None else Scoreboard(self.task)

        def results() -> Iterator[tuple[Case, dict[str, Any]]]:
            for done, found in enumerate(runner.run_each(case.inputs for case in self.cases)):
                progress(done, len(self.cases))
                case = self.cases[done]
                if board is not None:
                    board.add(
                        case.index, case.inputs, case.expected, found, self.labels[case.index] if self.labels else ()
                    )
                yield case, found

        accuracy = compare(results(), self.class_axis, self.metric, self.choices.reordered)
        return accuracy if board is None else replace(accuracy, task=board.result())


def layer_noise(
    simulator: Simulator, scheme: Scheme, fitted: Mapping[str, Fitted], samples: Iterable[Feeds]
) -> dict[str, float]:
    """Returns the signal-to-noise ratio against FP16 at each layer's result, including the error of earlier layers."""
    noises: dict[str, Noise] = defaultdict(Noise)
    few, interval = list(_a_few(samples)), unsaturated(simulator.model.graph, {})
    with simulator.open(Scheme.of(()), {}, scheme) as plain:
        references = list(plain.run_each(few))
    with simulator.open(scheme, fitted, scheme) as rounded:
        for expected, actual in zip(references, rounded.run_each(few), strict=True):
            for layer in (layer for layer in scheme.layers if LAYER + layer.name in expected):
                low, high = interval(layer.nodes[-1].outputs[0])
                noises[layer.name].add(
                    *(x[LAYER + layer.name].clip(np.min(low), np.max(high)) for x in (expected, actual))
                )
    return {name: noise.decibels for name, noise in noises.items()}


def _a_few(samples: Iterable[Feeds]) -> Iterator[Feeds]:
    numbers = 0
    for taken, feeds in enumerate(itertools.islice(samples, _MOST_SAMPLES)):
        if taken >= 2 and numbers >= _WATCHED:
            return
        numbers += sum(array.size for array in feeds.values())
        yield feeds
