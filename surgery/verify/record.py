"""The record of a verification, as the manifest keeps it. Importing this does not import onnx."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Check:
    """One comparison that passed."""

    passes: list[str]  # the passes that ran since the reference was taken
    tolerance: float
    errors: dict[str, float]  # by output, or by the role of a tensor that a plugin or a choice reads
    own_rounding: dict[str, float] = field(default_factory=dict)  # where it explains an error above the tolerance
    choices: dict[str, dict[str, int]] = field(default_factory=dict)  # by node: its members, and how many differ

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)


@dataclass
class Verification:
    data: str  # "data" or "noise"
    samples: int = 0
    provider: str | None = None
    checks: list[Check] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # sentences
    unproven_outputs: dict[str, str] = field(default_factory=dict)  # each with the reason, as in "is constant"
    chosen_outputs: list[str] = field(default_factory=list)  # those that depend on a choice, such as TopK

    @property
    def verdict(self) -> Literal["verified", "partly verified", "not verified"]:
        if all(key in self.unproven_outputs for check in self.checks for key in check.errors):
            return "not verified"
        return "partly verified" if self.left_out else "verified"

    @property
    def verified(self) -> bool:
        """Whether the samples exercised the whole result, with nothing left out."""
        return self.verdict == "verified"

    def summary(self) -> dict[str, Any]:
        return {"verified": self.verified, "verdict": self.verdict, **asdict(self)}
