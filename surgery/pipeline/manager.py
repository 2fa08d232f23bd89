"""Running passes over a model, under verification. Nothing here writes a file."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from surgery.dla.placement import Place, Placement, place_nodes, placement_of
from surgery.dla.targets import DEFAULT_TARGET, target_named
from surgery.errors import SurgeryError, VerificationError, count, listing
from surgery.graph.constants import read_only
from surgery.graph.interface import Interface, checker_complaint, normalize
from surgery.graph.nodes import walk
from surgery.graph.outline import Outline, swap_tensors
from surgery.graph.shapes import infer_shapes, pin_shapes
from surgery.graph.sparse import densify
from surgery.passes.base import Context, Pass
from surgery.passes.catalog import ConvertDtype, Extract, is_builtin, wishes
from surgery.passes.user import describe
from surgery.pipeline.cut_samples import samples_past_a_cut
from surgery.pipeline.requirements import check_requirements
from surgery.pipeline.settings import Require, Verify, Work
from surgery.pipeline.splitting import Part, split_model
from surgery.pipeline.steps import resolve
from surgery.report import Observer, PassReport
from surgery.storage.load import load_onnx_model
from surgery.storage.samples import Input, inputs_of, noise, read_samples, sample_files
from surgery.verify.reference import Samples
from surgery.verify.verifier import Verification, Verifier

_DECLARE = "If it is meant to change what the model computes, give it the effect 'changes'."
_NEW_TENSOR = "Weights are shared, so give the value a new tensor: value.const_value = onnx_ir.tensor(array)."


@dataclass(frozen=True)
class Result:
    model: ir.Model
    reports: list[PassReport]
    verification: Verification | None  # None if it was turned off
    placement: Placement  # predicted
    fp32_nodes: frozenset[str]  # those that the build must keep in FP32
    files: list[Path] = field(default_factory=list)  # what a pipeline wrote, the model first
    engine: Path | None = None
    parts: list[Part] = field(default_factory=list)  # the model as a chain, if it was split

    @property
    def gpu_nodes(self) -> frozenset[str]:
        """The nodes that the build must keep on the GPU."""
        return frozenset(place.name for place in self.placement.nodes if place.pinned)


class PassManager:
    """Passes in a checked order. The arguments are the pipeline file's keys of the same names."""

    def __init__(
        self,
        passes: Sequence[Any] | None = None,
        *,
        target: str = DEFAULT_TARGET,
        shapes: Mapping[str, Sequence[int] | str] | None = None,
        data: str | os.PathLike[str] | None = None,
        verify: bool | Mapping[str, Any] | Verify = True,
        split: bool = False,
        require: Mapping[str, int | None] | Require | None = None,
    ) -> None:
        given = {
            "passes": passes,
            "target": target,
            "shapes": shapes,
            "data": data,
            "verify": verify,
            "split": split,
            "require": require,
        }
        self._work = Work.parse(given, "PassManager")
        self.target = target_named(self._work.target)
        self.passes = resolve(self._work.passes, self.target, Path.cwd())
        self.data_files = [] if data is None else sample_files(Path(os.path.expanduser(data)).absolute())

    def run(
        self, model: ir.Model | onnx.ModelProto | str | os.PathLike[str], observer: Observer | None = None
    ) -> Result:
        """Run the passes on a copy of the model, which shares its weights."""
        observer = observer or Observer()
        observer.working("Inferring shapes")
        model = load_onnx_model(model) if isinstance(model, (str, os.PathLike)) else _copy(model)
        with contextlib.closing(_Run(self, self._work, model, observer)) as run:
            for step in self.passes:
                run.apply(step)
            return run.finish()


def _copy(model: ir.Model | onnx.ModelProto) -> ir.Model:
    outline = Outline.of(model)
    if outline.proto is model:
        outline = Outline(onnx.ModelProto())
        outline.proto.CopyFrom(model)
    return densify(outline).into_model()


def prepare(model: ir.Model, shapes: Mapping[str, Sequence[int]], observer: Observer) -> Interface:
    """Check the graph, pin its inputs and infer its shapes. Returns the interface that must be kept."""
    if listed := normalize(model):
        observer.notice(
            f"{count(len(listed), 'initializer')} also listed as input ({listing(listed, 3)}) "
            "will be constant, as in TensorRT."
        )
    declared = Interface.of(model)
    infer_shapes(model)
    if shapes:
        sizes = pin_shapes(model, shapes)
        infer_shapes(model)
        return replace(declared, inputs=Interface.of(model).inputs, pinned=sizes)
    return declared


class _Run:
    """One model on its way through the passes."""

    def __init__(self, manager: PassManager, work: Work, model: ir.Model, observer: Observer) -> None:
        self._model, self._observer, self._files, self._verify = model, observer, manager.data_files, work.verify
        self._interface = prepare(model, work.shapes, observer)
        self._original = Outline.of(model)
        self._reports: list[PassReport] = []
        off_dla, on_dla = wishes(manager.passes)
        self._context = Context(
            manager.target, PassReport(""), real_data=bool(self._files), off_dla=off_dla, on_dla=on_dla
        )
        self._split, self._require = work.split, work.require
        self._context.max_gpu_nodes = work.require.max_gpu_nodes
        self._cut_samples: Samples | None = None  # the user's samples, carried to the inputs that extract made
        self._verifier = None
        if work.verify.enabled:
            self._verifier = Verifier(observer, real_data=bool(self._files), tolerance=work.verify.tolerance)
        self._has_reference = False

    def close(self) -> None:
        if self._verifier is not None:
            self._verifier.close()

    def apply(self, step: Pass) -> None:
        model, verifier, report = self._model, self._verifier, PassReport(step.title())
        report.nodes_before = report.nodes_after = sum(1 for _ in walk(model.graph))
        self._reports.append(report)
        if why := step.unmet(model, self._context):
            report.note(f"Skipped: {why}.")
            self._observer.finished(report)
            return
        if verifier is not None and self._has_reference and step.effect != "exact":
            verifier.check()
        if step.effect != "changes":
            self._take_reference()
        elif isinstance(step, Extract) and step.inputs and self._files:
            self._cut_samples = samples_past_a_cut(model, self._samples(inputs_of(model)), step.inputs)

        self._observer.working(report.name)
        progress = functools.partial(self._observer.working, report.name)
        started = time.perf_counter()
        self._guarded(step, replace(self._context, report=report, progress=progress))
        report.seconds, report.nodes_after = time.perf_counter() - started, sum(1 for _ in walk(model.graph))
        self._observer.finished(report)

        if step.effect == "changes":
            self._has_reference, self._context.samples = False, None
            if verifier is not None and type(step) is not Extract:  # which only takes away
                verifier.leave_out(f"{report.name} changes the function on purpose, so it was not verified.")
        elif verifier is not None:
            allowed = step.allowed_error if step.effect == "approximate" else 0.0
            verifier.record(report.name, model, allowed, _cure(step))
            if self._verify.each_pass:
                verifier.check()

    def finish(self) -> Result:
        model, context = self._model, self._context
        if self._verifier is not None and self._has_reference:
            self._verifier.check()
        self._observer.working("Checking the result")
        places = place_nodes(model, context.target, context.gpu_nodes, context.fp32_nodes)
        placement = placement_of(model.graph, context.target, places)
        self._interface.declare_outputs(model)
        if (complaint := checker_complaint(Outline.of(model))) and self._original_was_valid():
            raise VerificationError(
                f"The original passes ONNX's checker, and the result does not: {complaint}. Nothing was written. "
                "Leave passes out to find the one at fault."
            )
        check_requirements(self._require, placement, context.target, self._observer)
        parts = self._parts(places) if self._split else []
        verification = None if self._verifier is None else self._verifier.result
        return Result(model, self._reports, verification, placement, frozenset(context.fp32_nodes), parts=parts)

    def _parts(self, places: Mapping[ir.Node, Place]) -> list[Part]:
        self._observer.working("Splitting")
        dla = self._context.target.dla
        parts = split_model(self._model, places, dla.max_dim if dla else 0)
        if self._verifier is not None:
            self._take_reference()
            self._verifier.check_chain([part.model for part in parts])
        return parts

    def _original_was_valid(self) -> bool:
        original = self._original.model()
        self._interface.declare_outputs(original)
        return checker_complaint(Outline.of(original)) is None

    def _take_reference(self) -> None:
        """From here on, the model must keep computing what it computes now."""
        if self._has_reference:
            return
        self._has_reference = True
        if self._verifier is None and not self._files:
            return
        samples = self._samples(inputs_of(self._model))
        self._context.samples = samples if self._verifier is None else self._verifier.start(self._model, samples)

    def _samples(self, inputs: Sequence[Input]) -> Samples:
        if not self._files:
            return lambda: noise(inputs)
        return self._cut_samples or (lambda: read_samples(self._files, inputs))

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
            self._original = Outline.of(model)
        else:
            converts_io = isinstance(step, ConvertDtype) and not step.keep_io
            if change := self._interface.change(model, types=not converts_io):
                raise VerificationError(f"Pass '{name}' changed the interface: {change}. {_cure(step)}")
            if converts_io:
                self._interface = self._interface.with_types_of(model)


def _cure(step: Pass) -> str:
    if isinstance(step, ConvertDtype):
        return (
            "Keep the nodes up to that tensor in FP32 with convert-dtype's keep_fp32, give real samples with --data, "
            "or use --precision keep. To accept this error, set verify.tolerance."
        )
    if is_builtin(step):
        return "Leave that pass out, and please report this with the model."
    return f"Correct the pass. {_DECLARE}"
