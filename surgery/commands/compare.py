"""The `compare` command, for two files that are models, engines, or outputs saved by Polygraphy."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from surgery.data.dataset import Dataset
from surgery.data.declaration import Data
from surgery.data.noise import noise
from surgery.data.preparing import prepare
from surgery.data.samples import Input
from surgery.deploy.companions import OUTPUTS, manifest_path
from surgery.deploy.loading import load_engine
from surgery.deploy.manifest import Manifest
from surgery.deploy.needs import read_build_needs, read_quantization
from surgery.dla.target import Target
from surgery.dla.targets.loading import load_target
from surgery.errors import SurgeryError, count, listing, shown
from surgery.graph.choices import after_choices
from surgery.graph.constants import Array
from surgery.graph.shapes import dynamic_inputs, fits
from surgery.graph.snapshot import Snapshot
from surgery.quant.outcome import with_qdq
from surgery.report import Observer
from surgery.runtime.runner import runnable
from surgery.runtime.stubs import Stubs
from surgery.storage.load import load_source
from surgery.storage.paths import as_path, check_distinct
from surgery.storage.transaction import check_destination, write_files
from surgery.verify.accuracy import USUAL_SNR
from surgery.verify.choices import compare_around_choices
from surgery.verify.comparator import Bound, Row, RunnerComparison, compare_runners
from surgery.verify.exchange import encode_inputs, encode_outputs, read_outputs
from surgery.verify.own_rounding import MOST_IN_FP32
from surgery.verify.runners import ComparedRunner, EngineRunner, ModelRunner, SavedRunner
from surgery.verify.sets import LEAST_SHARE
from surgery.verify.verifier import EXACT, IN_FP16, rounding_tolerance

_ENGINE_STARTS, _ENGINE_SUFFIXES = (b"ftrt", b"ptrt", b"vtrt"), (".engine", ".plan", ".trt")
_INPUTS, _OUTPUTS = "the inputs", "the outputs"
_SNR_MARGIN = 6.0  # in dB: how much worse than the INT8 simulation other samples may score
_TIE_MARGIN, _MAX_SET_SHARE = 2, 0.25  # an engine may swap this many times more members than verification saw


@dataclass(frozen=True)
class Compared:
    first: str
    second: str
    data: str  # "data", "noise", or "saved results"
    bound: Bound
    found: RunnerComparison
    files: list[Path] = field(default_factory=list)

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.found.outputs if not self.bound.holds(row)]

    @property
    def first_divergence(self) -> Row | None:
        """The first tensor out of bounds, but only if an output differs: a noisy inner tensor may be harmless."""
        return next((row for row in self.found.layers if not self.bound.holds(row)), None) if self.failures else None

    def summary(self) -> dict[str, Any]:
        def rows(each: Iterable[Row]) -> list[dict[str, Any]]:  # JSON has no infinity
            plain = (asdict(row) | {"passed": self.bound.holds(row)} for row in each)
            return [row | {"error": row["error"] if math.isfinite(row["error"]) else None} for row in plain]

        found, diverges = self.found, self.first_divergence
        about = {"passed": not self.failures, "first": self.first, "second": self.second, "data": self.data}
        about |= {"samples": found.samples, **asdict(self.bound), "first_divergence": diverges and diverges.name}
        return about | {"outputs": rows(found.outputs), "layers": rows(found.layers), "notices": found.notices}


@dataclass
class _Setup:
    """The settings of a comparison, gathered while the two files are opened."""

    notices: list[str] = field(default_factory=list)
    tolerance: float = EXACT
    min_snr: float | None = None
    adapted_io: bool = False
    target: Target | None = None  # overrides a manifest's
    stubs: Stubs | None = None
    opt_shapes: dict[str, Sequence[int]] = field(default_factory=dict)  # for noise, if an engine has a profile
    read: dict[Path, str] = field(default_factory=dict)
    chosen: set[str] = field(default_factory=set)  # the outputs that follow a choice, such as TopK
    set_share: float = LEAST_SHARE


def compare_files(
    first: str | os.PathLike[str], second: str | os.PathLike[str], *, data: str | Data | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None, layers: bool = False, tolerance: float | None = None,
    min_snr: float | None = None, save_inputs: str | None = None, save_outputs: str | None = None,
    target: str | None = None, observer: Observer | None = None,
) -> Compared:  # fmt: skip
    """Compares two files, of which the first is the reference. Inputs and outputs are saved even if they differ."""
    observer, shapes = observer or Observer(), shapes or {}
    setup = _Setup(target=None if target is None else load_target(target))
    if not all(math.isfinite(bound) for bound in (tolerance, min_snr) if bound is not None):
        raise SurgeryError("The tolerance and the minimum SNR must be finite numbers. Correct the value.")
    paths = [as_path(os.fspath(path).rstrip("/") or "/") for path in (first, second)]
    names = [str(shown(path)) for path in paths]
    names[1] += " (again)" * (names[0] == names[1])
    saves = {role: as_path(path) for role, path in ((_INPUTS, save_inputs), (_OUTPUTS, save_outputs)) if path}
    dataset = None if data is None else Dataset(data)
    if dataset is not None and dataset.notice:
        setup.notices.append(dataset.notice)
    observer.working("Loading")
    one, other = sides = [_open(path, name, shapes, setup) for path, name in zip(paths, names, strict=True)]
    check_distinct(saves, setup.read | dict.fromkeys(dataset.files if dataset else (), "the data"))
    for path in saves.values():
        check_destination(path)
    if unknown := shapes.keys() - {spec.name for side in sides for spec in side.inputs or ()}:
        raise SurgeryError(f"A shape is given for {listing(map(repr, unknown))}, which is not an input. Correct it.")
    one.reshapes = other.reshapes = setup.adapted_io
    if tolerance is None and min_snr is None:
        min_snr = setup.min_snr
    bound = Bound(setup.tolerance if tolerance is None else tolerance, min_snr, setup.set_share)
    lossy = bound.tolerance > MOST_IN_FP32 or min_snr is not None
    if min_snr is not None and dataset is None and any(side.inputs for side in sides):
        setup.notices.append("INT8 scales are fitted to real samples, so noise is a poor test. Give --data.")
    if layers and not all(isinstance(side, ModelRunner) for side in sides):
        setup.notices.append("An engine or a saved run shows only the tensors that were marked as its outputs.")

    fed: list[Mapping[str, Array]] = []
    runs: dict[str, list[Mapping[str, Any]]] = {name: [] for name in names}

    def keep(*results: Mapping[str, Any]) -> None:
        for side, each in zip(sides, results, strict=True):
            runs[side.name].append(each if layers else {name: each[name] for name in side.outputs if name in each})

    with contextlib.closing(dataset) if dataset else contextlib.nullcontext():
        draw = functools.partial(_samples, sides, dataset, shapes if dataset else {**setup.opt_shapes, **shapes})
        kind, samples = draw()
        found = compare_runners(
            one, other, _recorded(samples, fed) if save_inputs else samples, bound, layers=layers,
            keep=keep if save_outputs else None, progress=lambda done: observer.working("Comparing", done),
            chosen=setup.chosen if lossy else (),
        )  # fmt: skip
        if isinstance(one, ModelRunner) and isinstance(other, ModelRunner) and min_snr is None:
            _recheck_around_choices(found, one, other, draw, bound, setup.chosen)
    found.notices[:0] = setup.notices
    if saves:
        encoders = {_INPUTS: lambda: encode_inputs(fed), _OUTPUTS: lambda: encode_outputs(runs)}
        write_files({path: encoders[role]() for role, path in saves.items()})
    return Compared(names[0], names[1], kind, bound, found, list(saves.values()))


def _recheck_around_choices(
    found: RunnerComparison,
    one: ModelRunner,
    other: ModelRunner,
    draw: Callable[[], tuple[str, Iterator[Mapping[str, Array]]]],
    bound: Bound,
    chosen: Collection[str],
) -> None:
    """Rechecks the differing outputs that follow a choice (such as TopK) as verification does, using inner tensors."""
    failing = {row.name for row in found.outputs if row.name in chosen and row.other and row.error > bound.tolerance}
    if not failing:
        return
    samples, tolerance = enumerate(draw()[1]), bound.tolerance
    around = compare_around_choices(
        one.snapshot, [other.snapshot], samples, one.stubs, tolerance, lossy=tolerance > EXACT
    )
    if around is None or any(around.differences[name].mismatch for name in failing & around.errors.keys()):
        return
    for index, row in enumerate(found.outputs):
        if row.name in failing & around.errors.keys():
            if around.holds(tolerance):
                detail = around.differences[row.name].describe()
                found.outputs[index] = replace(row, error=around.errors[row.name], snr=None, detail=detail, as_set=None)
            else:
                found.outputs[index] = replace(row, detail=f"is wrong: {around.describe(tolerance)}", as_set=None)
    found.notices.append(f"{one.name} was made to follow the choices of {other.name}, which may swap near ties.")


def _recorded(samples: Iterable[Mapping[str, Array]], fed: list[Mapping[str, Array]]) -> Iterator[Mapping[str, Array]]:
    for feeds in samples:
        fed.append(dict(feeds))
        yield fed[-1]


def _open(path: Path, name: str, shapes: Mapping[str, Sequence[int]], setup: _Setup) -> ComparedRunner:
    setup.read |= {path: "one side of the comparison", manifest_path(path): "a manifest"}
    if path.suffix.lower() == ".loadable":
        raise SurgeryError(
            f"{name} is a standalone loadable, which only cuDLA can run. Check it with 'surgery infer', or build an "
            "engine of the same model with 'surgery build --no-standalone', and compare that."
        )
    if path.is_dir() or path.suffix.lower() == ".json":
        (runner, results), *others = read_outputs(path).items()
        if others:
            setup.notices.append(f"{name} holds {count(len(others) + 1, 'run')}, and the first is used: {runner}.")
        setup.tolerance = max(setup.tolerance, IN_FP16 * runner.startswith("trt"))
        if path.name.endswith(OUTPUTS):
            _apply_manifest(path.with_name(path.name.removesuffix(OUTPUTS) + ".onnx"), setup)
        return SavedRunner(name, results)
    if _is_engine(path):
        setup.tolerance = max(setup.tolerance, IN_FP16)  # an engine's precision is not known
        _apply_manifest(path.with_suffix(".onnx"), setup)
        engine = load_engine(path)
        setup.opt_shapes |= engine.opt_shapes
        return EngineRunner(name, engine.runner, engine.inputs, engine.outputs)
    return _model(path, name, shapes, setup)


def _is_engine(path: Path) -> bool:
    if path.suffix.lower() in _ENGINE_SUFFIXES:
        return True
    with contextlib.suppress(OSError):  # loading it as a model reports the error
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) in _ENGINE_STARTS
    return False


def _model(path: Path, name: str, shapes: Mapping[str, Sequence[int]], setup: _Setup) -> ModelRunner:
    source = load_source(path)
    setup.read |= {file.path: "a model's weights" for file in source.sidecars.values()}
    prepare(source.model, {}, Observer())
    if pinned_shapes := {v.name: shapes[v.name] for v in dynamic_inputs(source.model) if v.name and v.name in shapes}:
        prepare(source.model, pinned_shapes, Observer())
    snapshot, after = Snapshot.of(source.model), after_choices(source.model.graph)
    setup.chosen.update(value.name or "" for value in source.model.graph.outputs if value in after)
    setup.tolerance = max(setup.tolerance, rounding_tolerance(source.model))
    try:
        needs = read_build_needs(source)
    except SurgeryError as problem:
        needs = None
        setup.notices.append(f"The manifest is ignored. {problem}")
    if needs is not None:
        _apply_manifest(needs.whole or path, setup)
        if (int8 := read_quantization(source, needs)) is not None:
            setup.notices.append(f"{name} has a calibration cache, so INT8 is simulated with its scales.")
            snapshot = with_qdq(snapshot, int8, setup.target or needs.target)
    setup.stubs = setup.stubs or Stubs.of(runnable(snapshot), noise=False)
    return ModelRunner(name, snapshot, setup.stubs)


def _apply_manifest(model: Path, setup: _Setup) -> None:
    """Applies the tolerances that a converted model's manifest records, to that model or to its engine."""
    if (manifest := Manifest.if_readable(model)) is None:
        return
    checks, golden = manifest.verification.checks, manifest.golden
    setup.adapted_io |= manifest.io is not None
    errors = (error for each in checks for error in (each.tolerance, *each.own_rounding.values()))
    setup.tolerance = max([setup.tolerance, *errors])
    setup.chosen.update(manifest.verification.chosen_outputs, golden.chosen_outputs if golden else ())
    choices = (choice for check in checks for choice in check.choices.values())
    swapped = sum(choice.get("differing", 0) / max(choice.get("members", 1), 1) for choice in choices)
    setup.set_share = max(setup.set_share, min(_TIE_MARGIN * swapped, _MAX_SET_SHARE))
    if manifest.int8 is not None:
        simulated = manifest.int8.simulation.snr.values() if manifest.int8.simulation else ()
        setup.min_snr = round(min([USUAL_SNR, *(snr - _SNR_MARGIN for snr in simulated)]), 1)


def _samples(
    sides: Sequence[ComparedRunner], dataset: Dataset | None, shapes: Mapping[str, Sequence[int]]
) -> tuple[str, Iterator[Mapping[str, Array]]]:
    running = [side.inputs for side in sides if side.inputs is not None]
    saved = [side for side in sides if isinstance(side, SavedRunner)]
    if not running:
        return "saved results", iter([{}] * len(saved[0].results))
    inputs = [_with_static_shape(spec, running[-1], shapes.get(spec.name)) for spec in running[0]]
    if dataset is not None:
        return "data", dataset.read(inputs)
    if saved:
        raise SurgeryError(f"{saved[0].name} holds results. Give the inputs that it was made from with --data.")
    return "noise", noise(inputs)


def _with_static_shape(spec: Input, others: Sequence[Input], pinned: Sequence[int] | None) -> Input:
    """Gives a dynamic input the requested shape, or else the shape that the other side has."""
    other = next((each.shape for each in others if each.name == spec.name or len(others) == 1), None)
    sizes = pinned or (other.numpy() if other is not None and other.is_static() else None)
    return Input(spec.name, spec.dtype, ir.Shape(sizes)) if sizes is not None and fits(spec.shape, sizes) else spec
