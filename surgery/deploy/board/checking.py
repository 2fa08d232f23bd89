"""Compares an engine's outputs with the simulation, allowing for as much as rounding itself changes them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from surgery.deploy.board.jobs import Tensors
from surgery.deploy.planning import BuildUnit
from surgery.deploy.simulation import rounding_probe
from surgery.dla.devices import is_quantized
from surgery.errors import SurgeryError
from surgery.graph.choices import after_choices
from surgery.graph.constants import HALVES, Array
from surgery.graph.cutting import tensors_by_name
from surgery.graph.snapshot import Snapshot
from surgery.runtime.runner import Probe, open_runner, outputs, runnable
from surgery.runtime.session import RunError
from surgery.runtime.stubs import Stubs
from surgery.verify.metric import Difference
from surgery.verify.sets import as_sets
from surgery.verify.verifier import IN_FP16

# Hardware rounds in another order than the simulation, so its error is of the size of the simulation's own, but not
# the same. The floors allow for what the simulation lacks, such as the DLA's tables for Sigmoid and Softmax.
_TIMES_THE_ROUNDING = 3
_PEAK_FLOOR, _RMS_FLOOR = 0.02, 0.005  # twice these in INT8


@dataclass(frozen=True)
class Deviation:
    """How far one output is from the simulation, on its worst sample."""

    output: str
    sample: int
    error: float  # the largest difference, over the output's scale
    excess: float  # above 1, rounding does not explain it
    is_certain: bool = True  # it is not, after a choice, a random op or a plugin

    @property
    def is_suspect(self) -> bool:
        return self.excess > 1

    @property
    def is_wrong(self) -> bool:
        """Whether it also fails the tolerance that verification gives FP16."""
        return self.is_suspect and self.is_certain and self.error > IN_FP16

    def describe(self) -> str:
        if self.error == math.inf:
            return "has infinity, NaN or a shape that the simulation has not"
        return f"is off by {self.error:.2g} of its scale"


def deviations(unit: BuildUnit, samples: Sequence[Tensors], found: Sequence[Tensors]) -> dict[str, Deviation]:
    """An output that cannot be simulated is suspect."""
    model, plan = unit.model, unit.plan
    probe = rounding_probe(model, plan.target, plan.int8, plan.fp32_nodes, on_dla=plan.use_dla)
    rounded, exact = _run(model, probe, samples, HALVES), _run(model, outputs, samples, {ir.DataType.BFLOAT16})
    chosen, slack = after_choices(model.graph), 2 if plan.int8 or is_quantized(model) else 1
    is_random, worst = bool(Stubs.of(model, noise=False).random), {}
    for value in model.graph.outputs:
        name, each_sample = value.name or "", []
        for number, (wants, alternatives, gots) in enumerate(zip(rounded, exact, found, strict=True)):
            if name not in wants:
                each_sample.append(Deviation(name, number, 0, math.inf, is_certain=False))
                continue
            want, got = np.asarray(wants[name]), gots[name]
            got = got.reshape(want.shape) if got.size == want.size else got
            error, excess = _apart(want, np.asarray(alternatives[name]), got, slack)
            if value in chosen and (overlap := as_sets(want, got, IN_FP16)) and overlap.holds(IN_FP16):
                error, excess = min(error, overlap.share), 0
            each_sample.append(Deviation(name, number, error, excess, not (is_random or value in chosen)))
        worst[name] = max(each_sample, key=lambda each: (each.is_wrong, each.excess))
    return worst


def _apart(rounded: Array, exact: Array, got: Array, slack: float) -> tuple[float, float]:
    """Returns the peak error, and the excess. Hardware that rounds less than the simulation is not wrong."""
    errors = _errors(rounded, got)
    rounding = np.nan_to_num(_errors(exact, rounded), posinf=0)
    allowed = _TIMES_THE_ROUNDING * rounding + slack * np.array([_PEAK_FLOOR, _RMS_FLOOR])
    return float(errors[0]), float((np.fmin(errors, _errors(exact, got)) / allowed).max())


def _errors(want: Array, got: Array) -> Array:
    """Returns the peak error and the RMS error, each relative to the expected values."""
    (difference := Difference()).add(want, got)
    if (peak := difference.worst()[0]) == math.inf or want.dtype.kind != "f":
        return np.array([peak, 0])
    finite = np.isfinite(want)
    want, got = want[finite].astype(np.float64), got[finite]
    return np.array([peak, np.linalg.norm(want - got) / (np.linalg.norm(want) or math.sqrt(max(want.size, 1)))])


def simulated_tensors(model: ir.Model, names: Collection[str], feeds: Tensors) -> Tensors:
    """Returns those of the model's tensors that have these names, and that can be computed."""

    def named(copy: ir.Model, *_: object) -> dict[str, ir.Value]:
        return {name: value for name, value in tensors_by_name(copy.graph).items() if name in names}

    return _run(model, named, [feeds], HALVES)[0]


def _run(model: ir.Model, probe: Probe, samples: Sequence[Tensors], rounded: Collection[ir.DataType]) -> list[Tensors]:
    snapshot = Snapshot.of(model)
    try:
        with open_runner(
            snapshot, Stubs.of(runnable(snapshot), noise=False), probe, rounded=frozenset(rounded)
        ) as runner:
            return list(runner.run_each(samples))
    except RunError as problem:
        raise SurgeryError(f"ONNX Runtime cannot simulate the engine: {problem}. Give --data or --no-verify.") from None
