"""The pass manager: a loop over the passes, with instruments that watch each one. It knows no concrete pass."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir as ir

from surgery.data.dataset import Dataset, Loader, is_loader
from surgery.data.declaration import Camera, Data
from surgery.data.preparing import check_profile, prepare
from surgery.data.profile import Range
from surgery.data.sampling import Sampler
from surgery.dla.devices import is_quantized
from surgery.dla.objective import Objective
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.targets.loading import TargetLike, load_target, on_module
from surgery.graph.limits import check_nesting
from surgery.graph.snapshot import Snapshot
from surgery.graph.sparse import densify
from surgery.passes.base import Pass
from surgery.passes.final import FinalPass, RunContext
from surgery.passes.sequence import device_patterns, dla_precision, places_layers, with_fused_ops_kept
from surgery.pipeline.instruments.annotations import RestoreAnnotations
from surgery.pipeline.instruments.base import Instrument
from surgery.pipeline.instruments.buildability import EarlyBuildCheck
from surgery.pipeline.instruments.dumping import DumpPasses
from surgery.pipeline.instruments.graph_checks import GraphChecks
from surgery.pipeline.instruments.reporting import Reporting
from surgery.pipeline.instruments.verification import Verification
from surgery.pipeline.instruments.weights import WeightTracking
from surgery.pipeline.result import Result, Trace
from surgery.pipeline.schedule import calibration_in, schedule, simulates_int8
from surgery.pipeline.settings import Require, Verify, Work
from surgery.pipeline.steps import resolve
from surgery.report import Observer, PassReport
from surgery.storage.load import load_onnx_model
from surgery.storage.paths import as_path
from surgery.verify.verifier import Verifier


class PassManager:
    """Passes in a checked order. The arguments are the pipeline file's keys of the same names.

    `keep_samples` is how many samples the result's trace holds. `profile` is the build's, whose ends are verified.
    With `for_tensorrt`, the run ends by making the model one that the target's TensorRT reads correctly, or fails.
    With `explore`, an INT8 run simulates a few more choices of FP16 layers than its goal needs.
    """

    def __init__(
        self,
        passes: Sequence[Any] | None = None,
        *,
        target: TargetLike | None = DEFAULT_TARGET,
        shapes: Mapping[str, Sequence[int] | str] | None = None,
        data: str | os.PathLike[str] | Mapping[str, Any] | Data | Loader | None = None,
        verify: bool | Mapping[str, Any] | Verify = True,
        split: bool = False,
        require: Mapping[str, int | None] | Require | None = None,
        frozen: str | Sequence[str] = (),
        io: str | None = None,
        gpu_fallback: bool = True,
        keep_samples: int = 0,
        profile: Mapping[str, Range] | None = None,
        for_tensorrt: bool = True,
        dump_passes: str | os.PathLike[str] | None = None,
        module: str | None = None,
        dla_clock: float | None = None,
        goal: str = "auto",
        max_latency: float | None = None,
        explore: bool = False,
        camera: str | Mapping[str, Any] | Camera | None = None,
        constants: Mapping[str, Any] | None = None,
        uint8_outputs: str | Sequence[str] = (),
    ) -> None:
        given = {
            "passes": passes,
            "shapes": shapes,
            "data": None if is_loader(data) else data,
            "verify": verify,
            "split": split,
            "require": require,
            "frozen": frozen,
            "dump_passes": dump_passes,
            "module": module,
            "dla_clock": dla_clock,
            "goal": goal,
            "max_latency": max_latency,
            "io": io,
            "camera": camera,
            "constants": constants,
            "uint8_outputs": uint8_outputs,
        }
        work = Work.parse(given, "PassManager")
        gpu_fallback = gpu_fallback and work.goal != "no-gpu"
        self._work = work.model_copy(update={"io": work.io or ("keep" if gpu_fallback else "dla")})
        self.gpu_fallback, self.keep_samples = gpu_fallback, keep_samples
        self.profile = dict(profile or {})
        platform = load_target(DEFAULT_TARGET if target is None else target)
        platform = platform if gpu_fallback else platform.without_gpu_fallback()
        self.target = on_module(platform, self._work.module, self._work.dla_clock)
        self.passes = with_fused_ops_kept(resolve(self._work.passes, self.target, Path.cwd()))
        self._for_tensorrt, self._explores = for_tensorrt, explore
        self._schedule = schedule(self.passes, self._work, self.profile, gpu_fallback, for_tensorrt)
        source = cast("Loader", data) if is_loader(data) else self._work.data
        self._data = None if source is None else Dataset(source, like=self._work.camera)
        test = self._work.verify.test_data
        self._test = (
            None if test is None else Dataset(test, like=self._work.camera_with_preprocessing or self._work.data)
        )
        self.data_files = [file for each in (self._data, self._test) if each is not None for file in each.files]

    def run(
        self, model: ir.Model | onnx.ModelProto | str | os.PathLike[str], observer: Observer | None = None
    ) -> Result:
        """Run the passes on a copy of the model, which shares its weights."""
        own = load_onnx_model(model) if isinstance(model, (str, os.PathLike)) else _copy(model)
        return self.run_in_place(own, observer or Observer())

    def run_in_place(self, model: ir.Model, observer: Observer) -> Result:
        """For a model that was just loaded, and that nothing else needs."""
        observer.working("Inferring shapes")
        with contextlib.ExitStack() as stack:
            context = self._context(model, observer, stack)
            original, verify, verifier = context.reference, self._work.verify, None
            if verify.enabled:
                verifier = Verifier(observer, real_data=context.real_data, tolerance=verify.tolerance)
                stack.callback(verifier.close)
            for final in self._schedule.final_passes:
                final.check_input(model, context)
            instruments = self._instruments(model, context, verifier)
            for step in self._schedule.passes:
                _run_pass(step, instruments, model, context)
            for final in self._schedule.final_passes:
                _run_final_pass(final, instruments, model, context)
            for each in instruments:
                each.after_run(model, context)
            samples = (context.samples or context.data.of(context.reference.model()))() if self.keep_samples else ()
            trace = Trace(original, context.reference, [dict(each) for each in islice(samples, self.keep_samples)])
        assert context.placement is not None
        verification = None if verifier is None else verifier.result
        return Result(
            model, context.reports, verification, context.placement, context.fp32_nodes,
            parts=context.parts, int8=context.int8, frozen=context.frozen, ports=context.io, trace=trace,
            latency=context.latency, cameras=context.cameras,
        )  # fmt: skip

    def _instruments(self, model: ir.Model, context: RunContext, verifier: Verifier | None) -> list[Instrument]:
        """The outermost comes first, so a model is dumped before it can fail verification."""
        work = self._work
        return [
            EarlyBuildCheck(self._schedule.check_build_after),
            Verification(verifier, each_pass=work.verify.each_pass),
            *([] if work.dump_passes is None else [DumpPasses(as_path(work.dump_passes), model, context.observer)]),
            Reporting(),
            RestoreAnnotations(),
            WeightTracking(model, self._schedule.passes, work.frozen, context),
            GraphChecks(context.reference),
        ]

    def _context(self, model: ir.Model, observer: Observer, stack: contextlib.ExitStack) -> RunContext:
        """Prepares the model, and opens the samples until `stack` closes."""
        work, calibrates, samplers = self._work, calibration_in(self.passes) is not None, []
        for dataset in (self._data, self._test):
            if dataset is not None and dataset.notice:
                observer.notice(dataset.notice)
            samplers.append(stack.enter_context(contextlib.closing(Sampler(dataset, self.profile, singly=calibrates))))
        (data, test), (off_dla, on_dla) = samplers, device_patterns(self.passes)
        interface = prepare(model, work.shapes, observer)
        check_profile(model, self.profile)
        max_gpu_nodes = work.require.max_gpu_nodes if self.gpu_fallback or work.splits else 0
        return RunContext(
            self.target,
            PassReport(""),
            precision=dla_precision(self.passes, self.target, has_qdq=is_quantized(model)),
            real_data=data.is_real,
            off_dla=off_dla,
            on_dla=on_dla,
            placement_follows=self._for_tensorrt and places_layers(self.passes),
            objective=Objective(work.goal, work.max_latency, max_gpu_nodes, work.require.max_segments),
            gpu_fallback=self.gpu_fallback,
            holds_out=calibrates and simulates_int8(self.passes, work) and data.is_real and not test.is_real,
            judges_int8=simulates_int8(self.passes, work),
            explores=self._explores,
            observer=observer,
            data=data,
            test_data=test,
            interface=interface,
            reference=Snapshot.of(model),
        )


def _run_pass(step: Pass, instruments: Sequence[Instrument], model: ir.Model, context: RunContext) -> None:
    if not step.is_needed_in_run(model, context) or not all(
        each.should_run(step, model, context) for each in instruments
    ):
        return
    for each in instruments:
        each.before_pass(step, model, context)
    try:
        step.run(model, context)
    except (Exception, SystemExit) as problem:
        for each in reversed(instruments):
            each.pass_failed(step, problem)
        raise
    for each in reversed(instruments):
        each.after_pass(step, model, context)


def _run_final_pass(step: FinalPass, instruments: Sequence[Instrument], model: ir.Model, context: RunContext) -> None:
    if step.has_work(context):
        for each in instruments:
            each.before_final_pass(step, model, context)
        step.run(model, context)
        for each in reversed(instruments):
            each.after_final_pass(step, model, context)


def _copy(model: ir.Model | onnx.ModelProto) -> ir.Model:
    if isinstance(model, (ir.Model, onnx.ModelProto)):
        check_nesting(model)
    snapshot = Snapshot.of(model)
    if snapshot.proto is model:
        snapshot = Snapshot(onnx.ModelProto())
        snapshot.proto.CopyFrom(model)
    return densify(snapshot).into_model()
