"""Verifies a sequence of passes, and names the one at fault.

The model is compared with the reference before each approximate pass and at the end. Exact passes that follow an
approximate one, or that work on half precision or Q/DQ, are also compared with the model that they were given, with no
rounding to FP16 or INT8. So an exact pass is held to the exact tolerance, and a type's allowance cannot hide its fault.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace

import onnx_ir as ir

from surgery.data.samples import Samples
from surgery.errors import VerificationError, listing
from surgery.graph.choices import after_choices
from surgery.graph.nodes import QUANTIZERS, is_op, walk
from surgery.graph.snapshot import Snapshot
from surgery.report import Observer
from surgery.runtime.ranges import RangeCollector
from surgery.verify.choices import compare_around_choices
from surgery.verify.comparison import Comparison
from surgery.verify.divergence import first_divergence
from surgery.verify.own_rounding import MOST_IN_FP32, explain_by_rounding, half_constants, in_fp32
from surgery.verify.record import Check, Verification
from surgery.verify.reference import Reference
from surgery.verify.unquantized import can_be_unquantized, unquantized

EXACT = 1e-4
IN_FP16 = 0.05
_BY_TYPE = {ir.DataType.FLOAT16: IN_FP16, ir.DataType.BFLOAT16: 0.25}
_QUANTIZED = 0.05  # the last bit of a float can move a quantized value by a whole level
_SCREENING, _MANY_VALUES = 8, 1000  # a trial runs on 8 of the worst samples first, or 1 if it has many values


@dataclass(frozen=True)
class _Step:
    name: str
    snapshot: Snapshot
    tolerance: float
    fix: str
    exact: bool


def rounding_tolerance(model: ir.Model) -> float:
    """Returns the error that the model's own types explain."""
    types = {value.dtype for node in walk(model.graph) for value in node.outputs}
    least = _QUANTIZED if any(is_op(n, "DynamicQuantizeLinear", *QUANTIZERS) for n in walk(model.graph)) else EXACT
    return max(least, *(error * (dtype in types) for dtype, error in _BY_TYPE.items()))


class Verifier:
    def __init__(self, observer: Observer, *, real_data: bool, tolerance: float | None = None) -> None:
        self.result = Verification("data" if real_data else "noise")
        self._observer, self._real_data, self._override = observer, real_data, tolerance
        self._reference: Reference | None = None
        self._steps: list[_Step] = []
        self._checked = 0
        self._passed: tuple[Snapshot, Comparison] | None = None  # the latest model that passed on all the samples
        self._failed: Comparison | None = None  # the latest trial that failed on all the samples
        self._tolerance = EXACT
        self._stays_quantized = False  # whether some snapshot has an integer rounding that cannot be taken out
        self._task = ""

    def close(self) -> None:
        if self._reference is not None:
            self._reference.close()

    def start(self, model: ir.Model, samples: Samples, ends: Samples | None = None) -> Samples:
        """Makes this model the reference, and returns the samples that it can run. `ends` are as in `Reference`."""
        self.close()
        self._working("Running the original")
        snapshot = Snapshot.of(model)
        reference = Reference(snapshot, samples, real_data=self._real_data, progress=self._progress, ends=ends)
        self._reference, self._steps, self._checked, self._passed, self._failed = reference, [], 0, None, None
        self._tolerance, chosen = rounding_tolerance(model), after_choices(model.graph)
        self._stays_quantized = self._tolerance > EXACT and not can_be_unquantized(model)
        self.result.samples, self.result.provider = len(reference), reference.provider
        self.result.chosen_outputs = [value.name or "" for value in model.graph.outputs if value in chosen]
        for note in reference.notes:
            self.leave_out(note)
        self.result.unproven_outputs |= reference.unproven
        for name, why in reference.unproven.items():
            self.leave_out(
                f"Output '{name}' {why} on every sample, in the original too, so it proves nothing. "
                "Give samples that make it vary with --data."
            )
        return reference.given

    def record(self, name: str, model: ir.Model, fix: str, allowed_error: float | None = None) -> None:
        """Keeps a snapshot of a pass's result. An exact pass has no `allowed_error`. `fix` is shown if it fails."""
        self._tolerance = max(self._tolerance, allowed_error or 0.0, rounding_tolerance(model))
        tolerance, exact = self._effective(self._tolerance), allowed_error is None
        self._stays_quantized |= self._tolerance > EXACT and not can_be_unquantized(model)
        self._steps.append(_Step(name, Snapshot.of(model), tolerance, fix, exact))

    def check(self, collector: RangeCollector | None = None) -> None:
        """Compares the latest snapshot with the reference, if that is not done yet. A `collector` shares the runs."""
        reference = self._reference
        assert reference is not None
        if self._checked == len(self._steps):
            return
        last, new = self._steps[-1], self._steps[self._checked :]
        self._working(f"Verifying after {last.name}")
        if (
            self._passed is not None
            and last.snapshot.is_same(self._passed[0])
            and self._passed[1].holds(last.tolerance)
        ):
            found = self._passed[1]
        else:
            found = self._judge(last.tolerance, last.snapshot, collector=collector)
        before = self._steps[self._checked - 1].snapshot if self._checked else reference.snapshot
        if not found.holds(last.tolerance):
            raise self._blame(reference, before, new, found, lambda step: self._judge(step.tolerance, step.snapshot))
        if not found.holds(EXACT):
            self._check_exactness(reference, before, new)
        self._checked, self._passed = len(self._steps), (last.snapshot, found)
        self._accept(found, [step.name for step in self._steps], last.tolerance)

    def trial(self, model: ir.Model) -> float:
        """Returns the error of a model that a pass may still improve, as a multiple of its tolerance (1 passes)."""
        self._working("Verifying the conversion" if self._failed is None else "Searching for nodes to keep in FP32")
        snapshot, tolerance = Snapshot.of(model), self._effective(max(self._tolerance, rounding_tolerance(model)))
        if self._failed is not None and (worst := _worst_samples(self._failed, tolerance)):
            screened = self._judge(tolerance, snapshot, only=worst, swaps=bool(self._failed.choices))
            if not screened.holds(tolerance):
                return screened.excess(tolerance)
        found = self._judge(tolerance, snapshot)
        if found.holds(tolerance):
            self._passed = snapshot, found
        else:
            self._failed = found
        return found.excess(tolerance)

    def check_chain(self, parts: Sequence[ir.Model]) -> None:
        """Runs the parts of the latest snapshot one after another, and checks them with that snapshot's tolerance."""
        self._working("Verifying the chain of parts")
        tolerance = self._effective(self._tolerance)
        found = self._judge(tolerance, *map(Snapshot.of, parts))
        if not found.holds(tolerance):
            raise VerificationError(
                f"Verification failed for the chain of parts: {found.describe(tolerance)}. Nothing was written. "
                "Do not split this model, and please report it."
            )
        self._accept(found, [*(step.name for step in self._steps), "split"], tolerance)

    def leave_out(self, sentence: str) -> None:
        if sentence not in self.result.left_out:
            self.result.left_out.append(sentence)
            self._observer.notice(sentence)

    def _effective(self, tolerance: float) -> float:
        return tolerance if self._override is None else self._override

    def _judge(
        self,
        tolerance: float,
        *chain: Snapshot,
        collector: RangeCollector | None = None,
        only: Collection[int] | None = None,
        swaps: bool = False,
    ) -> Comparison:
        """Compares a chain with the reference, allowing for swapped ties and for the reference's own rounding.

        If the model is known to have `swaps`, the plain comparison is not tried first.
        """
        reference = self._reference
        assert reference is not None
        # The latest model that is proven exact serves as the original, as its choices are named like the result's.
        proven = [step.snapshot for step in self._steps[: self._checked] if step.tolerance <= EXACT]
        original = proven[-1] if proven and tolerance > EXACT else reference.snapshot
        found = _around_choices(reference, chain, tolerance, original, only) if swaps else None
        found = found or _compare(reference, chain, tolerance, original=original, collector=collector, only=only)
        if tolerance <= EXACT and self._override is None:
            _explain(found, tolerance, MOST_IN_FP32, reference, reference.snapshot)
        return found

    def _check_exactness(self, reference: Reference, before: Snapshot, new: Sequence[_Step]) -> None:
        """Checks the latest exact passes with the exact tolerance, if the comparison with the reference was looser."""
        start = max((index + 1 for index, step in enumerate(new) if not step.exact), default=0)
        given = new[start - 1].snapshot if start else before
        tolerance = _QUANTIZED if self._stays_quantized else EXACT
        steps = [replace(step, tolerance=tolerance) for step in new[start:]]
        if not steps or self._override is not None or tolerance >= self._tolerance or steps[-1].snapshot.is_same(given):
            return
        kept = half_constants(given)

        def unrounded(snapshot: Snapshot) -> Snapshot:
            return in_fp32(snapshot) if self._stays_quantized else unquantized(in_fp32(snapshot))

        def opened(snapshot: Snapshot) -> contextlib.closing[Reference]:
            samples, real = reference.samples, self._real_data
            return contextlib.closing(Reference(unrounded(snapshot), samples, real_data=real, progress=self._progress))

        def judge(step: _Step) -> Comparison:
            found = _compare(base, [unrounded(step.snapshot)], tolerance)
            if found.holds(tolerance) or not (rounded := half_constants(step.snapshot) - kept):
                _explain(found, tolerance, MOST_IN_FP32, base, given, as_run=unrounded)
            elif found.holds(self._tolerance):
                with opened(step.snapshot) as own:
                    _explain(found, tolerance, self._tolerance, own, step.snapshot, rounded, unrounded)
            return found

        with opened(given) as base:
            if not (found := judge(steps[-1])).holds(tolerance):
                raise self._blame(base, given, steps, found, judge, unrounded)

    def _accept(self, found: Comparison, passes: list[str], tolerance: float) -> None:
        errors = found.errors
        own = {key: found.own_rounding[key] for key, error in errors.items() if error > tolerance}
        choices = {name: asdict(overlap) for name, overlap in found.choices.items()}
        self.result.checks.append(Check(passes, tolerance, errors, own, choices))
        if found.left_out:
            self.leave_out(f"Not verified, because a plugin op computes them: {listing(found.left_out)}.")

    def _working(self, task: str) -> None:
        self._task = task
        self._observer.working(task)

    def _progress(self, done: int, total: int | None) -> None:
        self._observer.working(self._task, done, total)

    def _blame(
        self,
        reference: Reference,
        before: Snapshot,
        steps: Sequence[_Step],
        final: Comparison,
        judge: Callable[[_Step], Comparison],
        as_run: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
    ) -> VerificationError:
        """Returns the error for the first of these steps that fails. `before` is the model that they began with."""
        self._task = "Finding the pass at fault"
        for step in steps:
            found = final if step is steps[-1] else judge(step)
            if not found.holds(step.tolerance):
                break
            before = step.snapshot
        tolerance = max((step.tolerance, *found.own_rounding.values()))
        where = None if found.broken else first_divergence(as_run(before), as_run(step.snapshot), reference, tolerance)
        lines = (
            f"Verification failed in pass '{step.name}': {found.describe(step.tolerance)}.",
            where,
            f"Nothing was written. {step.fix}",
        )
        return VerificationError("\n".join(filter(None, lines)))


def _worst_samples(found: Comparison, tolerance: float) -> list[int]:
    """Returns the samples to run a trial on first, or none if so few would not show a tensor's scale."""
    ranked = sorted(found.by_sample, key=found.by_sample.__getitem__, reverse=True)
    failing = (found.differences[key] for key, error in found.errors.items() if error > tolerance)
    enough = 1 if min((each.values for each in failing), default=0) >= _MANY_VALUES * len(ranked) else _SCREENING
    return ranked[:enough] if len(ranked) >= 2 * enough else []


def _compare(
    reference: Reference,
    chain: Sequence[Snapshot],
    tolerance: float,
    *,
    original: Snapshot | None = None,
    collector: RangeCollector | None = None,
    only: Collection[int] | None = None,
) -> Comparison:
    """Compares value by value, and then around the choices if that fails, proves nothing or has unequal labels."""
    found = reference.compare(*chain, collector=collector, only=only)
    relabelled = tolerance > EXACT and any(each.unequal for each in found.differences.values())
    if found.broken or (found.holds(tolerance) and not reference.unproven and not relabelled):
        return found
    return _around_choices(reference, chain, tolerance, original or reference.snapshot, only) or found


def _around_choices(
    reference: Reference,
    chain: Sequence[Snapshot],
    tolerance: float,
    original: Snapshot,
    only: Collection[int] | None = None,
) -> Comparison | None:
    samples, lossy = reference.numbered(only), tolerance > EXACT
    return compare_around_choices(original, chain, samples, reference.stubs, tolerance, lossy=lossy)


def _explain(
    found: Comparison,
    tolerance: float,
    most: float,
    base: Reference,
    snapshot: Snapshot,
    rounded: Collection[str] = (),
    as_run: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot,
) -> None:
    """Measures the reference's own rounding on the tensors in `found`. `base` has run `as_run(snapshot)`."""

    def compare(perturbed: Snapshot) -> Comparison:
        if not found.choices:
            return base.compare(as_run(perturbed))
        return _around_choices(base, [as_run(perturbed)], tolerance, base.snapshot) or Comparison()

    explain_by_rounding(found, tolerance, most, snapshot, compare, rounded)
