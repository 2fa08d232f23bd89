"""Why a node is where it is, or was left as it is. Code decides by a reason's code, and only people read its text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

# observed: in a real build's log. documented: by NVIDIA. derived: inferred from those two.
# unconfirmed: one second-hand report. unknown: nothing to go on either way.
Evidence = Literal["observed", "documented", "derived", "unconfirmed", "unknown"]


class Code(Enum):
    NO_DLA = auto()  # the target has none
    UNSUPPORTED = auto()  # the DLA lacks the op, or this use of it
    OVER_LIMIT = auto()  # a size is past one of the DLA's limits
    CHANGES_BATCH = auto()
    REJECTED = auto()  # by an entry of the target. Unless it is told not to, TensorRT may still put it on the DLA
    CAVEAT = auto()  # the DLA runs it, but TensorRT may add layers on the GPU
    UNBUILDABLE = auto()  # TensorRT cannot build it for any device
    FOLDED = auto()  # TensorRT computes it while it builds, or makes it part of a layer
    NEEDS_FP32 = auto()
    ON_THE_CPU = auto()  # it is in FP32 only because ONNX Runtime computes in that
    SAVES_CASTS = auto()
    NO_INT8_FORM = auto()
    ACCURACY_GOAL = auto()
    USER_PATTERN = auto()
    IN_MANIFEST = auto()  # an earlier conversion decided it
    NOT_PROFITABLE = auto()  # by the cost model
    TOO_MANY_LOADABLES = auto()
    FROZEN_WEIGHT = auto()
    NOT_APPLICABLE = auto()  # a rewrite would not be valid or exact here


@dataclass(frozen=True)
class Reason:
    code: Code
    text: str  # completes "... because"
    evidence: Evidence | None = None  # None where the reason is a choice, and not a limit of the DLA
    limit: str = ""  # the limit that was passed, in words that hold none of this node's sizes
    cause: Reason | None = None  # the decision that led to this one

    def __str__(self) -> str:
        return self.text

    def after(self, words: str) -> Reason:
        """Returns the same reason, with these words before its text."""
        return replace(self, text=f"{words} {self.text}")


def as_reason(why: Reason | str) -> Reason:
    """A bare sentence says why a rewrite does not apply, which no code needs to tell apart further."""
    return why if isinstance(why, Reason) else Reason(Code.NOT_APPLICABLE, why)
