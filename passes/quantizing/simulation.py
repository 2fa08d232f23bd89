"""Simulates an INT8 scheme against the original model, and settles the goal that it is held to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from surgery.data.samples import Samples, evenly
from surgery.data.sampling import Sampler
from surgery.errors import SurgeryError
from surgery.graph.constants import FLOATS
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.nodes import label
from surgery.graph.scales import LEVELS, SCALE
from surgery.graph.snapshot import Snapshot
from surgery.passes.base import Context
from surgery.passes.quantizing.mixing import Mixer
from surgery.passes.quantizing.options import Int8Options
from surgery.quant.choices import FinalChoices
from surgery.quant.layers import Layer
from surgery.quant.measuring import Feeds, measure_tensors
from surgery.quant.outcome import Quantization, Simulation
from surgery.quant.saturation import emphases
from surgery.quant.scheme import Scheme
from surgery.quant.search import Move, NoiseModel, ranked_moves
from surgery.quant.sensitivity import measure_profiles, weight_noise
from surgery.quant.simulator import Simulator, is_typed
from surgery.quant.trial import Evaluator, layer_noise, reference_cases
from surgery.report import Observer
from surgery.runtime.runner import Runner, open_runner, runnable
from surgery.runtime.stubs import Stubs
from surgery.verify.accuracy import USUAL_SNR, Accuracy, Goal
from surgery.verify.tasks.base import AnyTask

_DEFAULT_TOP1 = 0.9  # the default goal where no output is a float
_OWN_NOISE, _LEAST_SNR = 6.0, 6.0  # dB: the noise that requantizing may add to a Q/DQ model's own, and the lowest goal
_SIGMAS = 4  # standard deviations of normal noise that span an input's range
_PROFILED, _COUNTED = 24, 64  # the samples on which a ranking measures sensitivities, and histograms


@dataclass(frozen=True)
class Candidates:
    """The schemes that differ from the widest one by layers in FP16."""

    model: ir.Model
    widest: Scheme
    task: AnyTask | None
    quantization: Callable[[frozenset[Layer]], Quantization]  # with its fitted weights
    latency_ms: Callable[[frozenset[Layer]], float | None]

    def scheme(self, in_fp16: frozenset[Layer]) -> Scheme:
        return Scheme.of(layer for layer in self.widest.layers if layer not in in_fp16)

    def rank(self, samples: Samples, context: Context, observer: Observer) -> tuple[float, list[Move]]:
        """The `samples` include the held-out ones, which show what the ranges clip."""
        progress = functools.partial(observer.working, "Ranking the layers")
        profile = measure_profiles(self.model, evenly(samples, _PROFILED, progress), self.task)[0]
        as_seen = {name: each._replace(headroom=1) for name, each in emphases(self.model.graph, profile).items()}
        histograms = measure_tensors(self.model, evenly(samples, _COUNTED, progress), as_seen).histograms
        of_weights = {layer.name: weight_noise(layer.nodes[0], profile) for layer in self.widest.layers}
        return ranked_moves(self.widest.layers, NoiseModel(dict(histograms), of_weights), context.costs)


@dataclass(frozen=True)
class Judge:
    context: Context
    options: Int8Options
    observer: Observer
    original: Snapshot
    data: Sampler
    test_data: Sampler
    explores: bool  # more points are simulated than the goal needs, for a report

    def choose(self, candidates: Candidates, samples: Samples) -> tuple[frozenset[Layer], Simulation]:
        """Returns the layers that go to FP16, and the simulation of that choice."""
        model, options, task = candidates.model, self.options, candidates.task
        kind, evaluation = self._evaluation_samples(model, samples)
        if options.bounds and kind in ("noise", "calibration data"):
            raise SurgeryError(
                "An accuracy goal is judged on real samples that were not used to calibrate, and there are none. "
                "Give more samples, a holdout above 0, or verify.test_data."
            )
        stubs, choices = (
            Stubs.of(runnable(self.original), noise=False),
            FinalChoices.of(model.graph, candidates.widest.nodes),
        )
        typed = is_typed(model, strongly_typed=self.context.target.strongly_typed)
        fp32 = None if typed else {label(node) for node in model.graph if KEEP_FP32.get(node)}
        simulator = Simulator(model, fp32, stubs, choices.with_outputs)
        sampler = self.test_data if self.test_data.is_real else self.data
        labels = sampler.labels(model, None if task is None else task.labelled_classes, self.observer)
        self.observer.working("Running the original")
        with reference_cases(self.original, model, choices, stubs, evaluation) as cases:
            evaluator = Evaluator(cases, options.class_axis, options.loaded_metric, choices, task, labels)

            def simulate(in_fp16: frozenset[Layer]) -> Accuracy:
                opened: AbstractContextManager[Runner]
                if (int8 := candidates.quantization(in_fp16)).explicit:
                    int8.apply(copy := model.clone(), self.context.target)
                    opened = open_runner(Snapshot.of(copy), stubs, choices.with_outputs, busy=True)
                else:
                    opened = simulator.open(candidates.scheme(in_fp16), int8.fitted)
                title = f"Simulating with {len(in_fp16)} layers in FP16" if in_fp16 else "Simulating INT8"
                with opened as runner:
                    return evaluator.accuracy(runner, functools.partial(self.observer.working, title))

            rank = functools.cache(lambda: candidates.rank(samples, self.context, self.observer))
            mixer = Mixer(candidates.widest.layers, rank, simulate, candidates.latency_ms)
            goal, point = self._goal_and_point(mixer, kind)
            moved, accuracy = mixer.in_fp16(point), mixer.accuracy(point)
            fitted, inputs = candidates.quantization(moved).fitted, (case.inputs for case in cases)
            layers = layer_noise(simulator, candidates.scheme(moved), fitted, inputs)
            at_fault = mixer.most_at_fault() if not goal.is_met(mixer.accuracy(0)) else []
            tradeoffs = mixer.tradeoffs(explore=self.explores)
        if (scored := accuracy.task) is not None:
            named = [replace(each, file=sampler.file_name(model, each.sample, each.item)) for each in scored.worst]
            accuracy = replace(accuracy, task=replace(scored, worst=named))
        return moved, Simulation(kind, len(cases), goal, accuracy, layers, point, tradeoffs, at_fault)

    def _goal_and_point(self, mixer: Mixer, kind: str) -> tuple[Goal, int]:
        if (requested := self.options.fp16_layers) is not None:
            return Goal(), mixer.requested(requested)
        fix = "Give real samples with --data"
        if self.context.real_data:
            fix = "Check the samples and their preprocessing, set another goal with --max-loss, --min-snr or a metric"
        bounds: dict[str, Any] = self.options.bounds
        goal = Goal(**bounds) if bounds else self._default_goal(mixer, kind)
        goal.check_measurable(mixer.accuracy(0))
        return goal, mixer.choose(goal, is_default=not bounds, fix=fix)

    def _default_goal(self, mixer: Mixer, kind: str) -> Goal:
        found = mixer.accuracy(0)
        if kind == "noise":
            self.observer.notice("INT8 was simulated on noise, which only catches a ruined model. Give --data.")
        if found.task is not None and not found.measures:
            self.observer.notice(
                f"FP32 finds nothing in the samples that judge INT8, so its {found.task.task.name} cannot be "
                "measured, and the goal is in decibels. Give samples of what it will see, and check the preprocessing."
            )
        if found.task is not None and found.measures:
            others = tuple(name for name in found.snr_of_outputs if name not in found.task.task.outputs)
            goal = Goal(max_loss=found.task.task.usual_losses[0], min_snr=USUAL_SNR if others else None, snr_of=others)
        elif found.snr:  # scales that were chosen for real inputs need not suit noise
            goal = Goal(min_snr=_LEAST_SNR if kind == "noise" and not self.context.stripped_qdq else USUAL_SNR)
        else:
            return Goal(min_top1=_DEFAULT_TOP1) if found.top1 else Goal()
        if not self.context.stripped_qdq or goal.is_met(found):
            return goal
        # The original has rounding noise of its own, which even FP16 does not reproduce.
        ceiling = mixer.accuracy(len(mixer.layers))
        snr = min(max(min(ceiling.snr.values(), default=USUAL_SNR) - _OWN_NOISE, _LEAST_SNR), USUAL_SNR)
        loss = goal.max_loss and round(goal.max_loss + ceiling.measures[0].loss(), 1)
        return replace(goal, min_snr=goal.min_snr and round(snr, 1), max_loss=loss)

    def _evaluation_samples(self, model: ir.Model, samples: Samples) -> tuple[str, Iterator[tuple[int, Feeds]]]:
        def held_out() -> Iterator[tuple[int, Feeds]]:
            return ((index, feeds) for index, feeds in enumerate(samples()) if self.options.holds_out(index))

        if self.test_data.is_real:
            return "test data", enumerate(self.test_data.of(model)())
        if not self.context.holds_out:
            return "data" if self.context.real_data else "noise", enumerate(samples())
        if self.options.holdout and next(held_out(), None):
            return "held-out data", held_out()
        return "calibration data", enumerate(samples())


def scaled_to_input_ranges(model: ir.Model, noise: Samples) -> Samples:
    """Scales noise to the input ranges of a Q/DQ model. Noise of another size would be rounded away or clipped."""
    gains: Mapping[str | None, float] = {
        value.name: scale.factor * LEVELS / _SIGMAS
        for value in model.graph.inputs
        if value.dtype in FLOATS and (scale := SCALE.get(value)) is not None and scale.factor
    }
    return lambda: ({key: x * gains[key] if key in gains else x for key, x in feeds.items()} for feeds in noise())
