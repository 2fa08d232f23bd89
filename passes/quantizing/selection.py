"""Chooses the INT8 layers after the last pass, and checks the choice against the accuracy goal by simulation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from surgery.data.samples import Samples
from surgery.dla.int8 import ALWAYS_FP16
from surgery.dla.macs import share_of_macs, total_macs
from surgery.dla.partition import Partition
from surgery.dla.placement import Place
from surgery.errors import SurgeryError, listing
from surgery.graph.constants import FLOATS, live_io
from surgery.graph.constraints import KEEP_FP32
from surgery.graph.nodes import is_op, label
from surgery.graph.scales import SCALE
from surgery.graph.shapes import dynamic_inputs
from surgery.passes.base import Context
from surgery.passes.estimating import BuildFlags, latency_of
from surgery.passes.quantizing.calibration import calibrating, measure_scales, recognized_task
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.quantizing.simulation import Candidates, Judge, scaled_to_input_ranges
from surgery.passes.simplifying.naming import name_nodes
from surgery.quant.eligibility import eligible_layers, fits_a_cache
from surgery.quant.layers import Layer
from surgery.quant.measuring import Feeds, activations
from surgery.quant.outcome import Quantization
from surgery.quant.reconstruction import Reconstruction
from surgery.quant.scheme import Scheme
from surgery.quant.spreading import spread_scales
from surgery.quant.ties import MOST_WIDENING, harmful_ties
from surgery.reasons import Code, Reason
from surgery.report import Observer, PassReport
from surgery.runtime.session import RunError
from surgery.verify.tasks.base import AnyTask

_FOR_THE_GOAL = Reason(Code.ACCURACY_GOAL, "the accuracy goal needs it")
_TIES_FAR_SCALES = Reason(Code.NO_INT8_FORM, f"in INT8 it would tie scales that differ more than {MOST_WIDENING} times")
_BY_REQUEST = Reason(Code.USER_PATTERN, "fp16_layers includes it")
_LEFT_TO_THE_GPU = (
    "No layer is in INT8, because the goal puts them on the GPU, where a conversion for the DLA keeps FP16. "
    "For INT8 on the GPU use --target gpu, and for INT8 on the DLA use --goal no-gpu."
)


@dataclass(frozen=True)
class Int8Selector:
    model: ir.Model
    context: Context
    places: Mapping[ir.Node, Place]
    partition: Partition
    options: Int8Options
    observer: Observer

    def choose(self, samples: Samples, judge: Judge | None) -> Quantization:
        """Returns the INT8 layers with their scales and weights. With no `judge`, they are all that can be."""
        model, context = self.model, replace(self.context, samples=samples)
        if not context.real_data:
            context.samples = samples = scaled_to_input_ranges(model, samples)
        task = None
        if context.real_data or (judge is not None and judge.test_data.is_real):
            shown = (
                context if context.real_data or judge is None else replace(context, samples=judge.test_data.of(model))
            )
            task = recognized_task(model, shown, self.options)
        places = {node: place for node, place in self.places.items() if not KEEP_FP32.get(node)}
        layers, reasons = eligible_layers(model.graph, context.target, places, task)
        if context.given_scales and (judge is None or not (context.real_data or judge.test_data.is_real)):
            harmful = {layer.name for layer in harmful_ties(layers)}
            reasons |= {layer.name: _TIES_FAR_SCALES for layer in layers if layer.name in harmful}
            layers = [layer for layer in layers if layer.name not in harmful]
        if not layers:
            self._report_no_layers(reasons)
        candidates = self._candidates(layers, task, functools.partial(calibrating, context, self.options))
        moved, simulation = frozenset[Layer](), None
        if judge is not None:
            try:
                moved, simulation = judge.choose(candidates, samples)
            except RunError as problem:
                raise SurgeryError(
                    f"INT8 cannot be simulated: {problem}. Give samples that the model accepts, or use --no-verify."
                ) from None
        why = _FOR_THE_GOAL if self.options.fp16_layers is None else _BY_REQUEST
        reasons = {layer.name: why for layer in layers if layer in moved} | reasons
        return replace(candidates.quantization(moved), left_out=reasons, simulation=simulation)

    def _candidates(
        self, layers: Sequence[Layer], task: AnyTask | None, samples: Callable[[int], Iterator[Feeds]]
    ) -> Candidates:
        options, context = self.options, self.context
        rounds, shifts = (each and context.real_data for each in (options.round_weights, options.correct_bias))
        reconstruction = Reconstruction(self.model, samples, rounds, shifts, keeps_grids=context.stripped_qdq)
        progress = functools.partial(self.observer.working, "Fitting the INT8 weights")

        @functools.cache
        def quantization(in_fp16: frozenset[Layer]) -> Quantization:
            scheme = candidates.scheme(in_fp16)
            return replace(self._by_name(scheme), fitted=reconstruction.fit(scheme, progress))

        @functools.cache
        def latency_ms(in_fp16: frozenset[Layer]) -> float | None:
            in_int8 = (label(node) for layer in layers if layer not in in_fp16 for node in layer.nodes)
            build = BuildFlags.of_a_conversion(self.model, in_int8, gpu_fallback=context.gpu_fallback)
            found = latency_of(self.model, self.partition, build, in_int8=False)
            return None if found is None else found.result.latency_ms

        candidates = Candidates(self.model, Scheme.of(layers), task, quantization, latency_ms)
        return candidates

    def _report_no_layers(self, reasons: Mapping[str, Reason]) -> None:
        off = {place.name: place.reason for place in self.places.values() if place.falls_back}
        causes = listing((f"{name} ({why})" for name, why in (reasons or off).items()), 3)
        sentence = f"No layer can run in INT8{f': {causes}' if causes and self.context.target.dla else ''}."
        in_fp32 = any(place.device == "gpu" and place.is_due_to(Code.NEEDS_FP32) for place in self.places.values())
        if in_fp32 and self.context.target.strongly_typed and not reasons:
            fix = "This DLA takes no FP32, so add 'convert-dtype: {to: fp16}' to the passes."
            raise SurgeryError(f"{sentence} {fix}")
        if any(place.is_due_to(Code.NOT_PROFITABLE) for place in self.places.values()) and not reasons:
            self.observer.notice(_LEFT_TO_THE_GPU)
        elif self.context.given_scales:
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


def complete_scales(model: ir.Model, context: Context, calibrated: Int8Options | None) -> None:
    """Gives scales to the tensors that passes have created since the scales were set."""
    name_nodes(model)
    spread_scales(model.graph)
    if calibrated is not None and context.real_data and not all(map(SCALE.get, activations(model.graph))):
        task = recognized_task(model, context, calibrated)
        measure_scales(model, replace(context, report=PassReport("")), calibrated, task)
