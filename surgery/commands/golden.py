"""Compares a run's result with its reference again, for the golden files and for the report's per-layer errors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surgery.deploy.companions import INPUTS, OUTPUTS
from surgery.dla.io import AdaptedTensor
from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing
from surgery.graph.choices import after_choices
from surgery.graph.constants import Array
from surgery.graph.snapshot import Snapshot
from surgery.pipeline.result import Result
from surgery.quant.outcome import with_qdq
from surgery.runtime.runner import runnable
from surgery.runtime.stubs import Stubs
from surgery.verify.comparator import Bound, Keep, RunnerComparison, compare_runners
from surgery.verify.exchange import (
    absolute_tolerances,
    check_command,
    compare_commands,
    encode_inputs,
    encode_outputs,
    hides_small_values,
    set_error,
    slice_error,
    slice_tolerance,
)
from surgery.verify.own_rounding import MOST_IN_FP32
from surgery.verify.runners import ModelRunner
from surgery.verify.verifier import IN_FP16, rounding_tolerance

_RESULTS = ".board.json"  # the engine's outputs, as the check saves them
_IN_TF32 = 5e-3  # by default TensorRT multiplies FP32 numbers in TF32, with a 10-bit mantissa


@dataclass(frozen=True)
class Golden:
    inputs: bytes
    outputs: bytes
    relative: float
    absolute: dict[str, float]  # by output
    coarse: list[str]  # the outputs that a single tolerance cannot check, such as boxes beside scores
    chosen: list[str]  # those of them that follow a choice, such as TopK, and are compared as sets
    error: float  # of the result itself, with each slice of an output on its own scale

    def check(self, stem: str, target: Target) -> tuple[str, list[str]]:
        """Returns the shell command that checks the engine, and the notices that go with it."""
        files = f"{stem}.engine", stem + INPUTS, stem + OUTPUTS
        if not self.coarse:
            return check_command(*files, self.relative, self.absolute), []
        tolerance, results = slice_tolerance(self.error, self.relative), stem + _RESULTS
        run, compare = compare_commands(*files, results, tolerance)
        notices = []
        if not target.runs_surgery:
            notices.append(
                f"Polygraphy alone cannot check {listing(map(repr, self.coarse))}, and dla-surgery needs a later "
                f"Python than {target.name} has. Run the golden check up to its '&&' on the board, copy {results} to "
                "the folder of the model on this machine, and run the rest here."
            )
        if self.error > tolerance:
            notices.append(
                f"Even in simulation, the result is off by {self.error:.2g} in part of an output, so its engine "
                "is likely to fail the golden check. Keep the last layers out of INT8."
            )
        return f"{run} && {compare}", notices


def against_the_reference(
    result: Result, target: Target, *, layers: bool, keep: Keep | None = None
) -> RunnerComparison:
    """Compares the result with its reference, on the samples in its trace. INT8 is simulated."""
    assert result.trace is not None
    snapshot, reference = Snapshot.of(result.model), result.trace.reference
    if result.int8 is not None and not result.int8.explicit:
        snapshot = with_qdq(snapshot, result.int8, target)
    stubs = Stubs.of(runnable(reference), noise=False)
    sides = ModelRunner("the original", reference, stubs), ModelRunner("the result", snapshot, stubs)
    for side in sides:
        side.reshapes = True
    return compare_runners(*sides, result.trace.samples, Bound(float("inf")), layers=layers, keep=keep)


def golden_of(result: Result, target: Target) -> Golden:
    """Returns the original's inputs and outputs, in the types and shapes that the engine uses."""
    assert result.trace is not None
    names = [value.name or "" for value in result.model.graph.outputs]
    expected: list[dict[str, Array]] = []
    seen: list[dict[str, Array]] = []

    def keep(wants: Mapping[str, Any], gots: Mapping[str, Any]) -> None:
        if odd := [n for n in names if not all(np.asarray(each.get(n)).dtype.kind in "fiub" for each in (wants, gots))]:
            raise SurgeryError(
                f"There can be no golden output for {listing(odd)}: a plugin op computes it, or it is not numeric. "
                "Turn golden off."
            )
        seen.append({name: gots[name] for name in names})
        alike = (name for name in names if wants[name].size == gots[name].size)  # NMS may find another number of boxes
        expected.append({name: wants[name] for name in names} | {n: wants[n].reshape(gots[n].shape) for n in alike})

    against_the_reference(result, target, layers=False, keep=keep)
    checks = result.verification.checks if result.verification else ()
    least = IN_FP16 if target.dla is not None or result.int8 is not None else _IN_TF32
    relative = max(least, rounding_tolerance(result.model), *(check.tolerance for check in checks))
    after = after_choices(result.model.graph)
    chosen = [value.name or "" for value in result.model.graph.outputs if value in after]
    plain = [{name: each[name] for name in names if name not in chosen} for each in expected]
    tolerances = absolute_tolerances(plain, seen, relative)
    coarse = chosen + [name for name, bound in tolerances.items() if hides_small_values(plain, name, relative, bound)]
    errors = [slice_error(plain, seen, name) for name in tolerances] if coarse else []
    errors += [set_error(expected, seen, name) for name in chosen] if result.int8 is not None else []
    relative = max(relative, 2 * MOST_IN_FP32) if chosen else relative  # `compare` allows for ties only above that
    files = encode_inputs(golden_inputs(result)), encode_outputs({"golden": expected})
    return Golden(*files, relative, tolerances, coarse, chosen, max(errors, default=0))


def golden_inputs(result: Result) -> list[dict[str, Array]]:
    """Returns the samples of a result's trace, in the types and shapes that its engine takes."""
    assert result.trace is not None
    dtypes = {value.name: value.dtype for value in result.model.graph.inputs}
    adapted = {each.name: each for each in result.ports.inputs} if result.ports else {}

    def fed(name: str, array: Array) -> Array:
        if name in adapted:
            return _adapt(array, adapted[name])
        dtype = dtypes[name]
        return array.astype(dtype.numpy()) if dtype is not None and dtype.name in ("FLOAT", "FLOAT16") else array

    return [{name: fed(name, feeds[name]) for name in map(str, dtypes)} for feeds in result.trace.samples]


def _adapt(array: Array, tensor: AdaptedTensor) -> Array:
    """Returns the array as the engine takes it, except that Polygraphy has no BF16 and cannot scale floats to INT8."""
    dtype = tensor.model.dtype if tensor.engine.dtype == "int8" else tensor.engine.dtype
    return (array if dtype == "bfloat16" else array.astype(dtype)).reshape(tensor.engine.shape or array.shape)
