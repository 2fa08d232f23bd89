"""Chooses the INT8 layers after the last pass, and checks the choice against the accuracy goal by simulation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.data.samples import Samples
from surgery.dla.cost import CostModel
from surgery.dla.int8 import ALWAYS_FP16
from surgery.dla.macs import share_of_macs, total_macs
from surgery.dla.placement import Place
from surgery.errors import SurgeryError, VerificationError, listing
from surgery.graph.constants import FLOATS, HALVES, live_io
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.nodes import is_op, label
from surgery.graph.scales import LEVELS, SCALE
from surgery.graph.shapes import dynamic_inputs
from surgery.graph.snapshot import Snapshot
from surgery.passes.base import Context
from surgery.passes.quantizing.calibration import is_measured, measure_scales
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.simplifying.naming import name_nodes
from surgery.quant.choices import FinalChoices
from surgery.quant.eligibility import eligible_layers, fits_a_cache
from surgery.quant.layers import Layer
from surgery.quant.measuring import Feeds, activations
from surgery.quant.outcome import Quantization, Simulation
from surgery.quant.scheme import Scheme
from surgery.quant.search import cheapest_set
from surgery.quant.simulator import Simulator
from surgery.quant.spreading import spread_scales
from surgery.quant.ties import MOST_WIDENING, harmful_ties
from surgery.quant.trial import Evaluator, layer_noise, layer_sensitivity, reference_cases
from surgery.reasons import Code, Reason
from surgery.report import Observer, PassReport
from surgery.runtime.runner import open_runner, runnable
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs
from surgery.verify.accuracy import USUAL_SNR, Accuracy, Goal

_DEFAULT_TOP1 = 0.9  # the default goal where no output is a float
_OWN_NOISE, _LEAST_SNR = 6.0, 6.0  # dB: the noise that requantizing may add to a Q/DQ model's own, and the lowest goal
_FOR_THE_GOAL = Reason(Code.ACCURACY_GOAL, "the accuracy goal needs it")
_TIES_FAR_SCALES = Reason(Code.NO_INT8_FORM, f"in INT8 it would tie scales that differ more than {MOST_WIDENING} times")
_LEAST_SLOWDOWN = 1e-9  # seconds. No layer is free, so that none leaves INT8 without need
_LEFT_TO_THE_GPU = (
    "No layer is in INT8, because the goal puts them on the GPU, where a conversion for the DLA keeps FP16. "
    "For INT8 on the GPU use --target gpu, and for INT8 on the DLA use --goal no-gpu."
)
_SIGMAS = 4  # standard deviations of normal noise that span an input's range


@dataclass(frozen=True)
class Int8Selector:
    model: ir.Model
    context: Context
    places: Mapping[ir.Node, Place]
    options: Int8Options
    observer: Observer

    def choose(self, original: Snapshot, samples: Samples | None, test: Samples | None) -> Quantization:
        """Returns the INT8 layers and their scales. The choice is simulated unless `samples` is None."""
        places = {node: place for node, place in self.places.items() if not KEEP_FP32.get(node)}
        layers, reasons = eligible_layers(self.model.graph, self.context.target, places)
        if self.context.stripped_qdq and (samples is None or not (self.context.real_data or test)):
            harmful = {layer.name for layer in harmful_ties(layers)}
            reasons |= {layer.name: _TIES_FAR_SCALES for layer in layers if layer.name in harmful}
            layers = [layer for layer in layers if layer.name not in harmful]
        if not layers:
            self._report_no_layers(reasons)
        scheme, simulation = Scheme.of(layers), None
        if samples is not None:
            try:
                scheme, simulation = self._simulate(original, scheme, samples, test)
            except RunError as problem:
                raise SurgeryError(
                    f"INT8 cannot be simulated: {problem}. Give samples that the model accepts, or use --no-verify."
                ) from None
        moved = [layer.name for layer in layers if layer.nodes[0] not in scheme.nodes]
        reasons = dict.fromkeys(moved, _FOR_THE_GOAL) | reasons
        return replace(self._by_name(scheme), left_out=reasons, simulation=simulation)

    def _report_no_layers(self, reasons: Mapping[str, Reason]) -> None:
        off = {place.name: place.reason for place in self.places.values() if place.device == "gpu"}
        causes = listing((f"{name} ({why})" for name, why in (reasons or off).items()), 3)
        sentence = f"No layer can run in INT8{f': {causes}' if causes and self.context.target.dla else ''}."
        in_fp32 = any(place.device == "gpu" and place.is_due_to(Code.NEEDS_FP32) for place in self.places.values())
        if in_fp32 and self.context.target.strongly_typed and not reasons:
            fix = "This DLA takes no FP32, so add 'convert-dtype: {to: fp16}' to the passes."
            raise SurgeryError(f"{sentence} {fix}")
        if any(place.is_due_to(Code.NOT_PROFITABLE) for place in self.places.values()) and not reasons:
            self.observer.notice(_LEFT_TO_THE_GPU)
        elif self.context.stripped_qdq:
            self.observer.notice(sentence)
        elif self.context.target.dla is not None and (dynamic := dynamic_inputs(self.model)):
            raise SurgeryError(f"{sentence} Pin {listing(repr(v.name) for v in dynamic)} with --shape or 'shapes'.")
        else:
            raise SurgeryError(f"{sentence} Change those layers or their passes, or use --precision fp16.")

    def _by_name(self, scheme: Scheme) -> Quantization:
        graph, explicit = self.model.graph, not self.context.target.cache_version
        # TensorRT may round any tensor that has a scale. So outside the INT8 layers, only the tensors that a Q/DQ
        # model rounded itself get one.
        given = {value: scale.factor for value in activations(graph) if (scale := SCALE.get(value)) and scale.given}
        by_value = {**({} if explicit else given), **scheme.scales}
        scales = {v.name or "": s for v in activations(graph) if (s := by_value.get(v)) and fits_a_cache(v.name)}
        fp16_nodes = [
            place.name
            for node, place in self.places.items()
            if not (explicit or node in scheme.nodes or KEEP_FP32.get(node))
            and (place.device == "dla" or (place.device == "gpu" and any(v.name in scales for v in live_io(node))))
            and node.outputs[0].dtype in FLOATS
            and not is_op(node, *ALWAYS_FP16)
        ]
        share = share_of_macs(graph, scheme.nodes)[0] if total_macs(scheme.nodes) else 0.0
        in_int8 = tuple(label(node) for node in graph if node in scheme.nodes)
        return Quantization(explicit, scales, in_int8, tuple(fp16_nodes), mac_share=share)

    def _simulate(
        self, original: Snapshot, widest: Scheme, samples: Samples, test: Samples | None
    ) -> tuple[Scheme, Simulation]:
        goal = Goal(**self.options.bounds) if self.options.bounds else None
        stubs = Stubs.of(runnable(original), noise=False)
        samples = samples if self.context.real_data else self._scaled_to_input_ranges(samples)
        kind, evaluation = self._evaluation_samples(samples, test)
        if goal is not None and kind in ("noise", "calibration data"):
            raise SurgeryError(
                "An accuracy goal is judged on real samples that were not used to calibrate, and there are none. "
                "Give more samples, a holdout above 0, or verify.test_data."
            )
        typed = self.context.target.strongly_typed or any(v.dtype in HALVES for v in activations(self.model.graph))
        fp32 = None if typed else {label(node) for node in self.model.graph if KEEP_FP32.get(node)}
        choices = FinalChoices.of(self.model.graph, widest.nodes)
        self.observer.working("Simulating INT8")
        with (
            reference_cases(original, self.model, choices, stubs, evaluation()) as cases,
            Simulator(self.model, widest, fp32, choices.with_outputs).open(stubs) as simulator,
        ):
            evaluator = Evaluator(cases, self.options.class_axis, self.options.loaded_metric, choices)

            @functools.cache
            def accuracy(in_fp16: frozenset[Layer]) -> Accuracy:
                task = f"Simulating with {len(in_fp16)} layers in FP16" if in_fp16 else "Simulating INT8"
                scheme, progress = _without(widest, in_fp16), functools.partial(self.observer.working, task)
                if not (named := self._by_name(scheme)).explicit:
                    return evaluator.accuracy(simulator.under(scheme), progress)
                named.apply(copy := self.model.clone(), self.context.target)
                with open_runner(Snapshot.of(copy), stubs, choices.with_outputs, busy=True) as runner:
                    return evaluator.accuracy(runner.run_each, progress)

            moved = frozenset[Layer]()
            if goal is not None:
                goal.check_measurable(accuracy(moved))
            goal = goal or self._default_goal(accuracy, widest, kind)
            if not goal.is_met(accuracy(moved)):
                moved = self._search(simulator, widest.layers, choices, goal, accuracy, samples)
            scheme = _without(widest, moved)
            layers = layer_noise(simulator, scheme, (case.inputs for case in cases))
            return scheme, Simulation(kind, len(cases), goal, accuracy(moved), layers)

    def _scaled_to_input_ranges(self, noise: Samples) -> Samples:
        """Scales noise to the input ranges of a Q/DQ model. Noise of another size would be rounded away or clipped."""
        gains = {
            value.name: scale.factor * LEVELS / _SIGMAS
            for value in self.model.graph.inputs
            if value.dtype in FLOATS and (scale := SCALE.get(value)) is not None and scale.factor
        }
        return lambda: ({key: x * gains[key] if key in gains else x for key, x in feeds.items()} for feeds in noise())

    def _evaluation_samples(
        self, samples: Samples, test: Samples | None
    ) -> tuple[str, Callable[[], Iterator[tuple[int, Feeds]]]]:
        def held_out() -> Iterator[tuple[int, Feeds]]:
            return ((index, feeds) for index, feeds in enumerate(samples()) if self.options.holds_out(index))

        if test is not None:
            return "test data", lambda: enumerate(test())
        if not self.context.holds_out:
            return "data" if self.context.real_data else "noise", lambda: enumerate(samples())
        if self.options.holdout and next(held_out(), None):
            return "held-out data", held_out
        return "calibration data", lambda: enumerate(samples())

    def _default_goal(self, accuracy: Callable[[frozenset[Layer]], Accuracy], widest: Scheme, kind: str) -> Goal:
        found = accuracy(frozenset())
        if kind == "noise":
            self.observer.notice("INT8 was simulated on noise, which only catches a ruined model. Give --data.")
        if not found.snr:
            return Goal(min_top1=_DEFAULT_TOP1) if found.top1 else Goal()
        if not self.context.stripped_qdq or min(found.snr.values()) >= USUAL_SNR:
            return Goal(min_snr=USUAL_SNR)
        # The original has rounding noise of its own, which even FP16 does not reproduce.
        ceiling = min(accuracy(frozenset(widest.layers)).snr.values())
        return Goal(min_snr=round(min(max(ceiling - _OWN_NOISE, _LEAST_SNR), USUAL_SNR), 1))

    def _search(
        self, simulator: Simulator, layers: Sequence[Layer], choices: FinalChoices, goal: Goal,
        accuracy: Callable[[frozenset[Layer]], Accuracy], samples: Samples,
    ) -> frozenset[Layer]:  # fmt: skip
        every = frozenset(layers)
        if goal.is_met(accuracy(every)):
            calibrating = (feeds for index, feeds in enumerate(samples()) if not self.options.holds_out(index))
            progress = functools.partial(self.observer.working, "Measuring each layer's sensitivity")
            sensitivity = layer_sensitivity(simulator, layers, choices, calibrating, progress)
            costs = {layer: _slowdown(layer, self.context.costs) for layer in layers}
            if (
                moved := frozenset(cheapest_set(sensitivity, costs, lambda some: goal.is_met(accuracy(some))))
            ) != every:
                return moved
        fix = "Give real samples with --data"
        if self.context.real_data:
            fix = "Check the samples and their preprocessing, set another goal with --min-snr, --min-top1 or a metric"
        raise VerificationError(
            f"The accuracy goal ({goal.describe()}) cannot be met with any layer in INT8.\n"
            f"Simulated in INT8: {accuracy(frozenset()).describe()}.\n"
            f"Simulated in FP16: {accuracy(every).describe()}.\n"
            f"Nothing was written. {fix}, or use --precision fp16."
        )


def _slowdown(layer: Layer, costs: CostModel) -> float:
    """Returns the time that a layer loses in FP16."""
    if costs.target.dla is None:
        slow, fast = (replace(costs, gpu_precision=each).gpu_time(layer.nodes).seconds for each in ("fp16", "int8"))
    else:
        slow, fast = (replace(costs, precision=each).dla_seconds(layer.nodes) for each in ("fp16", "int8"))
    return max(slow - fast, _LEAST_SLOWDOWN)


def _without(scheme: Scheme, layers: frozenset[Layer]) -> Scheme:
    return Scheme.of(layer for layer in scheme.layers if layer not in layers)


def complete_scales(model: ir.Model, context: Context, calibrated: Int8Options | None) -> None:
    """Gives scales to the tensors that passes have created since the scales were set."""
    name_nodes(model)
    spread_scales(model.graph)
    if calibrated is not None and context.real_data and not is_measured(model.graph, calibrated):
        measure_scales(model, replace(context, report=PassReport("")), calibrated)
