"""One model on its way through the passes: what is verified when, and what follows the last pass."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import onnx_ir as ir

from surgery.data.dataset import Dataset
from surgery.data.preparing import check_pinned_sizes, check_profile, prepare
from surgery.data.sampling import Sampler
from surgery.dla.io import IoMapping
from surgery.dla.parts import Part
from surgery.dla.placement import Place, place_nodes, placement_of
from surgery.errors import SurgeryError, VerificationError, listing
from surgery.graph.constants import read_only
from surgery.graph.interface import Interface, checker_complaint, normalize
from surgery.graph.limits import check_sizes
from surgery.graph.nodes import walk
from surgery.graph.scales import restore_scales, scales_by_name
from surgery.graph.shapes import infer_shapes
from surgery.graph.snapshot import Snapshot, swap_tensors
from surgery.passes.adapting import adapt_io, require_static, restored
from surgery.passes.base import Context, Pass
from surgery.passes.catalog import Approximate, Calibrate, ConvertDtype, Extract, StripQdq, is_builtin
from surgery.passes.precision.measuring import collector_for
from surgery.passes.quantizing.qdq import is_quantized_in_any_way
from surgery.passes.quantizing.selection import Int8Run, complete_scales
from surgery.passes.sequence import wishes
from surgery.passes.splitting import split_model
from surgery.pipeline.custody import Custody
from surgery.pipeline.requirements import check_needs_no_gpu, check_requirements
from surgery.pipeline.result import Result, Trace
from surgery.pipeline.settings import Work
from surgery.quant.outcome import Quantization
from surgery.report import Observer, PassReport
from surgery.usercode import describe
from surgery.verify.verifier import Verifier

if TYPE_CHECKING:
    from surgery.pipeline.manager import PassManager


_DECLARE = "If it is meant to change what the model computes, give it the effect 'changes'."
_NO_DATA = (
    "INT8 needs real samples: scales measured on noise give a model that builds, runs and is wrong. "
    "Give some with --data or 'data', such as a few hundred of the images that it will see."
)
_NEW_TENSOR = "Weights are shared, so give the value a new tensor: value.const_value = onnx_ir.tensor(array)."


class Run:
    def __init__(
        self, manager: PassManager, work: Work, data: Sequence[Dataset | None], model: ir.Model, observer: Observer
    ) -> None:
        self._model, self._observer, self._verify = model, observer, work.verify
        for dataset in data:
            if dataset is not None and dataset.notice:
                observer.notice(dataset.notice)
        self._calibrate = next((step for step in manager.passes if isinstance(step, Calibrate)), None)
        self._data, self._test = (Sampler(each, manager.profile, singly=self._calibrate is not None) for each in data)
        has_scales = any(isinstance(step, StripQdq) for step in manager.passes) and is_quantized_in_any_way(model)
        if self._calibrate is not None and not (self._data.is_real or has_scales):
            raise SurgeryError(_NO_DATA)
        if self._test.is_real and self._calibrate is None and not has_scales:
            observer.notice("verify.test_data is for judging INT8, and this run has none, so it is not used.")
        self._simulates = work.verify.enabled or bool(self._calibrate and self._calibrate.bounds)
        self._stripped = False
        self._interface = prepare(model, work.shapes, observer)
        self._profile = manager.profile
        check_profile(model, self._profile)
        if work.io == "dla" and all(step.effect != "changes" or isinstance(step, StripQdq) for step in manager.passes):
            require_static(model)  # before the long work, as no pass will change the inputs
        self._original = Snapshot.of(model)
        self._first, self._before_int8 = self._original, self._original  # the simulation is compared with the second
        self._reports: list[PassReport] = []
        off_dla, on_dla = wishes(manager.passes)
        self._context = Context(
            manager.target, PassReport(""), real_data=self._data.is_real, off_dla=off_dla, on_dla=on_dla
        )
        self._context.pins_follow = manager.pins_follow
        self._context.holds_out = (
            bool(self._calibrate and self._simulates and self._data.is_real) and not self._test.is_real
        )
        self._custody = Custody(model, manager.passes, work.frozen, self._context)
        self._context.history, self._context.freezer = self._custody.tracker.passes, self._custody.freezer
        self._split, self._require, self._dla_io = work.split, work.require, work.io == "dla"
        self._gpu_fallback, self._keep_samples = manager.gpu_fallback, manager.keep_samples
        self._context.max_gpu_nodes = work.require.max_gpu_nodes if manager.gpu_fallback or work.split else 0
        self._verifier = None
        if work.verify.enabled:
            self._verifier = Verifier(observer, real_data=self._data.is_real, tolerance=work.verify.tolerance)
        self._has_reference = False

    @property
    def context(self) -> Context:
        return self._context

    def close(self) -> None:
        self._data.close()
        self._test.close()
        if self._verifier is not None:
            self._verifier.close()

    def apply(self, step: Pass) -> None:
        model, verifier, report = self._model, self._verifier, PassReport(step.title())
        report.nodes_before = report.nodes_after = sum(1 for _ in walk(model.graph))
        self._reports.append(report)
        if why := step.unmet_precondition(model, self._context):
            report.note(f"Skipped: {why}.")
            self._observer.finished(report)
            return
        collector = None
        if verifier is not None and self._has_reference and step.effect != "exact":
            collector = collector_for(model, self._context, step.to) if type(step) is ConvertDtype else None
            verifier.check(collector)
        if step.effect != "changes":
            self._take_reference()
        elif isinstance(step, Extract):
            self._data.cut(model, step.inputs)
            self._test.cut(model, step.inputs)

        self._observer.working(report.name)
        progress = functools.partial(self._observer.working, report.name)
        trial = verifier.trial if verifier is not None and step.effect == "approximate" else None
        started = time.perf_counter()
        scales = scales_by_name(model.graph)
        self._custody.before(step)
        self._guarded(step, replace(self._context, report=report, progress=progress, collector=collector, trial=trial))
        self._custody.after(step)
        check_sizes(model)  # folding shows more of them
        check_pinned_sizes(model, self._interface)
        restore_scales(model.graph, scales)
        report.seconds, report.nodes_after = time.perf_counter() - started, sum(1 for _ in walk(model.graph))
        self._observer.finished(report)

        if step.effect == "changes":
            self._has_reference, self._context.samples, self._context.profile_ends = False, None, None
            self._stripped |= isinstance(step, StripQdq)
            self._before_int8 = self._before_int8 if isinstance(step, StripQdq) else self._original
            if verifier is not None and not is_builtin(step):  # each makes a reference, and strip-qdq is simulated
                verifier.leave_out(f"{report.name} changes the function on purpose, so it was not verified.")
        elif verifier is not None:
            lossy = step.effect == "approximate" and bool(report.changes or not is_builtin(step))
            verifier.record(report.name, model, _cure(step), step.allowed_error if lossy else None)
            if self._verify.each_pass:
                verifier.check()

    def finish(self) -> Result:
        model, context = self._model, self._context
        check_profile(model, self._profile)  # folding has shown more of the shapes
        if self._verifier is not None and self._has_reference:
            self._verifier.check()
        if in_int8 := self._calibrate is not None or self._stripped:
            context.samples = context.samples or (self._data.of(model) if self._data.is_real else None)
            complete_scales(model, context, self._calibrate)
        self._observer.working("Checking the result")
        places = place_nodes(model, context.target, context.gpu_nodes, context.fp32_nodes)
        placement = placement_of(model.graph, context.target, places)
        self._interface.declare_outputs(model)
        self._check_validity()
        check_requirements(self._require, placement, context.target, self._observer)
        if not self._gpu_fallback:
            check_needs_no_gpu(placement, in_parts=self._split)
        int8, trace, ports = self._choose_int8(places) if in_int8 else None, self._trace(), None
        if self._dla_io:
            ports, int8 = self._adapt_ports(int8)
            places = place_nodes(model, context.target, context.gpu_nodes, context.fp32_nodes)
            placement = placement_of(model.graph, context.target, places)
        parts = self._parts(places, ports) if self._split else []
        if int8 is not None:
            for each in (model, *(part.model for part in parts if part.model is not model)):
                int8.apply(each, context.target)
                self._custody.tracker.close(each, (self._calibrate or StripQdq()).title())
            self._check_validity()
        frozen = self._custody.finish(self._reports, {} if int8 is None else int8.reasons, places, self._observer)
        self._custody.tracker.write([model, *(part.model for part in parts)])
        verification = None if self._verifier is None else self._verifier.result
        result = Result(model, self._reports, verification, placement, frozenset(context.fp32_nodes))
        return replace(result, parts=parts, int8=int8, frozen=frozen, ports=ports, trace=trace)

    def _trace(self) -> Trace:
        samples = (self._context.samples or self._data.of(self._model))() if self._keep_samples else ()
        return Trace(self._first, self._before_int8, [dict(each) for each in islice(samples, self._keep_samples)])

    def _adapt_ports(self, int8: Quantization | None) -> tuple[IoMapping, Quantization | None]:
        if self._verifier is not None:
            self._take_reference()
        ports, int8 = adapt_io(self._model, self._context.target, int8, self._context.fp32_nodes)
        self._custody.tracker.close(self._model, "io")
        self._check_validity()
        if self._verifier is not None:
            self._verifier.record("io", restored(self._model, ports), "Use 'io: keep', and please report this.", 0.0)
            self._verifier.check()
        if misfits := ports.misfits():
            self._observer.notice(
                f"{listing(map(repr, misfits))} cannot be FP16 in rank 4, because a plugin op makes it, the model "
                "needs it in another type, or its shape is not known. The DLA cannot take it by itself."
            )
        return ports, int8

    def _check_validity(self) -> None:
        if (complaint := checker_complaint(Snapshot.of(self._model))) and self._original_was_valid():
            raise VerificationError(
                f"The original passes ONNX's checker, and the result does not: {complaint}. Nothing was written. "
                "Leave passes out to find the one at fault."
            )

    def _choose_int8(self, places: Mapping[ir.Node, Place]) -> Quantization:
        model, context = self._model, self._context
        run = Int8Run(model, context, places, self._calibrate or Calibrate(), self._observer, self._stripped)
        samples = (context.samples or self._data.of(model)) if self._simulates else None
        return run.choose(self._before_int8, samples, self._test.of(model) if self._test.is_real else None)

    def _parts(self, places: Mapping[ir.Node, Place], ports: IoMapping | None) -> list[Part]:
        self._observer.working("Splitting")
        dla = self._context.target.dla
        parts = split_model(self._model, places, dla.max_dim if dla else 0)
        if self._verifier is not None:
            self._take_reference()
            self._verifier.check_chain([restored(part.model, ports) if ports else part.model for part in parts])
        return parts

    def _original_was_valid(self) -> bool:
        original = self._original.model()
        self._interface.declare_outputs(original)
        return checker_complaint(Snapshot.of(original)) is None

    def _take_reference(self) -> None:
        """From here on, the model must keep computing what it computes now."""
        if self._has_reference:
            return
        self._has_reference = True
        if self._verifier is None and not self._data.is_real:
            return
        samples = self._data.of(self._model)
        ends = self._context.profile_ends = self._data.at_profile_ends(self._model)
        self._context.samples = samples if self._verifier is None else self._verifier.start(self._model, samples, ends)

    def _guarded(self, step: Pass, context: Context) -> None:
        """Run a pass. One of the user's is trusted with nothing: the graph is checked and inferred again."""
        model, name = self._model, step.title()
        if is_builtin(step):
            step.run(model, context)
            after = Interface.of(model)
        else:
            swap_tensors(model, read_only)  # the caller's model and the snapshots share them
            try:
                step.run(model, context)
            except SurgeryError as problem:
                raise SurgeryError(f"Pass '{name}' failed: {problem}") from problem
            except (Exception, SystemExit) as problem:
                cure = _NEW_TENSOR if "read-only" in str(problem) else "Correct that code."
                raise SurgeryError(f"Pass '{name}' failed: {describe(problem)}. {cure}") from problem
            try:
                normalize(model)
                after = Interface.of(model)
                infer_shapes(model)
            except SurgeryError as problem:
                cause = str(problem).rpartition(". ")[0]
                raise SurgeryError(f"Pass '{name}' left a broken graph. {cause}. Correct the pass.") from problem
        if step.effect == "changes":
            self._interface = replace(after, pinned=self._interface.pinned)
            self._original = Snapshot.of(model)
        else:
            converts_io = isinstance(step, ConvertDtype) and not step.keep_io
            if change := self._interface.change(model, types=not converts_io):
                raise VerificationError(f"Pass '{name}' changed the interface: {change}. {_cure(step)}")
            if converts_io:
                self._interface = self._interface.with_types_of(model)


def _cure(step: Pass) -> str:
    if isinstance(step, ConvertDtype):
        return (
            "The search found no cure short of keeping every convolution in FP32. Give real samples with --data, name "
            "nodes with --keep-fp32, or use --precision keep. To accept this error, set verify.tolerance."
        )
    if isinstance(step, Approximate):
        return (
            "Give samples that show the whole range with --data, raise the pass's margin, or name the node before "
            "that tensor in its keep_exact. To accept this error, set verify.tolerance."
        )
    if is_builtin(step):
        return "Leave that pass out, and please report this with the model."
    return f"Correct the pass. {_DECLARE}"
