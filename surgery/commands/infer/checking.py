"""Checks a session against the golden files, with the tolerances of the check that the conversion printed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surgery.commands.application import widened
from surgery.commands.compare import compare_files
from surgery.deploy.companions import INPUTS, OUTPUTS, beside, manifest_path
from surgery.deploy.converted import Converted
from surgery.deploy.manifest import COPY_BOTH, unreadable
from surgery.deploy.session import Session
from surgery.errors import SurgeryError
from surgery.graph.constants import Array
from surgery.graph.scratch import scratch_errors, scratch_folder
from surgery.graph.shapes import show
from surgery.inference.onnx_runtime import in_its_form
from surgery.storage.arrays import json_samples
from surgery.storage.transaction import file_sha256
from surgery.verify.exchange import Results, bounds_in, encode_outputs, read_outputs


@dataclass(frozen=True)
class GoldenCheck:
    samples: int
    tolerance: float
    failures: list[str]  # a phrase for each output that differs


def _golden_files(converted: Converted) -> tuple[Path, Path]:
    """Returns the files of the inputs and of the outputs, after checking that they are this conversion's."""
    model, manifest = converted.path, converted.manifest
    if manifest.golden is None:
        raise SurgeryError(f"{model.name} has no golden files. Convert it with --golden.")
    for suffix in (INPUTS, OUTPUTS):
        if not (path := beside(model, suffix)).is_file():
            raise SurgeryError(f"{path} is missing. Copy it along with the model, or leave the golden check out.")
        if suffix in manifest.companions and manifest.companions[suffix] != file_sha256(path):
            raise SurgeryError(f"{path} was not written with {model.name}. {COPY_BOTH}")
    return beside(model, INPUTS), beside(model, OUTPUTS)


def golden_inputs(path: Path, converted: Converted) -> list[dict[str, Array]]:
    """Returns the golden inputs as a session takes them. The file has the engine's shapes and types."""
    inputs, samples = converted.deployment.inputs, json_samples(path)
    return [{each.name: in_its_form(np.asarray(feeds[each.name]), each) for each in inputs} for feeds in samples]


def check_against_golden(converted: Converted, session: Session) -> tuple[GoldenCheck, dict[str, Array]]:
    """Returns the result, and the first sample's inputs, with which the session can be timed."""
    (inputs, path), golden = _golden_files(converted), converted.manifest.golden
    assert golden is not None
    try:
        tolerance, absolute = bounds_in(golden.command)
    except (ValueError, IndexError) as problem:
        raise unreadable(manifest_path(converted.path), problem) from None
    expected, samples = next(iter(read_outputs(path).values())), golden_inputs(inputs, converted)
    found = [_shaped_like(wants, widened(session.run(feeds))) for feeds, wants in zip(samples, expected, strict=True)]
    failures = _by_slices(path, found, tolerance) if absolute is None else _apart(expected, found, tolerance, absolute)
    return GoldenCheck(len(found), tolerance, list(failures)), samples[0]


def _shaped_like(wants: Mapping[str, Array], gots: Mapping[str, Array]) -> dict[str, Array]:
    return {name: x.reshape(wants[name].shape) if x.size == wants[name].size else x for name, x in gots.items()}


def _by_slices(golden: Path, found: Results, tolerance: float) -> Sequence[str]:
    with scratch_folder() as folder:
        with scratch_errors():
            (folder / "results.json").write_bytes(encode_outputs({"session": found}))
        compared = compare_files(golden, folder / "results.json", tolerance=tolerance)
    return [f"'{row.name}' {row.detail}" for row in compared.failures]


def _apart(expected: Results, found: Results, relative: float, absolute: Mapping[str, float]) -> Iterator[str]:
    """Judges each element by itself, as Polygraphy does."""
    for name in expected[0]:
        for want, got in ((wants[name], gots[name]) for wants, gots in zip(expected, found, strict=True)):
            if want.shape != got.shape:
                yield f"'{name}' is {show(got.shape)}, not {show(want.shape)}"
                break
            bound = absolute.get(name, absolute.get("", 0))
            is_close = np.isclose(got.astype(float), want.astype(float), relative, bound, equal_nan=True)
            if not is_close.all():
                yield f"'{name}' has {np.count_nonzero(~is_close)} of its {want.size} values out of tolerance"
                break
