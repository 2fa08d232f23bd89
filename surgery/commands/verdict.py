"""The sentences that say how far a result was verified. Importing this does not import onnx."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from surgery.errors import count, listing

if TYPE_CHECKING:
    from surgery.pipeline.result import Result
    from surgery.verify.record import Check


def verification_lines(result: Result) -> Iterator[str]:
    verification = result.verification
    if verification is not None and verification.verdict == "not verified" and verification.unproven_outputs:
        outputs = listing(f"'{name}' {why}" for name, why in verification.unproven_outputs.items())
        yield f"Not verified: the samples prove nothing, because {outputs} on all of them."
    elif verification is None or verification.verdict == "not verified":
        if result.int8 is None or result.int8.simulation is None:
            yield f"Not verified: {'verification is off' if verification is None else 'there was nothing to compare'}."
    else:
        checks = [check for check in verification.checks if check.errors]
        verdict = verification.verdict.capitalize() + " before INT8" * bool(result.int8)
        samples = f"{count(verification.samples, 'sample')} of {verification.data}"
        yield f"{verdict} on {samples}: {'; '.join(map(_error, checks))}."
        for name, choice in checks[-1].choices.items():
            if choice["differing"]:
                yield (
                    f"    The choice of '{name}' is compared as a set: {choice['differing']} of its "
                    f"{choice['members']} members differ, {choice['ties']} of them by near ties."
                )


def _error(check: Check) -> str:
    bound = f"tolerance {check.tolerance:g}"
    if check.own_rounding:
        bound = f"the model's own rounding explains {max(check.own_rounding.values()):.2g}"
    return f"error {check.error:.2g} after {check.passes[-1]} ({bound})"
