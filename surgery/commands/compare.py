"""What `compare` finds for two files: models, engines, or the outputs that Polygraphy saved."""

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
from surgery.verify.contrast import Bound, Contrast, Row, contrast
from surgery.verify.exchange import encode_inputs, encode_outputs, read_outputs
from surgery.verify.own_rounding import MOST_IN_FP32
from surgery.verify.sets import LEAST_SHARE
from surgery.verify.sides import EngineSide, ModelSide, SavedSide, Side
from surgery.verify.verifier import EXACT, IN_FP16, rounding_tolerance

_ENGINE_STARTS, _ENGINE_SUFFIXES = (b"ftrt", b"ptrt", b"vtrt"), (".engine", ".plan", ".trt")
_OTHER_DATA = 6.0  # decibels that other samples may cost, against those of the simulation
_OTHER_TIES, _MOST_SET_SHARE = 2, 0.25  # an engine may swap so many times the members that verification saw swapped


@dataclass(frozen=True)
class Compared:
    first: str
    second: str
    data: str  # "data", "noise", or "saved results"
    bound: Bound
    found: Contrast
    files: list[Path] = field(default_factory=list)

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.found.outputs if not self.bound.holds(row)]

    @property
    def first_divergence(self) -> Row | None:
        """Only where an output differs: an inner tensor may be noisy, and do no harm."""
        return next((row for row in self.found.layers if not self.bound.holds(row)), None) if self.failures else None

    def summary(self) -> dict[str, Any]:
        def rows(each: Iterable[Row]) -> list[dict[str, Any]]:  # JSON has no infinity
            plain = (asdict(row) | {"passed": self.bound.holds(row)} for row in each)
            return [row | {"error": row["error"] if math.isfinite(row["error"]) else None} for row in plain]

        found, diverges = self.found, self.first_divergence
        about = {"passed": not self.failures, "first": self.first, "second": self.second, "data": self.data}
        tables = {"outputs": rows(found.outputs), "layers": rows(found.layers), "notices": found.notices}
        return (
            about
            | {"samples": found.samples, **asdict(self.bound), "first_divergence": diverges and diverges.name}
            | tables
        )


@dataclass
class _Opened:
    """What the two files say of the comparison."""

    notices: list[str] = field(default_factory=list)
    tolerance: float = EXACT
    min_snr: float | None = None
    restated: bool = False
    target: Target | None = None  # in place of a manifest's
    stubs: Stubs | None = None
    tuned: dict[str, Sequence[int]] = field(default_factory=dict)  # the sizes for noise, where an engine has a range
    read: dict[Path, str] = field(default_factory=dict)
    chosen: set[str] = field(default_factory=set)  # the outputs that follow a choice, such as TopK
    set_share: float = LEAST_SHARE


def compare_files(
    first: str | os.PathLike[str], second: str | os.PathLike[str], *, data: str | Data | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None, layers: bool = False, tolerance: float | None = None,
    min_snr: float | None = None, save_inputs: str | None = None, save_outputs: str | None = None,
    target: str | None = None, observer: Observer | None = None,
) -> Compared:  # fmt: skip
    """The first is taken to be right. The files are saved whether or not the two agree."""
    observer, shapes = observer or Observer(), shapes or {}
    opened = _Opened(target=None if target is None else load_target(target))
    if not all(math.isfinite(bound) for bound in (tolerance, min_snr) if bound is not None):
        raise SurgeryError("A tolerance or a signal-to-noise must be a finite number. Give one.")
    paths = [as_path(os.fspath(path).rstrip("/") or "/") for path in (first, second)]
    names = [str(shown(path)) for path in paths]
    names[1] += " (again)" * (names[0] == names[1])
    saves = {role: as_path(path) for role, path in (("the inputs", save_inputs), ("the outputs", save_outputs)) if path}
    dataset = None if data is None else Dataset(data)
    if dataset is not None and dataset.notice:
        opened.notices.append(dataset.notice)
    observer.working("Loading")
    one, other = sides = [_open(path, name, shapes, opened) for path, name in zip(paths, names, strict=True)]
    check_distinct(saves, opened.read | dict.fromkeys(dataset.files if dataset else (), "the data"))
    for path in saves.values():
        check_destination(path)
    if strangers := shapes.keys() - {spec.name for side in sides for spec in side.inputs or ()}:
        raise SurgeryError(f"A shape is given for {listing(map(repr, strangers))}, which is not an input. Correct it.")
    one.reshapes = other.reshapes = opened.restated
    if tolerance is None and min_snr is None:
        min_snr = opened.min_snr
    bound = Bound(opened.tolerance if tolerance is None else tolerance, min_snr, opened.set_share)
    lossy = bound.tolerance > MOST_IN_FP32 or min_snr is not None
    if min_snr is not None and dataset is None and any(side.inputs for side in sides):
        opened.notices.append("INT8 scales are for real samples, so noise says little of it. Give --data.")
    if layers and not all(isinstance(side, ModelSide) for side in sides):
        opened.notices.append("An engine or a saved run shows only the tensors that were marked as its outputs.")

    fed: list[Mapping[str, Array]] = []
    runs: dict[str, list[Mapping[str, Any]]] = {name: [] for name in names}

    def keep(*results: Mapping[str, Any]) -> None:
        for side, each in zip(sides, results, strict=True):
            runs[side.name].append(each if layers else {name: each[name] for name in side.outputs if name in each})

    with contextlib.closing(dataset) if dataset else contextlib.nullcontext():
        draw = functools.partial(_samples, sides, dataset, shapes if dataset else {**opened.tuned, **shapes})
        kind, samples = draw()
        found = contrast(
            one, other, _noted(samples, fed) if save_inputs else samples, bound, layers=layers,
            keep=keep if save_outputs else None, progress=lambda done: observer.working("Comparing", done),
            chosen=opened.chosen if lossy else (),
        )  # fmt: skip
        if isinstance(one, ModelSide) and isinstance(other, ModelSide) and min_snr is None:
            _judge_around_choices(found, one, other, draw, bound, opened.chosen)
    found.notices[:0] = opened.notices
    if saves:
        write_files(
            {path: encode_inputs(fed) if role == "the inputs" else encode_outputs(runs) for role, path in saves.items()}
        )
    return Compared(names[0], names[1], kind, bound, found, list(saves.values()))


def _judge_around_choices(
    found: Contrast, one: ModelSide, other: ModelSide, draw: Callable[[], tuple[str, Iterator[Mapping[str, Array]]]],
    bound: Bound, chosen: Collection[str],
) -> None:  # fmt: skip
    """Two models show what comes before their choices, so outputs that differ are judged as verification does it."""
    doubted = {row.name for row in found.outputs if row.name in chosen and row.other and row.error > bound.tolerance}
    if not doubted:
        return
    samples, tolerance = enumerate(draw()[1]), bound.tolerance
    around = compare_around_choices(
        one.snapshot, [other.snapshot], samples, one.stubs, tolerance, lossy=tolerance > EXACT
    )
    if around is None or any(around.differences[name].mismatch for name in doubted & around.errors.keys()):
        return
    for index, row in enumerate(found.outputs):
        if row.name in doubted & around.errors.keys():
            if around.holds(tolerance):
                detail = around.differences[row.name].describe()
                found.outputs[index] = replace(row, error=around.errors[row.name], snr=None, detail=detail, as_set=None)
            else:
                found.outputs[index] = replace(row, detail=f"is wrong: {around.describe(tolerance)}", as_set=None)
    found.notices.append(f"{one.name} was made to follow the choices of {other.name}, which may swap near ties.")


def _noted(samples: Iterable[Mapping[str, Array]], fed: list[Mapping[str, Array]]) -> Iterator[Mapping[str, Array]]:
    for feeds in samples:
        fed.append(dict(feeds))
        yield fed[-1]


def _open(path: Path, name: str, shapes: Mapping[str, Sequence[int]], opened: _Opened) -> Side:
    opened.read |= {path: "one side of the comparison", manifest_path(path): "a manifest"}
    if path.suffix.lower() == ".loadable":
        raise SurgeryError(
            f"{name} is a standalone loadable, which only cuDLA can run. Build an engine of the same model with "
            "'surgery build --no-standalone', and compare that."
        )
    if path.is_dir() or path.suffix.lower() == ".json":
        (runner, results), *others = read_outputs(path).items()
        if others:
            opened.notices.append(f"{name} holds {count(len(others) + 1, 'run')}, and the first is taken: {runner}.")
        opened.tolerance = max(opened.tolerance, IN_FP16 * runner.startswith("trt"))
        if path.name.endswith(OUTPUTS):
            _follow(path.with_name(path.name.removesuffix(OUTPUTS) + ".onnx"), opened)
        return SavedSide(name, results)
    if _is_engine(path):
        opened.tolerance = max(opened.tolerance, IN_FP16)  # it does not say in what it computes
        _follow(path.with_suffix(".onnx"), opened)
        engine = load_engine(path)
        opened.tuned |= engine.tuned
        return EngineSide(name, engine.runner, engine.inputs, engine.outputs)
    return _model(path, name, shapes, opened)


def _is_engine(path: Path) -> bool:
    if path.suffix.lower() in _ENGINE_SUFFIXES:
        return True
    with contextlib.suppress(OSError):  # loading it as a model says what is wrong
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) in _ENGINE_STARTS
    return False


def _model(path: Path, name: str, shapes: Mapping[str, Sequence[int]], opened: _Opened) -> ModelSide:
    source = load_source(path)
    opened.read |= {file.path: "a model's weights" for file in source.sidecars.values()}
    prepare(source.model, {}, Observer())
    if pins := {v.name: shapes[v.name] for v in dynamic_inputs(source.model) if v.name and v.name in shapes}:
        prepare(source.model, pins, Observer())
    snapshot, after = Snapshot.of(source.model), after_choices(source.model.graph)
    opened.chosen.update(value.name or "" for value in source.model.graph.outputs if value in after)
    opened.tolerance = max(opened.tolerance, rounding_tolerance(source.model))
    try:
        needs = read_build_needs(source)
    except SurgeryError as problem:
        needs = None
        opened.notices.append(f"The manifest is ignored. {problem}")
    if needs is not None:
        _follow(needs.whole or path, opened)
        if (int8 := read_quantization(source, needs)) is not None:
            opened.notices.append(f"{name} is run as its calibration cache would have it: INT8 is simulated.")
            snapshot = with_qdq(snapshot, int8, opened.target or needs.target)
    opened.stubs = opened.stubs or Stubs.of(runnable(snapshot), noise=False)
    return ModelSide(name, snapshot, opened.stubs)


def _follow(model: Path, opened: _Opened) -> None:
    """Holds a converted model, or its engine, to the tolerances that its manifest records."""
    if (manifest := Manifest.if_readable(model)) is None:
        return
    checks, golden = manifest.verification.checks, manifest.golden
    opened.restated |= manifest.io is not None
    opened.tolerance = max(
        [opened.tolerance, *(e for each in checks for e in (each.tolerance, *each.own_rounding.values()))]
    )
    opened.chosen.update(manifest.verification.chosen_outputs, golden.chosen_outputs if golden else ())
    choices = (choice for check in checks for choice in check.choices.values())
    swapped = sum(choice.get("differing", 0) / max(choice.get("members", 1), 1) for choice in choices)
    opened.set_share = max(opened.set_share, min(_OTHER_TIES * swapped, _MOST_SET_SHARE))
    if manifest.int8 is not None:
        simulated = manifest.int8.simulation.snr.values() if manifest.int8.simulation else ()
        opened.min_snr = round(min([USUAL_SNR, *(snr - _OTHER_DATA for snr in simulated)]), 1)


def _samples(
    sides: Sequence[Side], dataset: Dataset | None, shapes: Mapping[str, Sequence[int]]
) -> tuple[str, Iterator[Mapping[str, Array]]]:
    running = [side.inputs for side in sides if side.inputs is not None]
    saved = [side for side in sides if isinstance(side, SavedSide)]
    if not running:
        return "saved results", iter([{}] * len(saved[0].results))
    inputs = [_narrowed(spec, running[-1], shapes.get(spec.name)) for spec in running[0]]
    if dataset is not None:
        return "data", dataset.read(inputs)
    if saved:
        raise SurgeryError(f"{saved[0].name} holds results. Give the inputs that it was made from with --data.")
    return "noise", noise(inputs)


def _narrowed(spec: Input, others: Sequence[Input], pinned: Sequence[int] | None) -> Input:
    """A dynamic input takes the shape that was asked for, or else the one that the other side has."""
    other = next((each.shape for each in others if each.name == spec.name or len(others) == 1), None)
    sizes = pinned or (other.numpy() if other is not None and other.is_static() else None)
    return Input(spec.name, spec.dtype, ir.Shape(sizes)) if sizes is not None and fits(spec.shape, sizes) else spec
